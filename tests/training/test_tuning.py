"""What a run that starts from a trained model does by default."""

import dataclasses
import json
import logging
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml

import k3jax
from k3jax.checkpoints.conversion import convert
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.errors import UserError
from k3jax.model.lora import Adapted, merged
from k3jax.model.trees import named_leaves, with_leaves
from k3jax.model.weights import project
from k3jax.rl.loss import PolicyLoss, has_signal
from k3jax.rl.run import _with_efforts
from k3jax.rl.samples import RL_DTYPES
from k3jax.training.config import OptimizerConfig, for_a_new_run
from k3jax.training.job import open_job
from k3jax.training.metrics import read_metrics
from k3jax.training.optimizer import UpdateRule, init_optimizer
from k3jax.training.presets import freeze, with_overrides
from k3jax.training.step import TrainState, target_logprobs, train_step
from tests.helpers import ROOT, assert_trees_close, toy_batch, toy_model


def settled(config):
    config = freeze(config)
    own = for_a_new_run(config, config.model).optimizer
    return own.learning_rate, own.warmup_fraction, own.weight_decay, own.balance_experts


@pytest.mark.parametrize(
    ("preset", "overrides", "values"),
    [
        ("tiny", "", (6e-3, 0.01, 0.1, True)),
        ("tiny", "init_from=x", (3e-4, 0.05, 0, False)),
        ("tiny", "rl.tasks=sample:edit", (1e-4, 0.05, 0, False)),
        ("tiny", "init_from=x optimizer.learning_rate=6e-3", (6e-3, 0.05, 0, False)),
        ("tiny", "init_from=x optimizer.balance_experts=true", (3e-4, 0.05, 0, True)),
        ("k3", "init_from=x", (1.1e-5, 0.05, 0, False)),
        ("k3_lora", "init_from=x", (1.1e-4, 0.05, 0, False)),
        ("tiny_chat", "", (6e-3, 0.01, 0.01, True)),
        ("tiny_agent", "", (3e-4, 0.01, 0.01, True)),
    ],
)
def test_only_a_user_or_a_tuning_preset_overrides_the_values_for_tuning(preset, overrides, values):
    config = with_overrides(preset, [each.split("=") for each in overrides.split()])
    assert settled(config) == settled(config.to_dict()) == values


def test_a_value_that_a_script_sets_counts_though_it_equals_the_presets():
    config = k3jax.get_config("tiny")
    config.init_from, config.optimizer.weight_decay = "x", 0.1
    assert settled(config) == (3e-4, 0.05, 0.1, False)
    assert settled({"init_from": "x"}) == (3e-4, 0.05, 0, False)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder with a run, and `tuned/`: five steps from it, which name no optimiser's setting."""
    path = tmp_path_factory.mktemp("tuned")
    shutil.unpack_archive(ROOT / "tests/formats/version-1.zip", path)
    config = k3jax.get_config(path / "run")
    config.update(init_from=path / "run", steps=5, stop_at=None)
    config.data.train, config.rl.groups = path / "play.txt", 3
    config.model.width = 640
    k3jax.train(config, path / "tuned")
    return path


def test_tuning_evaluates_first_keeps_the_routers_biases_and_says_what_it_chose(tuned):
    first, *_, last = read_metrics(tuned / "tuned/metrics.jsonl")
    source = read_metrics(tuned / "run/metrics.jsonl")[-1]
    assert first["step"] == 0 and first["eval_loss"] == pytest.approx(source["eval_loss"], 1e-5)
    assert last["eval_loss"] < first["eval_loss"] + 0.01
    before, after = (named_leaves(k3jax.load(tuned / name)) for name in ("run", "tuned"))
    np.testing.assert_array_equal(*(x["stack.moe.body.router.bias"] for x in (before, after)))
    assert after["head"].dtype == jnp.float32 and np.mean(after["head"] != before["head"]) > 0.9
    log = (tuned / "tuned/train.log").read_text()
    assert "Tuning with learning_rate=0.0003 (default)" in log
    assert "no rl.tasks or rl.prompts: rl.groups." in log and "its own shape: model.width." in log


def test_an_export_in_bfloat16_keeps_a_tuned_runs_small_changes(tuned, tmp_path):
    loaded, rng = k3jax.load(tuned / "tuned"), np.random.default_rng(0)
    base = jax.tree.map(lambda x: np.float32(x.astype("bfloat16")), loaded)
    model = jax.tree.map(lambda x: x * np.float32(1 + 5e-4 * rng.normal(size=x.shape)), base)
    k3jax.save(jax.device_put(model), tmp_path / "export")
    exported = k3jax.load(tmp_path / "export", "float32")
    want, got = (np.asarray(x.head[...]) - base.head[...] for x in (model, exported))
    assert 0.85 < np.vdot(got, want) / np.vdot(want, want) < 1.15


def test_a_tuned_run_as_a_config_leaves_its_defaults_to_be_chosen_anew(tuned):
    config = k3jax.get_config(tuned / "tuned")
    assert yaml.safe_load(yaml.safe_dump(config.to_dict()))["optimizer"]["learning_rate"] == 3e-4
    config.rl.tasks, config.model.width = ["sample:edit"], 16
    assert settled(config)[0] == 1e-4


def test_the_next_run_keeps_its_sources_mode_and_what_that_held_out(tuned, tmp_path):
    shutil.unpack_archive(ROOT / "tests/formats/version-1-lora.zip", tmp_path)

    def manifest(name, source):
        config = freeze({"init_from": source, "data": {"train": tuned / "play.txt"}})
        (tmp_path / name).mkdir()
        with jax.set_mesh(k3jax.make_mesh()):
            open_job(config, RunFolder(tmp_path / name))
        return RunFolder(tmp_path / name).read()

    instruct, same_data = manifest("a", tmp_path / "run"), manifest("b", tuned / "run")
    assert (instruct.thinking, same_data.thinking) == (False, True)
    held_out = [x.config.data.holdout_from for x in (instruct, same_data)]
    assert held_out == ["everywhere", "end"]
    in_rl = freeze({"init_from": tmp_path / "run", "rl": {"tasks": ["sample:edit"]}})
    assert _with_efforts(in_rl, RunFolder(tmp_path / "c"), is_new=True).efforts == ("none",)


def reopen(folder, **changes):
    config = k3jax.get_config(folder)
    config.update_from_flattened_dict(changes)
    with jax.set_mesh(k3jax.make_mesh()):
        open_job(freeze(config), RunFolder(folder))
    return RunFolder(folder).read().config.to_dict()


def test_the_source_is_known_by_its_contents_and_not_by_its_name(tuned, tmp_path, caplog):
    run = shutil.copytree(tuned / "tuned", tmp_path / "tuned")
    other = shutil.copytree(tuned / "run", tmp_path / "other/run")
    shutil.rmtree(other / "checkpoints/8")
    with pytest.raises(UserError, match="does not hold the same"):
        reopen(run, init_from=other)
    assert reopen(run, init_from=tmp_path / "gone/run")["init_from"] == str(tuned / "run")
    moved = shutil.copytree(tuned / "run", tmp_path / "renamed")
    assert reopen(run, init_from=moved)["init_from"] == str(moved)
    shutil.rmtree(moved / "checkpoints/8")
    with caplog.at_level(logging.WARNING):
        reopen(run)
    assert "has changed; the run keeps what it began with" in caplog.text


def test_a_stored_run_resumes_with_the_values_that_it_began_with(tmp_path):
    shutil.unpack_archive(ROOT / "tests/formats/version-1-lora.zip", tmp_path)
    stored = json.loads((tmp_path / "run/run.json").read_text())["config"]
    alone = ("learning_rate", "warmup_fraction", "weight_decay", "balance_experts")
    config = stored | {
        "optimizer": {k: v for k, v in stored["optimizer"].items() if k not in alone}
    }
    with jax.set_mesh(k3jax.make_mesh()):
        job = open_job(freeze(config), RunFolder(tmp_path / "run"))
    added = {"name": "muon", "schedule": "cosine"}  # All that there was, when the run was stored.
    added |= {"mtp_weight": 0.3, "decay_fraction": 0.2, "dpo_beta": 0.1}
    assert dataclasses.asdict(job.config.optimizer) == stored["optimizer"] | added
    assert job.config.data.holdout_from == "end"


def test_in_bfloat16_an_adapters_change_below_the_last_bit_is_kept():
    rng = np.random.default_rng(0)
    x, matrix = (jnp.asarray(rng.normal(size=(256, 256)), jnp.bfloat16) for _ in range(2))
    down, up = (jnp.asarray(0.005 * rng.normal(size=n), jnp.float32) for n in ((256, 8), (8, 256)))
    x64, matrix64, change = np.float64(x), np.float64(matrix), np.float64(down @ up)

    def share_kept(got, want):
        return np.vdot(got, want) / np.vdot(want, want)

    assert share_kept(np.float64((matrix + down @ up).astype(x.dtype)) - matrix64, change) < 0.2
    assert 0.9 < share_kept(np.float64(merged(matrix, down, up)) - matrix64, change) < 1.1
    plain = np.float64(project(x, Adapted(matrix, down, 0 * up)))
    adapted = np.float64(project(x, Adapted(matrix, down, up)))
    assert 0.9 < share_kept(adapted - plain, x64 @ change) < 1.1


def test_a_step_in_which_all_rewards_are_equal_moves_no_weight():
    model, batch = toy_model(layers="M", dense_layers=0), toy_batch()
    logprobs = np.asarray(target_logprobs(model, batch))
    batch = {name: np.zeros(logprobs.shape, dtype) for name, dtype in RL_DTYPES.items()} | batch
    batch["sampler_logprobs"] = logprobs + np.float32(1e-6)  # As the engine's differ.
    before, settings = jax.device_get(model), OptimizerConfig(weight_decay=0.0)

    def after_a_step(advantage):
        batch["advantages"][0] = advantage
        model = jax.device_put(before)
        batches, loss = jax.tree.map(lambda x: x[None], batch), PolicyLoss(-0.2, 0.2, 0.1, 5.0)
        state, rule = TrainState(model, init_optimizer(model)), UpdateRule.of(settings)
        return train_step(state, batches, 3e-3, has_signal(batch), rule=rule, loss_fn=loss)

    state, metrics = after_a_step(0)
    assert metrics["grad_norm"] > 0 and not metrics["skipped"]
    assert_trees_close(state.model, before, 0)
    assert (after_a_step(0.5)[0].model.head[...] != before.head[...]).all()


def test_an_export_in_bfloat16_keeps_a_float32_runs_small_adapters(tmp_path):
    rng = np.random.default_rng(0)
    base = jax.tree.map(lambda x: x.astype("bfloat16").astype(x.dtype), toy_model(layers="M"))
    model = convert(base, dataclasses.replace(base.config, lora_rank=4), "float32")
    ups = {k: x for k, x in named_leaves(model).items() if ".lora." in k and k.endswith(".up")}
    drawn = {k: jnp.asarray(3e-5 * rng.normal(size=x.shape), x.dtype) for k, x in ups.items()}
    model = with_leaves(model, drawn)
    k3jax.save(model, tmp_path / "export")
    exact, exported = (
        convert(model, base.config, "float32"),
        k3jax.load(tmp_path / "export", "float32"),
    )
    names = [name.removesuffix(".up").replace("lora", "body") for name in ups]
    want, got = (
        np.concatenate([np.ravel(named_leaves(x)[k] - named_leaves(base)[k]) for k in names])
        for x in (exact, exported)
    )
    assert 0.85 < np.vdot(got, want) / np.vdot(want, want) < 1.15
