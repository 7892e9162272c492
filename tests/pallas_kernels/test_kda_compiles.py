"""The interpreter accepts what a TPU's compiler may not, so the kernels are compiled too."""

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels import kda
from tests.helpers import TOPOLOGIES, tpu_devices

JOBS = {
    "packed": {"dtype": "bfloat16", "length": 1000, "heads": 32, "packed": True},
    "plain": {"dtype": "bfloat16", "length": 1024, "heads": 3, "packed": False},
    "float32": {"dtype": "float32", "length": 256, "heads": 2, "packed": True},
}


def compile_gradient(chip, dtype, length, heads, packed):
    mesh = jax.sharding.Mesh(tpu_devices(chip)[:1], ("x",))

    def array(dtype, *shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P()))

    def loss(inputs, state, segment_ids):
        out, state = kda(*inputs, initial_state=state, segment_ids=segment_ids)
        return jnp.sum(out**2) + jnp.sum(state**2)

    inputs = [array(dtype, 2, length, heads, 128)] * 4 + [array(dtype, 2, length, heads)]
    inputs += [array("float32", heads), array("float32", heads, 128)]
    segment_ids = array("int32", 2, length) if packed else None
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        gradient = jax.jit(jax.grad(loss, (0, 1)))
        return gradient.lower(inputs, array("float32", 2, heads, 128, 128), segment_ids).compile()


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("chip", TOPOLOGIES)
def test_both_kernels_are_chosen_and_compile(chip, job):
    text = compile_gradient(chip, **JOBS[job]).as_text()
    calls = [line.split("=")[0] for line in text.splitlines() if '"tpu_custom_call"' in line]
    assert len(calls) == 2
    assert "kda_forward" in calls[0]
    assert "kda_backward" in calls[1]
