"""Balanced expert parallelism: tokens and borrowed experts travel as `expert_plan.py` says."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from k3jax.parallel import expert_plan
from k3jax.parallel.expert_plan import Plan, Route
from k3jax.parallel.ragged import ragged_all_to_all
from k3jax.parallel.sharding import max_over_shards, split_over
from pallas_kernels.arrays import ceil_div, precision
from pallas_kernels.recomputation import kept_from
from pallas_kernels.scopes import part, repeated

AXIS = "expert"


def with_balanced_experts(
    compute: Callable[[Array, Array, list[Any], Array], Array],
    rows: Array,
    scales: Array,
    weights: list[Any],
    sizes: Array,
) -> Array:
    """Inside `per_shard`, `compute(rows, scales, weights, sizes)` as if this rank had all experts.

    `rows` [C, ...] and their `scales` [C] are sorted into groups of `sizes` [E], and each array in
    `weights` [E / R, ...] holds this rank's experts. Whatever the routing, every rank computes
    exactly C rows. It takes them in two halves, so that one travels while the other is computed.
    """
    if not split_over(AXIS):
        return compute(rows, scales, weights, sizes)
    rank, count = jax.lax.axis_index(AXIS), len(rows)
    plan = kept_from("attention", expert_plan.make_plan(jax.lax.all_gather(sizes, AXIS)))
    arrays, structure = jax.tree.flatten(weights)
    with part("borrow"):
        weights = jax.tree.unflatten(structure, _borrow(arrays, plan))
    halves = tuple(half for half in (range(count // 2), range(count // 2, count)) if half)
    routes = [expert_plan.token_routes(plan, rank, half) for half in halves]
    [scales] = _send((range(count),), scales, [expert_plan.token_routes(plan, rank, range(count))])
    scales, received = kept_from("matmuls", (scales, _send(halves, rows, routes)))
    results = [
        compute(
            own, scales[half.start : half.stop], weights, expert_plan.loads_in(plan, rank, half)
        )
        for own, half in zip(received, halves, strict=True)
    ]
    return _collect(halves, results, routes)


def usual_groups(experts: int) -> int:
    """About how many of its groups have rows in a call of `compute`."""
    return ceil_div(experts // jax.lax.axis_size(AXIS), 2) + 1 if split_over(AXIS) else experts


type Routes = list[tuple[Route, Route]]  # For each part of the rows, the way there and back.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _send(parts: tuple[range, ...], rows: Array, routes: Routes) -> list[Array]:
    """A permutation of all the ranks' rows, so its gradient is the reverse one."""
    return [
        ragged_all_to_all(rows, jnp.empty((len(own), *rows.shape[1:]), rows.dtype), there, AXIS)
        for own, (there, _) in zip(parts, routes, strict=True)
    ]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _collect(parts: tuple[range, ...], results: list[Array], routes: Routes) -> Array:
    rows = jnp.empty((parts[-1].stop, *results[0].shape[1:]), results[0].dtype)
    for own, (_, back) in zip(results, routes, strict=True):
        rows = ragged_all_to_all(own, rows, back, AXIS)
    return rows


_send.defvjp(
    lambda parts, rows, routes: (_send(parts, rows, routes), routes),
    lambda parts, routes, d_parts: (_collect(parts, d_parts, routes), None),
)
_collect.defvjp(
    lambda parts, results, routes: (_collect(parts, results, routes), routes),
    lambda parts, routes, d_rows: (_send(parts, d_rows, routes), None),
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
    def take_back(turn: Array | int, d_homes: list[Array]) -> Any:
        route, owners = expert_plan.gradient_route(plan, jax.lax.axis_index(AXIS), turn)

        def add(d_home: Array, d_slots: Array) -> Array:
            returned = ragged_all_to_all(d_slots, jnp.zeros_like(d_home), route, AXIS)
            choice, exact = owners.astype(returned.dtype), precision(returned.dtype)
            return d_home + jnp.tensordot(choice, returned, 1, precision=exact)

        with _one_expert_of(d_homes):
            return list(map(add, d_homes, d_slots))

    d_homes = take_back(0, [x[: len(x) // 2] for x in d_slots])
    if (most := expert_plan.most_return_rounds(plan)) == 1:
        return d_homes, None
    # Each group of ranks has its own plan, but all devices must run the same collectives.
    rounds = max_over_shards(expert_plan.return_rounds(plan))

    def if_needed(turn: Array, d_homes: list[Array]) -> list[Array]:
        with repeated("needed", 0):
            return jax.lax.cond(turn < rounds, take_back, lambda _, same: same, turn, d_homes)

    return jax.lax.fori_loop(1, most, if_needed, d_homes), None


_borrow.defvjp(lambda weights, plan: (_borrow(weights, plan), plan), _return_gradients)
