"""`k3` on tpu7x:8x8x16, whose 1,024 chips are 2,048 devices."""

from ml_collections import ConfigDict

import k3jax


def get_config() -> ConfigDict:
    config = k3jax.get_config("k3")
    config.accumulation_steps = 2
    config.mesh.expert = 128  # With a chip's two devices in one group, it gathers weights once.
    return config
