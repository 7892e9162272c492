"""The table of chips, against the figures that Pallas has for the same TPUs."""

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

from k3jax.parallel.chips import peak_flops


@pytest.mark.parametrize(
    ("kind", "cores"),
    [("TPU v4", 2), ("TPU v5 lite", 1), ("TPU v5p", 2), ("TPU v6e", 1), ("TPU7x", 1)],
)
def test_a_devices_peak_is_that_of_its_cores(kind, cores):
    chip = jax.sharding.AbstractDevice(kind, cores, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        each = pltpu.get_tpu_info().bf16_ops_per_second
    assert peak_flops(kind) == pytest.approx(cores * each, rel=0.01)


def test_a_cpu_has_no_known_peak():
    assert peak_flops("cpu") is None
