"""Labels for parts of a program, which profiles show and `k3jax plan` reads.

They say what a program cannot: which part of the model an op belongs to, and how often something
runs when that depends on the data.
"""

import re
from fractions import Fraction
from typing import Any

import jax

RECOMPUTED = "rematted_computation"  # The scope that `jax.checkpoint` gives to its second run.
_PART = re.compile(r"\b([a-z][a-z0-9_]*)_part\b")
_COUNT = re.compile(r"\b([a-z][a-z0-9_]*)_x(\d+)(?:of(\d+))?\b")


def part(name: str) -> Any:
    """A context or a decorator, which names the part of the model that its ops belong to."""
    return jax.named_scope(f"{name}_part")


def repeated(name: str, times: int, of: int = 1) -> Any:
    """Says that what is traced inside runs `times / of` times, on average.

    That is a loop's trips, the chance of a conditional's last branch, or the share of its grid or
    its buffer that a kernel or a ragged exchange uses. Labels that nest need different names.
    """
    return jax.named_scope(f"{name}_x{times}" + f"of{of}" * (of != 1))


def read_part(scopes: str) -> str | None:
    """The innermost part in an op's name."""
    return next(reversed(_PART.findall(scopes)), None)


def read_counts(scopes: str) -> list[Fraction]:
    """The counts in an op's name, from the outermost. A compiled op's name may repeat a scope."""
    found = {name: Fraction(int(times), int(of or 1)) for name, times, of in _COUNT.findall(scopes)}
    return list(found.values())
