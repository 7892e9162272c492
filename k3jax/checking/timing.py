"""Times functions against each other on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax


def median_seconds[K](functions: Mapping[K, Callable[[], Any]], rounds: int) -> dict[K, float]:
    """The functions take turns, so that a slow spell hits them all. The first round warms up."""
    seconds: dict[K, list[float]] = {name: [] for name in functions}
    for _ in range(1 + rounds):
        for name, function in functions.items():
            started = time.perf_counter()
            jax.block_until_ready(function())
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(values[1:]) for name, values in seconds.items()}


def milliseconds(run: Callable[[], Any], wait: Callable[[], None] = lambda: None) -> float:
    """Of one call. They are queued ten at a time, which hides what the host spends on each.

    `wait` is for work that JAX does not know of.
    """
    calls, rounds = (1, 1) if jax.default_backend() == "cpu" else (10, 5)

    def several() -> Any:
        for _ in range(calls):
            results = run()
        wait()
        return results

    return round(1000 * median_seconds({"": several}, rounds)[""] / calls, 3)
