"""Reads a Hugging Face config.json, of Kimi K3 or Kimi Linear."""

from pathlib import Path
from typing import Any

from k3jax.errors import UserError, require
from k3jax.files import read_json
from k3jax.model.config import ModelConfig
from k3jax.settings import from_dict

# Options that neither released model uses, with the only value that is supported.
_FIXED = {
    "mla_use_nope": True,
    "moe_router_activation_func": "sigmoid",
    "tie_word_embeddings": False,
    "num_nextn_predict_layers": 0,
}


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    outer = read_json(path)
    try:
        return _translate(outer)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _given(section: Any) -> dict[str, Any]:
    """A null counts as absent."""
    require(isinstance(section, dict), f"expected a JSON object but found {section!r}.")
    return {key: value for key, value in section.items() if value is not None}


def _translate(outer: dict[str, Any]) -> ModelConfig:
    kind = outer.get("model_type")
    require(
        kind in ("kimi_k3", "kimi_linear"),
        f"model_type is {kind!r}, but k3jax reads only kimi_k3 and kimi_linear.",
    )
    text = _given(outer) | _given(outer.get("text_config") or {})
    linear = _given(text.get("linear_attn_config", {}))

    def needed(key: str, section: dict[str, Any] = text) -> Any:
        where = "" if section is text else "linear_attn_config."
        require(key in section, f"{where}{key} is missing.")
        return section[key]

    needed("mla_use_nope")
    for key, value in _FIXED.items():
        require(text.get(key, value) == value, f"{key} must be {value}, not {text.get(key)}.")
    require(
        text.get("num_expert_group", 1) <= text.get("topk_group", 1),
        "group-limited routing (num_expert_group above topk_group) is not supported.",
    )
    heads = needed("num_attention_heads")
    require(
        text.get("num_key_value_heads", heads) == heads,
        "num_key_value_heads must equal num_attention_heads.",
    )
    numbers = range(1, needed("num_hidden_layers") + 1)  # The layer lists count from 1.
    kda_layers = needed("kda_layers", linear)
    others = [number for number in numbers if number not in kda_layers]
    require(
        sorted([*kda_layers, *linear.get("full_attn_layers", others)]) == list(numbers),
        f"kda_layers and full_attn_layers must list each of layers 1 to {len(numbers)} once.",
    )
    stop = text.get("eos_token_id", [])
    fields = {
        "vocab_size": needed("vocab_size"),
        "width": needed("hidden_size"),
        "layers": "".join("K" if number in kda_layers else "M" for number in numbers),
        "residual_block": text.get("attn_res_block_size"),
        "norm_epsilon": text.get("rms_norm_eps", 1e-6),
        "kda_heads": needed("num_heads", linear),
        "kda_head_size": needed("head_dim", linear),
        "conv_size": needed("short_conv_kernel_size", linear),
        "decay_lower_bound": linear.get("gate_lower_bound"),
        "kda_full_rank_gate": linear.get("use_full_rank_gate", False),
        "mla_heads": heads,
        "query_rank": text.get("q_lora_rank"),
        "kv_rank": needed("kv_lora_rank"),
        "key_size": needed("qk_nope_head_dim"),
        "shared_key_size": needed("qk_rope_head_dim"),
        "value_size": needed("v_head_dim"),
        "mla_gate": text.get("mla_use_output_gate", False),
        "activation": text.get("hidden_act", "silu"),
        "situ_gate_cap": text.get("activation_situ_beta", 1.0),
        "situ_up_cap": text.get("activation_situ_linear_beta"),
        "dense_layers": text.get("first_k_dense_replace", 0),
        "dense_hidden": needed("intermediate_size"),
        "moe_every": text.get("moe_layer_freq", 1),
        "experts": text.get("num_experts", 0),
        "expert_width": text.get("routed_expert_hidden_size"),
        "expert_norm": text.get("latent_moe_use_norm", False),
        "shared_experts": text.get("num_shared_experts", 0),
        "renormalize": text.get("moe_renormalize", True),
        "routed_scale": text.get("routed_scaling_factor", 1.0),
        "pad_id": text.get("pad_token_id"),
        "stop_ids": stop if isinstance(stop, list) else [stop],
        "dtype": "bfloat16",
    }
    if fields["experts"]:
        fields["experts_per_token"] = needed("num_experts_per_token")
        fields["expert_hidden"] = needed("moe_intermediate_size")
    return from_dict(ModelConfig, fields, "model.")
