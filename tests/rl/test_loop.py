"""Whole RL runs of a toy model, started as a user starts them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from scipy.special import softmax

import k3jax
from benchmarks.serving.routers import free_port
from k3jax.agents.tasks import Budgets, Task, write_task
from k3jax.agents.verifiers import Verifier
from k3jax.text.tokenizer import byte_tokenizer
from k3jax.training.metrics import read_metrics
from tests.agents.doubles import endpoint
from tests.agents.test_judge import judging, scores
from tests.helpers import ROOT, toy_model
from tests.training.workspace import Workspace, finish, wait_until

pytestmark = pytest.mark.slow

STEPS = 24


def share_of_a(text):
    return text.count("a") / max(len(text), 1)


def by_share_of_a(first, second, seal):
    return scores(10 * share_of_a(first), 10 * share_of_a(second), seal)


def babbler(lead):
    """It writes a or b, whatever came before, with a's logit ahead by `lead`, and seldom stops.

    Among all 512 ids, a few hundred episodes would be too few to learn from.
    """
    model, wanted = toy_model(vocab_size=512, layers="KM"), np.full(512, -14.0)
    wanted[[ord("a"), ord("b"), byte_tokenizer().turn_end_id]] = lead / 2, -lead / 2, -3
    model.embedding[...] = 1 + 0.1 * model.embedding[...]
    head, logits = np.asarray(model.head[...]), np.asarray(model([range(64)]))[0, 32:].mean(0)
    hidden = np.linalg.lstsq(head.T, logits)[0]
    model.head[...] += np.outer(hidden / (hidden @ hidden), wanted - logits).astype(np.float32)
    return model


@pytest.fixture(scope="module")
def judge():
    with endpoint(judging(by_share_of_a)) as server:
        yield server


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, judge):
    workspace = Workspace(tmp_path_factory.mktemp("rl"))
    path = workspace.path
    for name, lead in {"student": 0, "teacher": 2}.items():
        k3jax.save(babbler(lead), path / name, tokenizer=byte_tokenizer(), dtype="float32")
    (path / "bare.py").write_text("def tools(agent):\n    pass\n")
    common = {"name": "", "objective": "Go.", "budgets": Budgets(tokens=200)}
    write_task(Task(domain="letters", **common), path / "tasks/judged")
    write_task(Task(domain="copy", **common), path / "tasks/taught")
    always = Verifier("def verify(sandbox):\n    return 1")
    write_task(Task(hidden=always, **common), path / "held_out")
    settings = {
        "steps": STEPS,
        "log_every": 1,
        "init_from": str(path / "student"),
        "data": {"batch_size": 16, "sequence_length": 96, "thinking": False},
        "optimizer": {"learning_rate": 0.005, "momentum": 0.5},
        "eval": {"every": 10},
        "checkpoint": {"every": 4},
        "rl": {
            "tasks": [str(path / "tasks/judged")],
            "eval_tasks": [str(path / "held_out")],
            "harnesses": [f"tools={path}/bare.py:tools"],
            "groups": 4,
            "group_size": 4,
            "judge_url": judge.url,
        },
    }
    workspace.config_file.write_text(f"def get_config():\n    return {settings!r}\n")
    return workspace


def train(workspace, name, *settings):
    """On one mesh, so that the runs share their compiled programs."""
    flags = [f"--config.{x}" for x in ("mesh.expert=2", "accumulation_steps=2", *settings)]
    return workspace.train(name, *flags, JAX_NUM_CPU_DEVICES="2")


def check_every_group_was_trained_once(run, steps):
    groups, records = read_metrics(run / "groups.jsonl"), read_metrics(run / "metrics.jsonl")
    assert [x["step"] for x in records] == list(range(steps + 1))
    numbers, paused = sorted(x["group"] for x in groups), records[-1]["paused_groups"]
    assert len(set(numbers)) == len(numbers) and numbers[-1] < len(numbers) + paused
    assert sum(x["episodes"] for x in records[1:]) == 4 * len(numbers)
    assert any(x["paused_groups"] for x in records[1:])
    assert 0 < max(x.get("logprob_gap", 0) for x in records) < 1e-3
    return records


def mean_of(name, records):
    return np.mean([x[name] for x in records])


@pytest.mark.ci
def test_a_killed_run_resumes_with_no_group_lost_or_repeated_and_learns(workspace, judge):
    judge.requests.clear()
    run = workspace.path / "killed"
    process = train(workspace, "killed")
    wait_until(lambda: (run / "checkpoints/4").exists(), process)
    wait_until(lambda: len(read_metrics(run / "metrics.jsonl")) > 6, process)
    process.kill()
    process.communicate()
    typical = (run / "typical.json").read_text()

    output = finish(train(workspace, "killed"))
    assert "Resuming from step" in output and "Held-out success: 100.0%" in output
    records = check_every_group_was_trained_once(run, STEPS)
    assert [x["step"] for x in records if "eval_success" in x] == [0, 10, 20, 24]
    assert (run / "typical.json").read_text() == typical
    asked = [json.loads(x["messages"][1]["content"]) for x in judge.requests]
    shares = [share_of_a(x["first"]) for x in asked if x.get("first")]
    assert np.mean(shares[:30]) < 0.65 and np.mean(shares[-30:]) > 0.85


def test_distillation_draws_a_lora_student_to_its_teacher(workspace):
    path = workspace.path
    config = workspace.config(**{"model.lora_rank": 8, "data.thinking": True, "steps": 20})
    config.data.sequence_length = 448
    config.mesh.update(fsdp=2, context=2, tensor=2)
    config.rl.update(tasks=[f"{path}/tasks/taught"], judge_url=None, efforts=["low", "high"])
    config.rl.teachers = [f"copy/low={path}/teacher", f"{path}/teacher"]
    k3jax.train(config, path / "taught")
    records = check_every_group_was_trained_once(path / "taught", 20)
    assert mean_of("teacher_kl", records[-5:]) < 0.5 * records[1]["teacher_kl"]


def test_a_student_that_is_its_own_teacher_has_nothing_to_learn(workspace):
    path = workspace.path
    finish(train(workspace, "own", "stop_at=1", "rl.teachers=student"))
    record = read_metrics(path / "own/metrics.jsonl")[-1]
    assert abs(record["teacher_kl"]) < 1e-5 and record["grad_norm"] < 1e-4


def test_an_effort_budget_makes_episodes_shorter(workspace):
    path = workspace.path
    write_task(
        Task(name="", objective="Go.", hidden=Verifier("verify = lambda _: 1")), path / "easy"
    )
    finish(train(workspace, "brief", "rl.tasks=easy", "rl.effort_limits=0.7"))
    records = read_metrics(path / "brief/metrics.jsonl")[1:]
    assert records[0]["over_budget"] > 0.5 > records[-1]["over_budget"]
    assert records[-1]["episode_tokens"] < 0.7 * records[0]["episode_tokens"]
    assert {x for row in read_metrics(path / "brief/groups.jsonl") for x in row["rewards"]} == {
        1,
        -1,
    }


def test_a_run_whose_verifier_always_crashes_stops_and_says_so(workspace):
    path = workspace.path
    write_task(Task(name="", objective="Go.", hidden=Verifier("1 / 0")), path / "broken")
    output = finish(train(workspace, "no", "rl.tasks=broken", "rl.verbosity_limit=none"), 1)
    assert "broken/hidden.py, line 1" in output.splitlines()[-1]


def test_two_processes_train_together_and_stop_together(workspace):
    def launch():
        flags = [f"--coordinator_address=127.0.0.1:{free_port()}", "--num_processes=2"]
        flags += [
            "--config.mesh.expert=2",
            "--config.rl.tasks=tasks",
            "--config.rl.teachers=copy=teacher",
        ]
        # On CPUs only process 0 finds its program in the cache, and the pair can then hang.
        variables = {"JAX_NUM_CPU_DEVICES": "2"}
        return [workspace.train("pair", *flags, f"--process_id={n}", **variables) for n in (0, 1)]

    run, started = workspace.path / "pair", launch()
    try:
        wait_until(lambda: len(read_metrics(run / "metrics.jsonl")) > 2, started[0])
        started[1].terminate()
        assert "Stopping at step" in "".join(finish(process, 143) for process in started)
        started = launch()
        assert "Resuming from step" in "".join(map(finish, started))
    finally:
        for process in started:
            process.kill()
    check_every_group_was_trained_once(run, STEPS)


def test_on_prompts_a_kl_penalty_holds_the_policy_at_its_optimum_across_a_resumption(workspace):
    """With one token to a reply, the optimum is the first policy times exp(reward / kl_weight)."""
    path = workspace.path
    (path / "go.jsonl").write_text('{"prompt": "Go.", "bad": "a"}')
    (path / "mine.py").write_text("reward = lambda reply, record: 2 * (reply != record['bad'])")
    config = workspace.config(steps=60, stop_at=30, init_from=f"{path}/teacher")
    config.rl.update(tasks=[], eval_tasks=[], judge_url=None, harnesses=["random"], group_size=8)
    config.rl.update(prompts=f"{path}/go.jsonl", reward=f"{path}/mine.py:reward", max_tokens=1)
    config.rl.update(temperature=0.9, kl_weight=1.0, finished_fraction=1.0)
    config.optimizer.learning_rate, config.data.batch_size = 0.003, 32
    k3jax.train(config, path / "held")
    config.stop_at = None
    last = k3jax.train(config, path / "held").model

    prompt = byte_tokenizer().encode_chat([{"role": "user", "content": "Go."}], thinking=False)
    first, now = (softmax(x([prompt])[0, -1] / 0.9) for x in (k3jax.load(path / "teacher"), last))
    best = first * np.exp(2 * 7 / 8 * (np.arange(512) != ord("a")))  # Less its own share of a mean.
    assert first[ord("a")] > 0.8
    assert now[ord("a")] == pytest.approx(best[ord("a")] / best.sum(), abs=0.1)
    records = read_metrics(path / "held/metrics.jsonl")
    assert abs(records[0]["kl"]) < 1e-4 and mean_of("kl", records[30:]) > 0.1
    assert 0 < max(x["logprob_gap"] for x in records) < 1e-3


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("preset", ["tiny_agent", "tiny_parity"])
def test_a_preset_gains_twenty_points(tmp_path, preset, seed):
    command = [sys.executable, ROOT / "train.py", f"--config={preset}", f"--config.seed={seed}"]
    subprocess.run(command, cwd=tmp_path, check=True)
    records = read_metrics(tmp_path / f"runs/{preset}/metrics.jsonl")
    assert records[-1]["eval_success"] >= records[0]["eval_success"] + 0.2
    assert max(x.get("logprob_gap", 0) for x in records) < 1e-3
