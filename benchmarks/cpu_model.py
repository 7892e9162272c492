"""Times one model's forward and backward pass on the CPU, in k3jax and in transformers."""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import k3jax
from benchmarks.timing import median_seconds
from k3jax.model.kda import KDA
from k3jax.model.state import Context

BATCH, LENGTH = 4, 512
CONFIG: dict[str, Any] = {
    "model_type": "kimi_linear",
    "vocab_size": 4096,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "rms_norm_eps": 1e-5,
    "linear_attn_config": {
        "kda_layers": [1, 2, 3],
        "full_attn_layers": [4],
        "num_heads": 4,
        "head_dim": 64,
        "short_conv_kernel_size": 4,
    },
    "mla_use_nope": True,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
    "intermediate_size": 768,
    "num_experts": 16,
    "num_experts_per_token": 2,
    "num_shared_experts": 1,
    "moe_intermediate_size": 128,
    "routed_scaling_factor": 2.446,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
}


@jax.jit
def loss_and_gradient_norm(model: k3jax.Model, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As the trainer computes them, rematerialisation included."""

    def loss(model: k3jax.Model) -> jax.Array:
        return model.cross_entropy(model.hidden(ids[:, :-1], Context())[0], ids[:, 1:]).mean()

    value, gradients = jax.value_and_grad(loss)(model)
    return value, optax.tree.norm(gradients)


def compare(torch_python: str, rounds: int) -> None:
    ids = np.random.default_rng(0).integers(CONFIG["vocab_size"], size=(BATCH, LENGTH + 1))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        with subprocess.Popen(
            [torch_python, Path(__file__).with_name("transformers_worker.py"), folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            text=True,
        ) as worker:
            requests, replies = worker.stdin, worker.stdout
            assert requests and replies
            if not (peer := replies.readline().strip()):
                sys.exit(f"{torch_python} cannot run the model; see docs/benchmarks.md.")

            def theirs() -> list[float]:
                print(ids.tolist(), file=requests, flush=True)
                return json.loads(replies.readline())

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
        return jnp.sum(layer(x, Context(), {})[0] ** 2)

    calls, temporaries = {}, {}
    for decay, bound in {"bounded": -5.0, "unbounded": None}.items():
        config = k3jax.ModelConfig(width=256, kda_head_size=64, decay_lower_bound=bound)
        layer = KDA(config, jax.random.key(0))
        for length in (LENGTH, 10 * LENGTH):
            x = jax.random.normal(jax.random.key(1), (BATCH, length, config.width))
            compiled: Any = gradients.lower(layer, x).compile()
            calls[decay, length] = functools.partial(compiled, layer, x)
            temporaries[decay, length] = compiled.memory_analysis().temp_size_in_bytes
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
