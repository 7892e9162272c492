"""Balanced expert parallelism: tokens and borrowed experts travel as `expert_plan.py` says."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.parallel import expert_plan
from k3jax.parallel.expert_plan import Plan, Route
from k3jax.parallel.ragged import ragged_all_to_all
from k3jax.parallel.sharding import max_over_shards, split_over
from pallas_kernels.arrays import matmul
from pallas_kernels.scopes import part, repeated

AXIS = "expert"


def with_balanced_experts(
    compute: Callable[[Array, list[Any], Array], Array],
    rows: Array,
    weights: list[Any],
    sizes: Array,
) -> Array:
    """Inside `per_shard`, `compute(rows, weights, sizes)` as if this rank had all the experts.

    `rows` [C, ...] are sorted into groups of `sizes` [E], and each array in `weights` [E / R, ...]
    holds this rank's experts. Whatever the routing, `compute` is given exactly C rows.
    """
    if not split_over(AXIS):
        return compute(rows, weights, sizes)
    rank = jax.lax.axis_index(AXIS)
    plan = expert_plan.make_plan(jax.lax.all_gather(sizes, AXIS))
    out, back = expert_plan.token_routes(plan, rank)
    arrays, structure = jax.tree.flatten(weights)
    with part("borrow"):
        weights = jax.tree.unflatten(structure, _borrow(arrays, plan))
    results = compute(_move(rows, out, back), weights, plan.loads[rank])
    return _move(results, back, out)


@jax.custom_vjp
def _move(rows: Array, route: Route, reverse: Route) -> Array:
    """A permutation of all the ranks' rows, so its gradient is the reverse one."""
    return ragged_all_to_all(rows, jnp.empty_like(rows), route, AXIS)


_move.defvjp(
    lambda rows, route, reverse: (_move(rows, route, reverse), (reverse, route)),
    lambda routes, cotangent: (_move(cotangent, *routes), None, None),
)


@jax.custom_vjp
def _borrow(weights: list[Array], plan: Plan) -> list[Array]:
    """[L, ...] -> [2 L, ...]. A slot that computes nothing is left at zero."""
    route = expert_plan.weight_route(plan, jax.lax.axis_index(AXIS))
    with _one_expert_of(weights):
        return [
            ragged_all_to_all(home, jnp.concatenate([home, jnp.zeros_like(home)]), route, AXIS)
            for home in weights
        ]


def _one_expert_of(weights: list[Array]) -> Any:
    """What a plan counts on. With nearly even loads, one expert makes up a rank's shortfall."""
    return repeated("borrowed", 1, of=len(weights[0]))


def _return_gradients(plan: Plan, d_slots: list[Array]) -> tuple[list[Array], None]:
    def take_back(turn: Array, d_homes: list[Array]) -> Any:
        route, owners = expert_plan.gradient_route(plan, jax.lax.axis_index(AXIS), turn)

        def add(d_home: Array, d_slots: Array) -> Array:
            returned = ragged_all_to_all(d_slots, jnp.zeros_like(d_home), route, AXIS)
            by_owner = matmul(owners, returned.reshape(len(returned), -1), returned.dtype)
            return (d_home + by_owner.reshape(d_home.shape)).astype(d_home.dtype)

        with _one_expert_of(d_homes):
            return list(map(add, d_homes, d_slots))

    # Each group of ranks has its own plan, but all devices must run the same collectives.
    rounds = max_over_shards(expert_plan.return_rounds(plan))
    return jax.lax.fori_loop(0, rounds, take_back, [x[: len(x) // 2] for x in d_slots]), None


_borrow.defvjp(lambda weights, plan: (_borrow(weights, plan), plan), _return_gradients)
