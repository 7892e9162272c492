"""Selection against a sort, and masked flash attention against every logit in memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.sparse_attention import api
from pallas_kernels.sparse_attention.api import Selection, sparse_attention
from pallas_kernels.sparse_attention.scores import IndexQueries, index_scores
from pallas_kernels.sparse_attention.selection import select
from tests.helpers import assert_trees_close


def test_a_worked_example_with_a_tie():
    keys = jnp.array([[[1.0, 0], [0, 1], [-1, 1], [1, 1]]])
    queries = IndexQueries(jnp.array([[[[1.0, 0], [0, 2]]]]), jnp.array([[[0.5, -0.5]]]))
    scores = index_scores(queries, keys)
    assert scores.ravel().tolist() == [0.5, -1, -1, -0.5]
    for k, kept in {2: [0, 3], 3: [0, 1, 3]}.items():
        assert np.flatnonzero(select(scores[None], True, k)).tolist() == kept


@pytest.mark.parametrize("k", [1, 9])
def test_exactly_the_best_k_are_selected_and_ties_go_to_the_earlier(k):
    rng = np.random.default_rng(k)
    values = np.float32([-3e38, -1, -1e-30, -0.0, 0.0, 1e-30, 1, np.nextafter(np.float32(1), 2)])
    scores, is_visible = (
        rng.choice(values, (2, 40, 32)),
        rng.random((2, 40, 32)) < rng.random((40, 1)),
    )
    blocks = (np.stack(np.split(x, 4, axis=2)) for x in (scores, is_visible))
    got = np.concatenate(jax.jit(select, static_argnums=2)(*blocks, k), axis=2)
    for at in np.ndindex(2, 40):
        order = sorted(np.flatnonzero(is_visible[at]), key=lambda s: (-scores[at][s], s))
        assert np.flatnonzero(got[at]).tolist() == sorted(order[:k])


@pytest.mark.parametrize(
    ("k", "loss", "gradient"),
    [(3, 0.213042, np.array([-6, 9, -3]) / 28), (2, 0.181446, np.array([-31, 31, 0]) / 105)],
)
def test_the_loss_of_a_worked_example(k, loss, gradient):
    """Two heads attend (6, 1, 1) / 8 and (2, 3, 3) / 8, and the scores are ln (2, 4, 1)."""
    q = jnp.broadcast_to(jnp.log(jnp.array([[6.0, 1, 1], [2, 3, 3]]))[:, None], (1, 1, 2, 3, 3))
    up, ones = jnp.tile(jnp.eye(3), 2), jnp.ones((1, 1, 3), jnp.int32)
    index = IndexQueries(jnp.ones((1, 1, 3, 1, 1)), jnp.ones((1, 1, 3, 1)))

    def last_loss(keys):
        inputs = (q, ones[0, 0, :1] - 1, jnp.eye(3)[None, None], up, up, ones)
        return sparse_attention(*inputs, index, keys[None, None, :, None], Selection(k, True))[2][
            0, 0, 2
        ]

    value, grad = jax.jit(jax.value_and_grad(last_loss))(1 + jnp.log(jnp.array([2.0, 4, 1])))
    np.testing.assert_allclose([value, *grad], [loss, *gradient], atol=1e-6)


@pytest.mark.parametrize(("implementation", "length"), [("xla", 48), ("tpu", 256)])
def test_values_and_gradients_across_blocks_and_documents(implementation, length, monkeypatch):
    monkeypatch.setattr(api, "MOST_SCORES", 1)
    monkeypatch.setattr(api, "SHORTEST_BLOCK", 128 if implementation == "tpu" else 16)
    rng = np.random.default_rng(0)

    def noise(*shape):
        return rng.normal(size=shape).astype(np.float32) / 2

    ends = np.array([[5, length - 7], [length // 2 + 3, length]])
    ids = (np.arange(length) < ends[..., None]).sum(1)[None]
    index = IndexQueries(noise(1, 2, length, 3, 8), noise(1, 2, length, 3))
    arrays = [noise(1, 2, 2, length, 12), noise(1, 2, length, 20), noise(16, 16), noise(16, 16)]
    cotangents = noise(1, 2, 2, length, 8), noise(1, 2, length)

    def results(**options):
        def run(q, latents, key_up, value_up, *index):
            inputs = (q, jnp.zeros(1, int), latents, key_up, value_up, ids)
            out, peak, loss = sparse_attention(*inputs, *index, Selection(6, True), **options)
            return (out, loss), peak

        values, pullback, peak = jax.vjp(run, *arrays, index, keys, has_aux=True)
        return values, peak, pullback(cotangents)

    keys = noise(1, 2, length, 8)
    got = jax.jit(lambda: results(implementation=implementation, interpret=True))()
    monkeypatch.undo()
    assert_trees_close(got, jax.jit(lambda: results(implementation="reference"))(), 1e-4)


def test_no_array_of_all_pairs_is_held_at_128k():
    length = 2**17

    def loss(q, latents, up, index, keys):
        inputs = (q, jnp.zeros(1, int), latents, up, up, jnp.ones((1, 1, length), int))
        out, _, losses = sparse_attention(*inputs, index, keys, Selection(2048, True))
        return out.sum() + losses.sum()

    def like(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    index = IndexQueries(like(1, 1, length, 4, 16), like(1, 1, length, 4))
    arrays = (like(1, 1, 2, length, 16), like(1, 1, length, 16), like(16, 32), index)
    step = jax.jit(jax.grad(loss, range(5))).lower(*arrays, like(1, 1, length, 16)).compile()
    assert step.memory_analysis().temp_size_in_bytes < length**2 / 2  # A mask alone would be more.
