"""A tiny model with a vision tower, which learns to answer questions about synthetic pictures."""

from ml_collections import ConfigDict

import k3jax


def get_config() -> ConfigDict:
    config = k3jax.get_config("tiny")
    config.steps = 500
    config.model.update(layers="KM", width=96, dense_hidden=192, vision_layers=1, remat="none")
    config.data.update(train="sample:pictures", thinking=False, batch_size=16, sequence_length=160)
    return config
