"""Text to ids and back: byte-level BPE, with K3's splitting rules and special tokens.

This is the part of a tokenizer that knows nothing of messages, and all that a grammar needs.
"""

import functools
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tiktoken

from k3jax.errors import UserError, require
from k3jax.text import xtml

SPECIAL_COUNT = 256  # The ids after the last rank.
SPECIAL_TOKENS = {
    0: "[BOS]",
    1: "[EOS]",
    2: "<|end_of_msg|>",
    3: "<|open|>",
    4: "<|close|>",
    5: "<|sep|>",
    6: "[start_header_id]",
    7: "[end_header_id]",
    9: "[EOT]",
    18: "<|media_begin|>",
    19: "<|media_content|>",
    20: "<|media_end|>",
    21: "<|media_pad|>",
    65: "<osagent_mode>",
    254: "[UNK]",
    255: "[PAD]",
}
MEDIUM_EFFORT = "has_medium_effort"  # Our key in a tokenizer's config.
_IMAGE_PAD = SPECIAL_TOKENS[21]
_TURN_ENDS = (xtml.END, "<|im_end|>", "[EOS]")  # K3's, Kimi Linear's, and any document's.

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)

# K3's tokenizer cuts long texts, and long runs of one kind of character, before it encodes them.
LONGEST_PIECE = 400_000
LONGEST_RUN = 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{LONGEST_RUN},}}|(?<!\S)\S{{{LONGEST_RUN},}}")


def cut(text: str) -> Iterator[str]:
    for start in range(0, len(text), LONGEST_PIECE):
        piece = text[start : start + LONGEST_PIECE]
        runs = (match.span() for match in _LONG_RUN.finditer(piece))
        cuts = [at for first, end in runs for at in range(first + LONGEST_RUN, end, LONGEST_RUN)]
        yield from (piece[a:b] for a, b in itertools.pairwise([0, *cuts, len(piece)]))


def _as_list(values: Iterable[Any], usage: str) -> list[Any]:
    """An array is fetched whole, since iterating over a JAX array is an operation for each id."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise UserError(f"Found {values!r:.40} in place of a list: {usage}.")
    return list(values)


def _as_ids(ids: Iterable[int], usage: str) -> list[int]:
    tokens = []
    for token in _as_list(ids, usage):
        try:
            tokens.append(operator.index(token))
        except TypeError:
            raise UserError(f"Found {token!r:.40} in place of a whole number: {usage}.") from None
    return tokens


def _as_rows(rows: Iterable[Iterable[int]], usage: str) -> list[list[int]]:
    return [_as_ids(row, usage) for row in _as_list(rows, usage)]


class Vocabulary:
    """`ranks` maps each token's bytes to its id. `special` spells the ids that follow them.

    `config` is the rest of a tokenizer_config.json. With no `chat_template`, chats are in XTML.
    """

    def __init__(
        self,
        ranks: Mapping[bytes, int],
        special: Mapping[int, str] | None = None,
        config: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
    ):
        self._lay_out(len(ranks), special, config, chat_template)
        self.ranks = dict(ranks)
        self.encoding = tiktoken.Encoding(
            "k3", pat_str=PATTERN, mergeable_ranks=self.ranks, special_tokens=self.special_ids
        )

    def _lay_out(
        self,
        count: int,
        special: Mapping[int, str] | None,
        config: Mapping[str, Any] | None,
        chat_template: str | None,
    ) -> None:
        """Puts the special ids after `count` ordinary ones."""
        self.config, self.chat_template = dict(config or {}), chat_template
        special = special or {count + offset: name for offset, name in SPECIAL_TOKENS.items()}
        self._spelt = dict(special)
        self.first_special_id, self.vocab_size = count, count + SPECIAL_COUNT
        self.special_ids = {
            special.get(i, f"<|reserved_token_{i}|>"): i for i in range(count, self.vocab_size)
        }

    @functools.cached_property
    def is_lossless(self) -> bool:
        """Whether a text's ids spell that very text."""
        return True

    @property
    def eos_id(self) -> int:
        """Ends a document."""
        return self.special_ids["[EOS]"]

    @property
    def pad_id(self) -> int:
        return self.special_ids["[PAD]"]

    @property
    def image_id(self) -> int:
        """The placeholder that stands for an image's tokens in a prompt."""
        require(
            _IMAGE_PAD in self.special_ids and not self.chat_template,
            f"Images need K3's chat format, and a tokenizer that has {_IMAGE_PAD}; this one is "
            "for text alone.",
        )
        return self.special_ids[_IMAGE_PAD]

    @property
    def efforts(self) -> tuple[str, ...]:
        """The thinking efforts that its model knows."""
        return xtml.EFFORTS if self.config.get(MEDIUM_EFFORT) else xtml.K3_EFFORTS

    @property
    def closing_ids(self) -> tuple[int, ...]:
        """The ids, other than `stop_ids`, after which a reply's text cannot go on."""
        return () if self.chat_template else (self.special_ids[xtml.CLOSE],)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The ids that end an assistant's turn."""
        return tuple(self.special_ids[name] for name in _TURN_ENDS if name in self.special_ids)

    @property
    def turn_end_id(self) -> int:
        """The one of them that follows every message."""
        order = (*_TURN_ENDS[1:], xtml.END) if self.chat_template else _TURN_ENDS
        return next(self.special_ids[name] for name in order if name in self.special_ids)

    def encode(self, text: str, allow_special: bool = False) -> list[int]:
        """Adds no BOS or EOS. A special token's spelling is plain text unless `allow_special`."""
        if not isinstance(text, str):
            is_batch = isinstance(text, list | tuple)
            mend = "for a list of texts, use encode_batch" if is_batch else "make it a str first"
            raise UserError(f"encode takes one text, not {text!r:.60}; {mend}.")
        return self._encode(text, allow_special)

    def _encode(self, text: str, allow_special: bool) -> list[int]:
        encode = self.encoding.encode_ordinary
        if allow_special:
            encode = functools.partial(self.encoding.encode, allowed_special="all")
        return [token for piece in cut(text) for token in encode(piece)]

    def encode_as_array(self, text: str) -> np.ndarray:
        """The same ids as uint32, which is a quarter faster than by way of a list."""
        try:
            encode = functools.partial(self.encoding.encode_to_numpy, disallowed_special=())
            return np.concatenate([np.zeros(0, np.uint32), *map(encode, cut(text))])
        except UnicodeEncodeError:  # Half a surrogate pair, which only `encode` replaces.
            return np.array(self.encode(text), np.uint32)

    def encode_batch(self, texts: Iterable[str], allow_special: bool = False) -> list[list[int]]:
        """Each text's ids, with no padding."""
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            raise UserError(
                f"Expected a list of texts, not {texts!r:.60}; put one text in a list, or use "
                "encode."
            )
        texts = list(texts)
        for number, text in enumerate(texts):
            if not isinstance(text, str):
                raise UserError(f"texts[{number}] must be a str, not {text!r:.60}.")
        return [self.encode(text, allow_special) for text in texts]

    def encode_padded(
        self, texts: Iterable[str], allow_special: bool = False, *, length: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """`encode_batch` and then `pad`, so `model(*tokenizer.encode_padded(texts))` works."""
        return self.pad(self.encode_batch(texts, allow_special), length=length)

    def pad(
        self, rows: Iterable[Iterable[int]], *, length: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Makes lists of ids into the `tokens` and `segment_ids` that the model takes.

        Both are int32 [B, T]. Padding comes last, as `pad_id` with a segment id of 0.

        Args:
            rows: The ids of each row.
            length: T. By default it is the longest row's. A fixed one saves compiling again.
        """
        ids = _as_rows(rows, "pad takes a list of lists of ids; for texts, use encode_padded")
        longest = max(map(len, ids), default=0)
        length = longest if length is None else length
        require(
            isinstance(length, int | np.integer) and length >= longest,
            f"length must be a whole number of at least {longest:,}, the longest row's, not "
            f"{length!r}; nothing is cut off, so raise it or shorten the rows.",
        )
        tokens = np.full((len(ids), length), self.pad_id, np.int32)
        segment_ids = np.zeros_like(tokens)
        for number, row in enumerate(ids):
            self._check_ids(row)
            tokens[number, : len(row)] = row
            segment_ids[number, : len(row)] = 1
        return tokens, segment_ids

    def decode(self, ids: Iterable[int]) -> str:
        """Takes a list, or a NumPy or JAX array [T]. Bytes that are not UTF-8 become U+FFFD."""
        tokens = _as_ids(ids, "decode takes one list of ids; for several, use decode_batch")
        self._check_ids(tokens)
        return self._decode(tokens)

    def _decode(self, ids: list[int]) -> str:
        return self.encoding.decode(ids, errors="replace")

    def decode_batch(
        self, rows: Iterable[Iterable[int]], segment_ids: Iterable[Iterable[int]] | None = None
    ) -> list[str]:
        """Takes lists of ids, or an array [B, T]. Where `segment_ids` is 0, an id is left out."""
        ids = _as_rows(rows, "decode_batch takes a list of lists of ids; for one, use decode")
        if segment_ids is not None:
            usage = "segment_ids must have a whole number for each id of the rows"
            segments = _as_rows(segment_ids, usage)
            require(list(map(len, segments)) == list(map(len, ids)), f"{usage}.")
            ids = [list(itertools.compress(*pair)) for pair in zip(ids, segments, strict=True)]
        return [self.decode(row) for row in ids]

    def _check_ids(self, tokens: list[int]) -> None:
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                raise UserError(
                    f"Token id {token} is outside the tokenizer's vocabulary of {self.vocab_size}."
                )

    def bytes_of(self, token: int) -> bytes:
        """Empty for an id outside the vocabulary, since a model's may be padded beyond it."""
        return self._bytes_of(token) if 0 <= token < self.vocab_size else b""

    def _bytes_of(self, token: int) -> bytes:
        return self.encoding.decode_single_token_bytes(token)
