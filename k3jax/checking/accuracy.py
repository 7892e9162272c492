"""Compares a device's results with a reference's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from k3jax.checking.report import Row


class Arrays(NamedTuple):
    outputs: Sequence[Any]
    gradients: Sequence[Any] = ()


class Limits(NamedTuple):
    """Of the relative L2 error of any one array."""

    output: float
    gradient: float


KERNEL_LIMITS = Limits(1e-2, 3e-2)  # For one op in bfloat16, as in the kernels' tests.
LIMITS_AGAINST_XLA = Limits(2e-2, 6e-2)  # Which is in bfloat16 too.


def host() -> Any:
    """Where references run."""
    return jax.local_devices(backend="cpu")[0]


def _error(got: Any, want: Any) -> float:
    got, want = np.asarray(got, np.float32), np.asarray(want, np.float32)
    return float(np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-30))


def compare(runs: Sequence[Arrays], want: Arrays, limits: Limits) -> Row:
    """The worst error among the outputs of any run, and among the gradients."""
    row: Row = {"Result": "ok"}
    for kind, column in enumerate(("Output error", "Gradient error")):
        errors = [_error(*pair) for got in runs for pair in zip(got[kind], want[kind], strict=True)]
        if errors:
            worst = np.max(errors)  # Unlike Python's max, it never passes over a NaN.
            row[column] = float(f"{worst:.1e}") if np.isfinite(worst) else "not finite"
            if not worst <= limits[kind]:
                row["Result"] = f"wrong: {column.lower()} is over {limits[kind]}"
    return row


def with_repeat(row: Row, first: Any, second: Any, must_repeat: bool) -> Row:
    """Adds whether two runs gave the same bits.

    A Pallas kernel adds in a fixed order, so a difference is a race. XLA's own ops on a GPU may add
    in any order.
    """
    pairs = zip(*map(jax.tree.leaves, (first, second)), strict=True)
    is_same = all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs)
    if must_repeat and not is_same:
        row = row | {"Result": "wrong: two runs differ, which points to a race"}
    return row | {"Second run": "same bits" if is_same else "differs"}
