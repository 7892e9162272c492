"""The backward kernel that is parallel over chunks, and over the halves of the keys' channels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl

from pallas_kernels import hopper
from pallas_kernels.delta_attention.hopper.chunk import (
    CHUNK,
    HALVES,
    SIZE,
    SQUARE,
    Documents,
    Masks,
    Span,
    Tokens,
    Trace,
    clear_padding,
    gate_odds,
    log_decays,
    of_head,
    of_tokens,
    sum_decays,
)
from pallas_kernels.delta_attention.hopper.forward import Options
from pallas_kernels.delta_attention.inputs import CENTRE, TILE, Prepared
from pallas_kernels.hopper import (
    Ref,
    block,
    load_vector,
    pinned,
    place,
    product,
    scale_rows,
    share,
    spread,
    tiles,
)


class Fetched(NamedTuple):
    """One chunk in shared memory, with 64 of the keys' channels."""

    q: Ref  # [C, 64], like k
    k: Ref
    d_out: Ref  # [C, V], like d_v
    d_v: Ref
    written: Ref  # [V, C]
    state: Ref  # [V, 64]: the incoming one.
    d_state: Ref  # Of the outgoing one.


class Sums(NamedTuple):
    """The gradients of the normalised k, and of the log-decays. Each is float32 [C, 64]."""

    d_k: Array
    d_decay: Array


class _Chunk:
    """Two of these fit a multiprocessor only because tiles that are done with are used again."""

    def __init__(self, x: Fetched, decays: Ref, masks: Masks, scales: list[Array]):
        self.x, self.decays, self.masks, self.scales = x, decays, masks, scales
        # Of P and N, in the place of the two states.
        self.d_scores, self.d_overlaps = (x.state.at[half] for half in HALVES)
        self.spare = [x.d_state.at[half] for half in HALVES]
        self.d_q = self.spare[0]  # The registers have no room for it.

    def q(self) -> Array:
        return scale_rows(self.x.q[...], self.scales[0])

    def k(self) -> Array:
        return scale_rows(self.x.k[...], self.scales[1])

    def _to_decays(
        self,
        terms: Span,
        d_exponent: Array,
        start: Array,
        spare: Sequence[Ref],
        is_split: bool = False,
    ) -> Array:
        """Hands each row's gradient to the decays that it summed."""
        marks, tile = spare
        share(marks, terms.ones(marks.dtype))
        start = product((marks.T, share(tile, d_exponent)), start=start)
        if not is_split:
            return start
        rest = d_exponent - d_exponent.astype(tile.dtype).astype(jnp.float32)
        return product((marks.T, share(tile, rest)), start=start)

    def _add_to_queries(self, term: Array) -> None:
        share(self.d_q, self.d_q[...].astype(jnp.float32) + term)

    def through_states(self, kept: Array) -> Sums:
        x, masks = self.x, self.masks
        overlap = sum(
            x.state[half].astype(jnp.float32) * x.d_state[half].astype(jnp.float32)
            for half in HALVES
        )
        d_decay = spread(kept * jnp.sum(overlap, axis=0), SQUARE, 1)
        until_end = jnp.exp2(sum_decays(masks.until_end(), self.decays))
        d_k = pinned(product((x.written.T, x.d_state)) * scale_rows(until_end, masks.writes()))
        d_decay = self._to_decays(masks.until_end(), d_k * self.k(), d_decay, self.spare)
        since_start = scale_rows(
            jnp.exp2(sum_decays(masks.since_start(), self.decays)), masks.reads()
        )
        d_keys = -product((x.d_v, x.state)) * since_start
        d_k, d_exponent = pinned((d_k + d_keys, d_keys * self.k()))
        d_q = product((x.d_out, x.state)) * since_start
        share(self.d_q, d_q)
        d_exponent += d_q * self.q()
        tiles = (self.d_scores, self.d_overlaps)
        return Sums(d_k, self._to_decays(masks.since_start(), d_exponent, d_decay, tiles))

    def through_diagonals(self, sums: Sums) -> tuple[Sums, Array]:
        """Also gives the gradient of 1 / beta, which acts as the diagonal of N."""
        x, diagonals = self.x, []
        for tile, left, sign in ((self.d_scores, x.d_out, 1.0), (self.d_overlaps, x.d_v, -1.0)):
            whole = sign * product((left, x.written))
            diagonal = whole * self.masks.diagonal().ones(tile.dtype).astype(jnp.float32)
            diagonals.append(pinned(jnp.sum(diagonal, axis=1)))
            share(tile, whole)
        # P's diagonal has no decay. Apart, it adds no cancelling terms to the decay's gradient.
        self._add_to_queries(scale_rows(self.k(), diagonals[0]))
        d_k = pinned(sums.d_k + scale_rows(self.q(), diagonals[0]))
        return Sums(d_k, sums.d_decay), diagonals[1]

    def through_level(self, level: Array | None, sums: Sums) -> Sums:
        (d_k, d_decay), x, masks = sums, self.x, self.masks
        own_p, own_n, queries, keys = (ref.at[:, h] for ref in (x.d_out, x.d_v) for h in HALVES)
        pairs = masks.pairs(level).ones(own_p.dtype)
        share(own_p, pairs * self.d_scores[...])
        share(own_n, pairs * self.d_overlaps[...])
        exponent = sum_decays(masks.terms(level), self.decays)
        factors = jnp.exp2(exponent + CENTRE if level is None else exponent)
        share(queries, self.q() * factors)
        others = share(keys, self.k() * factors)
        # Inside a tile the anchor lies before both tokens, so a column's factor is the inverse.
        if level is None:
            others = share(self.spare[1], self.k() * jnp.exp2(-CENTRE - exponent))

        d_queries = product((own_p, others))
        self._add_to_queries(d_queries * factors)
        d_exponent = pinned(d_queries * queries[...].astype(jnp.float32))
        as_columns = ((own_p.T, queries), (own_n.T, keys))
        d_keys = product((own_n, others), *(() if level is None else as_columns))
        d_k = pinned(d_k + d_keys * factors)
        d_exponent = pinned(d_exponent + d_keys * keys[...].astype(jnp.float32))
        if level is None:
            # A pair's term enters at its row and leaves at its column. From the rounded operands
            # the two are one number, and in two parts they cancel to 16 bits.
            d_others = product(*as_columns)
            d_exponent = pinned(d_exponent - d_others * others[...].astype(jnp.float32))
            d_k = pinned(d_k + d_others * hopper.reciprocal(factors))
        terms = masks.terms(level)
        return Sums(d_k, self._to_decays(terms, d_exponent, d_decay, (own_p, own_n), level is None))


def gradients(
    tokens: Tokens,
    documents: Documents,
    trace: Trace,
    cotangents: tuple[Array, Array, Array],
    options: Options,
) -> Tokens:
    """From the gradients of the output, of v and of the chunks' outgoing states, the others.

    They are those of the normalised q and k and of 1 / beta. The rate's and the bias's are
    [B, H, T / C, K], still to be summed.
    """

    def kernel(*refs: Any, x: Fetched, decays: Ref, arrived: Ref) -> None:
        tokens, documents, trace, (d_out, d_v, d_states), grads = refs
        chunk, half = place("half_chunk") >> 1, place("half_chunk") & 1
        sources = [of_tokens(ref, chunk, half) for ref in (tokens.q, tokens.k)]
        sources += [
            of_tokens(d_out, chunk),
            of_tokens(d_v, chunk),
            of_head(trace.written).at[chunk],
        ]
        sources += [of_head(ref).at[chunk, :, block(half)] for ref in (trace.states, d_states)]
        hopper.fetch(list(zip(sources, x, strict=True)), arrived)
        clear_padding([x.q, x.k, x.d_out], tokens.beta, documents, chunk)
        beta, *scales = (
            load_vector(of_head(ref).at[block(chunk)], 0) for ref in (tokens.beta, *trace.scales)
        )

        def read_gate() -> tuple[Array, Array]:
            """From HBM, twice: with a tile for it, only one program would fit a multiprocessor."""
            gate = hopper.load(of_tokens(tokens.gate, chunk, half)).astype(jnp.float32)
            return gate_odds(hopper.keep(spread(beta, SQUARE, 0) != 0, gate), tokens, half)

        share(decays, log_decays(read_gate()[1], beta, options.lower_bound))

        work = _Chunk(x, decays, Masks(documents, chunk), scales)
        kept = load_vector(of_head(trace.prepared.kept).at[chunk, block(half)], 1)
        sums, d_inverse = work.through_diagonals(work.through_states(kept))
        pl.when(half == 0)(lambda: hopper.store(of_head(grads.beta).at[block(chunk)], d_inverse))
        sums = work.through_level(None, sums)
        sums = jax.lax.fori_loop(0, 2, lambda i, sums: work.through_level(TILE << i, sums), sums)
        hopper.send(work.d_q, of_tokens(grads.q, chunk, half))
        hopper.send(x.k, of_tokens(grads.k, chunk, half), sums.d_k)

        biased, odds = read_gate()
        slope = odds * jnp.square(hopper.reciprocal(1 + odds))
        bound = (beta != 0).astype(jnp.float32) * options.lower_bound
        d_logit = scale_rows(sums.d_decay * slope, bound)
        d_gate = d_logit * tokens.rate[place("head")]
        hopper.send(x.q, of_tokens(grads.gate, chunk, half), d_gate)
        for ref, terms in ((grads.rate, d_logit * biased), (grads.bias, d_gate)):
            hopper.store(of_head(ref).at[chunk, block(half)], jnp.sum(terms, axis=0))
        hopper.await_sent(is_last=True)

    batch, heads, chunks, _ = trace.prepared.kept.shape
    wide, beta, sums = (
        ShapeDtypeStruct(x.shape, x.dtype) for x in (tokens.q, tokens.beta, trace.prepared.kept)
    )
    square, by_value = tiles(*SQUARE), tiles(SIZE, CHUNK)
    scratch = {
        "x": Fetched(*[square] * 2, *[tiles(CHUNK, SIZE)] * 2, *[by_value] * 3),
        "decays": tiles(*SQUARE, dtype=jnp.float16),
        "arrived": hopper.barrier(len(Fetched._fields)),
    }
    results = [Tokens(wide, wide, None, wide, beta, sums, sums)]
    grid = {"batch": batch, "head": heads, "half_chunk": 2 * chunks}
    kept_only = trace._replace(prepared=Prepared._make([None] * 5 + [trace.prepared.kept]))
    return hopper.launch(kernel, "kda_gradients", results, scratch, grid, options.interpret)(
        tokens._replace(v=None), documents, kept_only, cotangents
    )[0]
