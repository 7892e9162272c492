"""The whole model: embedding, layers and output head."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from k3jax.errors import UserError, require
from k3jax.model.batch_info import BatchInfo
from k3jax.model.cache import Cache, CacheIndex
from k3jax.model.config import ModelConfig
from k3jax.model.layout import check_mesh, padded_length
from k3jax.model.origin import Origin
from k3jax.model.residuals import AttnResidual
from k3jax.model.stack import Stack
from k3jax.model.statistics import ByKind
from k3jax.model.weights import Embedding, cast, key_stream, sharded_param
from k3jax.parallel.sharding import BATCH, SEQUENCE, mesh_of, per_shard, shard, shards
from k3jax.settings import from_dict
from pallas_kernels.arrays import matmul, pad_to_multiple
from pallas_kernels.delta_attention.inputs import number_documents
from pallas_kernels.devices import target_platform

LOSS_CHUNK = 1024  # The most tokens whose logits a device holds at once in training.
CPU_LOSS_CHUNK = 256  # Few enough to stay in the cache.

type Ids = ArrayLike | Sequence[Sequence[int]]


class Model(nnx.Module):
    """Kimi K3's text model. It is a pytree, so `jax.jit` and `jax.grad` take it as an argument."""

    def __init__(self, config: ModelConfig, key: Array):
        require(config.vocab_size, "model.vocab_size is not set; give the tokenizer's size.")
        assert config.vocab_size
        check_mesh(config)
        keys = key_stream(key)
        vocabulary, width = config.vocab_size, config.width
        self.config, self.origin = config, Origin()
        self.embedding = sharded_param(Embedding, next(keys), (vocabulary, width), 1.0)
        self.stack = Stack(config, next(keys))
        self.read = AttnResidual(config)
        self.head = sharded_param(Embedding, next(keys), (width, vocabulary), 0.5 * width**-0.5)

    def __call__(self, tokens: Ids, segment_ids: Ids | None = None) -> Array:
        """Maps ids [B, T] to float32 logits [B, T, V].

        A change in `segment_ids` [B, T] starts a new document. 0 is padding, which may be anywhere
        and is skipped as if it were not there; its logits mean nothing.
        """
        ids = as_ids(tokens, "tokens")
        check_ids(ids, self.config)
        segments = None if segment_ids is None else as_ids(segment_ids, "segment_ids")
        if segments is not None and segments.shape != ids.shape:
            raise UserError(f"segment_ids must be {ids.shape} like tokens, not {segments.shape}.")
        with mesh_of(self):
            return _logits_of_any_rows(self, ids, segments)

    def with_origin(self, origin: Origin) -> "Model":
        """The same weights, not copied."""
        model = jax.tree.map(lambda x: x, self)
        model.origin = origin
        return model

    def embed(self, tokens: Array) -> Array:
        """[B, T] -> [B, T, D]."""

        def local(table: Embedding, tokens: Array) -> tuple[Array, None]:
            x = table[...][tokens]
            if self.config.pad_id is not None:
                is_pad = (tokens == self.config.pad_id)[..., None]
                x = jnp.where(is_pad, jax.lax.stop_gradient(x), x)
            return x.astype(self.config.dtype), None

        return per_shard(local, self.embedding, tokens)[0]

    def hidden(
        self, tokens: Array, info: BatchInfo, cache: Cache | None = None
    ) -> tuple[Array, Cache, ByKind]:
        """Maps ids [B, T] to the head's input [B, T, D], the new cache, and statistics.

        With no cache, T must be a `padded_length`.
        """
        if cache is None:
            tokens, info = jax.tree.map(lambda x: shard(x, BATCH, SEQUENCE), (tokens, info))
        x = self.embed(tokens)
        sources, cache, statistics = self.stack(x, info, cache)
        hidden, _ = per_shard(lambda read, x: (read(x), None), self.read, sources, like=x)
        return hidden, cache, statistics

    def logits(self, hidden: Array) -> Array:
        """[B, ..., D] -> float32 [B, ..., V]."""

        def local(head: Embedding, hidden: Array) -> tuple[Array, None]:
            return matmul(hidden, head[...], hidden.dtype), None

        return per_shard(local, cast(self.head, hidden.dtype), hidden)[0]

    def cross_entropy(self, hidden: Array, targets: Array) -> Array:
        """Each token's loss [B, T], without ever holding the logits of the whole batch."""

        def local(head: Embedding, hidden: Array, targets: Array) -> tuple[Array, None]:
            wide = head[...].astype(jnp.float32)  # So that the chunks' gradients add up in float32.

            @jax.checkpoint
            def losses(chunk: tuple[Array, ...]) -> Array:
                logits = matmul(chunk[0], wide, hidden.dtype)
                is_target = chunk[1][:, None] == jnp.arange(logits.shape[-1])
                return jax.nn.logsumexp(logits, -1) - jnp.sum(logits, -1, where=is_target)

            most = CPU_LOSS_CHUNK if target_platform() == "cpu" else LOSS_CHUNK
            count = -(-targets.size // most)
            flat = (hidden.reshape(targets.size, -1), targets.ravel())
            chunks = tuple(
                pad_to_multiple(x, count, 0).reshape(count, -1, *x.shape[1:]) for x in flat
            )
            return jax.lax.map(losses, chunks).ravel()[: targets.size].reshape(targets.shape), None

        targets = shard(targets, BATCH, SEQUENCE)
        return per_shard(local, cast(self.head, hidden.dtype), hidden, targets, like=targets)[0]

    def extend(
        self, cache: Cache, places: CacheIndex, tokens: Array, lengths: Array
    ) -> tuple[Array, Array, Cache]:
        """Feeds each row its first `lengths` [B] of `tokens` [B, T], after what `cache` holds.

        Returns the logits [B, V] that follow each row's last new token, the head's input at every
        token [B, T, D], and the new cache.
        """
        places, tokens, lengths = jax.tree.map(lambda x: shard(x, BATCH), (places, tokens, lengths))
        position = jnp.arange(tokens.shape[1])
        info = BatchInfo((position < lengths[:, None]).astype(jnp.int32), places)
        hidden, cache, _ = self.hidden(tokens, info, cache)
        last = jnp.sum(hidden, axis=1, where=(position == lengths[:, None] - 1)[..., None])
        return self.logits(last), hidden, cache


def create_model(config: Any, seed: int = 0) -> Model:
    """A model with random float32 weights, born sharded on the current mesh.

    `config` is a ModelConfig, or the `model` section of a training config.
    """
    if not isinstance(config, ModelConfig):
        require(hasattr(config, "items"), f"config must be a ModelConfig, not {config!r}.")
        config = from_dict(ModelConfig, config, "model.")
    return _create_model(config, seed)


@jax.jit(static_argnums=0)
def _create_model(config: ModelConfig, seed: int) -> Model:
    return Model(config, jax.random.key(seed))


def check_ids(ids: Any, config: ModelConfig) -> None:
    """JAX would clamp an id that is out of range, and give plausible logits for the wrong token."""
    assert config.vocab_size
    if not isinstance(ids, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            low, high = int(ids.min()), int(ids.max())
        require(
            low >= 0 and high < config.vocab_size,
            f"Token id {low if low < 0 else high} is outside the model's vocabulary of "
            f"{config.vocab_size}; use the tokenizer that belongs to this model.",
        )


def as_ids(x: Any, name: str) -> Any:
    try:
        x = x if isinstance(x, Array) else np.asarray(x)
    except ValueError:
        raise UserError(f"The rows of {name} must be equally long; pad the short ones.") from None
    require(
        x.ndim == 2 and x.size and (jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == bool),
        f"{name} must be non-empty [batch, length] integers, not {x.dtype}{list(x.shape)}.",
    )
    return x


@jax.jit
def _logits_of_any_rows(model: Model, tokens: Array, segment_ids: Array | None) -> Array:
    """Brings the rows into the form that `BatchInfo` promises the layers, and the results back."""
    batch, length = tokens.shape
    missing = (-batch % shards(BATCH), padded_length(model.config, length) - length)

    def spread(x: Array) -> Array:
        x = x.astype(jnp.int32)
        return shard(jnp.pad(shard(x), [(0, n) for n in missing]) if any(missing) else x, BATCH)

    def padding_last(_: None, tokens: Array, segment_ids: Array) -> tuple[Any, None]:
        order = jnp.argsort(segment_ids == 0, axis=1, stable=True)
        renumbered = jnp.where(segment_ids != 0, number_documents(segment_ids) + 1, 0)
        moved = [jnp.take_along_axis(x, order, axis=1) for x in (tokens, renumbered)]
        return (*moved, jnp.argsort(order, axis=1)), None

    def restore(_: None, hidden: Array, place: Array) -> tuple[Array, None]:
        return jnp.take_along_axis(hidden, place[..., None], axis=1), None

    if segment_ids is None:
        hidden, _, _ = model.hidden(spread(tokens), BatchInfo())
    else:
        (tokens, ids, place), _ = per_shard(padding_last, None, spread(tokens), spread(segment_ids))
        hidden, _ = per_shard(
            restore, None, shard(model.hidden(tokens, BatchInfo(ids))[0], BATCH), place
        )
    logits = model.logits(shard(hidden, BATCH, SEQUENCE))
    return shard(logits)[:batch, :length] if any(missing) else logits
