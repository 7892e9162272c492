"""Turns a chunk's inputs into what meets the state, in one warpgroup's shared memory."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from pallas_kernels import hopper
from pallas_kernels.delta_attention.hopper.chunk import (
    CHUNK_BITS,
    HALVES,
    SIZE,
    SQUARE,
    Documents,
    Masks,
    Tokens,
    gate_odds,
    log_decays,
    of_head,
    sum_decays,
)
from pallas_kernels.delta_attention.inputs import CENTRE, L2_EPSILON, TILE, Prepared
from pallas_kernels.hopper import Ref, block, load_vector, product, scale_rows, share, spread


class Workspace(NamedTuple):
    """Shared memory has no room for both the inputs and the results, so one becomes the other."""

    q: Ref  # [C, K], and then `Prepared.queries`. With None, there are no scores either.
    k: Ref  # And then the writers.
    gate: Ref  # And then the keys.
    squares: Ref  # [2, C, C]: in the end, the scores and the solver.
    kept: Ref
    decays: Ref  # [C, K] float16
    spare: Ref  # [C, K], if there is a q.

    def slot(self, number: Array) -> "Workspace":
        """Of those that are stacked along a first axis."""
        return Workspace._make(None if ref is None else ref.at[number] for ref in self)

    @property
    def prepared(self) -> Prepared:
        return Prepared(
            self.q, self.gate, self.k, self.squares.at[0], self.squares.at[1], self.kept
        )


def prepare(
    work: Workspace,
    tokens: Tokens,
    documents: Documents,
    chunk: Array,
    lower_bound: float,
    has_solver: bool,
) -> tuple[Array | None, Array]:
    """Returns the factors that normalise q and k."""
    q, gate, k, _, solver, kept = work.prepared
    masks, strengths = Masks(documents, chunk), of_head(tokens.beta).at[block(chunk)]
    beta = load_vector(strengths, 0)

    @pl.loop(0, 2)
    def find_decays(number: Array) -> None:
        half = block(number)
        _, odds = gate_odds(gate[:, half], tokens, number)
        decays = share(work.decays.at[:, half], log_decays(odds, beta, lower_bound))
        whole = jnp.sum(hopper.load_transposed(decays).astype(jnp.float32), axis=1)
        share(kept.at[half], jnp.exp2(whole) * masks.unbroken(), is_tile=False)

    q_scale = None if q is None else _inverse_length(q) * SIZE**-0.5
    k_scale = _inverse_length(k)
    overlaps = _pair_up(work, masks, q_scale, k_scale, has_solver)
    if overlaps is not None:
        _solve(solver, overlaps, masks, beta, load_vector(strengths, 1))

    @pl.loop(0, 2)
    def apply_decays(number: Array) -> None:
        half = block(number)
        since_start = jnp.exp2(sum_decays(masks.since_start(), work.decays.at[:, half]))
        if q_scale is not None:
            share(q.at[:, half], scale_rows(q[:, half], q_scale * masks.reads()) * since_start)
        share(gate.at[:, half], scale_rows(k[:, half], k_scale * masks.reads()) * since_start)
        until_end = jnp.exp2(sum_decays(masks.until_end(), work.decays.at[:, half]))
        share(k.at[:, half], scale_rows(k[:, half], k_scale * masks.writes()) * until_end)

    return q_scale, k_scale


def _inverse_length(ref: Ref) -> Array:
    squares = (jnp.sum(jnp.square(ref[:, half].astype(jnp.float32)), axis=1) for half in HALVES)
    return jax.lax.rsqrt(sum(squares) + L2_EPSILON)


def _pair_up(
    work: Workspace, masks: Masks, q_scale: Array | None, k_scale: Array, has_solver: bool
) -> Array | None:
    """Writes the scores P, of queries with earlier keys, and returns N, the same for keys.

    Outside its level a pair's product is wrong, but below 2^117, so a factor of 0 removes it.
    """
    q, k, columns, scores = work.q, work.k, work.gate, work.prepared.scores

    def add_level(level: Array | None, overlaps: Array | None) -> Array | None:
        @pl.loop(0, 2)
        def _(number: Array) -> None:
            half = block(number)
            exponent = sum_decays(masks.terms(level), work.decays.at[:, half])
            keys = scale_rows(k[:, half], k_scale)
            factors = jnp.exp2(exponent + CENTRE if level is None else exponent)
            if level is not None:
                share(columns.at[:, half], keys * factors)
            else:  # The anchor lies before both tokens, so a column's factor is the inverse.
                share(columns.at[:, half], keys * jnp.exp2(-CENTRE - exponent))
                if not has_solver:
                    share(work.squares.at[number], keys * factors)
            if q_scale is not None:
                share(work.spare.at[:, half], scale_rows(q[:, half], q_scale) * factors)

        if not has_solver:
            by_half = [(work.squares.at[i], columns.at[:, x].T) for i, x in enumerate(HALVES)]
            found = product(*by_half) if level is None else product((columns, columns.T))
            found = found.astype(k.dtype) * masks.pairs(level).ones(k.dtype)
            overlaps = hopper.pinned(found if overlaps is None else found + overlaps)
        if q_scale is not None:
            found = product((work.spare, columns.T)).astype(q.dtype)
            found *= masks.pairs(level, with_diagonal=True).ones(q.dtype)
            share(scores, found if level is None else found + scores[...])
        return overlaps

    return jax.lax.fori_loop(0, 2, lambda i, x: add_level(TILE << i, x), add_level(None, None))


def _solve(ref: Ref, overlaps: Array, masks: Masks, by_row: Array, by_column: Array) -> None:
    """Writes (I + beta N)^-1 beta, by merging ever larger diagonal blocks."""
    corners = -overlaps
    neighbours = (corners * masks.pairs(1).ones(ref.dtype)).astype(jnp.float32)
    neighbours *= spread(by_column, SQUARE, 1)
    solver = scale_rows(masks.diagonal().ones(ref.dtype).astype(jnp.float32) + neighbours, by_row)

    def merge(level: Array, solver: Array) -> Array:
        rounded = solver.astype(ref.dtype)
        left = product((rounded, share(ref, corners * masks.pairs(1 << level).ones(ref.dtype))))
        return product((left.astype(ref.dtype), share(ref, rounded)), start=solver)

    share(ref, jax.lax.fori_loop(1, CHUNK_BITS, merge, solver))
