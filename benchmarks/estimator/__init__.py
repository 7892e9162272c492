"""Estimates a JAX function's time on one TPU TensorCore, with no TPU. It needs Linux and libtpu.

1. `compiling`: libtpu compiles the function for the chip, and dumps the schedule of every op, one
   line a cycle. That covers Pallas kernels, XLA's fusions, and the program that calls them.
2. `schedule` parses those, and `replay` runs their scalar instructions, which gives the true trip
   counts, branches and DMAs. DMAs queue on one HBM channel, and a wait stalls the core.
3. `report` adds it up.

Left out are instruction fetch, VMEM bank conflicts, slow strided DMAs, SparseCores, collectives and
the host. Data is unknown, so a branch on it counts as run, and a loop over it as run once. The
dumps are a debugging aid, so compare only estimates from one version of libtpu.
"""

from benchmarks.estimator.chips import CHIPS, CostError
from benchmarks.estimator.report import describe, estimate

__all__ = ["CHIPS", "CostError", "describe", "estimate"]
