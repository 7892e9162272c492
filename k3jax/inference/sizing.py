"""Shares a device's free memory between the cache and the programs that work on it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from k3jax.inference.config import EngineConfig, cache_bytes, choose_sizes, host_share
from k3jax.inference.images import tower_bytes
from k3jax.inference.programs import ProgramKey, compile_programs, largest_shapes
from k3jax.inference.sequences import Sizes
from k3jax.model.model import Model
from k3jax.model.trees import bytes_per_device
from k3jax.parallel.hosts import from_every_host
from pallas_kernels.arrays import ceil_div

MIB = 2**20
# Figures are rounded to this, so that the next start has the same shapes and finds its programs on
# disk.
UNIT = 256 * MIB
SPARE = 2 * UNIT  # For results that wait to be read, and for the gaps between allocations.


class Room(NamedTuple):
    device: int | None  # The bytes of each that are free, or None on a CPU.
    host: int  # What each device's evicted prefixes may take of its host.


def free_bytes(stats: Mapping[str, int], weights: int) -> int:
    """The most that one array can take, from a device's `memory_stats`.

    On a GPU, `bytes_limit` may be the whole card while JAX has reserved only `pool_bytes` of it
    (xla#48985). An array must then lie in that pool or in a new one, beside the driver's own needs.
    """
    used = weights + max(stats["bytes_in_use"] - weights, 0) // UNIT * UNIT
    limit = stats["bytes_limit"]
    pool = min(stats.get("pool_bytes") or limit, limit)
    return max(pool - used, int(0.9 * limit) - pool)


def measure_room(model: Model) -> Room:
    """What the weights leave. All hosts agree on it."""
    device = jax.tree.leaves(model)[0].addressable_shards[0].device
    stats = None if device.platform == "cpu" else device.memory_stats()
    free = free_bytes(stats, bytes_per_device(model)) if stats else 0
    own = np.array([free // MIB, host_share() // MIB], np.int32)
    free, host = (MIB * each for each in from_every_host(own).min(0).tolist())
    return Room(free if stats else None, host)


def step_bytes(program: jax.stages.Compiled) -> int:
    """What a program takes while it runs, besides its arguments."""
    sizes = program.memory_analysis()
    assert sizes is not None
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


def working_space(programs: Iterable[Any]) -> int:
    """They run one at a time, but the code of all of them stays on the device."""
    programs = list(programs)
    code = sum(each.memory_analysis().generated_code_size_in_bytes for each in programs)
    units = ceil_div(code + max(map(step_bytes, programs)), UNIT)
    return UNIT * int(from_every_host(np.array(units, np.int32)).max())


def fit_cache(
    model: Model, options: EngineConfig, room: Room
) -> tuple[Sizes, dict[ProgramKey, jax.stages.Compiled]]:
    """The largest useful cache that leaves the programs their working space, and those programs.

    The pool's size is a part of the programs' shapes. So where memory is what limits it, the
    largest programs are first compiled for a pool of one block, to learn what they need.
    """

    def sizes_leaving(working: int) -> Sizes:
        working = max(working, tower_bytes(model.config, options.context or 2**31))
        free = None if room.device is None else room.device - working - SPARE
        return choose_sizes(options, model.config, free, room.host)

    sizes = sizes_leaving(0)
    if room.device is None or options.cache_tokens:
        return sizes, compile_programs(model, sizes)
    if cache_bytes(sizes, model.config) > room.device // 2:
        trial = compile_programs(model, dataclasses.replace(sizes, blocks=1), largest_shapes(sizes))
        sizes = sizes_leaving(working_space(trial.values()))
        del trial
    programs = compile_programs(model, sizes)
    needed = working_space(programs.values())
    if cache_bytes(sizes, model.config) + needed + SPARE // 2 > room.device:
        sizes = sizes_leaving(needed)
        programs = compile_programs(model, sizes)
    return sizes, programs
