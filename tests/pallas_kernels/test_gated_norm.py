import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.gated_norm.api import gated_norm
from tests.helpers import assert_trees_close, l2_error

EPSILON = 1e-2  # Large enough to matter.


def head_by_head(x, gate, weight):
    heads = jnp.split(x.astype(jnp.float32), x.shape[-1] // len(weight), axis=-1)
    normed = [weight * z / jnp.sqrt(jnp.mean(z * z, -1, keepdims=True) + EPSILON) for z in heads]
    return (jnp.concatenate(normed, -1) / (1 + jnp.exp(-gate.astype(jnp.float32)))).astype(x.dtype)


@pytest.mark.parametrize("implementation", ["xla", "tpu"])
@pytest.mark.parametrize(
    ("length", "heads", "size", "dtype"),
    [(600, 9, 128, "float32"), (128, 2, 128, "bfloat16"), (3, 2, 16, "float32")],
)
def test_values_and_gradients(implementation, length, heads, size, dtype):
    rng = np.random.default_rng(0)
    x, gate, cotangent = rng.normal(size=(3, 2, length, heads * size)).astype(dtype)
    x[0, 1] = 0
    weight = rng.normal(size=size).astype(np.float32)

    @jax.jit(static_argnums=0)
    def results(function):
        out, pullback = jax.vjp(function, x, gate, weight)
        return out, pullback(cotangent)

    got = results(lambda *arrays: gated_norm(*arrays, EPSILON, implementation, True))
    assert_trees_close(got, results(head_by_head), 1e-5 if dtype == "float32" else 4e-3, l2_error)
