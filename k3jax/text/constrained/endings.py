"""Finds a quick way to the end of a grammar, one token at a time."""

import random
import string

import llguidance
import numpy as np

from k3jax.text import xtml
from k3jax.text.vocabulary import Vocabulary

# Each list has the best first.
_CLOSING_TOKENS = [xtml.CLOSE, "<|tool_calls_section_end|>", "<|tool_calls_section_begin|>"]
_CLOSING_TOKENS += ["<|tool_call_end|>", "<|tool_call_argument_begin|>"]
_CLOSING_JSON = ["}", "]", "null", "n", '"', ",", ":"]


def has(mask: np.ndarray, token: int) -> bool:
    return bool(mask[token // 32] >> token % 32 & 1)


def count(mask: np.ndarray) -> int:
    return int(np.bitwise_count(mask.view(np.uint32)).sum())


class Endings:
    def __init__(self, tokenizer: Vocabulary):
        def single(texts: list[str]) -> list[int]:
            return [ids[0] for ids in map(tokenizer.encode, texts) if len(ids) == 1]

        specials = [tokenizer.special_ids[x] for x in _CLOSING_TOKENS if x in tokenizer.special_ids]
        self._tags = [tokenizer.turn_end_id, *specials]
        self._json = single(_CLOSING_JSON)
        self._characters = single(list(string.ascii_letters + string.digits + string.punctuation))
        self._quote, self._letter = single(['"', "z"])
        self._after_value = self._tags[1:2] + single(["}", "]", ","])
        self._text_ids = tokenizer.first_special_id

    def is_markup(self, mask: np.ndarray) -> bool:
        """Whether the grammar leaves little choice here, as against inside free text."""
        return count(mask) < self._text_ids // 4

    def next_token(self, matcher: llguidance.LLMatcher, mask: np.ndarray, position: int) -> int:
        """One that `mask` allows."""
        is_markup = self.is_markup(mask)

        def closes_string(*before: int) -> bool:
            """A quote that a letter can follow was part of the text."""
            return matcher.validate_tokens([*before, self._quote, self._letter]) == len(before) + 1

        def can_be_last(character: int) -> bool:
            ends = self._after_value if is_markup else self._tags[1:2]
            counts = (matcher.validate_tokens([character, end]) for end in ends)
            return 2 in counts or closes_string(character)

        for token in self._tags + (self._json if is_markup else []):
            if has(mask, token):
                return token
        if has(mask, self._quote) and closes_string():
            return self._quote
        # In a pattern or a number, any fixed choice could circle for ever.
        if characters := [token for token in self._characters if has(mask, token)]:
            last = next(filter(can_be_last, characters), None)
            return random.Random(position).choice(characters) if last is None else last
        return int(np.unpackbits(mask.view(np.uint8), bitorder="little").argmax())
