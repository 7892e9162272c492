"""Whole RL runs of a toy model, started as a user starts them."""

import json
import shutil
import signal
import sys

import jax
import numpy as np
import pytest

import k3jax
from k3jax.agents.tasks import Budgets, Task, write_task
from k3jax.agents.verifiers import Verifier
from k3jax.cli.main import main
from k3jax.text.tokenizer import byte_tokenizer
from k3jax.training.metrics import read_metrics
from tests.agents.doubles import endpoint
from tests.agents.test_judge import judging, scores
from tests.helpers import ROOT, toy_model
from tests.training.test_hosts import free_port
from tests.training.workspace import Workspace, finish, wait_until

pytestmark = pytest.mark.slow

STEPS = 24


def by_digits(first, second, seal):
    """A taste that a model with random weights can learn in a few steps."""
    return scores(*(min(sum(x in "0123456789" for x in text), 10) for text in (first, second)), seal)


@pytest.fixture(scope="module")
def judge():
    with endpoint(judging(by_digits)) as server:
        yield server


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, judge):
    """A domain that is judged, one with a teacher, and a verifier that crashes."""
    workspace = Workspace(tmp_path_factory.mktemp("rl"))
    path, model = workspace.path, toy_model(vocab_size=512, layers="KM")
    k3jax.save(model, path / "student", tokenizer=byte_tokenizer(), dtype="float32")
    model.head[...] = model.head[...] * 3
    k3jax.save(model, path / "teacher", tokenizer=byte_tokenizer(), dtype="float32")
    (path / "bare.py").write_text("def tools(agent):\n    pass\n")
    common = {"objective": "Go.", "budgets": Budgets(tokens=24)}
    write_task(Task(name="", domain="digits", deliverables=(), **common), path / "tasks/judged")
    write_task(Task(name="", domain="copy", **common), path / "tasks/taught")
    always = Verifier("def verify(sandbox):\n    return 1")
    write_task(Task(name="", hidden=always, **common), path / "held_out")
    settings = {
        "steps": STEPS,
        "log_every": 1,
        "init_from": str(path / "student"),
        "data": {"batch_size": 16, "sequence_length": 96, "thinking": False},
        "optimizer": {"learning_rate": 0.02, "momentum": 0.5},
        "eval": {"every": 10},
        "checkpoint": {"every": 4},
        "rl": {
            "tasks": [str(path / "tasks")],
            "eval_tasks": [str(path / "held_out")],
            "harnesses": [f"tools={path}/bare.py:tools"],
            "groups": 4,
            "group_size": 4,
            "judge_url": judge.url,
            "teachers": [f"copy={path}/teacher"],
        },
    }
    workspace.config_file.write_text(f"def get_config():\n    return {settings!r}\n")
    return workspace
