"""The prefix cache: which pages and snapshots hold which prefixes.

A prefix can be reused only if MLA's pages cover it and there is a snapshot of KDA's state at its
end. Each hash block has a hash that names the prefix up to there, and a page is found under the
hashes of all the blocks in it.
"""

import hashlib
import itertools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from k3jax.inference.pool import Entry, Pool
from k3jax.model.images import Placed


def extend_hashes(
    hashes: list[bytes], tokens: list[int], size: int, salt: str = "", images: Sequence[Placed] = ()
) -> None:
    """Appends a hash for each whole block of `size` tokens that has none yet.

    Each hash covers the one before, and so the whole prefix and the salt. The salt is hashed by
    another function, so that no salt can be chosen to collide with a prefix. Images of one size
    have the same ids, so a block also covers the digest of each image that it has a part of.
    """
    for start in range(len(hashes) * size, len(tokens) - size + 1, size):
        block = array("i", tokens[start : start + size]).tobytes()
        for placed in images:
            if placed.within(start, start + size):
                block += b"%d %s" % (placed.start, placed.image.digest)
        last = hashes[-1] if hashes else hashlib.sha3_256(ascii(salt).encode()).digest()
        hashes.append(hashlib.sha256(last + block).digest())


class Hit(NamedTuple):
    """Lengths are in hash blocks."""

    length: int
    pages: list[Entry]  # The last may be only partly of this prefix.
    snapshot: Entry | None
    shared: int  # How far pages match. If that is further, this request branches from another.


MISS = Hit(0, [], None, 0)


class PrefixCache:
    def __init__(self, blocks: int, host_blocks: int, hashes_per_page: int):
        self.pool = Pool(blocks, host_blocks, self._forget)
        self.snapshots: dict[bytes, Entry] = {}
        self._pages: dict[bytes, list[Entry]] = {}  # Branches each have a copy of their first page.
        self._per_page = hashes_per_page
        self._unnamed = itertools.count()

    def find(self, hashes: list[bytes]) -> Hit:
        """The longest reusable prefix of these."""
        shared = next((i for i, x in enumerate(hashes) if x not in self._pages), len(hashes))
        length = next((n for n in range(shared, 0, -1) if hashes[n - 1] in self.snapshots), 0)
        if not length:
            return MISS._replace(shared=shared)
        ends = [*range(self._per_page, length, self._per_page), length]
        pages = [min(self._pages[hashes[n - 1]], key=lambda page: page.on_host) for n in ends]
        return Hit(length, pages, self.snapshots[hashes[length - 1]], shared)

    def add_to_page(self, page: Entry, name: bytes) -> None:
        """Records that `page` now holds one more hash block."""
        others = self._pages.setdefault(name, [])
        page.hashes.append(name)
        others.append(page)
        for other in [x for x in others if not x.references and x.hashes[-1] == name]:
            self.discard(other)  # All that it holds is in `page` too.

    def release_page(self, page: Entry) -> None:
        holders = self._pages[page.hashes[-1]] if page.hashes else []
        if page.references == 1 and any(x is not page and x.references for x in holders):
            self._forget(page)
        self.pool.unpin(page)

    def add_unnamed_snapshot(self, count: int) -> Entry:
        """For a state that is still being computed. No prefix finds it, but it may be evicted."""
        snapshot = self.pool.allocate(count)
        snapshot.hashes.append(b"%d" % next(self._unnamed))
        self.snapshots[snapshot.hashes[0]] = snapshot
        self.pool.unpin(snapshot)
        return snapshot

    def name_snapshot(self, snapshot: Entry, name: bytes) -> None:
        self.snapshots[name] = self.snapshots.pop(snapshot.hashes[0])
        snapshot.hashes = [name]

    def discard(self, entry: Entry) -> None:
        """Makes it unfindable, and frees it as soon as nothing refers to it."""
        if entry.hashes:
            self.pool.pin(entry)
            self._forget(entry)
            self.pool.unpin(entry)

    def clear(self) -> None:
        pages = [page for holders in self._pages.values() for page in holders]
        for entry in [*self.snapshots.values(), *pages]:
            self.discard(entry)

    def _forget(self, entry: Entry) -> None:
        for name in entry.hashes:
            if self.snapshots.get(name) is entry:
                del self.snapshots[name]
            elif len(self._pages[name]) == 1:
                del self._pages[name]
            else:
                self._pages[name].remove(entry)
        entry.hashes = []
