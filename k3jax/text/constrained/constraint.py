"""Holds a reply to its grammar, token by token, and helps it to end before its limit.

A grammar alone promises nothing if the limit comes first. So the free text before a call or a JSON
answer is ended in time. What follows is never cut short for a model that knows the format: a
shell command that was closed early would look runnable. Only a model that keeps being overruled on
the markup itself, as an untrained one is, is led to the nearest end.
"""

import collections
import weakref

import llguidance
import llguidance.tiktoken
import numpy as np

from k3jax.errors import UserError, require
from k3jax.text.constrained.endings import Endings, count, has
from k3jax.text.constrained.lark import LIMITS, cause_of, hint_id
from k3jax.text.grammar import Grammar
from k3jax.text.json_vocabulary import JsonVocabulary
from k3jax.text.vocabulary import Vocabulary

# The search for the shortest reply stops at so many tokens, or at so many with a choice, which are
# the costly ones.
_MOST_TOKENS, _MOST_CHOICES = 1024, 256


class Constraints:
    """What all of one tokenizer's constraints share. A large vocabulary takes seconds to index."""

    def __init__(self, tokenizer: Vocabulary, vocab_size: int):
        self.end, self.endings = tokenizer.turn_end_id, Endings(tokenizer)
        self._hint = hint_id(tokenizer)
        size = max(vocab_size, self._hint + 1)
        if isinstance(tokenizer, JsonVocabulary):
            self._vocabulary = llguidance.LLTokenizer(tokenizer.for_grammars(), size, self.end)
        else:
            self._vocabulary = llguidance.tiktoken.lltokenizer_from_encoding(
                tokenizer.encoding, n_vocab=size, eos_token=self.end
            )
        # Each lasts only as long as its requests do, so no client's timing tells of another's.
        self._compiled: weakref.WeakKeyDictionary[Grammar, tuple[llguidance.LLMatcher, int]]
        self._compiled = weakref.WeakKeyDictionary()

    def start(self, grammar: Grammar, limit: int, least: int = 0) -> "Constraint":
        """For a reply of `least` to `limit` tokens.

        Raises UserError for a schema that is invalid or cannot be enforced.
        """
        if grammar not in self._compiled:
            self._compiled[grammar] = self._compile(grammar)
        matcher, shortest = self._compiled[grammar]
        return Constraint(self, matcher.deep_copy(), grammar, limit, least, shortest)

    def mask(self, matcher: llguidance.LLMatcher) -> tuple[np.ndarray, bool]:
        """The ids that a model may write next, and whether the grammar would take the hint."""
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint32).copy()
        _check(matcher)
        if takes_hint := has(mask, self._hint):
            mask[self._hint // 32] ^= 1 << self._hint % 32
        return mask.view(np.int32), takes_hint

    def towards_end(self, matcher: llguidance.LLMatcher, position: int) -> tuple[int, np.ndarray]:
        """The next id of a reply that ends soon, and the mask, which this may have narrowed."""
        mask, takes_hint = self.mask(matcher)
        if takes_hint:
            matcher.consume_token(self._hint)
            mask, _ = self.mask(matcher)
        return self.endings.next_token(matcher, mask, position), mask

    def _compile(self, grammar: Grammar) -> tuple[llguidance.LLMatcher, int]:
        """Also gives the length of a reply that ends as soon as it can, or a lower bound."""
        matcher = llguidance.LLMatcher(self._vocabulary, grammar.lark, log_level=0, limits=LIMITS)
        _check(matcher)
        require(
            matcher.consume_tokens(list(grammar.written)),
            "The partial message does not fit the format that the reply must have.",
        )
        trial, length, choices = matcher.deep_copy(), 1, 0
        while length < _MOST_TOKENS and choices < _MOST_CHOICES:
            token, mask = self.towards_end(trial, length)
            if token == self.end:
                break
            trial.consume_token(token)
            length += 1
            if count(mask) > 1:
                choices += 1
        return matcher, length


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        cause = cause_of(matcher.get_error())
        raise UserError(f"This schema cannot be enforced ({cause}); mend or simplify it.")


class Constraint:
    """One reply's state."""

    def __init__(
        self,
        shared: Constraints,
        matcher: llguidance.LLMatcher,
        grammar: Grammar,
        limit: int,
        least: int,
        shortest: int,
    ):
        self._shared, self._matcher, self._grammar = shared, matcher, grammar
        self._markers, self._length = grammar.markers, 0
        # The reply's length at which free text is ended, and that at which a lost model is led to
        # the end. The second leaves room for two endings, since a second call may have begun.
        self._text_deadline = self._lost_deadline = limit
        if shortest <= limit:
            self._text_deadline = (limit - shortest) * 2 // 3
            self._lost_deadline = max((limit - 2 * shortest) * 3 // 4, least)
        self._overruled: collections.deque[bool] = collections.deque(maxlen=4)
        self._mask = np.zeros(0, np.int32)  # The grammar's, for the next token.
        self._allowed: np.ndarray | None = None  # And what is left of it, once that is known.

    def allowed(self) -> np.ndarray:
        """Id `i` is allowed if bit `i % 32` of word `i // 32` is set."""
        if self._allowed is None:
            self._allowed = self._find_allowed()
        return self._allowed

    def allowed_along(self, drafts: list[int]) -> list[np.ndarray]:
        """What `allowed` gives now, and would after each of the drafts, as far as it takes them.

        They stop where the reply may have to be ended, which depends on what the model preferred.
        """
        masks = [self.allowed()]
        deadline = self._text_deadline if self._markers else self._lost_deadline
        drafts = drafts[: max(min(deadline, self._lost_deadline) - self._length - 1, 0)]
        trial = None
        for token in drafts:
            if token == self._shared.end or not has(masks[-1], token):
                break
            # A copy, since after a rollback llguidance can allow ids that it then refuses.
            trial = trial or self._matcher.deep_copy()
            trial.consume_token(token)
            try:
                masks.append(self._shared.mask(trial)[0])
            except UserError:  # That is the request's error only if the model writes this draft.
                break
        return masks

    def _find_allowed(self) -> np.ndarray:
        self._mask, _ = self._shared.mask(self._matcher)
        if self._markers:  # It is still in free text.
            must_end = self._length >= self._text_deadline
        else:
            # Lost: the mask has overruled the model on at least half of the latest markup.
            is_lost = 2 * self._overruled.count(True) >= max(len(self._overruled), 1)
            must_end = is_lost and self._length >= self._lost_deadline
        if not must_end:
            return self._mask
        token, _ = self._shared.towards_end(self._matcher, self._length)
        only = np.zeros(len(self._mask), np.uint32)
        only[token // 32] = 1 << token % 32
        return only.view(np.int32)

    def accept(self, token: int, likeliest: int) -> bool:
        """Takes the chosen id, and the one that the model preferred. Returns whether it ended."""
        self.allowed()
        self._allowed = None
        if self._shared.endings.is_markup(self._mask):
            self._overruled.append(not has(self._mask, likeliest))
        self._length += 1
        if self._markers and token == self._grammar.marker:
            self._markers -= 1
        if token != self._shared.end:
            self._matcher.consume_token(token)
        return token == self._shared.end
