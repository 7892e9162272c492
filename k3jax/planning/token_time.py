"""What a server's decoding step adds up to, at peak rates.

The engine's own programs are traced and priced, as a training step is. Three parts read only as
much of their arrays as the requests need, which no trace shows, and are worked out here instead.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from k3jax.costs.network import Network
from k3jax.costs.program import read_program
from k3jax.costs.tasks import Tasks, group_into_tasks
from k3jax.costs.timing import Part, every_task, price, sum_parts
from k3jax.costs.vectors import mxfp4_ops_per_weight
from k3jax.inference.config import unit_bytes
from k3jax.inference.programs import trace_programs
from k3jax.inference.sequences import Sizes
from k3jax.inference.shapes import Shape, row_counts
from k3jax.model.cache import first_pool_layers
from k3jax.model.config import ModelConfig
from k3jax.model.model import Model
from k3jax.model.types import kernel_options
from k3jax.parallel.chips import Chip
from k3jax.parallel.sharding import BATCH, SEQUENCE, shards
from pallas_kernels.arrays import ceil_div
from pallas_kernels.delta_attention.step import step_kernels
from pallas_kernels.devices import resolve
from pallas_kernels.experts.mxfp4 import GROUP

STREAMS = (1, 64)
CONTEXT = 8192  # Of each stream, unless the server's is shorter.
WORKED_OUT = ("chosen_experts", "cached_entries", "states")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenTime:
    streams: int
    context: int
    parts: list[Part]  # On one device. The slowest first.
    ms_per_token: float  # Of each stream.
    tokens_per_second: float  # Of all of them.


def time_tokens(model: Model, sizes: Sizes, network: Network) -> list[TokenTime]:
    """Of plain decoding, for each number of `STREAMS`, or for as many as there is room for."""
    context, replicas = min(CONTEXT, sizes.context), shards(BATCH)
    most = replicas * min(sizes.slots, sizes.blocks // ceil_div(context, sizes.page_size))
    sizes, times = dataclasses.replace(sizes, speculate=None), []
    for streams in sorted({min(each, most) for each in STREAMS}):
        rows = ceil_div(streams, replicas)
        shape = Shape(next(count for count in row_counts(sizes) if count >= rows))
        traced = trace_programs(model, sizes, [shape])
        programs = (
            traced["forward", shape],
            traced.get(("pick with top_p", shape), traced["pick", shape]),
        )
        tasks = [task for x in programs for task in group_into_tasks(read_program(x)).tasks]
        parts = [
            *_traced_parts(Tasks([], tasks, []), network),
            *_chosen_experts(model.config, streams, network.chip),
            *_cache_parts(model.config, sizes, rows, context, network.chip),
        ]
        seconds = sum(part.seconds for part in parts)
        times.append(
            TokenTime(
                streams=streams,
                context=context,
                parts=sorted(parts, key=lambda part: -part.seconds),
                ms_per_token=1000 * seconds,
                tokens_per_second=streams / seconds,
            )
        )
    return times


def _traced_parts(program: Tasks, network: Network) -> list[Part]:
    """A step's collectives are so small that their latency is most of their time."""
    costs = price(program, network)
    for _, task in every_task(program):
        if task.axes:
            seconds = costs[task].seconds + network.latency(task.kind, task.axes)
            costs[task] = costs[task]._replace(seconds=seconds)
    return [x for x in sum_parts(program, costs) if x.is_transfer or x.name not in WORKED_OUT]


def busiest_share(experts: int, per_token: int, tokens: int, devices: int) -> float:
    """How many of its experts the busiest device needs, on average, if tokens choose uniformly.

    It treats each expert as chosen independently, which for few tokens is slightly too many.
    """
    idle, chances = (1 - per_token / experts) ** tokens, np.ones(1)
    for _ in range(experts // devices):
        chances = np.convolve(chances, [idle, 1 - idle])
    return float(np.sum(1 - np.cumsum(chances)[:-1] ** devices))


def _chosen_experts(config: ModelConfig, streams: int, chip: Chip) -> Iterator[Part]:
    if layers := len(config.layers_of.get("moe", ())):
        tokens = ceil_div(streams, shards(("data", "fsdp")))
        used = busiest_share(config.experts, config.experts_per_token, tokens, shards("expert"))
        each = 3 * (config.expert_width or config.width) * config.expert_hidden / shards("tensor")
        weights = layers * used * each
        flops = 2 * layers * each * tokens * config.experts_per_token / shards("expert")
        size = 1 / 2 + 1 / GROUP if config.packed_experts else np.dtype(config.dtype).itemsize
        part = _bound_by_chip("chosen_experts", layers, weights * size, flops, chip)
        decoding = weights * mxfp4_ops_per_weight(chip) / chip.vector_ops_per_s
        if config.packed_experts and decoding > part.seconds:
            part.kind, part.seconds = "decoding MXFP4", decoding
        yield part


def _cache_parts(
    config: ModelConfig, sizes: Sizes, rows: int, context: int, chip: Chip
) -> Iterator[Part]:
    slot_bytes, block_bytes = unit_bytes(config, sizes.page_size)
    if layers := len(config.layers_of.get("kda", ())):
        side, asked = config.kda_head_size, kernel_options(config.kernels)
        kernel = resolve("kda_step", step_kernels(side, side, config.dtype), **asked)
        passes = 3 if kernel == "xla" else 2  # XLA's form reads a state twice.
        yield _bound_by_chip("states", layers, passes * rows * slot_bytes, 0, chip)
    if layers := first_pool_layers(config)[1]:
        sparse, selected = (
            config.layers.count("S"),
            min(config.index_topk, context / shards(SEQUENCE)),
        )
        own, per_entry = context / shards(SEQUENCE), 2 * config.kv_rank + config.shared_key_size
        # A sparse layer scores every index key. Each device then gathers its own best k entries.
        attended = (layers - sparse) * own + sparse * selected
        scored = sparse * own * config.index_head_size
        flops = 2 * rows * (attended * config.mla_heads * per_entry + scored * config.index_heads)
        entry_bytes = block_bytes / (layers + config.mtp) / (sizes.page_size / shards(SEQUENCE))
        size = rows * (attended * entry_bytes + scored * np.dtype(config.dtype).itemsize)
        yield _bound_by_chip("cached_entries", layers, size, flops, chip)


def _bound_by_chip(name: str, times: int, size: float, flops: float, chip: Chip) -> Part:
    reading, multiplying = size / chip.hbm_bytes_per_s, flops / chip.peak_flops
    kind = "HBM passes" if reading >= multiplying else "matmuls"
    seconds = max(reading, multiplying)
    return Part(name, kind, (), False, times, seconds, flops=flops, padded_flops=flops, bytes=size)
