"""Streams records out of JSON and Parquet files, each with where it stands."""

import contextlib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from k3jax.data.chat_formats import FORMS, Record, chat_fields
from k3jax.errors import UserError, require
from k3jax.text_files import TextFile, open_text

# Parsing holds a line in memory several times over. So it does all of a JSON array.
LONGEST_RECORD = 64_000_000  # Characters.
_PARQUET_ROWS = 8  # Read at once. Few, since each may be a whole book.
_DECODER = json.JSONDecoder(strict=False)
_GAP = re.compile(r"[\s\ufeff]*")  # Files joined with `cat` keep each one's byte order mark.


class NotRecordsError(UserError):
    """What should be a JSON object is not."""


def open_data(path: Path, encoding: str | None) -> contextlib.AbstractContextManager[TextFile]:
    try:
        "text".encode(encoding or "utf-8")
    except (LookupError, UnicodeError):
        raise UserError(
            f"There is no text encoding {encoding!r}; name one such as cp1252, gbk or utf-16-le."
        ) from None
    mend = (
        "save it as UTF-8, or name the encoding of all the files by data.encoding (--encoding for "
        "`k3jax prepare`)"
    )
    return open_text(path, encoding, mend)


def missing_field(where: object, text_field: str, fields: Iterable[str]) -> UserError:
    return UserError(
        f"{where}: there is no field {text_field!r}, only {list(fields)}; name the one with the "
        "text by data.text_field (--text_field for `k3jax prepare`). A conversation has "
        f"{FORMS}."
    )


def read_json_records(
    path: Path, encoding: str | None = None, longest: int | None = None
) -> Iterator[tuple[str, Record]]:
    """The objects of JSON Lines, of a JSON array, or of JSON that is indented over many lines.

    A null is given as an empty record.
    """
    longest, is_first = longest or LONGEST_RECORD, True
    with open_data(path, encoding) as file:
        while True:
            number, text = file.line, file.readline(longest + 1)
            if not text:
                return
            if len(text) <= longest and _GAP.fullmatch(text):
                continue
            where = f"{path}, line {number}"
            if is_first and _begins_long_value(text):
                text += file.read(max(LONGEST_RECORD + 1 - len(text), 0))
                require(
                    len(text) <= LONGEST_RECORD,
                    f"{where}: JSON that is not one object to a line may have {LONGEST_RECORD:,} "
                    "characters at most; make it JSON Lines, as `jq -c '.[]'` does of an array.",
                )
            else:
                require(
                    len(text) - text.endswith("\n") <= longest,
                    f"{where}: a record may have {longest:,} characters at most; split it, or "
                    "save a document as a text file, which may be of any length.",
                )
            is_first = False
            yield from _parse(text, path, number)


def _begins_long_value(line: str) -> bool:
    line = line.strip()
    return line.startswith("[") or (line.startswith("{") and line.endswith(("{", "[", ",")))


def _parse(text: str, path: Path, line: int) -> Iterator[tuple[str, Record]]:
    """The objects in `text`, which begins in that `line` of the file."""
    first_line, start, end = line, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        where = f"{path}, line {line}"
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            at = min(error.pos, len(text.rstrip()))  # What is cut short fails past its last line.
            raise NotRecordsError(
                f"{path}, line {first_line + text.count('\n', 0, at)}: this is not valid JSON "
                f"({error.msg.removesuffix(' at')} at column {at - text.rfind('\n', 0, at)}); each "
                "line must be one whole object."
            ) from None
        except ValueError:
            raise UserError(
                f"{where}: a number has over {sys.get_int_max_str_digits():,} digits; quote it."
            ) from None
        except RecursionError:
            raise UserError(f"{where}: this JSON is nested too deeply; flatten it.") from None
        for item, record in enumerate(value if isinstance(value, list) else [value], 1):
            place = f"{where}, item {item}" if isinstance(value, list) else where
            if not isinstance(record, dict | None):
                raise NotRecordsError(
                    f'{place}: each record must be one JSON object, like {{"text": "..."}} or '
                    '{"messages": [...]}.'
                )
            yield place, record or {}


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object of a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def read_parquet_records(path: Path, text_field: str | None) -> Iterator[tuple[str, Record]]:
    """Given `text_field`, each has only that column, and any that could hold a conversation."""
    import pyarrow  # Slow to import, and most runs never need it.
    import pyarrow.parquet

    try:
        # With a buffer, a row group is read a page at a time, however large it is.
        with pyarrow.parquet.ParquetFile(
            path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        ) as file:
            columns = file.schema_arrow.names
            if text_field:
                wanted = {text_field, *chat_fields(columns)}
                if not (found := [name for name in columns if name in wanted]):
                    raise missing_field(path, text_field, columns)
                columns = found
            batches = file.iter_batches(_PARQUET_ROWS, columns=columns, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", {key: _without_nulls(x) for key, x in row.items()}
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from None
