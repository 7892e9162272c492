"""The least time that a step can take: that of whichever resource it needs for longest."""

import math

from k3jax.checkpoints.trees import named_variables
from k3jax.model.accounting import abstract_model, training_flops_per_token
from k3jax.model.config import ModelConfig
from k3jax.model.weights import Matrix
from k3jax.parallel.sharding import shards
from k3jax.planning.collectives import Collective
from k3jax.planning.topology import Chip
from k3jax.training.config import TrainConfig
from k3jax.training.muon import orthogonalize_flops


def step_flops(config: TrainConfig, model: ModelConfig) -> dict[str, float]:
    """Over all devices, for unpacked rows. The compiler's own count takes each loop once."""
    length = config.data.sequence_length
    useful = config.data.batch_size * length * training_flops_per_token(model, length)
    muon = sum(
        math.prod(x.shape[:-2]) * x.heads * orthogonalize_flops(x.shape[-2], x.shape[-1] // x.heads)
        for x in named_variables(abstract_model(model)).values()
        if isinstance(x, Matrix)
    )
    return {
        "forward and backward": useful,
        "recomputation": 0 if model.remat == "none" else useful / 3,
        "Muon": muon * shards("data"),
    }


def least_seconds(
    config: TrainConfig,
    chip: Chip,
    slices: int,
    compute_seconds: float,
    memory: dict[str, int],
    collectives: list[Collective],
) -> dict[str, float]:
    """By resource, at its peak rate. Borrowed experts are left out: there may be none."""
    ici = sum(each.bytes_sent for each in collectives if each.part != "borrow")
    # A device need only send its part of what its slice has summed already.
    dcn = sum(
        each.bytes_sent / (1 - 1 / each.group) * (1 - 1 / slices) * slices / each.group
        for each in collectives
        if "data" in each.axes and slices > 1
    )
    # A micro-batch reads the weights both ways and writes their gradients, and its activations go
    # out and come back. The update reads and writes the state. All that is sent is read first.
    passes = 3 * memory["weights"] + 2 * memory["saved activations"]
    update = 3 * memory["weights"] + 2 * memory["optimizer state"]
    hbm = config.accumulation_steps * passes + update + 2 * ici
    return {
        "compute": compute_seconds,
        "HBM": hbm / chip.hbm_bytes_per_s,
        "links within a slice": ici / chip.ici_bytes_per_s,
        "network between slices": dcn / chip.dcn_bytes_per_s,
    }
