"""The planner, and its routes played out in NumPy."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from k3jax.parallel import expert_plan
from tests.helpers import ragged_reference

make_plan = jax.jit(expert_plan.make_plan)


@jax.jit(static_argnums=1)
def routes_of(plan, rows):
    def of_rank(rank):
        routes = expert_plan.token_routes(plan, rank, rows), expert_plan.weight_route(plan, rank)
        return *routes, expert_plan.loads_in(plan, rank, rows)

    return jax.vmap(of_rank)(np.arange(len(plan.donors)))


@jax.jit
def gradient_routes(plan, turn):
    return jax.vmap(expert_plan.gradient_route, (None, 0, None))(
        plan, np.arange(len(plan.donors)), turn
    )


def dealt(pairs, ranks):
    """Counts [R, E] with these totals for the experts, and as many pairs on every rank."""
    experts = np.random.default_rng(0).permutation(np.repeat(np.arange(len(pairs)), pairs))
    return np.stack([np.bincount(x, minlength=len(pairs)) for x in experts.reshape(ranks, -1)])


def work(plan):
    """For each rank, {expert: pairs}."""
    slots = zip(expert_plan.slot_experts(plan).tolist(), plan.loads.tolist(), strict=True)
    return [{e: n for e, n in zip(*rank, strict=True) if n} for rank in slots]


def borrowed(plan):
    home = plan.loads.shape[1] // 2
    return [sum(e // home != rank for e in experts) for rank, experts in enumerate(work(plan))]


def test_a_plan_worked_by_hand():
    assert work(make_plan(dealt([10, 6, 1, 1, 2, 0, 3, 1], 4))) == [
        {0: 2, 1: 4},
        {0: 4, 2: 1, 3: 1},
        {0: 4, 4: 2},
        {1: 2, 6: 3, 7: 1},
    ]


def test_the_tight_cases_borrow_no_more_than_they_must():
    def idle_first_rank(experts, ranks):
        pairs = ranks * (np.arange(experts) >= experts // ranks)
        return borrowed(make_plan(dealt(pairs, ranks)))

    assert idle_first_rank(16, 4) == [3, 2, 1, 0]
    assert max(idle_first_rank(896, 64)) == 14
    assert max(idle_first_rank(896, 8)) == 98


def test_even_routing_borrows_nothing():
    plan = make_plan(dealt([6] * 8, 4))
    assert borrowed(plan) == [0] * 4
    assert expert_plan.return_rounds(plan) == 0


def check_plan(counts):
    (ranks, experts), capacity = counts.shape, counts[0].sum()
    home = experts // ranks
    plan = make_plan(counts)
    loads, slots = np.asarray(plan.loads), np.asarray(expert_plan.slot_experts(plan))
    assert (loads >= 0).all()
    assert (loads.sum(1) == capacity).all()
    assert (np.bincount(slots.ravel(), loads.ravel(), experts) == counts.sum(0)).all()
    assert max(borrowed(plan)) <= home

    # Every pair reaches a row of its expert's slot, and comes back to where it was.
    expert_of = np.stack([np.repeat(np.arange(experts), row) for row in counts])
    pairs = np.arange(expert_of.size).reshape(expert_of.shape)
    halves, returned = [], np.full_like(pairs, -1)
    for rows in filter(None, (range(capacity // 2), range(capacity // 2, capacity))):
        (out, back), weights, sizes = routes_of(plan, rows)
        halves.append(ragged_reference(pairs, np.full((ranks, len(rows)), -1), out))
        assert (expert_of.ravel()[halves[-1]] == list(map(np.repeat, slots, sizes))).all()
        returned = ragged_reference(halves[-1], returned, back)
    arrived = np.concatenate(halves, axis=1)
    assert sorted(arrived.ravel()) == pairs.ravel().tolist()
    assert (expert_of.ravel()[arrived] == list(map(np.repeat, slots, loads))).all()
    assert (returned == pairs).all()

    # Every slot in use holds its expert, and every slot's gradient gets home once.
    own = slots[:, :home]
    held = ragged_reference(own, np.concatenate([own, np.full_like(own, -1)], axis=1), weights)
    assert (held == slots)[loads > 0].all()
    assert expert_plan.return_rounds(plan) <= expert_plan.most_return_rounds(plan)
    gradients = loads[:, :home].copy()
    for turn in range(expert_plan.return_rounds(plan)):
        route, owners = gradient_routes(plan, turn)
        gradients += np.einsum("rep,rp->re", owners, ragged_reference(loads, 0 * own, route))
    assert (gradients.ravel() == counts.sum(0)).all()


@pytest.mark.parametrize(("experts", "ranks"), [(8, 4), (8, 8), (15, 3), (32, 2)])
@settings(deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_any_routing_is_balanced_and_loses_nothing(experts, ranks, data):
    favourites = data.draw(st.lists(st.integers(0, experts - 1), min_size=1, max_size=2 * experts))
    size = ranks * data.draw(st.integers(1, 12))
    chosen = data.draw(st.lists(st.sampled_from(favourites), min_size=size, max_size=size))
    rows = np.reshape(chosen, (ranks, -1))
    check_plan(np.stack([np.bincount(row, minlength=experts) for row in rows]))


@pytest.mark.parametrize(
    "pairs",
    [
        64 * 20 * (np.arange(896) == 500),
        64 * (np.arange(896) >= 14),
        64 * np.random.default_rng(0).zipf(2.0, 896).clip(max=100),
    ],
    ids=["all on one expert", "tight", "heavy tail"],
)
def test_k3s_896_experts_on_64_ranks(pairs):
    check_plan(dealt(pairs, 64))
