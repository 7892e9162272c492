"""Compiles the real training step for a slice that is not here, and gathers what that shows."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax

from k3jax.costs.liveness import peak_bytes
from k3jax.costs.program import read_program
from k3jax.costs.tasks import group_into_tasks
from k3jax.costs.timing import Part
from k3jax.data.prepare import make_tokenizer
from k3jax.data.store import open_store, read_manifest
from k3jax.errors import UserError, require
from k3jax.files import is_remote
from k3jax.model.accounting import count_parameters, describe_kernels, training_flops_per_token
from k3jax.model.config import ModelConfig
from k3jax.model.sublayer import check_mesh
from k3jax.parallel.chips import Chip
from k3jax.parallel.mesh import count_slices
from k3jax.planning.collectives import Collective, read_collectives
from k3jax.planning.memory import WORKING, advise, known_memory
from k3jax.planning.meshes import is_on_paper, planned_mesh, planned_network
from k3jax.planning.step_time import time_step
from k3jax.training.compiling import check_batch, trace_step
from k3jax.training.config import TrainConfig
from k3jax.training.new_run import initial_model_config

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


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
    memory: dict[str, int]  # Bytes on each device, by kind.
    memory_limit: int
    host_memory: int  # Bytes that each device keeps on its host.
    traced_memory: int  # An estimate of the total that needs no compiler.
    flops: dict[str, float]
    compiled: bool  # If not, there are no collectives.
    collectives: list[Collective]
    least_seconds: dict[str, float]
    parts: list[Part]
    step_seconds: dict[str, float]
    mfu: dict[str, float]
    fits: bool | None  # None: only a compile would tell.
    advice: list[str]


def planned_model(config: TrainConfig) -> ModelConfig:
    """The model that the run would train. No text is read, and nothing in a bucket is opened."""
    require(
        not is_remote(config.init_from),
        f"Planning opens no bucket, and init_from is {config.init_from}; plan the config that made "
        "that run, or set --config.init_from=None and give the model's sizes.",
    )
    model, data = initial_model_config(config), config.data
    if model.vocab_size:
        return model
    require(
        not is_remote(data.train) and not is_remote(data.tokenizer),
        "Planning opens no bucket, so it cannot see the tokenizer; set model.vocab_size.",
    )
    if read_manifest(data.train):
        size = open_store(data.train).tokenizer.vocab_size
    elif data.tokenizer == "bpe":
        size = data.vocab_size
    else:
        size = make_tokenizer(data.tokenizer, data.vocab_size, [], data.text_field).vocab_size
    return dataclasses.replace(model, vocab_size=size)


def make_plan(config: TrainConfig, devices: Sequence[Any], chip: Chip) -> Plan:
    """Does not compile a step whose state and saved activations alone would not fit."""
    model, slices, kind = planned_model(config), count_slices(devices), devices[0].device_kind
    assert model.vocab_size
    with planned_mesh(devices, dataclasses.asdict(config.mesh)):
        mesh = jax.sharding.get_abstract_mesh()
        check_mesh(model)
        check_batch(config)
        traced, data = trace_step(config, model), config.data
        program = group_into_tasks(read_program(traced), planned_network(devices, chip))
        tokens = data.batch_size * data.sequence_length
        model_flops = tokens * training_flops_per_token(model, data.sequence_length)
        memory = known_memory(config, model)
        compiled, total = None, sum(memory.values())
        fits: bool | None = None if total <= chip.hbm_bytes else False
        if fits is None and not is_on_paper(devices):
            compiled, total = compile_step(traced.lower())
            memory[WORKING] = max(total - sum(memory.values()), 0)
            fits = compiled is not None and total <= chip.hbm_bytes
        collectives, host = [], 0
        if compiled:
            collectives = read_collectives(compiled.as_text(), mesh.shape, slices)
            sizes = compiled.memory_analysis()
            host = sizes.host_argument_size_in_bytes + sizes.host_temp_size_in_bytes
        return Plan(
            device_kind=kind,
            slices=slices,
            mesh=dict(mesh.shape),
            kernels=describe_kernels(model),
            parameters=count_parameters(model),
            active_parameters=count_parameters(model, active=True),
            vocab_size=model.vocab_size,
            batch_size=config.data.batch_size,
            sequence_length=config.data.sequence_length,
            accumulation_steps=config.accumulation_steps,
            memory=memory,
            memory_limit=chip.hbm_bytes,
            host_memory=host,
            traced_memory=peak_bytes(program),
            compiled=compiled is not None,
            collectives=collectives,
            **time_step(program, chip, mesh.size, model_flops)._asdict(),
            fits=fits,
            advice=advise(config, model, memory, chip, slices) if fits is False else [],
        )


def compile_step(lowered: jax.stages.Lowered) -> tuple[Any, int]:
    """The compiled step, or None if it ran out of HBM, and the bytes that a device needs."""
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        return None, needed_bytes(str(error))
    sizes = compiled.memory_analysis()
    assert sizes is not None
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return compiled, held + sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes


def needed_bytes(message: str) -> int:
    """From the compiler's complaint that HBM is full, in the words of libtpu's recent versions."""
    for pattern in (
        r"\(([\d.]+)([KMGT])\) exceeds available HBM",
        r"Used ([\d.]+)([KMGT]) of \S+ hbm",
        r"Allocation \(size=(\d+)()\) would exceed memory.*hbm",
    ):
        if found := re.search(pattern, message):
            return int(float(found[1]) * _UNITS[found[2]])
    raise UserError(
        f"The compiler refused this step ({message.splitlines()[0][:400]}); try another mesh, "
        "or model.kernels=xla."
    )
