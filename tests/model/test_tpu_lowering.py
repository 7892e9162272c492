"""The model's kernels, lowered to Mosaic. That checks less than compiling, but needs no libtpu."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest

from k3jax.model.accounting import abstract_model
from k3jax.model.cache import private_cache
from k3jax.model.types import Batch, BatchInfo, Patches
from k3jax.training.presets import freeze

CONFIG = dataclasses.replace(freeze("small").model, layers="KM", vocab_size=1024)


def kernels(function, config, length):
    chip = jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        tokens = jax.ShapeDtypeStruct((2, length), jnp.int32)
        traced = jax.jit(function).trace(abstract_model(config), tokens)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    return set(re.findall(r'kernel_name = "(\w+)"', text))


def test_the_gradient():
    found = kernels(jax.grad(lambda model, tokens: jnp.sum(model(tokens))), CONFIG, 256)
    assert found >= {"kda_forward", "kda_backward", "conv_backward", "norm_backward"}
    assert "attention_backward" in found


def test_sparse_layers_and_the_tower():
    def loss(model, tokens):
        patches = Patches(jnp.zeros((2, 256, 2352), jnp.uint8), jnp.zeros((2, 256, 4), jnp.int32))
        out = model.forward(Batch(tokens=tokens, patches=patches))
        return out.hidden.sum() + out.losses["index_loss"]

    def extend(model, tokens):
        cache, index = private_cache(model.config, 2, 1024)
        return model.extend(cache, tokens, BatchInfo.after_cache(index, jnp.full(2, 512), 512))

    sizes = {"index_heads": 32, "index_head_size": 128, "vision_layers": 1, "vision_head_size": 128}
    config = dataclasses.replace(CONFIG, layers="S", indexer="trained", **sizes)
    found = kernels(jax.grad(loss), config, 256)
    assert found >= {"index_scores", "index_gradients", "mean_attention", "attention_backward"}
    assert kernels(extend, config, 512) >= {"index_scores", "attention_forward"}


@pytest.mark.parametrize(("length", "kda"), [(128, "kda_forward"), (1, "kda_step")])
def test_prefill_and_decode_with_packed_experts(length, kda):
    def extend(model, tokens):
        cache, index = private_cache(model.config, 2, 512)
        return model.extend(
            cache, tokens, BatchInfo.after_cache(index, jnp.full(2, length), length)
        )

    found = kernels(extend, dataclasses.replace(CONFIG, packed_experts=True), length)
    assert found >= {kda, "paged_attention", "packed_matmul"}
