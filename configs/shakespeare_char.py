"""nanoGPT's CPU budget for Tiny Shakespeare: 0.8M active parameters and 1.536M bytes of training.

Give the usual split, the first 90% and the last 10%, as data.train and data.eval.
"""

from ml_collections import ConfigDict

import k3jax


def get_config() -> ConfigDict:
    config = k3jax.get_config()
    config.steps = 750
    config.data.holdout_from = "end"  # As the usual split does, if there is no data.eval.
    config.model.update(dense_hidden=256, query_rank=48, kv_rank=48)
    config.optimizer.update(learning_rate=6e-3, final_fraction=0.02)
    return config
