"""Sorts (token, expert) pairs by expert, and back. No gradient here needs a scatter."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.devices import target_platform
from pallas_kernels.recomputation import kept_from


@dataclasses.dataclass(frozen=True)
class Sorting:
    """Of N tokens' k pairs each, which are C in all."""

    order: Array  # [C]: the pair in each row.
    place: Array  # [N, k]: the row of each pair.
    sizes: Array  # [E]: the rows of each expert.
    is_plain: bool  # Whether to leave the derivatives to JAX.

    def spread(self, x: Array) -> Array:
        """[N, L] -> [C, L]: each row's token."""
        return (_spread.fun if self.is_plain else _spread)(x, self.order, self.place)

    def summed(self, rows: Array) -> Array:
        """[C, L] -> [N, L]: the sum of each token's rows."""
        return (_summed.fun if self.is_plain else _summed)(rows, self.order, self.place)

    def in_order(self, values: Array) -> Array:
        """[N, k] -> [C]."""
        arguments = (values.ravel(), self.order, self.place.ravel())
        return (_permuted.fun if self.is_plain else _permuted)(*arguments)

    def window(self, start: Array | int, size: int) -> "Sorting":
        """Of so many rows alone. The pairs outside them get some row of the window."""
        if size == len(self.order):
            return self
        order = jax.lax.dynamic_slice_in_dim(jnp.pad(self.order, (0, size)), start, size)
        edges = jnp.cumulative_sum(self.sizes, include_initial=True)
        sizes = jnp.diff(jnp.clip(edges - start, 0, size))
        return Sorting(order, jnp.clip(self.place - start, 0, size - 1), sizes, self.is_plain)

    def by_token(self, rows: Array) -> Array:
        """[C, L] -> [N, k, L]."""
        return _take(rows, self.place)


def sort_by_expert(experts: Array, count: int, is_plain: bool = False) -> Sorting:
    """Takes `experts` [N, k]. Those from `count` on come last, and belong to no group."""
    order = jnp.argsort(experts.ravel())
    place = jnp.argsort(order).reshape(experts.shape)
    sizes = jnp.sum(experts[..., None] == jnp.arange(count), (0, 1), jnp.int32)
    return Sorting(*kept_from("attention", (order, place, sizes)), is_plain)


def _take(x: Array, rows: Array) -> Array:
    return x.at[rows].get(mode="promise_in_bounds")


@jax.custom_vjp
def _spread(x: Array, order: Array, place: Array) -> Array:
    return _take(x, order // place.shape[1])


@jax.custom_vjp
def _summed(rows: Array, order: Array, place: Array) -> Array:
    return _take(rows, place).sum(1)


@jax.custom_vjp
def _permuted(values: Array, order: Array, place: Array) -> Array:
    if target_platform() == "tpu":  # It would gather one number at a time.
        return jax.lax.sort_key_val(place, values)[1]
    return _take(values, order)


_spread.defvjp(lambda x, *at: (_spread(x, *at), at), lambda at, d: (_summed(d, *at), None, None))
_summed.defvjp(lambda x, *at: (_summed(x, *at), at), lambda at, d: (_spread(d, *at), None, None))
_permuted.defvjp(
    lambda x, *at: (_permuted(x, *at), at), lambda at, d: (_permuted(d, *at[::-1]), None, None)
)
