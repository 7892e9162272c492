"""Finds or makes the token stores that a run trains and evaluates on."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from k3jax.checkpoints.run_folder import RunFolder
from k3jax.data.batches import Rows, Windows
from k3jax.data.packing import PackedConversations
from k3jax.data.prepare import describe_source, prepare
from k3jax.data.sources import find_files
from k3jax.data.store import TokenStore, delete_store, open_store, read_manifest, read_tokens
from k3jax.errors import UserError, require
from k3jax.text.tokenizer import Tokenizer
from k3jax.training.config import DataConfig, TrainConfig

log = logging.getLogger(__name__)

MOST_HELD_OUT = 2**22  # Tokens.


def patterns_of(config: TrainConfig) -> dict[str, str]:
    splits = () if config.rl.tasks else ("train", "eval")
    return {split: pattern for split in splits if (pattern := getattr(config.data, split))}


def open_split(pattern: str, run: RunFolder, folder: str) -> TokenStore:
    """The store that `pattern` names, or else the one made from it in the run's `folder`."""
    return open_store(pattern if read_manifest(pattern) else str(run.tokens / folder))


def prepare_split(
    split: str,
    data: DataConfig,
    run: RunFolder,
    folder: str,
    tokenizer: Tokenizer,
    resumed: dict[str, Any] | None,
) -> str:
    """Checks a token store, or makes one in the run folder out of raw files. Returns its digest.

    `resumed` is the run's manifest, if the run has trained on this split already.
    """
    pattern, location = getattr(data, split), str(run.tokens / folder)
    made = read_manifest(location) or {}
    if read_manifest(pattern):
        store = open_store(pattern)
        require(
            store.tokenizer.fingerprint == tokenizer.fingerprint
            and (store.ends is None or store.tokenizer.chat_template == tokenizer.chat_template),
            f"The token store {pattern} has another tokenizer than this run; prepare it again "
            "with --tokenizer set to the run's, or to the training store's.",
        )
    elif resumed and made.get("complete") and made["sha256"] == resumed["data"][split]:
        if not _looks_like(pattern, made["source"]):
            trained_on = resumed["config"]["data"][split]
            require(
                pattern == trained_on,
                f"{run.path} was trained with data.{split}={trained_on}, and {pattern} does not "
                "hold the same files; name those, or use another workdir.",
            )
            log.warning("%s has changed or gone; the run keeps the tokens it began with.", pattern)
    else:
        files = find_files(pattern)
        source = describe_source(files, data.text_field, tokenizer, data.thinking)
        if made and made["source"] != source:
            delete_store(location)
        prepare(files, location, tokenizer, data.text_field, data.thinking)
    digest = open_split(pattern, run, folder).manifest["sha256"]
    require(
        not resumed or resumed["data"][split] == digest,
        f"{pattern} does not hold the data that {run.path} was trained with; set data.{split} to "
        "that data, or start a new run with init_from.",
    )
    return digest


def _looks_like(pattern: str, source: dict[str, Any]) -> bool:
    """Whether the files have the same names and sizes, as they do after a copy or a move."""
    try:
        found = [(path.name, path.stat().st_size) for path in find_files(pattern)]
    except UserError:
        return False
    return found == [(Path(path).name, size) for path, size, _ in source["files"]]


def rows_of(stores: dict[str, TokenStore], data: DataConfig) -> tuple[Rows, Rows | None]:
    """The rows to train on, and those to evaluate on."""
    cut = _windows if stores["train"].ends is None else _conversations
    train, held_out = cut(stores["train"], data, 0 if "eval" in stores else data.holdout)
    if "eval" in stores:
        cut = _windows if stores["eval"].ends is None else _conversations
        held_out, _ = cut(stores["eval"], data, 0)
    return train, held_out


def _windows(store: TokenStore, data: DataConfig, holdout: float) -> tuple[Rows, Rows | None]:
    tokens, row = store.tokens, (data.sequence_length, store.tokenizer.eos_id)
    if not holdout:
        return Windows(tokens, *row), None
    count = tokens.shape[0]
    border = count - min(max(round(count * holdout), 2), MOST_HELD_OUT)
    require(border >= 2, f"The data set has only {count} tokens, too few to hold some out.")
    return Windows(tokens[:border], *row), Windows(tokens[border:], *row)


def _conversations(store: TokenStore, data: DataConfig, holdout: float) -> tuple[Rows, Rows | None]:
    """Whole conversations are held out, and none if their share is less than one."""
    assert store.ends is not None
    ends = read_tokens(store.ends, 0, store.ends.shape[0])
    starts, length = np.append(0, ends[:-1]), data.sequence_length
    most = int(np.sum(starts >= ends[-1] - MOST_HELD_OUT))
    border = len(ends) - min(int(len(ends) * holdout), most)
    if np.all(ends[border:] - starts[border:] - 1 > length):  # There is nothing to evaluate on.
        border = len(ends)
    train = PackedConversations(store.tokens, starts[:border], ends[:border], length)
    require(
        len(train),
        f"All {train.count:,} conversations are longer than data.sequence_length={length}; raise "
        f"it, to {train.longest} for the longest.",
    )
    if border == len(ends):
        return train, None
    return train, PackedConversations(store.tokens, starts[border:], ends[border:], length)
