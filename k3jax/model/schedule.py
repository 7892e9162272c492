"""Cuts a list of layers into loops, and walks them with each sublayer's weights fetched ahead.

On accelerators a loop goes over the layers' period, such as KKKM, and the layers that break the
pattern lie outside it. Every loop then has a known trip count, and the compiler sees one sublayer
beside the next, so it can overlap them. The other form is one loop that has each kind of sublayer
once, and runs those that a layer has. It compiles faster, and takes any list.
"""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.model.config import ModelConfig
from pallas_kernels.scopes import part, repeated

# What happens at a layer besides its sublayers: a block begins, or its output is kept.
BLOCK, KEEP = "Block", "Keep"
MOST_UNROLLED = 12  # The most layers that a program spells out, so that it never grows with depth.
type Index = Array | int


@dataclasses.dataclass(frozen=True)
class Span:
    """The layers to run, and those among them whose output is wanted."""

    config: ModelConfig
    start: int
    stop: int
    kept: tuple[int, ...] = ()

    @property
    def events(self) -> dict[str, Sequence[int]]:
        """The layers at which each thing happens, in the order of things within a layer."""
        size, depth = self.config.residual_block, len(self.config.layers)
        every = {BLOCK: range(0, depth, size) if size else (), **self.config.layers_of}
        return {
            event: layers
            for event, layers in (every | {KEEP: self.kept}).items()
            if any(self.start <= layer < self.stop for layer in layers)
        }


class Loop(NamedTuple):
    start: int
    period: int  # The layers of one trip.
    trips: int


class Step(NamedTuple):
    """One event at one place in a loop."""

    event: str  # A kind of sublayer, `BLOCK` or `KEEP`.
    layer: Index
    number: Index  # How many such events come before it in the model.
    happens: Array | bool  # In this trip.
    layers: Sequence[int]  # At which it happens, over all the trips.
    trips: int

    @property
    def is_sublayer(self) -> bool:
        return self.event not in (BLOCK, KEEP)


def plan_loops(span: Span, by_period: bool) -> list[Loop]:
    """By period, they are those that spell out the fewest layers, unless that is too many."""
    config, layers = span.config, range(span.start, span.stop)
    if not config.is_scanned:
        return [Loop(layer, 1, 1) for layer in layers]
    kinds = [[kind for kind, at in config.layers_of.items() if x in at] for x in range(span.stop)]

    def cost(loops: list[Loop]) -> tuple[int, int]:
        return sum(loop.period for loop in loops), len(loops)

    best: dict[int, list[Loop]] = {span.stop: []}  # For the layers from each one on.
    for start in reversed(layers if by_period else ()):
        choices = [[Loop(start, 1, 1), *best[start + 1]]]
        for period in range(1, MOST_UNROLLED + 1):
            trips, pattern = 1, kinds[start : start + period]
            while kinds[start + trips * period : start + (trips + 1) * period] == pattern:
                trips += 1
                choices.append([Loop(start, period, trips), *best[start + trips * period]])
        best[start] = min(choices, key=cost)
    if by_period and cost(best[span.start])[0] <= MOST_UNROLLED:
        return best[span.start]
    return [Loop(span.start, 1, len(layers))]


class Visitor[T](Protocol):
    """A pass over the layers. Its state T is a named tuple, with the activations as `running`."""

    is_paced: ClassVar[bool]  # Whether even a fetch that is not made ahead waits for its turn.

    @property
    def prefetches(self) -> bool: ...

    def fetch(self, kind: str, index: Index) -> Any:
        """What a sublayer needs from other devices, or from the host."""

    def visit(self, step: Step, fetched: Any, state: T) -> T: ...

    def settle(self, state: T) -> T:
        """Finishes what `visit` has put off, since a loop carries one fixed set of arrays."""


def walk[T](
    span: Span, loops: list[Loop], visitor: Visitor[T], state: T, reverse: bool = False
) -> T:
    def steps_of(loop: Loop, turn: Index) -> list[Step]:
        steps = _steps(span, loop, loop.trips - 1 - turn if reverse else turn)
        return steps[::-1] if reverse else steps

    def opening(loop: Loop | None, turn: Index = 0) -> Step | None:
        """The first sublayer of a trip, if it is to be fetched ahead."""
        sublayers = [step for step in steps_of(loop, turn) if step.is_sublayer] if loop else []
        is_regular = sublayers and all(step.happens is True for step in sublayers)
        return sublayers[0] if is_regular and visitor.prefetches else None

    def trip(loop: Loop, turn: Index, carry: tuple[T, Any]) -> tuple[T, Any]:
        state, fetched = _run(visitor, steps_of(loop, turn), opening(loop, turn + 1), *carry)
        return visitor.settle(state), fetched

    fetched, fetched_kind = None, None
    for loop, following in itertools.pairwise([*(loops[::-1] if reverse else loops), None]):
        assert loop
        # A loop's last trip fetches the next sublayer of the kind that it begins with.
        if (first := opening(loop)) and first.event != fetched_kind:
            state, _, fetched = _fetch(visitor, first, state)
        if loop.trips == 1:
            first = opening(following)
            state, fetched = _run(visitor, steps_of(loop, 0), first, state, fetched)
        else:
            with repeated("layers", loop.trips):
                body, carry = functools.partial(trip, loop), (visitor.settle(state), fetched)
                state, fetched = jax.lax.fori_loop(0, loop.trips, body, carry)
        fetched_kind = first and first.event
    return visitor.settle(state)


def _steps(span: Span, loop: Loop, trip: Index) -> list[Step]:
    steps = []
    for first in range(loop.start, loop.start + loop.period):
        passed = range(first, first + loop.trips * loop.period, loop.period)
        for event, layers in span.events.items():
            own = [layer for layer in passed if layer in layers]
            before = [bisect.bisect_left(layers, layer) for layer in passed]
            if not own:
                continue
            stride = before[1] - before[0] if loop.trips > 1 else 0
            is_even = before == [before[0] + stride * i for i in range(loop.trips)]
            number = before[0] + stride * trip if is_even else jnp.array(before)[trip]
            happens = len(own) == loop.trips or jnp.array([x in own for x in passed])[trip]
            steps.append(Step(event, first + trip * loop.period, number, happens, own, loop.trips))
    return steps


def _run[T](
    visitor: Visitor[T], steps: list[Step], following: Step | None, state: T, fetched: Any
) -> tuple[T, Any]:
    """`fetched` is for the first sublayer, if any is fetched ahead. Returns that of `following`."""
    upcoming = iter([*(step for step in steps if step.is_sublayer), following][1:])
    for step in steps:
        own = fetched
        if step.is_sublayer and fetched is not None and (ahead := next(upcoming)):
            state, own, fetched = _fetch(visitor, ahead, state, own)
        if step.is_sublayer and own is None:
            state = _fetch_and_visit(visitor, step, state)
        else:
            with part(step.event.lower()):
                state = visitor.visit(step, own, state)
    return state, fetched


def _fetch[T](visitor: Visitor[T], step: Step, state: Any, last: Any = None) -> tuple[T, Any, Any]:
    """Begins once the activations have come this far, and the `last` fetch has arrived.

    Without the barrier, the compiler could fetch every sublayer at once, or put each fetch off
    until it is needed, or keep the forward pass's values in place of recomputing them.
    """
    held = (state.running, last, jnp.asarray(step.number))
    running, last, index = jax.lax.optimization_barrier(held)
    with part(step.event):
        return state._replace(running=running), last, visitor.fetch(step.event, index)


def _fetch_and_visit[T](visitor: Visitor[T], step: Step, state: T) -> T:
    def visit(index: Index, state: T) -> T:
        own = step._replace(number=index)
        if visitor.is_paced:
            state, _, fetched = _fetch(visitor, own, state)
            return visitor.visit(own, fetched, state)
        return visitor.visit(own, visitor.fetch(step.event, index), state)

    with part(step.event):
        if step.happens is True:
            return visit(step.number, state)
        # A loop of one trip or none. Unlike a conditional, it updates the stacks in place.
        with repeated(step.event, len(step.layers), of=step.trips):
            bounds = (step.number, step.number + step.happens)
            state = visitor.settle(state)
            return jax.lax.fori_loop(*bounds, lambda *x: visitor.settle(visit(*x)), state)
