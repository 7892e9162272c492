"""One request's progress, and its results."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from k3jax.errors import UserError, require
from k3jax.inference import picking
from k3jax.inference.drafting import Drafter
from k3jax.inference.requests import Request
from k3jax.inference.sequences import Row, SequenceState
from k3jax.model.images import Expansion
from pallas_kernels.arrays import ceil_div

if TYPE_CHECKING:
    from k3jax.text.constrained.constraint import Constraint


@dataclasses.dataclass(frozen=True)
class Score:
    """Of the model's own distribution, before any temperature, bias or grammar."""

    logprob: float
    top: dict[int, float]  # The likeliest ids, in order.


def _mask_without(ids: list[int], vocab_size: int) -> np.ndarray:
    """Id `i` is bit `i % 32` of word `i // 32`, as in a grammar's masks."""
    every_id = np.arange(32 * ceil_div(vocab_size, 32))
    is_allowed = (every_id < vocab_size) & ~np.isin(every_id, ids)
    require(is_allowed.any(), "Every id is a stop id, so none is left for min_new_tokens.")
    return np.packbits(is_allowed, bitorder="little").view(np.int32)


class Generation(SequenceState):
    """Its lists grow as the engine steps.

    Attributes:
        ids: The new ids, with the stop id if one ended it.
        scores: One for each of `ids`.
        prompt_scores: With `score_prompt`, one for each of the prompt's ids but the first.
        seed: The request's, or else the one that it was given when it was submitted.
        cached_tokens: How much of the prompt was not computed again.
        drafted_tokens: With speculation, how many drafts were verified.
        accepted_tokens: How many of those were right. Each saved a step.
        finish_reason: None until it ends, and then "stop", "length", "cancelled" or "error".
        error: What went wrong, in that last case.
    """

    def __init__(
        self,
        request: Request,
        expansion: Expansion,
        stop_ids: frozenset[int],
        constraint: "Constraint | None",
        vocab_size: int,
    ):
        prompt = np.repeat(request.prompt, expansion.repeats).tolist()
        turn_ends = tuple(int(expansion.repeats[:end].sum()) for end in request.turn_ends)
        options = (turn_ends, request.bulk, request.cache_salt or "", expansion.images)
        super().__init__(prompt, len(prompt) + request.max_new_tokens, *options)
        self.request, self.prompt_length = request, len(prompt)
        self.seed = request.seed
        self.ids: list[int] = []
        self.scores: list[Score] = []
        self.prompt_scores: list[Score] = []
        self.finish_reason: str | None = None
        self.error: str | None = None
        self._stop_ids, self._constraint = stop_ids, constraint
        self._unending = np.zeros(0, np.int32)  # A mask of the ids that cannot end the reply.
        if request.min_new_tokens:
            self._unending = _mask_without([*stop_ids, *request.closing_ids], vocab_size)
        self.drafter: Drafter | None = None
        self.drafted_tokens = self.accepted_tokens = 0
        if request.score_prompt:
            self.most_reused = 0  # The cache holds no logits.

    def __repr__(self) -> str:
        return f"Generation(ids={self.ids}, finish_reason={self.finish_reason!r})"

    @property
    def wants_scores(self) -> bool:
        return self.request.score_prompt and len(self.prompt_scores) < self.prompt_length - 1

    def add_prompt_scores(self, scores: np.ndarray, row: Row) -> None:
        """Takes `picking.scores` for each of the row's tokens."""
        end = min(row.end, self.prompt_length - 1)
        for position in range(len(self.prompt_scores), end):
            self.prompt_scores.append(self._score(scores[position - row.start]))
        self.most_reused = end if self.wants_scores else float("inf")

    def sampling_params(self, row: Row) -> picking.SamplingParams:
        """Drops the drafts that its grammar refuses. Raises UserError if that cannot go on."""
        masks = []
        if self.drafter:
            row.set_drafts(self.drafter.settle(row.drafts))
        if self._constraint:
            masks = self._constraint.allowed_along(row.drafts)
            row.set_drafts(row.drafts[: len(masks) - 1])
        if (too_soon := self.request.min_new_tokens - len(self.ids)) > 0:
            allowed = masks or [self._unending] * (1 + len(row.drafts))
            masks[:too_soon] = map(self._prolonging, allowed[:too_soon])
        return picking.SamplingParams(row, self.request, self.seed or 0, self.ids, masks)

    def _prolonging(self, allowed: np.ndarray) -> np.ndarray:
        """The mask less the ids that end the reply, unless a grammar allows only those."""
        both = allowed[: len(self._unending)] & self._unending
        return both if both.any() else allowed

    def add_token(self, result: np.ndarray) -> str | None:
        """Takes a line of `picking.pick`'s results. Returns the reason to finish, if any."""
        if not self.request.max_new_tokens:
            return "length"
        token = result.item(picking.TOKEN_ID)
        self.tokens.append(token)
        self.scores.append(self._score(result[picking.FIRST_SCORE :]))
        self.ids.append(token)
        if token in self._stop_ids:
            return "stop"
        try:
            if self._constraint and self._constraint.accept(token, result.item(picking.LIKELIEST)):
                return "stop"
        except UserError as error:
            self.error = str(error)
            return "error"
        if self.drafter:
            self.drafter.observe()
        return "length" if len(self.ids) == self.request.max_new_tokens else None

    def _score(self, scores: np.ndarray) -> Score:
        floats, top = scores.view(np.float32), {}
        if count := self.request.top_logprobs:
            half = 1 + len(scores) // 2
            top = dict(zip(scores[1:half][:count].tolist(), floats[half:].tolist(), strict=False))
        return Score(floats.item(0), top)
