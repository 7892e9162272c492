"""Times one model's forward and backward pass on the CPU, in k3jax and in transformers."""

import argparse
import functools
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import k3jax
from benchmarks.transformers_peer import CONFIG, transformers_peer
from k3jax.checking.timing import median_seconds
from k3jax.model.kda import KDA
from k3jax.model.types import BatchInfo

BATCH, LENGTH = 4, 512


@jax.jit
def loss_and_gradient_norm(model: k3jax.Model, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As a script computes them, recomputation included."""

    def loss(model: k3jax.Model) -> jax.Array:
        return model.cross_entropy(model.forward(ids[:, :-1]).hidden, ids[:, 1:]).mean()

    value, gradients = jax.value_and_grad(loss)(model)
    return value, optax.tree.norm(gradients)


def compare(torch_python: str, rounds: int) -> None:
    ids = np.random.default_rng(0).integers(CONFIG["vocab_size"], size=(BATCH, LENGTH + 1))
    with (
        tempfile.TemporaryDirectory() as folder,
        transformers_peer(torch_python, Path(folder)) as (peer, call),
    ):
        theirs = functools.partial(call, "loss_and_gradient_norm", ids.tolist())
        ours = functools.partial(loss_and_gradient_norm, k3jax.load(folder, jnp.float32), ids)
        np.testing.assert_allclose(ours(), theirs(), rtol=1e-3, err_msg="The models differ.")
        seconds = median_seconds({f"k3jax, jax {jax.__version__}": ours, peer: theirs}, rounds)
    print(f"Forward and backward, {BATCH} x {LENGTH} tokens, with equal loss and gradient norm:")
    for name, value in seconds.items():
        print(f"  {name:<42}{BATCH * LENGTH / value:>8,.0f} tokens/s")
    k3jax_seconds, peer_seconds = seconds.values()
    print(f"  k3jax is {peer_seconds / k3jax_seconds:.1f} times as fast.")


def scale_length(rounds: int) -> None:
    """One KDA layer of the same size, with each kind of decay."""

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def gradients(layer: KDA, x: jax.Array) -> jax.Array:
        return jnp.sum(layer(x, BatchInfo(), {}).y ** 2)

    calls, temporaries = {}, {}
    for decay, bound in {"bounded": -5.0, "unbounded": None}.items():
        config = k3jax.ModelConfig(width=256, kda_head_size=64, decay_lower_bound=bound)
        layer = KDA(config, jax.random.key(0))
        for length in (LENGTH, 10 * LENGTH):
            x = jax.random.normal(jax.random.key(1), (BATCH, length, config.width))
            compiled = gradients.lower(layer, x).compile()
            calls[decay, length] = functools.partial(compiled, layer, x)
            memory = compiled.memory_analysis()
            assert memory
            temporaries[decay, length] = memory.temp_size_in_bytes
    print("One KDA layer, forward and backward, per token:")
    for (decay, length), seconds in median_seconds(calls, rounds).items():
        micros, kilobytes = seconds * 1e6, temporaries[decay, length] / 1e3
        tokens = BATCH * length
        print(
            f"  {decay:<10}{length:>6} long{micros / tokens:>7.1f} µs{kilobytes / tokens:>7.1f} kB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch_python", default=sys.executable, help="has torch and transformers")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    compare(options.torch_python, options.rounds)
    scale_length(options.rounds)


if __name__ == "__main__":
    main()
