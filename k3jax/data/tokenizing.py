"""Reads a source's files in batches, and turns each batch into ids."""

import concurrent.futures
import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from k3jax.data.conversations import Located, conversation_records, render_records
from k3jax.data.images import ImageFile
from k3jax.data.provenance import Source
from k3jax.data.readers import Piece, read_documents
from k3jax.data.tally import Tally
from k3jax.data.workers import in_order
from k3jax.text.tokenizer import JsonTokenizer, Tokenizer

BATCH_CHARACTERS, BATCH_CONVERSATIONS = 200_000, 16
_THREADS = 8

type Batch = list[Piece] | list[Located]


class Encoded(NamedTuple):
    """What a batch became, or several batches in a row."""

    ids: np.ndarray  # uint32.
    lengths: list[int]  # Of the conversations. Documents have none.
    thinking: int  # How many of those think.
    images: list[ImageFile]  # One for each placeholder among the ids.
    tally: Tally


def read_batches(
    files: list[Path], source: Source, tokenizer: Tokenizer, tally: Tally
) -> Iterator[Batch]:
    """The same files always give the same batches."""
    if "thinking" in source:
        records = conversation_records(files, source["encoding"], tally)
        return map(list, itertools.batched(records, BATCH_CONVERSATIONS))
    pieces = read_documents(files, source["text_field"], source["encoding"], tally)
    return _in_batches(
        _cut_anew(pieces, tokenizer) if isinstance(tokenizer, JsonTokenizer) else pieces
    )


def _in_batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text)
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _cut_anew(pieces: Iterable[Piece], tokenizer: JsonTokenizer) -> Iterator[Piece]:
    """A long document was cut where K3's rules would split it, and these rules may not."""
    held = ""
    for text, ends_document in pieces:
        whole, held = (held + text, "") if ends_document else tokenizer.last_safe_cut(held + text)
        yield Piece(whole, ends_document)


def encode_batch(tokenizer: Tokenizer, source: Source, batch: Any) -> Encoded:
    tally = Tally()
    if "thinking" not in source:
        end = np.array([tokenizer.eos_id], np.uint32)
        ids = [x for text, ends in batch for x in (tokenizer.encode_as_array(text), end[:ends])]
        return Encoded(np.concatenate(ids), [], 0, [], tally)
    read = list(
        render_records(batch, tokenizer, source["thinking"], tally, "preferences" in source)
    )
    return Encoded(
        ids=np.concatenate([np.zeros(0, np.uint32), *(each.ids for each in read)]),
        lengths=[len(each.ids) for each in read],
        thinking=sum(each.thinking for each in read),
        images=[image for each in read for image in each.images],
        tally=tally,
    )


def encode_in_threads(
    source: Source, tokenizer: Tokenizer, batches: Iterable[Batch]
) -> Iterator[Encoded]:
    """For a script or a notebook, which a new process would have to import."""
    encode = functools.partial(encode_batch, tokenizer, source)
    if "thinking" in source:  # Templates are Python, which threads do not speed up.
        yield from map(encode, batches)
        return
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        yield from in_order(pool, encode, batches, 2 * _THREADS)
