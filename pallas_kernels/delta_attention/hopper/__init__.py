"""KDA as Pallas kernels for NVIDIA's Hopper, in Mosaic GPU, with the maths of `xla.py`.

`forward` walks a row's chunks, and keeps all that it works out for them in shared memory. Where
rows and heads are too few to fill the GPU, `call` cuts the rows into pieces. The backward pass is
`reverse`, which carries the state's gradient, and then `gradients`, which is parallel over chunks.
"""

from pallas_kernels.delta_attention.hopper.call import fused_kda, fused_piece, unsupported
from pallas_kernels.delta_attention.hopper.step import (
    fused_step,
    fused_step_in_slots,
    unsupported_step,
)

__all__ = [
    "fused_kda",
    "fused_piece",
    "fused_step",
    "fused_step_in_slots",
    "unsupported",
    "unsupported_step",
]
