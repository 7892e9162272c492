"""A tokenizer as the files from which transformers' `AutoTokenizer` gets the same ids.

Given only tiktoken.model, it would split text by another model's rules.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from k3jax.files import json_bytes
from k3jax.text import tokenizer as tokenizers
from k3jax.text.json_vocabulary import STAND_INS, TAGS, added_token
from k3jax.text.tokenizer import JsonTokenizer, Tokenizer
from k3jax.text.vocabulary import LONGEST_PIECE, LONGEST_RUN, PATTERN
from k3jax.text.xtml_template import BREAK, GUARD, write_template

_ROLES = {"bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]", "unk_token": "[UNK]"}


def transformers_files(
    tokenizer: Tokenizer, thinks_by_default: bool, other_files: Collection[str]
) -> dict[str, bytes]:
    """Its own files, completed. `other_files` names the rest of the folder."""
    files = tokenizer.to_files()
    config = json.loads(files[tokenizers.CONFIG_FILE])
    given = config["added_tokens_decoder"]
    added = {
        number: added_token(spelling, given.get(str(number), {}))
        for spelling, number in tokenizer.special_ids.items()
    }
    config |= {
        "added_tokens_decoder": {str(k): token for k, token in added.items() if str(k) in given},
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
    }
    roles = {role: x for role, x in _ROLES.items() if x in tokenizer.special_ids}
    if isinstance(tokenizer, JsonTokenizer):  # Ours are renamed where it has the same spelling.
        spelt = {
            x["id"]: x["content"] for x in json.loads(files[tokenizers.FAST_FILE])["added_tokens"]
        }
        roles = {role: spelt[tokenizer.special_ids[x]] for role, x in roles.items()}
    config = roles | config
    if not _has_its_code(config.get("auto_map"), other_files):
        config.pop("auto_map", None)
    if tokenizer.chat_template:
        config.setdefault("sanitize_control_tokens", True)  # Users' text stays text.
    elif isinstance(tokenizer, JsonTokenizer):  # XTML's template needs our own splitting rules.
        return files | {tokenizers.CONFIG_FILE: json_bytes(config)}
    elif set(TAGS) <= tokenizer.special_ids.keys():
        config.pop("chat_template", None)
        template = write_template(tokenizer.special_ids, thinks_by_default, tokenizer.efforts)
        files[tokenizers.TEMPLATE_FILE] = template.encode()
    fast = json.dumps(_fast_tokenizer(tokenizer.ranks, added), ensure_ascii=False)
    return files | {tokenizers.CONFIG_FILE: json_bytes(config), tokenizers.FAST_FILE: fast.encode()}


def _has_its_code(auto_map: Any, files: Collection[str]) -> bool:
    """An entry is `module.Class`, or `owner/name--module.Class` for code in another repository."""
    classes = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    return all("--" in x or f"{x.partition('.')[0]}.py" in files for x in classes or () if x)


def _fast_tokenizer(ranks: Mapping[bytes, int], added: Mapping[int, Any]) -> dict[str, Any]:
    """The contents of a tokenizer.json."""

    def spelt(token: bytes) -> str:
        return token.decode("latin-1").translate(STAND_INS)

    vocabulary = {spelt(token): ranks[token] for token in sorted(ranks, key=ranks.__getitem__)}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False}
    as_bytes |= {"trim_offsets": False, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": number, **token} for number, token in added.items()],
        # This runs after the control tokens have been found.
        "normalizer": {"type": "Replace", "pattern": {"String": GUARD}, "content": ""},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*_splits(), as_bytes]},
        "post_processor": as_bytes,
        "decoder": as_bytes,
        "model": {
            "type": "BPE",
            "ignore_merges": True,  # A word that is a token is that token, as in tiktoken.
            "vocab": vocabulary,
            # tiktoken joins any two neighbours that spell a token, the lowest rank first.
            "merges": [
                f"{token[:cut]} {token[cut:]}"
                for token in vocabulary
                for cut in range(1, len(token))
                if token[:cut] in vocabulary and token[cut:] in vocabulary
            ],
        },
    }


def _splits() -> Iterator[dict[str, Any]]:
    """What `vocabulary.cut` and then `vocabulary.PATTERN` do, in Oniguruma's syntax."""

    def split(regex: str, behavior: str) -> dict[str, Any]:
        return {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": False}

    yield split(BREAK, "Removed")
    # \G is where the last match ended. A repeat may count to 100,000 at most.
    yield split(rf"\G(?:[\s\S]{{1000}}){{{LONGEST_PIECE // 1000}}}", "Isolated")
    kinds = (r"[\s\x1c-\x1f]", r"[^\s\x1c-\x1f]")  # Python's white space has four more characters.
    runs = (rf"(?:\G|(?<!{x})){x}{{{LONGEST_RUN}}}(?={x})" for x in kinds)
    yield split("|".join(runs), "MergedWithPrevious")
    yield split(PATTERN, "Isolated")
