"""A Hugging Face tokenizer.json as a vocabulary: its own ids, and then K3's control tokens."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tokenizers

from k3jax.errors import UserError, require
from k3jax.files import parse_json
from k3jax.text import xtml
from k3jax.text.vocabulary import SPECIAL_COUNT, SPECIAL_TOKENS, Vocabulary

# The format spells each byte as a visible character: itself if it is one, or else one after U+00FF.
_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
STAND_INS = {byte: 0x100 + i for i, byte in enumerate(sorted(set(range(256)) - _VISIBLE))}
_BYTES = {stand_in: byte for byte, stand_in in STAND_INS.items()}
# As in K3, these are not "special", so that a server's parser still sees them in decoded text.
TAGS = (xtml.OPEN, xtml.CLOSE, xtml.SEP)
_PROBE = 'message role="User"\n  {é}'
_WORD_END = re.compile(r"(?<=\S) (?=\S)|(?<=\S)\n(?=\S)")
_WINDOW = 256  # The characters on each side of a cut that are tried with it and without.


def added_token(spelling: str, given: Mapping[str, Any]) -> dict[str, Any]:
    flags = dict.fromkeys(("lstrip", "normalized", "rstrip", "single_word"), False)
    return {"content": spelling, **flags, "special": given.get("special", spelling not in TAGS)}


def has_control_tokens(described: Mapping[str, Any]) -> bool:
    """Whether it ends with K3's, as one that k3jax has written does."""
    last = sorted(described.get("added_tokens") or (), key=lambda x: x["id"])[-SPECIAL_COUNT:]
    tags = range(2, 6)
    return len(last) == SPECIAL_COUNT and all(last[i]["content"] == SPECIAL_TOKENS[i] for i in tags)


def read_description(data: bytes, name: object) -> dict[str, Any]:
    """As the library itself would write it, whichever version wrote the file."""
    try:
        fast = tokenizers.Tokenizer.from_str(json.dumps(parse_json(data, name)))
    except UserError:
        raise
    except Exception as error:  # The library raises plain exceptions.
        raise UserError(f"{name} is no tokenizer.json ({error}); download it again.") from None
    return json.loads(fast.to_str())


class JsonVocabulary(Vocabulary):
    """`described` is from `read_description`. Nothing is added to a text, padded or cut off."""

    def __init__(self, described: Mapping[str, Any], config: Mapping[str, Any] | None = None):
        added = sorted(described["added_tokens"], key=lambda x: x["id"])
        added = added[:-SPECIAL_COUNT] if has_control_tokens(described) else added
        unused = dict.fromkeys(("truncation", "padding", "post_processor"))
        self._described = {**described, **unused, "added_tokens": added}
        if "dropout" in described["model"]:  # It would give a text other ids each time.
            self._described["model"] = described["model"] | {"dropout": None}
        self._fast = tokenizers.Tokenizer.from_str(json.dumps(self._described))
        self._fast.encode_special_tokens = True  # Their spellings are text.
        self._added = {token["id"]: token["content"] for token in added}
        self._lay_out(max(self._fast.get_vocab().values(), default=-1) + 1, None, config, None)
        own = {token["content"]: token["id"] for token in added if token["special"]}
        self._every_special = own | self.special_ids
        longest_first = sorted(self._every_special, key=len, reverse=True)
        self._spellings = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    @functools.cached_property
    def description_digest(self) -> str:
        return hashlib.sha256(json.dumps(self._described, sort_keys=True).encode()).hexdigest()

    def with_control_tokens(self, tokens: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        """Its description, with these `added_tokens`. Any spelling that it has is replaced."""
        renamed = [
            {**x, "content": f"<|reserved_token_{x['id']}|>"}
            if self._fast.token_to_id(x["content"]) is not None
            else x
            for x in tokens
        ]
        return self._described | {"added_tokens": [*self._described["added_tokens"], *renamed]}

    def encode_as_array(self, text: str) -> np.ndarray:
        return np.array(self.encode(text), np.uint32)

    def _encode(self, text: str, allow_special: bool) -> list[int]:
        # The library refuses half of a surrogate pair.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        ids = []
        for number, piece in enumerate(self._spellings.split(text) if allow_special else [text]):
            if number % 2:
                ids.append(self._every_special[piece])
            elif piece:  # Only for a batch does it let other threads run.
                ids += self._fast.encode_batch_fast([piece], add_special_tokens=False)[0].ids
        return ids

    def _decode(self, ids: list[int]) -> str:
        texts, start = [], 0
        for end in (i for i, token in enumerate(ids) if token >= self.first_special_id):
            texts += [self._fast.decode(ids[start:end], False), self.bytes_of(ids[end]).decode()]
            start = end + 1
        return "".join(texts) + self._fast.decode(ids[start:], False)

    def _bytes_of(self, token: int) -> bytes:
        return self._table[token]

    @functools.cached_property
    def _table(self) -> list[bytes]:
        """What each id adds to a text that has begun."""
        is_byte_level = '"ByteLevel"' in json.dumps(self._described["decoder"])
        before = self._fast.encode("a", add_special_tokens=False).ids
        start = len(self._fast.decode(before, False))

        def of(token: int) -> bytes:
            spelling = self._fast.id_to_token(token) or ""
            if token in self._added:
                return self._added[token].encode()
            if is_byte_level:
                return spelling.translate(_BYTES).encode("latin-1", "replace")
            if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
                return bytes.fromhex(spelling[3:5])
            return self._fast.decode([*before, token], False)[start:].encode()

        return [*map(of, range(self.first_special_id)), *map(str.encode, self.special_ids)]

    @functools.cached_property
    def is_lossless(self) -> bool:
        return b"".join(map(self.bytes_of, self.encode(_PROBE))) == _PROBE.encode()

    def last_safe_cut(self, text: str) -> tuple[str, str]:
        """Two texts whose ids, joined, are those of the whole, however it goes on.

        The first is empty if there is no such place near the end.
        """
        gaps = _WORD_END.finditer(text, max(len(text) - 8 * _WINDOW, 0), len(text) - _WINDOW)
        for gap in reversed(list(gaps)):
            at = gap.start()
            before = text[max(at - _WINDOW, 0) : at]
            whole = self.encode(before + text[at:])
            for rest in (text[at:], text[at + 1 :]):  # Some put a space before every text.
                if self.encode(before) + self.encode(rest) == whole:
                    return text[:at], rest
        return "", text

    def with_controls_as_json(self) -> str:
        tokens = ({"id": i, **added_token(x, {})} for x, i in self.special_ids.items())
        return json.dumps(self.with_control_tokens(tokens), ensure_ascii=False)

    def for_grammars(self) -> str:
        """As llguidance reads it. To that, a token that is not special is only text."""
        require(
            self.is_lossless,
            "This tokenizer changes the text that it encodes, so no grammar can be enforced.",
        )
        special = {"special": True}
        tokens = ({"id": i, **added_token(x, special)} for x, i in self.special_ids.items())
        return json.dumps(self.with_control_tokens(tokens))
