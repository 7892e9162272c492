"""Streams documents out of text, JSON and Parquet files, in bounded memory."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from k3jax.data.chat_formats import Record, is_conversation
from k3jax.data.kinds import kind_of, plain_name, read_records, starts_like_json
from k3jax.data.records import missing_field, open_data
from k3jax.data.tally import Tally
from k3jax.errors import UserError
from k3jax.text.vocabulary import LONGEST_PIECE

BLOCK_CHARACTERS = 200_000
BLANK = "Left out # blank record(s)"
NO_TEXT = "Left out # file(s) with no text"
# The last place where the tokenizer would split anyway: a line's start, or else a word's end.
_SAFE_CUTS = (re.compile(r".*\n(?=\S)", re.DOTALL), re.compile(r".*\S(?= \S)", re.DOTALL))
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")
_TRAILING_BLANK_LINES = re.compile(r"\n\s*\Z")


class Piece(NamedTuple):
    """A document, or one part of a long one."""

    text: str
    ends_document: bool = True


def read_documents(
    files: Iterable[Path],
    text_field: str = "text",
    encoding: str | None = None,
    tally: Tally | None = None,
) -> Iterator[Piece]:
    """A text file is one document, and so is each record. Blank ones are only counted."""
    tally = tally or Tally()
    for path in files:
        kind = kind_of(path, text_field, encoding)
        if kind == "text":
            pieces = _read_text(path, encoding)
        else:
            pieces = _texts(read_records(path, kind, text_field, encoding), text_field, tally)
        if (first := next(pieces, None)) is None:
            tally.add(NO_TEXT, path)
            continue
        is_table = plain_name(path).endswith((".csv", ".tsv"))
        if kind == "text" and (is_table or starts_like_json(first.text)):
            tally.add("Read # file(s) of CSV or JSON as plain text, each as one document", path)
        yield first
        yield from pieces


def _read_text(path: Path, encoding: str | None) -> Iterator[Piece]:
    """Drops the blank lines at either end, and ends the text with exactly one newline."""
    pending, started = "", False
    with open_data(path, encoding) as file:
        while block := file.read(BLOCK_CHARACTERS):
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


def _texts(records: Iterable[tuple[str, Record]], text_field: str, tally: Tally) -> Iterator[Piece]:
    for where, record in records:
        if is_conversation(record, text_field):
            raise UserError(f"{where}: this is a conversation among documents; train on one kind.")
        if record and text_field not in record:
            raise missing_field(where, text_field, record)
        text = record.get(text_field)
        if not isinstance(text, str | None):
            raise UserError(
                f"{where}: {text_field!r} is of type {type(text).__name__}, not text; mend or "
                "remove the record."
            )
        if not text or text.isspace():
            tally.add(BLANK, where)
            continue
        # The tokenizer cuts a long text at these very places, so the ids are those of the whole.
        for start in range(0, len(text), LONGEST_PIECE):
            yield Piece(text[start : start + LONGEST_PIECE], start + LONGEST_PIECE >= len(text))
