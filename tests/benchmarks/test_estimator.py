"""The estimator, on a matmul whose cost follows from the chip's published figures."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks.estimator import CostError, describe, estimate

pytest.importorskip("libtpu", reason="the TPU compiler is not installed")
HERE = "tests.benchmarks.test_estimator"


def product(rows, size):
    return jnp.matmul, [jax.ShapeDtypeStruct((n, size), jnp.bfloat16) for n in (rows, size)]


@pytest.mark.parametrize(("rows", "size"), [(4096, 4096), (8, 8192)])
def test_a_matmul_is_near_its_roofline(rows, size):
    report = estimate(f"{HERE}:product", "v5e", rows=rows, size=size)
    roofline = 1e6 * max(2 * rows * size**2 / 197e12, 2 * (size + 2 * rows) * size / 0.82e12)
    assert not report["gaps"]
    assert roofline < report["time_us"] < 1.3 * roofline
    assert f"Estimate: {report['time_us']:,.0f} µs" in describe(report)


def test_a_target_that_fails_is_named_with_its_error():
    with pytest.raises(CostError, match=r"product for v6e failed: TypeError.*'size'"):
        estimate(f"{HERE}:product", "v6e", rows=8)
