"""One suite for every implementation of KDA, against the recurrence in float64."""

import functools
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import choose_kda, kda
from pallas_kernels.delta_attention import gpu, hopper, tpu, xla
from pallas_kernels.delta_attention.inputs import number_documents
from pallas_kernels.delta_attention.tpu import registers
from pallas_kernels.delta_attention.xla import chunked_kda
from tests.helpers import assert_trees_close, l2_error, needs_mosaic_interpreter

FAST = ["xla", "tpu", "gpu"]
EVERY = ["reference", *FAST]
# Mosaic GPU's interpreter calls Python for each load and store, so a case takes half a minute.
HOPPER_MARKS = [pytest.mark.slow, needs_mosaic_interpreter]
HOPPER = pytest.param("hopper", marks=HOPPER_MARKS)
pytestmark = pytest.mark.usefixtures("products_that_can_race")
TOKENS = ("q", "k", "v", "gate", "beta")
LENGTH = 300  # Several chunks and a part of one.


def ids(*runs):
    return [value for value, count in runs for _ in range(count)]


PACKINGS = {
    "one document": [ids((1, 300)), ids((7, 300))],
    "packed": [
        ids((1, 30), (2, 45), (3, 53), (4, 1), (5, 15), (1, 156)),
        ids((3, 1), (2, 254), (1, 1), (2, 44)),
    ],
    "padded": [ids((0, 140), (1, 20), (0, 7), (1, 50), (0, 3), (2, 30), (0, 50)), ids((0, 300))],
}


def make_inputs(decay="random", length=LENGTH, batch=2, heads=2, sizes=(128, 128), seed=0):
    """Values that bfloat16 holds exactly, so that every dtype gets the same numbers."""
    rng = np.random.default_rng(seed)
    q, k, gate = rng.normal(size=(3, batch, length, heads, sizes[0]))
    beta = rng.uniform(size=(batch, length, heads))
    shifts = {
        "random": 0,
        "slow": -7,
        "strong": 6,
        "floor": 40,
        "mixed": np.where(np.arange(sizes[0]) % 2, 40, -9),
        "repeated": -12,
    }
    if decay == "repeated":
        k, beta = k[:, :1] + 0.05 * k, 0.9 + 0.1 * beta
    arrays = {
        "q": q,
        "k": k,
        "v": rng.normal(size=(batch, length, heads, sizes[1])),
        "gate": gate + shifts[decay],
        "beta": beta,
        "a_log": 0.2 * rng.normal(size=heads),
        "dt_bias": 0.2 * rng.normal(size=(heads, sizes[0])),
        "initial_state": rng.normal(size=(batch, heads, *sizes)),
    }
    return {name: x.astype(jnp.bfloat16).astype(np.float32) for name, x in arrays.items()}


def _results(function, options, inputs, segment_ids, cotangents):
    results, pullback = jax.vjp(
        lambda x: function(**x, segment_ids=segment_ids, **dict(options)), inputs
    )
    [grads] = pullback(tuple(c.astype(r.dtype) for c, r in zip(cotangents, results, strict=True)))
    return {"out": results[0], "state": results[1], **grads}


# An interpreted kernel is a long program that runs for a moment. The recurrence is the reverse.
_unoptimised, _optimised = (
    jax.jit(_results, static_argnums=(0, 1), compiler_options={"xla_backend_optimization_level": n})
    for n in (0, 2)
)


def _with_gradients(function, options, *arrays):
    is_reference = ("implementation", "reference") in options
    return (_optimised if is_reference else _unoptimised)(function, options, *arrays)


def run(
    implementation, inputs, segment_ids=None, dtype="float32", cotangent=1.0, function=kda, **more
):
    """Returns the results and every gradient."""
    dtype = "bfloat16" if implementation == "hopper" else dtype  # It has no other.
    rng = np.random.default_rng(1)
    cotangents = [
        (cotangent * rng.normal(size=inputs[name].shape)).astype(jnp.bfloat16).astype(np.float32)
        for name in ("v", "initial_state")
    ]
    wide = jnp.promote_types("float32", dtype) if dtype != "float64" else dtype
    inputs = {name: x.astype(dtype if name in TOKENS else wide) for name, x in inputs.items()}
    options = {"implementation": implementation, "interpret": True} | more
    segments = None if segment_ids is None else np.array(segment_ids, np.int32)
    with jax.enable_x64(dtype == "float64"):
        return jax.device_get(
            _with_gradients(function, tuple(options.items()), inputs, segments, cotangents)
        )


@functools.cache
def _exact(job):
    """The recurrence is slower than what it checks, and most jobs come six times."""
    inputs, segment_ids, options = pickle.loads(job)
    return run("reference", inputs, segment_ids, "float64", **options)


def check(implementation, inputs, segment_ids=None, dtype="float32", tolerance=None, **options):
    got = run(implementation, inputs, segment_ids, dtype, **options)
    options = {name: options[name] for name in ("cotangent", "lower_bound") if name in options}
    want = _exact(pickle.dumps((inputs, segment_ids, options)))
    limits = (2e-5, 2e-3) if dtype == "float32" else (1e-2, 3e-2)
    # In float32, the decay's gradient is the least exact: it is a sum of terms that nearly cancel.
    tight = ("out", "state") if dtype == "bfloat16" else set(want) - {"gate", "a_log", "dt_bias"}
    for name in want:
        limit = tolerance or limits[name not in tight]
        if np.abs(want[name]).max() < 1e-12 * options.get("cotangent", 1):
            assert np.abs(got[name]).max() < 1e-10 * options.get("cotangent", 1), name
        else:
            assert l2_error(got[name], want[name]) <= limit, name


@pytest.mark.parametrize("lower_bound", [-5.0, None])
def test_reference_follows_the_equations(lower_bound):
    x = make_inputs(length=12, sizes=(8, 6))
    segments = [ids((0, 2), (4, 3), (0, 1), (4, 2), (2, 3), (0, 1)), ids((1, 12))]
    got = run("reference", x, segments, "float64", lower_bound=lower_bound)
    x = {name: value.astype(np.float64) for name, value in x.items()}
    for row, head in itertools.product(range(2), range(2)):
        state, document = x["initial_state"][row, head], None
        for t, segment in enumerate(segments[row]):
            if segment == 0:
                assert not got["out"][row, t, head].any()
                continue
            if document not in (None, segment):
                state = np.zeros_like(state)
            document = segment
            q, k, v, gate, beta = (x[name][row, t, head] for name in TOKENS)
            q, k = q / np.sqrt(q @ q + 1e-6) / np.sqrt(8), k / np.sqrt(k @ k + 1e-6)
            rate, gate = np.exp(x["a_log"][head]), gate + x["dt_bias"][head]
            g = (
                lower_bound / (1 + np.exp(-rate * gate))
                if lower_bound
                else -rate * np.log1p(np.exp(gate))
            )
            state = (np.eye(8) - beta * np.outer(k, k)) @ np.diag(
                np.exp(g)
            ) @ state + beta * np.outer(k, v)
            np.testing.assert_allclose(got["out"][row, t, head], q @ state, atol=1e-12)
        np.testing.assert_allclose(got["state"][row, head], state, atol=1e-12)


@pytest.mark.parametrize(
    ("implementation", "dtype"),
    [
        *itertools.product(FAST, ["float32", "bfloat16"]),
        pytest.param("hopper", "bfloat16", marks=HOPPER_MARKS),
    ],
)
class TestAgainstTheRecurrence:
    @pytest.mark.parametrize("decay", ["random", "slow", "strong", "floor", "mixed"])
    def test_any_decay(self, implementation, dtype, decay):
        check(implementation, make_inputs(decay), PACKINGS["one document"], dtype)

    @pytest.mark.parametrize("packing", ["packed", "padded"])
    @pytest.mark.parametrize("decay", ["slow", "mixed"])
    def test_packing_and_padding(self, implementation, dtype, packing, decay):
        check(implementation, make_inputs(decay), PACKINGS[packing], dtype)

    @pytest.mark.parametrize("cotangent", [1e-12, 1e-6, 1e4, 1e12])
    @pytest.mark.parametrize("decay", ["slow", "strong"])
    def test_tiny_and_huge_cotangents(self, implementation, dtype, cotangent, decay):
        check(implementation, make_inputs(decay), PACKINGS["packed"], dtype, cotangent=cotangent)

    def test_repeated_keys(self, implementation, dtype):
        tolerance = 1e-4 if dtype == "float32" else 5e-2
        check(implementation, make_inputs("repeated"), PACKINGS["one document"], dtype, tolerance)

    def test_zero_vectors_and_extreme_beta(self, implementation, dtype):
        x = make_inputs("slow")
        x["q"][:, ::7] = x["k"][:, ::5] = x["beta"][:, ::3] = 0
        x["beta"][:, 1::3] = 1
        check(implementation, x, PACKINGS["packed"], dtype)


@pytest.mark.parametrize("implementation", [*FAST, HOPPER])
def test_whole_chunks_with_no_segment_ids(implementation):
    check(implementation, make_inputs("slow", length=256, batch=1, heads=3), dtype="bfloat16")


@pytest.mark.parametrize("implementation", [*EVERY, HOPPER])
def test_documents_are_exactly_independent(implementation):
    x, other = make_inputs("slow"), make_inputs(seed=1)
    before = run(implementation, x, PACKINGS["packed"])
    for name in TOKENS:
        x[name][0, :30] = other[name][0, :30]
    after = run(implementation, x | {"initial_state": other["initial_state"]}, PACKINGS["packed"])
    assert not np.allclose(before["out"][0, :30], after["out"][0, :30])
    for name in ("out", *TOKENS):
        np.testing.assert_array_equal(before[name][0, 30:], after[name][0, 30:], name)


@pytest.mark.parametrize("implementation", [*FAST, HOPPER])
def test_later_gates_cannot_change_earlier_outputs(implementation):
    x = make_inputs()
    before = run(implementation, x, PACKINGS["one document"], "bfloat16")["out"]
    x["gate"][:, 147:] *= -1  # From inside the first half of a tile.
    after = run(implementation, x, PACKINGS["one document"], "bfloat16")["out"]
    np.testing.assert_array_equal(before[:, :147], after[:, :147])
    assert (before[:, 147] != after[:, 147]).any()


@pytest.mark.parametrize("implementation", [*EVERY, HOPPER])
def test_what_padding_holds_does_not_matter(implementation):
    x, padding = make_inputs("slow"), np.array(PACKINGS["padded"]) == 0
    before = run(implementation, x, PACKINGS["padded"])
    for name in TOKENS:
        x[name][padding] = np.nan
    after = run(implementation, x, PACKINGS["padded"])
    assert_trees_close(after, before, 0)
    assert not any(after[name][padding].any() for name in ("out", *TOKENS))
    np.testing.assert_array_equal(after["state"][1], x["initial_state"][1])


@pytest.mark.parametrize("implementation", [*EVERY, HOPPER])
def test_a_cotangent_at_padding_is_ignored(implementation):
    x, segments = make_inputs("slow"), np.array(PACKINGS["padded"], np.int32)
    options = (("implementation", implementation), ("interpret", True))
    if implementation == "hopper":
        x |= {name: x[name].astype(jnp.bfloat16) for name in TOKENS}
    before, after = (
        _with_gradients(kda, options, x, segments, [d_out, x["initial_state"]])
        for d_out in (x["v"], np.where(segments[..., None, None], x["v"], np.nan))
    )
    assert_trees_close(after, before, 0)


@pytest.mark.parametrize("implementation", FAST)
def test_vmap_gives_each_member_its_own_results(implementation):
    x = make_inputs("slow", length=64, batch=1, heads=1)
    keys = np.stack([x["k"], x["q"]])

    @jax.jit(static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})
    def results(name):
        def both(k):
            options = {"implementation": name, "interpret": True, "lower_bound": np.float32(-4)}
            outs, pullback = jax.vjp(lambda k: kda(**x | {"k": k}, **options), k)
            return outs, pullback(outs)

        return jax.vmap(both)(keys)

    assert_trees_close(results(implementation), results("reference"), 1e-4)


@pytest.mark.parametrize("implementation", [None, "tpu", "gpu"])
def test_the_state_carries_a_sequence_across_calls(implementation):
    x = make_inputs("slow", length=150, batch=1, heads=1)
    whole, final = kda(**x, implementation="reference")
    for cuts in [(50, 100), tuple(range(50, 150))]:
        state, outs = x["initial_state"], []
        for piece in zip(*(np.split(x[name], cuts, axis=1) for name in TOKENS), strict=True):
            options = {"implementation": implementation, "interpret": True}
            out, state = kda(*piece, x["a_log"], x["dt_bias"], initial_state=state, **options)
            outs.append(out)
        assert_trees_close((np.concatenate(outs, axis=1), state), (whole, final), 2e-5)


@pytest.mark.parametrize("lower_bound", [None, -0.5, -11.0, -200.0])
def test_xla_takes_any_bound_and_unequal_head_sizes(lower_bound):
    for decay in ("random", "mixed"):
        x = make_inputs(decay, sizes=(24, 10))
        check("xla", x, PACKINGS["packed"], lower_bound=lower_bound, cotangent=1e6)


def _with_long_chunks(initial_state, implementation, interpret, **arguments):
    return chunked_kda(**arguments, state=initial_state, chunk=64)


@pytest.mark.parametrize("lower_bound", [-5.0, None])
def test_xla_with_the_chunk_size_of_accelerators(lower_bound):
    for decay in ("mixed", "repeated"):
        x = make_inputs(decay, sizes=(24, 10))
        check(
            "xla",
            x,
            PACKINGS["packed"],
            "float32",
            1e-4,
            function=_with_long_chunks,
            lower_bound=lower_bound,
        )


def test_unbounded_decays_in_bfloat16_are_summed_in_two_passes_with_little_loss(monkeypatch):
    monkeypatch.setattr(xla, "target_platform", lambda: "tpu")
    terms, decays = np.tri(64, dtype=bool), -np.random.default_rng(0).exponential(size=(2, 64, 8))

    def sums(x):
        return xla._sum_decay(terms, x, jnp.bfloat16)

    got, pullback = jax.vjp(sums, np.float32(decays))
    np.testing.assert_allclose(got, terms @ decays, rtol=2**-16)
    np.testing.assert_allclose(pullback(got)[0], terms.T @ terms.astype(int) @ decays, rtol=2**-15)
    traced = str(jax.make_jaxpr(sums)(got))
    assert traced.count("dot_general") == 2 and "HIGHEST" not in traced


def _with_blocks(initial_state, implementation, **arguments):
    kernels = {"tpu": tpu, "gpu": gpu, "hopper": hopper}[implementation]
    return kernels.fused_kda(**arguments, state=initial_state)


def test_tpu_kernels_read_no_uninitialised_memory_over_several_steps_and_chains():
    simulated = pltpu.InterpretParams(uninitialized_memory="nan")
    x = make_inputs("slow", length=256, batch=2, heads=6)
    blocks = (tpu.Blocks(step=3, group=2, delay=0.5),) * 2
    options = {"function": _with_blocks, "blocks": blocks, "lower_bound": -2.0}
    check("tpu", x, dtype="bfloat16", interpret=simulated, **options)


@pytest.mark.parametrize("decay", ["slow", "strong"])
def test_tpu_kernels_as_they_are_traced_before_v6e(decay, monkeypatch):
    monkeypatch.setattr(registers, "is_recent_chip", lambda: False)
    blocks = (tpu.Blocks(step=4, group=2, delay=0),) * 2  # Two steps of two chunks.
    x, segments = make_inputs(decay, length=500, batch=1), [ids((1, 200), (0, 9), (2, 291))]
    check("tpu", x, segments, "bfloat16", function=_with_blocks, blocks=blocks, lower_bound=-5.0)


@pytest.mark.parametrize("sizes", [(32, 64), (128, 32)])
def test_gpu_kernels_with_other_heads_and_blocks(sizes):
    blocks = gpu.Blocks(gpu.Launch(64, 4, 1), gpu.Launch(16, 4, 2), gpu.Launch(32, 4, 1))
    options = {"function": _with_blocks, "blocks": blocks, "lower_bound": -3.0}
    check("gpu", make_inputs("mixed", sizes=sizes), PACKINGS["packed"], "bfloat16", **options)


@needs_mosaic_interpreter
@pytest.mark.parametrize("pieces", [1, 2])
def test_hopper_kernels_on_a_whole_row_and_on_its_pieces(pieces):
    """The first document runs from one piece into the next, across padding that holds NaN."""
    x, segments = make_inputs("slow", 250, 1, 1), [ids((1, 120), (0, 15), (1, 20), (2, 95))]
    for name in TOKENS:
        x[name][0, 120:135] = np.nan
    options = {"function": _with_blocks, "pieces": pieces, "lower_bound": -4.0}
    check("hopper", x, segments, "bfloat16", **options)


@pytest.mark.parametrize("implementation", [HOPPER])
@pytest.mark.parametrize(("decay", "pieces"), [("slow", 3), ("mixed", 2), ("repeated", 3)])
def test_hopper_kernels_join_a_documents_pieces_even_if_the_last_is_short(
    implementation, decay, pieces
):
    options = {"function": _with_blocks, "pieces": pieces, "lower_bound": -5.0}
    x, tolerance = make_inputs(decay), 5e-2 if decay == "repeated" else None
    check(
        implementation, x, [ids((1, 300)), ids((1, 70), (2, 230))], "bfloat16", tolerance, **options
    )


@pytest.mark.parametrize("implementation", [HOPPER])
def test_hopper_kernels_under_vmap_and_with_no_initial_state(implementation):
    x = make_inputs("slow", length=64, batch=1, heads=1)
    x = {name: z.astype(jnp.bfloat16) for name, z in x.items() if name != "initial_state"}

    def results(name):
        def both(k):
            options = {"implementation": name, "interpret": True}
            outs, pullback = jax.vjp(lambda k: kda(**x | {"k": k}, **options), k)
            return outs, pullback(outs)

        return jax.vmap(both)(np.stack([x["k"], x["q"]]))

    assert_trees_close(results(implementation), results("reference"), 1e-2, l2_error)


@pytest.mark.parametrize("implementation", FAST)
def test_no_initial_state_is_an_empty_one(implementation):
    x = make_inputs("slow", length=128, batch=1, heads=1)
    del x["initial_state"]

    def results(name):
        outs, pullback = jax.vjp(lambda x: kda(**x, implementation=name, interpret=True), x)
        return outs, pullback(outs)

    assert_trees_close(results(implementation), results("reference"), 1e-4)


def test_documents_are_numbered_across_any_run_of_padding():
    rng = np.random.default_rng(0)
    runs = zip(rng.integers(3, size=60), rng.choice([1, 2, 7, 8, 9, 64, 700], 60), strict=True)
    row, want, latest, number = ids(*runs), [], 0, 0
    for segment in row:
        number += bool(segment and latest and segment != latest)
        latest = segment or latest
        want.append(number)
    np.testing.assert_array_equal(number_documents(np.array([row]))[0], want)


def test_rows_and_heads_may_be_sharded():
    x = make_inputs("slow", sizes=(24, 10))
    want = run("reference", x, PACKINGS["packed"])
    with jax.set_mesh(jax.make_mesh((2, 2), ("rows", "heads"))):
        q = jax.device_put(x["q"], P("rows", None, "heads"))
        out, state = kda(**x | {"q": q}, segment_ids=np.array(PACKINGS["packed"]))
    assert out.addressable_shards[0].data.shape == (1, LENGTH, 1, 10)
    assert_trees_close((out, state), (want["out"], want["state"]), 2e-5)


def test_no_tokens_leave_the_state_alone():
    x = make_inputs(length=0, sizes=(8, 8))
    out, state = kda(**x)
    assert out.shape == (2, 0, 2, 8)
    np.testing.assert_array_equal(state, x["initial_state"])


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((128, 128), {"implementation": "tpu", "lower_bound": -5.5}, "-5.0 or more"),
        ((128, 128), {"implementation": "tpu", "lower_bound": None}, "-5.0 or more"),
        ((64, 128), {"implementation": "tpu"}, "heads of 128"),
        ((128, 128), {"implementation": "tpu"}, "interpret=True"),
        ((128, 128), {"implementation": "gpu", "lower_bound": None}, "-5.0 or more"),
        ((96, 128), {"implementation": "gpu"}, "heads of 32, 64 or 128"),
        ((128, 128), {"implementation": "gpu"}, "mesh of GPUs, or interpret=True"),
        ((128, 128), {"implementation": "hopper"}, "in bfloat16, not float32"),
        ((64, 64), {"implementation": "hopper"}, "heads of 128"),
        ((8, 8), {"implementation": "fast"}, "no 'fast'"),
        ((8, 8), {"lower_bound": 5.0}, "must be negative"),
        ((8, 8), {"dt_bias": np.zeros(16)}, r"dt_bias must be \(2, 8\)"),
        ((8, 8), {"q": np.zeros((2, 4, 2, 8), np.float16)}, "not float16"),
    ],
)
def test_a_job_that_cannot_be_done_is_refused(sizes, options, message):
    with pytest.raises(ValueError, match=message):
        kda(**make_inputs(length=4, sizes=sizes) | options)


def test_the_choice_follows_the_mesh_and_explains_a_fallback():
    assert choose_kda(128, 128, "bfloat16", -5.0) == ("xla", None)
    chip = jax.sharding.AbstractDevice("TPU v6 lite", 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        assert choose_kda(128, 128, "bfloat16", -5.0) == ("tpu", None)
        name, reason = choose_kda(128, 128, "bfloat16", -8.0)
    assert name == "xla"
    assert "-8.0" in reason


@pytest.mark.parametrize(
    ("kind", "dtype", "reason"),
    [
        ("NVIDIA L4", "bfloat16", None),
        ("NVIDIA A100-SXM4-40GB", "float32", "float32"),
        ("Tesla T4", "bfloat16", "not a Tesla T4"),
        ("Tesla V100-SXM2-16GB", "bfloat16", "not a Tesla V100"),
    ],
)
def test_only_recent_gpus_get_the_kernel(kind, dtype, reason):
    chip = jax.sharding.AbstractDevice(kind, None, "cuda")
    x = {name: z.astype(dtype) for name, z in make_inputs(length=4).items()}
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        name, why = choose_kda(128, 128, dtype, -5.0)
        if reason is None:
            assert (name, why) == ("gpu", None)
        else:
            assert name == "xla"
            assert reason in why
            with pytest.raises(ValueError, match=reason):
                kda(**x, implementation="gpu")


@pytest.mark.parametrize("kind", ["NVIDIA H100 80GB HBM3", "NVIDIA H200", "NVIDIA GH200 480GB"])
def test_hopper_gets_its_own_kernels_or_else_tritons(kind):
    chip = jax.sharding.AbstractDevice(kind, None, "cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
        assert choose_kda(128, 128, "bfloat16", -5.0) == ("hopper", None)
        name, why = choose_kda(64, 64, "bfloat16", -5.0)
    assert name == "gpu" and "heads of 128" in why
