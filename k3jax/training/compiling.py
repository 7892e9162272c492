"""A config's training step, compiled from shapes alone, for the devices here or absent ones."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from k3jax.data.batches import BATCH_DTYPES
from k3jax.errors import require
from k3jax.model.accounting import abstract_model
from k3jax.model.config import ModelConfig
from k3jax.model.layout import padded_length
from k3jax.model.trees import abstract_array, on_devices
from k3jax.parallel.sharding import BATCH, SEQUENCE, shards
from k3jax.training.config import OptimizerConfig, TrainConfig
from k3jax.training.optimizer import init_optimizer
from k3jax.training.step import Objective, TrainState, train_step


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
    state = on_devices(TrainState(shapes, jax.eval_shape(init_optimizer, shapes)))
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


def trace_step(
    config: TrainConfig,
    model: ModelConfig,
    objective: Objective | None = None,
    dtypes: Mapping[str, str] = BATCH_DTYPES,
) -> jax.stages.Traced:
    """Once lowered and compiled, it maps (state, micro-batches, step) to (state, metrics)."""
    layout = batch_layout(config, model)
    batches = {name: layout.update(dtype=np.dtype(dtype)) for name, dtype in dtypes.items()}
    state = abstract_state(model, config.optimizer)
    return train_step.trace(state, batches, 0, config.optimizer, config.steps, objective)


def lower_step(config: TrainConfig, model: ModelConfig, *options: Any) -> jax.stages.Lowered:
    """Takes what `trace_step` takes."""
    return trace_step(config, model, *options).lower()
