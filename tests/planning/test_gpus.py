"""`k3jax plan` for GPUs, on paper. tests/whole_programs has what needs their compiler."""

import json

import pytest

from k3jax.cli.main import main
from k3jax.planning import gpus


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--topology=h100:2x4", "as in h100:16"),
        ("--topology=b200:8", "h100, h200, a100, l4"),
        ("--topology=h100:12", "whole hosts of 8"),
        ("--topology=h100:8 --slices=2", "--slices is for TPUs"),
        ("--topology=l4:1", "pip install jax-cuda13-plugin=="),
    ],
)
def test_bad_input_is_explained(capsys, monkeypatch, options, message):
    monkeypatch.setattr(gpus, "has_cuda_compiler", lambda: False)
    assert main(["plan", "--config=small", *options.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("gpu", "count"), [("h100", 2), ("h200", 1), ("a100", 2), ("l4", 8)])
def test_the_fewest_gpus_that_can_hold_kimi_linears_92_gib_are_found(capsys, gpu, count):
    options = ["--config=kimi_linear", "--serve", f"--topology={gpu}", "--nocompile", "--json"]
    assert main(["plan", *options]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["topology"] == f"{gpu}:{count}"
    assert f"experts {'hopper' if gpu[0] == 'h' else 'gpu'}" in plan["kernels"]
    # A kernel that updates the states in place is not charged for all the slots and layers.
    assert gpu != "h100" or plan["decoding"][0]["ms_per_token"] < 2


def test_a_plan_counts_on_only_the_share_of_a_gpu_that_jax_takes(capsys, monkeypatch):
    def limit():
        assert main(["plan", "--config=small", "--topology=h100:1", "--nocompile", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["memory_limit"]

    usual = limit()
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.9")
    assert limit() / usual == pytest.approx(0.9 / 0.75)
