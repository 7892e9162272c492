"""The work of a chip's vector unit, which is what limits decoding with experts in MXFP4."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from k3jax.costs.program import read_program
from k3jax.parallel.chips import Chip
from pallas_kernels.experts.mxfp4 import GROUP, Packed, even_and_odd_rows, row_pairs

_FREE = ("reshape", "broadcast_in_dim", "bitcast_convert_type")


def vector_ops(function: Callable[..., Any], *arguments: Any) -> int:
    """One for each element that an op writes. A change of type that keeps the size is free."""
    return sum(
        math.prod(op.outputs[0].shape)
        for op in read_program(jax.jit(function).trace(*arguments)).ops
        if op.name not in _FREE
        and not (op.name == "convert_element_type" and op.inputs[0].bytes == op.outputs[0].bytes)
    )


def mxfp4_ops_per_weight(chip: Chip) -> float:
    """As this chip's grouped matmul decodes them."""
    rows, columns = 256, 128
    parts = (jax.ShapeDtypeStruct((rows // n, columns), jnp.uint8) for n in (2, GROUP))
    decode = row_pairs if chip.platform == "tpu" else even_and_odd_rows
    return vector_ops(decode, Packed._make(parts)) / (rows * columns)
