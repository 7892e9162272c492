"""What goes into the model, what passes between its sublayers, and what comes out."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.parallel.sharding import all_gather, reduce_scatter, sum_over_shards
from pallas_kernels.devices import WITHOUT_HOPPER

type Arrays = dict[str, Array]
# For each kind of sublayer, arrays whose first axis runs over the sublayers of that kind.
type Statistics = dict[str, Arrays]
type Cache = dict[str, Array]  # Each array's axes begin with the layer, then the slot or block.

# The implementation that each value of `model.kernels` asks of an op. None picks by the device.
KERNELS = {
    "auto": None,
    "xla": "xla",
    "reference": "reference",
    "triton": WITHOUT_HOPPER,
    "interpret": "tpu",
    "interpret_gpu": "gpu",
}
_STATIC = {"static": True}


class KernelOptions(TypedDict):
    """The arguments that every op in `pallas_kernels` takes."""

    implementation: str | None
    interpret: bool


def kernel_options(kernels: str) -> KernelOptions:
    return {"implementation": KERNELS[kernels], "interpret": kernels.startswith("interpret")}


IMAGE_ARRAYS = ("image_pixels", "image_places")  # The names of `Patches` in a dict of arrays.


class Patches(NamedTuple):
    """The images in rows of tokens. Each lies in one unbroken run, in reading order."""

    pixels: Array  # [B, T, patches * 3 * P * P], as bytes: each token's square of patches.
    # [B, T, 4]: a token's row and column in its image, and that image's rows and columns of tokens.
    # For a token of text they are 0.
    places: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
    """Rows of text for the model, and what a loss needs beside them. Each array begins [B, T].

    Attributes:
        tokens: The ids that the model reads.
        embeddings: [B, T, D], in place of `tokens`.
        segment_ids: A change starts a new document, and 0 is padding. None: one document a row.
        targets: The id that should follow each token.
        weights: How much each target counts. None: 1, but 0 for padding.
        patches: The images, which the trainer has put in the place of some of the `tokens`.
        extras: Whatever else a loss reads, such as RL's advantages.
        is_packed: Promises that each id in `segment_ids` marks one unbroken run, that padding comes
            only at a row's end, and that the shape suits the mesh. The trainer's batches do, which
            saves rearranging them.
    """

    tokens: Array | None = None
    embeddings: Array | None = None
    segment_ids: Array | None = None
    targets: Array | None = None
    weights: Array | None = None
    patches: Patches | None = None
    extras: Arrays = dataclasses.field(default_factory=dict)
    is_packed: bool = dataclasses.field(default=False, metadata=_STATIC)


class CacheIndex(NamedTuple):
    """Where each row's past lies in the cache. Slots and blocks are numbered within a replica."""

    cached: Array  # [B]: how many of the row's tokens are in the cache. With 0, it starts afresh.
    slots: Array  # [B]. A row with no new token writes nothing, so its slot may be any.
    pages: Array  # [B, P]: the blocks that hold its tokens' entries, in order.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BatchInfo:
    """What a sublayer is told about the batch, beside its activations."""

    # [B, T], or None for one document a row. An id marks one unbroken run, and padding (0) comes
    # only at the end of a row.
    segment_ids: Array | None = None
    cache_index: CacheIndex | None = None
    layer: Array | int = 0  # With a cache: the sublayer's number among those of its kind.
    pool_layer: Array | int = 0  # And its number among all those that keep entries in the pool.
    statistics: bool = dataclasses.field(default=False, metadata=_STATIC)  # Whether to count them.
    kernels: str = dataclasses.field(default="auto", metadata=_STATIC)
    indexer: str | None = dataclasses.field(default=None, metadata=_STATIC)  # `model.indexer`.
    # Whether the rows hold drafts. Their states are then left alone, until `Sublayer.commit`.
    has_drafts: bool = dataclasses.field(default=False, metadata=_STATIC)
    # A *flat* batch is a single row [1, N], which holds the rows of these parts end to end: those
    # that decode, and those that prefill. Only the parts have segment ids and a cache index.
    parts: tuple["BatchInfo", ...] = ()

    @classmethod
    def after_cache(
        cls, index: CacheIndex, lengths: Array, length: int, has_drafts: bool = False
    ) -> "BatchInfo":
        """For rows of `length` tokens, of which the first `lengths` [B] go on from the cache."""
        is_real = jnp.arange(length) < lengths[:, None]
        return cls(is_real.astype(jnp.int32), index, has_drafts=has_drafts)

    @property
    def is_cached(self) -> bool:
        """The mode: true in prefill and decode, which go on from a cache, and false in training."""
        return self.cache_index is not None or bool(self.parts)

    @property
    def kernel_options(self) -> KernelOptions:
        return kernel_options(self.kernels)

    @property
    def lengths(self) -> Array:
        """With a cache, each row's new tokens [B]."""
        assert self.segment_ids is not None
        return self.segment_ids.sum(1)

    def real(self, x: Array) -> Array:
        """[B, T]: which tokens of x [B, T, ...] are not padding."""
        if self.parts:
            return jnp.concatenate([part.real(x).reshape(1, -1) for part in self.parts], axis=1)
        return jnp.ones(x.shape[:2], bool) if self.segment_ids is None else self.segment_ids != 0

    def positions(self, x: Array) -> Array:
        """[B, T]: each token's position in its document, for x [B, T, ...] with whole rows."""
        in_row = jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2])
        if self.cache_index:
            return self.cache_index.cached[:, None] + in_row
        if self.segment_ids is None:
            return in_row
        is_first = self.segment_ids != jnp.roll(self.segment_ids, 1, axis=1)
        return in_row - jax.lax.cummax(jnp.where(is_first, in_row, 0), axis=1)

    def by_part(
        self, function: Callable[..., tuple[Array, Arrays]], cache: Arrays, *arrays: Array
    ) -> tuple[Array, Arrays]:
        """Calls `function(info, cache, *arrays)`, which returns y and the cache, on ordinary rows.

        In a flat batch, that is once for each part.
        """
        if not self.parts:
            return function(self, cache, *arrays)
        results: list[Array] = []
        for part, *rows in zip(self.parts, *map(self.split, arrays), strict=True):
            info = dataclasses.replace(
                part, layer=self.layer, pool_layer=self.pool_layer, kernels=self.kernels
            )
            if results:  # Or the last part might read the cache after this one writes: from a copy.
                results[-1], cache = jax.lax.optimization_barrier((results[-1], cache))
            y, cache = function(info, cache, *rows)
            results.append(y.reshape(1, -1, *y.shape[2:]))
        return jnp.concatenate(results, axis=1), cache

    def split(self, x: Array) -> list[Array]:
        """On one device, cuts a flat batch's x [1, N, ...] into each part's [B, T, ...]."""
        pieces, start = [], 0
        for part in self.parts:
            assert part.segment_ids is not None
            shape, stop = part.segment_ids.shape, start + part.segment_ids.size
            pieces.append(x[0, start:stop].reshape(*shape, *x.shape[2:]))
            start = stop
        return pieces

    def join_tokens[T: (Array, Array | None)](self, x: T) -> T:
        """Along `tensor`, the devices split the tokens between sublayers, and the heads or hidden
        channels within one. This all-gathers the tokens of x [B, T, ...]. With a cache they are
        never split."""
        return x if x is None or self.is_cached else all_gather(x, "tensor", axis=1)

    def sum_parts(self, y: Array) -> Array:
        """The way back: adds up the devices' parts of y [B, T, ...], for this device's tokens."""
        return sum_over_shards(y, "tensor") if self.is_cached else reduce_scatter(y, "tensor", 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Residual:
    """What passes from layer to layer. With plain residuals there is only `running`."""

    running: Array  # [B, T, D]: the sum of the sublayers' outputs in the present block.
    bank: Array | None = None  # [N, B, T, D]: the embedding, then each finished block's sum.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SublayerOutput:
    """The dicts have the names that the sublayer's kind declares."""

    y: Array  # [B, T, D], which is added to the running sum.
    cache: Arrays = dataclasses.field(default_factory=dict)  # If `info.is_cached`.
    statistics: Arrays = dataclasses.field(default_factory=dict)  # Of this device's real tokens.
    losses: Arrays = dataclasses.field(default_factory=dict)  # Each [B, T], or one number.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Output:
    """What a forward pass gives.

    Attributes:
        hidden: [B, T, D], the head's input.
        bank: [N, B, T, D], the embedding and then the sum of each block but the last. None with
            plain residuals.
        layers: The running sum [B, T, D] after each layer that was asked for, by its number.
        losses: The sublayers' own losses by name: means over the real tokens, summed over layers.
        statistics: What the sublayers counted for `after_update`. They have no gradient.
        cache: The new cache, if there was one.
        logprobs: [B, T], of the batch's targets. `next_token_loss` fills it in.
        metrics: Numbers that a loss function wants the trainer to record.
    """

    hidden: Array
    bank: Array | None = None
    layers: dict[int, Array] = dataclasses.field(default_factory=dict)
    losses: Arrays = dataclasses.field(default_factory=dict)
    statistics: Statistics = dataclasses.field(default_factory=dict)
    cache: Cache = dataclasses.field(default_factory=dict)
    logprobs: Array | None = None
    metrics: Arrays = dataclasses.field(default_factory=dict)
