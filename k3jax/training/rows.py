"""Cuts a run's token stores into the rows that it trains on, and those that it holds out."""

import logging
import re
import string
from pathlib import Path
from typing import NamedTuple

import numpy as np

from k3jax.data.batches import Rows, Windows
from k3jax.data.holdout import MOST_HELD_OUT, choose_conversations, held_out_tokens, split_tokens
from k3jax.data.mixture import Mixture
from k3jax.data.packing import ImagesInRows, PackedConversations, row_sizes
from k3jax.data.store import TokenStore, read_tokens
from k3jax.errors import UserError, require
from k3jax.model.config import ModelConfig
from k3jax.training.config import DataConfig, listed
from k3jax.training.splits import training_stores

log = logging.getLogger(__name__)


def check_images(stores: dict[str, TokenStore], model: ModelConfig) -> None:
    for split, store in stores.items():
        if store.images:
            require(
                model.vision_layers,
                f"data.{split.rstrip(string.digits)} has images, but the model has no vision "
                "tower; start from one that has, or set model.vision_layers to train a new one.",
            )
            require(
                store.tokenizer.image_id == model.image_id,
                f"The tokenizer marks an image by the id {store.tokenizer.image_id}, but the model "
                f"by {model.image_id}; use the model's own tokenizer.",
            )


class RunRows(NamedTuple):
    train: Mixture
    eval: Rows | None  # Of data.eval, or else the part that is held out of a single source.
    held_out: dict[str, Rows]  # Of each source of a mixture.


def cut_store(
    store: TokenStore, data: DataConfig, holdout: float, model: ModelConfig
) -> tuple[Rows, Rows | None]:
    """The rows to train on, and those that are held out."""
    if store.ends is None:
        return _windows(store, data, holdout)
    return _conversations(store, data, holdout, model)


def rows_of(stores: dict[str, TokenStore], data: DataConfig, model: ModelConfig) -> RunRows:
    check_images(stores, model)
    names = _source_names(listed(data.train))
    holdout = 0 if "eval" in stores and len(names) == 1 else data.holdout
    parts = {}
    for name, store in zip(names, training_stores(stores), strict=True):
        try:
            parts[name] = cut_store(store, data, holdout, model)
        except UserError as error:
            raise UserError(f"{name}: {error}" if len(names) > 1 else str(error)) from None
    train = Mixture({name: rows for name, (rows, _) in parts.items()}, data.weights)
    held_out = {name: rows for name, (_, rows) in parts.items() if rows}
    own = held_out.pop(names[0], None) if len(names) == 1 else None
    given = cut_store(stores["eval"], data, 0, model)[0] if "eval" in stores else None
    return RunRows(train, given or own, held_out)


def _source_names(patterns: tuple[str, ...]) -> list[str]:
    """For the log: the last part of each path that is no wildcard, without its suffixes."""
    plain = (re.split(r"[^/]*[*?[]", x)[0].rstrip("/").removeprefix("sample:") for x in patterns)
    names = [Path(x).name.partition(".")[0] for x in plain]
    is_unique = all(names) and len(set(names)) == len(names)
    return names if is_unique else [f"{i}-{name}" for i, name in enumerate(names, 1)]


def _windows(store: TokenStore, data: DataConfig, holdout: float) -> tuple[Rows, Rows | None]:
    tokens, row = store.tokens, (data.sequence_length, store.tokenizer.eos_id)
    if not holdout:
        return Windows(tokens, *row), None
    if data.holdout_from != "end":
        train, held_out = split_tokens(tokens, holdout, store.tokenizer.eos_id)
        return Windows(tokens, *row, train), Windows(tokens, *row, held_out)
    count = tokens.shape[0]
    border = count - held_out_tokens(count, holdout)
    require(border >= 2, f"The data set has only {count} tokens, too few to hold some out.")
    return Windows(tokens[:border], *row), Windows(tokens[border:], *row)


def _conversations(
    store: TokenStore, data: DataConfig, holdout: float, model: ModelConfig
) -> tuple[Rows, Rows | None]:
    """Whole conversations are held out, and none if their share is less than one."""
    assert store.ends is not None
    ends = read_tokens(store.ends, 0, store.ends.shape[0])
    starts: np.ndarray = np.append(0, ends[:-1])
    length = data.sequence_length
    total = int(ends[-1])
    most = int(np.sum(starts >= total - MOST_HELD_OUT))
    if store.has_pairs:
        starts, ends, most = starts.reshape(-1, 2), ends.reshape(-1, 2), most // 2
    held = np.zeros(len(ends), bool)
    if data.holdout_from == "end":
        held[len(ends) - min(int(len(ends) * holdout), most) :] = True
    else:
        held[choose_conversations(len(ends), total, holdout)] = True
    images = ImagesInRows(store.images, model) if store.images else None
    sizes = row_sizes(starts, ends, images)
    if np.all(sizes[held] > length):  # There is nothing to evaluate on.
        held[:] = False
    train = PackedConversations(store.tokens, starts[~held], ends[~held], length, images)
    require(
        len(train),
        f"All {train.count:,} conversations are longer than data.sequence_length={length}; raise "
        f"it, to {train.longest} for the longest.",
    )
    if held.any():
        return train, PackedConversations(store.tokens, starts[held], ends[held], length, images)
    if holdout:
        log.info("Too few conversations fit a row to hold any out; data.eval can name some.")
    return train, None
