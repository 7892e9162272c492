"""What replaying a kernel's schedule must know of one TPU core.

The bandwidths are those of Pallas's `get_tpu_info`. Plans use the makers' figures for whole
devices, which are in k3jax/parallel/chips.py.
"""

import dataclasses

HBM_EFFICIENCY = 0.85  # Reported for large copies on v5e, and assumed for the rest.
DMA_LATENCY_S = 300e-9  # Likewise.


@dataclasses.dataclass(frozen=True)
class Core:
    """One TensorCore. A v5p or tpu7x chip has two; v5e and v6e have one."""

    topology: str
    clock_hz: float
    hbm_bytes_per_s: float
    branch_delay_slots: int
    chip_config: str = "default"


CHIPS = {
    "v5e": Core("v5e:2x2", 1.5e9, 0.82e12, 4),
    "v5p": Core("v5p:2x2x1", 1.75e9, 1.23e12, 4, chip_config="legacy"),  # No megacore.
    "v6e": Core("v6e:2x2", 1.75e9, 1.64e12, 4),
    "tpu7x": Core("tpu7x:2x2x1", 2.2e9, 3.7e12, 6),
}


class CostError(Exception):
    """The target did not compile, or its dump could not be understood."""
