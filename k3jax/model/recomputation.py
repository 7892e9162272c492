"""A sublayer's two passes, apart: the first says what to keep, and the second takes that back.

JAX's own pullback would also hold the sublayer's inputs: its gathered weights and its mix. Those
are cheaper to fetch and to mix again, so here they are left out.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from k3jax.model.config import ModelConfig
from k3jax.model.stack import Branch, run_branch
from k3jax.model.trees import with_leaves
from k3jax.model.types import Arrays, BatchInfo, SublayerOutput
from k3jax.model.weights import differentiated_leaves


def _linearized(
    config: ModelConfig, branch: Branch, mix: Array, info: BatchInfo, losses: tuple[str, ...]
) -> tuple[SublayerOutput, dict[int, Array], Callable[[dict[int, Array]], Any]]:
    """The output, what `model.remat` keeps, and a way to get the pullback from that."""

    plain = dataclasses.replace(config, remat="auto")  # So that every policy shares one trace.

    def run(trained: Arrays, mix: Array) -> tuple[tuple[Array, Arrays], SublayerOutput]:
        out = run_branch(plain, with_leaves(branch, trained), mix, info, {})
        return (out.y, {name: out.losses[name] for name in losses}), out

    policy = jax.checkpoint_policies.save_only_these_names(*config.kept_levels)
    # The backward pass has a barrier of its own, which lets recomputation begin a sublayer early.
    checkpointed = jax.checkpoint(run, policy=policy, prevent_cse=False)
    trained = differentiated_leaves(branch, config)
    _, pullback, out = jax.vjp(checkpointed, trained, mix, has_aux=True)
    held, structure = jax.tree.flatten(pullback)
    inputs = set(map(id, jax.tree.leaves((branch, mix, info))))
    kept: dict[int, Array] = {
        i: x for i, x in enumerate(held) if id(x) not in inputs and isinstance(x, jax.core.Tracer)
    }
    return (
        out,
        kept,
        lambda kept: jax.tree.unflatten(structure, (dict(enumerate(held)) | kept).values()),
    )


@jax.jit(static_argnums=0)
def run_and_keep(
    config: ModelConfig, branch: Branch, mix: Array, info: BatchInfo
) -> tuple[SublayerOutput, dict[int, Array]]:
    return _linearized(config, branch, mix, info, branch.body.loss_names(config))[:2]


@jax.jit(static_argnums=0)
def pull_back(
    config: ModelConfig,
    branch: Branch,
    mix: Array,
    info: BatchInfo,
    kept: dict[int, Array],
    d_y: Array,
    d_losses: Arrays,
) -> tuple[Arrays, Array]:
    """The gradients of the weights and of the mix. The first pass that it traces is dead code.

    A loss that is not in `d_losses` is left out, since zero times its gradient could be NaN. What
    was kept for all of them then no longer fits, and the sublayer is run again.
    """
    every = branch.body.loss_names(config)
    losses = tuple(name for name in every if name in d_losses)
    _, own, pullback_from = _linearized(config, branch, mix, info, losses)
    return pullback_from(kept if losses == every else own)((d_y, d_losses))
