"""KDA as fused Pallas TPU kernels: one forward, one backward, and one for a single token.

A chunk of one head is a chain of matmuls on 128 x 128 arrays, with the maths of `xla.py`. Each
array here has a leading axis G, for a few heads that go through the chain side by side.
"""

from pallas_kernels.delta_attention.tpu.blocks import Blocks
from pallas_kernels.delta_attention.tpu.call import BACKWARD, FORWARD, fused_kda, unsupported
from pallas_kernels.delta_attention.tpu.piece import fused_piece
from pallas_kernels.delta_attention.tpu.step import (
    fused_step,
    fused_step_in_slots,
    unsupported_step,
)

__all__ = [
    "BACKWARD",
    "FORWARD",
    "Blocks",
    "fused_kda",
    "fused_piece",
    "fused_step",
    "fused_step_in_slots",
    "unsupported",
    "unsupported_step",
]
