"""Every TPU kernel in the simulator, as on a v5p: two cores, race detection, and NaN in new memory.

The jobs and references are those of `k3jax check`, at the sizes that it runs on a real chip.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from k3jax.checking.accuracy import KERNEL_LIMITS, compare
from k3jax.checking.cases import kernels
from k3jax.checking.kernel_jobs import Size
from k3jax.checking.kernels import cotangents_for, everything

pytestmark = [pytest.mark.slow, pytest.mark.ci]

V5P = jax.sharding.AbstractDevice("TPU v5", 2, "tpu")
JOBS = {kernel.name: kernel.checked for kernel in kernels()}


def simulator(cores_used):
    def record(token, _, core):
        jax.debug.callback(lambda core: cores_used.add(int(core)), core)
        return token

    return pltpu.InterpretParams(
        num_cores_or_threads=2,
        detect_races=True,
        on_race="raise",
        uninitialized_memory="nan",
        out_of_bounds_reads="raise",
        grid_point_recorder=record,
    )


def as_on_a_v5p(function, *arguments):
    """Traces for that chip, so that the kernels pick its tiles, and runs the trace here."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=V5P)):
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = jax.jit(jax.extend.core.jaxpr_as_fun(traced))(*jax.tree.leaves(arguments))
    return jax.device_get(jax.tree.unflatten(jax.tree.structure(shapes), results))


@pytest.fixture(autouse=True)
def fresh_simulator():
    yield
    pltpu.reset_tpu_interpret_mode_state()


@pytest.mark.parametrize("name", JOBS)
def test_both_cores_work_with_no_race_and_read_nothing_unwritten(name):
    # The simulator cannot update in place an array that ends in part of a block.
    job, cores_used = JOBS[name](Size.TIMED if name == "KDA in decode" else Size.CHECKED), set()
    run = functools.partial(job.run, implementation="tpu", interpret=simulator(cores_used))
    cotangents = cotangents_for(job, functools.partial(job.run, implementation="xla"))
    got = as_on_a_v5p(everything(job, run), cotangents, job.constants, *job.inputs)
    cotangents, inputs = jax.tree.map(lambda x: x.astype(np.float32), (cotangents, job.inputs))
    want = jax.jit(everything(job, job.reference))(cotangents, job.constants, *inputs)
    assert compare([got], want, KERNEL_LIMITS)["Result"] == "ok"
    assert cores_used == {0, 1}


def test_the_simulator_does_notice_two_cores_writing_one_block():
    def kernel(out):
        out[...] = jnp.ones(out.shape)

    racy = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((8, 128), jnp.float32),
        grid=(2,),
        out_specs=pl.BlockSpec((8, 128), lambda _: (0, 0)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
        interpret=simulator(set()),
    )
    with pytest.raises(jax.errors.JaxRuntimeError, match="RACE DETECTED"):
        as_on_a_v5p(racy)
