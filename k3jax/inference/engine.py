"""The engine: continuous batching over a paged, prefix-cached model. It has no threads or HTTP."""

import dataclasses
import functools
import random
from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, cast

import jax

from k3jax.errors import UserError, require
from k3jax.inference import picking, placement
from k3jax.inference.config import EngineConfig
from k3jax.inference.drafting import NGramDrafts, PredictedDrafts
from k3jax.inference.generation import Generation
from k3jax.inference.planner import Planner
from k3jax.inference.requests import Request, check_request, check_stop_ids
from k3jax.inference.runner import Runner, Step
from k3jax.inference.sampling import NOT_FINITE, new_seed
from k3jax.inference.scheduler import Scheduler
from k3jax.inference.sequences import Row
from k3jax.inference.sizing import fit_cache, measure_room
from k3jax.model.accounting import attention_break_even
from k3jax.model.model import Model
from k3jax.parallel.sharding import mesh_of
from k3jax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from k3jax.text.constrained.constraint import Constraints


class Engine:
    """Compiles all its programs when it is made. One thread at a time may use it.

    In a job of several processes, all make the same calls in the same order, and get the same
    results.

    Args:
        model: It is served on the mesh that it lies on.
        tokenizer: Only requests with a grammar need one.
        **options: The fields of `EngineConfig`, which docs/engine.md describes.
    """

    def __init__(self, model: Model, tokenizer: Tokenizer | None = None, **options: Any):
        known = [field.name for field in dataclasses.fields(EngineConfig)]
        for name in options:
            require(name in known, f"There is no engine option {name}, only {', '.join(known)}.")
        settings, self.config = EngineConfig(**options), model.config
        self._tokenizer = tokenizer
        with mesh_of(model):
            model = placement.resident(model, settings.speculate == "mtp")
            self.sizes, programs = fit_cache(model, settings, measure_room(model))
            self.runner = Runner(model, self.sizes, programs)
            self._planner = Planner(self.sizes, attention_break_even(model.config))
        self._seeds = random.Random(new_seed(model))
        self.replicas = [Scheduler(self.sizes) for _ in range(self.runner.replicas)]
        self._replica_of: dict[Generation, Scheduler] = {}
        self._in_flight: Step | None = None

    @functools.cached_property
    def constraints(self) -> "Constraints":
        """Made on first use, which for a large vocabulary takes seconds."""
        from k3jax.text.constrained.constraint import Constraints

        if not self._tokenizer:
            raise UserError("A grammar needs the tokenizer: Engine(model, tokenizer).")
        assert self.config.vocab_size
        return Constraints(self._tokenizer, self.config.vocab_size)

    @property
    def is_busy(self) -> bool:
        return bool(self._replica_of)

    def generate(self, requests: Iterable[Request]) -> list[Generation]:
        """Runs them all to their end. One that fails has an `error`, and harms no other."""
        generations = [self.prepare(request) for request in requests]
        try:
            for generation in generations:
                self.submit(generation)
            for generation in generations:
                while not generation.finish_reason:
                    self.step()
        finally:
            for generation in generations:
                self.cancel(generation)
        return generations

    def stream(self, request: Request) -> Generator[int]:
        """Yields one request's ids as they come. Closing the iterator cancels it."""
        generation, given = self.submit(request), 0
        try:
            while not generation.finish_reason:
                self.step()
                while given < len(generation.ids):
                    yield generation.ids[given]
                    given += 1
        finally:
            self.cancel(generation)
        require(not generation.error, generation.error or "")

    def prepare(self, request: Request) -> Generation:
        """The slow part of `submit`, which any thread may do. It may raise ValueError."""
        expansion = check_request(request, self.config, self.sizes.context)
        constraint = None
        if request.grammar:
            limits = request.max_new_tokens, request.min_new_tokens
            constraint = self.constraints.start(request.grammar, *limits)
        stop_ids = check_stop_ids(request.stop_ids, self.config)
        assert self.config.vocab_size
        generation = Generation(request, expansion, stop_ids, constraint, self.config.vocab_size)
        if self.sizes.prefix_cache:
            generation.hash_blocks(self.sizes.hash_block_size)
        if self.sizes.speculate == "ngram":
            generation.drafter = NGramDrafts(generation.tokens, generation.most_tokens)
        elif self.sizes.speculate == "mtp":
            generation.drafter = PredictedDrafts(generation.tokens)
        return generation

    def submit(self, request: Request | Generation) -> Generation:
        """Queues it in the replica where it will start soonest, counting what each has cached."""
        generation = request if isinstance(request, Generation) else self.prepare(request)
        if generation.seed is None:  # Here, since only submissions have one order on all processes.
            generation.seed = self._seeds.getrandbits(32)

        def cost(replica: Scheduler) -> int:
            """In tokens of prefill. A request that only decodes counts as a quarter chunk."""
            backlog = sum(
                max(x.remaining, 0) + self.sizes.prefill_chunk // 4 for x in replica.sequences
            )
            return backlog - replica.find(generation).length * self.sizes.hash_block_size

        replica = min(self.replicas, key=cost) if len(self.replicas) > 1 else self.replicas[0]
        replica.add(generation)
        self._planner.pacer.arrived(generation)
        self._replica_of[generation] = replica
        return generation

    def cancel(self, generation: Generation) -> None:
        """Frees it at once. What it has computed stays in the prefix cache."""
        if generation in self._replica_of:
            self._finish(generation, "cancelled")

    def step(self) -> list[Generation]:
        """Finishes one batch, and returns the generations that got a token or ended.

        The next batch is launched first, so the devices have work while the host does its own.
        The exception is a batch of long prompts alone, while short ones keep arriving: with a
        second such batch launched, a new request would have to wait for both.
        """
        current = self._in_flight
        if not (current and any(row.is_live for row in current.by_place.values())):
            current = self._settle(self._launch())
        self._in_flight = None if self._planner.gives_way else self._launch()
        changed = self._commit(current) if current else []
        self._in_flight = self._settle(self._in_flight)
        return changed

    def set_weights(self, model: Model) -> None:
        """Empties the cache. Unfinished requests prefill their tokens so far again, and go on."""

        def layouts(leaves: list[jax.Array]) -> list[object]:
            return [(jax.typeof(x), x.sharding.device_set) for x in leaves]

        with mesh_of(model):
            served = placement.resident(model, self.sizes.speculate == "mtp")
            require(
                model.config == self.config
                and layouts(jax.tree.leaves(served)) == layouts(self.runner.weights),
                "New weights must have the config, dtype and mesh of the engine's own model.",
            )
            self.runner.set_weights(served)
        for replica in self.replicas:
            replica.clear()

    def _launch(self) -> Step | None:
        """Plans a step and launches its forward pass, without knowing the last step's tokens."""
        shape, by_replica = self._planner.plan(self.replicas)
        for number, replica in enumerate(self.replicas):
            for move in replica.take_moves():
                self.runner.move(number, move)
        return self.runner.forward(shape, by_replica) if shape else None

    def _settle(self, step: Step | None) -> Step | None:
        """Launches its sampling. Grammars make their masks here, during its forward pass."""
        rows = list(self._live_rows(step)) if step else []
        if not (step and rows):
            return None
        params, scored = {}, []
        for place, row, generation in rows:
            self._replica_of[generation].locate(row)
            if generation.wants_scores:
                scored.append(place)
            if row.samples:
                try:
                    params[place] = generation.sampling_params(row)
                except UserError as error:
                    generation.error = str(error)
        drafts = self._planner.drafts_to_predict([generation for _, _, generation in rows])
        self.runner.pick(step, params, scored, drafts)
        for _, row, generation in rows:
            self._replica_of[generation].settle(row)
        return step

    def _commit(self, step: Step) -> list[Generation]:
        results, prompt_scores, predicted = self.runner.read(step)
        assert results is not None
        changed = []
        for place, row, generation in self._live_rows(step):
            reason, count, has_nan = None, row.count - len(row.drafts) - row.samples, False
            for number, result in enumerate(results[place]):
                if reason or (number and not result[picking.IS_KEPT]):
                    break
                if (has_nan := result[picking.TOKEN_ID] < 0) or generation.error:
                    generation.error, reason = generation.error or NOT_FINITE, "error"
                elif row.samples:
                    reason, count = generation.add_token(result), count + 1
            if reason != "error":
                if prompt_scores is not None and generation.wants_scores:
                    generation.add_prompt_scores(prompt_scores[step.prompt_place(place)], row)
                self._replica_of[generation].commit(row, count)
                generation.drafted_tokens += len(row.drafts)
                generation.accepted_tokens += count - 1 if row.drafts else 0
            if predicted is not None and row.samples:
                slot = place // step.shape.rows * self.sizes.slots + row.slot
                cast(PredictedDrafts, generation.drafter).predicted = predicted[slot].tolist()
            if reason:
                self._finish(generation, reason, bool(has_nan))
            if reason or row.samples:
                changed.append(generation)
        return changed

    def _live_rows(self, step: Step) -> Iterator[tuple[int, Row, Generation]]:
        for place, row in step.by_place.items():
            if row.is_live:
                yield place, row, cast(Generation, row.sequence)

    def _finish(self, generation: Generation, reason: str, has_nan: bool = False) -> None:
        self._replica_of.pop(generation).remove(generation, has_nan)
        generation.finish_reason, generation.drafter = reason, None
