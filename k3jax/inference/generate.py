"""Generation for scripts: one batch, a cache of its own, and only the programs that it needs."""

import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3jax.errors import require
from k3jax.inference import sampling
from k3jax.inference.requests import check_prompt, check_sampling, check_stop_ids
from k3jax.model.cache import private_cache
from k3jax.model.images import Placed, expand_rows
from k3jax.model.model import Images, Model
from k3jax.model.splicing import ImageTokens, tokens_of
from k3jax.model.types import BatchInfo, Cache, CacheIndex
from k3jax.parallel.sharding import BATCH, mesh_of, shard, shards

PREFILL_CHUNK = 512  # Long prompts go in by pieces, which bounds the memory they need.

type Past = tuple[Cache, CacheIndex]


def generate(
    model: Model,
    prompts: Iterable[Sequence[int]],
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    *,
    images: Images | None = None,
    top_p: float = 1.0,
    top_k: int = 0,
    seed: int | None = None,
    stop_ids: Iterable[int] | None = None,
) -> list[list[int]]:
    """Continues each prompt, and returns the new ids.

    Args:
        model: The model.
        prompts: Lists of ids, of any lengths.
        max_new_tokens: The most ids to add to each.
        temperature: 0 always takes the likeliest id.
        images: For each prompt, a path, bytes or a Pillow image for each placeholder in it.
        top_p: Samples only from the likeliest ids whose probabilities add up to this.
        top_k: Samples only from so many of the likeliest ids, unless it is 0. `top_p` applies to
            what this leaves.
        seed: The same seed, prompts and settings give the same result. With none, each call
            gets a new one.
        stop_ids: A row ends with the first of these that it produces. By default they are the
            model's end-of-text ids; pass () never to stop early.
    """
    rows = [check_prompt(prompt, model.config) for prompt in prompts]
    check_sampling(max_new_tokens, temperature, top_p, seed)
    require(
        isinstance(top_k, int | np.integer) and 0 <= top_k < 2**31,
        f"top_k must be a whole number, or 0 for no limit, not {top_k!r}.",
    )
    stops = check_stop_ids(stop_ids, model.config)
    expansions = expand_rows(rows, images, model.config)
    rows = [np.repeat(row, each.repeats) for row, each in zip(rows, expansions, strict=True)]
    results: list[list[int]] = [[] for _ in rows]
    if not rows or not max_new_tokens:
        return results

    if seed is None:
        seed = sampling.new_seed(model) if temperature else 0
    running = list(range(len(rows)))
    with mesh_of(model):
        rows += [np.zeros(1, np.int32)] * (-len(rows) % shards(BATCH))
        logits, past = _prefill(model, rows, [x.images for x in expansions], int(max_new_tokens))
        settings = sampling.Settings.of([(seed, temperature, top_p, top_k, 0)] * len(rows))
        tokens = ones = np.ones(len(rows), np.int32)
        for step in range(max_new_tokens):
            if step:
                logits, past = _extend(model, past, logits, tokens[:, None], ones)
            tokens, finite = jax.device_get(_pick(logits, settings, step))
            require(finite[running].all(), sampling.NOT_FINITE)
            for row in running:
                results[row].append(int(tokens[row]))
            if not (running := [row for row in running if tokens[row] not in stops]):
                break
    return results


def round_up(count: int, least: int) -> int:
    """To a power of two, so that similar requests share one compiled program."""
    return max(least, 1 << (count - 1).bit_length())


def _prefill(
    model: Model, rows: list[np.ndarray], images: list[list[Placed]], max_new_tokens: int
) -> tuple[Array, Past]:
    lengths = np.array([len(row) for row in rows], np.int32)
    longest = int(lengths.max())
    chunk = min(PREFILL_CHUNK, round_up(longest, 16))
    tokens = np.zeros((len(rows), longest + -longest % chunk), np.int32)
    for padded, row in zip(tokens, rows, strict=True):
        padded[: len(row)] = row
    past = private_cache(model.config, len(rows), round_up(longest + max_new_tokens, 128))
    logits = shard(jnp.zeros((len(rows), model.head.shape[1]), jnp.float32), BATCH)
    encoded = functools.cache(lambda image: np.asarray(tokens_of(model, image)))
    for start in range(0, longest, chunk):
        new, own = np.clip(lengths - start, 0, chunk), None
        if any(images):
            own = ImageTokens.none((len(rows), chunk), model.config.width, model.config.dtype)
            for number, placed in enumerate(images):
                own.fill((number, 0), placed, (start, start + chunk), encoded)
        logits, past = _extend(model, past, logits, tokens[:, start : start + chunk], new, own)
    return logits, past


@jax.jit(donate_argnames="past")
def _extend(
    model: Model,
    past: Past,
    logits: Array,
    tokens: Array,
    lengths: Array,
    images: ImageTokens | None = None,
) -> tuple[Array, Past]:
    """A row that gets no new token keeps the logits that it had."""
    cache, index = past
    hidden, cache = model.extend(
        cache, tokens, BatchInfo.after_cache(index, lengths, tokens.shape[1]), images
    )
    last = shard(lengths, BATCH)[:, None] - 1
    new_logits = model.logits(
        jnp.sum(hidden, 1, where=(jnp.arange(tokens.shape[1]) == last)[..., None])
    )
    logits = jnp.where(last >= 0, new_logits, logits)
    return logits, (cache, index._replace(cached=index.cached + lengths))


@jax.jit
def _pick(logits: Array, settings: sampling.Settings, step: Array) -> tuple[Array, Array]:
    logits = shard(logits)
    draws = step * len(logits) + jnp.arange(len(logits))  # The rows share a seed.
    return sampling.sample(logits, settings, draws), jnp.isfinite(logits).all(-1)
