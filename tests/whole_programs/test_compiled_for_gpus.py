"""The real presets, compiled for GPUs that are not here. `make test-gpu-compiles` runs these."""

import collections
import re

import pytest

from benchmarks import gpu_compile
from k3jax.inference.sizing import SPARE
from k3jax.parallel.chips import CHIPS, GIB
from k3jax.planning import hlo
from k3jax.planning.collectives import read_collectives
from k3jax.planning.gpus import has_cuda_compiler
from k3jax.planning.plan import compile_step, make_plan
from k3jax.planning.topology import absent_devices
from k3jax.training.presets import freeze, with_overrides
from tests.whole_programs import programs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not has_cuda_compiler(), reason="the CUDA compiler is not installed"),
    pytest.mark.filterwarnings("ignore:The Pallas Triton backend"),
]

MIB = 2**20
KDA_KERNELS = {"kda_prepare", "kda_scan", "kda_reverse_scan", "kda_gradients"}
EXPERT_KERNELS = {"grouped_matmul", "grouped_weight_gradient"}
MLA_KERNELS = {"attention_forward", "attention_query_gradient", "attention_key_gradient"}


def kernels_in(compiled):
    calls = [line for line in compiled.as_text().splitlines() if "xla.gpu.triton" in line]
    return {name for call in calls for name in re.findall(r"(?:kda|grouped|attention)_\w+", call)}


def temporaries(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def compiled_step(topology, preset, *overrides):
    config = freeze(with_overrides(preset, overrides))
    with programs.training_mesh(config, absent_devices(topology)):
        return compile_step(programs.training_step(config).lower())


def test_smalls_whole_step_has_the_kernels_in_it():
    compiled, _ = compiled_step("h100:1", "small")
    assert kernels_in(compiled) >= KDA_KERNELS | EXPERT_KERNELS | MLA_KERNELS
    assert temporaries(compiled) < 7 * GIB


def test_kimi_linear_trains_on_sixteen_h100s_at_one_row_of_8k_each():
    settings = {"data.batch_size": "16", "mesh.data": "1", "mesh.fsdp": "2"}
    compiled, needed = compiled_step("h100:16", "kimi_linear", *settings.items())
    assert kernels_in(compiled) >= EXPERT_KERNELS
    assert temporaries(compiled) < 30 * GIB
    assert needed <= CHIPS["h100"].hbm_bytes

    # What the planner reads from the trace is what the compiler made of it.
    config, text = freeze(with_overrides("kimi_linear", settings.items())), compiled.as_text()
    plan = make_plan(config, absent_devices("h100:16", on_paper=True), CHIPS["h100"])
    flops = sum(part.flops for part in plan.parts if part.kind == "matmuls")
    assert flops == pytest.approx(hlo.matmul_flops(text), rel=0.01)
    traced, found = collections.Counter(), collections.Counter()
    for part in plan.parts:
        traced[part.kind, part.axes] += part.bytes * (part.is_transfer and part.name != "borrow")
    for each in read_collectives(text, plan.mesh):
        found[each.kind, each.axes] += each.bytes * each.times * (each.part != "borrow")
    assert dict(+traced) == pytest.approx(dict(+found), rel=0.01)


@pytest.mark.parametrize(
    ("preset", "is_packed", "topology"), [("kimi_linear", False, "h100:2"), ("k3", True, "h100:64")]
)
def test_prefill_and_decode_copy_neither_the_experts_nor_the_pool(preset, is_packed, topology):
    model = programs.served_model(freeze(preset)).plain(is_packed)
    with programs.engine_mesh(model, absent_devices(topology)):
        compiled = {
            kind: x.lower().compile() for kind, x in programs.engine_programs(model).items()
        }
    most = {"kimi_linear": {"prefill": 768, "decode": 256}, "k3": {"prefill": 1536, "decode": 512}}
    for kind, program in compiled.items():
        assert "grouped_matmul" in kernels_in(program)
        assert temporaries(program) < most[preset][kind] * MIB, kind
    if preset == "kimi_linear":  # Its arguments hold a cache of 8 GiB.
        held = compiled["prefill"].memory_analysis().argument_size_in_bytes
        assert held + temporaries(compiled["prefill"]) + SPARE <= CHIPS["h100"].hbm_bytes


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "bfloat16") for name in gpu_compile.GPUS), ("H100", "float32")]
)
def test_each_kernel_fits_the_shared_memory_and_spills_little(name, dtype):
    rows = gpu_compile.resources(name, dtype)
    others = EXPERT_KERNELS | (MLA_KERNELS if dtype == "bfloat16" else set())
    assert {row["Kernel"] for row in rows} == KDA_KERNELS | others
    for row in rows:
        assert row["Shared bytes"] <= gpu_compile.GPUS[name].cuda.shared_bytes, row
        if row["Kernel"] in EXPERT_KERNELS:
            assert row["Spilled bytes"] == 0, row
            assert row["Shared bytes"] <= CHIPS["l4"].cuda.shared_bytes, row
        elif row["Kernel"] in MLA_KERNELS:
            assert row["Spilled bytes"] == 0, row
        elif dtype == "bfloat16":  # In float32, `kda` picks XLA.
            assert row["Spilled bytes"] < 1024, row
