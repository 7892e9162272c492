"""The FLOPs of a matmul or of a kernel's matmuls: as written, and as a chip has to run them."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from k3jax.costs.program import MOSAIC_GPU_KERNEL, Block, Op, Value, read_block
from k3jax.parallel.chips import Chip
from pallas_kernels.scopes import read_counts


class Flops(NamedTuple):
    written: float = 0.0
    # With each side padded to the matrix unit's, and with a float32 product at its true cost in
    # bfloat16 FLOPs. This over the peak rate is the time.
    issued: float = 0.0

    def plus(self, other: "Flops", times: float = 1) -> "Flops":
        return Flops(self.written + times * other.written, self.issued + times * other.issued)


def matmul_flops(op: Op, chip: Chip, in_kernel: bool = False) -> Flops:
    params = op.equation.params
    (contracted, _), (batch, _) = params["dimension_numbers"]
    left, right = (Value(x.aval) for x in op.equation.invars)
    depth, count = (math.prod(left.shape[i] for i in axes) for axes in (contracted, batch))
    if not count * depth:
        return Flops()
    rows, columns = (math.prod(x.shape) // (count * depth) for x in (left, right))

    def padded(size: int) -> int:
        return size + -size % chip.matmul_side

    # The right operand is loaded into the matrix unit, and the left streams through it. Outside a
    # kernel, the compiler may swap them.
    area = min(rows * padded(columns), math.inf if in_kernel else columns * padded(rows))
    is_exact = jax.lax.Precision.HIGHEST in (params["precision"] or ())
    passes = chip.float32_passes if is_exact and left.aval.dtype == jnp.float32 else 1
    return Flops(2 * count * rows * depth * columns, 2 * count * area * padded(depth) * passes)


def kernel_flops(op: Op, chip: Chip) -> Flops:
    """Its body's, times its grid, times its label. A side of the grid that varies counts as 1."""
    params = op.equation.params
    share = 1 if op.count is None else op.count
    if op.name == MOSAIC_GPU_KERNEL:
        [grid], [body] = params["meshes"], params["jaxprs"]
        flops = float(share * math.prod(grid.shape.values()) * _warpgroup_flops(body))
        return Flops(flops, flops)
    steps = math.prod(side for side in params["grid_mapping"].grid if isinstance(side, int))
    return Flops().plus(_body_flops(read_block(params["jaxpr"]), chip), float(steps * share))


def _warpgroup_flops(jaxpr: Any) -> Fraction:
    """Each product is labelled with its FLOPs, and some loops are with their trips."""
    total = Fraction()
    for equation in jaxpr.eqns:
        [label] = read_counts(str(equation.source_info.name_stack))[-1:] or [Fraction(1)]
        inside = sum(map(_warpgroup_flops, core.jaxprs_in_params(equation.params)))
        match equation.primitive.name:
            case "wgmma_ref":
                total += label
            case "while":
                total += label * inside
            case _:
                total += equation.params.get("length", 1) * inside
    return total


def _body_flops(block: Block, chip: Chip) -> Flops:
    total = Flops()
    for op in block.ops:
        if op.name == "dot_general":
            total = total.plus(matmul_flops(op, chip, in_kernel=True))
        elif op.name == "cond":
            total = total.plus(max(_body_flops(body, chip) for _, body in op.bodies))
        else:
            for times, body in op.bodies:
                total = total.plus(_body_flops(body, chip), float(times))
    return total
