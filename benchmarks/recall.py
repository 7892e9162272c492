"""Trains a tiny K3 to recall at one length, and tests it at 4 and 16 times that length.

    python -m benchmarks.recall

A row is filler with a few facts scattered through it, each a key and then its value. At its end
come the keys again, in another order, and the model must give each one's value. Longer rows have
as many facts, and more filler.
"""

import argparse
import sys

import jax
import numpy as np

import k3jax
from k3jax.checking.report import markdown_table
from k3jax.training.config import OptimizerConfig
from k3jax.training.optimizer import UpdateRule, init_optimizer, learning_rate
from k3jax.training.step import TrainState, train_step

FACTS, KEYS, VALUES, FILLERS = 4, 16, 32, 16
MODEL = k3jax.ModelConfig(
    vocab_size=KEYS + VALUES + FILLERS,
    width=64,
    layers="KM",
    kda_heads=2,
    mla_heads=2,
    query_rank=32,
    kv_rank=32,
    dense_hidden=128,
    experts=4,
    expert_hidden=32,
    expert_width=32,
)
ROWS = 32
TEST_ROWS = 256


def make_batch(rng: np.random.Generator, length: int) -> dict[str, np.ndarray]:
    """Only the answers carry weight. They are never fed back, so none can be ruled out."""
    tokens = KEYS + VALUES + rng.integers(FILLERS, size=(ROWS, length), dtype=np.int32)
    targets, weights = np.zeros_like(tokens), np.zeros(tokens.shape, np.float32)
    for row, answers in zip(tokens, targets, strict=True):
        keys, values = rng.choice(KEYS, FACTS, replace=False), KEYS + rng.choice(VALUES, FACTS)
        places = 2 * rng.choice((length - FACTS) // 2, FACTS, replace=False)
        row[places], row[places + 1] = keys, values
        order = rng.permutation(FACTS)
        row[-FACTS:], answers[-FACTS:] = keys[order], values[order]
    weights[:, -FACTS:] = 1
    segment_ids = np.ones_like(tokens)
    return {"tokens": tokens, "targets": targets, "segment_ids": segment_ids, "weights": weights}


def train(length: int, steps: int, seed: int) -> k3jax.Model:
    return fit(k3jax.create_model(MODEL, seed), np.random.default_rng(seed), length, steps)


def fit(model: k3jax.Model, rng: np.random.Generator, length: int, steps: int) -> k3jax.Model:
    state = TrainState(model, jax.jit(init_optimizer)(model))
    config = OptimizerConfig(learning_rate=1e-2)
    for step in range(1, steps + 1):
        batch = {name: x[None] for name, x in make_batch(rng, length).items()}
        rate = learning_rate(config, step, steps)
        state, metrics = train_step(state, batch, rate, rule=UpdateRule.of(config))
        if step % 100 == 0:
            print(f"Step {step}: loss {metrics['loss']:.3f}", file=sys.stderr)
    return state.model


def accuracy(model: k3jax.Model, length: int) -> float:
    rng = np.random.default_rng([length, 1])
    batches = (make_batch(rng, length) for _ in range(TEST_ROWS // ROWS))
    right = [(np.argmax(model(b["tokens"]), -1) == b["targets"])[:, -FACTS:] for b in batches]
    return float(np.mean(right))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    lengths = [options.length * factor for factor in (1, 4, 16)]
    rows: list[dict[str, object]] = []
    for seed in range(options.seeds):
        model = train(options.length, options.steps, seed)
        rows.append(
            {"Seed": seed} | {f"{n:,} tokens": f"{accuracy(model, n):.1%}" for n in lengths}
        )
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
