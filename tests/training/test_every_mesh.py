"""Five steps on packed rows give the same numbers on every mesh as on one device."""

import itertools
import math

import jax
import numpy as np
import pytest

import k3jax
from k3jax.training import optimizer
from k3jax.training.metrics import read_metrics
from tests.helpers import assert_trees_close, l2_error, toy_batch
from tests.training.steps import take_steps

SIZES = {"layers": "KMK", "kda_heads": 4, "mla_heads": 4, "experts": 8}
BATCHES = [toy_batch(length=32, seed=seed) for seed in range(5)]
for batch in BATCHES:
    batch["segment_ids"][0] = 1  # One document runs through every piece.


def case(*marks, **settings):
    name = ",".join(f"{key}={value}" for key, value in settings.items())
    return pytest.param(settings, id=name, marks=[getattr(pytest.mark, mark) for mark in marks])


@pytest.fixture(scope="module")
def one_device():
    return take_steps(BATCHES, **SIZES)


@pytest.mark.parametrize(
    "settings",
    [
        case(expert=2, context=2, tensor=2),
        case("slow", "ci", data=2, fsdp=2, tensor=2, accumulation=2, remat="offload,projections"),
        case("slow", data=8, remat="offload"),
        case("slow", fsdp=8),
        case("slow", expert=8, remat="matmuls"),
        case("slow", context=8, remat="matmuls"),
        case("slow", tensor=4),
        case("slow", fsdp=2, expert=2, context=2, remat="sublayer"),
        case("slow", data=2, expert=4, accumulation=1, remat="none"),
        case("slow", context=4, tensor=2, scan_layers=False),
    ],
)
def test_the_loss_the_gradients_and_five_steps(one_device, settings, monkeypatch):
    monkeypatch.setattr(optimizer, "MUON_BYTES", 1000)  # So that large stacks go layer by layer.
    axes = {k: v for k, v in settings.items() if k in k3jax.make_mesh().shape}
    others = {k: v for k, v in settings.items() if k not in axes}
    with jax.set_mesh(k3jax.make_mesh(jax.devices()[: math.prod(axes.values())], **axes)):
        history = take_steps(BATCHES, **SIZES | others)
    # After one step, the optimiser's state is the gradients.
    assert_trees_close(history[0][0].optimizer, one_device[0][0].optimizer, 2e-4)
    assert_trees_close([each[1] for each in history], [each[1] for each in one_device], 1e-4)
    assert_trees_close(history[-1][0].model, one_device[-1][0].model, 1e-3)
    assert np.all([each[1]["max_logit"] > 2 for each in history])  # QK-Clip did act.


@pytest.mark.slow
def test_in_bfloat16_a_mesh_is_no_further_from_float32_than_one_device_is(one_device):
    def error(history):
        got, want = (
            jax.tree.leaves(each[0][0].optimizer.momentum) for each in (history, one_device)
        )
        return l2_error(*(np.concatenate([x.ravel() for x in each]) for each in (got, want)))

    alone = error(take_steps(BATCHES[:1], **SIZES, dtype="bfloat16"))
    with jax.set_mesh(k3jax.make_mesh(expert=2, context=2, tensor=2)):
        assert error(take_steps(BATCHES[:1], **SIZES, dtype="bfloat16")) < 1.5 * alone


AXES = ("data", "fsdp", "expert", "context", "tensor")


@pytest.mark.slow
@pytest.mark.parametrize(
    "axes", [*itertools.combinations(AXES, 1), *itertools.combinations(AXES, 3)], ids="+".join
)
def test_tiny_trains_with_any_axis_at_four_or_any_three_at_two(axes, tmp_path):
    config = k3jax.get_config("tiny")
    config.update_from_flattened_dict({"steps": 2, "data.holdout": 0, "log_every": 1})
    config.mesh.update(dict.fromkeys(axes, 2 if len(axes) == 3 else 4))
    if axes == ("data",):
        config.mesh.fsdp = -1  # Another axis must take the rest of the eight devices.
    k3jax.train(config, tmp_path)
    first, second = (record["loss"] for record in read_metrics(tmp_path / "metrics.jsonl"))
    assert second < first == pytest.approx(np.log(512), abs=0.3)
