"""Tokenizes raw files into a token store."""

import concurrent.futures
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from k3jax.data.conversations import encode_conversations, holds_conversations
from k3jax.data.readers import Piece, read_documents
from k3jax.data.store import TRAINED, open_store, read_manifest, write_store
from k3jax.errors import name_some, require
from k3jax.text.bpe import train_bpe
from k3jax.text.tokenizer import Tokenizer, byte_tokenizer, find_tokenizer, load_tokenizer

_TASK_CHARACTERS = 200_000
_THREADS = 16


def make_tokenizer(choice: str, vocab_size: int, files: list[Path], text_field: str) -> Tokenizer:
    """`choice` is "bytes", "bpe", or where to find a tokenizer."""
    if choice == "bytes":
        return byte_tokenizer()
    if choice == "bpe":
        if holds_conversations(files, text_field):
            return train_bpe(_rendered(files), vocab_size)
        return train_bpe((piece.text for piece in read_documents(files, text_field)), vocab_size)
    if choice.startswith("gs://") and read_manifest(choice):
        return open_store(choice).tokenizer
    require(
        find_tokenizer(choice),
        f"The tokenizer must be bytes, bpe, a tiktoken file or a folder with one, not {choice}.",
    )
    return load_tokenizer(choice)


def _rendered(files: list[Path]) -> Iterator[str]:
    """The conversations' text, tags included, with a line break for each control token."""
    for marked in encode_conversations(files, byte_tokenizer(), thinking=True):
        ids = marked & ~TRAINED
        yield np.where(ids < 256, ids, ord("\n")).astype(np.uint8).tobytes().decode()


def describe_source(
    files: list[Path], text_field: str, tokenizer: Tokenizer, thinking: bool = True
) -> dict[str, Any]:
    """Changes whenever the tokens would."""
    stats = [[str(path), path.stat().st_size, path.stat().st_mtime_ns] for path in files]
    source = {"files": stats, "text_field": text_field, "tokenizer": tokenizer.fingerprint}
    if holds_conversations(files, text_field):
        template = hashlib.sha256((tokenizer.chat_template or "").encode()).hexdigest()
        return source | {"thinking": thinking, "template": template}
    return source


def _tasks(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    task, size = [], 0
    for piece in pieces:
        task.append(piece)
        size += len(piece.text)
        if size >= _TASK_CHARACTERS:
            yield task
            task, size = [], 0
    if task:
        yield task


def _tokenize(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    def encode(task: list[Piece]) -> np.ndarray:
        ids = (tokenizer.encode(text) + [tokenizer.eos_id] * ends for text, ends in task)
        return np.fromiter(itertools.chain.from_iterable(ids), np.uint32)

    bar = tqdm(desc="Tokenizing", unit=" tokens", unit_scale=True, disable=None, leave=False)
    with bar, concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        # A few tasks at a time: `map` alone would read all of the input at once.
        for tasks in itertools.batched(_tasks(pieces), _THREADS):
            for ids in pool.map(encode, tasks):
                bar.update(len(ids))
                yield ids


def prepare(
    files: list[Path],
    location: str,
    tokenizer: Tokenizer,
    text_field: str = "text",
    thinking: bool = True,
) -> None:
    """Does nothing if the store is up to date, and never replaces another finished one."""
    source = describe_source(files, text_field, tokenizer, thinking)
    existing = read_manifest(location)
    if existing and existing["complete"]:
        require(
            existing["source"] == source,
            f"{location} already holds a token store, made from other or older files or with other "
            "options; delete it or use a new folder.",
        )
        return
    if holds_conversations(files, text_field):
        encoded = encode_conversations(files, tokenizer, thinking)
        bar = tqdm(encoded, "Tokenizing", unit=" conversations", disable=None, leave=False)
        write_store(location, bar, tokenizer, source, conversations=True)
        return
    pieces = read_documents(files, text_field)
    first = list(itertools.islice(pieces, 1))
    require(
        first, f"The data set is empty: there is no text in {name_some(list(map(str, files)))}."
    )
    write_store(location, _tokenize(itertools.chain(first, pieces), tokenizer), tokenizer, source)
