"""Puts the replicas' rows together into one step, of one of the compiled shapes."""

from typing import cast

from k3jax.inference.forward import Work
from k3jax.inference.generation import Generation
from k3jax.inference.pacing import Pacer
from k3jax.inference.scheduler import Scheduler
from k3jax.inference.sequences import Row, SequenceState, Sizes
from k3jax.inference.shapes import Shape, most_drafts, short_chunk, step_shapes


class Planner:
    """`break_even` is for the `Pacer`.

    Attributes:
        gives_way: Whether all of the latest step is long prompts that give way to short ones.
    """

    def __init__(self, sizes: Sizes, break_even: int):
        self.pacer, self.gives_way = Pacer(sizes, break_even), False
        self._sizes, self._shapes = sizes, step_shapes(sizes)
        self._most_prompts = max(shape.prompts for shape in self._shapes)
        self._most_drafts = 0  # For a batch as large as the latest.

    def plan(self, replicas: list[Scheduler]) -> tuple[Shape | None, list[Work]]:
        """The shape is None if nothing can run until the step in flight has been committed."""
        by_replica = [Work(replica.plan_decoding(), []) for replica in replicas]
        rows = max(len(work.decoding) for work in by_replica)
        self._most_drafts = most_drafts(self._sizes, rows)
        self.pacer.begin_step(is_decoding=rows > 0)
        chosen = [x.choose_prompts(self._most_prompts, self._is_short) for x in replicas]
        prompts, width, chunk = max(map(len, chosen)), 1, 0
        self.gives_way = not rows and all(self.pacer.gives_way(x) for each in chosen for x in each)
        if prompts:
            longest = max(shape.chunk for shape in self._shapes if shape.prompts >= prompts)
            for replica, sequences, work in zip(replicas, chosen, by_replica, strict=True):
                for sequence in sequences:
                    limit = min(self.pacer.limit(sequence), longest)
                    work.prompts.append(replica.plan_prefill(sequence, limit))
                    chunk = max(chunk, work.prompts[-1].count)
        elif not rows:
            return None, by_replica
        elif self._sizes.speculate:
            width += self._add_drafts(replicas, by_replica, self._most_drafts)
        needed = Shape(rows, width, prompts, chunk)
        return next(x for x in self._shapes if all(map(int.__ge__, x, needed))), by_replica

    def drafts_to_predict(self, generations: list[Generation]) -> int:
        """How many drafts multi-token prediction should make for the step after theirs."""
        if self._sizes.speculate != "mtp":
            return 0
        return min(max(x.drafter.reach() for x in generations if x.drafter), self._most_drafts)

    def _is_short(self, sequence: SequenceState) -> bool:
        """Whether it can share a step with other prompts, and finish in it."""
        is_unhurried = self.pacer.limit(sequence) == self._sizes.prefill_chunk
        return is_unhurried and sequence.remaining <= short_chunk(self._sizes)

    def _add_drafts(self, replicas: list[Scheduler], by_replica: list[Work], most: int) -> int:
        """Returns the most that any row got. A step is widened only if enough rows gain by it."""
        proposals: dict[Row, list[int]] = {}
        for replica, work in zip(replicas, by_replica, strict=True):
            for row in work.decoding:
                generation = cast(Generation, row.sequence)
                before = generation.in_flight[0] if row.start >= len(generation.tokens) else None
                # After drafts, the row may start earlier than it was planned to.
                room = most if before and before.drafts else replica.room_for_drafts(row)
                drafter = generation.drafter
                proposals[row] = drafter.propose(min(most, room), before) if drafter else []
        if 2 * sum(map(len, proposals.values())) < len(proposals):
            return 0
        for row, drafts in proposals.items():
            row.set_drafts(drafts)
        return max(map(len, proposals.values()))
