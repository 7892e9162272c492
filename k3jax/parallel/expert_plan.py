"""MoonEP's plan: which rank computes which (token, expert) pairs, so that all compute as many.

R ranks are each home to L consecutive experts. A rank with too few pairs makes up the difference
from one other rank, its donor, whose experts it borrows. So it has 2 L slots: its own experts, then
its donor's. There is no communication here: every rank derives the same plan from the same counts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.arrays import ceil_div


class Plan(NamedTuple):
    counts: Array  # [R, E]: the pairs that each rank routed to each expert.
    donors: Array  # [R]. A rank that borrows nothing is its own.
    loads: Array  # [R, 2 L]: the pairs that each rank computes in each slot.


class Route(NamedTuple):
    """One rank's arguments to `ragged_all_to_all`: for each peer, as many slices as any other."""

    input_offsets: Array
    send_sizes: Array
    output_offsets: Array
    recv_sizes: Array


def _starts(sizes: Array, axis: int) -> Array:
    return jnp.cumsum(sizes, axis) - sizes


def _quotas(excess: Array) -> tuple[Array, Array]:
    """Each rank's donor, and the pairs that it takes from it."""

    def fill_emptiest(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        excess, donors, quotas = state
        fullest, emptiest = (ranks == pick(excess) for pick in (jnp.argmax, jnp.argmin))
        # All of it, even if the donor is left short: it is then filled in its turn. So no rank
        # has two donors.
        room = -excess.min()
        return (
            excess + room * emptiest - room * fullest,
            jnp.where(emptiest & (room > 0), jnp.argmax(excess), donors),
            quotas + room * emptiest,
        )

    ranks = jnp.arange(len(excess))
    start = (excess, ranks, jnp.zeros_like(excess))
    return jax.lax.fori_loop(1, len(ranks), fill_emptiest, start)[1:]  # Each turn settles a rank.


def _lend(pairs: Array, quotas: Array) -> Array:
    """Meets a donor's `quotas` [R] from its experts' `pairs` [L], largest with largest: [R, L]."""

    def move(_: Array, lent: Array) -> Array:
        owed, left = quotas - lent.sum(1), pairs - lent.sum(0)
        taker, expert = (jnp.arange(len(x)) == jnp.argmax(x) for x in (owed, left))
        return lent + jnp.minimum(owed.max(), left.max()) * jnp.outer(taker, expert)

    start = jnp.zeros((len(quotas), len(pairs)), pairs.dtype)
    # Each move meets a quota or empties an expert, and the donor has no quota of its own.
    return jax.lax.fori_loop(0, len(quotas) + len(pairs) - 2, move, start)


def _lends_to(donors: Array) -> Array:
    """[donor, rank]."""
    return jnp.arange(len(donors))[:, None] == donors


def make_plan(counts: Array) -> Plan:
    """Takes counts [R, E] whose rows have equal sums. Ties go to the lowest index."""
    decode = counts.sum(0).reshape(len(counts), -1)
    donors, quotas = _quotas(decode.sum(1) - counts[0].sum())
    lent = jax.vmap(_lend)(decode, _lends_to(donors) * quotas)  # [donor, rank, L]
    return Plan(counts, donors, jnp.concatenate([decode - lent.sum(1), lent.sum(0)], axis=1))


def slot_experts(plan: Plan) -> Array:
    """[R, 2 L]: the expert in each slot."""
    home = jnp.arange(plan.counts.shape[1]).reshape(len(plan.donors), -1)
    return jnp.concatenate([home, home[plan.donors]], axis=1)


def _both_ways(sizes: Array, sent: Array, received: Array, rank: Array) -> tuple[Route, Route]:
    """A route and its reverse, from each slice's size and two offsets: [source, target, slice]."""
    out, back = (sizes[rank], sizes[:, rank])
    return (
        Route(*(x.ravel() for x in (sent[rank], out, received[rank], back))),
        Route(*(x.ravel() for x in (received[:, rank], back, sent[:, rank], out))),
    )


def loads_in(plan: Plan, rank: Array, rows: range) -> Array:
    """[2 L]: how many of these rows of a rank belong to each of its slots."""
    edges = jnp.cumulative_sum(plan.loads[rank], include_initial=True)
    return jnp.diff(jnp.clip(edges, rows.start, rows.stop))


def token_routes(plan: Plan, rank: Array, rows: range) -> tuple[Route, Route]:
    """From a rank's pairs, sorted by expert, to these `rows` of their targets, which are sorted by
    slot; and back.

    An expert's pairs are numbered by source rank, and dealt out in the order of the target ranks.
    """
    counts, loads, experts = plan.counts, plan.loads, slot_experts(plan)
    earlier = jnp.tri(len(loads), k=-1, dtype=bool)[:, None, :, None]
    same = experts[:, :, None, None] == experts
    first_dealt = jnp.sum(jnp.where(earlier & same, loads, 0), axis=(2, 3))  # [target, slot]
    first_held, held = _starts(counts, 0)[:, experts], counts[:, experts]  # [source, target, slot]
    first = jnp.maximum(first_held, first_dealt)
    sizes = jnp.maximum(jnp.minimum(first_held + held, first_dealt + loads) - first, 0)
    sent = _starts(counts, 1)[:, experts] + jnp.minimum(first - first_held, held)
    received = _starts(loads, 1) + jnp.minimum(first - first_dealt, loads)
    start, stop = (jnp.clip(x, rows.start, rows.stop) for x in (received, received + sizes))
    skipped = jnp.clip(start - received, 0, sizes)
    return _both_ways(stop - start, sent + skipped, start - rows.start, rank)


def _copies(plan: Plan) -> Array:
    """[donor, rank, L]: 1 where the rank borrows that expert of the donor."""
    borrowed = jnp.split(plan.loads, 2, axis=1)[1] > 0
    return (_lends_to(plan.donors)[..., None] & borrowed).astype(jnp.int32)


def weight_route(plan: Plan, rank: Array) -> Route:
    """From a rank's own experts [L, ...] to its borrowers' slots [2 L, ...]."""
    copies = _copies(plan)
    home = jnp.broadcast_to(jnp.arange(copies.shape[-1]), copies.shape)
    return _both_ways(copies, home, home + copies.shape[-1], rank)[0]


def return_rounds(plan: Plan) -> Array:
    """A donor takes back L gradients at a time, since it may have lent out L + R - 2 copies."""
    copies = _copies(plan)
    return ceil_div(copies.sum((1, 2)).max(), copies.shape[-1])


def most_return_rounds(plan: Plan) -> int:
    ranks, experts = plan.counts.shape
    return ceil_div(experts // ranks + ranks - 2, experts // ranks)


def gradient_route(plan: Plan, rank: Array, turn: Array | int) -> tuple[Route, Array]:
    """One round's route from the slots [2 L, ...] to the donors' L places, and for this rank's
    places [L, L], which of its experts (rows) each (column) belongs to."""
    copies = _copies(plan)
    slots = jnp.arange(copies.shape[-1])
    place = _starts(copies.reshape(len(copies), -1), 1).reshape(copies.shape) - turn * len(slots)
    copies *= (place >= 0) & (place < len(slots))
    borrowed = jnp.broadcast_to(slots + len(slots), copies.shape)
    owners = jnp.sum(copies[rank][..., None] * (place[rank][..., None] == slots), axis=0)
    return _both_ways(copies, place * copies, borrowed, rank)[1], owners
