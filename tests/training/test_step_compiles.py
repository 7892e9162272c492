"""The whole training step, compiled for TPUs that are not here."""

import dataclasses
import re

import jax
import pytest

import k3jax
from k3jax.model.accounting import describe_kernels
from k3jax.training.compiling import lower_step
from k3jax.training.presets import freeze
from tests.helpers import OLD_TOPOLOGIES, TOY, tpu_devices

pytestmark = pytest.mark.slow  # Each takes about three minutes on two cores.

HBM_BYTES = {"v5e": 16e9, "v6e": 32e9}


def compile_step(preset, devices):
    config = freeze(preset)
    model = dataclasses.replace(config.model, vocab_size=config.data.vocab_size)
    with jax.set_mesh(k3jax.make_mesh(devices, **dataclasses.asdict(config.mesh))):
        return lower_step(config, model).compile()


@pytest.mark.parametrize(("chip", "count"), [("v5e", 1), ("v6e", 1), ("v5e", 4)])
def test_small_holds_our_kernels_and_fits(chip, count):
    compiled = compile_step("small", tpu_devices(chip)[:count])
    kernels = " ".join(re.findall(r'%(\S+) = .*"tpu_custom_call"', compiled.as_text()))
    for name in (
        "kda_forward",
        "kda_backward",
        "attention_forward",
        "attention_backward",
        "gmm",
        "tgmm",
    ):
        assert re.search(f"(?<![a-z]){name}", kernels), name
    memory = compiled.memory_analysis()
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    total = memory.argument_size_in_bytes + memory.temp_size_in_bytes + outputs
    print(f"{total / 1e9:.1f} GB on each of {count} {chip}")
    assert total < 0.9 * HBM_BYTES[chip]


@pytest.mark.parametrize("chip", OLD_TOPOLOGIES)
def test_an_old_tpu_falls_back_and_says_why(chip):
    model = TOY | {"kda_head_size": 128, "dtype": "bfloat16"}
    devices = tpu_devices(chip)[:1]
    text = compile_step({"model": model, "data": {"batch_size": 2}}, devices).as_text()
    assert not re.search(r"%\S*(kda|conv|norm)_forward", text)
    with jax.set_mesh(k3jax.make_mesh(devices)):
        assert "a v5e or later" in describe_kernels(k3jax.ModelConfig(**model))


def test_tiny_compiles_for_a_tpu_with_the_xla_path():
    assert "kda_forward" not in compile_step("tiny", tpu_devices("v5e")).as_text()
