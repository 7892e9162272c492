import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from k3jax.costs.vectors import mxfp4_ops_per_weight
from k3jax.parallel.chips import CHIPS
from pallas_kernels.arrays import matmul
from pallas_kernels.experts import gpu, xla
from pallas_kernels.experts.api import grouped_matmul, layer_matmul
from pallas_kernels.experts.mxfp4 import LARGEST_SCALE, Packed, row_pairs, unpack
from tests.helpers import assert_trees_close, tpu_devices


@pytest.mark.parametrize(
    "sizes",
    [
        [20, 20, 20, 20, 20],
        [0, 0, 100, 0, 0],
        [1, 0, 33, 9, 57],
        [97, 1, 1, 1, 0],
        [0] * 30 + [1, 2],
    ],
)
@pytest.mark.parametrize("implementation", ["reference", "xla", "tpu", "gpu"])
def test_each_row_meets_its_own_matrix(sizes, implementation):
    rng = np.random.default_rng(0)
    x, cotangent = (rng.normal(size=(sum(sizes), n)).astype(np.float32) for n in (12, 7))
    weights = rng.normal(size=(len(sizes), 12, 7)).astype(np.float32)
    group = np.repeat(np.arange(len(sizes)), sizes)

    @jax.jit(static_argnums=0)
    def results(multiply):
        out, pullback = jax.vjp(multiply, x, weights)
        return out, pullback(cotangent)

    got = results(lambda x, w: grouped_matmul(x, w, jnp.array(sizes), implementation, True))
    assert_trees_close(got, results(lambda x, w: jnp.einsum("nk,nkm->nm", x, w[group])), 1e-5)


@pytest.mark.parametrize("implementation", ["reference", "xla", "tpu", "gpu"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_layers_matrices_are_found_in_the_stack(implementation, is_packed):
    rng, sizes = np.random.default_rng(0), np.array([3, 0, 5])
    codes = rng.integers(256, size=(2, 3, 16, 8), dtype=np.uint8)
    packed = Packed(codes, np.full((2, 3, 1, 8), 126, np.uint8))
    plain = unpack(jax.tree.map(jnp.asarray, packed), jnp.float32)
    x = rng.normal(size=(12, 32)).astype(np.float32)
    multiply = jax.jit(layer_matmul, static_argnums=(4, 5))
    got = multiply(x, packed if is_packed else plain, sizes, 1, implementation, True)
    want = np.einsum("nk,nkm->nm", x[:8], plain[1, np.repeat(range(3), sizes)])
    np.testing.assert_allclose(got[:8], want, atol=1e-5)


def test_memory_does_not_grow_with_rows_times_groups():
    def temporary_bytes(groups):
        shapes = [((4096, 32), "float32"), ((groups, 32, 32), "float32"), ((groups,), "int32")]
        gradient = jax.jit(jax.grad(lambda *x: jnp.sum(grouped_matmul(*x) ** 2), (0, 1)))
        compiled = gradient.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(128) < 1.5 * temporary_bytes(4)


def test_work_does_not_grow_with_rows_times_groups(monkeypatch):
    done = []

    def counted(a, b, dtype):
        jax.debug.callback(lambda: done.append(a.size * b.shape[1]))
        return matmul(a, b, dtype)

    monkeypatch.setattr(xla, "matmul", counted)
    rows, size = 2048, 8
    for groups in (2, 128):
        sizes = np.random.default_rng(0).multinomial(rows, np.ones(groups) / groups)
        out, pullback = jax.vjp(
            functools.partial(grouped_matmul, sizes=jnp.array(sizes)),
            jnp.ones((rows, size)),
            jnp.ones((groups, size, size)),
        )
        jax.block_until_ready(pullback(out))
        jax.effects_barrier()
        assert 1 <= sum(done) / (3 * rows * size * size) < 1.5
        done.clear()


def packed_matrices(count, inputs, outputs):
    """Random MXFP4, and its values by ml_dtypes' own formats."""
    rng = np.random.default_rng(0)
    codes = rng.integers(16, size=(count, inputs, outputs), dtype=np.uint8)
    scales = rng.integers(120, 130, size=(count, inputs // 32, outputs), dtype=np.uint8)
    values = codes.view(jnp.float4_e2m1fn).astype(np.float32)
    values *= scales.view(jnp.float8_e8m0fnu).astype(np.float32).repeat(32, axis=1)
    return Packed(codes[:, ::2] | codes[:, 1::2] << 4, scales), values


def test_a_tpu_decodes_every_byte_under_every_scale_exactly_and_in_fewer_ops():
    codes, scales = np.meshgrid(*(np.arange(n, dtype=np.uint8) for n in (256, LARGEST_SCALE + 1)))
    words = jax.jit(row_pairs)(Packed(codes.repeat(16, axis=0), scales))[::16]
    got = np.asarray(words).view(jnp.bfloat16).reshape(*codes.shape, 2).astype(np.float64)
    want = np.stack([codes & 15, codes >> 4], -1).view(jnp.float4_e2m1fn).astype(np.float64)
    want *= scales.view(jnp.float8_e8m0fnu).astype(np.float64)[..., None]
    # A TPU has no subnormal numbers: the scale 2^-127 is one, and so is half of the next.
    want[(scales == 0)[..., None] | (np.abs(want) < 2.0**-126)] = 0
    np.testing.assert_array_equal(got, want)
    tpu_ops, gpu_ops = (2 * mxfp4_ops_per_weight(CHIPS[name]) for name in ("v5p", "h100"))
    assert (tpu_ops, gpu_ops) == (14.5625, 22.25)  # For a byte. docs/kernels.md quotes these.


def test_a_scale_past_the_range_of_float32_gives_nans_in_its_own_column():
    packed, _ = packed_matrices(1, 128, 128)
    packed.scales[0, 2, :3] = [253, 254, 255]
    got = grouped_matmul(np.ones((1, 128), np.float32), packed, jnp.array([1]), "tpu", True)
    assert np.isnan(got[0]).tolist() == [True] * 3 + [False] * 125


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [([1, 0, 33, 9, 57], "float32"), ([0, 2, *[0] * 6, 1], "float32"), ([70, 3], "bfloat16")],
)
@pytest.mark.parametrize("implementation", ["reference", "xla", "tpu", "gpu"])
def test_packed_matrices_act_as_their_values(sizes, dtype, implementation):
    packed, values = packed_matrices(len(sizes), 384, 640)
    rng = np.random.default_rng(1)
    x, cotangent = (rng.normal(size=(sum(sizes), n)).astype(dtype) for n in (384, 640))

    @jax.jit
    def results(x, packed):
        out, pullback = jax.vjp(
            lambda x: grouped_matmul(x, packed, jnp.array(sizes), implementation, True), x
        )
        return out, pullback(cotangent)[0]

    own = values[np.repeat(np.arange(len(sizes)), sizes)]
    wide = [each.astype(np.float32) for each in (x, cotangent)]
    want = np.einsum("nk,nkm->nm", wide[0], own), np.einsum("nm,nkm->nk", wide[1], own)
    assert_trees_close(results(x, packed), want, 1e-5 if dtype == "float32" else 5e-3)


@pytest.mark.parametrize(
    ("chip", "rows", "inputs", "outputs", "dtype"),
    [
        ("v5e", 8, 2304, 1024, "bfloat16"),
        ("v5p", 65536, 3584, 3072, "bfloat16"),
        ("v6e", 4096, 384, 512, "float32"),
        ("tpu7x", 16, 3072, 3584, "bfloat16"),
    ],
)
def test_on_a_tpu_packed_matrices_are_never_decoded_into_hbm(chip, rows, inputs, outputs, dtype):
    shapes = [((rows, inputs), dtype), ((64,), "int32")]
    shapes += [((64, inputs // n, outputs), "uint8") for n in (2, 32)]
    with jax.set_mesh(jax.sharding.Mesh(tpu_devices(chip)[:1], ("x",))):
        multiply = jax.jit(lambda x, sizes, *parts: grouped_matmul(x, Packed(*parts), sizes))
        arguments = (jax.ShapeDtypeStruct(*shape, sharding=jax.P()) for shape in shapes)
        compiled = multiply.lower(*arguments).compile()
    assert "packed_matmul" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * inputs * outputs / 8


def test_a_gpu_reads_a_stack_too_large_for_byte_offsets_as_pairs(monkeypatch):
    monkeypatch.setattr(gpu, "OVERFLOWING_BYTES", range(2**32))
    packed, values = packed_matrices(3, 96, 160)
    x = np.random.default_rng(1).normal(size=(9, 96)).astype(np.float32)
    multiply = functools.partial(gpu.multiply.__wrapped__, interpret=True)
    assert "u16" in str(jax.make_jaxpr(multiply)(x, packed, jnp.array([4, 0, 5])))
    got = jax.jit(multiply)(x, packed, jnp.array([4, 0, 5]))
    assert_trees_close(got, np.einsum("nk,nkm->nm", x, values[[0] * 4 + [2] * 5]), 1e-5)
