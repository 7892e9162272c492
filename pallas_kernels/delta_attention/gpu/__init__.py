"""KDA as Pallas kernels for NVIDIA GPUs, through Triton, with the maths of `xla.py`.

One kernel a direction would leave most of a GPU idle. So each direction has one that is parallel
over chunks (`prepare`, `gradients`), and one that walks the chunks in order with only the matmuls
that need the state (`scan`).
"""

from pallas_kernels.delta_attention.gpu.call import (
    HEAD_SIZES,
    Blocks,
    Launch,
    choose_blocks,
    fused_kda,
    unsupported,
)

__all__ = ["HEAD_SIZES", "Blocks", "Launch", "choose_blocks", "fused_kda", "unsupported"]
