"""`ragged_all_to_all`, and a stand-in with its contract for devices on which XLA's fails.

XLA has none for CPUs. On GPUs it raises where they have no peer access, and wrong results have been
reported from it (marin#8077), so each mesh of GPUs is tried when it is made.
"""

import logging
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P
from jax.sharding import AbstractMesh, Mesh

from k3jax.parallel.expert_plan import Route
from k3jax.parallel.hosts import from_every_host
from pallas_kernels.devices import target_platform

type Exchange = Callable[[Array, Array, Route, str], Array]

log = logging.getLogger(__name__)
# By the mesh's shape, which is all that a trace can see of it: why XLA's exchange failed, or None.
_faults: dict[tuple[int, ...], str | None] = {}


def ragged_all_to_all(operand: Array, output: Array, route: Route, axis: str) -> Array:
    """Writes slices of every device's `operand` into `output`, whose other rows are kept."""
    return choose_exchange()(operand, output, route, axis)


def choose_exchange() -> Exchange:
    """The one for the current mesh."""
    if target_platform() == "cpu" or known_fault(jax.sharding.get_abstract_mesh()):
        return around_the_ring
    return by_xla


def by_xla(operand: Array, output: Array, route: Route, axis: str) -> Array:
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


def known_fault(mesh: AbstractMesh) -> str | None:
    """What `vet_exchange` found on a mesh of this shape."""
    return _faults.get(mesh.axis_sizes)


def vet_exchange(mesh: Mesh, axis: str) -> None:
    """Sends this mesh around the ring if XLA's exchange fails on any process. All must call it."""
    if mesh.axis_sizes in _faults:
        return
    try:
        wrong = count_differences(by_xla, mesh, axis)
        fault = f"XLA's ragged all-to-all got {wrong:,} values wrong" if wrong else None
    except jax.errors.JaxRuntimeError as error:
        fault = f"XLA's ragged all-to-all failed: {str(error).splitlines()[0][:200]}"
    if from_every_host(np.array(fault is not None)).any():
        fault = fault or "XLA's ragged all-to-all failed in another process"
        log.warning("%s. Tokens will reach their experts around a ring, which is slower.", fault)
    _faults[mesh.axis_sizes] = fault


def random_routes(devices: int, rows: int, seed: int) -> Route:
    """Every device's route, stacked: uneven slices of its `rows`, of which some are empty."""
    rng, slices = np.random.default_rng(seed), 2 * devices
    sizes = rng.integers(rows // slices + 1, size=(devices, devices, 2))  # [source, target, slice]
    sizes *= rng.random(sizes.shape) < 0.8

    def offsets(sizes: np.ndarray) -> np.ndarray:
        flat = sizes.reshape(devices, -1)
        return (flat.cumsum(1) - flat).reshape(sizes.shape)

    received = sizes.swapaxes(0, 1)
    parts = (offsets(sizes), sizes, offsets(received).swapaxes(0, 1), received)
    return Route(*(jnp.asarray(part.reshape(devices, -1), jnp.int32) for part in parts))


def count_differences(exchange: Exchange, mesh: Mesh, axis: str, rows: int = 4096) -> int:
    """In how many values `exchange` differs from the ring, over a chain of calls as in a step."""
    devices, width = mesh.shape[axis], 256

    def local() -> Array:
        routes = [random_routes(devices, rows, seed) for seed in range(4)]
        here, place = jax.lax.axis_index(axis), jax.lax.axis_index(mesh.axis_names)
        first = jax.random.bits(jax.random.key(place), (rows, width), jnp.uint16)

        def chain(exchange: Exchange) -> Array:
            x = first
            for route in routes:
                x = exchange(x, x + 1, Route(*(part[here] for part in route)), axis)
            return x

        return jax.lax.psum(jnp.sum(chain(exchange) != chain(around_the_ring)), mesh.axis_names)

    with jax.set_mesh(mesh):
        compare = jax.jit(jax.shard_map(local, in_specs=(), out_specs=P(), check_vma=False))
        return sum(int(compare()) for _ in range(2))
