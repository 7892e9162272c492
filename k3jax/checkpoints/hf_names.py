"""Which tensor of the Hugging Face layout each of the model's weights comes from."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from k3jax.checkpoints.hf_tensors import CODES, SCALES
from k3jax.model import vision
from k3jax.model.config import ModelConfig
from k3jax.model.model import Model
from k3jax.model.mtp import PREFIX
from k3jax.model.sublayer import BUILT_IN
from k3jax.model.trees import named_leaves

_GLU = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
_EXPERT = {"gate": "w1", "up": "w3", "down": "w2"}
_TOP = {
    "embedding": "model.embed_tokens.weight",
    "head": "lm_head.weight",
    "read.norm": "model.norm.weight",
    "read.key_norm": "model.output_attn_res_norm.weight",
    "read.query": "model.output_attn_res_proj.weight",
}
# Multi-token prediction is stored as one more layer, under DeepSeek-V3's names.
_MTP = {
    "mtp.join.embedding_norm": "enorm",
    "mtp.join.hidden_norm": "hnorm",
    "mtp.join.projection": "eh_proj",
    "mtp.read.norm": "shared_head.norm",
}
_TOWER = {
    "patch": "vision_tower.patch_embed.proj",
    "positions": "vision_tower.patch_embed.pos_emb",
    "blocks.attention_norm": "vision_tower.encoder.blocks.{}.norm0",
    "blocks.qkv": "vision_tower.encoder.blocks.{}.wqkv",
    "blocks.output": "vision_tower.encoder.blocks.{}.wo",
    "blocks.mlp_norm": "vision_tower.encoder.blocks.{}.norm1",
    "blocks.up": "vision_tower.encoder.blocks.{}.mlp.fc0",
    "blocks.down": "vision_tower.encoder.blocks.{}.mlp.fc1",
    "norm": "vision_tower.encoder.final_layernorm",
    "projector.up": "mm_projector.proj.0",
    "projector.down": "mm_projector.proj.2",
    "projector.norm": "mm_projector.post_norm",
}
_ATTENTION_READ = {
    "norm": "input_layernorm",
    "key_norm": "self_attention_res_norm",
    "query": "self_attention_res_proj",
}
_MLP_READ = {
    "norm": "post_attention_layernorm",
    "key_norm": "mlp_res_norm",
    "query": "mlp_res_proj",
}
_BODIES = {
    "kda": {
        "query": "q_proj",
        "key": "k_proj",
        "value": "v_proj",
        "query_taps": "q_conv1d",
        "key_taps": "k_conv1d",
        "value_taps": "v_conv1d",
        "decay_down": "f_a_proj",
        "decay_up": "f_b_proj",
        "a_log": "A_log",
        "dt_bias": "dt_bias",
        "beta": "b_proj",
        "gate": "g_proj",
        "gate_down": "g_a_proj",
        "gate_up": "g_b_proj",
        "output_norm": "o_norm",
        "output": "o_proj",
    },
    "mla": {
        "query_down": "q_a_proj",
        "query_norm": "q_a_layernorm",
        "query": "q_b_proj",
        "kv_down": "kv_a_proj_with_mqa",
        "kv_norm": "kv_a_layernorm",
        "key": "kv_b_proj",
        "value": "kv_b_proj",
        "gate": "g_proj",
        "output": "o_proj",
    },
    "dense": _GLU,
    "moe": {
        "router.weight": "gate",
        "router.bias": "gate.e_score_correction_bias",
        "to_latent": "routed_expert_down_proj",
        "from_latent": "routed_expert_up_proj",
        "latent_norm": "routed_expert_norm",
        **{f"shared.{ours}": f"shared_experts.{theirs}" for ours, theirs in _GLU.items()},
        **{f"experts.{ours}": f"experts.{{expert}}.{theirs}" for ours, theirs in _EXPERT.items()},
    },
}
_BODIES["sparse"] = _BODIES["mla"] | {
    "indexer.query": "indexer.wq_b",
    "indexer.head_weights": "indexer.weights_proj",
    "indexer.key": "indexer.wk",
    "indexer.key_norm": "indexer.k_norm",
    "indexer.key_bias": "indexer.k_norm.bias",
}
_ATTENTION = ("kda", "mla", "sparse")
_MODULES = dict.fromkeys(_ATTENTION, "self_attn") | {"dense": "mlp", "moe": "block_sparse_moe"}
_PACKED = {"codes": CODES, "scales": SCALES}
# The names with no ".weight".
_BARE = ("A_log", "dt_bias", "gate.e_score_correction_bias", "indexer.k_norm.bias")


class Part(NamedTuple):
    """MLA stores each head's keys and values together. This is where one of the two lies."""

    size: int
    stride: int
    offset: int


@dataclasses.dataclass(frozen=True)
class Place:
    """Where one weight of the model is stored."""

    names: np.ndarray  # Tensor names, shaped like the weight's stacked axes: [], [L] or [L, E].
    stored_shape: tuple[int, ...]
    shape: tuple[int, ...]  # Of the weight, without those axes.
    transposed: bool
    part: Part | None = None

    @property
    def row_axis(self) -> int:
        """The axis of a matrix that runs over its stored rows."""
        return -1 if self.transposed else -2

    def accepts(self, name: str, shape: tuple[int, ...]) -> bool:
        if name.endswith("A_log"):  # K3 pads it with zeros; Kimi Linear gives it four axes.
            return bool(shape) and math.prod(shape) >= self.shape[0]
        return shape == self.stored_shape

    def runs(self, start: int, stop: int, most: int) -> Iterator[tuple[int, int, int]]:
        """Cuts a range of `row_axis` into (first stored row, first index, at most `most` rows)."""
        size, stride, offset = self.part or (stop, 0, 0)
        while start < stop:
            head, within = divmod(start, size)
            count = min(stop - start, size - within, most)
            yield head * stride + offset + within, start, count
            start += count


def layers_of(path: str, config: ModelConfig) -> list[int]:
    """The layers of a stacked weight. Any other counts as one past the last."""
    if path.startswith(f"{vision.PREFIX}blocks."):
        return [len(config.layers)] * config.vision_layers
    is_in_stack = path.startswith("stack.")
    return config.layers_of[path.split(".")[1]] if is_in_stack else [len(config.layers)]


def places_of(model: Model) -> dict[str, Place]:
    return {k: place_of(k, x.shape, model.config) for k, x in named_leaves(model).items()}


def place_of(path: str, shape: tuple[int, ...], config: ModelConfig) -> Place:
    """Takes a weight's dotted path in the model, like `stack.kda.body.query`, and its shape."""
    if path.startswith(vision.PREFIX):
        return _place_in_tower(path.removeprefix(vision.PREFIX), shape, config)
    part, path_in_stack = None, path.removeprefix(PREFIX)
    if path in _TOP:
        names = np.array(_TOP[path], object)
    elif path in _MTP:
        names = np.array(f"model.layers.{len(config.layers)}.{_MTP[path]}.weight", object)
    elif path_in_stack.split(".")[1] not in BUILT_IN:
        return _place_of_own_kind(path, shape, config)
    else:
        _, kind, module, name = path_in_stack.split(".", 3)
        if module == "read":
            suffix = (_ATTENTION_READ if kind in _ATTENTION else _MLP_READ)[name] + ".weight"
        else:
            matrix, _, last = name.rpartition(".")
            theirs = _BODIES[kind][matrix if last in _PACKED else name]
            if theirs == "q_b_proj" and not config.query_rank:
                theirs = "q_proj"
            if theirs == "kv_b_proj":
                key, value = config.key_size, config.value_size
                part = Part(key, key + value, 0) if name == "key" else Part(value, key + value, key)
            ending = "" if theirs in _BARE else ".weight" + _PACKED.get(last, "")
            suffix = f"{_MODULES[kind]}.{theirs}{ending}"
        patterns = [f"model.layers.{layer}.{suffix}" for layer in layers_of(path, config)]
        if "{expert}" in suffix:
            experts = range(config.experts)
            names = np.array(
                [[each.format(expert=e) for e in experts] for each in patterns], object
            )
        else:
            names = np.array(patterns, object)

    shape = shape[names.ndim :]
    transposed = path != "embedding"
    stored = shape[::-1] if transposed else shape
    if path.endswith("_taps"):
        stored = (shape[1], 1, shape[0])
    elif path.endswith("read.query"):
        stored = (1, *shape)
    elif part:
        stored = (config.mla_heads * part.stride, config.kv_rank)
    return Place(names, stored, shape, transposed, part)


def _place_in_tower(name: str, shape: tuple[int, ...], config: ModelConfig) -> Place:
    pattern = f"{_TOWER[name]}.weight"
    blocks = [pattern.format(number) for number in range(config.vision_layers)]
    names = np.array(blocks if name.startswith("blocks.") else pattern, object)
    shape, width = shape[names.ndim :], config.vision_width
    stored = {
        "patch": (width, 3, config.patch_size, config.patch_size),
        "positions": (*config.position_table, width),
    }
    return Place(names, stored.get(name, shape[::-1]), shape, name != "positions")


def _place_of_own_kind(path: str, shape: tuple[int, ...], config: ModelConfig) -> Place:
    """A user's weight keeps its own name, and is stored as vectors or matrices, like any other."""
    _, kind, name = path.split(".", 2)
    if len(shape) == 1:  # One number a layer.
        return Place(np.array(f"model.{kind}.{name}", object), shape, shape, False)
    layers, names = config.layers_of[kind], np.empty(shape[: max(1, len(shape) - 2)], object)
    for layer, *within in np.ndindex(names.shape):
        parts = ("model.layers", layers[layer], kind, name, *within)
        names[layer, *within] = ".".join(map(str, parts))
    return Place(names, shape[names.ndim :], shape[names.ndim :], False)
