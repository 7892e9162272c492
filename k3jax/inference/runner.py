"""Owns the cache's arrays, and runs on the devices what the schedulers have decided."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from k3jax.inference import programs
from k3jax.inference.host_pool import HostPool
from k3jax.inference.pacing import prefill_sizes
from k3jax.inference.pool import Move
from k3jax.inference.programs import ProgramKey, SampledTokens, Scores
from k3jax.inference.requests import Request
from k3jax.inference.scheduler import Row, Sizes
from k3jax.model.cache import empty_cache
from k3jax.model.model import Model
from k3jax.parallel.sharding import BATCH, shards
from pallas_kernels.arrays import ceil_div


class PendingBatch(NamedTuple):
    """A forward pass that the devices may still be running."""

    rows: int  # Of each replica, with padding.
    by_place: dict[int, Row]  # By the index in the whole batch. Padding is left out.
    logits: Array
    hidden: Array


class SamplingParams(NamedTuple):
    """How one row is to be sampled."""

    request: Request
    seed: int
    draw: int  # How many tokens the request has so far. With the seed, it picks the random key.
    bias: dict[int, float]  # By id: the logit bias, less the penalties.
    allowed: np.ndarray | None  # The grammar's mask, with a bit for each id.


def _from_host(x: np.ndarray, layout: jax.sharding.Sharding) -> Array:
    return jax.make_array_from_callback(x.shape, layout, x.__getitem__)


class Runner:
    """Must be made on the model's mesh. `compiled` holds the programs for these `sizes`."""

    def __init__(self, model: Model, sizes: Sizes, compiled: dict[ProgramKey, jax.stages.Compiled]):
        self.weights = jax.tree.leaves(model)
        self.replicas, self._sizes = shards(BATCH), sizes
        self._programs = compiled
        self.cache = empty_cache(model.config, sizes.slots, sizes.blocks, sizes.page_size)
        if sizes.prefix_cache:
            self._host = HostPool(self._programs["spill"].out_info, sizes.host_blocks)
        self._no_bias_or_mask = {}  # A bias and a mask of zeros, kept on the devices for reuse.
        for rows in programs.decode_sizes(sizes):
            pick = self._programs["pick", rows]
            inputs = zip(pick.in_avals[0][1:3], pick.input_shardings[0][1:3], strict=True)
            self._no_bias_or_mask[rows] = [
                _from_host(np.zeros(x.shape, x.dtype), at) for x, at in inputs
            ]

    def move(self, replica: int, move: Move) -> None:
        program = self._programs[move.kind]
        if move.kind not in ("spill", "fetch"):
            self.cache = program(
                self.cache, np.array([replica, *move.source, *move.target], np.int32)
            )
            return
        for source, target in zip(move.source, move.target, strict=True):
            order = np.array([replica, source, target], np.int32)
            if move.kind == "spill":
                self._host.put(replica, target, program(self.cache, order))
            else:
                self.cache = program(self.cache, order, self._host.get(replica, source))

    def forward(self, by_replica: list[list[Row]], is_prefill: bool) -> PendingBatch:
        sizes, rows, length = self._sizes, 1, 1
        if is_prefill:
            longest = max(row.count for own in by_replica for row in own)
            length = next(n for n in prefill_sizes(sizes) if n >= longest)
        else:
            rows = next(n for n in programs.decode_sizes(sizes) if n >= max(map(len, by_replica)))
        by_place = {
            replica * rows + i: row
            for replica, own in enumerate(by_replica)
            for i, row in enumerate(own)
        }
        first_page = programs.FIRST_TOKEN + length
        columns = first_page + ceil_div(sizes.context, sizes.page_size)
        table = np.zeros((self.replicas * rows, columns), np.int32)
        for place, (sequence, count) in by_place.items():
            tokens = sequence.tokens[sequence.computed : sequence.computed + count]
            assert sequence.slot is not None
            table[place, : programs.FIRST_TOKEN + count] = [
                count,
                sequence.computed,
                sequence.slot,
                *tokens,
            ]
            table[place, first_page : first_page + len(sequence.pages)] = [
                x.blocks[0] for x in sequence.pages
            ]
        program = self._programs["forward", rows, length]
        logits, hidden, self.cache = program(self.weights, self.cache, table)
        return PendingBatch(rows, by_place, logits, hidden)

    def pick(self, batch: PendingBatch, params: dict[int, SamplingParams]) -> SampledTokens:
        """Waits for the batch. A row with no `params` is only checked for a NaN."""
        table = np.zeros((len(batch.logits), programs.PICK_COLUMNS), np.int32)
        floats, unsigned = table.view(np.float32), table.view(np.uint32)
        floats[:, programs.TOP_P] = 1
        for place, (request, seed, draw, _, _) in params.items():
            unsigned[place, programs.SEED] = seed
            floats[place, programs.TEMPERATURE] = request.temperature
            floats[place, programs.TOP_P] = request.top_p
            table[place, programs.TOP_K :] = request.top_k, draw, request.top_logprobs
        bias, banned = self._no_bias_or_mask[batch.rows]
        if any(each.bias for each in params.values()):
            dense = np.zeros(bias.shape, np.float32)
            for place, each in params.items():
                dense[place, list(each.bias)] = list(each.bias.values())
            bias = _from_host(dense, bias.sharding)
        if masks := {at: x.allowed for at, x in params.items() if x.allowed is not None}:
            bits = np.zeros(banned.shape, np.int32)
            for place, allowed in masks.items():
                bits[place] = ~allowed[: bits.shape[1]]
            banned = _from_host(bits, banned.sharding)
        return jax.device_get(self._programs["pick", batch.rows](batch.logits, bias, banned, table))

    def score(self, batch: PendingBatch) -> Scores:
        """At each token of a prefill, how likely its row's next one was."""
        targets = np.zeros(batch.hidden.shape[:2], np.int32)
        for place, (sequence, count) in batch.by_place.items():
            following = sequence.tokens[sequence.computed + 1 : sequence.computed + count + 1]
            targets[place, : len(following)] = following
        program = self._programs["score", targets.shape[1]]
        return jax.device_get(program(self.weights, batch.hidden, targets))
