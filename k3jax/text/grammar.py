"""What a request carries to have its reply constrained."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True, eq=False)
class Grammar:
    """`lark` is all of a reply but the id that ends the turn.

    The reply is free text until `marker` has come `markers` times. `written` is what the prompt
    holds of it already. Requests that carry the same object share the work of compiling it.
    """

    lark: str
    marker: int = -1
    markers: int = 0
    written: Sequence[int] = ()
