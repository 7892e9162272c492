import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

import k3jax
from k3jax.errors import UserError
from tests.helpers import GOLDEN, TOY, assert_trees_close, golden, toy_model


def test_a_free_axis_takes_the_devices_that_are_left():
    assert dict(k3jax.make_mesh(fsdp=2).shape) == {
        "data": 4,
        "fsdp": 2,
        "expert": 1,
        "context": 1,
        "tensor": 1,
    }
    assert k3jax.make_mesh(fsdp=-1).shape["fsdp"] == 8


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"fsdp": 3}, "must divide 8"),
        ({"data": 2}, "product must be 8"),
        ({"data": 0}, "at least 1"),
    ],
)
def test_a_mesh_that_does_not_fit_the_devices_is_refused(sizes, message):
    with pytest.raises(UserError, match=message):
        k3jax.make_mesh(**sizes)


def test_weights_are_born_sharded_and_equal_on_every_mesh():
    config = k3jax.ModelConfig(**TOY | {"layers": "M", "dense_layers": 0})
    with jax.set_mesh(k3jax.make_mesh(expert=2, context=2, tensor=2)):
        model = k3jax.create_model(config)
    for weight in (model.embedding, model.stack.mla.body.query, model.stack.moe.body.experts.down):
        assert weight[...].addressable_shards[0].data.size * 8 == weight[...].size
    assert_trees_close(model, k3jax.create_model(config), 1e-6)


def test_slices_meet_only_along_data():
    pytest.importorskip("libtpu", reason="the TPU compiler is not installed")
    devices = topologies.get_topology_desc("v5p:2x2x2", "tpu", num_slices=2).devices
    for sizes in ({"fsdp": -1, "expert": 2}, {"tensor": 4}):
        grid = k3jax.make_mesh(devices, **sizes).devices
        assert [{device.slice_index for device in half.flat} for half in np.split(grid, 2)] == [
            {0},
            {1},
        ]
    with pytest.raises(UserError, match=r"Only mesh\.data can span the 2 slices"):
        k3jax.make_mesh(devices, fsdp=16)
    with pytest.raises(UserError, match="a multiple of 2, not 1"):
        k3jax.make_mesh(devices, data=1, fsdp=-1)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"tensor": 4}, "model.kda_heads is 2. Make it 2"), ({"expert": 8}, "model.experts is 4")],
)
def test_a_mesh_that_does_not_divide_the_model_is_refused(sizes, message):
    with jax.set_mesh(k3jax.make_mesh(**sizes)), pytest.raises(UserError, match=message):
        k3jax.create_model(k3jax.ModelConfig(**TOY))


def test_a_sharded_model_takes_any_number_of_rows_inside_its_mesh_or_out():
    _, expected = golden("k3-text")
    with jax.set_mesh(k3jax.make_mesh(fsdp=2, expert=2, context=2)):
        model = k3jax.load(GOLDEN / "k3-text", jnp.float32)
        inside = model(expected["input_ids"][:1], np.ones((1, 137), int))
    assert model.head[...].addressable_shards[0].data.shape == (4, 96)
    outside = jax.jit(lambda model, ids: model(ids))(model, expected["input_ids"])
    np.testing.assert_allclose(inside, expected["logits"][:1], atol=1e-3, rtol=0)
    np.testing.assert_allclose(outside, expected["logits"], atol=1e-3, rtol=0)
    assert k3jax.generate(model, expected["input_ids"], 12) == expected["greedy_ids"].tolist()


@pytest.mark.slow
@pytest.mark.ci
def test_logits_and_decoding_with_the_heads_split():
    ids = np.random.default_rng(0).integers(64, size=(2, 9))
    whole = toy_model()
    with jax.set_mesh(k3jax.make_mesh(jax.devices()[:4], context=2, tensor=2)):
        split = toy_model()
    logits = np.asarray(whole(ids))
    np.testing.assert_allclose(split(ids), logits, atol=1e-4)
    prompts = [ids[0, :4], ids[1]]
    assert k3jax.generate(split, prompts, 5) == k3jax.generate(whole, prompts, 5)
