"""What a traced training step adds up to: its FLOPs, its time and its MFU, all at peak rates."""

import collections
from typing import NamedTuple

from k3jax.costs.network import BETWEEN_GROUPS, Network
from k3jax.costs.tasks import Tasks
from k3jax.costs.timing import HOST, Costs, Part, every_task, overlapped_seconds, price, sum_parts
from k3jax.parallel.chips import Chip

SERIAL, OVERLAPPED = "without overlap", "with overlap"


class StepTime(NamedTuple):
    parts: list[Part]
    flops: dict[str, float]  # Over all devices.
    least_seconds: dict[str, float]  # For which each resource is busy.
    step_seconds: dict[str, float]
    mfu: dict[str, float]


def time_step(program: Tasks, network: Network, devices: int, model_flops: float) -> StepTime:
    """`model_flops` are those that MFU counts: of the forward and the backward pass, once each."""
    chip, costs = network.chip, price(program, network)
    parts = sum_parts(program, costs)
    muon = sum(part.flops for part in parts if part.name == "muon")
    recomputed = sum(part.recomputed_flops for part in parts)
    flops = {
        "forward and backward": sum(part.flops for part in parts) - recomputed - muon,
        "recomputation": recomputed,
        "Muon": muon,
    }
    seconds = {
        SERIAL: sum(part.seconds for part in parts),
        OVERLAPPED: overlapped_seconds(program, costs),
    }
    ideal = model_flops / devices / chip.peak_flops
    return StepTime(
        parts=parts,
        flops={name: devices * each for name, each in flops.items()},
        least_seconds=_busy_seconds(program, costs, parts, chip),
        step_seconds=seconds,
        mfu={name: ideal / each for name, each in seconds.items()},
    )


def _busy_seconds(program: Tasks, costs: Costs, parts: list[Part], chip: Chip) -> dict[str, float]:
    links: dict[str, float] = collections.defaultdict(float)
    for times, task in every_task(program):
        for link in costs[task].links:
            links[link] += times * costs[task].seconds
    between, host = (links.pop(name, 0.0) for name in (BETWEEN_GROUPS, HOST))
    return {
        "compute": sum(part.padded_flops for part in parts) / chip.peak_flops,
        "HBM": sum(part.bytes for part in parts if not part.is_transfer) / chip.hbm_bytes_per_s,
        "links within a slice": max(links.values(), default=0.0),
        "network between slices": between,
    } | ({"link to the host": host} if host else {})
