"""The two ends of the model, which are as large as its vocabulary: the embedding and the head.

Under `jax.jit` an id outside the vocabulary cannot be refused, so here it gives NaN.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.model.weights import Embedding, cast, whole_outputs, wide_product
from k3jax.parallel.sharding import per_shard, shard, spec_of
from pallas_kernels.arrays import ceil_div, matmul, pad_to_multiple
from pallas_kernels.devices import target_platform
from pallas_kernels.recomputation import kept_from
from pallas_kernels.scopes import part

LOSS_CHUNK = 1024  # The most tokens whose logits a device holds at once in training.
CPU_LOSS_CHUNK = 256  # Few enough to stay in the cache.


@jax.jit(static_argnums=(2, 3))
@part("embedding")
def embed(table: Embedding, tokens: Array, pad_id: int | None, dtype: str) -> Array:
    """[B, T] -> [B, T, D]. The padding token's row learns nothing, as in Moonshot's code."""

    def local(table: Embedding, tokens: Array) -> tuple[Array, None]:
        x = table[...].at[tokens].get(mode="fill", wrap_negative_indices=False)
        if pad_id is not None:
            x = jnp.where((tokens == pad_id)[..., None], jax.lax.stop_gradient(x), x)
        return whole_outputs(x.astype(dtype), table), None

    return per_shard(local, table, tokens)[0]


@jax.jit
@part("head")
def logits(head: Embedding, hidden: Array) -> Array:
    """[B, ..., D] -> float32 [B, ..., V]."""

    def local(head: Embedding, hidden: Array) -> tuple[Array, None]:
        return whole_outputs(matmul(hidden, head[...], hidden.dtype), head), None

    return per_shard(local, cast(head, hidden.dtype), hidden)[0]


@jax.custom_jvp
def _log_total(logits: Array) -> Array:
    return jax.nn.logsumexp(logits, -1)


@_log_total.defjvp
def _log_total_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """From the result, which is small enough to keep, the gradient takes one pass and not three."""
    total = kept_from("attention", _log_total(*primals))
    return total, jnp.sum(jnp.exp(primals[0] - total[:, None]) * tangents[0], -1)


@jax.jit(static_argnums=3)
@part("head")
def cross_entropy(
    head: Embedding, hidden: Array, targets: Array, kept_levels: tuple[str, ...]
) -> Array:
    """Each token's loss [B, T]. The logits are made a chunk at a time, and again unless kept."""

    def local(head: Embedding, hidden: Array, targets: Array) -> tuple[Array, None]:
        wide = head[...].astype(jnp.float32)  # So that the chunks' gradients add up in float32.

        @functools.partial(jax.checkpoint, policy=policy)
        def losses(chunk: tuple[Array, ...]) -> Array:
            logits = kept_from("matmuls", wide_product(chunk[0], wide.astype(hidden.dtype)))
            is_target = chunk[1][:, None] == jnp.arange(logits.shape[-1])
            return _log_total(logits) - jnp.sum(logits, -1, where=is_target)

        count = ceil_div(targets.size, CPU_LOSS_CHUNK if target_platform() == "cpu" else LOSS_CHUNK)
        flat = (hidden.reshape(targets.size, -1), targets.ravel())
        chunks = tuple(pad_to_multiple(x, count, 0).reshape(count, -1, *x.shape[1:]) for x in flat)
        each = jax.lax.map(losses, chunks).ravel()[: targets.size].reshape(targets.shape)
        return jnp.where((targets >= 0) & (targets < wide.shape[1]), each, jnp.nan), None

    policy = jax.checkpoint_policies.save_only_these_names(*kept_levels)
    targets = shard(targets, *spec_of(hidden)[:2])
    return per_shard(local, cast(head, hidden.dtype), hidden, targets, like=targets)[0]
