import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.softmax_attention import tpu
from pallas_kernels.softmax_attention.api import causal_attention
from tests.helpers import assert_trees_close


def dense_attention(q, k, v, segment_ids):
    visible = (segment_ids[:, :, None] == segment_ids[:, None]) & np.tri(q.shape[2], dtype=bool)
    logits = jnp.where(visible[:, None], q @ k.mT, -jnp.inf)
    return jax.nn.softmax(logits) @ v, jax.lax.stop_gradient(logits.max(-1))


LENGTHS = [30, 110, 700, 10]  # Of three documents and some padding.


def results(attend, arrays, segment_ids):
    *inputs, cotangent = arrays
    (out, peak), pullback = jax.vjp(lambda *x: attend(*x, segment_ids), *inputs)
    return out, peak, pullback((cotangent, jnp.ones_like(peak)))


def random_arrays(rows, length):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(rows, 2, length, n)).astype(np.float32) for n in (40, 40, 16, 16)]


@pytest.mark.parametrize("implementation", ["reference", "xla", "tpu", "gpu"])
def test_outputs_gradients_and_largest_logits_match_dense_attention(implementation):
    segment_ids = np.stack([np.repeat([1, 2, 3, 0], LENGTHS), np.ones(sum(LENGTHS), int)])
    arguments = (random_arrays(*segment_ids.shape), segment_ids)
    attend = functools.partial(causal_attention, implementation=implementation, interpret=True)
    got, want = (
        jax.jit(results, static_argnums=0)(f, *arguments) for f in (attend, dense_attention)
    )
    assert_trees_close(got, want, 2e-5)


def test_on_a_tpu_a_long_row_is_taken_in_spans_and_a_block_in_parts(monkeypatch):
    monkeypatch.setattr(tpu, "_block_size", lambda length: 256)
    monkeypatch.setattr(tpu, "KEYS_AT_ONCE", 128)
    monkeypatch.setattr(tpu, "VMEM_BYTES", 3 * 2**19)  # Room for two of the five blocks.
    segment_ids = np.repeat([1, 2, 3], [300, 750, 60])[None]
    arguments = (random_arrays(*segment_ids.shape), segment_ids)
    attend = functools.partial(causal_attention, implementation="tpu", interpret=True)
    got, want = (
        jax.jit(results, static_argnums=0)(f, *arguments) for f in (attend, dense_attention)
    )
    assert_trees_close(got, want, 2e-5)


@pytest.mark.parametrize("implementation", ["xla", "tpu", "gpu"])
def test_another_documents_blocks_are_never_read(implementation):
    """A mask alone would let the NaNs through: zero times NaN is NaN."""
    segment_ids = np.repeat([1, 2], 512)[None]
    arrays = random_arrays(*segment_ids.shape)
    attend = functools.partial(causal_attention, implementation=implementation, interpret=True)
    run = jax.jit(functools.partial(results, attend))
    clean = run(arrays, segment_ids)
    for spoilt in (1, 2):
        is_spoilt = segment_ids[0] == spoilt
        got = run([np.where(is_spoilt[:, None], np.nan, x) for x in arrays], segment_ids)
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(clean), strict=True):
            np.testing.assert_array_equal(a[:, :, ~is_spoilt], b[:, :, ~is_spoilt])
