import json
import logging
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import k3jax
from k3jax.checkpoints import mxfp4
from k3jax.errors import UserError
from k3jax.model.trees import named_leaves
from tests.helpers import GOLDEN, assert_trees_close, golden

NORM = "model.layers.1.block_sparse_moe.routed_expert_norm.weight"
MXFP4_OF_16 = {
    "format": "mxfp4-pack-quantized",
    "config_groups": {"a": {"weights": {"group_size": 16}}},
}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(GOLDEN / "k3-text", tmp_path / "model")


def test_packed_experts_decode_exactly():
    model, expected = golden("k3-mxfp4")
    experts = model.stack.moe.body.experts
    for theirs, ours in {"w1": experts.gate, "w3": experts.up, "w2": experts.down}.items():
        [want] = [x for key, x in expected.items() if key.startswith("dequant.") and theirs in key]
        np.testing.assert_array_equal(np.asarray(ours[...])[0, 0].T, want)


def test_mxfp4_agrees_with_the_standard_dtypes_on_every_code_and_scale():
    packed = np.tile(np.arange(256, dtype=np.uint8).reshape(16, 16), (16, 1))
    scales = np.arange(256, dtype=np.uint8)[:, None]
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(256, 32)
    with np.errstate(over="ignore"):
        values = codes.view(jnp.float4_e2m1fn).astype(np.float32)
        want = values * scales.view(jnp.float8_e8m0fnu).astype(np.float32)
        np.testing.assert_array_equal(mxfp4.decode(packed, scales), want)


def test_vision_tensors_are_skipped_with_one_line(caplog):
    with caplog.at_level(logging.INFO, logger="k3jax"):
        k3jax.load(GOLDEN / "k3-mxfp4")
    assert [record.message for record in caplog.records if record.name.startswith("k3jax")] == [
        "Skipped 12 vision tensors: k3jax runs the text model only."
    ]


def test_loading_in_bfloat16_loses_no_stored_bit():
    model = k3jax.load(GOLDEN / "k3-text")
    assert_trees_close(model, golden("k3-text")[0], 0)
    dtypes = {name: x.dtype for name, x in named_leaves(model).items()}
    assert dtypes["stack.moe.body.router.bias"] == dtypes["stack.kda.body.dt_bias"] == jnp.float32
    assert dtypes["stack.moe.body.experts.up"] == dtypes["embedding"] == jnp.bfloat16


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"lacks {NORM}"),
        ({"model.layers.9.mlp.up_proj.weight": np.zeros(1)}, "no use for model.layers.9.mlp"),
        ({NORM: np.zeros(21, np.float32)}, r"is \[21\], but config.json implies \[20\]"),
        ({NORM: np.zeros(20, np.int8)}, "I8, which is unsupported"),
        ({NORM + "_packed": np.zeros(1, np.uint8)}, f"lacks {NORM}_scale"),
        ({"model.layers.0.self_attn.A_log": np.ones(16, np.float32)}, "more than one value"),
        ({"language_model." + NORM: np.zeros(20, np.float32)}, "twice"),
    ],
)
def test_a_wrong_tensor_is_named(folder, changes, message):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: x for k, x in tensors.items() if x is not None}, folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        k3jax.load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "model_type is 'llama'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"moe_router_activation_func": "softmax"}, "must be sigmoid"),
        ({"num_expert_group": 4}, "group-limited"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings must be False"),
        ({"quantization_config": {"quant_method": "awq"}}, "has 'awq', but k3jax reads only"),
        ({"quantization_config": MXFP4_OF_16}, "groups of 16, not of 32"),
        ({"text_config": {"model_type": "deepseek_v3"}}, "model_type is 'deepseek_v3'"),
        ({"num_hidden_layers": "9"}, "not a whole number"),
        ({"hidden_act": "gelu"}, "situ or silu"),
        ({"num_hidden_layers": 10}, "each of layers 1 to 10"),
        ({"latent_moe_use_norm": False}, "no use for .*routed_expert_norm"),
    ],
)
def test_a_wrong_config_is_named(folder, changes, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        k3jax.load(folder)


def test_dense_layers_named_as_transformers_saves_them_read_the_same(folder):
    tensors = load_file(folder / "model.safetensors")
    renamed = {name.replace(".mlp.", ".block_sparse_moe."): x for name, x in tensors.items()}
    assert renamed.keys() != tensors.keys()
    save_file(renamed, folder / "model.safetensors")
    assert_trees_close(k3jax.load(folder), golden("k3-text")[0], 0)


def test_a_config_saved_on_windows_reads_the_same(folder):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding="utf-16", newline="\r\n")
    assert k3jax.load(folder, jnp.float32).config == golden("k3-text")[0].config


def test_a_missing_or_truncated_file_is_named(tmp_path):
    with pytest.raises(UserError, match="holds no model"):
        k3jax.load(tmp_path)
    folder = shutil.copytree(GOLDEN / "kimi-linear", tmp_path / "model")
    shard = folder / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(UserError, match=f"{shard.name} is truncated"):
        k3jax.load(folder)
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UserError, match="only a Git LFS pointer"):
        k3jax.load(folder)
    shard.unlink()
    with pytest.raises(UserError, match=f"{shard.name} is missing"):
        k3jax.load(folder)
