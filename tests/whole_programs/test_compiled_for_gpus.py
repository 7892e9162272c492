"""The real presets, compiled for GPUs that are not here. `make test-gpu-compiles` runs these."""

import collections
import dataclasses
import re

import pytest

from benchmarks import gpu_compile
from k3jax.inference.sizing import SPARE
from k3jax.model.accounting import training_flops_per_token
from k3jax.parallel.chips import CHIPS, GIB
from k3jax.planning import hlo
from k3jax.planning.collectives import read_collectives
from k3jax.planning.gpus import has_cuda_compiler
from k3jax.planning.plan import make_plan
from k3jax.planning.topology import absent_devices
from k3jax.training.compiling import compiler_options
from k3jax.training.fitting import compile_and_measure
from k3jax.training.presets import freeze, with_overrides
from tests.whole_programs import programs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not has_cuda_compiler(), reason="the CUDA compiler is not installed"),
    pytest.mark.filterwarnings("ignore:The Pallas Triton backend"),
]

MIB = 2**20
KDA_KERNELS = {"kda_prepare", "kda_scan", "kda_reverse_scan", "kda_gradients"}
HOPPER_KDA_KERNELS = {"kda_forward", "kda_reverse", "kda_gradients"}
EXPERT_KERNELS = {"grouped_matmul", "grouped_weight_gradient"}
MLA_KERNELS = {"attention_forward", "attention_query_gradient", "attention_key_gradient"}


def kernels_in(compiled):
    calls = [line for line in compiled.as_text().splitlines() if "mosaic_gpu" in line]
    return {name for call in calls for name in re.findall(r"(\w+)/mpmd_map", call)}


def temporaries(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def compiled_step(topology, preset, **settings):
    """As a trainer would compile it, and its plan on paper. Keys are spelt as in `model__remat`."""
    config = freeze(
        with_overrides(preset, [(k.replace("__", "."), str(x)) for k, x in settings.items()])
    )
    with programs.training_mesh(config, absent_devices(topology)):
        options = compiler_options(config)
        compiled, needed = compile_and_measure(programs.training_step(config).lower(), options)
    plan = make_plan(config, absent_devices(topology, on_paper=True), CHIPS["h100"])
    text = compiled.as_text()
    assert not any(each.has_unknown_trip_count for each in hlo.instructions(text))
    flops = sum(part.flops for part in plan.parts if part.kind == "matmuls")
    assert flops == pytest.approx(hlo.matmul_flops(text), rel=0.01)
    return compiled, needed, plan


def test_small_has_the_kernels_and_computes_little_twice():
    compiled, needed, plan = compiled_step("h100:1", "small")
    assert kernels_in(compiled) >= HOPPER_KDA_KERNELS | EXPERT_KERNELS | MLA_KERNELS
    assert needed < 0.95 * CHIPS["h100"].hbm_bytes
    model = dataclasses.replace(freeze("small").model, vocab_size=plan.vocab_size)
    assert sum(plan.flops.values()) < 1.2 * 32 * 2048 * training_flops_per_token(model, 2048)


def test_small_needs_little_memory_when_it_recomputes_every_sublayer():
    compiled, *_ = compiled_step("h100:1", "small", model__layers="KKKM", model__remat="sublayer")
    assert temporaries(compiled) < 7 * GIB


def under_way(text):
    """For each collective in the loops over the period: what it is, the megabytes of its largest
    array, and the parts whose matmuls and kernels are scheduled between its start and its end."""
    started = {}
    for each in hlo.instructions(text):
        if each.computation.name != each.loop or not 4 <= each.times <= 6:
            continue
        name, result, op, first = re.search(
            r"(%\S+) = (.*?) ([\w-]+)\(([^,)]*)", each.line
        ).groups()
        if op.endswith("-start"):
            size = max(hlo.sizes(result)) // MIB
            started[name] = (op.removesuffix("-start"), each.part, size, set())
        elif op.endswith("-done"):
            yield started.pop(first)
        elif "gemm" in name or "mosaic_gpu" in each.line:
            for *_, parts in started.values():
                parts.add(each.part)


def test_kimi_linear_trains_on_sixteen_h100s_with_its_transfers_under_its_work():
    mesh = {"data__batch_size": 16, "mesh__data": 1, "mesh__fsdp": 2}
    compiled, needed, plan = compiled_step("h100:16", "kimi_linear", async_collectives=True, **mesh)
    assert kernels_in(compiled) >= EXPERT_KERNELS | MLA_KERNELS
    assert needed <= CHIPS["h100"].hbm_bytes

    # The collectives that the planner reads from the trace are those that the compiler made.
    traced, found, text = collections.Counter(), collections.Counter(), compiled.as_text()
    for part in plan.parts:
        # A plan counts on one borrowed expert, where the buffer has room for 32.
        whole = 32 if part.name == "borrow" else 1
        traced[part.kind, part.axes] += whole * part.bytes * part.is_transfer
    for each in read_collectives(text, plan.mesh):
        found[each.kind, each.axes] += each.bytes * each.times
    assert dict(+traced) == pytest.approx(dict(+found), rel=0.02, abs=64 * MIB)

    hidden = collections.Counter()
    for kind, part, size, work in under_way(text):
        if size > 100:
            hidden["gathers"] += (
                kind == "all-gather" and part == "moe" and bool(work & {"kda", "mla"})
            )
            hidden["scatters"] += kind == "reduce-scatter" and bool(work)
            hidden["tokens"] += kind == "ragged-all-to-all" and "experts" in work
    # There are four layers in each direction. XLA keeps one collective in flight at a time, and
    # leaves two of the backward pass's gathers in the open.
    assert hidden["gathers"] >= 4 + 2 and hidden["scatters"] >= 4, hidden
    # Of an exchange's two halves, one has the other to hide it.
    assert hidden["tokens"] >= 4 * 4, hidden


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
    assert kernels_in(compiled["decode"]) >= {"kda_step", "paged_attention"}
    assert hlo.host_syncs(compiled["decode"].as_text()) == 0
    if preset == "kimi_linear":  # Its arguments hold a cache of 8 GiB.
        held = compiled["prefill"].memory_analysis().argument_size_in_bytes
        assert held + temporaries(compiled["prefill"]) + SPARE <= CHIPS["h100"].hbm_bytes


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "bfloat16") for name in gpu_compile.GPUS), ("H100", "float32")]
)
def test_each_triton_kernel_fits_the_shared_memory_and_spills_little(name, dtype):
    rows = gpu_compile.resources(name, "gpu", dtype)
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


def test_hoppers_kernels_fit_the_shared_memory_and_spill_nothing_in_a_loop():
    rows = gpu_compile.resources("H100", "hopper")
    others = {"kda_summary", "kda_reverse_summary", "kda_step", "paged_attention"}
    assert {x["Kernel"] for x in rows} == HOPPER_KDA_KERNELS | EXPERT_KERNELS | MLA_KERNELS | others
    for row in rows:
        assert row["Shared bytes"] <= CHIPS["h100"].cuda.shared_bytes, row
        # That kernel takes one chunk and ends.
        assert row["Spilled bytes"] <= (512 if row["Kernel"] == "kda_gradients" else 0), row
