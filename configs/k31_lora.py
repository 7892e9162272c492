"""LoRA on K3.1-Pro, with its indexers frozen. Give it init_from and data.train."""

from ml_collections import ConfigDict

import k3jax


def get_config() -> ConfigDict:
    config = k3jax.get_config("k3_lora")
    sparse = k3jax.get_config("k31").model
    for key in ("layers", "index_topk", "index_heads", "index_head_size"):
        config.model[key] = sparse[key]
    config.model.indexer = "frozen"
    return config
