"""Owns the cache's arrays, and launches on the devices what the schedulers have decided.

Only `read` waits for them. The devices run programs in the order of their launch, so a block or a
slot may be given to a new owner while a step that uses it is still in flight.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from k3jax.inference import forward, picking
from k3jax.inference.host_pool import HostPool
from k3jax.inference.images import ImageEncoder, token_layouts
from k3jax.inference.picking import SamplingParams
from k3jax.inference.pool import Move
from k3jax.inference.programs import ProgramKey, pick_key
from k3jax.inference.sequences import Row, Sizes
from k3jax.inference.shapes import Shape, step_shapes
from k3jax.inference.unstacking import unstacked
from k3jax.model.cache import POOL, empty_cache
from k3jax.model.model import Model
from k3jax.parallel.sharding import BATCH, shards


class Results(NamedTuple):
    tokens: Array  # By place and token. See picking.py for the columns.
    prompt_scores: Array | None  # By replica, prompt and token, if a request wants them.
    predicted: Array | None  # By slot: the next drafts, with multi-token prediction.


@dataclasses.dataclass(eq=False)
class Step:
    """A batch in flight."""

    shape: Shape
    by_place: dict[int, Row]  # By the index of a row's logits, over all replicas.
    forwarded: forward.Forwarded | None  # Until it has been sampled from.
    results: Results | None = None  # From then on.

    def prompt_place(self, place: int) -> tuple[int, int]:
        """The replica, and the number among its prompts."""
        replica, within = divmod(place, self.shape.rows)
        return replica, self.shape.rows - 1 - within


def _from_host(x: np.ndarray, layout: jax.sharding.Sharding) -> Array:
    return jax.make_array_from_callback(x.shape, layout, x.__getitem__)


def _zeros(like: jax.ShapeDtypeStruct) -> Array:
    return _from_host(np.zeros(like.shape, like.dtype), like.sharding)


class Runner:
    """Must be made on the model's mesh. `compiled` holds the programs for these `sizes`."""

    def __init__(self, model: Model, sizes: Sizes, compiled: dict[ProgramKey, jax.stages.Compiled]):
        self.replicas, self._sizes = shards(BATCH), sizes
        self._programs = compiled
        self.images = ImageEncoder(model, sizes.context)
        self.set_weights(model)
        self.cache = empty_cache(model.config, sizes.slots, sizes.blocks, sizes.page_size)
        self._records = picking.empty_records(model.config, sizes)
        self._host = None
        if sizes.prefix_cache:
            self._host = HostPool(self._programs["spill"].out_info, sizes.host_blocks)
        self._no_masks = {}  # Zeros, kept on the devices for reuse.
        for key in set(map(pick_key, step_shapes(sizes))):
            like, layout = compiled[key].in_avals[0][4], compiled[key].input_shardings[0][4]
            self._no_masks[key] = _from_host(np.zeros(like.shape, like.dtype), layout)
        self._no_images = {  # Likewise.
            shape: jax.tree.map(_zeros, token_layouts(model.config, shape))
            for shape in step_shapes(sizes)
        }

    def set_weights(self, model: Model) -> None:
        self.images.set_weights(model)
        self.weights, self._decoding_weights = jax.tree.leaves(model), unstacked(model)

    def move(self, replica: int, move: Move) -> None:
        program = self._programs[move.kind]
        if move.kind not in ("spill", "fetch"):
            self.cache = program(
                self.cache, np.array([replica, *move.source, *move.target], np.int32)
            )
            return
        assert self._host
        for source, target in zip(move.source, move.target, strict=True):
            order = np.array([replica, source, target], np.int32)
            if move.kind == "spill":
                self._host.put(replica, target, program(self.cache, order))
            else:
                self.cache = program(self.cache, order, self._host.get(replica, source))

    def forward(self, shape: Shape, by_replica: list[forward.Work]) -> Step:
        table = forward.write_table(shape, self._sizes, by_replica)
        weights = self.weights if shape.prompts else self._decoding_weights
        program = self._programs["forward", shape]
        images = self._no_images[shape]
        if images and (filled := self.images.of_step(shape, by_replica)):
            images = jax.tree.map(lambda x, like: _from_host(x, like.sharding), filled, images)
        forwarded, self.cache = program(weights, self.cache, self._records.latest, table, images)
        by_place: dict[int, Row] = {}
        for replica, (decoding, prompts) in enumerate(by_replica):
            first, last = replica * shape.rows, (replica + 1) * shape.rows - 1
            by_place |= dict(enumerate(decoding, first))
            by_place |= {last - number: row for number, row in enumerate(prompts)}
        return Step(shape, by_place, forwarded)

    def pick(
        self, step: Step, params: dict[int, SamplingParams], scored: list[int], drafts: int
    ) -> None:
        """Finishes a step. A row with no `params` is only checked for a NaN.

        The prompts at the places in `scored` are scored, and multi-token prediction makes so many
        `drafts`.
        """
        shape, key, out = step.shape, pick_key(step.shape), step.forwarded
        assert out
        for place, each in params.items():
            if each.is_biased and not each.row.sequence.has_sampled:
                self._set_bias(place // shape.rows, each)
        table = picking.write_table(self.replicas * shape.rows, shape.width, params)
        states = {name: x for name, x in self.cache.items() if name != POOL} if out.drafts else {}
        inputs: tuple[object, ...] = (out.logits, out.drafts, self._banned(key, params), table)
        program = self._programs.get(pick_key(shape, picking.needs_of(table)), self._programs[key])
        tokens, self._records, states = program(self._records, states, *inputs)
        self.cache |= states
        predicted = None
        if out.parts:
            inputs = (self._records.latest, out.hidden, out.parts, table, np.int32(drafts))
            program = self._programs["predict", shape]
            predicted, self.cache[POOL], latest = program(self.weights, self.cache[POOL], *inputs)
            self._records = self._records._replace(latest=latest)
        step.results = Results(tokens, self._score(step, scored) if scored else None, predicted)
        step.forwarded = None
        for result in step.results:
            if result is not None:
                result.copy_to_host_async()

    def read(self, step: Step) -> list[np.ndarray | None]:
        """Waits for the step's `Results`, while the devices go on to the next."""
        assert step.results
        if self._host:
            self._host.collect()
        return [None if x is None else np.asarray(x) for x in step.results]

    def _set_bias(self, replica: int, params: SamplingParams) -> None:
        size, given = self._records.bias.shape[1], params.request.logit_bias or {}
        bias = np.zeros(size, np.float32)
        bias[list(given)] = list(given.values())
        place = np.array([replica, params.row.slot], np.int32)
        self._records = self._programs["bias"](self._records, place, params.counts(size), bias)

    def _banned(self, key: ProgramKey, params: dict[int, SamplingParams]) -> Array:
        nothing = self._no_masks[key]
        if not any(each.masks for each in params.values()):
            return nothing
        bits = np.zeros(nothing.shape, np.int32)
        for place, each in params.items():
            for own, allowed in zip(bits[place], each.masks, strict=False):
                own[:] = ~allowed[: len(own)]
        return _from_host(bits, nothing.sharding)

    def _score(self, step: Step, places: list[int]) -> Array:
        """At each token of these prompts, how likely the next one was."""
        assert step.forwarded
        targets = np.zeros((self.replicas, step.shape.prompts, step.shape.chunk), np.int32)
        for place in places:
            row = step.by_place[place]
            following = row.sequence.tokens[row.start + 1 : row.end + 1]
            targets[step.prompt_place(place)][: len(following)] = following
        program = self._programs["score", step.shape]
        return program(self.weights, step.forwarded.hidden, targets)
