"""The expert exchange on real devices, and the CPU's stand-in for `ragged_all_to_all`."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import k3jax
from k3jax.model.accounting import describe_kernels
from k3jax.parallel import ragged
from k3jax.parallel.expert_plan import Route
from k3jax.parallel.experts import with_balanced_experts
from k3jax.parallel.ragged import around_the_ring
from tests.helpers import assert_trees_close, ragged_reference

RANKS = P(("fsdp", "expert"))


def stand_in(operands, outputs, route):
    def local(*arrays):
        operand, output, route = jax.tree.map(lambda x: x[0], arrays)
        return around_the_ring(operand, output, Route(*route), "expert")[None]

    with jax.set_mesh(k3jax.make_mesh(jax.devices()[: len(operands)], expert=-1)):
        arrays = jax.device_put((operands, outputs, tuple(route)), RANKS)
        return np.asarray(jax.jit(jax.shard_map(local, out_specs=RANKS, check_vma=False))(*arrays))


@pytest.mark.parametrize("exchange", [stand_in, ragged_reference])
def test_the_example_in_jaxs_manual(exchange):
    route = np.array([[[0, 1], [0, 1]], [[1, 2], [1, 1]], [[0, 0], [1, 2]], [[1, 1], [2, 1]]])
    result = exchange(np.array([[1, 2, 2], [3, 4, 0]]), np.zeros((2, 4), int), route)
    assert result.tolist() == [[1, 3, 0, 0], [2, 2, 4, 0]]


@pytest.mark.parametrize(("count", "slices"), [(3, 1), (8, 3)])
def test_the_stand_in_keeps_the_contract(count, slices):
    """Slices may be empty, overlap at the sender, and arrive in any order, with gaps between."""
    rng = np.random.default_rng(count)
    sizes = rng.integers(4, size=(count, count, slices))
    places = np.stack([rng.permutation(count * slices).reshape(count, -1) for _ in range(count)], 1)
    route = (rng.integers(5, size=sizes.shape), sizes, 4 * places, sizes.swapaxes(0, 1))
    route = [x.reshape(count, -1) for x in route]
    operands, outputs = (
        rng.normal(size=(count, rows, 2, 3)).astype(np.float32) for rows in (7, 4 * count * slices)
    )
    want = ragged_reference(operands, outputs, route)
    np.testing.assert_array_equal(stand_in(operands, outputs, route), want)


def balanced(rows, scales, weights, sizes):
    def compute(rows, scales, weights, sizes):
        slot = jnp.repeat(jnp.arange(len(sizes)), sizes, total_repeat_length=len(rows))
        out = jnp.einsum("ni,n,nio->no", rows, scales, weights[0][slot])
        return jnp.where(sizes.sum() == len(rows), out, jnp.nan)

    def local(rows, scales, weights, sizes):
        return with_balanced_experts(compute, rows[0], scales[0], [weights], sizes[0])[None]

    return jax.shard_map(local, out_specs=RANKS, check_vma=False)(rows, scales, weights, sizes)


@jax.jit
def with_gradients(rows, scales, weights, sizes, cotangent):
    out, pullback = jax.vjp(lambda *arrays: balanced(*arrays, sizes), rows, scales, weights)
    return out, *pullback(cotangent)


ROUTINGS = {
    "random": lambda rng: rng.integers(8, size=(8, 24)),
    "all on one expert": lambda rng: np.full((8, 24), 5),
    "even": lambda rng: np.tile(np.arange(8), (8, 3)),
    "half the ranks even": lambda rng: np.tile(np.arange(8), (8, 3)) * (np.arange(8) < 4)[:, None],
    "none on the first rank": lambda rng: rng.integers(2, 8, size=(8, 24)),
}


@pytest.mark.parametrize("ranks", [4, 8])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_outputs_and_gradients_are_those_of_one_device(routing, ranks):
    rng = np.random.default_rng(0)
    experts = np.sort(ROUTINGS[routing](rng))
    sizes = np.stack([np.bincount(row, minlength=8) for row in experts])
    rows, weights, cotangent = (
        rng.normal(size=shape).astype(np.float32) for shape in [(8, 24, 5), (8, 5, 3), (8, 24, 3)]
    )
    scales = rng.random((8, 24), np.float32)
    want = (
        np.einsum("rni,rn,rnio->rno", rows, scales, weights[experts]),
        np.einsum("rno,rn,rnio->rni", cotangent, scales, weights[experts]),
        np.einsum("rni,rnio,rno->rn", rows, weights[experts], cotangent),
        np.einsum("rne,rni,rn,rno->eio", np.eye(8)[experts], rows, scales, cotangent),
    )
    with jax.set_mesh(k3jax.make_mesh(fsdp=-1, expert=ranks)):
        specs = (RANKS, RANKS, P("expert"), RANKS, RANKS)
        got = with_gradients(*jax.device_put((rows, scales, weights, sizes, cotangent), specs))
    assert_trees_close(got, want, 1e-5)


def test_no_buffer_grows_with_the_ranks_and_the_host_is_never_asked():
    def largest_buffer(ranks):
        shapes = [
            (ranks, 512, 32),
            (ranks, 512),
            (2 * ranks, 32, 2),
            (ranks, 2 * ranks),
            (ranks, 512, 2),
        ]
        dtypes = ["float32", "float32", "float32", "int32", "float32"]
        with jax.set_mesh(k3jax.make_mesh(jax.devices()[:ranks], expert=-1)):
            arrays = (jax.device_put(x, RANKS) for x in map(np.zeros, shapes, dtypes))
            text = with_gradients.lower(*arrays).compile().as_text()
        assert "callback" not in text
        return max(math.prod(map(int, s.split(","))) for s in re.findall(r"f32\[([\d,]+)\]", text))

    assert largest_buffer(8) == largest_buffer(2)


def loses_a_row(operand, output, route, axis):
    return around_the_ring(operand, output, route, axis).at[7].set(0)


def has_no_peer_access(*_):
    raise jax.errors.JaxRuntimeError("UNIMPLEMENTED: no peer access\nand more")


@pytest.mark.parametrize(
    ("xlas", "fault"),
    [
        (lambda *arguments: around_the_ring(*arguments), None),
        (loses_a_row, "values wrong"),
        (has_no_peer_access, "failed: UNIMPLEMENTED: no peer access"),
    ],
)
def test_gpus_on_which_xlas_exchange_fails_get_the_ring(xlas, fault, monkeypatch, caplog):
    monkeypatch.setattr(ragged, "_faults", {})
    monkeypatch.setattr(ragged, "by_xla", xlas)
    monkeypatch.setattr(ragged, "target_platform", lambda: "gpu")
    mesh = k3jax.make_mesh(expert=4)
    ragged.vet_exchange(mesh, "expert")
    with jax.set_mesh(mesh):
        assert ragged.choose_exchange() is (around_the_ring if fault else xlas)
        said = describe_kernels(k3jax.ModelConfig())
    assert ("token exchange by ring" in said) == bool(fault)
    assert (fault in said and fault in caplog.text) if fault else not caplog.text


def test_the_routes_that_vet_an_exchange_keep_its_contract():
    operands = np.random.default_rng(0).normal(size=(4, 64))
    moved = ragged_reference(operands, np.zeros((4, 64)), ragged.random_routes(4, 64, seed=0))
    assert 0.2 < np.mean(moved != 0) < 0.8
