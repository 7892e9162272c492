"""Batched generation from the KDA state and the MLA latent cache."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3jax.errors import require
from k3jax.inference.sampling import sample
from k3jax.model.model import Model, check_ids
from k3jax.model.state import Cache, empty_cache
from k3jax.parallel.sharding import BATCH, mesh_of, shard, shards

PREFILL_CHUNK = 512  # Long prompts go in by pieces, which bounds the memory they need.


def generate(
    model: Model,
    prompts: Iterable[Sequence[int]],
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    stop_ids: Iterable[int] | None = None,
) -> list[list[int]]:
    """Continues each prompt, and returns the new ids.

    Args:
        model: The model.
        prompts: Lists of ids, of any lengths.
        max_new_tokens: The most ids to add to each.
        temperature: 0 always takes the likeliest id.
        top_p: Samples only from the likeliest ids whose probabilities add up to this.
        seed: The same seed, prompts and settings give the same result.
        stop_ids: A row ends with the first of these that it produces. By default they are the
            model's end-of-text ids; pass () never to stop early.
    """
    prompts = list(prompts)
    results: list[list[int]] = [[] for _ in prompts]
    for new in stream(model, prompts, max_new_tokens, temperature, top_p, seed, stop_ids):
        for row, token in new.items():
            results[row].append(token)
    return results


def check_sampling(max_new_tokens: int, temperature: float, top_p: float, seed: int) -> None:
    for name, value in {"max_new_tokens": max_new_tokens, "seed": seed}.items():
        require(
            isinstance(value, int | np.integer) and 0 <= value < 2**32,
            f"{name} must be a whole number from 0 to 2^32 - 1, not {value!r}.",
        )
    require(0 <= temperature < math.inf, f"temperature must be 0 or more, not {temperature}.")
    require(0 < top_p <= 1, f"top_p must be above 0 and at most 1, not {top_p}.")


def stream(
    model: Model,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    temperature: float,
    top_p: float,
    seed: int,
    stop_ids: Iterable[int] | None,
) -> Iterator[dict[int, int]]:
    """`generate`, a step at a time: the new id of each row that has not ended."""
    rows = [np.asarray(prompt) for prompt in prompts]
    for row in rows:
        require(
            row.ndim == 1 and row.size and row.dtype.kind in "iu",
            "prompts must be a list of non-empty lists of ids, like [tokenizer.encode(text)].",
        )
        check_ids(row, model.config)
    check_sampling(max_new_tokens, temperature, top_p, seed)
    require(not np.isscalar(stop_ids), f"stop_ids must be a list of ids, not {stop_ids!r}.")
    stops = set(model.config.stop_ids if stop_ids is None else stop_ids)
    if not rows or not max_new_tokens:
        return

    with mesh_of(model):  # Never across a yield, or the caller would find itself inside it.
        spare_rows = [np.zeros(1, np.int32)] * (-len(rows) % shards(BATCH))
        logits, cache = _prefill(model, rows + spare_rows, int(max_new_tokens))
        key, ones = jax.random.key(seed), np.ones(len(logits), np.int32)
    running, tokens = list(range(len(rows))), ones
    for step in range(max_new_tokens):
        with mesh_of(model):
            if step:
                logits, cache = _extend(model, cache, logits, tokens[:, None], ones)
            tokens, finite = jax.device_get(_pick(logits, key, step, temperature, top_p))
        require(finite[running].all(), "The model's logits are not finite; check its weights.")
        yield {row: int(tokens[row]) for row in running}
        if not (running := [row for row in running if tokens[row] not in stops]):
            return


def _round_up(count: int, least: int) -> int:
    """To a power of two, so that similar requests share one compiled program."""
    return max(least, 1 << (count - 1).bit_length())


def _prefill(model: Model, rows: list[np.ndarray], max_new_tokens: int) -> tuple[Array, Cache]:
    lengths = np.array([len(row) for row in rows], np.int32)
    longest = int(lengths.max())
    chunk = min(PREFILL_CHUNK, _round_up(longest, 16))
    tokens = np.zeros((len(rows), longest + -longest % chunk), np.int32)
    for padded, row in zip(tokens, rows, strict=True):
        padded[: len(row)] = row
    cache = empty_cache(model.config, len(rows), _round_up(longest + max_new_tokens, 128))
    logits = shard(jnp.zeros((len(rows), model.head.shape[1]), jnp.float32), BATCH)
    for start in range(0, longest, chunk):
        new = np.clip(lengths - start, 0, chunk)
        logits, cache = _extend(model, cache, logits, tokens[:, start : start + chunk], new)
    return logits, cache


@jax.jit(donate_argnames="cache")
def _extend(
    model: Model, cache: Cache, logits: Array, tokens: Any, lengths: Any
) -> tuple[Array, Cache]:
    """A row that gets no new token keeps the logits that it had."""
    new_logits, cache = model.extend(cache, tokens, lengths)
    return jnp.where(shard(lengths, BATCH)[:, None] > 0, new_logits, logits), cache


@jax.jit
def _pick(
    logits: Array, key: Array, step: Any, temperature: Any, top_p: Any
) -> tuple[Array, Array]:
    def pick(row: Array, logits: Array) -> Array:
        return sample(
            jax.random.fold_in(jax.random.fold_in(key, row), step), logits, temperature, top_p
        )

    logits = shard(logits)
    return jax.vmap(pick)(jnp.arange(len(logits)), logits), jnp.isfinite(logits).all(-1)
