"""Each mixer of tokens, with its rows cut into pieces, against a plain one on whole rows."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import k3jax
from k3jax.parallel import context
from k3jax.planning.collectives import read_collectives
from pallas_kernels import kda
from pallas_kernels.convolution.api import short_convolution
from pallas_kernels.delta_attention.pieces import kda_piece
from tests.helpers import assert_trees_close, l2_error

PIECES = P(None, "context")


def documents(length):
    """Rows whose documents start inside a piece, start on a border, and span several pieces."""
    position, eighth = np.arange(length), length // 8
    starts = [
        [],
        [3, 4 * eighth, 4 * eighth + 1, 7 * eighth - 2],
        [2 * eighth - 1, 4 * eighth - 2, 4 * eighth + 2],
    ]
    ids = np.stack([9 - np.searchsorted(row, position, "right") for row in starts])
    ids[2, 5 * eighth + 1 :] = 0
    return ids.astype(np.int32)


def random(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def differentiated(function):
    """f(ids, tokens, weights) -> its first result, then the gradients for a fixed cotangent."""

    def both(ids, cotangent, tokens, weights):
        out, pullback, *rest = jax.vjp(
            functools.partial(function, ids), tokens, weights, has_aux=True
        )
        return jax.tree.leaves((out, rest, pullback(cotangent.astype(out.dtype))))

    return jax.jit(both)


def in_pieces(count, function, ids, cotangent, tokens, weights, compile_only=False):
    with jax.set_mesh(k3jax.make_mesh(jax.devices()[:count], context=count)):
        split = differentiated(jax.shard_map(function, out_specs=PIECES, check_vma=False))
        arrays = jax.device_put((ids, cotangent, tokens, weights), (PIECES, PIECES, PIECES, P()))
        if compile_only:
            return read_collectives(split.lower(*arrays).compile().as_text(), {"context": count})
        return split(*arrays)


def kda_case(length, heads, size, dtype=np.float32):
    shape = (3, length, heads, size)
    q, k, v, gate, beta, cotangent, a_log, bias = random(
        *[shape] * 4, shape[:3], shape, (heads,), (heads, size)
    )
    # Some channels forget at once. Others, with weak writes, remember the whole row.
    tokens = [*(x.astype(dtype) for x in (q, k, v, gate)), jax.nn.sigmoid(beta - 1.5)]
    return documents(length), cotangent, tokens, [0.2 * a_log, 4 * bias - 7]


def whole_kda(ids, tokens, weights, bound=-5.0):
    tokens = [x.astype(jnp.float32) for x in tokens]
    return kda(*tokens, *weights, bound, None, ids, "reference")[0], None


def split_kda(ids, tokens, weights, bound=-5.0, implementation="xla"):
    exchange = context.state_exchange(ids)
    return kda_piece(*tokens, *weights, bound, ids, exchange, implementation, True), None


@pytest.mark.parametrize(
    ("count", "bound", "packed"), [(2, -5.0, False), (4, None, True), (8, -5.0, True)]
)
def test_kda(count, bound, packed):
    ids, *case = kda_case(80, 3, 8)
    ids = ids if packed else None
    want = differentiated(functools.partial(whole_kda, bound=bound))(ids, *case)
    got = in_pieces(count, functools.partial(split_kda, bound=bound), ids, *case)
    assert_trees_close(got, want, 1e-4)


@pytest.mark.parametrize(
    ("implementation", "length", "size", "dtype", "tolerance"),
    [
        ("tpu", 4 * 200, 128, "float32", 1e-4),
        pytest.param("tpu", 4 * 128, 128, "bfloat16", 1.5e-2, marks=pytest.mark.slow),
        pytest.param("gpu", 4 * 72, 32, "bfloat16", 1.5e-2, marks=pytest.mark.slow),
    ],
)
def test_kda_on_the_interpreted_kernels(implementation, length, size, dtype, tolerance):
    case = kda_case(length, 2, size, jnp.dtype(dtype))
    got = in_pieces(4, functools.partial(split_kda, implementation=implementation), *case)
    assert_trees_close(got, differentiated(whole_kda)(*case), tolerance, l2_error)


def test_kdas_traffic_grows_with_neither_the_length_nor_the_pieces():
    def traffic(count, length):
        found = in_pieces(count, split_kda, *kda_case(length, 8, 8), compile_only=True)
        return sorted((each.kind, each.bytes) for each in found)

    short = traffic(4, 64)
    assert short == traffic(8, 4096)
    # [A | Z] out and the state back, then the same the other way.
    state = 3 * 8 * 8 * 8 * 4
    assert sum(size for kind, size in short if kind == "all-to-all") == 6 * state


def test_the_convolution_takes_a_halo():
    def whole(ids, x, taps):
        return short_convolution(x, taps, None, ids), None

    def split(ids, x, taps):
        return short_convolution(x, taps, context.halo(x, ids, 3), ids), None

    case = (documents(32), *random((3, 32, 5), (3, 32, 5), (4, 5)))
    assert_trees_close(in_pieces(8, split, *case), differentiated(whole)(*case), 1e-5)


def mla_case(length, heads=2):
    shapes = [(3, length, heads, size) for size in (6, 12)]
    cotangent, q, latents, *weights = random(
        *shapes, (3, length, 9), (5, heads * 8), (5, heads * 6)
    )
    return documents(length), cotangent, [0.3 * q, latents], weights


def whole_mla(ids, tokens, weights):
    q, latents = tokens
    k, v = ((latents[..., :5] @ w).reshape(*q.shape[:3], -1) for w in weights)
    logits = jnp.einsum("bthk,bshk->bths", q[..., :8], k)
    logits += jnp.einsum("bthk,bsk->bths", q[..., 8:], latents[..., 5:])
    seen = (ids[:, :, None] == ids[:, None]) & np.tri(ids.shape[1], dtype=bool)
    logits = jnp.where(seen[:, :, None], logits, -jnp.inf)
    return jnp.einsum("bths,bshv->bthv", jax.nn.softmax(logits), v), logits.max(-1)


def split_mla(ids, tokens, weights, implementation="xla"):
    q = context.zigzag(tokens[0]).swapaxes(1, 2)
    options = {"implementation": implementation, "interpret": True}
    return tuple(
        x.swapaxes(1, 2) for x in context.attend_to_row(q, tokens[1], *weights, ids, **options)
    )


@pytest.mark.parametrize(
    ("implementation", "count", "length"),
    [("xla", 2, 560), ("xla", 8, 48), ("tpu", 4, 80), ("reference", 4, 48)],
)
@pytest.mark.parametrize("rows", [[0, 1, 2], [1, 1, 1]], ids=["mixed", "blocks skipped"])
def test_mla(implementation, count, length, rows):
    ids, *case = mla_case(length)
    function = functools.partial(split_mla, implementation=implementation)
    want = differentiated(whole_mla)(ids[rows], *case)
    assert_trees_close(in_pieces(count, function, ids[rows], *case), want, 1e-4)


def test_mla_never_holds_the_keys_of_a_whole_row():
    length, heads = 16384, 16
    ids, *case = mla_case(length, heads)
    with jax.set_mesh(k3jax.make_mesh(context=8)):
        split = differentiated(jax.shard_map(split_mla, out_specs=PIECES, check_vma=False))
        arrays = jax.device_put((ids, *case), (PIECES, PIECES, PIECES, P()))
        text = split.lower(*arrays).compile().as_text()
    sizes = [math.prod(map(int, s.split(","))) for s in re.findall(r"f32\[([\d,]+)\]", text)]
    assert max(sizes) <= 3 * length * heads * 12 / 8  # A piece's queries.


@pytest.mark.parametrize("count", [2, 3, 8])
def test_every_device_looks_back_over_as_many_blocks(count):
    with jax.set_mesh(k3jax.make_mesh(jax.devices()[:count], context=count)):
        blocks = jax.device_put(np.arange(2 * count)[None], PIECES)
        held = np.asarray(jax.shard_map(context.zigzag, out_specs=PIECES)(blocks))
    assert held.reshape(count, 2).tolist() == [
        context.traded_places(i, count).tolist() for i in range(count)
    ]
    assert set(held.reshape(count, 2).sum(1)) == {2 * count - 1}
