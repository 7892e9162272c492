"""Reads and writes a Hugging Face config.json, of Kimi K3, K3.1 or Kimi Linear."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

from k3jax.checkpoints import hf_sparse, hf_vision
from k3jax.checkpoints.hf_options import (
    FIXED,
    MXFP4,
    MXFP4_WEIGHTS,
    check_options,
    check_other_keys,
    given,
)
from k3jax.errors import UserError, require
from k3jax.files import read_json
from k3jax.model.config import ModelConfig
from k3jax.settings import from_dict
from pallas_kernels.experts.mxfp4 import GROUP

GENERATION_FILE = "generation_config.json"
CHAT_DEFAULTS = "default_chat_template_kwargs"  # Ours, named after the option of vLLM's server.
# A model that Moonshot's layout cannot describe has a type that other libraries will not open.
OWN_TYPE, OWN_LAYERS, OWN_FEED_FORWARD = "k3jax", "k3jax_layers", "k3jax_feed_forward"
_TYPES = ("kimi_k3", "kimi_k31", "kimi_linear", OWN_TYPE)
MTP_LAYERS = "num_nextn_predict_layers"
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
# What else is read.
_OTHER_KEYS = (
    *("model_type", "text_config", "eos_token_id", "dtype", "torch_dtype", CHAT_DEFAULTS),
    *(OWN_LAYERS, OWN_FEED_FORWARD, MTP_LAYERS),
    *(hf_sparse.SECTION, hf_vision.SECTION, hf_vision.PLACEHOLDER),
    *("num_hidden_layers", _LINEAR[:-1], f"{_LINEAR}kda_layers", f"{_LINEAR}full_attn_layers"),
)
# The switches that K3 added to Kimi Linear.
_K3_FIELDS = (
    *("residual_block", "decay_lower_bound", "kda_full_rank_gate", "mla_gate"),
    *("expert_width", "expert_norm"),
)
_CONTEXT_KEYS = ("max_position_embeddings", "model_max_length")  # K3's, and Kimi Linear's.
_RELEASED_CONTEXT = 2**20


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    outer = read_json(path)
    try:
        config = _translate(outer)
        used = [*(key for key, _ in _KEYS.values()), *_OTHER_KEYS]
        check_other_keys(_flattened(outer), used, config)
        says_thinking(outer)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if config.vision_layers and (path := folder / hf_vision.PREPROCESSOR_FILE).is_file():
        settings = read_json(path)
        try:
            config = dataclasses.replace(config, **hf_vision.preprocessing_fields(settings, config))
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
    if not (folder / GENERATION_FILE).is_file():
        return config
    # Chat models often name the end of a turn only there.
    stop_ids = _stop_ids(read_json(folder / GENERATION_FILE))
    require(
        all(isinstance(each, int) for each in stop_ids),
        f"{folder / GENERATION_FILE}: eos_token_id must be an id or a list of ids.",
    )
    return dataclasses.replace(config, stop_ids=tuple(dict.fromkeys([*config.stop_ids, *stop_ids])))


def says_thinking(outer: dict[str, Any]) -> bool:
    """False if the model was trained to answer in instruct mode."""
    defaults = given(outer.get(CHAT_DEFAULTS) or {})
    thinking = defaults.pop("thinking", True)
    require(
        isinstance(thinking, bool) and not defaults,
        f"{CHAT_DEFAULTS} may hold only thinking, as true or false.",
    )
    return thinking


def says_mxfp4(folder: Path) -> bool:
    return "quantization_config" in _flattened(read_json(folder / "config.json"))


def _flattened(outer: dict[str, Any]) -> dict[str, Any]:
    text = given(outer) | given(outer.get("text_config") or {})
    return text | {_LINEAR + k: v for k, v in given(text.get(_LINEAR[:-1], {})).items()}


def _translate(outer: dict[str, Any]) -> ModelConfig:
    kind = outer.get("model_type")
    require(
        kind in _TYPES,
        f"model_type is {kind!r}, but k3jax reads only kimi_k3, kimi_k31 and kimi_linear.",
    )
    text = _flattened(outer)
    require(
        text["model_type"] in _TYPES,
        f"text_config.model_type is {text['model_type']!r}, but k3jax reads only kimi_linear.",
    )
    check_options(text)
    is_wide = text.get("dtype", text.get("torch_dtype")) == "float32"
    fields: dict[str, Any] = {"stop_ids": _stop_ids(text)}
    fields["dtype"] = "float32" if is_wide else "bfloat16"
    for field, (key, default) in _KEYS.items():
        if key in text or default is not _NEEDED:
            fields[field] = text.get(key, default)
        else:
            require(field.startswith("expert") and not fields["experts"], f"{key} is missing.")
    extra_layers = text.get(MTP_LAYERS, 0)
    require(extra_layers in (0, 1), f"{MTP_LAYERS} must be 0 or 1, not {extra_layers}.")
    fields["mtp"] = bool(extra_layers)
    require(
        kind != "kimi_k31" or hf_sparse.SECTION in text,
        f"model_type is kimi_k31, but {hf_sparse.SECTION} is missing.",
    )
    fields |= hf_sparse.indexer_fields(text, text.get(OWN_LAYERS) or _layers(text))
    fields |= hf_vision.tower_fields(text)
    return from_dict(ModelConfig, fields | {"feed_forward": text.get(OWN_FEED_FORWARD)}, "model.")


def _stop_ids(section: dict[str, Any]) -> list[Any]:
    stop = given(section).get("eos_token_id", [])
    return stop if isinstance(stop, list) else [stop]


def with_stop_ids(section: dict[str, Any], stop_ids: tuple[int, ...]) -> dict[str, Any]:
    """Takes a config or a generation config."""
    if tuple(_stop_ids(section)) == stop_ids:
        return section
    return section | {"eos_token_id": stop_ids[0] if len(stop_ids) == 1 else list(stop_ids) or None}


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


def describe(
    config: ModelConfig,
    original: dict[str, Any] | None,
    dtype: str,
    context: int | None = None,
    thinking: bool = True,
) -> dict[str, Any]:
    """A config.json for `config`. Whatever `original` says that still holds is kept as it is.

    `context` is the longest sequence that the model was trained on here, if it was.
    """
    outer = _with_new_parts(copy.deepcopy(original) if original else _from_scratch(config), config)
    sections = [outer, *filter(None, [outer.get("text_config")])]
    before = _translate(outer)
    for section in sections:
        if before.mtp != config.mtp:
            section[MTP_LAYERS] = int(config.mtp)
        if before.pad_id != config.pad_id:
            section["pad_token_id"] = config.pad_id
        if before.stop_ids != config.stop_ids:
            section.update(with_stop_ids(section, config.stop_ids))
        section.update({key: dtype for key in ("dtype", "torch_dtype") if key in section})
        if not config.packed_experts:
            section.pop("quantization_config", None)
    if config.packed_experts and "quantization_config" not in _flattened(outer):
        sections[-1]["quantization_config"] = _mxfp4_section(config.mtp)
    _state_context(sections[-1], context)
    # With an auto_map, it has code of its own.
    if len(sections) == 1 and "auto_map" not in outer and outer["model_type"] != OWN_TYPE:
        outer["architectures"] = _architectures(config)
    outer.pop(CHAT_DEFAULTS, None)
    return outer if thinking else outer | {CHAT_DEFAULTS: {"thinking": False}}


def is_nested(config: ModelConfig) -> bool:
    """Whether it needs the layout of K3's release, with the text model as one part of the whole.

    Under Kimi Linear's name, other libraries would run sparse layers as dense ones.
    """
    return bool(config.vision_layers) or "S" in config.layers


def _with_new_parts(outer: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
    """Adds the tower and the indexers that `outer` does not describe yet."""
    if not is_nested(config):
        return outer
    if "text_config" not in outer:
        shared = {key: outer.get(key) for key in ("dtype", "eos_token_id", "pad_token_id")}
        kind = OWN_TYPE if outer["model_type"] == OWN_TYPE else "kimi_k3"
        text = {key: value for key, value in outer.items() if key != CHAT_DEFAULTS}
        outer = {"model_type": kind, **shared, "text_config": text}
        if kind != OWN_TYPE:
            outer["architectures"] = ["KimiK3ForConditionalGeneration"]
    before, text = _translate(outer), outer["text_config"]
    if config.vision_layers and not before.vision_layers:
        outer |= hf_vision.describe_tower(config)
    if "S" in config.layers and hf_sparse.describe(before) != hf_sparse.describe(config):
        text[hf_sparse.SECTION] = hf_sparse.describe(config)
        for section in (outer, text):  # The code that it names has no indexer.
            section.pop("auto_map", None)
        if outer["model_type"] != OWN_TYPE:
            outer |= {
                "model_type": "kimi_k31",
                "architectures": ["KimiK31ForConditionalGeneration"],
            }
    return outer


def _state_context(text: dict[str, Any], trained: int | None) -> None:
    """Nothing in the model limits it, but a server that finds none assumes a short one.

    We state it under both keys, and raise it after longer training. Anyone else's stays as it is.
    """
    first, second = (text.get(key) for key in _CONTEXT_KEYS)
    if first == second and isinstance(first, int | None):
        length = max(first or 0, trained or 0) or _RELEASED_CONTEXT
        text.update(dict.fromkeys(_CONTEXT_KEYS, length))


def _architectures(config: ModelConfig) -> list[str]:
    """vLLM and SGLang take the first name that they know.

    SGLang has a class for each model. vLLM runs both under Kimi Linear's name, and knows no other.
    """
    is_k3 = config.activation == "situ" or any(getattr(config, field) for field in _K3_FIELDS)
    k3 = ["KimiK3LinearForCausalLM"] if is_k3 else []
    return [*k3, "KimiLinearForCausalLM"]


def _from_scratch(config: ModelConfig) -> dict[str, Any]:
    layers = config.layers.replace("S", "M")  # `_with_new_parts` says which are sparse.

    def numbers(letter: str) -> list[int]:
        return [number for number, each in enumerate(layers, 1) if each == letter]

    values = {key: getattr(config, field) for field, (key, _) in _KEYS.items()}
    linear = {k.removeprefix(_LINEAR): values.pop(k) for k in list(values) if k.startswith(_LINEAR)}
    own = {OWN_LAYERS: layers, OWN_FEED_FORWARD: config.feed_forward}
    is_own = config.feed_forward or not set(layers) <= {"K", "M"}
    return {
        **({"model_type": OWN_TYPE, **own} if is_own else {"model_type": "kimi_linear"}),
        "dtype": config.dtype,
        "num_hidden_layers": len(config.layers),
        "num_key_value_heads": config.mla_heads,
        "num_expert_group": 1,
        "topk_group": 1,
        "use_grouped_topk": True,
        "bos_token_id": None,  # Or a reader's default may lie outside the vocabulary.
        "eos_token_id": None,
        **FIXED,
        MTP_LAYERS: int(config.mtp),
        **values,
        _LINEAR[:-1]: linear | {"kda_layers": numbers("K"), "full_attn_layers": numbers("M")},
    }


def _mxfp4_section(has_mtp: bool) -> dict[str, Any]:
    """In the terms of the compressed-tensors library, like the release's."""
    weights = MXFP4_WEIGHTS | {"group_size": GROUP, "scale_dtype": "torch.uint8"}
    plain = ["self_attn", "shared_experts", r"mlp\.(gate|up|gate_up|down)_proj", "lm_head"]
    plain += ["routed_expert_", "_res_proj", "vision_tower", "mm_projector", *["eh_proj"] * has_mtp]
    return {
        "quant_method": "compressed-tensors",
        "format": MXFP4,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"format": MXFP4, "targets": ["Linear"], "weights": weights}},
        "ignore": [f"re:.*{pattern}.*" for pattern in plain],
    }
