"""The vision tower's part of config.json, and preprocessor_config.json."""

from typing import Any

from k3jax.checkpoints.hf_options import given, is_note, is_usual
from k3jax.errors import name_some, require
from k3jax.model.config import ModelConfig

PREPROCESSOR_FILE = "preprocessor_config.json"
SECTION, PLACEHOLDER = "vision_config", "media_placeholder_token_id"
_KEYS = {
    "vision_layers": "vt_num_hidden_layers",
    "vision_width": "vt_hidden_size",
    "vision_heads": "vt_num_attention_heads",
    "vision_hidden": "vt_intermediate_size",
    "patch_size": "patch_size",
    "projector_epsilon": "projector_ln_eps",
}
_TABLE = ("init_pos_emb_height", "init_pos_emb_width")
_NEEDED = (*_KEYS.values(), *_TABLE, "qkv_hidden_size", "merge_kernel_size")
# K3's choices, which are the only ones that are supported.
_FIXED = {
    **dict.fromkeys(("attn_bias", "linear_bias", "patch_embed_proj_bias"), False),
    "activation_func": "gelu_pytorch_tanh",
    "merge_type": "sd2_tpool",
    "mlp_type": "mlp2",
    "mm_projector_type": "patchmergerv2",
    "norm_type": "rmsnorm",
    "pos_emb_interpolation_mode": "bilinear",
    "pos_emb_type": "divided_fixed",
    "projector_hidden_act": "gelu",
}
# The tensors' shapes are checked against the first two, and the last is for video.
_HARMLESS = ("mm_hidden_size", "text_hidden_size", "init_pos_emb_time")
_PREPROCESSOR_KEYS = {
    "image_patch_limit": "in_patch_limit",
    "image_side_limit": "patch_limit_on_one_side",
    "image_mean": "image_mean",
    "image_std": "image_std",
}
_BOARD = ("chessboard_square_size", "chessboard_white_value", "chessboard_gray_value")


def tower_fields(outer: dict[str, Any]) -> dict[str, Any]:
    if not (section := given(outer.get(SECTION) or {})):
        return {}
    missing = [f"{SECTION}.{key}" for key in _NEEDED if key not in section]
    missing += [PLACEHOLDER] * (outer.get(PLACEHOLDER) is None)
    require(not missing, f"{name_some(missing)} is missing.")
    for key, value in _FIXED.items():
        found = section.get(key, value)
        require(found == value, f"{SECTION}.{key} must be {value}, not {found}.")
    known = {*_NEEDED, *_FIXED, *_HARMLESS}
    unknown = [key for key in section if not (key in known or is_note(key) or is_usual(key))]
    require(
        not unknown,
        f"k3jax does not implement {name_some(unknown, 6)} in {SECTION}, so it could compute wrong "
        "results; delete any that has no effect on what the model computes.",
    )
    merge, heads, inner = (
        section[key] for key in ("merge_kernel_size", "vt_num_attention_heads", "qkv_hidden_size")
    )
    require(
        isinstance(merge, list) and len(merge) == 2 and merge[0] == merge[1],
        f"{SECTION}.merge_kernel_size must be a square, like [2, 2], not {merge}.",
    )
    require(
        isinstance(heads, int) and isinstance(inner, int) and heads > 0 and inner % heads == 0,
        f"{SECTION}.vt_num_attention_heads ({heads}) must divide qkv_hidden_size ({inner}).",
    )
    return {field: section[key] for field, key in _KEYS.items()} | {
        "vision_head_size": inner // heads,
        "merge_size": merge[0],
        "position_table": [section[key] for key in _TABLE],
        "image_id": outer[PLACEHOLDER],
    }


def preprocessing_fields(file: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
    settings = given(file.get("media_proc_cfg", {}))
    require(settings, "media_proc_cfg is missing.")
    require("fixed_output_tokens" not in settings, "fixed_output_tokens is not supported.")
    for key, value in {
        "patch_size": config.patch_size,
        "merge_kernel_size": config.merge_size,
    }.items():
        found = settings.get(key, value)
        require(found == value, f"{key} is {found}, but config.json has {value}.")
    fields = {field: settings[key] for field, key in _PREPROCESSOR_KEYS.items() if key in settings}
    stage = settings.get("transparent_bg_fill_stage", "before_resize")
    require(
        stage in ("before_resize", "after_resize"),
        f"transparent_bg_fill_stage must be before_resize or after_resize, not {stage!r}.",
    )
    fields |= {"blend_before_resize": stage == "before_resize", "image_background": ()}
    if board := given(settings.get("transparent_bg_config", {})):
        pattern = board.get("pattern")
        require(pattern == "chessboard", f"the background must be a chessboard, not {pattern!r}.")
        square, *shades = map(board.get, _BOARD, ModelConfig.image_background)
        order = 1 if board.get("chessboard_square_on_top_left", True) else -1
        fields["image_background"] = (square, *shades[::order])
    return fields


def describe_tower(config: ModelConfig) -> dict[str, Any]:
    """What the outer section of a config.json says of it."""
    section = {key: getattr(config, field) for field, key in _KEYS.items()} | {
        **_FIXED,
        **dict(zip(_TABLE, config.position_table, strict=True)),
        **dict(zip(_HARMLESS, (config.vision_width, config.width, 4), strict=True)),
        "qkv_hidden_size": config.vision_heads * config.vision_head_size,
        "merge_kernel_size": [config.merge_size] * 2,
    }
    return {SECTION: section, PLACEHOLDER: config.image_id}


def describe_preprocessing(config: ModelConfig, original: dict[str, Any] | None) -> dict[str, Any]:
    """A preprocessor_config.json. Whatever else `original` says is kept."""
    board = dict(zip(_BOARD, config.image_background, strict=False))
    settings = {key: getattr(config, field) for field, key in _PREPROCESSOR_KEYS.items()} | {
        "patch_size": config.patch_size,
        "merge_kernel_size": config.merge_size,
        "fixed_output_tokens": None,
        "transparent_bg_config": {"pattern": "chessboard", **board} if board else None,
        "transparent_bg_fill_stage": "before_resize"
        if config.blend_before_resize
        else "after_resize",
    }
    original = original or {}
    return original | {"media_proc_cfg": original.get("media_proc_cfg", {}) | settings}
