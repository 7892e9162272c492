"""Compiles the engine's real programs for devices that are not here, and sizes its cache."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from k3jax.costs.network import Network
from k3jax.errors import UserError
from k3jax.inference.config import EngineConfig, choose_sizes, describe_sizes, unit_bytes
from k3jax.inference.images import tower_bytes
from k3jax.inference.placement import resident, serving_mesh
from k3jax.inference.programs import ProgramKey
from k3jax.inference.sequences import Sizes
from k3jax.inference.shapes import Shape
from k3jax.inference.sizing import SPARE, Room, fit_cache, step_bytes, working_space
from k3jax.model.accounting import abstract_model, count_parameters, describe_kernels
from k3jax.model.config import ModelConfig
from k3jax.model.model import Model
from k3jax.model.sublayer import check_mesh
from k3jax.model.trees import bytes_per_device, on_devices
from k3jax.parallel.chips import Chip
from k3jax.parallel.sharding import BATCH, shards
from k3jax.planning.memory import WORKING
from k3jax.planning.meshes import is_on_paper, planned_mesh, planned_network
from k3jax.planning.token_time import TokenTime, time_tokens
from k3jax.training.fitting import needed_bytes

ANY_HOST = 2**60  # A plan does not know the host's memory, which only limits the host's pool.
GUESSED_WORKING_SHARE = 0.1  # Of a device's memory, in a plan that compiles nothing.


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
    cache_tokens: int = 0  # In all replicas, if no snapshot took any of the pool.
    checkpoint_tokens: int = 0  # How many of those one snapshot of KDA's state displaces.
    context: int = 0
    cache: str = ""
    decoding: list[TokenTime] = dataclasses.field(default_factory=list)


def _label(key: ProgramKey) -> str:
    match key:
        case ("forward", Shape(rows, 1, 0)):
            return f"decode, {rows} row(s) a replica"
        case ("forward", Shape(_, _, 0)):
            return "verifying drafts"
        case ("forward", Shape(_, _, prompts, chunk)):
            return f"decode and prefill, {prompts * chunk:,} tokens a replica"
        case ("predict", _):
            return "multi-token prediction"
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
        served = functools.partial(resident, with_mtp=options.speculate == "mtp")
        model = on_devices(jax.eval_shape(served, abstract_model(config, config.dtype)))
        config, network = model.config, planned_network(devices, chip)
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
            advice=["Use a larger slice or more GPUs, or fewer --slots."],
        )
        free = chip.hbm_bytes - memory["weights"]
        beside_slots = free - memory["KDA's slots"] - SPARE
        if beside_slots <= 0:
            return plan
        if is_on_paper(devices):
            guess = min(int(GUESSED_WORKING_SHARE * chip.hbm_bytes), beside_slots // 2)
            sizes = choose_sizes(options, config, free - guess, ANY_HOST)
            plan = _with_cache(plan, sizes, model, network)
            if sum(plan.memory.values()) > chip.hbm_bytes:
                return dataclasses.replace(plan, advice=["Lower --cache_tokens."])
            return dataclasses.replace(plan, fits=None, advice=[])

        choose_sizes(options, config, None, ANY_HOST)  # A bad setting is an error, not a verdict.
        advice = ["Lower --prefill_chunk, --slots or --cache_tokens."]
        try:
            sizes, programs = fit_cache(model, options, Room(free, ANY_HOST))
        except UserError as error:
            return dataclasses.replace(plan, advice=[str(error)])
        except jax.errors.JaxRuntimeError as error:
            memory[WORKING] = max(needed_bytes(str(error)) - sum(memory.values()), 0)
            return dataclasses.replace(plan, advice=advice)
        plan = _with_cache(plan, sizes, model, network)
        by_label: dict[str, int] = {}
        for key, program in programs.items():
            by_label[_label(key)] = max(step_bytes(program), by_label.get(_label(key), 0))
        if config.vision_layers:
            by_label["the vision tower, by an estimate"] = tower_bytes(config, sizes.context)
        working = max(working_space(programs.values()), tower_bytes(config, sizes.context))
        memory = plan.memory | {WORKING: working}
        fits = sum(memory.values()) <= chip.hbm_bytes
        return dataclasses.replace(
            plan, memory=memory, fits=fits, advice=[] if fits else advice, working_space=by_label
        )


def _with_cache(plan: ServingPlan, sizes: Sizes, model: Model, network: Network) -> ServingPlan:
    config = model.config
    return dataclasses.replace(
        plan,
        memory=plan.memory | {"pool": sizes.blocks * unit_bytes(config, sizes.page_size)[1]},
        cache_tokens=shards(BATCH) * sizes.blocks * sizes.page_size,
        checkpoint_tokens=sizes.snapshot_blocks * sizes.page_size,
        context=sizes.context,
        cache=describe_sizes(sizes, config),
        decoding=time_tokens(model, sizes, network),
    )
