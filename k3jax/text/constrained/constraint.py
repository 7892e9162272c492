"""Holds a reply to its grammar, token by token, and helps it to end before its limit.

A grammar alone promises nothing if the limit comes first. So the free text before a call or a JSON
answer is ended in time. What follows is never cut short for a model that knows the format: a
shell command that was closed early would look runnable. Only a model that keeps being overruled on
the markup itself, as an untrained one is, is led to the nearest end.
"""

import collections

import llguidance
import llguidance.tiktoken
import numpy as np

from k3jax.errors import UserError, require
from k3jax.text.constrained.endings import Endings, has
from k3jax.text.constrained.schemas import LIMITS, cause_of
from k3jax.text.grammar import Grammar
from k3jax.text.tokenizer import Tokenizer

_LONGEST_ENDING = 1024


class Constraints:
    """What all of one tokenizer's constraints share. A large vocabulary takes seconds to index."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int):
        self.end, self.endings = tokenizer.turn_end_id, Endings(tokenizer)
        self._vocabulary = llguidance.tiktoken.lltokenizer_from_encoding(
            tokenizer.encoding, n_vocab=max(vocab_size, tokenizer.vocab_size), eos_token=self.end
        )

    def start(self, grammar: Grammar, limit: int) -> "Constraint":
        """Raises UserError for a schema that is invalid or cannot be enforced."""
        matcher = llguidance.LLMatcher(self._vocabulary, grammar.lark, log_level=0, limits=LIMITS)
        _check(matcher)
        require(
            matcher.consume_tokens(list(grammar.written)),
            "The partial message does not fit the response_format.",
        )
        return Constraint(
            self, matcher, grammar, limit, self._shortest(matcher.deep_copy(), grammar, limit)
        )

    def _shortest(self, matcher: llguidance.LLMatcher, grammar: Grammar, limit: int) -> int | None:
        """The length of a reply that ends as soon as it can, if that is within `limit`."""
        for length in range(1, min(limit, _LONGEST_ENDING) + 1):
            token = self.endings.next_token(matcher, _mask(matcher), length, grammar.needed)
            if token == self.end:
                return length
            matcher.consume_token(token)
        return None


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        cause = cause_of(matcher.get_error())
        raise UserError(f"This schema cannot be enforced ({cause}); mend or simplify it.")


def _mask(matcher: llguidance.LLMatcher) -> np.ndarray:
    mask = np.frombuffer(matcher.compute_bitmask(), np.int32)
    _check(matcher)
    return mask


class Constraint:
    """One reply's state. Call `allowed` and `accept` in turn."""

    def __init__(
        self,
        shared: Constraints,
        matcher: llguidance.LLMatcher,
        grammar: Grammar,
        limit: int,
        shortest: int | None,
    ):
        self._shared, self._matcher, self._grammar = shared, matcher, grammar
        self._markers, self._length = grammar.markers, 0
        # The lengths from which the free text, and a lost model, are led to the end. The latter
        # may have begun a second call by then.
        self._deadlines = (limit, limit)
        if shortest:
            self._deadlines = ((limit - shortest) * 2 // 3, (limit - 2 * shortest) * 3 // 4)
        self._overruled: collections.deque[bool] = collections.deque(maxlen=4)
        self._mask = np.zeros(0, np.int32)

    def allowed(self) -> np.ndarray:
        """Id `i` is allowed if bit `i % 32` of word `i // 32` is set."""
        self._mask = _mask(self._matcher)
        is_lost = 2 * sum(self._overruled) >= max(len(self._overruled), 1)
        if self._length < self._deadlines[self._markers == 0] or not (self._markers or is_lost):
            return self._mask
        token = self._shared.endings.next_token(
            self._matcher, self._mask, self._length, self._grammar.needed
        )
        only = np.zeros(len(self._mask), np.uint32)
        only[token // 32] = 1 << token % 32
        return only.view(np.int32)

    def accept(self, token: int, likeliest: int) -> bool:
        """Takes the chosen id, and the one that the model preferred. Returns whether it ended."""
        if self._shared.endings.is_markup(self._mask):
            self._overruled.append(not has(self._mask, likeliest))
        self._length += 1
        self._markers -= bool(self._markers and token == self._grammar.marker)
        if token != self._shared.end:
            self._matcher.consume_token(token)
        return token == self._shared.end
