"""Marks the values that a backward pass may keep, and not compute again."""

from typing import Literal, get_args

import jax
from jax.ad_checkpoint import checkpoint_name

# From the dearest to recompute, for its size, to the cheapest. A level keeps the earlier ones too.
type Level = Literal["attention", "latent", "projections", "matmuls"]
LEVELS: tuple[Level, ...] = get_args(Level.__value__)


def kept_from[T](level: Level, values: T) -> T:
    """Under `jax.checkpoint`, these are saved if the policy names `level` and they are needed."""
    return jax.tree.map(lambda x: checkpoint_name(x, level), values)
