"""Decides what one replica runs next, and where each request's past is kept. It needs no model.

A replica is a group of devices that work on the same requests. A running request has a slot, which
holds its KDA state, and pages of MLA's KV cache. A snapshot is a copy of a slot's state, kept so
that a later request with the same prefix can go on from there.

Nothing here looks at a clock, so processes that are given the same requests decide alike.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from k3jax.inference.pool import Entry, Move
from k3jax.inference.prefix import MISS, Hit, PrefixCache, extend_hashes
from pallas_kernels.arrays import ceil_div

# Short prompts go first, but the oldest gets a chunk once others have had this many chunks' worth.
PATIENCE = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes:
    """Of one replica."""

    slots: int
    blocks: int
    host_blocks: int
    snapshot_blocks: int
    page_size: int
    hash_block_size: int
    prefill_chunk: int
    context: int
    prefix_cache: bool


@dataclasses.dataclass(eq=False)
class SequenceState:
    """A request, as far as scheduling goes."""

    tokens: list[int]  # The prompt, and then what has been generated.
    turn_ends: tuple[int, ...] = ()  # Where a later request is likely to leave this one.
    is_bulk: bool = False  # Such sequences take half of the slots at most.
    salt: str = ""  # Only sequences with the same one share a prefix.
    most_reused: float = math.inf  # A limit on the tokens that it takes from the prefix cache.
    cached_tokens: int | None = None  # How many it did not have to compute, once it has begun.

    hashes: list[bytes] = dataclasses.field(default_factory=list, repr=False)
    computed: int = 0  # While it waits, this is a guess at what it will find in the cache.
    slot: int | None = None
    pages: list[Entry] = dataclasses.field(default_factory=list, repr=False)
    # The positions whose snapshots outlast the next one. Any other is replaced by the next.
    to_keep: set[int] = dataclasses.field(default_factory=set, repr=False)
    latest_snapshot: Entry | None = None  # Only if it is one to be replaced.

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed


class Row(NamedTuple):
    """The sequence's next `count` tokens."""

    sequence: SequenceState
    count: int  # type: ignore[assignment]


class Scheduler:
    def __init__(self, sizes: Sizes):
        self.sizes = sizes
        self.cache = PrefixCache(
            sizes.blocks, sizes.host_blocks, sizes.page_size // sizes.hash_block_size
        )
        self.pool = self.cache.pool
        self.sequences: list[SequenceState] = []  # The oldest first. Those with a slot are running.
        self.preemptions = 0
        self._free_slots = list(range(sizes.slots))
        self._overtaken = 0  # The tokens that others have had since the oldest prompt last ran.

    def find(self, sequence: SequenceState) -> Hit:
        """A hit leaves at least one token, since the next one's logits are not cached."""
        if not self.sizes.prefix_cache:
            return MISS
        size = self.sizes.hash_block_size
        extend_hashes(sequence.hashes, sequence.tokens, size, sequence.salt)
        reusable = int(min(len(sequence.tokens) - 1, sequence.most_reused))
        return self.cache.find(sequence.hashes[: reusable // size])

    def add(self, sequence: SequenceState) -> None:
        sequence.computed = self.find(sequence).length * self.sizes.hash_block_size
        self.sequences.append(sequence)

    def remove(self, sequence: SequenceState, has_nan: bool = False) -> None:
        """With `has_nan` its pages and snapshots are dropped, since they may hold one too."""
        if has_nan:
            snapshots = filter(None, map(self.cache.snapshots.get, sequence.hashes))
            for entry in [*snapshots, *sequence.pages]:
                self.cache.discard(entry)
        self._stop(sequence)
        self.sequences.remove(sequence)

    def clear(self) -> None:
        """Forgets all that was computed. Unfinished sequences start again."""
        for sequence in self.sequences:
            self._stop(sequence)
            sequence.computed = 0
        self.cache.clear()
        self.pool.moves.clear()

    def take_moves(self) -> list[Move]:
        moves, self.pool.moves = self.pool.moves, []
        return moves

    def decoding(self) -> list[SequenceState]:
        return [x for x in self.sequences if x.slot is not None and x.remaining == 1]

    def next_decode(self) -> list[Row]:
        """A token of each sequence past its prefill. If pages run out, the newest is preempted."""
        for sequence in self.decoding():
            while sequence.slot is not None and self._needs_page(sequence):
                if self.pool.device.available:
                    sequence.pages.append(self.pool.allocate(1))
                else:
                    self._stop(next(x for x in reversed(self.sequences) if x.slot is not None))
                    self.preemptions += 1
        return [Row(sequence, 1) for sequence in self.decoding()]

    def next_prefill(self, limit: Callable[[SequenceState], int]) -> Row | None:
        """Up to `limit(sequence)` tokens of the prompt that has least left.

        A sequence takes its slot and looks in the cache only when its turn comes, so it finds what
        the requests that arrived with it have computed.
        """
        prompts = [x for x in self.sequences if x.slot is None or x.remaining > 1]
        running_bulk = [x for x in self.sequences if x.is_bulk and x.slot is not None]
        if len(running_bulk) >= max(self.sizes.slots // 2, 1):
            prompts = [x for x in prompts if x.slot is not None or not x.is_bulk]
        if not prompts:
            return None
        is_due = self._overtaken >= PATIENCE * self.sizes.prefill_chunk
        first = prompts[0] if is_due else min(prompts, key=lambda x: x.remaining)
        if first.slot is None and not self._start(first):
            # No other may start, or smaller ones could keep it waiting for ever.
            started = [sequence for sequence in prompts if sequence.slot is not None]
            if not started:
                return None
            first = min(started, key=lambda sequence: sequence.remaining)
        count = self._chunk_end(first, limit(first)) - first.computed
        self._overtaken = 0 if first is prompts[0] else self._overtaken + count
        return Row(first, count)

    def advance(self, row: Row) -> None:
        """Call this once the row has run and its logits are finite: only then is it shared."""
        sequence, size, page_size = row.sequence, self.sizes.hash_block_size, self.sizes.page_size
        before, sequence.computed = sequence.computed, sequence.computed + row.count
        if not self.sizes.prefix_cache or before // size == sequence.computed // size:
            return
        extend_hashes(sequence.hashes, sequence.tokens, size, sequence.salt)
        for block in range(before // size, sequence.computed // size):
            page = sequence.pages[block * size // page_size]
            if len(page.hashes) == block * size % page_size // size:  # Unless it was discarded.
                self.cache.add_to_page(page, sequence.hashes[block])
        if sequence.computed % size == 0:
            self._save(sequence)

    def _needs_page(self, sequence: SequenceState) -> bool:
        return sequence.computed == len(sequence.pages) * self.sizes.page_size

    def _chunk_end(self, sequence: SequenceState, limit: int) -> int:
        """Chunks end on hash blocks, so that a snapshot there needs no extra forward pass."""
        end = sequence.computed + limit
        if self.sizes.prefix_cache and end < len(sequence.tokens):
            aligned = end - end % self.sizes.hash_block_size
            end = aligned if aligned > sequence.computed else end
        return min(
            end, len(sequence.tokens), *(x for x in sequence.to_keep if x > sequence.computed)
        )

    def _start(self, sequence: SequenceState) -> bool:
        if not self._free_slots:
            return False
        hit = self.find(sequence)
        # A hit can need more blocks than a fresh start, since its snapshot must be on the device
        # too. With nothing running no blocks will come free, so then it starts afresh.
        is_alone = len(self._free_slots) == self.sizes.slots
        return self._start_from(sequence, hit) or (is_alone and self._start_from(sequence, MISS))

    def _start_from(self, sequence: SequenceState, hit: Hit) -> bool:
        pool, size, page_size = self.pool, self.sizes.hash_block_size, self.sizes.page_size
        whole = hit.length * size // page_size
        new_pages = ceil_div(len(sequence.tokens), page_size) - whole
        found = [hit.snapshot, *reversed(hit.pages)] if hit.snapshot else []
        for entry in found:  # Before anything is allocated, or it might evict them.
            pool.pin(entry)
        fits = new_pages + sum(len(x.blocks) for x in found if x.on_host) <= pool.device.available
        if fits:
            for entry in found:
                pool.bring_back(entry)
            sequence.slot, sequence.computed = self._free_slots.pop(), hit.length * size
            sequence.pages = hit.pages[:whole] + [pool.allocate(1) for _ in range(new_pages)]
            for page in hit.pages[:whole]:
                pool.pin(page)
            self._restore(sequence, hit)
        for entry in found:
            pool.unpin(entry)
        if fits and len(hit.pages) > whole:
            for name in sequence.hashes[whole * page_size // size : hit.length]:
                self.cache.add_to_page(sequence.pages[whole], name)
        return fits

    def _restore(self, sequence: SequenceState, hit: Hit) -> None:
        """Copies the snapshot and a partly filled last page, since shared ones are read-only."""
        assert sequence.slot is not None
        size = self.sizes.hash_block_size
        if hit.snapshot:
            self.pool.moves.append(Move("restore", hit.snapshot.blocks, [sequence.slot]))
            own = sequence.pages[len(hit.pages) - 1]
            if own is not hit.pages[-1]:
                self.pool.moves.append(Move("copy", hit.pages[-1].blocks, own.blocks))
            for other in self.sequences:
                if other is not sequence and other.latest_snapshot is hit.snapshot:
                    other.latest_snapshot = None  # Requests branch here, so it stays.
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            if self.sizes.prefix_cache:
                ends = (*sequence.turn_ends, hit.shared * size, len(sequence.tokens) - 1)
                sequence.to_keep = {end - end % size for end in ends}

    def _save(self, sequence: SequenceState) -> None:
        assert sequence.slot is not None
        name = sequence.hashes[sequence.computed // self.sizes.hash_block_size - 1]
        if sequence.latest_snapshot:
            self.cache.discard(sequence.latest_snapshot)
        sequence.latest_snapshot = None
        if known := self.cache.snapshots.get(name):
            self.pool.pin(known)
            self.pool.unpin(known)
            for other in self.sequences:
                if other.latest_snapshot is known and sequence.computed in sequence.to_keep:
                    other.latest_snapshot = None
        elif self.pool.device.available >= self.sizes.snapshot_blocks:
            snapshot = self.pool.allocate(self.sizes.snapshot_blocks)
            self.pool.moves.append(Move("save", [sequence.slot], snapshot.blocks))
            self.cache.add_snapshot(snapshot, name)
            sequence.latest_snapshot = None if sequence.computed in sequence.to_keep else snapshot

    def _stop(self, sequence: SequenceState) -> None:
        """The deepest pages are released first, and so are the first to be evicted."""
        if sequence.slot is not None:
            self._free_slots.append(sequence.slot)
        for page in reversed(sequence.pages):
            self.cache.release_page(page)
        sequence.slot, sequence.pages = None, []
