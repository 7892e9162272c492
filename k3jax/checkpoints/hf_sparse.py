"""`dsa_config`, the section of K3.1's config.json that says which layers are sparse, and how."""

from typing import Any

from k3jax.checkpoints.hf_options import given
from k3jax.errors import name_some, require
from k3jax.model.config import ModelConfig

SECTION = "dsa_config"
# Each is needed, since the servers that run K3.1 have different defaults.
_KEYS = {
    "index_topk": "index_topk",
    "index_heads": "index_num_heads",
    "index_head_size": "index_head_dim",
}
_NEEDED = (*_KEYS.values(), "dsa_layers", "index_k_norm_type")
_FIXED = {"index_k_norm_type": "layernorm", "index_rope_dim": 0, "index_topk_freq": 1}
_HARMLESS = {"index_skip_topk_offset": 1}  # It matters only where layers share a selection.


def indexer_fields(text: dict[str, Any], layers: str) -> dict[str, Any]:
    """With `layers`, in which the sparse ones are marked."""
    if SECTION not in text:
        return {"layers": layers}
    section = given(text[SECTION])
    missing = [key for key in _NEEDED if key not in section]
    require(not missing, f"{SECTION} lacks {name_some(missing)}.")
    for key, value in _FIXED.items():
        found = section.get(key, value)
        require(found == value, f"{SECTION}.{key} must be {value}, not {found}.")
    unknown = sorted(section.keys() - {*_NEEDED, *_FIXED, *_HARMLESS})
    require(not unknown, f"k3jax does not implement {name_some(unknown, 6)} in {SECTION}.")
    sparse, mla = section["dsa_layers"], _numbers(layers, "M")
    require(
        isinstance(sparse, list) and all(number in mla for number in sparse),
        f"{SECTION}.dsa_layers must list some of the MLA layers, {mla}, not {sparse}.",
    )
    marked = "".join("S" if n in sparse else letter for n, letter in enumerate(layers, 1))
    return {"layers": marked} | {field: section[key] for field, key in _KEYS.items()}


def describe(config: ModelConfig) -> dict[str, Any]:
    sizes = {key: getattr(config, field) for field, key in _KEYS.items()}
    return {"dsa_layers": _numbers(config.layers, "S"), **sizes, **_FIXED, **_HARMLESS}


def _numbers(layers: str, letter: str) -> list[int]:
    return [number for number, each in enumerate(layers, 1) if each == letter]
