"""K3's vision tower, MoonViT-V2, and the projector that makes its output into tokens.

It works on rows in which each token brings its own square of patches. So a training batch has one
shape whatever images are in it, and is split over a mesh as its ids are.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from k3jax.model.config import ModelConfig
from k3jax.model.images import Image, most_tokens
from k3jax.model.types import KernelOptions, Patches, kernel_options
from k3jax.model.weights import cast, key_stream, matrix, norm_scale, normal, project, rms_norm
from k3jax.parallel.sharding import (
    BATCH,
    SEQUENCE,
    Axes,
    all_gather,
    own_shard,
    per_shard,
    shard,
    shards,
)
from pallas_kernels.scopes import part
from pallas_kernels.softmax_attention.api import ranged_attention
from pallas_kernels.softmax_attention.ranges import Ranges

PREFIX = "vision."  # Of its weights' names.
EPSILON = 2.0**-23  # Moonshot's code names none for the tower's norms, and this is PyTorch's.
ROTARY_BASE = 10_000
FEWEST_TOKENS = 64  # One image is padded to a power of two of tokens, from this on.


class Layout(NamedTuple):
    """Where one device's patches [B, N] lie in their images."""

    cells: Array  # [B, N, 2]: the row and the column.
    grids: Array  # [B, N, 2]: the image's rows and columns.
    ranges: Ranges  # The image's patches, among all those of the batch's row.
    axes: Axes  # The mesh axes that split that row.


def layout_of(places: Array, merge: int, axes: Axes) -> Layout:
    """Takes `Patches.places` [B, T, 4]. A token of text is treated as an image by itself."""
    batch, length, _ = places.shape
    cells, grids = places[..., :2], jnp.maximum(places[..., 2:], 1)
    token = own_shard(axes)[0] * length + jnp.arange(length)
    first = (token - cells[..., 0] * grids[..., 1] - cells[..., 1]) * merge**2
    last = first + grids.prod(-1) * merge**2 - 1
    first, last, grids = (jnp.repeat(x, merge**2, axis=1) for x in (first, last, grids * merge))
    in_square = np.indices((merge, merge), np.int32).reshape(2, -1).T
    cells = (cells[:, :, None] * merge + in_square).reshape(batch, -1, 2)
    return Layout(cells, grids, Ranges(first, last, is_causal=False), axes)


def _rotated(x: Array, cells: Array) -> Array:
    """Turns pairs of channels of x [B, N, H, E], by the column and by the row alternately."""
    size = x.shape[-1]
    rates = jnp.asarray(ROTARY_BASE ** (-np.arange(0, size, 4) / size), jnp.float32)
    angles = (cells[..., None, ::-1] * rates[:, None]).reshape(*x.shape[:2], 1, -1)
    a, b = jnp.unstack(x.astype(jnp.float32).reshape(*x.shape[:-1], -1, 2), axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).reshape(x.shape)


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, key: Array):
        keys, width, heads = key_stream(key), config.vision_width, config.vision_heads
        self.heads, inner = heads, heads * config.vision_head_size
        self.attention_norm, self.mlp_norm = norm_scale(width), norm_scale(width)
        self.qkv = matrix(next(keys), width, 3 * inner, 3 * heads)
        self.output = matrix(next(keys), inner, width)
        self.up = matrix(next(keys), width, config.vision_hidden)
        self.down = matrix(next(keys), config.vision_hidden, width)

    def __call__(self, x: Array, layout: Layout, options: KernelOptions) -> Array:
        qkv = project(rms_norm(x, self.attention_norm, EPSILON), self.qkv)
        q, k, v = jnp.unstack(qkv.reshape(*x.shape[:2], 3, self.heads, -1), axis=2)
        q = (_rotated(q, layout.cells) * q.shape[-1] ** -0.5).astype(x.dtype)
        k = _rotated(k, layout.cells).astype(x.dtype)
        k, v = (all_gather(each, layout.axes, axis=1) for each in (k, v))
        q, k, v = (each.swapaxes(1, 2) for each in (q, k, v))
        out, _ = ranged_attention(q, k, v, layout.ranges, **options)
        x += project(out.swapaxes(1, 2).reshape(*x.shape[:2], -1), self.output)
        hidden = project(rms_norm(x, self.mlp_norm, EPSILON), self.up)
        return x + project(jax.nn.gelu(hidden, approximate=True), self.down)


class Projector(nnx.Module):
    def __init__(self, config: ModelConfig, key: Array):
        keys, width = key_stream(key), config.merge_size**2 * config.vision_width
        self.epsilon = config.projector_epsilon
        self.up, self.down = (
            matrix(next(keys), width, width),
            matrix(next(keys), width, config.width),
        )
        self.norm = norm_scale(config.width)

    def __call__(self, squares: Array) -> Array:
        hidden = jax.nn.gelu(project(squares, self.up), approximate=False)
        return rms_norm(project(hidden, self.down), self.norm, self.epsilon)


class Vision(nnx.Module):
    """Its methods take one device's patches, with the weights gathered."""

    def __init__(self, config: ModelConfig, key: Array):
        keys, width, (rows, columns) = key_stream(key), config.vision_width, config.position_table
        self.patch = matrix(next(keys), 3 * config.patch_size**2, width)
        self.positions = nnx.Param(normal(next(keys), (rows, columns * width), 0.1))
        create = jax.vmap(functools.partial(Block, config))
        self.blocks = create(jax.random.split(next(keys), config.vision_layers))
        self.norm = norm_scale(width)
        self.projector = Projector(config, next(keys))

    def embed(self, values: Array, layout: Layout) -> Array:
        """Adds the table of positions, resized to each image bilinearly, with no antialiasing."""
        x = project(values, self.patch)
        table = self.positions[...].reshape(len(self.positions[...]), -1, x.shape[-1])
        sides = np.array(table.shape[:2], np.int32)
        at = jnp.clip((layout.cells + 0.5) * sides / layout.grids - 0.5, 0, sides - 1)
        before = at.astype(jnp.int32)
        ends = [(before, 1 - (at - before)), (jnp.minimum(before + 1, sides - 1), at - before)]
        positions = sum(
            table[rows[..., 0], columns[..., 1]] * down[..., :1] * across[..., 1:]
            for rows, down in ends
            for columns, across in ends
        )
        return (x + positions).astype(x.dtype)

    def encode(self, x: Array, layout: Layout, options: KernelOptions) -> Array:
        @jax.checkpoint
        def through(x: Array, block: Block) -> tuple[Array, None]:
            return block(x, layout, options), None

        return rms_norm(jax.lax.scan(through, x, self.blocks)[0], self.norm, EPSILON)


def normalized(pixels: Array, config: ModelConfig) -> Array:
    """A token's bytes [B, T, ...] -> its patches' float32 values [B, N, 3 * P * P]."""
    values = pixels.reshape(len(pixels), -1, 3, config.patch_size**2).astype(jnp.float32)
    mean, std = (np.array(x, np.float32)[:, None] for x in (config.image_mean, config.image_std))
    return ((values / 255 - mean) / std).reshape(*values.shape[:2], -1)


@part("vision")
def image_tokens(
    vision: Vision, config: ModelConfig, patches: Patches, rows: Axes = BATCH, axes: Axes = SEQUENCE
) -> Array:
    """[B, T, D], split over these mesh axes. It means nothing at a token of text."""

    def local(vision: Vision, pixels: Array, places: Array) -> tuple[Array, None]:
        layout = layout_of(places, config.merge_size, axes)
        x = vision.embed(normalized(pixels, config).astype(config.dtype), layout)
        x = vision.encode(x, layout, kernel_options(config.kernels))
        return vision.projector(x.reshape(*pixels.shape[:2], -1)), None

    arrays = (shard(x, rows, axes) for x in patches)
    return per_shard(local, cast(vision, config.dtype), *arrays)[0]


def padded_lengths(config: ModelConfig, context: int = 2**31) -> list[int]:
    """The few lengths that one image is padded to, if it fits this context."""
    most, devices = min(most_tokens(config), context), shards(BATCH + SEQUENCE)
    powers = (2**n for n in range(most.bit_length()))
    lengths = [*(n for n in powers if FEWEST_TOKENS <= n < most), most]
    return sorted({n + -n % devices for n in lengths})


def padded_patches(image: Image, lengths: list[int]) -> Patches:
    missing = [(0, next(n for n in lengths if n >= len(image)) - len(image)), (0, 0)]
    return Patches._make(np.pad(x, missing)[None] for x in (image.pixels, image.places))


@jax.jit(static_argnums=1)
def encode_image(vision: Vision, config: ModelConfig, patches: Patches) -> Array:
    """Takes `padded_patches`, and gives its tokens [N, D]. All the devices share the work."""
    return shard(image_tokens(vision, config, patches, None, BATCH + SEQUENCE))[0]
