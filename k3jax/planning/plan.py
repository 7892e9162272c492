"""Compiles the real training step for a slice that is not here, and gathers what that shows."""

import dataclasses
from collections.abc import Sequence
from dataclasses import field
from typing import Any

import jax

from k3jax.costs.liveness import peak_bytes
from k3jax.costs.program import read_program
from k3jax.costs.tasks import group_into_tasks
from k3jax.costs.timing import Part
from k3jax.data.prepare import make_tokenizer
from k3jax.data.store import open_store, read_manifest
from k3jax.errors import require
from k3jax.files import is_remote
from k3jax.model.accounting import count_parameters, describe_kernels, training_flops_per_token
from k3jax.model.config import KEEPING, ModelConfig
from k3jax.model.sublayer import check_mesh
from k3jax.parallel.chips import Chip
from k3jax.parallel.mesh import count_slices
from k3jax.planning.collectives import Collective, read_collectives
from k3jax.planning.memory import WORKING, advise, known_host_memory, known_memory
from k3jax.planning.meshes import is_on_paper, planned_mesh, planned_network
from k3jax.planning.step_time import time_step
from k3jax.training.compiling import check_batch, compiler_options, step_tracer
from k3jax.training.config import TrainConfig, listed
from k3jax.training.fitting import Fitted, choices, compile_first_fit
from k3jax.training.new_run import initial_model_config


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    device_kind: str
    slices: int
    mesh: dict[str, int]
    kernels: str
    parameters: int
    active_parameters: int
    vocab_size: int
    batch_size: int
    sequence_length: int
    accumulation_steps: int
    remat: str  # With "auto" settled.
    memory: dict[str, int]  # Bytes on each device, by kind.
    memory_limit: int
    host_memory: int  # Bytes that each device keeps on its host.
    traced_memory: int  # An estimate of the total that needs no compiler.
    flops: dict[str, float]
    compiled: bool = False  # If not, there are no collectives.
    collectives: list[Collective] = field(default_factory=list)
    least_seconds: dict[str, float] = field(default_factory=dict)
    parts: list[Part] = field(default_factory=list)
    step_seconds: dict[str, float] = field(default_factory=dict)
    mfu: dict[str, float] = field(default_factory=dict)
    fits: bool | None = False  # None: only a compile would tell.
    advice: list[str] = field(default_factory=list)


def planned_model(config: TrainConfig) -> ModelConfig:
    """The model that the run would train. No text is read, and nothing in a bucket is opened."""
    require(
        not is_remote(config.init_from),
        f"Planning opens no bucket, and init_from is {config.init_from}; plan the config that made "
        "that run, or set --config.init_from=None and give the model's sizes.",
    )
    model, data = initial_model_config(config), config.data
    if model.vision_layers and not model.tower:  # The plan is then for text.
        model = dataclasses.replace(model, tower="frozen")
    if model.vocab_size:
        return model
    require(
        not any(map(is_remote, (*listed(data.train), data.tokenizer))),
        "Planning opens no bucket, so it cannot see the tokenizer; set model.vocab_size.",
    )
    if store := next(filter(read_manifest, listed(data.train)), None):
        size = open_store(store).tokenizer.vocab_size
    elif data.tokenizer == "bpe":
        size = data.vocab_size
    else:
        size = make_tokenizer(data.tokenizer, data.vocab_size, []).vocab_size
    return dataclasses.replace(model, vocab_size=size)


def make_plan(config: TrainConfig, devices: Sequence[Any], chip: Chip) -> Plan:
    """Does not even trace a step whose state and saved activations alone would not fit."""
    model, slices, data = planned_model(config), count_slices(devices), config.data
    assert model.vocab_size
    with planned_mesh(devices, dataclasses.asdict(config.mesh)):
        mesh = jax.sharding.get_abstract_mesh()
        check_mesh(model)
        check_batch(config)
        memory, options = known_memory(config, model), compiler_options(config)
        tokens = data.batch_size * data.sequence_length
        model_flops = tokens * training_flops_per_token(model, data.sequence_length)
        plan = Plan(
            device_kind=devices[0].device_kind,
            slices=slices,
            mesh=dict(mesh.shape),
            kernels=describe_kernels(model),
            parameters=count_parameters(model),
            active_parameters=count_parameters(model, active=True),
            vocab_size=model.vocab_size,
            batch_size=data.batch_size,
            sequence_length=data.sequence_length,
            accumulation_steps=config.accumulation_steps,
            remat=model.remat.replace("auto", KEEPING[0]),
            memory=memory,
            memory_limit=chip.hbm_bytes,
            host_memory=known_host_memory(config, model),
            traced_memory=sum(memory.values()),
            flops={"forward and backward": model_flops},
        )
        if sum(memory.values()) <= chip.hbm_bytes:
            trace = step_tracer(config, model, has_images=config.model.tower is not None)
            on_paper = is_on_paper(devices)
            fitted = (
                next(choices(model, trace))
                if on_paper
                else compile_first_fit(model, trace, options)
            )
            program = group_into_tasks(read_program(fitted.traced))
            time = time_step(program, planned_network(devices, chip), mesh.size, model_flops)
            plan = dataclasses.replace(
                plan, remat=fitted.remat, traced_memory=peak_bytes(program), **time._asdict()
            )
            plan = _with_estimate(plan) if on_paper else _with_compilers_figures(plan, fitted)
        advice = advise(config, model, plan.memory, chip, slices) if plan.fits is False else []
    return dataclasses.replace(plan, advice=advice)


def _with_estimate(plan: Plan) -> Plan:
    """No compiler has been seen to need less than the estimate."""
    if plan.traced_memory <= plan.memory_limit:
        return dataclasses.replace(plan, fits=None)
    working = plan.traced_memory - sum(plan.memory.values())
    return dataclasses.replace(plan, memory=plan.memory | {WORKING: working})


def _with_compilers_figures(plan: Plan, fitted: Fitted) -> Plan:
    working = max(fitted.bytes - sum(plan.memory.values()), 0)
    plan = dataclasses.replace(plan, memory=plan.memory | {WORKING: working})
    if fitted.compiled is None:
        return plan
    text, sizes = fitted.compiled.as_text(), fitted.compiled.memory_analysis()
    assert text and sizes
    return dataclasses.replace(
        plan,
        host_memory=sizes.host_argument_size_in_bytes + sizes.host_temp_size_in_bytes,
        compiled=True,
        collectives=read_collectives(text, plan.mesh, plan.slices),
        fits=fitted.bytes <= plan.memory_limit,
    )
