"""The text model of Kimi K3.1-Pro: K3 with sparse attention in all its MLA layers."""

from ml_collections import ConfigDict

import k3jax


def get_config() -> ConfigDict:
    config = k3jax.get_config("k3")
    config.model.update(
        layers=config.model.layers.replace("M", "S"),
        index_topk=2048,
        index_heads=32,
        index_head_size=128,
    )
    return config
