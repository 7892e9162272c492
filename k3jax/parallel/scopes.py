"""Names for parts of a program that also say how often they run, which a compiled loop does not."""

import contextlib
import math
import re
from typing import Any

import jax

_SCOPE = re.compile(r"\b([a-z]+)_x(\d+)\b")


def repeated(name: str, times: int) -> contextlib.AbstractContextManager[Any]:
    """Labels the ops traced inside, for profiles and for `k3jax plan`."""
    return jax.named_scope(f"{name}_x{times}")


def read_scopes(op_name: str) -> tuple[str | None, int]:
    """The innermost label in a compiled op's name, and how often the op runs."""
    scopes = dict(_SCOPE.findall(op_name))
    return next(reversed(scopes), None), math.prod(map(int, scopes.values()))
