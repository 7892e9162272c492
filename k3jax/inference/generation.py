"""One request's progress, and its results."""

import collections
import dataclasses
from typing import TYPE_CHECKING

from k3jax.inference.programs import SampledTokens, Scores
from k3jax.inference.requests import Request
from k3jax.inference.runner import SamplingParams
from k3jax.inference.scheduler import SequenceState

if TYPE_CHECKING:
    from k3jax.text.constrained.constraint import Constraint


@dataclasses.dataclass(frozen=True)
class Score:
    """Of the model's own distribution, before any temperature, bias or grammar."""

    logprob: float
    top: dict[int, float]  # The likeliest ids, in order.


class Generation(SequenceState):
    """Its lists grow as the engine steps.

    Attributes:
        ids: The new ids, with the stop id if one ended it.
        scores: One for each of `ids`.
        prompt_scores: With `score_prompt`, one for each of the prompt's ids but the first.
        seed: The request's, or else the one that it was given when it was submitted.
        cached_tokens: How much of the prompt was not computed again.
        finish_reason: None until it ends, and then "stop", "length", "cancelled" or "error".
        error: What went wrong, in that last case.
    """

    def __init__(
        self,
        request: Request,
        prompt: list[int],
        stop_ids: frozenset[int],
        constraint: "Constraint | None",
    ):
        super().__init__(prompt, tuple(request.turn_ends), request.bulk, request.cache_salt or "")
        self.request, self.prompt_length = request, len(prompt)
        self.seed = request.seed
        self.ids: list[int] = []
        self.scores: list[Score] = []
        self.prompt_scores: list[Score] = []
        self.finish_reason: str | None = None
        self.error: str | None = None
        self._stop_ids, self._constraint = stop_ids, constraint
        self._counts: collections.Counter[int] = collections.Counter()
        if request.score_prompt:
            self.most_reused = 0  # The cache holds no logits.

    def __repr__(self) -> str:
        return f"Generation(ids={self.ids}, finish_reason={self.finish_reason!r})"

    @property
    def wants_scores(self) -> bool:
        return self.request.score_prompt and len(self.prompt_scores) < self.prompt_length - 1

    def add_prompt_scores(self, scores: Scores, place: int, count: int) -> None:
        """From a chunk of `count` tokens that has run, but has not yet been counted as computed."""
        end = min(self.computed + count, self.prompt_length - 1)
        for position in range(len(self.prompt_scores), end):
            self.prompt_scores.append(self._score(scores, (place, position - self.computed)))
        self.most_reused = end if self.wants_scores else float("inf")

    def sampling_params(self) -> SamplingParams:
        """Raises UserError if the grammar cannot go on."""
        request, bias = self.request, dict(self.request.logit_bias or {})
        if request.presence_penalty or request.frequency_penalty:
            for token, count in self._counts.items():
                penalty = request.presence_penalty + count * request.frequency_penalty
                bias[token] = bias.get(token, 0) - penalty
        allowed = self._constraint.allowed() if self._constraint else None
        return SamplingParams(request, self.seed or 0, len(self.ids), bias, allowed)

    def add_token(self, sampled: SampledTokens, place: int) -> str | None:
        """Returns the reason to finish, if there is one now."""
        if not self.request.max_new_tokens:
            return "length"
        token = int(sampled.token[place])
        self.tokens.append(token)
        self.scores.append(self._score(sampled.scores, place))
        self.ids.append(token)
        self._counts[token] += 1
        if token in self._stop_ids:
            return "stop"
        if self._constraint and self._constraint.accept(token, int(sampled.likeliest[place])):
            return "stop"
        return "length" if len(self.ids) == self.request.max_new_tokens else None

    def _score(self, scores: Scores, at: int | tuple[int, int]) -> Score:
        top = {}
        if count := self.request.top_logprobs:
            ids, logprobs = scores.top_ids[at][:count], scores.top_logprobs[at][:count]
            top = dict(zip(ids.tolist(), logprobs.tolist(), strict=True))
        return Score(float(scores.logprob[at]), top)
