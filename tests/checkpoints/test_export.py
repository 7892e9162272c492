import dataclasses
import json
import os
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

import k3jax
from k3jax.checkpoints import export, mxfp4
from k3jax.checkpoints.hf_config import describe, read_config, says_thinking
from k3jax.checkpoints.hf_origin import after_run, training_of
from k3jax.checkpoints.manifest import Manifest
from k3jax.cli.main import main
from k3jax.cli.models import thinks_by_default
from k3jax.errors import UserError
from k3jax.files import json_bytes
from k3jax.model.origin import Origin
from k3jax.model.trees import named_leaves, with_leaves
from k3jax.text.tokenizer import Tokenizer, byte_tokenizer
from k3jax.training.presets import freeze
from tests.helpers import (
    GOLDEN,
    ROOT,
    assert_trees_close,
    bits,
    config_in,
    golden,
    tensors_in,
    toy_model,
)

BIAS = "stack.moe.body.router.bias"
PACKABLE = {"expert_width": 32, "expert_hidden": 64}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("name", ["k3-text", "k3-mxfp4", "kimi-linear", "k3-vision", "k31-sparse"])
def test_load_then_save_changes_no_bit_and_no_field(name, dtype, tmp_path):
    k3jax.save(k3jax.load(GOLDEN / name, dtype), tmp_path)
    assert bits(tensors_in(tmp_path)) == bits(tensors_in(GOLDEN / name))
    assert config_in(tmp_path) == config_in(GOLDEN / name)


def test_a_sharded_model_is_saved_in_several_files_with_a_true_index(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "FILE_BYTES", 300_000)
    with jax.set_mesh(k3jax.make_mesh(fsdp=2, expert=4)):
        model = k3jax.load(GOLDEN / "k3-mxfp4")
    k3jax.save(model, tmp_path)
    tensors = tensors_in(tmp_path)
    assert bits(tensors) == bits(tensors_in(GOLDEN / "k3-mxfp4"))
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    files = sorted(tmp_path.glob("model-*-of-*.safetensors"))
    assert len(files) > 2
    assert index["weight_map"] == {name: x.name for x in files for name in load_file(x)}
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in tensors.values())


def test_a_model_is_saved_wherever_it_lies(tmp_path):
    model = k3jax.load(GOLDEN / "kimi-linear")
    with jax.set_mesh(k3jax.make_mesh()):
        k3jax.save(model, tmp_path / "device")
    k3jax.save(jax.device_get(model), tmp_path / "host")
    assert bits(tensors_in(tmp_path / "device")) == bits(tensors_in(tmp_path / "host"))


def test_packed_experts_can_be_written_decoded(tmp_path):
    assert main(["export", str(GOLDEN / "k3-mxfp4"), str(tmp_path), "--format=bfloat16"]) == 0
    assert "quantization_config" not in config_in(tmp_path)["text_config"]
    assert_trees_close(k3jax.load(tmp_path), golden("k3-mxfp4")[0], 0)


def test_plain_experts_can_be_written_packed(tmp_path):
    model = toy_model(**PACKABLE)
    k3jax.save(model, tmp_path, packed=True)
    assert config_in(tmp_path)["quantization_config"]["format"] == "mxfp4-pack-quantized"
    tensors, name = tensors_in(tmp_path), "model.layers.2.block_sparse_moe.experts.3.w2.weight"
    decoded = mxfp4.decode(tensors[name + "_packed"], tensors[name + "_scale"])
    weight = np.asarray(model.stack.moe.body.experts.down[...])[1, 3].T
    assert 0.05 < np.linalg.norm(decoded - weight) / np.linalg.norm(weight) < 0.15
    with pytest.raises(UserError, match="multiples of 32; this model has 16 and 24"):
        k3jax.save(toy_model(), tmp_path / "other", packed=True)


ODD = {"layers": "MKK", "moe_every": 2, "renormalize": False, "situ_up_cap": 9.0, "pad_id": 0}
ODD |= {"routed_scale": 1.5, "norm_epsilon": 1e-4, "stop_ids": (3, 5), "kda_heads": 20}


@pytest.mark.parametrize("changes", [ODD, {"experts": 0, "layers": "M", "query_rank": None}])
def test_a_new_model_comes_back_whole(changes, tmp_path):
    model = toy_model(**changes)
    k3jax.save(model, tmp_path, dtype=jnp.float32)
    again = k3jax.load(tmp_path, jnp.float32)
    assert again.config == model.config
    assert_trees_close(again, model, 0)


@pytest.mark.parametrize("preset", ["k3", "kimi_linear"])
def test_a_written_config_has_the_releases_values(preset, tmp_path, outside_data):
    config = freeze(preset).model
    written = describe(config, None, "bfloat16")
    (tmp_path / "config.json").write_text(json.dumps(written))
    assert read_config(tmp_path) == config
    names = {"k3": ["KimiK3LinearForCausalLM"], "kimi_linear": []}[preset]
    assert written.pop("architectures") == [*names, "KimiLinearForCausalLM"]
    assert written["max_position_embeddings"] == written["model_max_length"] == 1_048_576
    name = {"k3": "kimi-k3", "kimi_linear": "kimi-linear-48b-a3b"}[preset]
    folder = outside_data / "golden" / "released" / name
    released = config_in(folder).get("text_config", config_in(folder))
    for key in written.keys() & released.keys() - {"bos_token_id", "linear_attn_config"}:
        assert written[key] == released[key], key
    assert released["linear_attn_config"].items() <= written["linear_attn_config"].items()


@pytest.mark.parametrize("name", ["k3-text", "kimi-linear"])
def test_the_routers_bias_is_never_rounded(name, tmp_path):
    model = k3jax.load(GOLDEN / name)
    bias = jnp.zeros_like(named_leaves(model)[BIAS]) + 7 + 0.004 * jnp.arange(8)
    k3jax.save(with_leaves(model, {BIAS: bias}), tmp_path)
    np.testing.assert_array_equal(named_leaves(k3jax.load(tmp_path))[BIAS], bias)


def test_the_tokenizer_and_the_other_files_go_along_unrun(tmp_path):
    tokenizer = Tokenizer(
        {bytes([i]): i for i in range(256)}, config={"bos_token": "[BOS]"}, chat_template="Hi"
    )
    first, second = tmp_path / "first", tmp_path / "second"
    k3jax.save(toy_model(vocab_size=512), first, tokenizer=tokenizer)
    (first / "modeling_kimi.py").write_text("raise SystemExit")
    (first / "notes.txt").write_text("Not the model's.")
    k3jax.save(jax.jit(lambda model: model)(k3jax.load(first)), second)
    again = k3jax.load_tokenizer(second)
    assert (again.fingerprint, again.chat_template) == (tokenizer.fingerprint, "Hi")
    assert again.config["bos_token"] == "[BOS]"
    assert all(x.read_bytes() == (first / x.name).read_bytes() for x in second.iterdir())
    assert {x.name for x in first.iterdir()} - {x.name for x in second.iterdir()} == {"notes.txt"}
    with pytest.raises(UserError, match="512 ids, but the model only 64"):
        k3jax.save(toy_model(), tmp_path / "third", tokenizer=byte_tokenizer())


def test_a_generation_configs_stop_ids_are_used_and_kept_true(tmp_path, caplog):
    source = shutil.copytree(GOLDEN / "kimi-linear", tmp_path / "source")
    generation = {"eos_token_id": 7, "temperature": 0.6, "bos_token_id": 92}
    (source / "generation_config.json").write_text(json.dumps(generation))
    model = k3jax.load(source)
    assert model.config.stop_ids == (93, 7) and "suggests temperature=0.6, but" in caplog.text
    k3jax.save(model, tmp_path / "again")
    written = json.loads((tmp_path / "again" / "generation_config.json").read_text())
    assert written == generation | {"eos_token_id": [93, 7]}


def test_an_export_remembers_its_runs_mode_and_length(tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "formats" / "version-1-lora.zip", tmp_path)
    data = json.loads((tmp_path / "run" / "run.json").read_text())["config"]["data"]
    assert data["thinking"] is False
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "first")]) == 0
    assert main(["export", str(tmp_path / "first"), str(tmp_path / "second")]) == 0
    assert not thinks_by_default(str(tmp_path / "second"))
    assert thinks_by_default(str(GOLDEN / "k3-text"))
    assert config_in(tmp_path / "second")["max_position_embeddings"] == data["sequence_length"]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "second")
    hi = [{"role": "user", "content": "Hi"}]
    want = k3jax.load_tokenizer(tmp_path / "run").encode_chat(hi, thinking=False)
    assert theirs.apply_chat_template(hi, add_generation_prompt=True)["input_ids"] == want


def test_a_later_run_decides_the_mode_and_can_only_lengthen_the_context():
    def described(origin, length, **rl):
        data = {"train": "a.txt", "batch_size": 1, "sequence_length": length, "thinking": True}
        origin = after_run(origin, Manifest(config={"data": data, "rl": rl}, model=config, data={}))
        original = json.loads(origin.files["config.json"])
        return describe(config, original, "bfloat16", *training_of(origin)[:2])

    config = k3jax.ModelConfig(vocab_size=64)
    instruct = Origin({"config.json": json_bytes(describe(config, None, "bfloat16", 512, False))})
    assert not training_of(instruct).thinking
    assert says_thinking(described(instruct, 128))
    assert not says_thinking(described(instruct, 128, tasks=["edit"], efforts=["none"]))
    assert [described(instruct, n)["model_max_length"] for n in (128, 1024)] == [512, 1024]


def test_a_folder_appears_whole_or_not_at_all(tmp_path, monkeypatch):
    model, folder = toy_model(), tmp_path / "model"

    def fill_the_disk(path, _):
        assert (path.parent / "model.safetensors").exists() and not folder.exists()
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(export, "write_atomically", fill_the_disk)
        with pytest.raises(OSError, match="No space"):
            k3jax.save(model, folder)
    assert not list(tmp_path.iterdir())

    (tmp_path / ".model.partial").mkdir()  # As a killed process leaves it.
    (tmp_path / ".model.partial" / "model-00001-of-00009.safetensors").write_text("half")
    k3jax.save(model, folder)
    before = bits(tensors_in(folder))
    assert list(tmp_path.iterdir()) == [folder]
    with pytest.raises(UserError, match="is not empty"):
        k3jax.save(toy_model(layers="M"), folder)
    assert bits(tensors_in(folder)) == before


@pytest.mark.slow
def test_transformers_loads_an_exported_kimi_linear_and_gives_our_logits(tmp_path):
    if not (python := os.environ.get("K3JAX_TORCH_PYTHON")):
        pytest.skip("K3JAX_TORCH_PYTHON is not set; see docs/contributing.md")
    # A new model, so that the config is all ours.
    model = toy_model(**dataclasses.asdict(golden("kimi-linear")[0].config))
    k3jax.save(model, tmp_path / "model")
    ids = np.random.default_rng(0).integers(90, size=(2, 70))
    np.save(tmp_path / "ids.npy", ids)
    script = ROOT / "tests" / "checkpoints" / "transformers_logits.py"
    subprocess.run([python, script, tmp_path], check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    ours = k3jax.load(tmp_path / "model", jnp.float32)(ids)
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), ours, atol=1e-3, rtol=0)
