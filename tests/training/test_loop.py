"""Whole runs, started as a user starts them, and stopped as a scheduler stops them."""

import json
import shlex
import shutil
import signal
import sys

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import k3jax
from k3jax.cli.main import main
from k3jax.errors import UserError
from k3jax.model.model import plain_forward
from k3jax.model.trees import named_leaves
from k3jax.training import supervised
from k3jax.training.metrics import read_metrics
from pallas_kernels.experts import reference
from tests.helpers import ROOT, assert_trees_close
from tests.training.workspace import STEPS, Workspace, finish, records, wait_until


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def unbroken(workspace):
    output = finish(workspace.train("unbroken", "--config.profile.steps", "2"))
    return workspace.path / "unbroken", output


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken[0], tmp_path / "copy")


def test_a_run_learns_and_records_it(unbroken):
    run, output = unbroken
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [(r["step"], r["tokens"]) for r in lines] == [(i, 512 * i) for i in range(1, STEPS + 1)]
    assert [r["step"] for r in lines if "eval_loss" in r] == [20, 40, 60]
    assert lines[0]["loss"] > 6
    assert lines[-1]["loss"] < 3.2
    assert f"Held-out loss: {lines[-1]['eval_loss']:.4f}" in output
    assert "Kernels: KDA xla, MLA xla" in (run / "train.log").read_text()
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["56", "60"]
    assert list((run / "tensorboard").glob("plugins/profile/*/*.xplane.pb"))
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    for name in ("loss", "grad_norm", "expert_load_max", "max_logit", "tokens_per_second"):
        np.testing.assert_allclose(
            [e.value for e in board.Scalars(name)], [r[name] for r in lines], 1e-6
        )


def test_the_loaded_model_has_the_held_out_loss_that_was_reported(workspace, unbroken):
    model, tokenizer = k3jax.load(unbroken[0], jnp.float32), k3jax.load_tokenizer(unbroken[0])
    ids = [*tokenizer.encode((workspace.path / "eval.txt").read_text().strip("\n") + "\n"), 257]
    inputs, targets = (np.pad(x, (0, -len(x) % 32)).reshape(-1, 32) for x in (ids[:-1], ids[1:]))
    logits = np.asarray(model(inputs), np.float64)
    losses = (
        np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, targets[..., None], -1)[..., 0]
    )
    assert losses.ravel()[: len(ids) - 1].mean() == pytest.approx(
        records(unbroken[0])[-1]["eval_loss"], abs=1e-5
    )

    assert k3jax.load(unbroken[0]).head.dtype == jnp.float32  # The run's own.
    rounded, name = named_leaves(k3jax.load(unbroken[0], "bfloat16")), "stack.moe.body.router.bias"
    assert rounded["head"].dtype == jnp.bfloat16
    assert np.asarray(rounded[name]).any()
    np.testing.assert_array_equal(rounded[name], named_leaves(model)[name])


def evaluated(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_eval_gives_the_held_out_loss_and_counts_bytes(workspace, unbroken, capsys):
    held_out = workspace.path / "eval.txt"
    got, size = (
        evaluated(capsys, unbroken[0], "--data", held_out),
        len(held_out.read_bytes().strip(b"\n")),
    )
    assert got["loss"] == pytest.approx(records(unbroken[0])[-1]["eval_loss"], abs=1e-5)
    # The first byte is no target. The last newline is, and so is [EOS], which has no bytes.
    assert (got["step"], got["context"], got["tokens"], got["bytes"]) == (STEPS, 32, size + 1, size)
    assert got["perplexity"] == pytest.approx(np.exp(got["loss"]))
    assert got["bits_per_byte"] == pytest.approx(got["loss"] * (size + 1) / size / np.log(2))


def test_epochs_end_a_run_and_its_kept_and_best_checkpoints_can_be_used(
    workspace, tmp_path, monkeypatch, capsys
):
    scores = iter([5.0, 3.0, 4.0, 3.0, 4.5, 4.0, 6.0, 9.0, 9.0, 9.0])
    monkeypatch.setattr(supervised, "held_out_loss", lambda *_: {"eval_loss": next(scores)})
    (tmp_path / "a.txt").write_text("x" * (32 * 8 * 7 - 1))  # With a newline and [EOS], 56 rows.
    run, data = tmp_path / "run", {"data.train": str(tmp_path / "a.txt"), "eval.every": 1}

    def kept(**changes):
        k3jax.train(workspace.config(**data, **{"checkpoint.keep": 1}, **changes), run)
        return sorted(int(path.name) for path in (run / "checkpoints").iterdir())

    assert kept(epochs=2, **{"checkpoint.keep_every": 3, "checkpoint.keep_best": True}) == [
        2,
        3,
        6,
        7,
    ]
    assert records(run)[-1]["learning_rate"] == pytest.approx(0.001)
    assert kept(epochs=2.1) == [2, 3, 6, 8]
    with pytest.raises(UserError, match="epochs=1 ends at step 4; raise epochs"):
        kept(epochs=1)

    best, latest = (np.asarray(k3jax.load(run, step=x).head[...]) for x in (2, 8))
    assert main(["export", str(run), str(tmp_path / "out"), "--step=best", "--format=float32"]) == 0
    tuning = {
        "init_from": str(run),
        "init_step": "best",
        "steps": 1,
        "optimizer.learning_rate": 0.0,
    }
    tuning |= {"optimizer.weight_decay": 0.1, "optimizer.balance_experts": True}
    tuned = k3jax.train(workspace.config(**data, **tuning), tmp_path / "tuned").model
    for model in (k3jax.load(tmp_path / "out"), tuned):
        assert np.array_equal(model.head[...], best) and not np.array_equal(best, latest)
    with pytest.raises(UserError, match="has kept no best checkpoint"):
        k3jax.load(tmp_path / "tuned", step="best")


def test_a_stage_mixes_in_other_data_and_keeps_the_optimisers_state(workspace, copy, tmp_path):
    (tmp_path / "x.txt").write_text("xq" * 3000)
    shutil.rmtree(copy / "checkpoints/60")  # A step back.
    keys = {"data.train": [workspace.config().data.train, tmp_path / "x.txt"], "stage": 1}
    keys |= {"data.weights": [3, 1], "data.eval": None, "optimizer.schedule": "constant"}
    k3jax.train(workspace.config(**keys), copy)
    *_, last = lines = records(copy)
    assert [x["step"] for x in lines] == list(range(1, STEPS + 1))
    assert last["learning_rate"] == pytest.approx(0.01) and last["tokens/x"] == pytest.approx(
        512, abs=16
    )
    own, other = (x for name, x in last.items() if name.startswith("eval_loss/"))
    assert own < other and last["eval_loss"] == pytest.approx(0.75 * own + 0.25 * other)
    assert "Source x: 25.0% of the tokens" in (copy / "train.log").read_text()
    stored = ocp.load_checkpointables(copy / "checkpoints/60", {"optimizer": None})
    assert stored["optimizer"]["updates"] == STEPS


def test_the_printed_command_generates_more(workspace, unbroken):
    command = shlex.split(unbroken[1].splitlines()[-1])
    output = finish(workspace.start(*command, "--max_new_tokens=200", "--seed=1"))
    assert output.startswith("Your text")
    assert len(output) > len("Your text\n")


def test_a_run_that_is_killed_again_and_again_equals_an_unbroken_one(workspace, unbroken):
    run = workspace.path / "broken"

    def step():
        return len(records(run))

    moments = [
        lambda: (run / "tokens").exists(),
        lambda: step() >= 10 and any((run / "checkpoints").glob("*tmp*")),  # In mid-save.
        lambda: step() >= 23,
    ]
    for moment in moments:
        process = workspace.train("broken")
        wait_until(moment, process)
        process.kill()
        finish(process, -signal.SIGKILL)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2')

    process = workspace.train("broken", "--config.checkpoint.every=0")
    wait_until(lambda: step() >= 33, process)
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(UserError, match="Another trainer is running"):
        k3jax.train(workspace.config(), run)
    process.terminate()
    process.send_signal(signal.SIGCONT)
    finish(process, 143)
    stopped = step()
    assert stopped < STEPS

    assert f"Resuming from step {stopped}." in finish(workspace.train("broken"))
    assert records(run) == records(unbroken[0])
    assert_trees_close(k3jax.load(run, jnp.float32), k3jax.load(unbroken[0], jnp.float32), 0)
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("loss")] == list(range(1, STEPS + 1))


def test_a_moved_run_resumes_on_another_mesh_without_its_raw_data(
    workspace, unbroken, copy, capsys
):
    shutil.rmtree(copy / "checkpoints" / "60")
    data = workspace.path / "train.jsonl"
    data.rename(data.with_suffix(".away"))
    try:
        result = k3jax.train(workspace.config(**{"mesh.fsdp": 4}), copy)
    finally:
        data.with_suffix(".away").rename(data)
    assert "has changed or gone" in capsys.readouterr().err
    assert_trees_close(records(copy), records(unbroken[0]), 1e-4)
    assert result.eval_loss == records(copy)[-1]["eval_loss"]


@pytest.mark.slow
@pytest.mark.ci
def test_a_run_goes_on_with_longer_rows_on_another_mesh(workspace, copy):
    longer = {"data.sequence_length": 125, "data.batch_size": 4, "mesh.context": 4}
    with pytest.raises(UserError, match="raise steps"):
        k3jax.train(workspace.config(**longer), copy)
    for _ in range(2):  # The second time, there is nothing to do.
        k3jax.train(workspace.config(**longer, steps=2 * STEPS, stop_at=STEPS + 2), copy)
    *_, before, _, after = records(copy)
    assert after["tokens"] == before["tokens"] + 2 * 4 * 125
    assert after["eval_loss"] == pytest.approx(before["eval_loss"], abs=0.2)
    assert (copy / "checkpoints" / str(STEPS + 2)).exists()


def test_non_finite_steps_are_skipped_and_end_the_run_if_they_persist(
    workspace, unbroken, tmp_path, monkeypatch
):
    batches = supervised.training_batches
    poisoned = lambda *args: (b | {"weights": b["weights"] * np.nan} for b in batches(*args))  # noqa: E731
    monkeypatch.setattr(supervised, "training_batches", poisoned)
    with pytest.raises(UserError, match="diverged"):
        k3jax.train(workspace.config(**{"mesh.fsdp": 4, "init_from": unbroken[0]}), tmp_path)
    assert [record["loss"] for record in records(tmp_path)[1:]] == [None] * 10
    assert_trees_close(k3jax.load(tmp_path, jnp.float32), k3jax.load(unbroken[0], jnp.float32), 0)


def matmul_flops(jaxpr):
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "ragged_dot_general"):
            total += 2 * equation.outvars[0].aval.size * contracted_size(equation)
        inner = jax.extend.core.jaxprs_in_params(equation.params)
        total += equation.params.get("length", 1) * sum(map(matmul_flops, inner))
    return total


def contracted_size(equation):
    numbers = equation.params.get("dimension_numbers")
    (axes, _), _ = numbers or equation.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return np.prod([equation.invars[0].aval.shape[axis] for axis in axes])


def test_mfu_counts_the_matmuls_that_the_plain_model_makes(workspace, copy, monkeypatch):
    monkeypatch.setattr(supervised, "peak_flops", {"cpu": 1e9}.get)
    shutil.rmtree(copy / "checkpoints" / "60")
    k3jax.train(workspace.config(**{"mesh.fsdp": 4}), copy)
    model = k3jax.load(copy, kernels="reference")
    # Our reference multiplies each row by every expert, and JAX's by the row's own.
    monkeypatch.setattr(reference, "multiply", jax.lax.ragged_dot)
    short, long = (
        matmul_flops(jax.make_jaxpr(plain_forward)(model, np.zeros((1, n), int)).jaxpr) / n
        for n in (32, 64)
    )
    forward = short - (long - short) / 2  # Half of all pairs of tokens are masked.
    forward += 2 * 3 * 2 * 16 * 16  # With no matmul, KDA reads 2 heads' states twice, and writes.
    last = read_metrics(copy / "metrics.jsonl")[-1]
    # The norms' scales and the convolutions are parameters too, and make no matmul.
    assert 1 <= last["mfu"] / (3 * forward * last["tokens_per_second"] / 8e9) < 1.04


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("model.width=64", "model.width=32 (not 64)"),
        ("seed=1", "seed=0 (not 1)"),
        ("data.batch_size=8", "data.batch_size=16 (not 8)"),
        ("data.train=other.txt", "data.train="),
        ("optimizer.learning_rate=0.5", "learning_rate=0.01 (not 0.5)"),
        ("steps=10", "already at step 60"),
    ],
)
def test_a_config_that_contradicts_the_folder_is_refused(workspace, copy, capsys, option, message):
    def contents():
        return {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}

    before = contents()
    assert (
        main(
            [
                "train",
                f"--config={workspace.config_file}",
                f"--workdir={copy}",
                f"--config.{option}",
            ]
        )
        == 1
    )
    assert message in capsys.readouterr().err
    assert contents() == before


def test_a_full_disk_ends_the_run_in_a_sentence_and_keeps_the_last_checkpoint(workspace, copy):
    shutil.rmtree(copy / "checkpoints" / "60")
    shutil.rmtree(copy / "tensorboard")
    train = [sys.executable, ROOT / "train.py", f"--config={copy}", "--config.checkpoint.every=1"]
    # 64 blocks hold the metrics but not the weights.
    output = finish(workspace.start("sh", "-c", 'ulimit -f 64; exec "$@"', "sh", *train), 1)
    assert "resumes from step 56" in output.splitlines()[-1]
    assert records(copy)[-1]["step"] == 58


def test_a_damaged_checkpoint_or_a_newer_format_is_explained(copy):
    shutil.rmtree(copy / "checkpoints" / "60" / "model")
    with pytest.raises(UserError, match="cannot be read"):
        k3jax.load(copy)
    (copy / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="upgrade k3jax"):
        k3jax.load(copy)


@pytest.mark.slow
def test_shakespeare_char_beats_nanogpt(outside_data, tmp_path):
    text = (outside_data / "data" / "tinyshakespeare.txt").read_text()
    config = k3jax.get_config("shakespeare_char")
    config.data.train, config.data.eval = tmp_path / "train.txt", tmp_path / "eval.txt"
    config.data.train.write_text(text[:1_003_854])
    config.data.eval.write_text(text[1_003_854:])
    assert k3jax.train(config, tmp_path / "run").eval_loss <= 1.70


def test_a_restart_finds_its_compiled_step_in_the_run_folder(workspace, monkeypatch):
    monkeypatch.delitem(workspace.environment, "JAX_COMPILATION_CACHE_DIR")
    options = ["--config.steps=3", "--config.model.layers=M", "--config.checkpoint.every=2"]
    finish(workspace.train("cached", *options))
    shutil.rmtree(workspace.path / "cached" / "checkpoints" / "3")
    output = finish(workspace.train("cached", *options, JAX_LOG_COMPILES="1"))
    assert "Persistent compilation cache hit for 'jit_train_step'" in output
    assert "cpu_aot_loader" not in output
