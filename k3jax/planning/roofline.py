"""The least time that a step can take: that of whichever resource it needs for longest."""

import math

import jax.numpy as jnp

from k3jax.model.accounting import abstract_model, training_flops_per_token
from k3jax.model.config import ModelConfig
from k3jax.model.trees import named_variables
from k3jax.model.weights import Matrix
from k3jax.parallel.chips import Chip
from k3jax.parallel.sharding import BATCH, shards
from k3jax.planning.collectives import SLICES, Collective
from k3jax.training.config import TrainConfig
from k3jax.training.optimizer import orthogonalize_flops


def step_flops(config: TrainConfig, model: ModelConfig) -> dict[str, float]:
    """Over all devices, for unpacked rows. The compiler's own count takes each loop once."""
    length = config.data.sequence_length
    useful = config.data.batch_size * length * training_flops_per_token(model, length)
    muon = sum(
        math.prod(x.shape[:-2]) * x.heads * orthogonalize_flops(x.shape[-2], x.shape[-1] // x.heads)
        for x in named_variables(abstract_model(model)).values()
        if isinstance(x, Matrix) and not model.lora_rank
    )
    return {
        "forward and backward": useful,
        "recomputation": 0 if model.remat == "none" else useful / (2 if model.lora_rank else 3),
        "Muon": muon * shards("data"),
    }


def _dispatched_bytes(config: TrainConfig, model: ModelConfig) -> float:
    """What a device sends to the experts and back, if tokens choose experts wherever they are."""
    tokens = config.data.batch_size * config.data.sequence_length / shards((*BATCH, "context"))
    row = (model.expert_width or model.width) * jnp.dtype(model.dtype).itemsize
    trips = 2 * (2 if model.remat == "none" else 3) * len(model.layers_of.get("moe", ()))
    return trips * tokens * model.experts_per_token * row * (1 - 1 / shards("expert"))


def least_seconds(
    config: TrainConfig,
    model: ModelConfig,
    chip: Chip,
    compute_seconds: float,
    memory: dict[str, int],
    collectives: list[Collective],
) -> dict[str, float]:
    """By resource, at its peak rate. Borrowed experts are left out: there may be none."""
    fixed = [each for each in collectives if each.kind != "ragged-all-to-all"]
    dcn = sum(each.bytes_sent for each in fixed if each.axes == SLICES)
    ici = sum(each.bytes_sent for each in fixed) - dcn + _dispatched_bytes(config, model)
    # A micro-batch reads the weights both ways and writes their gradients, and its activations go
    # out and come back. The update reads and writes the state. All that is sent is read first.
    gradients = memory["gradients"] / min(config.accumulation_steps, 2)
    passes = 2 * memory["weights"] + gradients + 2 * memory["saved activations"]
    update = 3 * gradients + 2 * memory["optimizer state"]
    hbm = config.accumulation_steps * passes + update + 2 * ici
    return {
        "compute": compute_seconds,
        "HBM": hbm / chip.hbm_bytes_per_s,
        "links within a slice": ici / chip.ici_bytes_per_s,
        "network between slices": dcn / chip.dcn_bytes_per_s,
    }
