"""Chooses what to hold out, evenly over the data.

The choice depends only on the tokens and the share. So every host and every restart makes the same
one, and a later stage with longer rows never trains on what an earlier one held out.
"""

import math

import numpy as np
import tensorstore as ts

from k3jax.data.store import read_spans
from k3jax.errors import require

MOST_HELD_OUT = 2**22  # Tokens.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def held_out_tokens(count: int, share: float) -> int:
    return min(max(round(count * share), 2), MOST_HELD_OUT)


def split_tokens(
    tokens: ts.TensorStore, share: float, eos_id: int
) -> tuple[np.ndarray, np.ndarray]:
    """The spans to train on and those to hold out, each as [spans, 2] starts and stops.

    It reads at most twice as many tokens as it holds out.
    """
    count = tokens.shape[0]
    held = held_out_tokens(count, share)
    kept = count - held
    require(kept >= 4, f"The data set has only {count} tokens, too few to hold some out.")
    # More spans sample the data better, and longer ones give more context, so both grow together:
    # 100 spans of 400 tokens from a corpus of two million, and 1,024 of 4,096 at the most.
    spans = max(1, min(math.isqrt(held) // 2, kept // 4))
    number = np.arange(spans, dtype=np.int64)
    kept_before = (2 * number + 1) * kept // (2 * spans)
    held_before = np.stack([number, number + 1], axis=1) * held // spans
    borders = (kept_before[:, None] + held_before).ravel()

    # Short documents stay whole: a border moves to the nearest end of one, short of its neighbours.
    reach = min(held, kept) // spans // 2 - 2
    if reach > 0:
        around = read_spans(tokens, np.stack([borders - reach, borders + reach], axis=1))
        for i, ids in enumerate(around):
            moves = np.flatnonzero(ids == eos_id) + 1 - reach
            borders[i] += min(moves, key=abs, default=0)
    return np.array([0, *borders, count]).reshape(-1, 2), borders.reshape(-1, 2)


def choose_conversations(count: int, tokens: int, share: float) -> np.ndarray:
    """The numbers of those to hold out: one from each of so many equal stretches, or none."""
    held = min(int(count * share), max(MOST_HELD_OUT * count // tokens, 1))
    edges = np.arange(held + 1, dtype=np.int64) * count // max(held, 1)
    # A fixed stride would pick just one kind out of data in which several kinds take turns.
    offsets = (0.5 + np.arange(held) * _GOLDEN_RATIO) % 1
    return edges[:-1] + (offsets * np.diff(edges)).astype(np.int64)
