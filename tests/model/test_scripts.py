"""What docs/model.md offers to scripts."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import k3jax
from k3jax.errors import UserError
from k3jax.model.model import plain_forward
from k3jax.model.origin import Origin
from k3jax.text.tokenizer import byte_tokenizer
from tests.helpers import ROOT, TOY, assert_trees_close, golden, relative_error, toy_model

TOKENS = np.random.default_rng(0).integers(64, size=(2, 12), dtype=np.int32)


@pytest.mark.parametrize("name", ["k3-text", "kimi-linear"])
def test_hidden_states_are_moonshots_from_ids_or_embeddings_with_padding_anywhere(name):
    model, expected = golden(name)
    every = range(len(model.config.layers))
    embeddings = np.pad(model.embed(expected["input_ids"]), [(0, 0), (3, 0), (0, 0)])
    segment_ids = np.pad(np.ones_like(expected["input_ids"]), [(0, 0), (3, 0)])
    output = model.forward(embeddings=embeddings, segment_ids=segment_ids, layers=every)
    assert relative_error(output.hidden[:, 3:], expected["final_hidden"]) <= 3e-4
    for layer in every:
        assert relative_error(output.layers[layer][:, 3:], expected[f"layer_out.{layer}"]) <= 3e-4
    if size := model.config.residual_block:
        assert relative_error(output.bank[1, :, 3:], expected[f"layer_out.{size - 1}"]) <= 3e-4


def test_log_likelihoods_are_moonshots_for_rows_of_any_lengths(monkeypatch):
    monkeypatch.setattr("k3jax.inference.scoring.TOKENS_AT_ONCE", 32)
    model, expected = golden("k3-text")
    ids, logprobs = expected["input_ids"], np.asarray(jax.nn.log_softmax(expected["logits"]))
    cuts = [(0, 1, 2), (1, 5, 17), (0, 9, 12), (1, 1, 9), (0, 15, 16)]
    got = k3jax.log_likelihood(
        model, [ids[r, :a] for r, a, _ in cuts], [ids[r, a:b] for r, a, b in cuts]
    )
    want = [logprobs[r, range(a - 1, b - 1), ids[r, a:b]].sum() for r, a, b in cuts]
    np.testing.assert_allclose(got, want, atol=2e-3)
    assert k3jax.log_likelihood(model, [[1], [1, 2]], [[], []]).tolist() == [0, 0]
    with pytest.raises(UserError, match="2 prompts but 1 continuations"):
        k3jax.log_likelihood(model, [[1], [2]], [[3]])


def test_the_executor_has_the_plain_loops_logits_and_gradients_whole_and_in_spans():
    model = toy_model(layers="MKMM", residual_block=3, dense_layers=0, moe_every=2)

    def in_spans(model, tokens):
        residual = model.run_layers(model.run_layers(model.embed(tokens), 0, 2), 2)
        return model.logits(model.read_out(residual))

    def results(forward):
        def loss(model):
            logits = forward(model, TOKENS)
            return jnp.sin(logits).sum(), logits

        return jax.jit(jax.grad(loss, has_aux=True))(model)

    want = results(plain_forward)
    assert_trees_close(results(type(model).__call__), want, 1e-4)
    assert_trees_close(results(in_spans), want, 1e-4)


def test_gradients_pass_through_hidden_states_the_bank_and_embeddings_but_not_statistics():
    model = toy_model(layers="MMM", experts=0)

    @jax.jit
    def gradients(model):
        def loss(model, embeddings):
            output = model.forward(embeddings=embeddings, layers=[0, 1])
            return jnp.sin(output.layers[0] * output.layers[1]).sum() + jnp.sin(output.bank).sum()

        return jax.grad(loss, (0, 1))(model, model.embed(TOKENS))

    got = gradients(model)
    assert_trees_close(got, gradients(model.replace(remat="none")), 1e-4)
    assert np.asarray(got[0].stack.dense.body.up[1]).all() and np.asarray(got[1]).all()
    with pytest.raises(UserError, match="have no gradient"):
        peak = jax.grad(lambda x: x.forward(TOKENS).statistics["mla"]["max_logit"].max())
        jax.eval_shape(peak, model)


def test_models_that_differ_in_their_settings_can_be_averaged_but_jit_tells_them_apart():
    model = toy_model()
    other = jax.tree.map(lambda x: 3 * x, model).with_origin(Origin({"config.json": b"{}"}))
    other = other.replace(stop_ids=[5], pad_id=1, dtype="bfloat16", remat="none", kernels="xla")
    average = jax.tree.map(lambda a, b: (a + b) / 2, model, other)
    assert_trees_close(average, jax.tree.map(lambda x: 2 * x, model), 1e-6)
    assert average.config == model.config

    step = jax.jit(lambda model: (model, model.embed(TOKENS)))
    for each in (model, model.replace(stop_ids=[5]), model.with_origin(other.origin), other):
        returned, embeddings = step(each)
        assert (returned.config, returned.origin) == (each.config, each.origin)
        assert embeddings.dtype == each.config.dtype
    with pytest.raises(ValueError):
        jax.tree.map(jnp.add, model, toy_model(routed_scale=2.0))
    with pytest.raises(UserError, match=r"replace takes .* not width"):
        model.replace(width=8)


def test_under_jit_an_id_outside_the_vocabulary_gives_nan_unless_it_is_masked():
    model, loss = toy_model(layers="M"), jax.jit(lambda *both: k3jax.next_token_loss(*both)[0])
    masked = (np.arange(12) < 10) * np.ones_like(TOKENS)

    def loss_with(token=0, target=0, segment_ids=masked, weights=masked):
        tokens, targets = (np.where(masked, TOKENS, x) for x in (token, target))
        arrays = {"targets": targets, "segment_ids": segment_ids, "weights": weights}
        return loss(model, k3jax.Batch(tokens=tokens, **arrays))

    everything = np.ones_like(masked)
    for bad in (-100, -1, 64):
        assert loss_with(bad, bad) == loss_with()
        assert np.isnan(loss_with(target=bad, weights=everything))
        assert np.isnan(loss_with(token=bad, segment_ids=everything, weights=everything))
    with pytest.raises(UserError, match=r"weights are \(2, 1\)"):
        loss_with(weights=masked[:, :1])


@pytest.mark.parametrize("devices", [1, 2])
def test_a_model_on_a_mesh_can_be_closed_over_outside_it(devices):
    with jax.set_mesh(k3jax.make_mesh(jax.devices()[:devices], fsdp=devices)):
        model = toy_model(layers="M")
    want = toy_model(layers="M")(TOKENS)
    assert relative_error(jax.jit(lambda tokens: model(tokens))(TOKENS), want) < 1e-5
    saliency = jax.grad(lambda x: model.forward(embeddings=x).hidden[..., 0].sum())
    assert np.asarray(jax.jit(saliency)(model.embed(TOKENS))).all()
    if devices == 1:
        assert np.asarray(saliency(model.embed(TOKENS))).all()
        assert relative_error(jax.jit(plain_forward)(model, TOKENS), want) < 1e-5


def test_printing_is_short_and_tabulating_leaves_the_model_working():
    model = toy_model(layers="KM", lora_rank=2)
    assert len(str(model).splitlines()) == 8 and "1 x moe" in repr(model)
    table = nnx.tabulate(
        model, TOKENS, TOKENS % 2, console_kwargs={"force_terminal": False, "width": 400}
    )
    assert f"Total Parameters: {sum(x.size for x in jax.tree.leaves(model)):,}" in table
    assert "dt_bias" in table
    assert jax.eval_shape(lambda x: x.forward(TOKENS, layers=[1]), model).hidden.shape[2] == 32


EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/model.md").read_text(), re.S)


def test_the_manuals_examples_run(monkeypatch):
    """As they are written, on a smaller model."""
    small = k3jax.ModelConfig(**TOY | {"vocab_size": 512, "layers": "MMMM", "dense_layers": 0})
    monkeypatch.setattr(k3jax, "ModelConfig", lambda vocab_size: small, raising=False)
    monkeypatch.setattr(k3jax, "load_tokenizer", lambda _: byte_tokenizer(), raising=False)
    exec("\n".join(x for x in EXAMPLES if "set_mesh" not in x and "jvp" not in x), names := {})
    np.testing.assert_allclose(names["same"].hidden, names["out"].hidden, atol=1e-6)
    assert relative_error(names["steered"], names["model"].logits(names["out"].hidden)) > 0.01
    assert names["nats"].shape == (2,) and names["logits"].shape == (2, 10, 512)


def test_the_manuals_second_derivative_is_the_slope_of_the_gradient():
    model = toy_model(layers="KM")
    [example] = (x for x in EXAMPLES if "jvp" in x)
    exec(example, names := {"jax": jax, "k3jax": k3jax, "model": model, "tokens": TOKENS})
    gradient = jax.jit(jax.grad(names["loss"]))
    up = gradient(jax.tree.map(lambda x: x * np.float32(1.001), model))
    down = gradient(jax.tree.map(lambda x: x * np.float32(0.999), model))
    slope = jax.tree.map(lambda a, b: (np.asarray(a) - np.asarray(b)) / 0.002, up, down)
    assert_trees_close(names["curvature"], slope, 3e-2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either tokens or embeddings"),
        ({"tokens": TOKENS, "embeddings": np.zeros((2, 12, 32))}, "either tokens or embeddings"),
        ({"embeddings": np.zeros((2, 12, 31))}, r"\[batch, length, 32\], not \[2, 12, 31\]"),
        ({"tokens": TOKENS, "layers": [3]}, "numbers from 0 to 2"),
        ({"tokens": TOKENS, "layers": 1}, "must be a list"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        toy_model().forward(**arguments)
