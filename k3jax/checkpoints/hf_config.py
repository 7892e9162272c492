"""Reads and writes a Hugging Face config.json, of Kimi K3 or Kimi Linear."""

import copy
from pathlib import Path
from typing import Any

from k3jax.errors import UserError, require
from k3jax.files import read_json
from k3jax.model.config import ModelConfig
from k3jax.settings import from_dict
from pallas_kernels.experts.mxfp4 import GROUP

# Options that neither released model uses, with the only value that is supported.
_FIXED = {
    "mla_use_nope": True,
    "moe_router_activation_func": "sigmoid",
    "tie_word_embeddings": False,
    "num_nextn_predict_layers": 0,
}
_NEEDED = object()
_LINEAR = "linear_attn_config."
# Each of our fields, with its key and what that means when it is absent.
_KEYS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", _NEEDED),
    "width": ("hidden_size", _NEEDED),
    "residual_block": ("attn_res_block_size", None),
    "norm_epsilon": ("rms_norm_eps", 1e-6),
    "kda_heads": (f"{_LINEAR}num_heads", _NEEDED),
    "kda_head_size": (f"{_LINEAR}head_dim", _NEEDED),
    "conv_size": (f"{_LINEAR}short_conv_kernel_size", _NEEDED),
    "decay_lower_bound": (f"{_LINEAR}gate_lower_bound", None),
    "kda_full_rank_gate": (f"{_LINEAR}use_full_rank_gate", False),
    "mla_heads": ("num_attention_heads", _NEEDED),
    "query_rank": ("q_lora_rank", None),
    "kv_rank": ("kv_lora_rank", _NEEDED),
    "key_size": ("qk_nope_head_dim", _NEEDED),
    "shared_key_size": ("qk_rope_head_dim", _NEEDED),
    "value_size": ("v_head_dim", _NEEDED),
    "mla_gate": ("mla_use_output_gate", False),
    "activation": ("hidden_act", "silu"),
    "situ_gate_cap": ("activation_situ_beta", 1.0),
    "situ_up_cap": ("activation_situ_linear_beta", None),
    "dense_layers": ("first_k_dense_replace", 0),
    "dense_hidden": ("intermediate_size", _NEEDED),
    "moe_every": ("moe_layer_freq", 1),
    "experts": ("num_experts", 0),
    "experts_per_token": ("num_experts_per_token", _NEEDED),
    "expert_hidden": ("moe_intermediate_size", _NEEDED),
    "expert_width": ("routed_expert_hidden_size", None),
    "expert_norm": ("latent_moe_use_norm", False),
    "shared_experts": ("num_shared_experts", 0),
    "renormalize": ("moe_renormalize", True),
    "routed_scale": ("routed_scaling_factor", 1.0),
    "pad_id": ("pad_token_id", None),
}
_MXFP4 = "mxfp4-pack-quantized"


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    outer = read_json(path)
    try:
        return _translate(outer)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def says_mxfp4(folder: Path) -> bool:
    return "quantization_config" in _flattened(read_json(folder / "config.json"))


def _given(section: Any) -> dict[str, Any]:
    """A null counts as absent."""
    require(isinstance(section, dict), f"expected a JSON object but found {section!r}.")
    return {key: value for key, value in section.items() if value is not None}


def _flattened(outer: dict[str, Any]) -> dict[str, Any]:
    text = _given(outer) | _given(outer.get("text_config") or {})
    return text | {_LINEAR + k: v for k, v in _given(text.get(_LINEAR[:-1], {})).items()}


def _translate(outer: dict[str, Any]) -> ModelConfig:
    kind = outer.get("model_type")
    require(
        kind in ("kimi_k3", "kimi_linear"),
        f"model_type is {kind!r}, but k3jax reads only kimi_k3 and kimi_linear.",
    )
    text = _flattened(outer)
    require(
        text["model_type"] in ("kimi_k3", "kimi_linear"),
        f"text_config.model_type is {text['model_type']!r}, but k3jax reads only kimi_linear.",
    )
    _check_options(text)
    stop = text.get("eos_token_id", [])
    fields = {"stop_ids": stop if isinstance(stop, list) else [stop], "dtype": "bfloat16"}
    for field, (key, default) in _KEYS.items():
        if key in text or default is not _NEEDED:
            fields[field] = text.get(key, default)
        else:
            require(field.startswith("expert") and not fields["experts"], f"{key} is missing.")
    return from_dict(ModelConfig, fields | {"layers": _layers(text)}, "model.")


def _check_options(text: dict[str, Any]) -> None:
    require("mla_use_nope" in text, "mla_use_nope is missing.")
    for key, value in _FIXED.items():
        require(text.get(key, value) == value, f"{key} must be {value}, not {text.get(key)}.")
    groups, chosen = text.get("num_expert_group", 1), text.get("topk_group", 1)
    require(
        isinstance(groups, int) and isinstance(chosen, int) and groups <= chosen,
        "group-limited routing (num_expert_group above topk_group) is not supported.",
    )
    heads = text.get("num_attention_heads")
    require(
        heads is None or text.get("num_key_value_heads", heads) == heads,
        "num_key_value_heads must equal num_attention_heads.",
    )
    if quantization := _given(text.get("quantization_config", {})):
        method = quantization.get("format", quantization.get("quant_method"))
        require(
            method == _MXFP4,
            f"quantization_config has {method!r}, but k3jax reads only plain weights and {_MXFP4}.",
        )
        for group in map(_given, _given(quantization.get("config_groups", {})).values()):
            size = _given(group.get("weights", {})).get("group_size", GROUP)
            require(size == GROUP, f"quantization_config has groups of {size}, not of {GROUP}.")
            require(
                not group.keys() & {"input_activations", "output_activations"},
                "quantization_config has quantised activations, which are not supported.",
            )


def _layers(text: dict[str, Any]) -> str:
    depth, kda = text.get("num_hidden_layers"), text.get(f"{_LINEAR}kda_layers")
    require(isinstance(depth, int), "num_hidden_layers is missing, or is not a whole number.")
    require(isinstance(kda, list), f"{_LINEAR}kda_layers is missing, or is not a list.")
    assert isinstance(depth, int) and isinstance(kda, list)
    numbers = range(1, depth + 1)  # The layer lists count from 1.
    mla = text.get(f"{_LINEAR}full_attn_layers", [n for n in numbers if n not in kda])
    require(
        isinstance(mla, list) and len(kda + mla) == depth and all(n in kda + mla for n in numbers),
        f"kda_layers and full_attn_layers must list each of layers 1 to {depth} once.",
    )
    return "".join("K" if number in kda else "M" for number in numbers)


def describe(config: ModelConfig, original: dict[str, Any] | None, dtype: str) -> dict[str, Any]:
    """A config.json for `config`. Whatever `original` says that still holds is kept as it is."""
    outer = copy.deepcopy(original) if original else _from_scratch(config)
    sections = [outer, *filter(None, [outer.get("text_config")])]
    before = _translate(outer)
    for section in sections:
        if before.pad_id != config.pad_id:
            section["pad_token_id"] = config.pad_id
        if before.stop_ids != config.stop_ids:
            stop = list(config.stop_ids)
            section["eos_token_id"] = stop[0] if len(stop) == 1 else stop or None
        section.update({key: dtype for key in ("dtype", "torch_dtype") if key in section})
        if not config.packed_experts:
            section.pop("quantization_config", None)
    if config.packed_experts and "quantization_config" not in _flattened(outer):
        sections[-1]["quantization_config"] = _mxfp4_section()
    return outer


def _from_scratch(config: ModelConfig) -> dict[str, Any]:
    def numbers(letter: str) -> list[int]:
        return [number for number, each in enumerate(config.layers, 1) if each == letter]

    values = {key: getattr(config, field) for field, (key, _) in _KEYS.items()}
    linear = {k.removeprefix(_LINEAR): values.pop(k) for k in list(values) if k.startswith(_LINEAR)}
    return {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "dtype": config.dtype,
        "num_hidden_layers": len(config.layers),
        "num_key_value_heads": config.mla_heads,
        "num_expert_group": 1,
        "topk_group": 1,
        "bos_token_id": None,  # Or a reader's default may lie outside the vocabulary.
        "eos_token_id": None,
        **_FIXED,
        **values,
        _LINEAR[:-1]: linear | {"kda_layers": numbers("K"), "full_attn_layers": numbers("M")},
    }


def _mxfp4_section() -> dict[str, Any]:
    """In the terms of the compressed-tensors library, like the release's."""
    weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": GROUP}
    weights |= {"symmetric": True, "dynamic": False, "scale_dtype": "torch.uint8"}
    plain = ["self_attn", "shared_experts", r"mlp\.(gate|up|gate_up|down)_proj", "lm_head"]
    plain += ["routed_expert_", "_res_proj", "vision_tower", "mm_projector"]
    return {
        "quant_method": "compressed-tensors",
        "format": _MXFP4,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"format": _MXFP4, "targets": ["Linear"], "weights": weights}},
        "ignore": [f"re:.*{pattern}.*" for pattern in plain],
    }
