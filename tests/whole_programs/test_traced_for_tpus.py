"""What a TPU would be asked to do, read from whole programs. This needs no libtpu.

They are traced as for a user who has set JAX's default precision, which must reach no matmul.
"""

import functools
import math

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

from k3jax.planning.topology import absent_devices
from tests.whole_programs import programs
from tests.whole_programs.programs import named

pytestmark = [pytest.mark.slow, pytest.mark.ci]

DEFAULT, HIGHEST = ((jax.lax.Precision(name),) * 2 for name in ("default", "highest"))
MIB = 2**20
DEFAULT_VMEM_LIMIT = 16 * MIB  # For a kernel that names none: a v5e's, which is the least.
FLOAT32 = {"model__dtype": "float32"}
PACKED = {"model__packed_experts": True, "model__lora_rank": 16}
CASES = {
    "train small v5e": ("v5e:2x2", "small", {}),
    "train small v6e float32": ("v6e:2x2", "small", FLOAT32),
    "train small v5p": ("v5p:2x2x4", "small", {}),
    "train kimi_linear v5p": ("v5p:2x2x2", "kimi_linear", {}),
    "train k3 v5p": ("v5p:8x8x16", "k3", {}),
    "train k31 v5p": ("v5p:8x8x16", "k31", {"model__layers": "KKS"}),
    "train k3_1m v5p": ("v5p:8x8x16", "k3_1m", {}),
    "train k3_lora v5p": ("v5p:2x4x4", "k3_lora", {}),
    "train k3_tpu7x tpu7x": ("tpu7x:8x8x16", "k3_tpu7x", {}),
    "serve small v5e, 128 slots": ("v5e:1x1", "small", {"slots": 128}),
    "serve small v5p float32": ("v5p:1x1x1", "small", FLOAT32),
    "serve kimi_linear v6e": ("v6e:2x2", "kimi_linear", {}),
    "serve k3 v5p": ("v5p:2x4x4", "k3", PACKED),
    "serve k31 v5p": ("v5p:2x4x4", "k31_lora", {"model__layers": "KKS", "model__indexer": None}),
    "serve k3 tpu7x": ("tpu7x:2x2x4", "k3", PACKED),
}
every_case = pytest.mark.parametrize("case", CASES)


@functools.cache
def traced(case):
    """The case's ops and its chip's description. It also lowers to Mosaic."""
    topology, preset, settings = CASES[case]
    devices = absent_devices(topology, on_paper=True)
    engine = {key: value for key, value in settings.items() if "__" not in key}
    config = programs.shallow(preset, **{key: settings[key] for key in settings.keys() - engine})
    if case.startswith("train"):
        mesh = programs.training_mesh(config, devices)
    else:
        mesh = programs.engine_mesh(programs.served_model(config), devices)
    users_default = "highest" if config.model.dtype == "bfloat16" else "bfloat16"
    with mesh, jax.default_matmul_precision(users_default):
        if case.startswith("train"):
            wholes = [programs.training_step(config)]
        else:
            wholes = programs.engine_programs(programs.served_model(config), **engine).values()
        for whole in wholes:
            whole.lower(lowering_platforms=("tpu",))
        ops = [op for whole in wholes for op in programs.operations(whole)]
        return ops, pltpu.get_tpu_info()


def kernels(case):
    found = named(traced(case)[0], "pallas_call")
    assert len({op.kernel for op in found}) >= 4
    return found


def padded_bytes(ref, rows):
    """The last axis fills whole registers of 32-bit lanes, and the one before it `rows` of them."""
    *leading, height, width = (1, 1, *ref.shape)
    packing = 4 // ref.dtype.itemsize
    if rows == 1:
        return math.prod(leading) * height * 512 * math.ceil(width / packing / 128)
    return math.prod(leading) * rows * math.ceil(height / packing / rows) * 512 * -(-width // 128)


def memory(op):
    """The bytes of SMEM and of VMEM in a kernel's arguments. Blocks are double-buffered."""
    refs = [variable.aval for variable in op.equation.params["jaxpr"].invars]
    first_scratch = len(refs) - op.equation.params["grid_mapping"].num_scratch_operands
    smem = vmem = 0
    for place, ref in enumerate(refs):
        space = str(ref.memory_space).lower()
        if "smem" in space:
            smem += padded_bytes(ref, rows=1)
        elif "any" not in space and "semaphore" not in space:
            vmem += padded_bytes(ref, rows=8) * (2 if place < first_scratch else 1)
    return smem, vmem


def parallel_extents(op):
    grid = op.equation.params["grid_mapping"]
    kinds = op.equation.params["compiler_params"].dimension_semantics
    return [size for size, kind in zip(grid.grid, kinds, strict=True) if kind == "parallel"]


@every_case
def test_float32_is_never_rounded_and_bfloat16_never_asks_for_more(case):
    matmuls = named(traced(case)[0], "dot_general")
    assert sum(op.kernel is not None for op in matmuls) >= 10
    wrong = set()
    for op in matmuls:
        dtypes = {str(x.aval.dtype) for x in op.equation.invars}
        precision = op.equation.params["precision"]
        if dtypes == {"float32"}:
            allowed = {HIGHEST, DEFAULT} if op.is_widened else {HIGHEST}
        else:
            allowed = {DEFAULT}
        if precision not in allowed:
            wrong.add((op.kernel, *sorted(dtypes), str(precision)))
    assert not wrong


@every_case
def test_every_kernel_fits_its_scalar_and_vector_memory(case):
    chip = traced(case)[1]
    for op in kernels(case):
        smem, vmem = memory(op)
        limit = op.equation.params["compiler_params"].vmem_limit_bytes or DEFAULT_VMEM_LIMIT
        # The compiler needs some of each for itself, and for a kernel's intermediate values.
        assert smem <= 0.75 * chip.smem_capacity_bytes, op.kernel
        assert 0 < vmem <= 0.75 * limit, op.kernel
        assert limit <= chip.vmem_capacity_bytes, op.kernel


@pytest.mark.parametrize("case", [case for case in CASES if "v5p" in case])
def test_both_cores_of_a_v5p_get_work(case):
    assert traced(case)[1].num_cores == 2

    def busiest_share(op):
        return min((math.ceil(size / 2) / size for size in parallel_extents(op)), default=1)

    # Three tiles are the most uneven split that a preset's sizes force.
    assert {op.kernel for op in kernels(case) if busiest_share(op) > 2 / 3} == set()
