import json
import logging
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import k3jax
from k3jax.checkpoints import hf_identity, mxfp4
from k3jax.checkpoints.hf_config import read_config
from k3jax.checkpoints.shard_files import Files
from k3jax.errors import UserError
from k3jax.model.trees import named_leaves
from tests.helpers import GOLDEN, assert_trees_close, config_in, golden, tensors_in

NORM = "model.layers.1.block_sparse_moe.routed_expert_norm.weight"
SPARSE = config_in(GOLDEN / "k31-sparse")["text_config"]["dsa_config"]
TOWER = {
    key: config_in(GOLDEN / "k3-vision")[key]
    for key in ("vision_config", "media_placeholder_token_id")
}
MXFP4 = {"format": "mxfp4-pack-quantized"}
MXFP4_OF_16 = MXFP4 | {"config_groups": {"a": {"weights": {"group_size": 16}}}}
INT4 = {"a": {"weights": {"type": "int"}}}
LINEAR = config_in(GOLDEN / "k3-text")["linear_attn_config"]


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


def test_a_tower_that_the_config_leaves_out_is_skipped_with_one_line(caplog, tmp_path):
    shutil.copytree(GOLDEN / "k3-vision", tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(config_in(tmp_path) | {"vision_config": None}))
    with caplog.at_level(logging.INFO, logger="k3jax"):
        assert not k3jax.load(tmp_path).config.vision_layers
    assert [record.message for record in caplog.records if record.name.startswith("k3jax")] == [
        "Skipped the vision tensors, since config.json has no vision_config."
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
        ({"dsa_config": {"index_topk": 2048}}, "dsa_config lacks index_num_heads"),
        ({"dsa_config": SPARSE | {"index_rope_dim": 64}}, "index_rope_dim must be 0"),
        ({"dsa_config": SPARSE | {"index_k_norm_type": "rmsnorm"}}, "must be layernorm"),
        ({"dsa_config": SPARSE | {"dsa_layers": [3]}}, "some of the MLA layers, .4, 8, 9"),
        ({"model_type": "kimi_k31"}, "dsa_config is missing"),
        (TOWER | {"vision_config": TOWER["vision_config"] | {"attn_bias": True}}, "attn_bias must"),
        (TOWER | {"vision_config": TOWER["vision_config"] | {"window": 8}}, "implement window"),
        ({"text_config": {"sliding_window": 8, "use_qk_norm": False}}, "sliding_window, use_qk"),
        ({"linear_attn_config": LINEAR | {"allow_neg_eigval": True}}, "config.allow_neg_eigval"),
        ({"rope_scaling": {"type": "yarn", "mscale_all_dim": 1}}, "has the type 'yarn'"),
        ({"topk_method": "greedy"}, "topk_method must be noaux_tc"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"num_experts_per_tok": 2}, "num_experts_per_tok is 2, but .* with 3"),
        ({"layer_types": ["full_attention"] * 9}, "layer_types is"),
        ({"quantization_config": MXFP4 | {"transform_config": {"a": 1}}}, "has transform_config"),
        ({"quantization_config": MXFP4 | {"config_groups": INT4}}, "type=int, not float"),
        ({"default_chat_template_kwargs": {"thinking": "no"}}, "only thinking, as true or false"),
    ],
)
def test_a_wrong_config_is_named(folder, changes, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        k3jax.load(folder)


@pytest.mark.parametrize("name", ["k3-text", "kimi-linear"])
def test_a_config_that_transformers_saved_reads_the_same(name, tmp_path):
    config = transformers.AutoConfig.from_pretrained(GOLDEN / name)
    config.update({"some_trainer_version": "1.0", "sliding_window": None})
    config.to_json_file(tmp_path / "config.json", use_diff=False)
    assert read_config(tmp_path) == read_config(GOLDEN / name)


def test_the_released_configs_are_read(outside_data):
    released = outside_data / "golden" / "released"
    for name, sizes in {"kimi-k3": (93, 27), "kimi-linear-48b-a3b": (27, 0)}.items():
        config = read_config(released / name)
        assert (len(config.layers), config.vision_layers) == sizes


def test_a_config_gives_its_dtype(folder):
    assert read_config(folder).dtype == "bfloat16"
    (folder / "config.json").write_text(json.dumps(config_in(folder) | {"dtype": "float32"}))
    assert read_config(folder).dtype == "float32"


@pytest.mark.parametrize(
    ("file", "message"),
    [("model.safetensors", "holds two models"), ("adapter_config.json", "holds a PEFT adapter")],
)
def test_weights_that_would_go_unread_are_refused(file, message, tmp_path):
    folder = shutil.copytree(GOLDEN / "kimi-linear", tmp_path / "model")
    (folder / file).write_text("{}")
    with pytest.raises(UserError, match=message):
        k3jax.load(folder)


@pytest.mark.parametrize("most_bytes", [hf_identity.SAMPLE_BYTES, 20_000])
def test_a_folder_is_known_by_its_contents(most_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(hf_identity, "SAMPLE_BYTES", most_bytes)
    source = GOLDEN / "kimi-linear"
    tensors, config = tensors_in(source), config_in(source)

    def identity(changes, **settings):
        save_file(tensors | changes, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps(config | settings, sort_keys=True))
        return hf_identity.content_id(tmp_path)

    known = hf_identity.content_id(source)
    assert identity({}) == known != identity({}, rms_norm_eps=1e-3)
    for name in ("lm_head.weight", "model.layers.2.block_sparse_moe.experts.3.w2.weight"):
        assert identity({name: -tensors[name]}) != known


def test_a_large_folders_identity_reads_little(monkeypatch):
    sizes, read = [], Files.read
    monkeypatch.setattr(Files, "read", lambda *x: sizes.append(x[3] - x[2]) or read(*x))
    monkeypatch.setattr(hf_identity, "SAMPLE_BYTES", 20_000)
    monkeypatch.setattr(hf_identity, "SAMPLED_EXPERT_TENSORS", 5)
    hf_identity.content_id(GOLDEN / "kimi-linear")
    of_tensors = sizes[4:]  # Each of the two headers takes two reads.
    others = [name for name in tensors_in(GOLDEN / "kimi-linear") if ".experts." not in name]
    assert len(of_tensors) == len(others) + 5 and sum(of_tensors) <= 20_000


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
