"""Checkpoints in the released layout, spelt out here with no help from the loader."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from k3jax.checkpoints.hf_config import describe
from k3jax.model.config import ModelConfig

type Tensor = tuple[str, str, tuple[int, ...]]  # Its name, dtype and shape.
BYTES = {"U8": 1, "BF16": 2, "F32": 4}


def _attention(c: ModelConfig, letter: str) -> Iterator[Tensor]:
    assert c.query_rank
    d, n = c.width, c.kda_head_size
    inner = c.kda_heads * n if letter == "K" else c.mla_heads * c.value_size
    matrices: dict[str, tuple[int, ...]] = {"g_proj": (inner, d), "o_proj": (d, inner)}
    if letter == "K":
        matrices |= {f"{x}_proj": (inner, d) for x in "qkv"}
        matrices |= {"f_a_proj": (n, d), "f_b_proj": (inner, n), "b_proj": (c.kda_heads, d)}
        yield from ((f"{x}_conv1d.weight", "F32", (inner, 1, c.conv_size)) for x in "qkv")
        yield from [("A_log", "F32", (n,)), ("dt_bias", "F32", (inner,))]
        yield "o_norm.weight", "F32", (n,)
    else:
        matrices |= {
            "q_a_proj": (c.query_rank, d),
            "q_a_layernorm": (c.query_rank,),
            "q_b_proj": (c.mla_heads * (c.key_size + c.shared_key_size), c.query_rank),
            "kv_a_proj_with_mqa": (c.kv_rank + c.shared_key_size, d),
            "kv_a_layernorm": (c.kv_rank,),
            "kv_b_proj": (c.mla_heads * (c.key_size + c.value_size), c.kv_rank),
        }
    yield from ((f"{name}.weight", "BF16", shape) for name, shape in matrices.items())


def _mlp(prefix: str, width: int, hidden: int) -> Iterator[Tensor]:
    yield from ((f"{prefix}.{x}_proj.weight", "BF16", (hidden, width)) for x in ("gate", "up"))
    yield f"{prefix}.down_proj.weight", "BF16", (width, hidden)


def _moe(c: ModelConfig) -> Iterator[Tensor]:
    assert c.expert_width
    d, latent, hidden = c.width, c.expert_width, c.expert_hidden
    yield "gate.weight", "BF16", (c.experts, d)
    yield "gate.e_score_correction_bias", "F32", (c.experts,)
    for name, shape in {
        "down_proj": (latent, d),
        "up_proj": (d, latent),
        "norm": (latent,),
    }.items():
        yield f"routed_expert_{name}.weight", "BF16", shape
    yield from _mlp("shared_experts", d, c.shared_experts * hidden)
    shapes = {"w1": (hidden, latent), "w2": (latent, hidden), "w3": (hidden, latent)}
    for expert in range(c.experts):
        for name, (rows, columns) in shapes.items():
            yield f"experts.{expert}.{name}.weight_packed", "U8", (rows, columns // 2)
            yield f"experts.{expert}.{name}.weight_scale", "U8", (rows, columns // 32)


def _layer(c: ModelConfig, layer: int) -> Iterator[Tensor]:
    for name in ("input_layernorm", "post_attention_layernorm"):
        yield f"{name}.weight", "BF16", (c.width,)
    for name in ("self_attention", "mlp"):
        yield f"{name}_res_norm.weight", "BF16", (c.width,)
        yield f"{name}_res_proj.weight", "BF16", (1, c.width)
    yield from ((f"self_attn.{name}", x, y) for name, x, y in _attention(c, c.layers[layer]))
    if layer < c.dense_layers:
        yield from _mlp("mlp", c.width, c.dense_hidden)
    else:
        yield from ((f"block_sparse_moe.{name}", x, y) for name, x, y in _moe(c))


def _vision() -> Iterator[Tensor]:
    """The release's, whatever the text model's size."""
    shapes: dict[str, tuple[int, ...]] = {
        "vision_tower.patch_embed.proj": (1024, 3, 14, 14),
        "vision_tower.patch_embed.pos_emb": (64, 64, 1024),
        "vision_tower.encoder.final_layernorm": (1024,),
        "mm_projector.proj.0": (4096, 4096),
        "mm_projector.proj.2": (7168, 4096),
        "mm_projector.post_norm": (7168,),
    }
    block = {"norm0": (1024,), "norm1": (1024,), "wqkv": (4608, 1024), "wo": (1024, 1536)}
    block |= {"mlp.fc0": (4096, 1024), "mlp.fc1": (1024, 4096)}
    for number in range(27):
        shapes |= {f"vision_tower.encoder.blocks.{number}.{k}": x for k, x in block.items()}
    return ((f"{name}.weight", "BF16", shape) for name, shape in shapes.items())


def _files(c: ModelConfig) -> Iterator[list[Tensor]]:
    assert c.vocab_size
    for layer in range(len(c.layers)):
        yield [(f"language_model.model.layers.{layer}.{n}", x, y) for n, x, y in _layer(c, layer)]
    top: dict[str, tuple[int, ...]] = {"model.output_attn_res_proj": (1, c.width)}
    top |= dict.fromkeys(["model.embed_tokens", "lm_head"], (c.vocab_size, c.width))
    top |= dict.fromkeys(["model.norm", "model.output_attn_res_norm"], (c.width,))
    yield [(f"language_model.{name}.weight", "BF16", shape) for name, shape in top.items()]
    for prefix in ("mm_projector", "vision_tower"):
        yield [tensor for tensor in _vision() if tensor[0].startswith(prefix)]


def write_release(folder: Path, config: ModelConfig, hollow: bool) -> tuple[int, int]:
    """Returns the count of tensors and their bytes. The values are noise; `hollow` files have
    their true headers and sizes, but take almost no room on the disk."""
    files, places, total = list(_files(config)), {}, 0
    rng = np.random.default_rng(0)
    for number, tensors in enumerate(files, 1):
        file, header, end = f"model-{number:05}-of-{len(files):06}.safetensors", {}, 0
        for name, dtype, shape in tensors:
            start, end = end, end + math.prod(shape) * BYTES[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
            places[name] = file
        text = json.dumps(header).encode()
        with (folder / file).open("wb") as opened:
            opened.write(len(text).to_bytes(8, "little") + text)
            for name, dtype, shape in () if hollow else tensors:
                size = math.prod(shape) * BYTES[dtype]
                opened.write(bytes(size) if name.endswith("A_log") else rng.bytes(size))
            opened.truncate(8 + len(text) + end)
        total += end
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    text_config = describe(config.plain(packed_experts=True), None, "bfloat16")
    outer = {"model_type": "kimi_k3", "text_config": text_config}
    (folder / "config.json").write_text(json.dumps(outer))
    return len(places), total
