"""Tokenizes raw files into a token store."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from k3jax import hub
from k3jax.data.conversations import encode_conversations
from k3jax.data.images import ImageSpool
from k3jax.data.kinds import holds_conversations
from k3jax.data.provenance import (
    Source,
    check_unchanged,
    files_of,
    has_contents,
    is_same_source,
    outline_source,
    with_contents,
)
from k3jax.data.readers import read_documents
from k3jax.data.store import TRAINED, digest_of, open_store, read_manifest, write_store
from k3jax.data.tally import Tally
from k3jax.data.tokenizing import Encoded, encode_in_threads, read_batches
from k3jax.errors import name_some, require
from k3jax.files import as_path
from k3jax.text.bpe import train_bpe
from k3jax.text.tokenizer import Tokenizer, byte_tokenizer, load_tokenizer

log = logging.getLogger(__name__)


def make_tokenizer(
    choice: str,
    vocab_size: int,
    sources: Sequence[tuple[list[Path], str]],
    encoding: str | None = None,
) -> Tokenizer:
    """`choice` is "bytes", "bpe", or where to find one. A source is files and their text field."""
    if choice == "bytes":
        return byte_tokenizer()
    if choice == "bpe":
        texts = [_texts(files, text_field, encoding) for files, text_field in sources]
        return train_bpe(_evenly(texts), vocab_size)
    if choice.startswith("gs://") and read_manifest(choice):
        return open_store(choice).tokenizer
    require(
        hub.is_id(choice) or as_path(choice).exists(),
        f"The tokenizer must be bytes, bpe, a tiktoken file, a tokenizer.json or a folder with "
        f"one, not {choice}.",
    )
    return load_tokenizer(choice)


def _texts(files: list[Path], text_field: str, encoding: str | None) -> Iterator[str]:
    if holds_conversations(files, text_field, encoding):
        return _rendered(files, encoding)
    return (piece.text for piece in read_documents(files, text_field, encoding))


def _evenly(sources: list[Iterator[str]]) -> Iterator[str]:
    """Takes from whichever has given least, since a BPE learns only from the first of its text."""
    given = dict.fromkeys(sources, 0)
    while given:
        source = min(given, key=given.__getitem__)
        if (text := next(source, None)) is None:
            del given[source]
        else:
            given[source] += len(text)
            yield text


def _rendered(files: list[Path], encoding: str | None) -> Iterator[str]:
    """The conversations' text, tags included, with a line break for each control token."""
    for marked in encode_conversations(files, byte_tokenizer(), thinking=True, encoding=encoding):
        ids = marked & ~TRAINED
        yield np.where(ids < 256, ids, ord("\n")).astype(np.uint8).tobytes().decode()


class _Reading:
    """One pass over a source's ids, and what it finds among them."""

    def __init__(
        self, source: Source, tokenizer: Tokenizer, encoded: Iterator[Encoded], tally: Tally
    ):
        self._source, self._tokenizer, self._tally = source, tokenizer, tally
        self._encoded, self._thinking, self.images = encoded, 0, ImageSpool()
        self.has_conversations = "thinking" in source

    def ids(self) -> Iterator[np.ndarray]:
        """Refuses a data set with no text at once, before anything is written."""
        pieces = self._pieces()
        first = list(itertools.islice(pieces, 1))
        names = name_some(list(map(str, files_of(self._source))))
        lack = f"there is no text in {names}"
        if self.has_conversations:
            lack = f"every conversation in {names} is blank"
        require(first, f"The data set is empty: {lack}.")
        return itertools.chain(first, pieces)

    def _pieces(self) -> Iterator[np.ndarray]:
        """Each conversation is one."""
        count = 0
        bar = tqdm(desc="Writing", unit=" tokens", unit_scale=True, disable=None, leave=False)
        with bar:
            for ids, lengths, thinking, images, tally in self._encoded:
                self._thinking += thinking
                self._tally.update(tally)
                if images:
                    places = count + np.flatnonzero(ids == self._tokenizer.image_id)
                    for place, image in zip(places.tolist(), images, strict=True):
                        self.images.add(place, image)
                count += len(ids)
                bar.update(len(ids))
                if len(ids):
                    yield from np.split(ids, np.cumsum(lengths, dtype=int)[:-1])

    def findings(self) -> dict[str, Any]:
        check_unchanged(self._source)
        mode = {"thinking_conversations": self._thinking} if self.has_conversations else {}
        return mode | {"notes": self._tally.lines()}


def write_encoded(
    location: str, source: Source, tokenizer: Tokenizer, encoded: Iterator[Encoded], tally: Tally
) -> None:
    reading = _Reading(source, tokenizer, encoded, tally)
    extras = (reading.has_conversations, reading.findings, reading.images)
    write_store(location, reading.ids(), tokenizer, source, *extras)


def make_store(location: str, source: Source, tokenizer: Tokenizer, tally: Tally) -> None:
    """Does nothing if the store is up to date, and never replaces another finished one.

    `tally` has the files that were left out. Those and the records are logged either way.
    """
    batches = read_batches(files_of(source), source, tokenizer, tally)
    encoded, existing = encode_in_threads(source, tokenizer, batches), read_manifest(location)
    if not (existing and existing["complete"]):
        write_encoded(location, source, tokenizer, encoded, tally)
        log_notes(tally.lines())
        return
    made_from = existing["source"]
    if has_contents(made_from) and "images" not in existing:
        is_same = is_same_source(made_from, source)
    else:  # With no checksums of its files, or of images that they name, only its digest can tell.
        reading = _Reading(source, tokenizer, encoded, tally)
        digest = digest_of(reading.ids(), tokenizer, reading.has_conversations, reading.images)
        is_same = (existing["sha256"], made_from["tokenizer"]) == (digest, source["tokenizer"])
    require(
        is_same,
        f"{location} already holds a token store, made from other or older files or with other "
        "options, or by an earlier k3jax that read them otherwise. If a run uses it, keep it and "
        "skip this step; if not, delete it or use a new folder.",
    )
    log_notes([*tally.lines(), *existing.get("notes", ())])


def log_notes(notes: Iterable[str]) -> None:
    for note in dict.fromkeys(notes):
        log.warning("%s", note)


def prepare(
    files: list[Path],
    location: str,
    tokenizer: Tokenizer,
    text_field: str = "text",
    thinking: bool = True,
    encoding: str | None = None,
    tally: Tally | None = None,
    preferences: bool = False,
) -> None:
    source = with_contents(
        outline_source(files, text_field, tokenizer, thinking, encoding, preferences)
    )
    make_store(location, source, tokenizer, tally or Tally())
