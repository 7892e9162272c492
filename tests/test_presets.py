import dataclasses

import pytest

from k3jax.checkpoints.hf_config import read_config
from k3jax.model.accounting import count_parameters
from k3jax.training.presets import freeze


def model_of(preset, vocab_size=512):
    model = freeze(preset).model
    return dataclasses.replace(model, vocab_size=model.vocab_size or vocab_size)


@pytest.mark.parametrize(
    ("preset", "total", "active"),
    [("k3", 2_779_484_476_000, 104_189_612_640), ("kimi_linear", 49_122_681_728, 3_106_972_544)],
)
def test_the_released_models_have_their_published_sizes(preset, total, active):
    model = model_of(preset)
    assert count_parameters(model) == total
    assert count_parameters(model, active=True) + model.vocab_size * model.width == active


@pytest.mark.parametrize(
    ("preset", "folder"),
    [("k3", "kimi-k3"), ("k31", "kimi-k3.1-pro"), ("kimi_linear", "kimi-linear-48b-a3b")],
)
def test_the_released_configs_give_the_presets(preset, folder, outside_data):
    released = read_config(outside_data / "golden" / "released" / folder)
    assert released.without_tower() == model_of(preset)


def test_shakespeare_char_keeps_to_nanogpts_budget():
    config = freeze("shakespeare_char")
    assert config.data.tokenizer == "bytes"
    assert count_parameters(model_of("shakespeare_char"), active=True) <= 800_000
    assert config.steps * config.data.batch_size * config.data.sequence_length <= 1_536_000


def test_small_has_about_125m_active_parameters():
    model = model_of("small", freeze("small").data.vocab_size)
    assert 120e6 < count_parameters(model, active=True) + model.vocab_size * model.width < 130e6


def test_tiny_has_every_part_of_k3():
    tiny, k3 = (vars(model_of(name)) for name in ("tiny", "k3"))
    assert not [
        name for name in k3 if k3[name] and not tiny[name] and not name.endswith(("id", "ids"))
    ]
    assert tiny["activation"] == k3["activation"]
    assert list(model_of("tiny").layers_of) == ["kda", "mla", "dense", "moe"]
    assert len(tiny["layers"]) > tiny["residual_block"]
