"""What all the ops share: a reference with forward derivatives, and one rule for the kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from pallas_kernels import kda, kda_step
from pallas_kernels.convolution.api import short_convolution
from pallas_kernels.delta_attention.pieces import kda_piece
from pallas_kernels.experts.api import choose_grouped_matmul, grouped_matmul
from pallas_kernels.experts.mxfp4 import Packed
from pallas_kernels.gated_norm.api import gated_norm
from pallas_kernels.softmax_attention.api import causal_attention, choose_attention
from pallas_kernels.softmax_attention.latent import latent_attention
from tests.helpers import assert_trees_close

IDS = np.array([[1, 1, 1, 2, 2, 0]])
SIZES = np.array([2, 0, 4])
PACKED = Packed(np.arange(240, dtype=np.uint8).reshape(3, 16, 5), np.full((3, 1, 5), 123, np.uint8))
KDA = [*[(1, 6, 2, 4)] * 4, (1, 6, 2), (2,), (2, 4)]
EXCHANGE = Partial(lambda transition, final: transition @ final)

# Each op as a function of its floating-point arguments, and their shapes.
OPS = {
    "kda": (lambda *x, **how: kda(*x, segment_ids=IDS, **how)[0], KDA),
    "kda_piece": (lambda *x, **how: kda_piece(*x, -5.0, IDS, EXCHANGE, **how), KDA),
    "kda_step": (
        lambda *x, **how: kda_step(*x, **how)[1],
        [*[(1, 2, 4)] * 4, (1, 2), (2,), (2, 4), (1, 2, 4, 4)],
    ),
    "short_convolution": (
        lambda *x, **how: short_convolution(*x, IDS, **how),
        [(1, 6, 3), (4, 3), (1, 3, 3)],
    ),
    "gated_norm": (lambda *x, **how: gated_norm(*x, 1e-5, **how), [(1, 6, 8), (1, 6, 8), (4,)]),
    "causal_attention": (lambda *x, **how: causal_attention(*x, IDS, **how)[0], [(1, 2, 6, 4)] * 3),
    "latent_attention": (
        lambda q, *x, **how: latent_attention(q, np.array([1]), *x, IDS.reshape(2, 1, 3), **how)[0],
        [(1, 1, 2, 3, 5), (2, 1, 3, 4), (3, 8), (3, 4)],
    ),
    "grouped_matmul": (lambda *x, **how: grouped_matmul(*x, SIZES, **how), [(6, 4), (3, 4, 5)]),
    "grouped_matmul, packed": (
        lambda x, **how: grouped_matmul(x, jax.tree.map(jnp.asarray, PACKED), SIZES, **how),
        [(6, 32)],
    ),
}


def random_arrays(shapes, seed):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def on_chip(kind, platform):
    chip = jax.sharding.AbstractDevice(kind, 1 if platform == "tpu" else None, platform)
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip))


@pytest.mark.parametrize("name", OPS)
def test_the_references_first_and_second_derivatives_match_finite_differences(name):
    op, shapes = OPS[name]
    x, direction = random_arrays(shapes, 0), random_arrays(shapes, 1)

    def loss(x):
        out = op(*x, implementation="reference")
        return jnp.sum(jnp.sin(out)), out

    def slope(x):
        return sum(map(jnp.vdot, jax.grad(loss, has_aux=True)(x)[0], direction))

    @jax.jit
    def derivatives(x):
        values, tangents = jax.jvp(jax.grad(loss, has_aux=True), (x,), (direction,))
        return values, tangents, jax.grad(slope)(x)

    def moved(step):
        return derivatives([a + step * b for a, b in zip(x, direction, strict=True)])[0]

    step = 2**-9
    differences = jax.tree.map(lambda a, b: (a - b) / (2 * step), moved(step), moved(-step))
    _, tangents, gradient_of_gradient = derivatives(x)
    assert_trees_close(tangents, differences, 1e-2)
    assert_trees_close(gradient_of_gradient, differences[0], 1e-2)


@pytest.mark.parametrize("name", OPS)
def test_an_unknown_implementation_is_refused(name):
    op, shapes = OPS[name]
    with pytest.raises(ValueError, match="has no 'fast' implementation; use one of"):
        op(*random_arrays(shapes, 0), implementation="fast")


@pytest.mark.parametrize("name", ["causal_attention", "latent_attention", "grouped_matmul"])
def test_a_kernel_that_is_named_on_the_wrong_chip_is_refused(name):
    op, shapes = OPS[name]
    x = random_arrays(shapes, 0)
    with pytest.raises(ValueError, match=f"{name}: the TPU kernel needs a mesh of TPUs"):
        op(*x, implementation="tpu")
    with on_chip("TPU v3", "tpu"), pytest.raises(ValueError, match="v4 or later, not a TPU v3"):
        op(*x, implementation="tpu")


@pytest.mark.parametrize(
    ("kind", "platform", "attention", "experts"),
    [
        ("TPU v3", "tpu", "xla", "xla"),
        ("TPU v4", "tpu", "tpu", "tpu"),
        ("Tesla T4", "cuda", "xla", "xla"),
        ("NVIDIA L4", "cuda", "gpu", "gpu"),
        ("NVIDIA H200", "cuda", "hopper", "hopper"),
    ],
)
def test_each_chip_gets_its_kernels_or_a_reason(kind, platform, attention, experts):
    with on_chip(kind, platform):
        choices = [
            choose_attention(192, 128, "bfloat16"),
            choose_grouped_matmul(384, 512, "bfloat16"),
        ]
    assert [name for name, _ in choices] == [attention, experts]
    assert all((name == "xla") == bool(reason) for name, reason in choices)
