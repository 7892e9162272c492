"""The references are ml_dtypes' small floats, with the Open Compute Project's rule for scales."""

import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import k3jax
from k3jax.checkpoints import mxfp4
from k3jax.model.quantization import as_mxfp4, as_mxfp8, pack
from k3jax.model.trees import named_leaves
from k3jax.model.types import BatchInfo
from pallas_kernels.experts.mxfp4 import Packed, unpack
from tests.helpers import GOLDEN, golden, relative_error, toy_model


def rounded(x, dtype):
    """In groups of 32 along the last axis."""
    groups, facts = np.float64(x).reshape(*x.shape[:-1], -1, 32), ml_dtypes.finfo(dtype)
    largest = np.maximum(np.abs(groups).max(-1, keepdims=True), 1e-30)
    scale = 2 ** (np.floor(np.log2(largest)) - np.floor(np.log2(float(facts.max))))
    small = np.clip(groups / scale, -float(facts.max), float(facts.max)).astype(dtype)
    return (small.astype(np.float64) * scale).reshape(x.shape).astype(np.float32)


def fp4(weights):
    return rounded(np.asarray(weights).astype(jnp.bfloat16).mT, ml_dtypes.float4_e2m1fn).mT


def fp8(x):
    return rounded(x, ml_dtypes.float8_e4m3fn)


def awkward_rows():
    """Sizes from 1e-20 to 1e20, wide ranges within a group, zeros, and every tie."""
    rng = np.random.default_rng(0)
    sized = rng.normal(size=(200, 64)) * 10 ** rng.uniform(-20, 20, (200, 1))
    ranged = rng.normal(size=(50, 64)) * 2 ** rng.uniform(-22, 0, (50, 64))
    ties = np.arange(-128, 128).reshape(4, 64) / 4
    return np.concatenate([sized, ranged, ties, ties / 7, np.zeros((2, 64))]).astype(np.float32)


def test_rounding_agrees_with_the_standard_dtypes():
    x = awkward_rows()
    np.testing.assert_array_equal(jax.jit(as_mxfp8)(x), fp8(x))
    np.testing.assert_array_equal(jax.jit(as_mxfp4)(x.T), fp4(x.T))
    codes, scales = jax.jit(pack)(x.T)
    np.testing.assert_array_equal(
        mxfp4.decode(np.asarray(codes).T, np.asarray(scales).T).T, fp4(x.T)
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_is_not_hidden(bad):
    x = np.ones((2, 32), np.float32)
    x[0, 3] = bad
    assert np.isfinite(jax.jit(as_mxfp4)(x.T)).all(0).tolist() == [False, True]
    assert np.isfinite(jax.jit(as_mxfp8)(x)).all(1).tolist() == [False, True]


def test_the_device_decodes_every_code_and_scale_but_for_subnormal_numbers():
    codes = np.tile(np.arange(256, dtype=np.uint8).reshape(16, 16), (256, 1))
    scales = np.arange(256, dtype=np.uint8).repeat(16)[:, None]
    with np.errstate(over="ignore"):
        want = mxfp4.decode(codes, scales)
    got = np.asarray(jax.jit(unpack, static_argnums=1)(Packed(codes.T, scales.T), jnp.float32)).T
    normal = scales[:, 0] >= 2
    np.testing.assert_array_equal(got[normal], want[normal])
    assert np.abs(got[~normal]).max() < 1e-37


def test_quantised_experts_compute_on_rounded_values_and_pass_gradients_straight_through():
    model = toy_model(expert_width=32, expert_hidden=64, activation="silu", quantize_experts=True)
    experts = jax.tree.map(lambda x: x[0], model.stack.moe.body.experts)
    x = np.random.default_rng(0).normal(size=(9, 32)).astype(np.float32)
    chosen, ones = np.full((9, 1), 2), np.ones((9, 1), np.float32)

    @jax.jit
    def results(experts):
        out, pullback = jax.vjp(lambda experts: experts(x, chosen, ones, BatchInfo()), experts)
        return out, pullback(jnp.ones_like(out))[0]

    out, gradients = results(experts)
    gate, up, down = (fp4(w[...])[2] for w in (experts.gate, experts.up, experts.down))
    hidden = fp8(np.asarray(jax.nn.silu(fp8(x) @ gate) * (fp8(x) @ up)))
    assert relative_error(out, hidden @ down) < 1e-5
    assert relative_error(gradients.down[2], hidden.T @ np.ones((9, 32))) < 1e-5
    assert np.abs(gradients.gate[2]).min() > 0


@pytest.mark.parametrize("sizes", [{}, {"fsdp": 2, "expert": 4}])
def test_packed_experts_give_moonshots_logits(sizes):
    decoded, expected = golden("k3-mxfp4")
    with jax.set_mesh(k3jax.make_mesh(**sizes) if sizes else None):
        model = k3jax.load(GOLDEN / "k3-mxfp4", jnp.float32)
    assert model.config == dataclasses.replace(decoded.config, packed_experts=True)
    size = {
        m: sum(x.nbytes for x in named_leaves(m.stack.moe.body.experts).values())
        for m in (model, decoded)
    }
    assert size[model] == size[decoded] * 4.25 / 32
    np.testing.assert_allclose(model(expected["input_ids"]), expected["logits"], atol=1e-3, rtol=0)
    if not sizes:
        new = k3jax.generate(model, expected["input_ids"].tolist(), 12)
        assert new == expected["greedy_ids"].tolist()
