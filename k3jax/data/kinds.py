"""Tells text, JSON and Parquet files apart, by their contents where a name does not say."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from k3jax.data.chat_formats import Record, chat_fields, is_conversation
from k3jax.data.records import NotRecordsError, open_data, read_json_records, read_parquet_records

Kind = Literal["text", "json", "parquet"]

_COMPRESSED = re.compile(r"\.(gz|zst|bz2|xz)$")
_SHARD = r"([._-]?(part[_-]?)?\d+|[._-]a[a-z])?$"  # As `split` numbers its output.
_JSON_NAME = re.compile(rf"\.(json|jsonl|ndjson|jsonlines){_SHARD}")
_DATA_NAME = re.compile(rf"\.(txt|jsonl|ndjson|jsonlines|parquet|pq){_SHARD}")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def plain_name(path: Path) -> str:
    """In lower case, and without the suffix of its compression."""
    return _COMPRESSED.sub("", path.name.lower())


def is_named_as_data(path: Path) -> bool:
    """Whether it is surely meant for training, as a picture or a config.json beside it is not."""
    is_compressed_json = plain_name(path).endswith(".json") and path.suffix.lower() != ".json"
    return bool(_DATA_NAME.search(plain_name(path))) or is_compressed_json


def starts_like_json(text: str) -> bool:
    return bool(_JSON_START.match(text))


def kind_of(path: Path, text_field: str, encoding: str | None) -> Kind:
    """Raises `NotTextError` if it is of no kind."""
    name = plain_name(path)
    with path.open("rb") as raw:
        if name.endswith((".parquet", ".pq")) or raw.read(5) == b"PAR1\x15":
            return "parquet"
    with open_data(path, encoding) as file:
        start = file.read(1024)
    if _JSON_NAME.search(name):
        return "json"
    if not starts_like_json(start):
        return "text"
    # Prose may begin with some JSON, and a model may be meant to learn JSON.
    is_prose = name.endswith((".txt", ".md")) and not has_usable_record(path, text_field, encoding)
    return "text" if is_prose else "json"


def read_records(
    path: Path, kind: Kind, text_field: str | None, encoding: str | None, longest: int | None = None
) -> Iterator[tuple[str, Record]]:
    """Of JSON or Parquet. With a `text_field`, columns that documents do not need may be absent."""
    if kind == "parquet":
        return read_parquet_records(path, text_field)
    return read_json_records(path, encoding, longest)


def _first_record(records: Iterable[tuple[str, Record]]) -> Record:
    return next((x for _, x in records if any(value is not None for value in x.values())), {})


def has_usable_record(path: Path, text_field: str, encoding: str | None) -> bool:
    """Whether it begins with a JSON object that holds a document or a conversation."""
    try:
        record = _first_record(read_json_records(path, encoding))
    except NotRecordsError:
        return False
    return text_field in record or bool(chat_fields(record))


def holds_anything(path: Path, text_field: str, encoding: str | None) -> bool:
    """Whether it has a record that is not null, or is text and not empty."""
    if (kind := kind_of(path, text_field, encoding)) == "text":
        return path.stat().st_size > 0
    return bool(_first_record(read_records(path, kind, text_field, encoding)))


def holds_conversations(files: Iterable[Path], text_field: str, encoding: str | None) -> bool:
    """The first record decides."""
    for path in files:
        kind = kind_of(path, text_field, encoding)
        if kind != "text" and (
            first := _first_record(read_records(path, kind, text_field, encoding))
        ):
            return is_conversation(first, text_field)
    return False
