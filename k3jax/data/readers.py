"""Streams documents out of text, JSON Lines and Parquet files, in bounded memory."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from k3jax.errors import UserError, require
from k3jax.text_files import check_text, open_text

BLOCK_CHARACTERS = 200_000
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json", ".jsonlines")
# The last place where the tokenizer would split anyway: a line's start, or else a word's end.
_SAFE_CUTS = (re.compile(r".*\n(?=\S)", re.DOTALL), re.compile(r".*\S(?= \S)", re.DOTALL))
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")
_TRAILING_BLANK_LINES = re.compile(r"\n\s*\Z")


class Piece(NamedTuple):
    """A document, or one part of a long one."""

    text: str
    ends_document: bool = True


def read_documents(files: Iterable[Path], text_field: str = "text") -> Iterator[Piece]:
    """A text file is one document, and so is each record. Blank documents are left out."""
    for path in files:
        if _is_parquet(path):
            yield from _read_parquet(path, text_field)
        elif is_json_lines(path):
            for where, record in read_records(path):
                if text_field not in record:
                    raise _missing_field(where, text_field, record)
                yield from _record(record[text_field], where, text_field)
        else:
            yield from _read_text(path)


def _ends_with(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(suffixes)


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return _ends_with(path, (".parquet", ".pq")) or file.read(5) == b"PAR1\x15"


def is_json_lines(path: Path) -> bool:
    return _ends_with(path, _JSON_SUFFIXES) and not _is_parquet(path)


def _read_text(path: Path) -> Iterator[Piece]:
    """Drops the blank lines at either end, and ends the text with exactly one newline."""
    pending, line, started = "", 1, False
    with open_text(path) as file:
        while block := file.read(BLOCK_CHARACTERS):
            check_text(block, path, line)
            line += block.count("\n")
            if started and pending.strip() and len(pending) >= BLOCK_CHARACTERS:
                safe = next(filter(None, (cut.match(pending) for cut in _SAFE_CUTS)), None)
                at = safe.end() if safe else len(pending.rstrip()) - 1
                yield Piece(pending[:at], ends_document=False)
                pending = pending[at:]
            pending += block
            if not started:
                pending = _LEADING_BLANK_LINES.sub("", pending)
                started = bool(pending.strip())
    if started:
        body = pending.rstrip()
        yield Piece(body + _TRAILING_BLANK_LINES.sub("", pending[len(body) :]) + "\n")


def _missing_field(where: object, text_field: str, fields: Iterable[str]) -> UserError:
    return UserError(
        f"{where}: there is no field {text_field!r}, only {list(fields)}; name the one with the "
        "text by data.text_field (--text_field for `k3jax prepare`). Conversations are JSON Lines "
        "with OpenAI's `messages`."
    )


def _record(text: Any, where: str, text_field: str) -> Iterator[Piece]:
    if not isinstance(text, str):
        found = "null" if text is None else f"of type {type(text).__name__}"
        raise UserError(f"{where}: {text_field!r} is {found}, not text; mend or remove the record.")
    if text.strip():
        yield Piece(text)


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON Lines file, each with where it stands."""
    with open_text(path) as file:
        for number, raw in enumerate(file, 1):
            check_text(raw, path, number)
            line = raw.lstrip("\ufeff").strip()  # Files joined with `cat` keep each one's mark.
            if not line:
                continue
            where = f"{path}, line {number}"
            try:
                record = json.loads(line, strict=False)
            except json.JSONDecodeError as error:
                raise UserError(
                    f"{where}: this is not valid JSON ({error.msg.removesuffix(' at')} at column "
                    f"{error.colno}); each line must be one whole object."
                ) from None
            require(
                isinstance(record, dict),
                f'{where}: each line must be one JSON object, like {{"text": "..."}} or '
                '{"messages": [...]}.',
            )
            yield where, record


def _read_parquet(path: Path, text_field: str) -> Iterator[Piece]:
    import pyarrow  # Slow to import, and most runs never need it.
    import pyarrow.parquet

    try:
        # With a buffer, a row group is read a page at a time, however large it is.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            if text_field not in file.schema_arrow.names:
                raise _missing_field(path, text_field, file.schema_arrow.names)
            batches = file.iter_batches(256, columns=[text_field])
            texts = (text for batch in batches for text in batch.column(0).to_pylist())
            for number, text in enumerate(texts, 1):
                yield from _record(text, f"{path}, row {number}", text_field)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from None
