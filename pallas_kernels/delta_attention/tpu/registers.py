"""Small operations on values inside a TPU kernel."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import lane_groups, precision
from pallas_kernels.devices import target_platform, tpu_generation

CHUNK = 128
HEAD_SIZE = 128


def is_recent_chip() -> bool:
    """From v6e on, the MXU is 256 wide and the vector unit has bfloat16. So has the interpreter."""
    return target_platform() != "tpu" or tpu_generation() >= 6


def operand(x: Array, dtype: jnp.dtype) -> Array:
    """Holds what a matmul will round in the type that this chip masks and rescales fastest."""
    return x.astype(dtype if is_recent_chip() else jnp.float32)


def matmul(a: Array, b: Array, dtype: jnp.dtype, contract: tuple[int, int] = (2, 1)) -> Array:
    """[G, M, K] x [G, K, N] -> float32 [G, M, N], or over the other axes that `contract` names."""

    def dot(a: Array, b: Array) -> Array:
        batch = tuple(range(a.ndim - 2))
        left, right = (axis + a.ndim - 3 for axis in contract)
        dimensions = (((left,), (right,)), (batch, batch))
        a, b = a.astype(dtype), b.astype(dtype)
        return jax.lax.dot_general(a, b, dimensions, precision(dtype), jnp.float32)

    if is_recent_chip():
        return dot(a, b)
    # Here Mosaic rounds in one instruction, not five, only if the matmul directly follows.
    return jnp.stack([dot(*pair) for pair in zip(jnp.unstack(a), jnp.unstack(b), strict=True)])


def short_matmul(a: Array, b: Array, dtype: jnp.dtype) -> Array:
    """`matmul` for few rows, where loading b is the cost. A wide MXU loads two heads' at once."""
    if len(a) == 1 or not is_recent_chip():
        return matmul(a, b, dtype)
    if len(a) % 2:
        return jnp.concatenate([short_matmul(a[:-1], b[:-1], dtype), matmul(a[-1:], b[-1:], dtype)])
    pairs = stack_rows(jnp.split(a, 2)), jnp.concatenate(jnp.split(b, 2), axis=2)
    first, second = halves(matmul(*pairs, dtype))
    return jnp.concatenate([first[..., :CHUNK], second[..., CHUNK:]])


def sum_rows(terms: Sequence[tuple[Array, Array]], dtype: jnp.dtype) -> Array:
    """For each (mask [C, C], x [G, C, D]), row t adds up the rows of x that mask[t] marks."""
    weights = jnp.concatenate([mask.astype(jnp.float32) for mask, _ in terms], axis=1)
    heads_side_by_side = flat(stack_rows([operand(x, dtype) for _, x in terms]))
    return by_head(matmul(weights[None], heads_side_by_side[None], dtype)[0])


def keep(mask: Array | None, x: Array, rows: slice = slice(None)) -> Array:
    if mask is None:
        return x
    if x.shape[-1] > CHUNK:
        return jnp.concatenate([keep(mask, x[..., part], rows) for part in lane_groups(x)], axis=-1)
    return jnp.where(mask[rows], x, jnp.zeros((), x.dtype))


def indices(rows: int = CHUNK) -> tuple[Array, Array]:
    t, s = (jax.lax.broadcasted_iota(jnp.int32, (rows, CHUNK), axis) for axis in (0, 1))
    return t, s


def stack_rows(parts: Sequence[Array]) -> Array:
    return jnp.concatenate(parts, axis=1)


def halves(x: Array) -> tuple[Array, Array]:
    return x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]


def pad_rows(x: Array) -> Array:
    """Appends zero rows up to a chunk. The compiler does not load them into the MXU."""
    missing = CHUNK - x.shape[1]
    return stack_rows([x, jnp.zeros((len(x), missing, x.shape[2]), x.dtype)]) if missing else x


def by_head(x: Array) -> Array:
    """[rows, G * D] -> [G, rows, D]. The pieces are whole registers, so nothing moves."""
    return jnp.stack(jnp.split(x, x.shape[1] // HEAD_SIZE, axis=1))


def flat(x: Array) -> Array:
    return jnp.concatenate(jnp.unstack(x), axis=1)
