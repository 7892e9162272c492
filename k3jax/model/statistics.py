"""What the layers count of a batch, for QK-Clip and Quantile Balancing."""

from typing import Any

import jax.numpy as jnp

from k3jax.model.config import ModelConfig
from k3jax.model.trees import Arrays

HISTOGRAM_BINS = 1000


# For each kind of sublayer, arrays whose first axis runs over the sublayers of that kind.
ByKind = dict[str, Arrays]


def empty_statistics(config: ModelConfig) -> ByKind:
    """What QK-Clip and Quantile Balancing read, before any token is counted."""
    shapes: dict[str, dict[str, Any]] = {
        "mla": {"max_logit": ((config.mla_heads,), -jnp.inf, "float32")},
        "moe": {
            "load": ((config.experts,), 0, "int32"),
            "histogram": ((config.experts, HISTOGRAM_BINS), 0, "int32"),
        },
    }
    return {
        kind: {
            name: jnp.full((len(layers), *shape), value, dtype)
            for name, (shape, value, dtype) in shapes.get(kind, {}).items()
        }
        for kind, layers in config.layers_of.items()
    }


def merge_statistics(a: ByKind, b: ByKind) -> ByKind:
    """The statistics of two batches together."""
    return {
        kind: {
            name: jnp.maximum(x, b[kind][name]) if name == "max_logit" else x + b[kind][name]
            for name, x in arrays.items()
        }
        for kind, arrays in a.items()
    }
