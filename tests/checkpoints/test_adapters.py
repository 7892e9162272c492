"""`k3jax export --adapter` and the loading of adapters, against plain sums and against PEFT."""

import json
import os
import shutil
import subprocess

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import k3jax
from k3jax.checkpoints import orbax_io
from k3jax.checkpoints.loading import Checkpoint
from k3jax.checkpoints.run_folder import RunFolder, split_frozen
from k3jax.cli.main import main
from k3jax.errors import UserError
from k3jax.text.tokenizer import byte_tokenizer, find_tokenizer
from k3jax.training.job import open_job
from k3jax.training.presets import freeze
from tests.helpers import ROOT, assert_trees_close, golden, tensors_in, toy_model

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def lora_run(folder, base, targets=("*",)):
    """Its factors are drawn at random, so that no training step is compiled."""
    (folder / "chat.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 60)
    data = {"train": str(folder / "chat.jsonl"), "sequence_length": 256, "batch_size": 1}
    model = {"lora_rank": 4, "lora_alpha": 6, "lora_targets": targets}
    config, run = (
        freeze({"init_from": str(base), "data": data, "model": model}),
        RunFolder(folder / "run"),
    )
    with run.locked():
        model = Checkpoint(base).read(open_job(config, run).model, "float32")
    run.write_frozen(model)
    rng, trained = np.random.default_rng(0), split_frozen(model)[0]
    drawn = {k: jax.device_put(np.float32(rng.normal(0, 0.1, x.shape))) for k, x in trained.items()}
    with orbax_io.Saver(run.checkpoints, 1, drawn) as saver:
        saver.save(1, {"model": drawn})
    return str(run.path)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    model = toy_model(**vars(golden("kimi-linear")[0].config) | {"vocab_size": 512})
    k3jax.save(model, folder / "base", tokenizer=byte_tokenizer(), dtype="float32")
    assert (
        main(["export", lora_run(folder, folder / "base"), f"{folder}/adapter", "--adapter"]) == 0
    )
    return folder


@pytest.fixture
def adapter(exported, tmp_path):
    return shutil.copytree(exported / "adapter", tmp_path / "adapter")


def change_config(adapter, **changes):
    (adapter / CONFIG).write_text(json.dumps(json.loads((adapter / CONFIG).read_text()) | changes))


def test_an_adapter_on_its_base_is_the_run_and_the_plain_sum(exported, tmp_path):
    model, run = k3jax.load(exported / "adapter"), k3jax.load(exported / "run")
    assert model.config == run.config and byte_tokenizer().turn_end_id in model.config.stop_ids
    assert_trees_close(jax.tree.leaves(model), jax.tree.leaves(run), 1e-6)
    assert not Checkpoint(exported / "adapter").thinks() and Checkpoint(exported / "base").thinks()
    assert k3jax.load_tokenizer(exported / "adapter").fingerprint == byte_tokenizer().fingerprint

    k3jax.save(run, tmp_path / "merged", dtype="float32")
    want, factors = tensors_in(exported / "base"), load_file(exported / "adapter" / WEIGHTS)
    for name in (x for x in factors if "lora_A" in x):
        change = 1.5 * factors[name.replace("lora_A", "lora_B")] @ factors[name]
        matrix = name.removeprefix("base_model.model.").replace(".lora_A", "")
        want[matrix] = want[matrix] + change
    assert_trees_close(tensors_in(tmp_path / "merged"), want, 1e-6)


def test_exporting_reads_no_frozen_weight(exported, tmp_path):
    run = shutil.copytree(exported / "run", tmp_path / "run", ignore=lambda *_: ["frozen"])
    assert main(["export", str(run), f"{tmp_path}/out", "--adapter"]) == 0
    assert (tmp_path / "out" / WEIGHTS).read_bytes() == (
        exported / "adapter" / WEIGHTS
    ).read_bytes()


def test_a_base_that_has_moved_or_changed_is_never_taken_in_silence(exported, adapter, tmp_path):
    notes = json.loads((adapter / "k3jax.json").read_text())
    (adapter / "k3jax.json").write_text(json.dumps(notes | {"base_identity": "another's"}))
    with pytest.raises(UserError, match="no longer holds the model"):
        k3jax.load(adapter)
    change_config(adapter, base_model_name_or_path=f"{tmp_path}/gone")
    with pytest.raises(UserError, match=r"gone, which is not here"):
        k3jax.load(adapter)
    want = Checkpoint(exported / "adapter").identity()
    assert Checkpoint(adapter, base=exported / "base").identity() == want
    assert Checkpoint(exported / "base").identity() != want
    with pytest.raises(UserError, match="its base lacks, has in another shape"):
        k3jax.load(adapter, base=ROOT / "tests/golden/k3-text")


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "has use_dora, and k3jax applies only plain LoRA"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights=pissa"),
        ({"peft_type": "IA3"}, {}, "peft_type=IA3"),
        ({}, {"base_model.model.lm_head.weight": (4, 4)}, "lm_head.weight, which is no half"),
        ({}, {f"{QUERY}.lora_A.weight": (4, 3)}, "q_proj, which its base lacks"),
    ],
)
def test_what_would_not_be_applied_is_refused(adapter, config, tensors, message):
    change_config(adapter, **config)
    zeros = {name: np.zeros(shape, np.float32) for name, shape in tensors.items()}
    save_file(load_file(adapter / WEIGHTS) | zeros, adapter / WEIGHTS)
    with pytest.raises(UserError, match=message):
        k3jax.load(adapter)


def test_an_adapter_finds_its_step_in_a_copy_of_a_run_and_can_lie_on_another(exported, tmp_path):
    base = shutil.copytree(exported / "run", tmp_path / "base")
    run = lora_run(tmp_path, base)
    assert main(["export", run, f"{tmp_path}/on_run", "--adapter"]) == 0
    drawn = split_frozen(Checkpoint(base).read(Checkpoint(base).config, "float32"))[0]
    with orbax_io.Saver(RunFolder(base).checkpoints, 2, drawn) as saver:
        saver.save(2, {"model": drawn})  # With new adapters, so it is the plain base again.
    want, copy = jax.tree.leaves(k3jax.load(run)), base.rename(tmp_path / "copy")
    assert_trees_close(jax.tree.leaves(k3jax.load(tmp_path / "on_run", base=copy)), want, 1e-6)
    assert Checkpoint(tmp_path / "on_run", base=copy).step is None

    change_config(tmp_path / "on_run", base_model_name_or_path=str(exported / "adapter"))
    assert_trees_close(jax.tree.leaves(k3jax.load(tmp_path / "on_run")), want, 1e-6)
    change_config(tmp_path / "on_run", base_model_name_or_path=str(tmp_path / "on_run"))
    with pytest.raises(UserError, match="is its own base"):
        k3jax.load(tmp_path / "on_run")


def test_an_adapter_with_no_tokenizer_has_its_bases(exported, adapter):
    for path in adapter.glob("t*"):
        path.unlink()
    assert find_tokenizer(adapter) == exported / "base/tiktoken.model"
    assert k3jax.load_tokenizer(adapter).fingerprint == byte_tokenizer().fingerprint


def test_notes_of_version_1_open_and_newer_ones_are_refused(adapter):
    notes = {"format_version": 1, "base": "x", "base_identity": None, "stop_ids": [7]}
    notes |= {"pad_id": None, "thinking": True, "packed_experts": True}
    (adapter / "k3jax.json").write_text(json.dumps(notes))
    found = Checkpoint(adapter)
    assert found.config.stop_ids == (7,) and found.thinks() and found.is_packed()
    (adapter / "k3jax.json").write_text(json.dumps(notes | {"format_version": 2}))
    with pytest.raises(UserError, match="upgrade k3jax"):
        Checkpoint(adapter)


def test_only_a_lora_run_has_an_adapter(exported, tmp_path, capsys):
    assert main(["export", f"{exported}/base", f"{tmp_path}/out", "--adapter"]) == 1
    assert "has no adapters" in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("targets", [("*",), ("kda.query", "mla.value", "moe.shared.down")])
def test_peft_gives_our_logits_with_our_adapter_and_we_give_its_with_its(
    exported, tmp_path, targets
):
    if not (python := os.environ.get("K3JAX_TORCH_PYTHON")):
        pytest.skip("K3JAX_TORCH_PYTHON is not set; see docs/contributing.md")
    run = lora_run(tmp_path, exported / "base", targets)
    assert main(["export", run, f"{tmp_path}/ours", "--adapter"]) == 0
    ids = np.random.default_rng(0).integers(90, size=(2, 70))
    np.save(tmp_path / "ids.npy", ids)
    command = [python, ROOT / "tests/checkpoints/peft_logits.py", tmp_path, exported / "base"]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    plain = k3jax.load(exported / "base")(ids)
    for name, source in {"ours": run, "theirs": tmp_path / "theirs"}.items():
        logits = k3jax.load(source)(ids)
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), logits, atol=1e-3, rtol=0)
        print(name, np.abs(np.load(tmp_path / f"{name}.npy") - logits).max())
        assert np.abs(logits - plain).max() > 0.1
