"""Several sources of rows, interleaved by Grain so that each gives its share of the tokens."""

from collections.abc import Mapping, Sequence

import grain
import numpy as np

from k3jax.data.batches import Batch, Rows

_RAREST = 100  # Grain takes whole proportions as they are, if the least of them is this.


class Mixture:
    """By default each source's share is its size, so that all are passed over at one rate."""

    def __init__(self, sources: Mapping[str, Rows], weights: Sequence[float] = ()):
        self.sources = dict(sources)
        sizes = np.array([x.tokens for x in sources.values()], np.float64)
        wanted = np.array(weights or sizes)
        self.shares = dict(zip(sources, (wanted / wanted.sum()).tolist(), strict=True))
        # Rows of conversations have padding, so more of them go to make up a share.
        rows = wanted / sizes * [len(x) for x in sources.values()]
        self._proportions = [round(x) for x in (rows / rows.min() * _RAREST).tolist()]

    def __len__(self) -> int:
        """The rows of an epoch."""
        return sum(map(len, self.sources.values()))

    def shuffled(self, seed: int) -> grain.MapDataset[Batch]:
        """Endless. Each source is shuffled anew for each of its own passes."""
        orders: list[grain.MapDataset[Batch]] = [
            grain.MapDataset.source(rows).shuffle((seed + 0x9E3779B9 * i) % 2**32).repeat()
            for i, rows in enumerate(self.sources.values())
        ]
        if len(orders) == 1:
            return orders[0]
        # If one source has images, the rows of all need their arrays.
        empty = {k: np.zeros_like(x) for rows in self.sources.values() for k, x in rows[0].items()}
        return grain.MapDataset.mix(orders, self._proportions).map(lambda row: empty | row)

    def rows_taken(self, count: int) -> dict[str, int]:
        """How many of the first `count` rows come from each source, by Grain's rule."""
        taken, rest = {}, sum(self._proportions)
        for name, proportion in zip(self.sources, self._proportions, strict=True):
            others = count * (rest - proportion) // rest
            taken[name], count, rest = count - others, others, rest - proportion
        return taken

    def progress(self, count: int) -> dict[str, float]:
        """Each source's passes and tokens in the first `count` rows, going by its mean row."""
        passes = {name: n / len(self.sources[name]) for name, n in self.rows_taken(count).items()}
        tokens = {f"tokens/{k}": round(x * self.sources[k].tokens) for k, x in passes.items()}
        return tokens | {f"passes/{name}": x for name, x in passes.items()}
