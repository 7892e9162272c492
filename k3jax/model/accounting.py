"""Facts about a model that need no weights: shapes, parameter counts, FLOPs and kernels."""

import functools
import math
from typing import Any

import jax

from k3jax.model.config import ModelConfig
from k3jax.model.model import Model, create_model
from k3jax.model.weights import cast, trained_leaves
from k3jax.parallel.ragged import known_fault
from pallas_kernels import choose_kda
from pallas_kernels.devices import tpu_or_xla
from pallas_kernels.experts.api import choose_grouped_matmul
from pallas_kernels.softmax_attention.api import choose_attention


def abstract_model(config: ModelConfig, dtype: Any = "float32") -> Model:
    """A model whose weights are only shapes, with their shardings on the current mesh."""
    return jax.eval_shape(lambda: cast(create_model(config), dtype))


@functools.cache
def count_parameters(config: ModelConfig, active: bool = False) -> int:
    """All but the adapters, or those that one token uses besides the embedding and the head."""

    def size(tree: object) -> int:
        return sum(math.prod(x.shape) for x in jax.tree.leaves(tree))

    model = abstract_model(config.plain())
    if not active:
        return size(model)
    routed = size(model.stack.moe.body.experts) if "moe" in config.layers_of else 0
    idle = routed and routed // config.experts * (config.experts - config.experts_per_token)
    return size(model) - idle - size((model.embedding, model.head))


def count_trained(config: ModelConfig) -> int:
    return sum(x.size for x in trained_leaves(abstract_model(config), config).values())


def training_flops_per_token(config: ModelConfig, length: int) -> float:
    """Forward and backward, without rematerialisation, for unpacked rows of `length` tokens."""
    assert config.vocab_size
    weights = count_parameters(config, active=True) + config.width * config.vocab_size
    head_size = config.key_size + config.shared_key_size + config.value_size
    mla = config.layers.count("M") * config.mla_heads * head_size * length / 2
    kda = config.layers.count("K") * config.kda_heads * 3 * config.kda_head_size**2
    # A frozen weight has no gradient of its own to compute.
    return (4 if config.lora_rank else 6) * weights + 6 * (mla + kda)


def attention_break_even(config: ModelConfig) -> int:
    """The length at which attending to the latent cache takes as many FLOPs as the weights do."""
    per_token = config.mla_heads * (2 * config.kv_rank + config.shared_key_size)
    return count_parameters(config, active=True) // max(config.layers.count("M") * per_token, 1) + 1


def describe_kernels(config: ModelConfig, serving: bool = False) -> str:
    """Names the kernels that the current mesh gets, and the reason for each fallback."""
    size = config.kda_head_size
    choices = {
        "kda": choose_kda(size, size, config.dtype, config.decay_lower_bound),
        "mla": (tpu_or_xla(), None) if serving else choose_attention(),
        "moe": choose_grouped_matmul(),
    }
    if forced := config.kernel_options["implementation"]:
        choices = dict.fromkeys(choices, (forced, f"model.kernels={config.kernels}"))
        if forced == "gpu":
            choices["mla"] = ("xla", None)
    labels = {"kda": "KDA", "mla": "MLA", "moe": "experts"}
    parts = [
        f"{labels[kind]} {name}" + (f" ({reason})" if reason else "")
        for kind, (name, reason) in choices.items()
        if kind in config.layers_of
    ]
    if not serving and (fault := known_fault(jax.sharding.get_abstract_mesh())):
        parts.append(f"token exchange by ring ({fault})")
    return ", ".join(parts)
