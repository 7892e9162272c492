"""A config's training step, compiled from shapes alone, for the devices here or absent ones."""

import contextlib
import dataclasses
import hashlib
import logging
import os
from collections.abc import Iterator, Mapping

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from k3jax.checkpoints.run_folder import RunFolder
from k3jax.data.batches import BATCH_DTYPES
from k3jax.errors import require
from k3jax.files import is_remote
from k3jax.model.accounting import abstract_model
from k3jax.model.config import ModelConfig
from k3jax.model.images import image_arrays
from k3jax.model.sublayer import padded_length
from k3jax.model.trees import abstract_array, on_devices
from k3jax.parallel.async_flags import Flags, async_flags
from k3jax.parallel.chips import GIB
from k3jax.parallel.hosts import can_share_programs
from k3jax.parallel.sharding import BATCH, SEQUENCE, shards
from k3jax.training.config import OptimizerConfig, TrainConfig
from k3jax.training.fitting import Trace, choices, compile_first_fit, device_bytes
from k3jax.training.optimizer import INITIALIZERS, UpdateRule
from k3jax.training.step import LossFn, TrainState, next_token_loss, train_step

log = logging.getLogger(__name__)


def check_batch(config: TrainConfig) -> None:
    parts = shards(BATCH) * config.accumulation_steps
    require(
        config.data.batch_size % parts == 0,
        f"data.batch_size ({config.data.batch_size}) must be a multiple of {parts}: "
        f"{shards(BATCH)} device(s) along mesh.data, mesh.fsdp and mesh.expert, times "
        f"{config.accumulation_steps} accumulation step(s).",
    )


def weight_dtype(model: ModelConfig) -> str:
    """Only a weight that takes small updates needs float32."""
    return model.dtype if model.lora_rank else "float32"


def abstract_state(model: ModelConfig, optimizer: OptimizerConfig) -> TrainState:
    """The shapes, dtypes and shardings of a run's state on the current mesh."""
    shapes = abstract_model(model, weight_dtype(model))
    state = on_devices(TrainState(shapes, jax.eval_shape(INITIALIZERS[optimizer.name], shapes)))
    if optimizer.offload:
        for name, x in state.optimizer.momentum.items():
            on_host = x.sharding.with_memory_kind("pinned_host")
            state.optimizer.momentum[name] = jax.ShapeDtypeStruct(
                x.shape, x.dtype, sharding=on_host
            )
    return state


def micro_batch_layout(config: TrainConfig, model: ModelConfig) -> jax.ShapeDtypeStruct:
    """[B, T], with T padded to suit the mesh."""
    data = config.data
    shape = (
        data.batch_size // config.accumulation_steps,
        padded_length(model, data.sequence_length),
    )
    return abstract_array(shape, np.int32, BATCH, SEQUENCE)


def batch_layout(config: TrainConfig, model: ModelConfig) -> jax.ShapeDtypeStruct:
    """[A, B, T]: a step's micro-batches."""
    shape = (config.accumulation_steps, *micro_batch_layout(config, model).shape)
    return abstract_array(shape, np.int32, None, BATCH, SEQUENCE)


def step_tracer(
    config: TrainConfig,
    model: ModelConfig,
    loss_fn: LossFn = next_token_loss,
    dtypes: Mapping[str, str] = BATCH_DTYPES,
    has_images: bool = False,
) -> Trace:
    """Once lowered and compiled, a trace takes the positional arguments of `train_step`."""
    layout = batch_layout(config, model)
    batches = {name: layout.update(dtype=np.dtype(dtype)) for name, dtype in dtypes.items()}
    for name, (size, dtype) in image_arrays(model).items() if has_images else ():
        batches[name] = layout.update(shape=(*layout.shape, size), dtype=np.dtype(dtype))
    state = abstract_state(model, config.optimizer)
    rule = UpdateRule.of(config.optimizer)
    # Its gradients would pull the model towards imitating its own rollouts, or rejected replies.
    if config.is_rl or config.data.preferences:
        rule = dataclasses.replace(rule, mtp_weight=0.0)
    options = {"rule": rule, "loss_fn": loss_fn}
    return lambda remat: train_step.trace(state, batches, 0.0, True, remat=remat, **options)


def trace_step(config: TrainConfig, model: ModelConfig) -> jax.stages.Traced:
    """The step that a trainer would compile first."""
    return next(choices(model, step_tracer(config, model))).traced


def lower_step(config: TrainConfig, model: ModelConfig) -> jax.stages.Lowered:
    return trace_step(config, model).lower()


def compiler_options(config: TrainConfig) -> Flags:
    flags = async_flags() if config.async_collectives else {}
    require(
        flags is not None,
        "async_collectives has flags for GPUs and for TPUs from v5e on, not for this device; turn "
        "it off.",
    )
    return flags or {}


def compile_step(config: TrainConfig, model: ModelConfig, trace: Trace) -> jax.stages.Compiled:
    fitted = compile_first_fit(model, trace, compiler_options(config))
    require(
        fitted.compiled,
        f"The training step needs {fitted.bytes / GIB:,.1f} GiB of each device, which has "
        f"{device_bytes() / GIB:,.1f}; `k3jax plan` says what to change.",
    )
    assert fitted.compiled
    if fitted.remat != model.remat:
        log.info(f"Recomputation: as with model.remat={fitted.remat}, the most that fits.")
    return fitted.compiled


@contextlib.contextmanager
def compiled_programs_in(run: RunFolder) -> Iterator[None]:
    """Keeps compiled programs for a restart, unless the user has given JAX's cache a folder.

    Only process 0 writes to it and every process reads, and a pre-empted machine loses its own
    disk. So it lies in the run folder, which all of them share and which outlives them.

    The programs are machine code. Their folder is named for where the run lies, so that a run
    copied from someone else does not bring any into use.
    """
    if jax.config.jax_compilation_cache_dir and can_share_programs():
        yield
        return
    place = str(run.path if is_remote(run.path) else run.path.resolve())
    folder = run.compiled / hashlib.sha256(os.fsencode(place)).hexdigest()[:16]
    is_on = jax.config.jax_enable_compilation_cache and can_share_programs()
    settings = {
        "jax_enable_compilation_cache": is_on,
        "jax_compilation_cache_dir": str(folder),
        # XLA would write these itself, and cannot reach a bucket.
        "jax_persistent_cache_enable_xla_caches": "none",
    }
    before = {name: getattr(jax.config, name) for name in settings}
    _apply(settings)
    try:
        yield
    finally:
        _apply(before)


def _apply(settings: Mapping[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX reads its settings only once.
