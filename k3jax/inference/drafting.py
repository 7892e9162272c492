"""Guesses at a sequence's next tokens, and how many of them are worth verifying.

A guess is checked against the text whether or not it was verified. So a drafter that has been
wrong costs a step nothing, and still finds out when it is right again.
"""

import itertools
import math
from collections.abc import Sequence
from typing import ClassVar, cast

import numpy as np

from k3jax.inference.sequences import Row

NGRAM_LENGTHS = (2, 3, 5, 8, 12)
_MULTIPLIER, _WORD = 0x9E3779B97F4A7C15, 2**64 - 1


class Drafter:
    """`tokens` is the sequence's own list. Call `observe` after each token that is added to it."""

    least_chance: ClassVar[float]  # Of being accepted, for a draft to be worth its place.
    memory: ClassVar[int]  # About how many guesses `accuracy` is the mean of.

    def __init__(self, tokens: list[int]):
        self.tokens, self.accuracy = tokens, 0.6

    def guess(self, count: int) -> list[int]:
        """The tokens after `tokens`, or fewer."""
        raise NotImplementedError

    def observe(self) -> None:
        for guessed in self.guess(1):
            self.accuracy += ((guessed == self.tokens[-1]) - self.accuracy) / self.memory

    def reach(self) -> int:
        """How far ahead a guess is still worth verifying."""
        return int(math.log(self.least_chance) / math.log(min(max(self.accuracy, 0.01), 0.999)))

    def propose(self, most: int, before: Row | None) -> list[int]:
        """Drafts for a row. If its first token is yet to come from the row `before`, they skip the
        tokens that that row will give if the guess is right."""
        skipped = 0
        if before:
            pairs = zip(before.drafts, self.guess(len(before.drafts)), strict=False)
            skipped = 1 + len(list(itertools.takewhile(lambda x: x[0] == x[1], pairs)))
        return self.guess(min(self.reach(), skipped + most))[skipped:]

    def settle(self, drafts: list[int]) -> list[int]:
        """The ids that a row proposed as `drafts` was run with."""
        return drafts


class PredictedDrafts(Drafter):
    """From the model's multi-token prediction layer. They reach the next step on the device."""

    least_chance, memory = 0.3, 16

    def __init__(self, tokens: list[int]):
        super().__init__(tokens)
        self.predicted: list[int] = []  # The engine sets it after each step.

    def guess(self, count: int) -> list[int]:
        return self.predicted[:count]

    def observe(self) -> None:
        super().observe()
        self.predicted = self.predicted[1:] if self.guess(1) == self.tokens[-1:] else []

    def propose(self, most: int, before: Row | None) -> list[int]:
        count = min(self.reach(), most)
        return [0] * count if before else []

    def settle(self, drafts: list[int]) -> list[int]:
        return self.guess(len(drafts))


class NGramDrafts(Drafter):
    """Copies what followed the latest earlier occurrence of the longest suffix that has one.

    It goes on copying from there until that is wrong. A hash table finds the occurrences, so a
    token costs the same however long the prompt is.
    """

    least_chance, memory = 0.5, 6

    def __init__(self, tokens: list[int], most_tokens: int, lengths: Sequence[int] = NGRAM_LENGTHS):
        super().__init__(tokens)
        self._lengths = lengths
        bits = min((2 * len(lengths) * min(most_tokens, len(tokens) + 2**14)).bit_length(), 24)
        self._shift, self._ends = 64 - bits, np.zeros(2**bits, np.int32)
        ids = np.array(tokens[:-1], np.uint64)
        hashes = np.zeros(len(tokens), np.uint64)
        for length in range(1, min(max(lengths), len(ids)) + 1):
            hashes = (hashes[1:] + ids[: len(hashes) - 1] + 1) * np.uint64(_MULTIPLIER)
            if length in lengths:
                self._ends[hashes >> self._shift] = np.arange(length, len(tokens))
        self._source = self._enter_suffixes()  # Where the next token is to be copied from, or 0.

    def guess(self, count: int) -> list[int]:
        if not (self._source and count):
            return []
        # A copy that runs into the end of the text goes on by copying itself.
        known = self.tokens[self._source : self._source + count]
        return list(itertools.islice(itertools.cycle(known), count))

    def observe(self) -> None:
        super().observe()
        source, found = self._source, self._enter_suffixes()
        self._source = source + 1 if source and self.tokens[source] == self.tokens[-1] else found

    def _enter_suffixes(self) -> int:
        """Returns where the longest of them ended when it last occurred, or 0."""
        tokens, found, value = self.tokens, 0, 0
        for length, token in enumerate(tokens[: -max(self._lengths) - 1 : -1], 1):
            value = (value + token + 1) * _MULTIPLIER & _WORD
            if length in self._lengths:
                end = cast(int, self._ends.item(value >> self._shift))
                if length <= end < len(tokens) and tokens[end - length : end] == tokens[-length:]:
                    found = end
                self._ends[value >> self._shift] = len(tokens)
        return found
