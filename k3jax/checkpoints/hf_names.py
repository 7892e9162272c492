"""Which tensor of the Hugging Face layout each of the model's weights comes from."""

import dataclasses

import numpy as np

from k3jax.model.config import ModelConfig

_GLU = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
_EXPERT = {"gate": "w1", "up": "w3", "down": "w2"}
_TOP = {
    "embedding": "model.embed_tokens.weight",
    "head": "lm_head.weight",
    "read.norm": "model.norm.weight",
    "read.key_norm": "model.output_attn_res_norm.weight",
    "read.query": "model.output_attn_res_proj.weight",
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
_MODULES = {"kda": "self_attn", "mla": "self_attn", "dense": "mlp", "moe": "block_sparse_moe"}
_BARE = ("A_log", "dt_bias", "gate.e_score_correction_bias")  # The names with no ".weight".


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where one weight of the model is stored."""

    names: np.ndarray  # Tensor names, shaped like the weight's stacked axes: [], [L] or [L, E].
    stored_shape: tuple[int, ...]
    shape: tuple[int, ...]  # Of the weight, without those axes.
    transposed: bool
    # MLA stores each head's keys and values together: (heads, which of each head's outputs).
    part: tuple[int, slice] | None = None

    def accepts(self, name: str, shape: tuple[int, ...]) -> bool:
        if name.endswith("A_log"):  # K3 pads it with zeros; Kimi Linear gives it four axes.
            return int(np.prod(shape)) >= self.shape[0]
        return shape == self.stored_shape

    def convert(self, tensor: np.ndarray) -> np.ndarray:
        if len(self.shape) == 1:
            return tensor.ravel()[: self.shape[0]]
        if self.part:
            heads, outputs = self.part
            tensor = tensor.reshape(heads, -1, tensor.shape[-1])[:, outputs]
        return tensor.reshape(self.shape[::-1]).T if self.transposed else tensor


def origin_of(path: str, shape: tuple[int, ...], config: ModelConfig) -> Origin:
    """Takes a weight's dotted path in the model, like `stack.kda.body.query`, and its shape."""
    part = None
    if path in _TOP:
        names = np.array(_TOP[path])
    else:
        _, kind, module, name = path.split(".", 3)
        if module == "read":
            suffix = (_ATTENTION_READ if kind in ("kda", "mla") else _MLP_READ)[name] + ".weight"
        else:
            theirs = _BODIES[kind][name]
            if theirs == "q_b_proj" and not config.query_rank:
                theirs = "q_proj"
            if theirs == "kv_b_proj":
                border = config.key_size
                part = (config.mla_heads, slice(border) if name == "key" else slice(border, None))
            suffix = f"{_MODULES[kind]}.{theirs}" + ("" if theirs in _BARE else ".weight")
        patterns = [f"model.layers.{layer}.{suffix}" for layer in config.layers_of[kind]]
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
        stored = (config.mla_heads * (config.key_size + config.value_size), config.kv_rank)
    return Origin(names, stored, shape, transposed, part)
