"""The scheduler and the prefix cache, driven with no model.

In place of latents and states, the blocks and slots here hold the very prefixes that those would
have been computed from. So a block that is stale, shared by mistake or never written shows at once.
"""

import collections
import dataclasses

import hypothesis
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

from k3jax.inference.pacing import Pacer
from k3jax.inference.prefix import extend_hashes
from k3jax.inference.scheduler import PATIENCE, Scheduler
from k3jax.inference.sequences import SequenceState, Sizes
from k3jax.inference.shapes import step_shapes

SMALL = {"slots": 3, "blocks": 12, "host_blocks": 8, "snapshot_blocks": 2, "page_size": 6}
SMALL |= {"hash_block_size": 2, "prefill_chunk": 5, "context": 48, "prefix_cache": True}


def digest_of(tokens):
    return hash(tuple(tokens))


class Replica:
    """Steps as the engine does, with one step always in flight."""

    def __init__(self, **sizes):
        self.sizes = Sizes(**SMALL | sizes)
        self.scheduler = Scheduler(self.sizes)
        self.blocks, self.host, self.slots = collections.defaultdict(dict), {}, {}
        self.moves, self.in_flight = collections.Counter(), {}

    def add(self, tokens, new=1, **options):
        sequence = SequenceState(list(tokens), len(tokens) + new, **options)
        self.scheduler.add(sequence)
        return sequence

    def move(self, kind, source, target):
        self.moves[kind] += 1
        if kind == "save":
            for part, block in enumerate(target):
                self.blocks[block] = {"part": part, "state": self.slots[source[0]]}
        elif kind == "restore":
            state = self.blocks[source[0]]["state"]
            assert [self.blocks[x] for x in source] == [
                {"part": part, "state": state} for part in range(len(source))
            ]
            self.slots[target[0]] = state
        else:
            read = self.host if kind == "fetch" else self.blocks
            written = self.host if kind == "spill" else self.blocks
            for a, b in zip(source, target, strict=True):
                written[b] = dict(read[a])

    def run(self, row, accepted):
        """Returns the tokens that the row gives. Its drafts are written, whether right or not."""
        sequence, given = row.sequence, []
        assert not row.start or self.slots[sequence.slot] == digest_of(sequence.tokens[: row.start])
        tokens = sequence.tokens[: row.end - len(row.drafts)]
        for number in range(row.samples * (1 + min(accepted, len(row.drafts)))):
            tokens += given[-1:] * (number > 0)
            given.append(digest_of(tokens) % 2)
        self.slots[sequence.slot], digest = digest_of(tokens), 0
        for position, token in enumerate(tokens + [-1] * (row.end - len(tokens))):
            page, offset = divmod(position, self.sizes.page_size)
            block, digest = self.blocks[sequence.pages[page].blocks[0]], hash((digest, token))
            if position >= row.start:
                block[offset] = digest
            assert block.get(offset) == digest
        return given

    def step(self, prompts=1, drafts=0, accepted=0):
        """Returns the new step's chunks of prompts."""
        scheduler = self.scheduler
        rows = scheduler.plan_decoding()
        for row in rows:
            may_start_earlier = row.sequence.in_flight[0].drafts
            room = drafts if may_start_earlier else scheduler.room_for_drafts(row)
            row.set_drafts([0] * min(drafts, room))
        chosen = scheduler.choose_prompts(prompts, lambda x: x.remaining <= 8) if prompts else []
        chunks = [scheduler.plan_prefill(x, self.sizes.prefill_chunk) for x in chosen]
        for move in scheduler.take_moves():
            self.move(*move)
        for row, given in self.in_flight.items():
            if row.is_live:
                row.sequence.tokens += given
                scheduler.commit(row, row.count - len(row.drafts) - row.samples + len(given))
                if len(row.sequence.tokens) == row.sequence.most_tokens:
                    scheduler.remove(row.sequence)
        self.in_flight = {}
        for row in rows + chunks:
            if row.is_live:
                scheduler.locate(row)
                self.in_flight[row] = self.run(row, accepted)
                scheduler.settle(row)
        return chunks

    def drain(self):
        for _ in range(5000):
            if not self.scheduler.sequences:
                return
            self.step(prompts=4)
        pytest.fail("The sequences never ended.")

    def cached(self, tokens, new=1, **options):
        sequence = self.add(tokens, new, **options)
        self.drain()
        return sequence.cached_tokens


def check_books(scheduler):
    """Every block is in just one place, and is referred to by just the sequences that say so."""
    pool = scheduler.pool
    references = collections.Counter(
        page for sequence in scheduler.sequences for page in sequence.pages
    )
    assert all(page.references == count for page, count in references.items())
    for tier, held in ((pool.device, references), (pool.host, ())):
        idle = [block for entry in tier.idle for block in entry.blocks]
        in_use = [block for entry in held for block in entry.blocks]
        assert sorted(tier.free + idle + in_use) == list(range(tier.size))
        assert tier.available == len(tier.free) + len(idle)
    unnamed = {x for name, x in scheduler.cache.snapshots.items() if len(name) < 32}
    assert unnamed <= {row.snapshot for x in scheduler.sequences for row in x.in_flight}
    assert all(
        x in pool.device.idle or x in pool.host.idle for x in scheduler.cache.snapshots.values()
    )


class Traffic(stateful.RuleBasedStateMachine):
    @stateful.initialize(
        blocks=st.integers(8, 24),
        host_blocks=st.sampled_from([0, 3, 30]),
        prefill_chunk=st.sampled_from([1, 5, 16]),
        hash_block_size=st.sampled_from([1, 2, 3, 6]),
        prefix_cache=st.sampled_from([True, True, True, False]),
    )
    def start(self, **sizes):
        self.replica, self.seen = Replica(**sizes), [SequenceState([0] * 20, 20)]

    @stateful.rule(data=st.data(), tail=st.lists(st.integers(0, 1), min_size=1, max_size=12))
    def arrive(self, data, tail):
        earlier = data.draw(st.sampled_from(self.seen)).tokens
        tokens = (earlier[: len(earlier) - data.draw(st.integers(0, len(earlier)))] + tail)[:36]
        ends = tuple(data.draw(st.lists(st.integers(0, len(tokens)), max_size=2)))
        self.seen.append(self.replica.add(tokens, data.draw(st.integers(1, 12)), turn_ends=ends))

    @stateful.rule(steps=st.integers(1, 8), prompts=st.integers(0, 3), rng=st.randoms())
    def work(self, steps, prompts, rng):
        for _ in range(steps):
            self.replica.step(prompts, drafts=rng.randrange(4), accepted=rng.randrange(4))
            check_books(self.replica.scheduler)

    @stateful.precondition(lambda self: self.replica.scheduler.sequences)
    @stateful.rule(data=st.data(), has_nan=st.booleans())
    def leave(self, data, has_nan):
        sequence = data.draw(st.sampled_from(self.replica.scheduler.sequences))
        self.replica.scheduler.remove(sequence, has_nan)

    @stateful.rule(chance=st.integers(0, 5))
    def change_weights(self, chance):
        if chance == 5:
            self.replica.scheduler.clear()
            for store in (self.replica.blocks, self.replica.host, self.replica.slots):
                store.clear()

    @stateful.invariant()
    def books_balance(self):
        check_books(self.replica.scheduler)

    def teardown(self):
        if hasattr(self, "replica"):
            self.replica.drain()
            self.replica.scheduler.clear()
            for tier in (self.replica.scheduler.pool.device, self.replica.scheduler.pool.host):
                assert len(tier.free) == tier.size


TestTraffic = Traffic.TestCase
TestTraffic.settings = hypothesis.settings(max_examples=150, deadline=None, derandomize=True)

REPORT = {"page_size": 6144, "hash_block_size": 512, "prefill_chunk": 1024, "context": 8192}


@pytest.mark.parametrize(
    ("turn_ends", "shared", "hit"),
    [((2560,), 2800, 2560), ((1024, 3072), 2800, 1024), ((512,), 500, 0), ((), 2800, 0)],
)
def test_a_hit_is_the_last_snapshot_inside_a_partly_filled_page(turn_ends, shared, hit):
    replica, first = Replica(**REPORT, blocks=30), list(range(4000))
    replica.cached(first, turn_ends=turn_ends)
    assert replica.cached(first[:shared] + [-1] * 900) == hit
    assert replica.cached(first[:shared] + [-2] * 900) == shared // 512 * 512  # The branch is kept.
    assert replica.cached(first) == 3584


def test_snapshots_are_kept_at_the_ends_of_turns_and_recycled_between_them():
    replica = Replica(blocks=40)
    sequence = replica.add(range(21), new=14, turn_ends=(7,))
    replica.drain()
    kept = [
        2 * (i + 1) for i, x in enumerate(sequence.hashes) if x in replica.scheduler.cache.snapshots
    ]
    assert kept == [6, 20, 34]


def test_requests_that_arrive_together_compute_their_prompt_once():
    replica = Replica(blocks=40)
    sequences = [replica.add(range(21), new=3) for _ in range(4)]
    replica.drain()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 20, 20, 20]


@pytest.mark.parametrize(("host_blocks", "hit"), [(100, 20), (0, 0)])
def test_an_idle_conversation_comes_back_from_the_host(host_blocks, hit):
    replica = Replica(host_blocks=host_blocks)
    for first in (0, 100, 200, 300):
        replica.cached(range(first, first + 21))
    assert replica.cached(range(30)) == hit
    assert replica.moves["fetch"] == (5 if hit else 0)  # Four pages and the snapshot.


def test_a_repeated_request_takes_no_more_of_the_pool():
    replica, free = Replica(blocks=40), []
    for _ in range(4):
        replica.cached(range(21), new=5)
        free.append(len(replica.scheduler.pool.device.free))
    assert len(set(free)) == 1


def test_the_newest_sequence_gives_way_and_resumes():
    replica = Replica(blocks=8, host_blocks=30)
    old, new = replica.add([0] * 5, new=40), replica.add([1] * 5, new=40)
    while not replica.scheduler.preemptions:
        replica.step()
    assert old.slot is not None and new.slot is None
    replica.drain()
    assert len(new.tokens) == 45


def test_short_prompts_go_first_but_never_starve_a_long_one():
    replica = Replica(blocks=40)
    long, order = replica.add(range(40)), []
    while long.remaining > 1:
        if len(replica.scheduler.sequences) == 1:
            replica.add([100 + len(order)] * 4)
        order.append(any(row.sequence is long for row in replica.step()))
        assert len(order) < 1000
    assert 0 < order.index(True) <= 4 * PATIENCE


def test_short_prompts_share_a_step_and_a_long_one_takes_only_a_spare_row():
    replica = Replica(slots=8, blocks=40, prefill_chunk=8)
    long, first = replica.add(range(100, 140)), replica.add([1] * 3)
    assert [row.sequence for row in replica.step(prompts=4)] == [first]
    second, third = replica.add([2] * 8), replica.add([3] * 5)
    assert [row.sequence for row in replica.step(prompts=4)] == [third, second, long]


@pytest.mark.parametrize("accepted", range(4))
def test_drafts_leave_the_snapshots_that_plain_decoding_does(accepted):
    found = []
    for drafts in (0, 3):
        replica = Replica(blocks=40, hash_block_size=6)
        sequence = replica.add(range(9), new=25)
        while replica.scheduler.sequences:
            replica.step(drafts=drafts, accepted=accepted)
        found.append((sequence.tokens, replica.scheduler.cache.snapshots.keys()))
        assert replica.cached(sequence.tokens) == 30
    assert found[0] == found[1]


def test_a_hash_vouches_for_its_whole_prefix():
    a, b = [], []
    extend_hashes(a, [1, 2, 3, 4, 5], 2)
    extend_hashes(b, [2, 1, 3, 4], 2)
    assert len({*a, *b}) == 4


def test_a_paced_chunk_fills_a_compiled_shape():
    sizes = dataclasses.replace(Replica().scheduler.sizes, slots=32, prefill_chunk=256)
    pacer, long = Pacer(sizes, break_even=2000), SequenceState([1] * 50_000, 50_001)
    pacer.begin_step(is_decoding=True)
    limits = []
    for long.computed in range(0, 40_000, 500):
        limits.append(pacer.limit(long))
    assert limits == sorted(limits, reverse=True)
    assert set(limits) == {16, 64} <= {shape.chunk for shape in step_shapes(sizes)}
