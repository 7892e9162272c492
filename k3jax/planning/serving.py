"""Compiles the engine's real programs for a slice that is not here, and sizes its cache."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from k3jax.inference.config import EngineConfig, choose_sizes, describe_sizes, unit_bytes
from k3jax.inference.placement import resident, room_for_cache, serving_mesh
from k3jax.inference.programs import lower_programs
from k3jax.model.accounting import abstract_model, count_parameters, describe_kernels
from k3jax.model.config import ModelConfig
from k3jax.model.layout import check_mesh
from k3jax.model.trees import bytes_per_device, on_devices
from k3jax.parallel.sharding import BATCH, shards
from k3jax.planning.memory import WORKING
from k3jax.planning.meshes import is_on_paper, planned_mesh
from k3jax.planning.plan import compile_step
from k3jax.planning.topology import Chip

ANY_HOST = 2**60  # A plan does not know the host's memory, which only limits the host's pool.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServingPlan:
    device_kind: str
    mesh: dict[str, int]
    kernels: str
    parameters: int
    packed_experts: bool
    memory: dict[str, int]  # Bytes on each device, by kind.
    memory_limit: int
    fits: bool | None  # None: only a compile would tell.
    advice: list[str]
    # The rest is known only if the weights leave room for a cache.
    working_space: dict[str, int] = dataclasses.field(default_factory=dict)  # By program.
    cache_tokens: int = 0  # In all lanes, if no checkpoint took any of the pool.
    checkpoint_tokens: int = 0  # What one does take.
    context: int = 0
    cache: str = ""


def _label(key: Any) -> str:
    match key:
        case ("forward", rows, 1):
            return f"decode, {rows} row(s) a lane"
        case ("forward", _, length):
            return f"prefill, {length:,} tokens a lane"
    return "sampling, scoring and copying"


def make_serving_plan(
    config: ModelConfig,
    options: EngineConfig,
    axes: dict[str, int],
    devices: Sequence[Any],
    chip: Chip,
) -> ServingPlan:
    """The cache is sized as `k3jax serve` would size it. With no `axes`, so is the mesh."""
    with planned_mesh(devices, axes or serving_mesh(config, devices)):
        mesh = jax.sharding.get_abstract_mesh()
        check_mesh(config)
        model = on_devices(jax.eval_shape(resident, abstract_model(config, config.dtype)))
        slot_bytes = unit_bytes(config, mesh.size)[0]
        memory = {"weights": bytes_per_device(model), "KDA's slots": options.slots * slot_bytes}
        plan = ServingPlan(
            device_kind=devices[0].device_kind,
            mesh=dict(mesh.shape),
            kernels=describe_kernels(config, serving=True),
            parameters=count_parameters(config),
            packed_experts=config.packed_experts,
            memory=memory,
            memory_limit=chip.hbm_bytes,
            fits=False,
            advice=["Use a larger slice, or fewer --slots: a tenth must stay free to work in."],
        )
        if room_for_cache(chip.hbm_bytes, sum(memory.values())) <= 0:
            return plan

        room = room_for_cache(chip.hbm_bytes, memory["weights"])
        sizes = choose_sizes(options, config, room, ANY_HOST)
        memory["pool"] = sizes.blocks * unit_bytes(config, sizes.page_size)[1]
        plan = dataclasses.replace(
            plan,
            cache_tokens=shards(BATCH) * sizes.blocks * sizes.page_size,
            checkpoint_tokens=sizes.checkpoint_blocks * sizes.page_size,
            context=sizes.context,
            cache=describe_sizes(sizes, config),
        )
        if is_on_paper(devices):
            if sum(memory.values()) > chip.hbm_bytes:
                return dataclasses.replace(plan, advice=["Lower --cache_tokens."])
            return dataclasses.replace(plan, fits=None, advice=[])
        working: dict[str, int] = {}
        has_compiled = True
        for key, lowered in lower_programs(model, sizes).items():
            compiled, total = compile_step(lowered)
            has_compiled &= compiled is not None
            needed = total - (_held(compiled) if compiled else sum(memory.values()))
            working[_label(key)] = max(needed, working.get(_label(key), 0))
        memory[WORKING] = max(working.values())
        fits = has_compiled and sum(memory.values()) <= chip.hbm_bytes
        advice = [] if fits else ["Lower --prefill_chunk, or --cache_tokens."]
        return dataclasses.replace(plan, fits=fits, advice=advice, working_space=working)


def _held(compiled: Any) -> int:
    return compiled.memory_analysis().argument_size_in_bytes
