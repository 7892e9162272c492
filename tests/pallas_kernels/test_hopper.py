"""The Hopper kernels in the interpreter. test_kda.py has KDA's own suite."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from k3jax.checking import kernel_jobs
from k3jax.checking.kernels import check_kernel
from pallas_kernels import hopper
from pallas_kernels.delta_attention.hopper.call import cut_into_pieces
from pallas_kernels.experts.api import grouped_matmul, layer_matmul
from pallas_kernels.paged_attention.api import paged_attention
from pallas_kernels.softmax_attention.api import Flash, mean_gradient
from pallas_kernels.softmax_attention.ranges import Ranges
from tests.helpers import ROOT, assert_trees_close, l2_error, needs_mosaic_interpreter
from tests.pallas_kernels.test_experts import packed_matrices

pytestmark = [needs_mosaic_interpreter, pytest.mark.usefixtures("products_that_can_race")]


def bfloat16(*shape, seed=0, scale=1):
    return (scale * np.random.default_rng(seed).normal(size=shape)).astype(jnp.bfloat16)


def test_only_the_shared_helpers_synchronise():
    allowed = {"SMEM", "Layout"}
    for path in (ROOT / "pallas_kernels").glob("*/**/*.py"):
        assert set(re.findall(r"\bplgpu\.(\w+)", path.read_text())) <= allowed, path


@pytest.mark.parametrize("is_awaited", [True, False])
def test_a_product_of_tiles_that_have_not_arrived_is_a_race(is_awaited):
    """Without the fixture, the interpreter would let it pass."""

    def kernel(x, out, *, tile, arrived):
        plgpu.copy_gmem_to_smem(x, tile, arrived)
        if is_awaited:
            plgpu.barrier_wait(arrived)
        hopper.store(out, hopper.product((tile, tile)))
        if not is_awaited:
            plgpu.barrier_wait(arrived)

    scratch = {"tile": hopper.tiles(64, 64), "arrived": hopper.barrier(1)}
    results, x = [jax.ShapeDtypeStruct((64, 64), jnp.float32)], bfloat16(64, 64)
    call = hopper.launch(kernel, "square", results, scratch, {"x": 1}, interpret=True)
    if is_awaited:
        np.testing.assert_allclose(call(x)[0], np.float32(x) @ np.float32(x), atol=1e-4)
    else:
        with pytest.raises(Exception, match=r"(?i)race"):
            jax.block_until_ready(call(x))


@pytest.mark.parametrize(("tokens", "heads"), [(8192, 32), (65536, 6), (2**20, 1), (2048, 12)])
def test_few_heads_still_give_most_multiprocessors_a_piece(tokens, heads):
    pieces = cut_into_pieces(tokens // 64, heads)
    assert pieces.length % 2 == 0 and (pieces.count - 1) * pieces.length < tokens // 64
    assert (120 if tokens > 2048 else 96) <= pieces.count * heads <= 132


def test_a_grid_that_a_gpu_could_not_launch_is_refused():
    hopper.launch(print, "long", [], {}, {"a": 255, "b": 257, "c": 65535, "d": 2**20}, False)
    for grid in ({"a": 256, "b": 256, "c": 1, "d": 1}, {"a": 65536, "b": 1}):
        with pytest.raises(ValueError, match="split the batch"):
            hopper.launch(print, "long", [], {}, grid, False)


@pytest.mark.slow
def test_context_pieces_are_joined_through_the_exchange():
    row = check_kernel(kernel_jobs.kda_in_pieces(kernel_jobs.Size.TOY), "hopper")
    assert row["Result"] == "ok", row


@pytest.mark.parametrize("job", [kernel_jobs.kda_decoding, kernel_jobs.kda_in_slots])
def test_a_decoding_step_with_a_reset_row_and_an_idle_one(job):
    job = job(kernel_jobs.Size.TOY)
    out, states = job.run(job.constants, *job.inputs, implementation="hopper", interpret=True)
    want = job.reference(job.constants, *(jnp.asarray(x, jnp.float32) for x in job.inputs))
    assert l2_error(out, want[0]) < 3e-3 and l2_error(states, want[1]) < 1e-6


@pytest.mark.parametrize(("has_mask", "sizes"), [(False, (192, 128)), (True, (40, 72))])
def test_attention_to_ranges_of_keys_with_its_gradients_and_largest_logits(has_mask, sizes):
    """The keys outnumber the queries, and the last block of them is seen by none."""
    rng, (queries, keys) = np.random.default_rng(0), (150, 300)
    q, k = bfloat16(1, 1, queries, sizes[0], scale=0.2), bfloat16(1, 1, keys, sizes[0], seed=1)
    v, d_out = bfloat16(1, 1, keys, sizes[1], seed=2), bfloat16(1, 1, queries, sizes[1], seed=3)
    last = 100 + np.arange(queries, dtype=np.int32)
    first = np.repeat(np.int32([0, 130, 228]), [30, 98, 22])
    position = np.arange(keys)
    mask = (rng.random((queries, keys)) < 0.3) | (position == last[:, None])
    is_seen = (first[:, None] <= position) & (position <= last[:, None]) & (mask | (not has_mask))
    ranges = Ranges(first[None], last[None], False, mask[None] if has_mask else None)

    def dense(q, k, v):
        logits = jnp.where(is_seen, q @ k.mT, -jnp.inf)
        return jax.nn.softmax(logits) @ v, (logits.max(-1), jax.nn.logsumexp(logits, -1))

    want, pullback, totals = jax.vjp(dense, *map(np.float32, (q, k, v)), has_aux=True)
    flash = Flash("hopper", True)
    out, peak, log_total = flash.forward(q, k, v, ranges)
    grads = flash.backward(q, k, v, ranges, log_total, mean_gradient(out, d_out), d_out)
    assert_trees_close((peak, log_total), totals, 1e-5)
    assert_trees_close((out, grads), (want, pullback(np.float32(d_out))), 5e-3, l2_error)


@pytest.mark.parametrize(("page_size", "queries"), [(128, 70), (32, 3)])
def test_paged_attention_in_shares_with_nan_in_all_that_is_unused(page_size, queries):
    rng, lengths = np.random.default_rng(0), [4 * page_size + 5, 0, 64, 1]
    q, pool = bfloat16(4, queries, 192), np.full((2, 20, page_size, 192), np.nan, jnp.bfloat16)
    pages = rng.permutation(20).reshape(4, 5).astype(np.int32)
    visible = np.stack([rng.integers(0, n + 1, queries, np.int32) for n in lengths])
    visible[:, 0], visible[0, 1] = lengths, 0
    want, want_log = np.zeros((4, queries, 128)), np.full((4, queries), -1e30)
    for row, length in enumerate(lengths):
        entries = bfloat16(length, 192, seed=row, scale=0.2)
        page, offset = divmod(np.arange(length), page_size)
        pool[1, pages[row, page], offset] = entries
        for query in np.flatnonzero(visible[row]):
            seen = entries[: visible[row, query]].astype(float)
            weights = np.exp(seen @ q[row, query].astype(float))
            want[row, query] = weights @ seen[:, :128] / weights.sum()
            want_log[row, query] = np.log(weights.sum())
    arrays = map(jnp.asarray, (q, pool.view(np.uint16), 1, pages, visible))
    out, log_total = paged_attention(*arrays, 128, "hopper", interpret=True)
    np.testing.assert_allclose(out, want, atol=2e-3)
    np.testing.assert_allclose(log_total, want_log, atol=1e-5, rtol=1e-6)


@pytest.mark.parametrize("sizes", [[1, 0, 66, 9, 3], [141, 0, 158]], ids=["few", "many"])
@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "packed"])
def test_each_row_meets_its_own_matrix_and_no_other_group(sizes, is_packed):
    """The first row is NaN, and shares its tile with other groups' rows."""
    packed, values = packed_matrices(len(sizes), 256, 128)
    x, d_out = bfloat16(sum(sizes), 256), bfloat16(sum(sizes), 128, seed=1)
    x[0] = d_out[0] = np.nan
    group = np.repeat(np.arange(len(sizes)), sizes)

    @functools.partial(jax.jit, static_argnums=0)
    def results(multiply, *arrays):
        out, pullback = jax.vjp(multiply, *arrays)
        d_x, d_weights = pullback(d_out.astype(out.dtype))
        return out[1:], d_x[1:], None if is_packed else d_weights[1:]

    def ours(x, weights):
        return grouped_matmul(x, packed if is_packed else weights, jnp.array(sizes), "hopper", True)

    got = results(ours, x, values.astype(jnp.bfloat16))
    want = results(lambda x, w: jnp.einsum("nk,nkm->nm", x, w[group]), np.float32(x), values)
    assert_trees_close(got, want, 3e-3, l2_error)


def test_every_mxfp4_code_is_decoded_exactly_from_its_layer_of_the_stack():
    packed, values = packed_matrices(4, 128, 128)
    stack = jax.tree.map(lambda part: part.reshape(2, 2, *part.shape[1:]), packed)
    got = layer_matmul(
        jnp.eye(128, dtype=jnp.bfloat16), stack, jnp.array([0, 128]), 1, "hopper", True
    )
    np.testing.assert_array_equal(np.float32(got), values[3])
