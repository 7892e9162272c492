"""One engine's side of mixed.py. It uses only what every release of k3jax has."""

import json
import random
import sys
import time
from typing import Any

import numpy as np

import k3jax

STREAMS, LONG, PROMPTS = 8, 8192, 3


def run(engine: k3jax.Engine, seed: int) -> dict[str, float]:
    """A long prompt arrives as soon as the last has been answered."""
    rng = random.Random(seed)

    def submit(length: int, new: int) -> Any:
        prompt = rng.choices(range(256), k=length)
        return engine.submit(k3jax.Request(prompt, max_new_tokens=new, stop_ids=()))

    streams = [submit(32, LONG) for _ in range(STREAMS)]
    while not all(stream.ids for stream in streams):
        engine.step()
    start, before = time.perf_counter(), sum(len(stream.ids) for stream in streams)
    arrivals = {stream: [start] for stream in streams}
    for _ in range(PROMPTS):
        long = submit(LONG, 1)
        while not long.finish_reason:
            for stream in arrivals.keys() & set(engine.step()):
                arrivals[stream].append(time.perf_counter())
    seconds = time.perf_counter() - start
    streamed = sum(len(stream.ids) for stream in streams) - before
    for stream in streams:
        engine.cancel(stream)
    gaps = np.concatenate([np.diff(times) for times in arrivals.values()])
    return {
        "All tokens/s": (PROMPTS * LONG + streamed) / seconds,
        "The streams' tokens/s": streamed / seconds,
        "Median gap, ms": 1000 * float(np.median(gaps)),
        "99th percentile, ms": 1000 * float(np.percentile(gaps, 99)),
    }


if __name__ == "__main__":
    engine = k3jax.Engine(k3jax.load(sys.argv[1], "float32"))
    for line in sys.stdin:
        print(json.dumps(run(engine, int(line))), flush=True)
