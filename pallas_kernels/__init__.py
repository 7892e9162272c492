"""Kernels for Kimi K3. Arrays in, arrays out; nothing here depends on the model."""

from pallas_kernels.delta_attention.api import choose_kda, kda
from pallas_kernels.delta_attention.step import kda_step

__all__ = ["choose_kda", "kda", "kda_step"]
