"""Decides what one replica runs next, and where each request's past is kept. It needs no model.

A replica is a group of devices that work on the same requests. A running request has a slot, which
holds its KDA state, and pages of MLA's KV cache. A snapshot is a copy of a slot's state, kept so
that a later request with the same prefix can go on from there.

A step is planned while the one before it is still in flight. So a row is *planned*, then *settled*
once that earlier step has been read, and *committed* once its own has. Only what is committed is
shared with other requests.

Nothing here looks at a clock, so processes that are given the same requests decide alike.
"""

from collections.abc import Callable, Iterator

from k3jax.inference.pool import Move
from k3jax.inference.prefix import MISS, Hit, PrefixCache
from k3jax.inference.sequences import Row, SequenceState, Sizes
from pallas_kernels.arrays import ceil_div

# Short prompts go first, but the oldest gets a chunk once others have had this many chunks' worth.
PATIENCE = 8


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
        self._oldest: SequenceState | None = None  # Of the prompts.
        self._overtaken = 0  # The tokens that others have had since that one last ran.

    def find(self, sequence: SequenceState) -> Hit:
        if not self.sizes.prefix_cache:
            return MISS
        sequence.hash_blocks(self.sizes.hash_block_size)
        return self.cache.find(sequence.hashes[: self._reusable_blocks(sequence)])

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
        """Those that are past their prefill, unless the step in flight is sure to be their last."""
        return [
            x
            for x in self.sequences
            if x.slot is not None
            and (x.remaining == 1 or (x.remaining < 1 and len(x.tokens) + 1 < x.most_tokens))
        ]

    def plan_decoding(self) -> list[Row]:
        """A token of each of them. If pages run out, the newest sequence is preempted."""
        sequences = self.decoding()
        for sequence in sequences:
            while sequence.slot is not None and self._needs_page(sequence):
                if self.pool.device.available:
                    sequence.pages.append(self.pool.allocate(1))
                else:
                    self._stop(next(x for x in reversed(self.sequences) if x.slot is not None))
                    self.preemptions += 1
        return [self._add_row(x, 1) for x in sequences if x.slot is not None]

    def choose_prompts(
        self, most: int, is_short: Callable[[SequenceState], bool]
    ) -> list[SequenceState]:
        """The prompt that has least left, and while they are short, up to `most` in that order.

        A sequence takes its slot and looks in the cache only when its turn comes, so it finds what
        the requests that arrived with it have computed.
        """
        prompts = [x for x in self.sequences if x.slot is None or x.remaining > 1]
        in_turn = sorted(prompts, key=lambda x: x.remaining)
        if prompts and self._overtaken >= PATIENCE * self.sizes.prefill_chunk:
            in_turn.insert(0, prompts[0])
        chosen: list[SequenceState] = []

        def may_join(sequence: SequenceState) -> bool:
            # Beside two short prompts, a long one takes a row that would be padding.
            return sequence not in chosen and (len(chosen) != 1 or is_short(sequence))

        for sequence in self._started(in_turn, may_join):
            chosen.append(sequence)
            if len(chosen) == most or not is_short(sequence):
                break
        self._oldest = prompts[0] if prompts else None
        return chosen

    def plan_prefill(self, sequence: SequenceState, limit: int) -> Row:
        """Up to `limit` tokens of a prompt that `choose_prompts` gave."""
        row = self._add_row(sequence, self._chunk_end(sequence, limit) - sequence.launched)
        self._overtaken = 0 if sequence is self._oldest else self._overtaken + row.count
        return row

    def room_for_drafts(self, row: Row) -> int:
        to_edge = self.sizes.draft_edge - 1 - row.start % self.sizes.draft_edge
        return max(min(to_edge, row.sequence.most_tokens - row.start - 2), 0)

    def locate(self, row: Row) -> None:
        """Call this once the row before it is committed. Its start is then known."""
        row.start = row.sequence.computed
        if row.drafts:
            row.set_drafts(row.drafts[: self.room_for_drafts(row)])

    def settle(self, row: Row) -> None:
        """Call this once its drafts are final, and the step is launched to its end.

        The next step will change the slot. So if the row may end on a hash block, the state is
        saved now, and `commit` decides whether it is a snapshot.
        """
        sequence, size = row.sequence, self.sizes.hash_block_size
        blocks = self.sizes.snapshot_blocks
        sequence.has_sampled |= row.samples
        if not self.sizes.prefix_cache or row.end % size or self.pool.device.available < blocks:
            return
        sequence.hash_blocks(size)
        if row.drafts or sequence.hashes[row.end // size - 1] not in self.cache.snapshots:
            row.snapshot = self.cache.add_unnamed_snapshot(blocks)
            self.pool.moves.append(Move("save", [row.slot], row.snapshot.blocks))

    def commit(self, row: Row, count: int) -> None:
        """The row has run, its logits are finite, and its first `count` tokens are kept."""
        sequence, size, page_size = row.sequence, self.sizes.hash_block_size, self.sizes.page_size
        sequence.in_flight.remove(row)
        sequence.computed = row.start + count
        if self.sizes.prefix_cache and row.start // size != sequence.computed // size:
            sequence.hash_blocks(size)
            for block in range(row.start // size, sequence.computed // size):
                page = sequence.pages[block * size // page_size]
                if len(page.hashes) == block * size % page_size // size:  # Unless it was discarded.
                    self.cache.add_to_page(page, sequence.hashes[block])
            if sequence.computed % size == 0:
                self._keep_snapshot(row)
        if row.snapshot:
            self.cache.discard(row.snapshot)

    def _add_row(self, sequence: SequenceState, count: int) -> Row:
        row = Row(sequence, sequence.launched, count, samples=count >= sequence.remaining)
        sequence.in_flight.append(row)
        return row

    def _needs_page(self, sequence: SequenceState) -> bool:
        return sequence.launched == len(sequence.pages) * self.sizes.page_size

    def _chunk_end(self, sequence: SequenceState, limit: int) -> int:
        """Chunks end on hash blocks, so that a snapshot there needs no extra forward pass."""
        start, end = sequence.launched, sequence.launched + limit
        if self.sizes.prefix_cache and end < len(sequence.tokens):
            aligned = end - end % self.sizes.hash_block_size
            end = aligned if aligned > start else end
        return min(end, len(sequence.tokens), *(x for x in sequence.to_keep if x > start))

    def _started(
        self, prompts: list[SequenceState], is_wanted: Callable[[SequenceState], bool]
    ) -> Iterator[SequenceState]:
        """Those that are wanted and can run, in order. Each gets its slot as it is reached."""
        may_start, most_bulk = True, max(self.sizes.slots // 2, 1)
        for sequence in filter(is_wanted, prompts):
            if sequence.slot is not None:
                yield sequence
                continue
            if not (may_start and self._free_slots):
                continue
            running = [x for x in self.sequences if x.slot is not None]
            if sequence.is_bulk and sum(x.is_bulk for x in running) >= most_bulk:
                continue
            hit = self.find(sequence)
            leader = next((x for x in running if self._is_computing(x, sequence, hit)), None)
            if leader:  # It takes this one's turn.
                yield from [leader] if leader.remaining > 1 and is_wanted(leader) else []
            elif self._start(sequence, hit):
                yield sequence
            else:  # No other may start, or smaller ones could keep it waiting for ever.
                may_start = False

    def _is_computing(self, running: SequenceState, waiting: SequenceState, hit: Hit) -> bool:
        """Whether one is about to put more of the other's prompt in the cache."""
        block = max(hit.length, running.computed // self.sizes.hash_block_size)
        is_in_both = block < min(len(running.hashes), self._reusable_blocks(waiting))
        return is_in_both and running.hashes[block] == waiting.hashes[block]

    def _reusable_blocks(self, sequence: SequenceState) -> int:
        """A hit leaves at least one token, since the next one's logits are not cached."""
        return (
            int(min(len(sequence.tokens) - 1, sequence.most_reused)) // self.sizes.hash_block_size
        )

    def _start(self, sequence: SequenceState, hit: Hit) -> bool:
        # A hit can need more blocks than a fresh start, since its snapshot must be on the device
        # too. With nothing running no blocks will come free, so then it starts afresh.
        is_alone = len(self._free_slots) == self.sizes.slots
        return self._start_from(sequence, hit) or (is_alone and self._start_from(sequence, MISS))

    def _start_from(self, sequence: SequenceState, hit: Hit) -> bool:
        pool, size, page_size = self.pool, self.sizes.hash_block_size, self.sizes.page_size
        whole = hit.length * size // page_size
        # Its next step is planned before this one is read. With no page for that step it would be
        # preempted, lose its new token, and start again just as before.
        goes_on = len(sequence.tokens) + 1 < sequence.most_tokens
        new_pages = ceil_div(len(sequence.tokens) + goes_on, page_size) - whole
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

    def _keep_snapshot(self, row: Row) -> None:
        sequence = row.sequence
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
        elif row.snapshot and row.snapshot.hashes:  # Unless it has been evicted.
            self.cache.name_snapshot(row.snapshot, name)
            if sequence.computed not in sequence.to_keep:
                sequence.latest_snapshot = row.snapshot
            row.snapshot = None

    def _stop(self, sequence: SequenceState) -> None:
        """The deepest pages are released first, and so are the first to be evicted."""
        if sequence.slot is not None:
            self._free_slots.append(sequence.slot)
        for page in reversed(sequence.pages):
            self.cache.release_page(page)
        for row in sequence.in_flight:
            if row.snapshot:
                self.cache.discard(row.snapshot)
        sequence.slot, sequence.pages, sequence.in_flight = None, [], []
        sequence.has_sampled = False
