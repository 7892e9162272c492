"""The keys of a config.json that set no field of ours: each is harmless, checked or refused.

An unknown key is refused, since it may change what the model computes.
"""

from collections.abc import Collection
from typing import Any

from k3jax.errors import name_some, require
from k3jax.model.config import ModelConfig
from pallas_kernels.experts.mxfp4 import GROUP

MXFP4 = "mxfp4-pack-quantized"
MXFP4_WEIGHTS = {
    "num_bits": 4,
    "type": "float",
    "strategy": "group",
    "symmetric": True,
    "dynamic": False,
}
# Options that neither released model uses, with the only value that is supported.
FIXED = {
    "mla_use_nope": True,
    "moe_router_activation_func": "sigmoid",
    "topk_method": "noaux_tc",
    "tie_word_embeddings": False,
}
# The same, for those that transformers gives every model.
_OFF = {
    "add_cross_attention": False,
    "attention_bias": False,
    "attention_dropout": 0,
    "is_encoder_decoder": False,
    "mlp_bias": False,
    "pruned_heads": {},
    "tie_encoder_decoder": False,
}
_HARMLESS = {
    # What the model is called, and what wrote it.
    *("architectures", "auto_map", "model_name", "name_or_path", "tokenizer_class"),
    *("finetuning_task", "id2label", "label2id", "num_labels", "problem_type"),
    # How transformers makes and runs it, and what it returns.
    *("attn_implementation", "chunk_size_feed_forward", "gradient_checkpointing", "is_decoder"),
    *("initializer_range", "pretraining_tp", "tf_legacy_loss", "torchscript", "use_bfloat16"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    *("ignore_index", "use_cache"),
    # The defaults of its `generate`, which it wrote into every config before version 5.
    *("bad_words_ids", "begin_suppress_tokens", "diversity_penalty", "do_sample", "max_length"),
    *("early_stopping", "encoder_no_repeat_ngram_size", "exponential_decay_length_penalty"),
    *("forced_bos_token_id", "forced_eos_token_id", "length_penalty", "min_length", "num_beams"),
    *("no_repeat_ngram_size", "num_beam_groups", "num_return_sequences", "output_scores"),
    *("prefix", "remove_invalid_values", "repetition_penalty", "return_dict_in_generate"),
    *("suppress_tokens", "task_specific_params", "temperature", "top_k", "top_p", "typical_p"),
    *("bos_token_id", "decoder_start_token_id", "sep_token_id"),
    # The model has no positions, and MLA has head sizes of its own.
    *("max_position_embeddings", "model_max_length", "rope_theta", "head_dim"),
    # With all groups of experts chosen, which is checked, it changes nothing.
    "use_grouped_topk",
    # The spelling that Moonshot's processor replaces by an image. Here a user's text stays text.
    "image_placeholder",
}
_CHECKED = ("num_expert_group", "topk_group", "num_key_value_heads", "quantization_config")


def given(section: Any) -> dict[str, Any]:
    """A null counts as absent."""
    require(isinstance(section, dict), f"expected a JSON object but found {section!r}.")
    return {key: value for key, value in section.items() if value is not None}


def check_options(text: dict[str, Any]) -> None:
    require("mla_use_nope" in text, "mla_use_nope is missing.")
    for key, value in FIXED.items():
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
    if quantization := given(text.get("quantization_config", {})):
        _check_quantization(quantization)


def _check_quantization(quantization: dict[str, Any]) -> None:
    method = quantization.get("format", quantization.get("quant_method"))
    require(
        method == MXFP4,
        f"quantization_config has {method!r}, but k3jax reads only plain weights and {MXFP4}.",
    )
    known = {"quant_method", "format", "quantization_status", "config_groups", "ignore"}
    known |= {"global_compression_ratio", "version"}
    # Such as rotations of the activations, sparsity, or a quantised KV cache.
    unknown = sorted(key for key, value in quantization.items() if value and key not in known)
    require(not unknown, f"quantization_config has {name_some(unknown)}, which is not supported.")
    for group in map(given, given(quantization.get("config_groups", {})).values()):
        weights = given(group.get("weights", {}))
        size = weights.get("group_size", GROUP)
        require(size == GROUP, f"quantization_config has groups of {size}, not of {GROUP}.")
        for key, value in MXFP4_WEIGHTS.items():
            require(
                weights.get(key, value) == value,
                f"quantization_config has weights with {key}={weights.get(key)}, not {value}.",
            )
        require(
            not group.keys() & {"input_activations", "output_activations"},
            "quantization_config has quantised activations, which are not supported.",
        )


def check_other_keys(text: dict[str, Any], used: Collection[str], config: ModelConfig) -> None:
    """`config` was made of the keys `used`."""
    implied = _OFF | _synonyms(config)
    for key, value in implied.items():
        require(
            text.get(key, value) == value,
            f"{key} is {text.get(key)!r:.80}, but k3jax would run this model with {value!r:.80}.",
        )
    for key in ("rope_scaling", "rope_parameters"):  # Scaled ones may also scale the attention.
        rope = given(text.get(key, {}))
        kind = rope.get("rope_type", rope.get("type", "default"))
        require(kind == "default", f"{key} has the type {kind!r}, which is not supported.")
    known = {*used, *FIXED, *_CHECKED, *_HARMLESS, *implied, "rope_scaling", "rope_parameters"}
    unknown = sorted(key for key in text.keys() - known if not is_note(key))
    require(
        not unknown,
        f"k3jax does not implement {name_some(unknown, 6)}, so it could compute wrong results; "
        "delete any that has no effect on what the model computes.",
    )


def is_usual(key: str) -> bool:
    """Whether transformers may write it into any section of a config."""
    return key in {*_HARMLESS, *_OFF, *FIXED, "model_type", "dtype", "torch_dtype"}


def is_note(key: str) -> bool:
    """Such as `_name_or_path` and `transformers_version`, which tools leave about themselves."""
    return key.startswith(("_", "unsloth_")) or key.endswith("_version")


def _synonyms(config: ModelConfig) -> dict[str, Any]:
    """transformers 5 says some things twice, and takes these names too."""
    kinds = {"K": "linear_attention", "M": "full_attention", "S": "full_attention"}
    sparse = config.layers_of.get("moe", ())
    return {
        "layer_types": [kinds.get(letter) for letter in config.layers],
        "mlp_layer_types": [
            "sparse" if i in sparse else "dense" for i in range(len(config.layers))
        ],
        "linear_num_heads": config.kda_heads,
        "linear_head_dim": config.kda_head_size,
        "linear_conv_kernel_dim": config.conv_size,
        "qk_head_dim": config.key_size + config.shared_key_size,
        "num_local_experts": config.experts,
        "n_routed_experts": config.experts,
        "num_experts_per_tok": config.experts_per_token,
        "n_shared_experts": config.shared_experts,
        "norm_topk_prob": config.renormalize,
        "n_group": 1,
        "scoring_func": "sigmoid",
    }
