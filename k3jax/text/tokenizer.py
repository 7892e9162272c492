"""Byte-level BPE in tiktoken's format, with K3's splitting rules and special tokens."""

import base64
import functools
import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import tiktoken

from k3jax.errors import UserError, require
from k3jax.files import as_path, json_bytes, parse_json

RANKS_FILE = "tiktoken.model"
CONFIG_FILE = "tokenizer_config.json"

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
_LONGEST_RUN = 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_LONGEST_RUN},}}|(?<!\S)\S{{{_LONGEST_RUN},}}")


def cut(text: str) -> Iterator[str]:
    for start in range(0, len(text), LONGEST_PIECE):
        piece = text[start : start + LONGEST_PIECE]
        runs = (match.span() for match in _LONG_RUN.finditer(piece))
        cuts = [at for first, end in runs for at in range(first + _LONGEST_RUN, end, _LONGEST_RUN)]
        yield from (piece[a:b] for a, b in itertools.pairwise([0, *cuts, len(piece)]))


class Tokenizer:
    """`ranks` maps each token's bytes to its id. `special` spells the ids that follow them."""

    def __init__(self, ranks: Mapping[bytes, int], special: Mapping[int, str] | None = None):
        count = len(ranks)
        special = special or {count + offset: name for offset, name in SPECIAL_TOKENS.items()}
        self._ranks = dict(ranks)
        self._spelt = dict(special)
        self.vocab_size = count + SPECIAL_COUNT
        self.special_ids = {
            special.get(i, f"<|reserved_token_{i}|>"): i for i in range(count, self.vocab_size)
        }
        self._encoding = tiktoken.Encoding(
            "k3", pat_str=PATTERN, mergeable_ranks=self._ranks, special_tokens=self.special_ids
        )

    @property
    def eos_id(self) -> int:
        """Ends a document."""
        return self.special_ids["[EOS]"]

    @property
    def pad_id(self) -> int:
        return self.special_ids["[PAD]"]

    def encode(self, text: str, allow_special: bool = False) -> list[int]:
        """Adds no BOS or EOS. A special token's spelling is plain text unless `allow_special`."""
        encode = self._encoding.encode_ordinary
        if allow_special:
            encode = functools.partial(self._encoding.encode, allowed_special="all")
        return [token for piece in cut(text) for token in encode(piece)]

    def decode(self, ids: Iterable[int]) -> str:
        """Bytes that are not UTF-8 become U+FFFD."""
        tokens = [int(token) for token in ids]
        for token in tokens:
            require(
                0 <= token < self.vocab_size,
                f"Token id {token} is outside the tokenizer's vocabulary of {self.vocab_size}.",
            )
        return self._encoding.decode(tokens, errors="replace")

    def to_files(self) -> dict[str, bytes]:
        """The two files that K3's tokenizer comes as."""
        ranked = sorted(self._ranks.items(), key=lambda item: item[1])
        lines = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranked)
        added = {str(i): {"content": name} for i, name in sorted(self._spelt.items())}
        return {RANKS_FILE: lines, CONFIG_FILE: json_bytes({"added_tokens_decoder": added})}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids."""
        contents = [token.hex() for token in sorted(self._ranks, key=self._ranks.__getitem__)]
        return hashlib.sha256("\n".join([*contents, *self.special_ids]).encode()).hexdigest()


def byte_tokenizer() -> Tokenizer:
    """Each byte is its own id."""
    return Tokenizer({bytes([value]): value for value in range(256)})


def _parse_ranks(data: bytes, name: object) -> dict[bytes, int]:
    # tiktoken's own loader caches by path, and so returns stale ranks after a file is rewritten.
    ranks = {}
    text = data.decode(
        "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace"
    )
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip():
            try:
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
            except ValueError:
                raise UserError(
                    f"{name}, line {number}: expected a token in base64 and its rank, as in a "
                    "tiktoken file."
                ) from None
    require(
        sorted(ranks.values()) == list(range(len(ranks)))
        and all(bytes([value]) in ranks for value in range(256)),
        f"{name} is incomplete: its ranks must count up from 0 and include all 256 single bytes.",
    )
    return ranks


def parse_tokenizer(ranks: bytes, config: bytes | None, name: object) -> Tokenizer:
    """Builds a tokenizer from the contents of its files. With no config it has K3's specials."""
    parsed = _parse_ranks(ranks, name)
    where = f"The {CONFIG_FILE} beside {name}"
    added = parse_json(config, where).get("added_tokens_decoder", {}) if config else {}
    try:
        special = {int(i): str(token["content"]) for i, token in added.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(f"{where} has a malformed added_tokens_decoder.") from None
    tokenizer = Tokenizer(parsed, special)
    require(
        {"[EOS]", "[PAD]"} <= set(tokenizer.special_ids),
        f"{where} has no [EOS] and [PAD] after the last rank, so it belongs to another tokenizer.",
    )
    return tokenizer


def find_tokenizer(source: str | os.PathLike[str]) -> Path | None:
    path = as_path(source)
    candidates = (path, path / RANKS_FILE, path / "tokenizer" / RANKS_FILE)
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    """Takes a tiktoken file, or a run folder, token store or Hugging Face folder that has one."""
    path = find_tokenizer(source)
    if path is None:
        raise UserError(f"{source} is neither a tiktoken file nor a folder with a {RANKS_FILE}.")
    config = path.with_name(CONFIG_FILE)
    return parse_tokenizer(
        path.read_bytes(), config.read_bytes() if config.exists() else None, path
    )
