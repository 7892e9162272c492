"""Tells text, JSON and Parquet files apart, by their contents where a name does not say."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from k3jax.data.records import (
    NotRecordsError,
    Record,
    is_conversation,
    open_data,
    read_json_records,
)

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
    return bool(_DATA_NAME.search(plain_name(path))) or path.name.lower().endswith(".json.gz")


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


def _first_record(path: Path, encoding: str | None) -> Record:
    return next((record for _, record in read_json_records(path, encoding)), {})


def has_usable_record(path: Path, text_field: str, encoding: str | None) -> bool:
    """Whether it begins with a JSON object that holds a document or a conversation."""
    try:
        record = _first_record(path, encoding)
    except NotRecordsError:
        return False
    return text_field in record or "messages" in record


def holds_conversations(files: Iterable[Path], text_field: str, encoding: str | None) -> bool:
    """The first record decides."""
    in_json = (path for path in files if kind_of(path, text_field, encoding) == "json")
    first = next(filter(None, (_first_record(path, encoding) for path in in_json)), {})
    return is_conversation(first, text_field)
