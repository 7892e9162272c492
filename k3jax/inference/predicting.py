"""Drafts from the multi-token prediction layer, made on the devices after a step has sampled.

The layer has a KV cache of its own, as one more layer of the pool. So it reads every token that the
step kept, those of prompts too, each beside the token that came next.
"""

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.inference import picking, sampling
from k3jax.inference.forward import ON_DEVICE, POSITION, TOKEN, Part, at_last_token, flat_batch
from k3jax.inference.sequences import Sizes
from k3jax.model.cache import POOL
from k3jax.model.model import Model
from k3jax.model.types import BatchInfo, CacheIndex
from k3jax.parallel.sharding import BATCH, per_replica_rows, shard


def _kept_tokens(parts: list[Part], latest: Array) -> list[Part]:
    """The rows without their rejected drafts, and with each token replaced by the next."""
    kept = []
    for part in parts:
        tokens, lengths, index, following = part
        own = latest[index.slots]
        if part is parts[0] and tokens.shape[1] > 1:
            lengths = jnp.clip(own[:, POSITION] - index.cached, 0, lengths)
        last = jnp.where(following == ON_DEVICE, own[:, TOKEN], following)[:, None]
        is_last = jnp.arange(tokens.shape[1]) == lengths[:, None] - 1
        shifted = jnp.where(is_last, last, jnp.roll(tokens, -1, 1))
        kept.append(Part(shifted, lengths, index, following))
    return kept


def _row_ends(hidden: Array, info: BatchInfo) -> tuple[Array, CacheIndex, Array]:
    """For all the parts' rows: the last output [B, 1, D], the place after it, and if it is real."""
    ends = []
    for part, rows in zip(info.parts, info.split(hidden), strict=True):
        assert part.cache_index
        index = part.cache_index._replace(cached=part.cache_index.cached + part.lengths)
        ends.append((at_last_token(rows, part.lengths)[:, None], index, part.lengths > 0))
    return jax.tree.map(lambda *each: jnp.concatenate(each), *ends)


def _sample_draft(
    number: Array, logits: Array, latest: Array, table: Array, index: CacheIndex, is_real: Array
) -> tuple[Array, Array]:
    """Returns the ids [B, 1], and `latest` with them.

    A draft is drawn with the random key that its token will be. So wherever the layer's
    distribution is close to the model's, the two draws agree, at any temperature.
    """
    table = jnp.concatenate([table, table[::-1][: len(logits) - len(table)]])  # See `Forwarded`.
    draws = table[:, picking.DRAW] + index.cached + 1 - table[:, picking.POSITION] + number
    tokens = sampling.sample(logits[:, 0], picking.settings_in(table), draws)
    places = latest.at[jnp.where(is_real, index.slots, len(latest)), TOKEN + 1 + number]
    return tokens[:, None], places.set(tokens, mode="drop")


def predict(
    sizes: Sizes,
    model: Model,
    pool: Array,
    latest: Array,
    hidden: Array,
    parts: list[Part],
    table: Array,
    count: Array,
) -> tuple[Array, Array, Array]:
    """Makes `count` drafts a row. Returns them by slot for every process, the pool and `latest`.

    `table` is the one that the step sampled by.
    """
    tokens, info = flat_batch(per_replica_rows(_kept_tokens, parts, latest))
    out = model.predict_next(hidden, tokens, info, {POOL: pool})
    hidden, index, is_real = per_replica_rows(_row_ends, out.hidden, info)

    def draft(number: Array | int, hidden: Array, latest: Array) -> tuple[Array, Array]:
        arrays = (model.logits(hidden), latest, shard(table, BATCH), index, is_real)
        return per_replica_rows(_sample_draft, jnp.asarray(number), *arrays)

    def draft_again(number: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        """From the layer's own output. Drafts past the edge have no page, and go unverified."""
        hidden, pool, tokens, latest = state
        cached = index.cached + number - 1
        is_inside = is_real & (cached // sizes.page_size == (index.cached - 1) // sizes.page_size)
        info = BatchInfo.after_cache(index._replace(cached=cached), jnp.int32(is_inside), 1)
        out = model.predict_next(hidden, tokens, info, {POOL: pool})
        return out.hidden, out.cache[POOL], *draft(number, out.hidden, latest)

    state = (hidden, out.cache[POOL], *draft(0, hidden, latest))
    if sizes.draft_tokens > 1:
        state = jax.lax.fori_loop(1, count, draft_again, state)
    _, pool, _, latest = state
    return shard(latest[:, TOKEN + 1 :]), pool, latest
