"""`ragged_all_to_all`, and a stand-in with its contract for CPUs, on which XLA lacks it."""

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.parallel.expert_plan import Route
from pallas_kernels.devices import target_platform


def ragged_all_to_all(operand: Array, output: Array, route: Route, axis: str) -> Array:
    """Writes slices of every device's `operand` into `output`, whose other rows are kept."""
    if target_platform() == "cpu":
        return around_the_ring(operand, output, route, axis)
    return jax.lax.ragged_all_to_all(operand, output, *route, axis_name=axis)


def around_the_ring(operand: Array, output: Array, route: Route, axis: str) -> Array:
    """Each operand visits every device, which copies out its slices: one operand at a time."""
    count, here = jax.lax.axis_size(axis), jax.lax.axis_index(axis)
    starts, _, targets, sizes = (x.reshape(count, -1) for x in route)
    starts, targets = (jax.lax.all_to_all(x, axis, 0, 0) for x in (starts, targets))
    rows = jnp.arange(len(output))[:, None]

    def visit(step: Array, arrays: tuple[Array, Array]) -> tuple[Array, Array]:
        visitor, output = arrays
        source = (here - step) % count
        within = rows - targets[source]  # [row, slice]
        inside = (within >= 0) & (within < sizes[source])
        copied = visitor[jnp.sum(starts[source] + within, axis=1, where=inside)]
        output = jnp.where(jnp.expand_dims(inside.any(1), range(1, output.ndim)), copied, output)
        return jax.lax.ppermute(visitor, axis, [(i, (i + 1) % count) for i in range(count)]), output

    return jax.lax.fori_loop(0, count, visit, (operand, output))[1]
