"""The multi-token prediction layer in the trainer, and in checkpoints."""

import jax
import numpy as np
import pytest

import k3jax
from k3jax.checkpoints.loading import Checkpoint
from k3jax.model.trees import named_leaves
from k3jax.model.types import BatchInfo
from k3jax.training.config import OptimizerConfig
from k3jax.training.mtp_loss import mtp_loss
from k3jax.training.new_run import initial_model_config
from k3jax.training.optimizer import UpdateRule, init_optimizer
from k3jax.training.presets import freeze
from k3jax.training.step import TrainState, packed_batch, train_step
from tests.helpers import assert_trees_close, config_in, tensors_in, toy_batch, toy_model
from tests.training.steps import take_steps

SMALL = {"layers": "KM", "mtp": True}


def test_the_loss_is_of_each_documents_tokens_from_its_third_on():
    model, batch = toy_model(**SMALL), toy_batch(rows=3)
    batch["targets"][:, :-1] = batch["tokens"][:, 1:]

    @jax.jit
    def packed(model, arrays):
        batch = packed_batch(arrays)
        return mtp_loss(model, batch, model.forward(batch.tokens, batch.segment_ids).hidden)[0]

    @jax.jit
    def alone(model, tokens):
        hidden = model.forward(tokens[:, :-1]).hidden
        out = model.predict_next(hidden, tokens[:, 1:], BatchInfo())
        return jax.nn.log_softmax(model.logits(out.hidden))[0]

    losses = []
    rows = (batch[name] for name in ("tokens", "targets", "segment_ids"))
    for tokens, targets, ids in zip(*rows, strict=True):
        for own in (ids == each for each in set(ids) - {0}):
            logprobs = np.asarray(alone(model, np.pad(tokens[own], (0, 25 - own.sum()))[None]))
            losses += [-logprobs[t, target] for t, target in enumerate(targets[own][1:])]
    assert float(packed(model, batch)) == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.fixture(scope="module")
def steps():
    return take_steps([toy_batch()] * 3, **SMALL)


def test_a_step_trains_all_of_the_layer(steps):
    assert steps[-1][1]["mtp_loss"] < steps[0][1]["mtp_loss"]
    before, after = named_leaves(toy_model(**SMALL)), named_leaves(steps[-1][0].model)
    own = [name for name in before if name.startswith("mtp.")]
    assert any("router.bias" in name for name in own)
    assert [name for name in own if np.array_equal(before[name], after[name])] == []


def test_parts_that_a_step_does_not_use_do_not_even_decay():
    model = toy_model(layers="M", experts=0, mtp=True, vision_layers=1)
    before, rule = jax.device_get(named_leaves(model)), UpdateRule.of(OptimizerConfig(mtp_weight=0))
    batches = {name: x[None] for name, x in toy_batch(rows=2).items()}
    state, _ = train_step(
        TrainState(jax.tree.map(jax.numpy.copy, model), init_optimizer(model)),
        batches,
        0.1,
        rule=rule,
    )
    moved = {k for k, x in named_leaves(state.model).items() if not np.array_equal(x, before[k])}
    assert "head" in moved and not [name for name in moved if name.startswith(("mtp.", "vision."))]


def test_fine_tuning_can_add_the_layer(tmp_path):
    k3jax.save(plain := toy_model(layers="KM"), tmp_path, dtype="float32")
    settings = {"init_from": str(tmp_path), "model": {"mtp": True}}
    model = Checkpoint(tmp_path).read(initial_model_config(freeze(settings)), "float32")
    assert model.config.mtp and "mtp.join.projection" in named_leaves(model)
    assert_trees_close(model.without_mtp(), plain, 0)
    with pytest.raises(ValueError, match="would not train a new one"):
        initial_model_config(freeze(settings | {"model": {"mtp": True, "lora_rank": 2}}))


@pytest.mark.slow
def test_a_mesh_with_accumulation_agrees(steps):
    with jax.set_mesh(k3jax.make_mesh(jax.devices()[:4], expert=2, context=2)):
        [(_, got)] = take_steps([toy_batch()], accumulation=2, **SMALL)
    assert got["loss"] == pytest.approx(steps[0][1]["loss"], rel=1e-5)
    # A micro-batch counts by its next tokens, which are a few more than its second ones.
    assert got["mtp_loss"] == pytest.approx(steps[0][1]["mtp_loss"], rel=2e-3)


@pytest.mark.parametrize("changes", [{}, {"expert_hidden": 32, "expert_width": 32}])
def test_it_is_exported_as_one_more_layer_and_loaded_again(tmp_path, changes):
    model = toy_model(**SMALL, **changes)
    k3jax.save(model, tmp_path / "model", dtype="float32", packed=bool(changes))
    config = config_in(tmp_path / "model")
    assert config.get("text_config", config)["num_nextn_predict_layers"] == 1
    assert any(x.endswith("layers.2.eh_proj.weight") for x in tensors_in(tmp_path / "model"))
    loaded = k3jax.load(tmp_path / "model", "float32", packed=False)
    assert_trees_close(named_leaves(loaded), named_leaves(model), 0.3 if changes else 0)
    plain = toy_model(layers="KM", **changes)
    assert named_leaves(loaded.without_mtp()).keys() == named_leaves(plain).keys()
