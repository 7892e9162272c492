"""Decides what one lane runs next, and where each request's past is kept. It needs no model.

Nothing here looks at a clock, so processes that are given the same requests decide alike.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from k3jax.inference.pool import Entry, Move
from k3jax.inference.prefix import MISS, Hit, PrefixCache, extend_hashes

PATIENCE = 8  # The oldest prompt gets a chunk whenever the others have had this many chunks' worth.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes:
    """Of one lane."""

    slots: int
    blocks: int
    host_blocks: int
    checkpoint_blocks: int
    page_size: int
    hash_block_size: int
    prefill_chunk: int
    context: int
    prefix_cache: bool


@dataclasses.dataclass(eq=False)
class Job:
    """A request, as far as scheduling goes."""

    tokens: list[int]  # The prompt, and then what has been generated.
    turn_ends: tuple[int, ...] = ()  # Where a later request is likely to leave this one.
    is_bulk: bool = False  # Such jobs take half of the slots at most.
    salt: str = ""  # Only jobs with the same one share a prefix.
    most_reused: float = math.inf
    cached_tokens: int | None = None  # How many it did not have to compute, once it has begun.

    hashes: list[bytes] = dataclasses.field(default_factory=list, repr=False)
    computed: int = 0  # While it waits, this is a guess at what it will find in the cache.
    slot: int | None = None
    pages: list[Entry] = dataclasses.field(default_factory=list, repr=False)
    to_keep: set[int] = dataclasses.field(default_factory=set, repr=False)  # Checkpoints' places.
    passing: Entry | None = None  # Its latest checkpoint, if the next one is to replace that.

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed


class Row(NamedTuple):
    """The job's next `count` tokens."""

    job: Job
    count: int  # type: ignore[assignment]


class Scheduler:
    def __init__(self, sizes: Sizes):
        self.sizes = sizes
        self.cache = PrefixCache(
            sizes.blocks, sizes.host_blocks, sizes.page_size // sizes.hash_block_size
        )
        self.pool = self.cache.pool
        self.jobs: list[Job] = []  # The oldest first. Those with a slot are running.
        self.preemptions = 0
        self._free_slots = list(range(sizes.slots))
        self._overtaken = 0  # The tokens that others have had since the oldest prompt last ran.

    def find(self, job: Job) -> Hit:
        """A hit leaves at least one token, since the next one's logits are not cached."""
        if not self.sizes.prefix_cache:
            return MISS
        size = self.sizes.hash_block_size
        extend_hashes(job.hashes, job.tokens, size, job.salt)
        return self.cache.find(job.hashes[: int(min(len(job.tokens) - 1, job.most_reused)) // size])

    def add(self, job: Job) -> None:
        job.computed = self.find(job).length * self.sizes.hash_block_size
        self.jobs.append(job)

    def remove(self, job: Job, failed: bool = False) -> None:
        """Whatever a job that `failed` has touched may hold a NaN, and is dropped."""
        if failed:
            checkpoints = filter(None, map(self.cache.checkpoints.get, job.hashes))
            for entry in [*checkpoints, *job.pages]:
                self.cache.discard(entry)
        self._stop(job)
        self.jobs.remove(job)

    def clear(self) -> None:
        """Forgets all that was computed. Unfinished jobs start again."""
        for job in self.jobs:
            self._stop(job)
            job.computed = 0
        self.cache.clear()
        self.pool.moves.clear()

    def take_moves(self) -> list[Move]:
        moves, self.pool.moves = self.pool.moves, []
        return moves

    def decoding(self) -> list[Job]:
        return [job for job in self.jobs if job.slot is not None and job.remaining == 1]

    def next_decode(self) -> list[Row]:
        """A token of each job that has read its prompt. The newest jobs give way if they must."""
        for job in self.decoding():
            while job.slot is not None and job.computed == len(job.pages) * self.sizes.page_size:
                if self.pool.device.available:
                    job.pages.append(self.pool.allocate(1))
                else:
                    self._stop(next(x for x in reversed(self.jobs) if x.slot is not None))
                    self.preemptions += 1
        return [Row(job, 1) for job in self.decoding()]

    def next_prefill(self, limit: Callable[[Job], int]) -> Row | None:
        """Up to `limit(job)` tokens of the prompt that has least left.

        A job takes its slot and looks in the cache only when its turn comes, so it finds what the
        requests that arrived with it have computed.
        """
        prompts = [job for job in self.jobs if job.slot is None or job.remaining > 1]
        bulk = sum(job.is_bulk and job.slot is not None for job in self.jobs)
        if bulk >= max(self.sizes.slots // 2, 1):
            prompts = [job for job in prompts if job.slot is not None or not job.is_bulk]
        if not prompts:
            return None
        is_due = self._overtaken >= PATIENCE * self.sizes.prefill_chunk
        first = prompts[0] if is_due else min(prompts, key=lambda job: job.remaining)
        if first.slot is None and not self._start(first):
            # No other may start, or smaller ones could keep it waiting for ever.
            started = [job for job in prompts if job.slot is not None]
            if not started:
                return None
            first = min(started, key=lambda job: job.remaining)
        count = self._chunk_end(first, limit(first)) - first.computed
        self._overtaken = 0 if first is prompts[0] else self._overtaken + count
        return Row(first, count)

    def advance(self, row: Row) -> None:
        """Call this once the row has run and its logits are finite: only then is it shared."""
        job, size, page_size = row.job, self.sizes.hash_block_size, self.sizes.page_size
        before, job.computed = job.computed, job.computed + row.count
        if not self.sizes.prefix_cache or before // size == job.computed // size:
            return
        extend_hashes(job.hashes, job.tokens, size, job.salt)
        for block in range(before // size, job.computed // size):
            page = job.pages[block * size // page_size]
            if len(page.hashes) == block * size % page_size // size:  # Unless it was discarded.
                self.cache.add_to_page(page, job.hashes[block])
        if job.computed % size == 0:
            self._save(job)

    def _chunk_end(self, job: Job, limit: int) -> int:
        """Chunks end on hash blocks, so that the state to checkpoint is there for nothing."""
        end = job.computed + limit
        if self.sizes.prefix_cache and end < len(job.tokens):
            aligned = end - end % self.sizes.hash_block_size
            end = aligned if aligned > job.computed else end
        return min(end, len(job.tokens), *(x for x in job.to_keep if x > job.computed))

    def _start(self, job: Job) -> bool:
        if not self._free_slots:
            return False
        hit = self.find(job)
        # Bringing a hit back takes more room than a fresh start, which an empty lane always has.
        is_alone = len(self._free_slots) == self.sizes.slots
        return self._start_from(job, hit) or (is_alone and self._start_from(job, MISS))

    def _start_from(self, job: Job, hit: Hit) -> bool:
        pool, size, page_size = self.pool, self.sizes.hash_block_size, self.sizes.page_size
        whole = hit.length * size // page_size
        new_pages = -(-len(job.tokens) // page_size) - whole
        found = [hit.checkpoint, *reversed(hit.pages)] if hit.checkpoint else []
        for entry in found:  # Before anything is allocated, or it might evict them.
            pool.pin(entry)
        fits = new_pages + sum(len(x.blocks) for x in found if x.on_host) <= pool.device.available
        if fits:
            for entry in found:
                pool.bring_back(entry)
            job.slot, job.computed = self._free_slots.pop(), hit.length * size
            job.pages = hit.pages[:whole] + [pool.allocate(1) for _ in range(new_pages)]
            for page in hit.pages[:whole]:
                pool.pin(page)
            self._restore(job, hit)
        for entry in found:
            pool.unpin(entry)
        if fits and len(hit.pages) > whole:
            for name in job.hashes[whole * page_size // size : hit.length]:
                self.cache.add_to_page(job.pages[whole], name)
        return fits

    def _restore(self, job: Job, hit: Hit) -> None:
        """What is shared is never written: the job gets its own state, and its own last page."""
        assert job.slot is not None
        size = self.sizes.hash_block_size
        if hit.checkpoint:
            self.pool.moves.append(Move("restore", hit.checkpoint.blocks, [job.slot]))
            own = job.pages[len(hit.pages) - 1]
            if own is not hit.pages[-1]:
                self.pool.moves.append(Move("copy", hit.pages[-1].blocks, own.blocks))
            for other in self.jobs:
                if other is not job and other.passing is hit.checkpoint:
                    other.passing = None  # Requests branch here, so it stays.
        if job.cached_tokens is None:
            job.cached_tokens = job.computed
            if self.sizes.prefix_cache:
                ends = (*job.turn_ends, hit.shared * size, len(job.tokens) - 1)
                job.to_keep = {end - end % size for end in ends}

    def _save(self, job: Job) -> None:
        assert job.slot is not None
        name = job.hashes[job.computed // self.sizes.hash_block_size - 1]
        if job.passing:
            self.cache.discard(job.passing)
        job.passing = None
        if known := self.cache.checkpoints.get(name):
            self.pool.pin(known)
            self.pool.unpin(known)
            for other in self.jobs:
                if other.passing is known and job.computed in job.to_keep:
                    other.passing = None
        elif self.pool.device.available >= self.sizes.checkpoint_blocks:
            checkpoint = self.pool.allocate(self.sizes.checkpoint_blocks)
            self.pool.moves.append(Move("save", [job.slot], checkpoint.blocks))
            self.cache.add_checkpoint(checkpoint, name)
            job.passing = None if job.computed in job.to_keep else checkpoint

    def _stop(self, job: Job) -> None:
        """The deepest pages are released first, and so are the first to be evicted."""
        if job.slot is not None:
            self._free_slots.append(job.slot)
        for page in reversed(job.pages):
            self.cache.release_page(page)
        job.slot, job.pages = None, []
