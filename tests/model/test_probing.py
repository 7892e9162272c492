"""`k3jax.probe`, against what follows from the activations of Moonshot's code."""

import jax
import numpy as np
import pytest

import k3jax
from tests.helpers import GOLDEN, config_in, golden, tensors_in


def weights_by_hand(name, sources):
    stored, epsilon = tensors_in(GOLDEN / "k3-text"), config_in(GOLDEN / "k3-text")["rms_norm_eps"]
    gain, query = (stored[f"model.{name}_res_{x}.weight"].astype(float) for x in ("norm", "proj"))
    x = np.stack(sources).astype(float)
    scores = np.exp(x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon) @ (gain * query[0]))
    return (scores / scores.sum(0)).mean((1, 2))


@pytest.mark.parametrize("mesh", [{}, {"fsdp": 4, "context": 2}], ids=["one device", "padded"])
def test_residual_weights_and_expert_load(mesh):
    model, expected = golden("k3-text")
    if mesh:
        with jax.set_mesh(k3jax.make_mesh(**mesh)):
            model = k3jax.load(GOLDEN / "k3-text", "float32")
    found = k3jax.probe(model, expected["input_ids"])

    assert list(found.expert_load) == list(range(1, 9))
    for layer, load in found.expert_load.items():
        chosen = expected[f"topk_ids.{layer}"].ravel()
        np.testing.assert_array_equal(load, np.bincount(chosen, minlength=len(load)))

    assert list(found.residual_weights)[:4] == ["0 kda", "0 dense", "1 kda", "1 moe"]
    table = tensors_in(GOLDEN / "k3-text")["model.embed_tokens.weight"]
    after = {layer: expected[f"layer_out.{layer}"] for layer in range(9)}
    bank = [table[expected["input_ids"]], after[3], after[7]]
    wanted = {
        "0 kda": [1, 0, 0, 0],
        "3 mla": np.insert(
            weights_by_hand("layers.3.self_attention", [bank[0], after[2]]), 1, [0, 0]
        ),
        "4 kda": [*weights_by_hand("layers.4.self_attention", bank[:2]), 0, 0],
        "6 kda": np.insert(weights_by_hand("layers.6.self_attention", [*bank[:2], after[5]]), 2, 0),
        "head": weights_by_hand("output_attn", [*bank, after[8]]),
    }
    for name, weights in wanted.items():
        np.testing.assert_allclose(found.residual_weights[name], weights, atol=1e-4, err_msg=name)


def test_plain_residuals_have_no_weights():
    model, expected = golden("kimi-linear")
    found = k3jax.probe(model, expected["input_ids"][:1, :9].tolist())
    assert found.residual_weights == {}
    assert found.expert_load[1].sum() == 9 * model.config.experts_per_token


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([[2**32 + 5]], "outside the model's"),
        ([[1, 2], [3]], "equally long"),
        ([1], "batch, length"),
    ],
)
def test_bad_ids_are_refused(tokens, message):
    with pytest.raises(ValueError, match=message):
        k3jax.probe(golden("k3-text")[0], tokens)
