"""One replica's blocks, on the device and on the host. This tracks them and holds no data."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable
from typing import Literal, NamedTuple


class Move(NamedTuple):
    """A copy that the runner must make, in order, before it next runs the model."""

    # Block to block, block to host, host to block, slot to blocks, or blocks to slot.
    kind: Literal["copy", "spill", "fetch", "save", "restore"]
    source: list[int]
    target: list[int]


@dataclasses.dataclass(eq=False)
class Entry:
    """A page of MLA's latents, which is one block, or a snapshot of KDA, which may be several."""

    blocks: list[int]
    hashes: list[bytes] = dataclasses.field(default_factory=list)  # What it can be found under.
    references: int = 1
    on_host: bool = False  # Then `blocks` are the host's.


class _Tier:
    def __init__(self, size: int):
        self.size = size
        self.free = list(range(size))
        self.idle: OrderedDict[Entry, None] = OrderedDict()  # The longest unused comes first.
        self.available = size  # The blocks that are free or idle.

    def take(self, count: int, evict: Callable[[Entry], None]) -> list[int]:
        while len(self.free) < count:
            victim, _ = self.idle.popitem(last=False)
            self.free += victim.blocks
            evict(victim)
        self.available -= count
        return [self.free.pop() for _ in range(count)]

    def give_back(self, blocks: list[int]) -> None:
        self.free += blocks
        self.available += len(blocks)


class Pool:
    """An entry that nothing refers to stays until its blocks are needed, and then goes to the host.

    `on_lost` is told of an entry that the host has no room for either.
    """

    def __init__(self, blocks: int, host_blocks: int, on_lost: Callable[[Entry], None]):
        self.device, self.host = _Tier(blocks), _Tier(host_blocks)
        self.moves: list[Move] = []
        self._on_lost = on_lost

    def allocate(self, count: int) -> Entry:
        """`device.available` must be at least `count`."""
        return Entry(self.device.take(count, self._spill))

    def pin(self, entry: Entry) -> None:
        if not entry.references:
            tier = self._tier(entry)
            del tier.idle[entry]
            tier.available -= len(entry.blocks)
        entry.references += 1

    def unpin(self, entry: Entry) -> None:
        """An entry that cannot be found again is freed with its last reference."""
        entry.references -= 1
        tier = self._tier(entry)
        if entry.references:
            return
        if entry.hashes:
            tier.idle[entry] = None
            tier.available += len(entry.blocks)
        else:
            tier.give_back(entry.blocks)

    def bring_back(self, entry: Entry) -> None:
        """Moves a pinned entry to the device, if it is not there."""
        if entry.on_host:
            blocks = self.device.take(len(entry.blocks), self._spill)
            self.moves.append(Move("fetch", entry.blocks, blocks))
            self.host.give_back(entry.blocks)
            entry.blocks, entry.on_host = blocks, False

    def _tier(self, entry: Entry) -> _Tier:
        return self.host if entry.on_host else self.device

    def _spill(self, entry: Entry) -> None:
        if self.host.available < len(entry.blocks):
            self._on_lost(entry)
            return
        blocks = self.host.take(len(entry.blocks), self._on_lost)
        self.moves.append(Move("spill", entry.blocks, blocks))
        entry.blocks, entry.on_host, entry.references = blocks, True, 1
        self.unpin(entry)
