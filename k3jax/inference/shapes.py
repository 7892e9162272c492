"""The few shapes that a step is padded to. Each costs a compile, when the engine is made."""

from typing import NamedTuple

from k3jax.inference.sequences import Sizes

MOST_PROMPTS = 4  # In one step of a replica.
SHORTEST_CHUNK = 8


class Shape(NamedTuple):
    """One replica's flat batch: its decoding rows, and then its chunks of prompts."""

    rows: int
    width: int = 1  # A decoding row's tokens: one, and its drafts.
    prompts: int = 0
    chunk: int = 0

    @property
    def tokens(self) -> int:
        return self.rows * self.width + self.prompts * self.chunk


def row_counts(sizes: Sizes) -> list[int]:
    return sorted({1, sizes.slots, *(n for k in (4, 16, 64) if (n := sizes.slots // k) >= 4)})


def most_drafts(sizes: Sizes, rows: int) -> int:
    """For each of so many rows. The larger a batch, the less idle compute there is to verify with,
    and the more experts its drafts add to those that it reads."""
    padded = next(n for n in row_counts(sizes) if n >= rows)
    divisor = 1 if padded == 1 else 2 if padded <= 8 else 4
    return min(max(sizes.draft_tokens // divisor, 1), sizes.draft_tokens, sizes.draft_edge - 1)


def short_chunk(sizes: Sizes) -> int:
    """The most tokens of a prompt that shares its step with other prompts, or 0 if none can."""
    length = sizes.prefill_chunk // MOST_PROMPTS
    return length if length >= SHORTEST_CHUNK else 0


def step_shapes(sizes: Sizes) -> list[Shape]:
    """Of those that can hold a step, the first is the cheapest.

    The short chunks are for new turns of cached conversations, which often have few tokens.
    """
    shapes = [Shape(rows) for rows in row_counts(sizes)]
    shapes += [Shape(x.rows, 1 + n) for x in shapes if (n := most_drafts(sizes, x.rows))]
    short, together = short_chunk(sizes), min(MOST_PROMPTS, sizes.slots)
    chunks = [(together, short // MOST_PROMPTS), (1, short), (1, sizes.prefill_chunk)]
    for prompts, chunk in [*chunks, (together, short)]:
        if chunk >= SHORTEST_CHUNK or chunk == sizes.prefill_chunk:
            shapes.append(Shape(sizes.slots, 1, prompts, chunk))
    return list(dict.fromkeys(shapes))
