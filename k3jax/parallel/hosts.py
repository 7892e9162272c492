"""What the processes of a job do together. Every one must make the same calls in the same order.

They must also come by the same path: on CPUs, a collective hangs if the processes compiled it under
different Python stacks.
"""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from k3jax.errors import UserError

_MESSAGE_BYTES = 1024


class SharedError(UserError):
    """Bad input that every process of the job has been told of."""


def is_first_host() -> bool:
    """Whether this is the process that writes the run folder's small files."""
    return jax.process_index() == 0


def can_share_programs() -> bool:
    """Whether a compilation cache is safe. On CPUs only process 0 would find its programs there,
    and their collectives can then hang."""
    return jax.process_count() == 1 or jax.default_backend() != "cpu"


def _same(x: Array) -> Array:
    """Unlike `reshard` it records no stack, so the processes may come by different paths."""
    return x


def start_from_every_host(x: np.ndarray) -> Array:
    """Launches `from_every_host`, behind whatever the devices are running, and does not wait."""
    devices = np.array([jax.local_devices(process) for process in range(jax.process_count())])
    mesh = jax.sharding.Mesh(devices, ("process", "device"))
    with jax.set_mesh(mesh):
        by_process = jax.NamedSharding(mesh, jax.P("process"))
        rows = jax.make_array_from_process_local_data(by_process, x[None])
        return jax.jit(_same, out_shardings=jax.P())(rows)


def finish_from_every_host(gathered: Array) -> np.ndarray:
    # `process_allgather` waits for one local device, so a job could end with the others still busy.
    return np.asarray(gathered.block_until_ready().addressable_data(0))


def from_every_host(x: np.ndarray) -> np.ndarray:
    """[...] -> [processes, ...]."""
    return x[None] if jax.process_count() == 1 else finish_from_every_host(start_from_every_host(x))


def to_host(x: Array) -> np.ndarray:
    """The whole array, on every process."""
    if not isinstance(x, Array) or x.is_fully_addressable:
        return np.asarray(x)
    return np.asarray(jax.reshard(x, jax.P()).addressable_data(0))


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Ends with a barrier. If any process met bad input, all raise, so none is left waiting."""

    def share(message: str) -> list[str]:
        padded = message.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        rows = from_every_host(np.frombuffer(padded, np.uint8))
        return [row.tobytes().decode(errors="ignore").strip() for row in rows]

    try:
        yield
    except (UserError, OSError) as error:
        if jax.process_count() == 1:
            raise
        share(str(error))
        raise SharedError(str(error)) from error
    for process, message in enumerate(share("")):
        if message:
            raise SharedError(f"On process {process}: {message}")
