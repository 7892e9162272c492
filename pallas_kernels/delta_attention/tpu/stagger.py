"""Interleaves independent chains of work in a kernel's instruction stream.

A matmul's result takes some 200 cycles, and the compiler keeps matmuls in the order written. So a
chain is a generator that yields wherever it would wait, and the chains take turns. Started at
different times, some are in a stage for the vector unit while others are in one for the MXU.
"""

from collections.abc import Generator, Sequence

from jax import Array

type Stages[Result] = Generator[None, None, Result]


def stagger(chains: Sequence[Stages[None]], delay: float) -> None:
    """Traces every chain to its end, each starting `delay` stages after the one before."""
    running = dict(enumerate(chains))
    turn = 0
    while running:
        for index, chain in list(running.items()):
            if index * delay <= turn and next(chain, "done") == "done":
                del running[index]
        turn += 1


def wait_for[Key](values: dict[Key, Array], key: Key) -> Stages[Array]:
    """Passes its turns until another chain has provided values[key]."""
    while key not in values:
        yield
    return values[key]
