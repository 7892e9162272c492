"""Makes the recall task's dense model sparse, by the indexer's warm-up, and tests several k."""

import argparse
import dataclasses
from typing import Any

import jax
import numpy as np

import k3jax
from benchmarks import recall
from k3jax.checking.report import markdown_table
from k3jax.checkpoints.conversion import convert


def changed(model: k3jax.Model, **settings: Any) -> k3jax.Model:
    return convert(model, dataclasses.replace(model.config, **settings), "float32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    length, longer, rng = (
        options.length,
        16 * options.length,
        np.random.default_rng(options.seed + 1),
    )
    dense = recall.train(length, 600, options.seed)
    cold = changed(dense, layers=dense.config.layers.replace("M", "S"), indexer="warm_up")
    warm = recall.fit(jax.tree.map(jax.numpy.copy, cold), rng, length, 200)

    def accuracy(model: k3jax.Model, k: int, length: int) -> str:
        return f"{recall.accuracy(changed(model, index_topk=k, indexer=None), length):.1%}"

    rows: list[dict[str, object]] = [
        {
            "k": k,
            f"{length} tokens, random indexer": accuracy(cold, k, length),
            f"{length} tokens, after the warm-up": accuracy(warm, k, length),
            f"{longer:,} tokens, after it": accuracy(warm, k, longer),
        }
        for k in (1, 2, 4, 8, 16, 32)
    ]
    densely = (f"{recall.accuracy(dense, n):.1%}" for n in (length, length, longer))
    print(markdown_table([*rows, dict(zip(rows[0], ["Dense", *densely], strict=True))]))


if __name__ == "__main__":
    main()
