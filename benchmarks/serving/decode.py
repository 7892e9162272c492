"""Times greedy decoding on the CPU, in the engine and in transformers' `generate`."""

import argparse
import functools
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import k3jax
from benchmarks.transformers_peer import CONFIG, transformers_peer
from k3jax.checking.timing import median_seconds
from k3jax.model.accounting import count_parameters

PROMPT, NEW = 16, 128  # No prompt fills a hash block, so the prefix cache is on but never hits.


def generate(engine: k3jax.Engine, prompts: list[list[int]]) -> list[list[int]]:
    return [x.ids for x in engine.generate(k3jax.Request(p, max_new_tokens=NEW) for p in prompts)]


def seconds_to_read(model: k3jax.Model, rounds: int) -> float:
    """What a token's weights take to be multiplied by a vector as one matrix, with NumPy's BLAS."""
    config = model.config
    count = count_parameters(config, active=True) + config.width * CONFIG["vocab_size"]
    matrix = np.ones((count // config.width, config.width), np.float32)
    return median_seconds({"": lambda: matrix @ matrix[0]}, 20 * rounds)[""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch_python", default=sys.executable, help="has torch and transformers")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    with (
        tempfile.TemporaryDirectory() as folder,
        transformers_peer(options.torch_python, Path(folder)) as (peer, call),
    ):
        model = k3jax.load(folder, jnp.float32)
        engine = k3jax.Engine(model)
        print(f"Tokens/s for {NEW} new tokens after {PROMPT}, with equal ids, against {peer}:")
        for batch in (1, 8):
            ids = np.random.default_rng(batch).integers(CONFIG["vocab_size"], size=(batch, PROMPT))
            calls = {
                "k3jax": functools.partial(generate, engine, ids.tolist()),
                "transformers": functools.partial(call, "generate", ids.tolist(), NEW),
            }
            np.testing.assert_array_equal(*(each() for each in calls.values()))
            ours, theirs = (batch * NEW / x for x in median_seconds(calls, options.rounds).values())
            print(f"  Batch {batch}: {ours:,.0f} against {theirs:,.0f}: {ours / theirs:.1f} times")
            if batch == 1:
                read = seconds_to_read(model, options.rounds)
                print(
                    f"    {1 / ours / read:.1f} times the {1e3 * read:.2f} ms to read its weights"
                )


if __name__ == "__main__":
    main()
