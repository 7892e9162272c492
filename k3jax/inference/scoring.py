"""`k3jax.log_likelihood`: how likely a model finds given continuations of prompts."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax import Array

from k3jax.errors import require
from k3jax.inference.generate import round_up
from k3jax.inference.requests import check_prompt
from k3jax.model.model import Model
from k3jax.parallel.hosts import to_host
from k3jax.parallel.sharding import BATCH, mesh_of, shards

TOKENS_AT_ONCE = 8192  # On each replica, unless one row is longer.


def log_likelihood(
    model: Model, prompts: Iterable[Sequence[int]], continuations: Iterable[Sequence[int]]
) -> np.ndarray:
    """The log-probability, in nats, of each continuation after its prompt.

    Args:
        model: The model.
        prompts: Lists of ids, of any lengths and number. None may be empty.
        continuations: A list of ids for each prompt.

    Returns:
        An array with the sum over each continuation's ids.
    """
    starts = [check_prompt(x, model.config) for x in prompts]
    ends = [
        check_prompt(x, model.config) if np.size(x) else np.zeros(0, int) for x in continuations
    ]
    require(
        len(starts) == len(ends),
        f"There are {len(starts)} prompts but {len(ends)} continuations; give one for each.",
    )
    rows = [np.concatenate(pair) for pair in zip(starts, ends, strict=True)]
    # Shapes are powers of two, so that few programs are compiled.
    lengths = np.array([round_up(len(row) - 1, 16) for row in rows], int)
    totals = np.zeros(len(rows))
    with mesh_of(model):
        for length in np.unique(lengths).tolist():
            members = np.flatnonzero(lengths == length)
            count = min(max(1, TOKENS_AT_ONCE // length) * shards(BATCH), round_up(len(members), 1))
            for group in np.split(members, range(count, len(members), count)):
                # What follows a row's end changes nothing before it, so it needs no mask.
                ids = np.zeros((count, length + 1), np.int32)
                for padded, member in zip(ids, group, strict=False):
                    padded[: len(rows[member])] = rows[member]
                for losses, member in zip(to_host(_losses(model, ids)), group, strict=False):
                    own = losses[len(starts[member]) - 1 : len(rows[member]) - 1]
                    totals[member] = -own.sum(dtype=np.float64)
    return totals


@jax.jit
def _losses(model: Model, ids: Array) -> Array:
    return model.cross_entropy(model.forward(ids[:, :-1]).hidden, ids[:, 1:])
