"""How a job is cut into grid steps, and a step into chains of work."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.arrays import divisor_for_cores, largest_divisor
from pallas_kernels.delta_attention.tpu.registers import CHUNK, HEAD_SIZE, by_head, flat
from pallas_kernels.devices import cores_per_row

VMEM_BYTES = 60 * 2**20


class Inputs(NamedTuple):
    """The kernels' operands, or references to one block of each."""

    q: Any  # [B, T, H * D], like k, v and gate
    k: Any
    v: Any
    gate: Any
    beta: Any  # [B, H, 1, T]
    rate: Any  # [1, H * D]: exp(a_log)
    bias: Any  # [1, H * D]
    state: Any  # [B, H, K, V], or None for zeros


class Saved(NamedTuple):
    """What the backward pass keeps, each [B, T / C, H, ...] in the inputs' dtype."""

    state: Any  # Transposed, like every state inside the kernels: its decay then runs along rows.
    scores: Any  # P
    solver: Any  # (I + beta N)^-1 beta
    written: Any  # U

    @staticmethod
    def sizes(values: int) -> "Saved":
        """The last two axes, for values of this width."""
        return Saved((values, HEAD_SIZE), (CHUNK, CHUNK), (CHUNK, CHUNK), (CHUNK, values))


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Upper limits: each size used is the largest that divides the job."""

    step: int  # Heads times chunks in a grid step; half as many in float32.
    group: int  # Heads in a chain.
    delay: float  # Stages from one chain's start to the next, for each of its heads.


class Unit(NamedTuple):
    """A chain's share of a grid step: one chunk of a group of heads."""

    chunk: int
    first: int
    size: int

    @property
    def heads(self) -> slice:
        return slice(self.first, self.first + self.size)

    @property
    def tokens(self) -> slice:
        return slice(self.chunk * CHUNK, (self.chunk + 1) * CHUNK)

    @property
    def channels(self) -> slice:
        return slice(self.first * HEAD_SIZE, (self.first + self.size) * HEAD_SIZE)

    def load(self, ref: Any) -> Array:
        """[G, C, D] from a block of tokens."""
        return by_head(ref[self.tokens, self.channels])

    def store(self, ref: Any, x: Array) -> None:
        ref[self.tokens, self.channels] = flat(x.astype(ref.dtype))


class Grid:
    """Steps are (row, heads, chunks). Chunks run in order, and the state stays in VMEM."""

    def __init__(self, inputs: Inputs, blocks: Blocks, reverse: bool):
        batch, heads, _, length = inputs.beta.shape
        room = blocks.step * 2 // inputs.q.dtype.itemsize
        self.heads = divisor_for_cores(heads, room, cores_per_row(batch))
        self.chunks = largest_divisor(length // CHUNK, room // self.heads)
        self.group = min(blocks.group, self.heads)
        self.delay = blocks.delay * blocks.group
        self.reverse = reverse
        rows, width = self.chunks * CHUNK, self.heads * HEAD_SIZE
        self.shape = (batch, heads // self.heads, length // rows)
        self.saved_axes = (batch, length // CHUNK, heads)

        at = self._at
        matrices = (self.heads, HEAD_SIZE, HEAD_SIZE)
        self.tokens = pl.BlockSpec((None, rows, width), lambda b, h, c: (b, at(c), h))
        self.tags = pl.BlockSpec((None, 1, rows), lambda b, h, c: (b, 0, at(c)))
        self.state = pl.BlockSpec((None, *matrices), lambda b, h, c: (b, h, 0, 0))
        self.row_sum = pl.BlockSpec((None, 1, width), lambda b, h, c: (b, 0, h))
        beta = pl.BlockSpec((None, self.heads, 1, rows), lambda b, h, c: (b, h, 0, at(c)))
        channel = pl.BlockSpec((1, width), lambda b, h, c: (0, h))
        self.inputs = Inputs._make([*[self.tokens] * 4, beta, channel, channel, self.state])

    def _at(self, step: Array) -> Array:
        return self.shape[2] - 1 - step if self.reverse else step

    def saved(self, arrays: Saved | None) -> Saved | None:
        def spec(x: Any) -> pl.BlockSpec:
            block = (None, self.chunks, self.heads, *x.shape[3:])
            return pl.BlockSpec(block, lambda b, h, c: (b, self._at(c), h, 0, 0))

        return arrays and Saved(*map(spec, arrays))

    def units(self) -> Iterator[Unit]:
        for chunk in sorted(range(self.chunks), reverse=self.reverse):
            for first in range(0, self.heads, self.group):
                yield Unit(chunk, first, min(self.group, self.heads - first))

    def call(self, kernel: Callable[..., None], state: tuple[int, int], **options: Any) -> Any:
        return pl.pallas_call(
            kernel,
            grid=self.shape,
            scratch_shapes=[pltpu.VMEM((self.heads, *state), jnp.float32)],
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "parallel", "arbitrary"),
                vmem_limit_bytes=VMEM_BYTES,
            ),
            **options,
        )
