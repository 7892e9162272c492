import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.softmax_attention.api import causal_attention
from tests.helpers import assert_trees_close


def dense_attention(q, k, v, segment_ids):
    visible = (segment_ids[:, :, None] == segment_ids[:, None]) & np.tri(q.shape[2], dtype=bool)
    logits = jnp.where(visible[:, None], q @ k.mT, -jnp.inf)
    return jax.nn.softmax(logits) @ v, jax.lax.stop_gradient(logits.max(-1))


@pytest.mark.parametrize("implementation", ["reference", "xla", "tpu"])
def test_outputs_gradients_and_largest_logits_match_dense_attention(implementation):
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, 2, 2, 300, 24)).astype(np.float32)
    v, cotangent = rng.normal(size=(2, 2, 2, 300, 16)).astype(np.float32)
    segment_ids = np.stack([np.repeat([1, 2, 3, 0], [30, 110, 150, 10]), np.ones(300, int)])

    @jax.jit(static_argnums=0)
    def results(attend):
        (out, peak), pullback = jax.vjp(lambda *x: attend(*x, segment_ids), q, k, v)
        return out, peak, pullback((cotangent, jnp.ones_like(peak)))

    attend = functools.partial(causal_attention, implementation=implementation, interpret=True)
    assert_trees_close(results(attend), results(dense_attention), 2e-5)
