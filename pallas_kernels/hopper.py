"""What the kernels for NVIDIA's Hopper share, in Mosaic GPU. All their synchronisation is here.

A kernel's "thread" is a warpgroup: four warps that hold each array between them. Shared memory is
also read by two units that run on their own, the tensor cores (`wgmma`) and the copy engine (TMA).
Pallas's interpreter sees no race with the tensor cores, so the kernels keep to these rules:

1. Shared memory is written only by `share`, `send`, `fetch` and `pipelined`. When they hand it
   over, the warpgroup and both units see the new values.
2. Only `product` starts the tensor cores, and they have finished when it returns.
3. A tile that was sent may still be being read. Only `send` writes to it before `await_sent`.
4. What one warpgroup wrote or read, the other touches only after both have called `meet`.
5. Two warpgroups never reduce over rows. Mosaic would give them the same scratch memory for it.
"""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.scopes import repeated

MULTIPROCESSORS = 132  # Of an H100 SXM or an H200.
SIDE = 64  # A product has a multiple of this many rows, and a tile of this many columns.
LONGEST_SIDE = 65_535  # Of a grid, for its last axis but one, and for those before it together.
ROW_UNIT = 8  # The copy engine takes a tile's rows in runs of this many.
WGMMA = plgpu.Layout.WGMMA

type Ref = Any
type Index = Array | int
type Copies = Sequence[tuple[Ref, Ref]]  # Each from HBM to shared memory.


def lacks_interpreter() -> str | None:
    """Says that these kernels cannot be interpreted, if they cannot. They still compile."""
    if jax.__version_info__ < (0, 12, 1):
        return f"interpreting the Hopper kernels needs jax 0.12.1 or later, not {jax.__version__}"
    return None


def _interpreter(warpgroups: int) -> Any:
    if reason := lacks_interpreter():
        raise ValueError(f"{reason.capitalize()}.")
    # Each warpgroup blocks one of XLA's threads, as does their caller. With fewer, it would hang.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if max(cores or 1, len(jax.devices("cpu"))) <= warpgroups:
        raise ValueError(
            "Interpreting the Hopper kernels needs three cores or three CPU devices; set "
            "JAX_NUM_CPU_DEVICES=4."
        )
    return plgpu.InterpretGPUParams(detect_races=True)


def launch(
    body: Callable[..., None],
    name: str,
    out_type: Any,
    scratch: dict[str, Any],
    grid: dict[str, int],
    interpret: Any,
    warpgroups: int = 1,
) -> Callable[..., Any]:
    """`body` gets the operands, a list's results, and the `scratch` by name.

    The grid's last axis changes fastest. A body finds its place with `place`.
    """
    *slowest, middle, _ = 1, 1, *grid.values()
    if max(math.prod(slowest), middle) > LONGEST_SIDE:
        raise ValueError(
            f"{name}: a GPU cannot launch a grid of {grid}; split the batch, or use "
            "implementation='xla'."
        )
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(f"grid_{name}" for name in grid),
        num_threads=warpgroups,
        thread_name="grid_warpgroup",
        kernel_name=name,
        # The default semantics infers layouts, which takes over ten times as long.
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=1024,
        ),
        interpret=_interpreter(warpgroups) if interpret else None,
    )


def place(axis: str) -> Array:
    """Along an axis of the grid, or "warpgroup". The prefix keeps these apart from a mesh's."""
    return jax.lax.axis_index(f"grid_{axis}")


def tiles(*shape: int, dtype: Any = jnp.bfloat16) -> Any:
    """Shared memory in the layout that the tensor cores read. It can be cut every 64 columns."""
    size = jnp.dtype(dtype).itemsize
    swizzle = min(128, SIDE * size)
    tiling = plgpu.TilingTransform((8, swizzle // size))  # type: ignore[abstract]
    transforms = (tiling, plgpu.SwizzleTransform(swizzle))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def barrier(arrivals: int, count: int = 1) -> Any:
    """For so many copies at a time, or for `meet`, so many warpgroups."""
    return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count)


def block(number: Index, size: int = SIDE) -> Any:
    return pl.ds(number * size, size)


def share(ref: Ref, value: Array, is_tile: bool = True) -> Ref:
    """Mosaic puts a barrier before the store, so the other warps' products have finished too."""
    if is_tile:
        ref[...] = value.astype(ref.dtype)
    else:
        store(ref, value)
    plgpu.commit_smem()
    return ref


def product(*pairs: tuple[Array | Ref, Ref], start: Array | None = None) -> Array:
    """`start` plus the sum of a @ b, in float32. Each b is in shared memory; a may be a value."""

    def accumulate(total: Ref) -> None:
        for a, b in pairs:
            with repeated("flops", 2 * a.shape[0] * a.shape[1] * b.shape[1]):
                plgpu.wgmma(total, a, b)

    def from_zero(total: Ref) -> Array:
        accumulate(total)
        return total[...]

    # Both reading an accumulator and the end of `run_state` wait for the tensor cores.
    if start is not None:
        return pl.run_state(accumulate)(plgpu.ACC.init(start))
    return pl.run_scoped(
        from_zero, plgpu.ACC((pairs[0][0].shape[0], pairs[0][1].shape[1]), jnp.float32)
    )


def _start(copies: Copies, arrived: Ref) -> None:
    for source, target in copies:
        plgpu.copy_gmem_to_smem(source, target, arrived)


def fetch(copies: Copies, arrived: Ref, later: Sequence[Ref] = ()) -> None:
    """Waits for the copies. What will be fetched `later` is meanwhile brought into the L2 cache."""
    _start(copies, arrived)
    for source in later:
        plgpu.async_prefetch(source)
    plgpu.barrier_wait(arrived)


def fetch_for_both(copies: Copies, arrived: Ref) -> None:
    """One warpgroup starts the copies, and both wait for them."""
    pl.when(place("warpgroup") == 0)(lambda: _start(copies, arrived))
    plgpu.barrier_wait(arrived)


def send(ref: Ref, target: Ref, value: Array | None = None, transposed: bool = False) -> None:
    """Starts to copy a tile to HBM, having first written `value` or its transpose there."""
    if value is not None:
        await_sent()
        if transposed:
            share(ref.T, plgpu.layout_cast(value.astype(ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED))
        else:
            share(ref, value)
    plgpu.copy_smem_to_gmem(ref, target)


def send_rows(ref: Ref, target: Ref, value: Array, start: Array, stop: Array) -> None:
    """`send` for those rows alone, through plain shared memory, which can be cut at any row.

    A copy's size is fixed when it is compiled, so there is one for each bit of their number.
    """
    await_sent()
    share(ref, value, is_tile=False)
    for bit in range(len(value).bit_length()):
        rows = pl.ds(start + ((stop - start) & (1 << bit) - 1), 1 << bit)
        copy = functools.partial(plgpu.copy_smem_to_gmem, ref.at[rows], target.at[rows])
        pl.when((stop - start) & 1 << bit != 0)(copy)


def await_sent(is_last: bool = False) -> None:
    """Until the tiles may be written again, or at a kernel's end, until their copies are whole."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=not is_last)


def meet(met: Ref | None) -> None:
    """Waits for the other warpgroup, if there is one. It also orders loads before later copies."""
    plgpu.commit_smem()
    if met is not None:
        plgpu.barrier_arrive(met)
        plgpu.barrier_wait(met)


def pipelined[T](
    steps: Index,
    copies: Callable[[Index, Index], Copies],
    body: Callable[[Array, Array, T], T],
    carry: T,
    arrived: Ref,
    met: Ref | None = None,
) -> T:
    """Folds `body(step, slot, carry)` over the steps, with their `copies(step, slot)` under way.

    There is a slot for each barrier in `arrived`. Two warpgroups share the slots, given `met`.
    """
    slots = arrived.shape[0]

    def start(step: Index) -> None:
        @pl.when((step < steps) & (place("warpgroup") == 0))
        def _() -> None:
            slot = jax.lax.rem(step, slots)
            _start(copies(step, slot), arrived.at[slot])

    def run(step: Array, carry: T) -> T:
        slot = jax.lax.rem(step, slots)
        plgpu.barrier_wait(arrived.at[slot])
        carry = body(step, slot, carry)
        meet(met)
        start(step + slots)
        return carry

    pl.loop(0, slots)(start)
    return jax.lax.fori_loop(0, steps, run, carry)


def pinned[T](values: T) -> T:
    """Computed by here. The compiler might put off a sum, and spill its terms meanwhile."""
    return jax.lax.optimization_barrier(values)


def zeros(*shape: int) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), WGMMA)


def load_vector(ref: Ref, axis: int) -> Array:
    """A vector that runs along this axis of a product: 0 has a value for each of its rows."""
    return plgpu.load(ref, layout=WGMMA.reduce(1 - axis), optimized=False)


def load(ref: Ref) -> Array:
    """Straight from HBM to registers, in pairs of elements."""
    return plgpu.load(ref, layout=WGMMA, optimized=False)


def load_transposed(ref: Ref) -> Array:
    return plgpu.layout_cast(plgpu.load(ref.T, layout=plgpu.Layout.WGMMA_TRANSPOSED), WGMMA)


def store(ref: Ref, value: Array) -> None:
    """Straight from registers to HBM, which suits vectors and float32."""
    if jax.__version_info__ < (0, 12):  # Where there is no `store`, and this is what it does.
        ref[...] = value.astype(ref.dtype)
    else:
        plgpu.store(ref, value.astype(ref.dtype), optimized=False)


def spread(vector: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Broadcasts a vector that runs along `axis`."""
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, shape, (axis,)), WGMMA)


def scale_rows(x: Array, factors: Array) -> Array:
    return x.astype(jnp.float32) * spread(factors, x.shape, 0)


def indices(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=WGMMA)


def keep(mask: Array, x: Array) -> Array:
    return jnp.where(mask, x, jnp.zeros((), x.dtype))


def clear_rows(ref: Ref, is_kept: Callable[[tuple[int, ...]], Array]) -> None:
    """Zeroes the other rows of a tile, which may hold any bits."""

    @pl.loop(0, ref.shape[1] // SIDE)
    def _(number: Array) -> None:
        part = ref.at[:, block(number)]
        share(part, keep(is_kept(part.shape), part[...]))


def reciprocal(x: Array) -> Array:
    """Of positive numbers, to 22 bits. A division, being exact, takes more instructions."""
    return jnp.square(jax.lax.rsqrt(x))
