"""Context parallelism: each device along `context` holds one unbroken piece of every row.

All of this runs inside `per_shard`. Segment ids are as `BatchInfo` promises them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from k3jax.parallel.sharding import split_over
from pallas_kernels.arrays import matmul, pad_to_multiple
from pallas_kernels.softmax_attention.latent import latent_attention

AXIS = "context"


def rows_are_split() -> bool:
    return bool(split_over(AXIS))


def _from_previous(x: Array) -> Array:
    """The first piece gets zeros."""
    return jax.lax.ppermute(x, AXIS, [(i, i + 1) for i in range(jax.lax.axis_size(AXIS) - 1)])


def halo(x: Array, segment_ids: Array | None, reach: int) -> Array:
    """The `reach` tokens before the piece x [B, T, C]. Those of other documents are zero."""
    before = _from_previous(x[:, x.shape[1] - reach :])
    if segment_ids is None:
        return before
    same = _from_previous(segment_ids[:, x.shape[1] - reach :]) == segment_ids[:, :1]
    return jnp.where(same[..., None], before, 0)


def state_exchange(segment_ids: Array | None) -> Partial:
    """The `exchange` that `kda_piece` asks for."""
    if segment_ids is None:
        return Partial(_incoming_state, jnp.ones(1, bool))
    return Partial(_incoming_state, _from_previous(segment_ids[:, -1]) == segment_ids[:, 0])


def _incoming_state(continues: Array, transition: Array, final: Array) -> Array:
    """Composes the earlier pieces' maps S -> A S + Z. `continues` [B] is false at a new document.

    Gathering every piece's map would cost a device more with each piece added. So the devices trade
    instead: each takes all the pieces of a few heads, runs along them, and hands the states back.
    """
    continues = continues[:, None, None, None]
    batch, heads, size, _ = final.shape
    maps = jnp.concatenate([jnp.where(continues, transition, 0), final], axis=-1)
    count = jax.lax.axis_size(AXIS)
    maps = pad_to_multiple(maps.reshape(batch * heads, size, -1), count, axis=0)
    maps = jax.lax.all_to_all(maps.reshape(count, -1, *maps.shape[1:]), AXIS, 0, 0)

    def apply(state: Array, piece: Array) -> tuple[Array, Array]:
        return matmul(piece[..., :size], state, state.dtype) + piece[..., size:], state

    _, states = jax.lax.scan(apply, jnp.zeros_like(maps[0, ..., size:]), maps)
    states = jax.lax.all_to_all(states, AXIS, 0, 0).reshape(-1, *final.shape[2:])
    return jnp.where(continues, states[: batch * heads].reshape(final.shape), 0)


def zigzag(x: Array) -> Array:
    """Swaps the second half of x [B, T, ...] with the piece that is as far from the row's end as
    this one is from its start. Each device then has as many tokens to look back on as any other."""
    count = jax.lax.axis_size(AXIS)
    first, second = jnp.split(x, 2, axis=1)
    second = jax.lax.ppermute(second, AXIS, [(i, count - 1 - i) for i in range(count)])
    return jnp.concatenate([first, second], axis=1)


def traded_places(index: Any, count: int) -> Array:
    """Which of a row's 2 * count half pieces device `index` holds after `zigzag`."""
    return jnp.array([2 * index, 2 * (count - 1 - index) + 1])


def whole_row(x: Array) -> Array:
    """[B, T, ...] -> [2 * count, B, T / 2, ...]: every piece's halves, in order."""
    return jax.lax.all_gather(halves(x, axis=1), AXIS, tiled=True)


def halves(x: Array, axis: int) -> Array:
    return jnp.stack(jnp.split(x, 2, axis))


def own_places() -> Array:
    return traded_places(jax.lax.axis_index(AXIS), jax.lax.axis_size(AXIS))


def back_home(x: Array, axis: int) -> Array:
    """Undoes `zigzag` and then `halves`. `axis` is the result's axis of tokens."""
    by_token = jnp.concatenate(jnp.unstack(x), axis).swapaxes(1, axis)
    return zigzag(by_token).swapaxes(1, axis)


def attend_to_row(
    q: Array,
    latents: Array,
    key_up: Array,
    value_up: Array,
    segment_ids: Array | None,
    **kernel_options: Any,
) -> tuple[Array, Array]:
    """MLA over the whole row, as `causal_attention` would give it for this piece.

    The queries q [B, H, T, K] come from tokens that went through `zigzag`. The `latents`
    [B, T, L], the ids and the results are of the piece itself.
    """
    ids = jnp.ones(latents.shape[:2], jnp.int32) if segment_ids is None else segment_ids
    keys = (whole_row(latents), key_up, value_up, whole_row(ids))
    out, peaks = latent_attention(halves(q, axis=2), own_places(), *keys, **kernel_options)
    return back_home(out, axis=2), back_home(peaks, axis=2)
