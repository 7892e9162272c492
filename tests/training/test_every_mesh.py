"""Five steps on packed rows give the same numbers on every mesh as on one device."""

import math

import jax
import numpy as np
import pytest

import k3jax
from k3jax.training import optimizer
from tests.helpers import assert_trees_close, toy_batch
from tests.training.steps import take_steps

SIZES = {"layers": "KMK", "kda_heads": 4, "mla_heads": 4, "experts": 8}
BATCHES = [toy_batch(length=32, seed=seed) for seed in range(5)]
for batch in BATCHES:
    batch["segment_ids"][0] = 1  # One document runs through every piece.


def case(slow=False, **settings):
    name = ",".join(f"{key}={value}" for key, value in settings.items())
    return pytest.param(settings, id=name, marks=[pytest.mark.slow] * slow)


@pytest.fixture(scope="module")
def one_device():
    return take_steps(BATCHES, **SIZES)


@pytest.mark.parametrize(
    "settings",
    [
        case(expert=8),
        case(context=8),
        case(expert=2, context=2, tensor=2),
        case(data=2, fsdp=2, tensor=2, accumulation=2, remat="offload"),
        case(slow=True, data=8),
        case(slow=True, fsdp=8),
        case(slow=True, tensor=4),
        case(slow=True, fsdp=2, expert=2, context=2),
        case(slow=True, data=2, expert=4, accumulation=1, remat="none"),
        case(slow=True, context=4, tensor=2, scan_layers=False),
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
