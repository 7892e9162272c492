"""The engine: continuous batching over a paged, prefix-cached model. It has no threads or HTTP."""

import dataclasses
import functools
import random
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any, cast

import jax

from k3jax.errors import UserError, require
from k3jax.inference import placement
from k3jax.inference.config import EngineConfig
from k3jax.inference.generation import Generation
from k3jax.inference.pacing import Pacer
from k3jax.inference.prefix import extend_hashes
from k3jax.inference.requests import Request, check_request, check_stop_ids
from k3jax.inference.runner import Runner
from k3jax.inference.sampling import NOT_FINITE, new_seed
from k3jax.inference.scheduler import Row, Scheduler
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
            model = placement.resident(model)
            self.sizes, programs = fit_cache(model, settings, measure_room(model))
            self.runner = Runner(model, self.sizes, programs)
            self._pacer = Pacer(self.sizes, attention_break_even(model.config))
        self._seeds = random.Random(new_seed(model))
        self.replicas = [Scheduler(self.sizes) for _ in range(self.runner.replicas)]
        self._replica_of: dict[Generation, Scheduler] = {}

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
        prompt = check_request(request, self.config, self.sizes.context).tolist()
        constraint = None
        if request.grammar:
            constraint = self.constraints.start(request.grammar, request.max_new_tokens)
        stop_ids = check_stop_ids(request.stop_ids, self.config)
        generation = Generation(request, prompt, stop_ids, constraint)
        if self.sizes.prefix_cache:
            extend_hashes(generation.hashes, prompt, self.sizes.hash_block_size, generation.salt)
        return generation

    def submit(self, request: Request | Generation) -> Generation:
        """Queues it in the replica where it will start soonest, counting what each has cached."""
        generation = request if isinstance(request, Generation) else self.prepare(request)
        if generation.seed is None:  # Here, since only submissions have one order on all processes.
            generation.seed = self._seeds.getrandbits(32)

        def cost(replica: Scheduler) -> int:
            """In tokens of prefill. A request that only decodes counts as a quarter chunk."""
            backlog = sum(x.remaining + self.sizes.prefill_chunk // 4 for x in replica.sequences)
            return backlog - replica.find(generation).length * self.sizes.hash_block_size

        replica = min(self.replicas, key=cost) if len(self.replicas) > 1 else self.replicas[0]
        replica.add(generation)
        self._pacer.arrived(generation)
        self._replica_of[generation] = replica
        return generation

    def cancel(self, generation: Generation) -> None:
        """Frees it at once. What it has computed stays in the prefix cache."""
        if generation in self._replica_of:
            self._finish(generation, "cancelled")

    def step(self) -> list[Generation]:
        """Runs one batch, and returns the generations that got a token or ended."""
        is_decoding = any(replica.decoding() for replica in self.replicas)
        if self._pacer.may_prefill(is_decoding):
            chosen = [replica.next_prefill(self._pacer.limit) for replica in self.replicas]
            if rows := [row for row in chosen if row]:
                self._pacer.prefilled(rows)
                return self._run([[row] if row else [] for row in chosen], is_prefill=True)
        self._pacer.decoded()
        by_replica = [replica.next_decode() for replica in self.replicas]
        return self._run(by_replica, is_prefill=False) if any(by_replica) else []

    def set_weights(self, model: Model) -> None:
        """Empties the cache. Unfinished requests prefill their tokens so far again, and go on."""
        with mesh_of(model):
            weights = jax.tree.leaves(placement.resident(model))

        def layouts(leaves: list[jax.Array]) -> list[object]:
            return [(jax.typeof(x), x.sharding.device_set) for x in leaves]

        require(
            model.config == self.config and layouts(weights) == layouts(self.runner.weights),
            "New weights must have the config, dtype and mesh of the engine's own model.",
        )
        self.runner.weights = weights
        for replica in self.replicas:
            replica.clear()

    def _run(self, by_replica: list[list[Row]], is_prefill: bool) -> list[Generation]:
        for number, replica in enumerate(self.replicas):
            for move in replica.take_moves():
                self.runner.move(number, move)
        batch = self.runner.forward(by_replica, is_prefill)
        sequences = {place: cast(Generation, row.sequence) for place, row in batch.by_place.items()}
        params, errors = {}, {}  # A row that is still inside its prompt samples nothing.
        for place, generation in sequences.items():  # While the devices work.
            if batch.by_place[place].count == generation.remaining:
                try:
                    params[place] = generation.sampling_params()
                except UserError as error:
                    errors[place] = str(error)
        sampled = self.runner.pick(batch, params)
        is_scored = is_prefill and any(x.wants_scores for x in sequences.values())
        scores = self.runner.score(batch) if is_scored else None

        changed = []
        for place, generation in sequences.items():
            row, reason = batch.by_place[place], None
            if sampled.token[place] < 0 or place in errors:
                generation.error, reason = errors.get(place, NOT_FINITE), "error"
            else:
                if scores and generation.wants_scores:
                    generation.add_prompt_scores(scores, place, row.count)
                self._replica_of[generation].advance(row)
                if place not in params:
                    continue
                reason = generation.add_token(sampled, place)
            if reason:
                self._finish(generation, reason, has_nan=int(sampled.token[place]) < 0)
            changed.append(generation)
        return changed

    def _finish(self, generation: Generation, reason: str, has_nan: bool = False) -> None:
        self._replica_of.pop(generation).remove(generation, has_nan)
        generation.finish_reason = reason
