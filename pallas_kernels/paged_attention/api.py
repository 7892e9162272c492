"""Picks the paged attention for the mesh's device."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import LANES
from pallas_kernels.devices import (
    HOPPER_ALONE,
    Interpret,
    Kernel,
    Kernels,
    choose,
    resolve,
    tpu_only,
    tpu_or_xla,
)
from pallas_kernels.paged_attention import hopper, tpu, xla


def pool_dtype(dtype: Any) -> jnp.dtype:
    """A pool holds bits, so that no compiler rounds or widens whatever else is kept in it."""
    return jnp.dtype(f"uint{8 * jnp.dtype(dtype).itemsize}")


def pool_width(size: int) -> int:
    """A TPU's memory has rows of whole registers. Left to pad them, XLA may transpose the pool."""
    return size + -size % LANES if tpu_or_xla() == "tpu" else size


def _kernels(suits_tpu: bool, *job: Any) -> Kernels:
    gpus = {"hopper": Kernel(left_to_xla=hopper.unsupported(*job)), "gpu": HOPPER_ALONE}
    return {**tpu_only(suits_tpu), **gpus}


def choose_paged_attention(width: int, value_size: int, dtype: Any) -> tuple[str, str | None]:
    """What `paged_attention` picks for pages of the usual sizes, and why if it falls back."""
    return choose(_kernels(True, width, value_size, jnp.dtype(dtype)))


def paged_attention(
    q: Array,
    pool: Array,
    layer: Array,
    pages: Array,
    visible: Array,
    value_size: int,
    implementation: str | None = None,
    interpret: Interpret = False,
) -> tuple[Array, Array]:
    """Each query attends to the first entries of its row's pages. It has no gradient.

    An entry is both key and value, as in MLA once the up-projections are folded in. Pages that no
    query sees are not read, and the rest of a row's last page may hold any bits.

    Args:
        q: [B, N, W], already scaled.
        pool: [L, G, S, W]: each layer's G pages of S entries, as the bits of q's dtype.
        layer: Which one to read. Slicing or reshaping the pool could make XLA copy all of it.
        pages: [B, P]: each row's pages, in order.
        visible: [B, N]: how many entries each query sees.
        value_size: An entry's value is its first V channels.
        implementation: See `devices.resolve`. All but "tpu" and "hopper" run XLA's form, which
            also takes the shapes that those do not suit.
        interpret: Whether to run a kernel in the interpreter.

    Returns:
        The float32 output [B, N, V], and the log of each softmax's denominator [B, N], by which
        results over parts of a row can be merged. A query that sees nothing gets 0 and -1e30.
    """
    suits_tpu = bool(interpret) or tpu.suits(pool, pages)
    kernels = _kernels(suits_tpu, q.shape[2], value_size, q.dtype, pool.shape[2])
    implementation = resolve("paged_attention", kernels, implementation, interpret)
    if module := {"tpu": tpu, "hopper": hopper}.get(implementation):
        return module.attend(q, pool, layer, pages, visible, value_size, interpret)
    return xla.attend(q, pool, layer, pages, visible, value_size)
