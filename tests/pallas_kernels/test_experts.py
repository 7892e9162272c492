import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.arrays import matmul
from pallas_kernels.experts import xla
from pallas_kernels.experts.api import grouped_matmul
from tests.helpers import assert_trees_close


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
@pytest.mark.parametrize("implementation", ["xla", "tpu", "ragged_dot"])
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
