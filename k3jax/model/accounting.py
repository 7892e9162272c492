"""Facts about a model that need no weights: shapes, parameter counts, FLOPs and kernels."""

import math

import jax
from jax.typing import DTypeLike

from k3jax.model.config import ModelConfig
from k3jax.model.model import Model, create_model
from k3jax.model.sublayer import KINDS
from k3jax.model.types import kernel_options
from k3jax.model.weights import cast, trained_leaves
from k3jax.parallel.ragged import known_fault
from pallas_kernels.devices import WITHOUT_HOPPER, lacks_triton


def abstract_model(config: ModelConfig, dtype: DTypeLike = "float32") -> Model:
    """A model whose weights are only shapes, with their shardings on the current mesh."""
    return jax.eval_shape(lambda: cast(create_model(config), dtype))


def count_parameters(config: ModelConfig, active: bool = False) -> int:
    """All but the adapters, or those that one token uses besides the embedding and the head."""

    def size(tree: object) -> int:
        return sum(math.prod(x.shape) for x in jax.tree.leaves(tree))

    if not active:
        return size(abstract_model(config.plain()))
    model = abstract_model(config.plain().without_tower()).without_mtp()
    idle = sum(
        len(at) * KINDS[kind].idle_parameters(config) for kind, at in config.layers_of.items()
    )
    return size(model) - idle - size((model.embedding, model.head))


def count_trained(config: ModelConfig) -> int:
    return sum(x.size for x in trained_leaves(abstract_model(config), config).values())


def training_flops_per_token(config: ModelConfig, length: int) -> float:
    """Forward and backward, without rematerialisation, for unpacked rows of `length` tokens."""
    assert config.vocab_size
    weights = count_parameters(config, active=True) + config.width * config.vocab_size
    mixing = sum(
        len(layers) * KINDS[kind].mixing_multiplies(config, length)
        for kind, layers in config.layers_of.items()
    )
    if config.mtp and not config.lora_rank:  # One more layer, its projection, and the head again.
        mixing += training_flops_per_token(config.mtp_layer, length) / 6 + 2 * config.width**2
    # A frozen weight has no gradient of its own to compute.
    return (4 if config.lora_rank else 6) * weights + 6 * mixing


def attention_break_even(config: ModelConfig) -> int:
    """The length at which attending to the latent cache takes as many FLOPs as the weights do."""
    attending = config.mla_heads * (2 * config.kv_rank + config.shared_key_size)
    scoring = config.index_heads * config.index_head_size  # A sparse layer's prefill does both.
    dense, sparse = map(config.layers.count, "MS")
    per_token = (dense + sparse) * attending + sparse * scoring
    return count_parameters(config, active=True) // max(per_token, 1) + 1


def describe_kernels(config: ModelConfig, serving: bool = False) -> str:
    """Names the kernels that the current mesh gets, and the reason for each fallback."""
    choices: dict[str, tuple[str, str | None]] = {}
    for kind in config.layers_of:
        choices |= KINDS[kind].chosen_kernels(config, serving)
    forced, why = (
        kernel_options(config.kernels)["implementation"],
        f"model.kernels={config.kernels}",
    )
    only_on_hopper = {"sparse MLA", "KDA in decode", *["MLA"] * serving}
    for op, (name, _) in choices.items():
        if forced == "gpu" or (forced == WITHOUT_HOPPER and name == "hopper"):
            choices[op] = ("xla" if op in only_on_hopper or lacks_triton() else "gpu", why)
        elif forced and forced != WITHOUT_HOPPER:
            choices[op] = (forced, why)
    parts = [f"{op} {name}" + (f" ({why})" if why else "") for op, (name, why) in choices.items()]
    if not serving and (fault := known_fault(jax.sharding.get_abstract_mesh())):
        parts.append(f"token exchange by ring ({fault})")
    return ", ".join(parts) or "none"
