"""MXFP4, the format of the released experts: 4-bit floats, and a power-of-two scale per 32."""

import numpy as np

from pallas_kernels.experts.mxfp4 import GROUP

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
# Each byte's two values, low nibble first.
_PAIRS = np.stack([_VALUES[np.arange(256) & 15], _VALUES[np.arange(256) >> 4]], axis=-1)
_SCALES = np.append(np.exp2(np.arange(255.0) - 127), np.nan).astype(np.float32)


def decode(packed: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """uint8 [out, in / 2] and uint8 [out, in / 32] -> float32 [out, in], exact in bfloat16 too."""
    groups = _PAIRS[packed].reshape(*scales.shape, GROUP)
    return (groups * _SCALES[scales][..., None]).reshape(len(packed), -1)
