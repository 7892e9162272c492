"""Picks each row's next token from its logits."""

import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3jax.model.model import Model
from k3jax.parallel.hosts import from_every_host

NOT_FINITE = "The model's logits are not finite; check its weights."


class Settings(NamedTuple):
    """Each is [B]."""

    seed: Array
    temperature: Array  # 0 takes the likeliest id.
    top_p: Array  # Of those that `top_k` leaves, the fewest whose share of the probability is this.
    top_k: Array  # Only so many of the likeliest ids can be drawn, unless it is 0.
    min_p: Array  # First, an id is dropped if it is less likely than this share of the likeliest.

    @classmethod
    def of(cls, rows: Sequence[tuple[int, float, float, int, float]]) -> "Settings":
        dtypes = (np.uint32, np.float32, np.float32, np.int32, np.float32)
        return cls._make(map(np.array, zip(*rows, strict=True), dtypes))


def new_seed(model: Model) -> int:
    """If the model lies on several processes, all must call this, and all get the same."""
    seed = np.array(secrets.randbits(32), np.uint32)
    is_local = all(x.is_fully_addressable for x in jax.tree.leaves(model) if isinstance(x, Array))
    return int(seed if is_local else from_every_host(seed)[0])


def _fewest_best(gaps: Array, weights: Array, wanted: Array) -> Array:
    """Marks the fewest ids whose `weights` [B, V] add up to `wanted` [B], and at least one.

    They are taken by `gaps` [B, V], how far each logit is below the best, and in a tie by id.
    Such floats are ordered as their bits are, so the last one's gap is found bit by bit. That is
    far cheaper than sorting a large vocabulary.
    """
    bits, wanted = jax.lax.bitcast_convert_type(gaps, jnp.int32), wanted[:, None]

    def weight_before(gap: Array) -> Array:
        return jnp.sum(weights, -1, where=bits < gap, keepdims=True)

    def try_bit(turn: Array, gap: Array) -> Array:
        trial = gap | 1 << 30 - turn
        return jnp.where(weight_before(trial) < wanted, trial, gap)

    last = jax.lax.fori_loop(0, 31, try_bit, jnp.zeros_like(bits[:, :1]))
    earlier_ties = jnp.cumsum(bits == last, -1) - 1
    is_needed = (earlier_ties == 0) | (weight_before(last) + earlier_ties * weights < wanted)
    return (bits < last) | ((bits == last) & is_needed)


def likeliest_ids(logits: Array) -> Array:
    """`argmax` over the last axis, in two plain reductions, which a CPU does many times faster."""
    ids, last = jnp.arange(logits.shape[-1], dtype=jnp.float32), logits.shape[-1] - 1
    is_best = logits == logits.max(-1, keepdims=True)
    return jnp.where(is_best, ids, last).min(-1).astype(jnp.int32)


class Needs(NamedTuple):
    """The costly parts of sampling that a program runs, whatever its rows ask for.

    Without these, a program skips what no row needs. But a GPU waits for the host at each
    conditional, so there the host picks one of a few programs that have none.
    """

    top_p: bool
    top_k: bool  # And the likeliest tokens' scores.


def branch[T](is_needed: Array | bool, work: Callable[[], T], instead: Callable[[], T]) -> T:
    """`lax.cond`, unless the answer is known already."""
    if isinstance(is_needed, bool):
        return work() if is_needed else instead()
    return jax.lax.cond(is_needed, work, instead)


def sample(logits: Array, settings: Settings, draws: Array, needs: Needs | None = None) -> Array:
    """Maps logits [B, V] to ids [B]. A row's random key is made of its seed and `draws` [B]."""
    has_top_p, has_top_k = needs or (jnp.any(settings.top_p < 1), jnp.any(settings.top_k > 0))
    seed, temperature, top_p, top_k, min_p = settings
    likeliest = likeliest_ids(logits)

    def within_top_k(gaps: Array) -> Array:
        kept = _fewest_best(gaps, jnp.ones_like(gaps), jnp.where(top_k > 0, top_k, jnp.inf))
        return jnp.where(kept, gaps, jnp.inf)

    def within_top_p(gaps: Array) -> Array:
        probabilities = jax.nn.softmax(scaled(gaps))
        kept = _fewest_best(gaps, probabilities, jnp.where(top_p < 1, top_p, jnp.inf))
        return jnp.where(kept, gaps, jnp.inf)

    def scaled(gaps: Array) -> Array:
        return -gaps / jnp.maximum(temperature, 1e-30)[:, None]

    def draw_one(seed: Array, draw: Array, row: Array) -> Array:
        key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), draw)
        return jax.random.categorical(key, row).astype(jnp.int32)

    def drawn() -> Array:
        gaps = jnp.abs(logits.max(-1, keepdims=True) - logits).astype(jnp.float32)
        gaps = jnp.where(scaled(gaps) < jnp.log(min_p)[:, None], jnp.inf, gaps)
        fewer = branch(has_top_k, lambda: within_top_k(gaps), lambda: gaps)
        kept = branch(has_top_p, lambda: within_top_p(fewer), lambda: fewer)
        return jnp.where(temperature > 0, jax.vmap(draw_one)(seed, draws, scaled(kept)), likeliest)

    return branch(needs is not None or jnp.any(temperature > 0), drawn, lambda: likeliest)
