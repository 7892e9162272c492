"""`k3` at 1,048,576 tokens a row, on the same v5p:8x8x16. A run of `k3` can go on with it."""

from ml_collections import ConfigDict

import k3jax


def get_config() -> ConfigDict:
    config = k3jax.get_config("k3")
    config.data.update(batch_size=16, sequence_length=2**20)
    config.accumulation_steps = 1
    config.mesh.update(expert=16, context=64)
    config.model.remat = "offload,auto"
    return config
