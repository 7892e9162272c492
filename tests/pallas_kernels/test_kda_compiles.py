"""The interpreter accepts what a chip's compiler may not, so the kernels are compiled too."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest

from benchmarks import gpu_compile
from k3jax.checking import kernel_jobs
from k3jax.checking.kda_job import KdaJob
from k3jax.checking.kernel_jobs import Size
from k3jax.costs.matmuls import kernel_flops
from k3jax.costs.program import read_program
from k3jax.costs.tasks import group_into_tasks
from k3jax.costs.timing import every_task
from k3jax.parallel.chips import CHIPS
from pallas_kernels import kda, kda_step
from pallas_kernels.convolution.api import short_convolution
from pallas_kernels.gated_norm.api import gated_norm
from tests.helpers import TOPOLOGIES, tpu_devices

JOBS = {
    "packed": {"dtype": "bfloat16", "length": 300, "heads": 3, "packed": True},
    "float32": {"dtype": "float32", "length": 128, "heads": 2, "packed": False},
    "fullest": {"dtype": "bfloat16", "length": 256, "heads": 96, "packed": True},
    "fullest float32": {"dtype": "float32", "length": 256, "heads": 32, "packed": True},
}
GPU_KERNELS = ["kda_prepare", "kda_scan", "kda_reverse_scan", "kda_gradients"]


def gradient_and_shapes(dtype, length, heads, packed):
    def loss(inputs, state, segment_ids):
        out, state = kda(*inputs, initial_state=state, segment_ids=segment_ids)
        return jnp.sum(out**2) + jnp.sum(state**2)

    inputs = [array(dtype, 2, length, heads, 128)] * 4 + [array(dtype, 2, length, heads)]
    inputs += [array("float32", heads), array("float32", heads, 128)]
    segment_ids = array("int32", 2, length) if packed else None
    return jax.grad(loss, (0, 1)), inputs, array("float32", 2, heads, 128, 128), segment_ids


def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def compile_for(chip, function, *shapes, **options):
    mesh = jax.sharding.Mesh(tpu_devices(chip)[:1], ("x",))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        jitted = jax.jit(function, in_shardings=jax.NamedSharding(mesh, jax.P()), **options)
        return jitted.lower(*shapes).compile()


def kernels_of(compiled):
    calls = re.findall(r'%(\S+) = .*"tpu_custom_call"', compiled.as_text())
    return [re.search(r"(kda|conv|norm)_[a-z]+", name)[0] for name in calls]


@pytest.mark.parametrize(
    "job",
    [pytest.param(job, marks=pytest.mark.slow if "fullest" in job else ()) for job in JOBS],
)
@pytest.mark.parametrize("chip", TOPOLOGIES)
def test_both_tpu_kernels_are_chosen_and_compile(chip, job):
    compiled = compile_for(chip, *gradient_and_shapes(**JOBS[job]))
    assert kernels_of(compiled) == ["kda_forward", "kda_backward"]


def test_the_tpu_kernels_compile_under_vmap():
    function, *shapes = gradient_and_shapes(**JOBS["packed"] | {"length": 128, "heads": 1})
    shapes = jax.tree.map(lambda x: array(x.dtype, 2, *x.shape), shapes)
    assert compile_for("v6e", jax.vmap(function), *shapes).as_text().count('"tpu_custom_call"') == 2


@pytest.mark.parametrize(
    ("rows", "heads", "dtype", "lower_bound"), [(3, 32, "bfloat16", -5.0), (2, 5, "float32", None)]
)
@pytest.mark.parametrize("chip", TOPOLOGIES)
def test_a_step_compiles_and_updates_the_state_in_place(chip, rows, heads, dtype, lower_bound):
    state = array("float32", rows, heads, 128, 128)
    shapes = [array(dtype, rows, heads, 128)] * 4 + [array(dtype, rows, heads)]
    shapes += [array("float32", heads), array("float32", heads, 128), state]
    compiled = compile_for(chip, lambda *x: kda_step(*x, lower_bound), *shapes, donate_argnums=7)
    assert kernels_of(compiled) == ["kda_step"]
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == 4 * state.size > memory.temp_size_in_bytes


@pytest.mark.parametrize("chip", TOPOLOGIES)
def test_the_kernels_around_kda_compile(chip):
    def loss(x, taps, weight, segment_ids):
        x = short_convolution(x, taps, segment_ids=segment_ids)
        return jnp.sum(gated_norm(x, x, weight, 1e-5) ** 2)

    shapes = [array("bfloat16", 2, 200, 256), array("float32", 4, 256), array("float32", 128)]
    compiled = compile_for(chip, jax.grad(loss, (0, 1, 2)), *shapes, array("int32", 2, 200))
    assert kernels_of(compiled) == [
        "conv_forward",
        "norm_forward",
        "norm_backward",
        "conv_backward",
    ]


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend")
@pytest.mark.parametrize("name", gpu_compile.GPUS)
def test_the_gpu_kernels_are_chosen_and_lower_for_cuda(name):
    chip = jax.sharding.AbstractDevice(f"NVIDIA {name}", None, "cuda")
    function, *shapes = gradient_and_shapes(**JOBS["packed"])
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        text = jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
    pattern, wanted = r'name = "(kda_\w+)"', GPU_KERNELS
    if name == "H100":
        pattern, wanted = r"(kda_\w+)_mosaic_gpu", ["kda_forward", "kda_reverse", "kda_gradients"]
    assert re.findall(pattern, text) == wanted


@pytest.mark.parametrize(
    "make_job", [kernel_jobs.kda_decoding, kernel_jobs.mla, kernel_jobs.experts, kernel_jobs.paged]
)
def test_hoppers_other_kernels_are_chosen_and_lower_for_cuda_under_vmap(make_job):
    """The gate runs this on the oldest JAX too."""
    chip, job = jax.sharding.AbstractDevice("NVIDIA H100", None, "cuda"), make_job(Size.TOY)
    run = jax.vmap(functools.partial(job.run, job.constants))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        traced = jax.jit(run).trace(*(array(x.dtype, 2, *x.shape) for x in job.inputs))
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_hoppers_forward_pass_moves_at_most_700_mb_on_128_multiprocessors():
    chip, job = jax.sharding.AbstractDevice("NVIDIA H100", None, "cuda"), KdaJob(packed=True)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        traced = jax.jit(lambda ids, *x: job.ours(x, ids, None)).trace(*job.shapes())
        tasks = [task for _, task in every_task(group_into_tasks(read_program(traced)))]
    assert 5 * 8192 * 4096 * 2 < sum(task.bytes for task in tasks) <= 700e6
    kernels = [task.op for task in tasks if task.kind.startswith("kda_")]
    assert [math.prod(op.equation.params["meshes"][0].grid) for op in kernels] == [128, 128]
    # In products of 64 x 64 x 64, a chunk's second pass has 10 for the decays, 6 for the scores,
    # and for each half of the state 2 + 1 for U, 2 + 1 for the output, and 2 for the new state.
    assert (
        kernel_flops(kernels[1], CHIPS["h100"]).written == (10 + 6 + 2 * 8) * 2 * 64**3 * 128 * 32
    )
