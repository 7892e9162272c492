import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.convolution.api import short_convolution
from tests.helpers import assert_trees_close, l2_error


def by_gather(x, taps, history, segment_ids):
    reach = len(taps) - 1
    sources = np.arange(x.shape[1])[:, None] + np.arange(reach + 1)
    windows = jnp.concatenate([history, x], axis=1)[:, sources].astype(jnp.float32)
    if segment_ids is not None:
        owners = segment_ids[:, np.maximum(sources - reach, 0)]
        windows *= (owners == segment_ids[..., None])[..., None]
    return jax.nn.silu(jnp.einsum("btwc,wc->btc", windows, taps)).astype(x.dtype)


@pytest.mark.parametrize("implementation", ["xla", "tpu"])
@pytest.mark.parametrize(
    ("length", "channels", "width", "dtype", "packed"),
    [
        (600, 9 * 128, 4, "float32", True),  # Five blocks of rows, and three of channels.
        (256, 128, 9, "float32", False),
        (128, 256, 2, "bfloat16", True),
        (2, 10, 4, "float32", True),
        (128, 128, 1, "float32", True),
    ],
)
def test_values_and_gradients(implementation, length, channels, width, dtype, packed):
    rng = np.random.default_rng(0)
    x, cotangent = rng.normal(size=(2, 2, length, channels)).astype(dtype)
    history = rng.normal(size=(2, width - 1, channels)).astype(dtype)
    taps = rng.normal(size=(width, channels)).astype(np.float32)
    ids = np.cumsum(rng.random((2, length)) < 0.3, axis=1) if packed else None

    @jax.jit(static_argnums=0)
    def results(function):
        out, pullback = jax.vjp(function, x, taps, history)
        return out, *(d for d in pullback(cotangent) if d.size)

    got = results(lambda *arrays: short_convolution(*arrays, ids, implementation, True))
    want = results(lambda *arrays: by_gather(*arrays, ids))
    assert_trees_close(got, want, 1e-5 if dtype == "float32" else 6e-3, l2_error)
