"""Every part of K3 at a size that learns the sample corpus on two CPU cores in a few minutes."""

from ml_collections import ConfigDict

import k3jax


def get_config() -> ConfigDict:
    config = k3jax.get_config()
    config.steps = 300
    config.optimizer.update(learning_rate=6e-3, final_fraction=0.02)
    return config
