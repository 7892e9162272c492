"""The second half of a step: it samples, accepts drafts, and records where each slot has got to.

It is launched once the step before has been read, so the host knows all that came before these
tokens: their positions, their random keys and their grammars' masks. A draft is accepted only if it
is the very token that plain decoding samples there, with the same key, penalties and mask.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from k3jax.inference import sampling
from k3jax.inference.forward import TOKEN, at_last_token
from k3jax.inference.requests import MOST_TOP_LOGPROBS, Request
from k3jax.inference.sequences import Row, Sizes
from k3jax.model.cache import commit_drafts
from k3jax.model.config import ModelConfig
from k3jax.model.types import BatchInfo, Cache, CacheIndex
from k3jax.parallel.sharding import (
    BATCH,
    own_shard,
    per_replica_rows,
    per_shard,
    shard,
    shards,
    spec,
)

# The columns of its table, which has a line for each row. COUNT is the most tokens that the row may
# give, and POSITION is where the first of them goes. The drafts follow.
COUNT, SLOT, POSITION, DRAW, TOP_K, WANTS_TOP, IS_BIASED, IS_MASKED, SEED = range(9)
TEMPERATURE, TOP_P, MIN_P, PRESENCE, FREQUENCY, REPETITION, FIRST_DRAFT = range(9, 16)
# The columns of its result, which has a line for each token. The score's fields follow.
TOKEN_ID, LIKELIEST, IS_KEPT, FIRST_SCORE = range(4)
IN_PROMPT = 2**30  # This is added to the count of an id that the prompt holds.


class SlotRecords(NamedTuple):
    """What the devices keep for each slot, beside its states."""

    latest: Array  # See forward.py.
    counts: Array  # [slots, V]: of each id in the reply, if its request has a bias or a penalty.
    bias: Array  # [slots, V]


class SamplingParams(NamedTuple):
    """How one row is to be sampled."""

    row: Row
    request: Request
    seed: int
    earlier: list[int]  # The reply so far. With the seed, its length picks the random key.
    masks: list[np.ndarray]  # With a bit for each id that is allowed. Later tokens may have none.

    @property
    def is_biased(self) -> bool:
        request = self.request
        penalties = (
            request.presence_penalty,
            request.frequency_penalty,
            request.repetition_penalty,
        )
        return bool(request.logit_bias) or penalties != (0, 0, 1)

    def counts(self, vocab_size: int) -> np.ndarray:
        """Its slot's line of `SlotRecords.counts`."""
        counts = np.bincount(np.array(self.earlier, int), minlength=vocab_size).astype(np.int32)
        if self.request.repetition_penalty != 1:
            counts[np.asarray(self.request.prompt)] |= IN_PROMPT
        return counts


def empty_records(config: ModelConfig, sizes: Sizes) -> SlotRecords:
    def zeros(columns: int | None, dtype: str) -> Array:
        return jnp.zeros((shards(BATCH) * sizes.slots, columns), dtype, out_sharding=spec(BATCH))

    drafts, vocabulary = sizes.draft_tokens if sizes.speculate == "mtp" else 0, config.vocab_size
    latest = zeros(TOKEN + 1 + drafts, "int32")
    return SlotRecords(latest, zeros(vocabulary, "int32"), zeros(vocabulary, "float32"))


def write_table(rows: int, width: int, by_place: dict[int, SamplingParams]) -> np.ndarray:
    table = np.zeros((rows, FIRST_DRAFT + width - 1), np.int32)
    floats, unsigned = table.view(np.float32), table.view(np.uint32)
    floats[:, TOP_P] = 1
    for place, params in by_place.items():
        row, request, seed, earlier, masks = params
        unsigned[place, :TEMPERATURE] = (
            *(1 + len(row.drafts), row.slot, len(row.sequence.tokens), len(earlier)),
            *(request.top_k, request.top_logprobs, params.is_biased, bool(masks), seed),
        )
        floats[place, TEMPERATURE:FIRST_DRAFT] = (
            *(request.temperature, request.top_p, request.min_p),
            *(request.presence_penalty, request.frequency_penalty, request.repetition_penalty),
        )
        if row.drafts:
            table[place, FIRST_DRAFT : FIRST_DRAFT + len(row.drafts)] = row.drafts
    return table


def needs_of(table: np.ndarray) -> sampling.Needs:
    """The cheapest of `programs.PICKS_ON_GPUS` that serves these rows."""
    top_k = bool(table[:, [TOP_K, WANTS_TOP]].any())
    return sampling.Needs(top_k or bool((table.view(np.float32)[:, TOP_P] < 1).any()), top_k)


def settings_in(table: Array) -> sampling.Settings:
    floats = jax.lax.bitcast_convert_type(table, jnp.float32)
    seed = jax.lax.bitcast_convert_type(table[:, SEED], jnp.uint32)
    temperature, top_p, min_p = floats[:, TEMPERATURE], floats[:, TOP_P], floats[:, MIN_P]
    return sampling.Settings(seed, temperature, top_p, table[:, TOP_K], min_p)


def set_bias(records: SlotRecords, place: Array, counts: Array, bias: Array) -> SlotRecords:
    """`place` is the replica and the slot. The others are [V]."""

    def local(records: SlotRecords, place: Array, counts: Array, bias: Array) -> SlotRecords:
        slot = jnp.where(place[0] == own_shard(BATCH)[0], place[1], len(records.bias))
        return SlotRecords(
            records.latest,
            records.counts.at[slot].set(counts, mode="drop"),
            records.bias.at[slot].set(bias, mode="drop"),
        )

    return per_replica_rows(local, records, place, counts, bias)


def scores(logits: Array, ids: Array, wants_top: Array | bool = True) -> Array:
    """Of the model's own distribution, as int32 [..., 1 + 2 * n]: the bits of the ids'
    log-probabilities, then the n likeliest ids, and then the bits of theirs."""
    count, log_total = min(MOST_TOP_LOGPROBS, logits.shape[-1]), jax.nn.logsumexp(logits, -1)
    nothing = (logits[..., :count], jnp.zeros((*ids.shape, count), jnp.int32))
    top, top_ids = sampling.branch(
        wants_top, lambda: tuple(jax.lax.top_k(logits, count)), lambda: nothing
    )

    def bits(logits: Array) -> Array:
        return jax.lax.bitcast_convert_type(logits - log_total[..., None], jnp.int32)

    own = jnp.take_along_axis(logits, ids[..., None], -1)
    return jnp.concatenate([bits(own), top_ids, bits(top)], axis=-1)


def _steered(logits: Array, records: SlotRecords, banned: Array, table: Array) -> Array:
    """The logits [B, T, V] with each row's bias, its penalties at each token, and its masks."""
    floats = jax.lax.bitcast_convert_type(table, jnp.float32)[..., None, None]
    drafted = table[:, FIRST_DRAFT:, None] == jnp.arange(logits.shape[2])
    counts = jnp.cumulative_sum(drafted, axis=1, dtype=jnp.int32, include_initial=True)
    counts += records.counts[table[:, SLOT], None]
    biased, factor = logits + records.bias[table[:, SLOT], None], floats[:, REPETITION]
    biased = jnp.where(counts > 0, jnp.where(biased > 0, biased / factor, biased * factor), biased)
    counts %= IN_PROMPT
    biased -= jnp.where(counts > 0, floats[:, PRESENCE] + counts * floats[:, FREQUENCY], 0)
    logits = jnp.where(table[:, IS_BIASED, None, None] != 0, biased, logits)
    bits = (banned[..., None] >> jnp.arange(32) & 1).reshape(*banned.shape[:2], -1)
    return jnp.where(bits[..., : logits.shape[2]] == 1, -jnp.inf, logits)


def _pick_rows(
    needs: sampling.Needs | None, records: SlotRecords, logits: Array, banned: Array, table: Array
) -> tuple[Array, Array, SlotRecords]:
    """For one replica. Returns the results, how many tokens each row gave, and the new records."""
    rows, width, _ = logits.shape
    position, settings = jnp.arange(width), settings_in(jnp.repeat(table, width, axis=0))

    is_steered = needs is not None or table[:, IS_BIASED : IS_MASKED + 1].any()

    def sample() -> Array:
        steered = sampling.branch(
            is_steered, lambda: _steered(logits, records, banned, table), lambda: logits
        )
        draws, flat = (table[:, DRAW, None] + position).ravel(), steered.reshape(rows * width, -1)
        return sampling.sample(flat, settings, draws, needs).reshape(rows, -1)

    likeliest = sampling.likeliest_ids(logits)
    is_sampled = needs is not None or is_steered | (settings.temperature > 0).any()
    tokens = sampling.branch(is_sampled, sample, lambda: likeliest)
    scored = scores(logits, tokens, needs.top_k if needs else table[:, WANTS_TOP].any())
    tokens = jnp.where(jnp.isfinite(logits).all(-1), tokens, -1)

    is_wrong = tokens[:, :-1] != table[:, FIRST_DRAFT:]
    given = jnp.min(jnp.where(is_wrong, position[1:], width), 1, initial=width)
    given = jnp.minimum(given, table[:, COUNT])
    is_kept, nowhere = position < given[:, None], len(records.latest)
    newest = jnp.stack([table[:, POSITION] + given - 1, at_last_token(tokens, given)], axis=1)
    slots = jnp.where(given > 0, table[:, SLOT], nowhere)
    counted = jnp.where(is_kept & (table[:, IS_BIASED, None] != 0), slots[:, None], nowhere)
    records = SlotRecords(
        records.latest.at[slots, : TOKEN + 1].set(newest, mode="drop"),
        records.counts.at[counted, tokens].add(1, mode="drop"),
        records.bias,
    )
    results = jnp.concatenate([jnp.stack([tokens, likeliest, is_kept], -1), scored], -1)
    return results, given, records


def pick(
    config: ModelConfig,
    needs: sampling.Needs | None,
    records: SlotRecords,
    states: Cache,
    logits: Array,
    drafts: Cache,
    banned: Array,
    table: Array,
) -> tuple[Array, SlotRecords, Cache]:
    """`banned` [B, T, V / 32] has a bit for each id. There are `states` only if there are `drafts`.

    Every process gets the results [B, T, ...], in which a token is -1 if its logits are not finite.
    """
    table = shard(table, BATCH)
    results, given, records = per_replica_rows(
        functools.partial(_pick_rows, needs), records, logits, banned, table
    )

    def commit(
        _: None, states: Cache, drafts: Cache, table: Array, given: Array
    ) -> tuple[Cache, None]:
        index = CacheIndex(table[:, POSITION] - 1, table[:, SLOT], table[:, :0])
        info = BatchInfo.after_cache(index, given, logits.shape[1])
        committed = commit_drafts(config, states | drafts, info)
        return {key: committed[key] for key in states}, None

    if drafts:
        states = per_shard(commit, None, states, drafts, table, given)[0]
    return shard(results), records, states
