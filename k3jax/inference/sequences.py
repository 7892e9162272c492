"""What the scheduler works with: a replica's sizes, its sequences, and their rows in a step."""

import dataclasses
import math
from collections.abc import Sequence

from k3jax.inference.pool import Entry
from k3jax.inference.prefix import extend_hashes
from k3jax.model.images import Placed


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
    speculate: str | None = None
    draft_tokens: int = 0

    @property
    def draft_edge(self) -> int:
        """A row's drafts stop at the next multiple of this.

        So they need no page of their own, and every state that plain decoding would snapshot
        exists at the end of a step.
        """
        return self.hash_block_size if self.prefix_cache else self.page_size


@dataclasses.dataclass(eq=False)
class SequenceState:
    """A request, as far as scheduling goes."""

    tokens: list[int]  # The prompt, and then what has been generated and committed.
    most_tokens: int  # It ends at this length, if not before.
    turn_ends: tuple[int, ...] = ()  # Where a later request is likely to leave this one.
    is_bulk: bool = False  # Such sequences take half of the slots at most.
    salt: str = ""  # Only sequences with the same one share a prefix.
    images: Sequence[Placed] = dataclasses.field(default=(), repr=False)
    most_reused: float = math.inf  # A limit on the tokens that it takes from the prefix cache.
    cached_tokens: int | None = None  # How many it did not have to compute, once it has begun.

    hashes: list[bytes] = dataclasses.field(default_factory=list, repr=False)
    computed: int = 0  # In committed steps. While it waits, a guess at what the cache will have.
    in_flight: list["Row"] = dataclasses.field(default_factory=list, repr=False)
    slot: int | None = None
    has_sampled: bool = False  # Since it took that slot.
    pages: list[Entry] = dataclasses.field(default_factory=list, repr=False)
    # The positions whose snapshots outlast the next one. Any other is replaced by the next.
    to_keep: set[int] = dataclasses.field(default_factory=set, repr=False)
    latest_snapshot: Entry | None = None  # Only if it is one to be replaced.

    def hash_blocks(self, size: int) -> None:
        extend_hashes(self.hashes, self.tokens, size, self.salt, self.images)

    @property
    def launched(self) -> int:
        """What `computed` will be after the steps in flight, if all their drafts are accepted."""
        return self.in_flight[-1].end if self.in_flight else self.computed

    @property
    def remaining(self) -> int:
        """The tokens that no step has been given. Below 1, the next is still on the device."""
        return len(self.tokens) - self.launched


@dataclasses.dataclass(eq=False)
class Row:
    """A sequence's part in one step: a chunk of its prompt, or one token and perhaps drafts.

    Until the row is settled, `start` and `count` are upper bounds if there are drafts in flight.
    """

    sequence: SequenceState
    start: int
    count: int
    samples: bool  # Whether it reaches the end of the prompt.
    drafts: list[int] = dataclasses.field(default_factory=list)  # The last of its tokens.
    snapshot: Entry | None = None  # Of the state at `end`, which no other sequence can find yet.

    @property
    def end(self) -> int:
        return self.start + self.count

    @property
    def slot(self) -> int:
        assert self.sequence.slot is not None
        return self.sequence.slot

    @property
    def is_live(self) -> bool:
        """False once its sequence has ended, or given up its slot. Its results are then ignored."""
        return self in self.sequence.in_flight

    def set_drafts(self, drafts: list[int]) -> None:
        self.count += len(drafts) - len(self.drafts)
        self.drafts = drafts
