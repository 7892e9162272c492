"""The tokenizer, and its files: in tiktoken's format, or a Hugging Face tokenizer.json."""

import base64
import copy
import functools
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from k3jax import hub
from k3jax.errors import UserError, name_some, require
from k3jax.files import json_bytes, parse_json, read_json
from k3jax.text.chat import Chat
from k3jax.text.json_vocabulary import JsonVocabulary, has_control_tokens, read_description
from k3jax.text.vocabulary import MEDIUM_EFFORT
from k3jax.text.xtml_template import is_xtml_template

RANKS_FILE = "tiktoken.model"
CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
FAST_FILE = "tokenizer.json"  # It is read only where there is no RANKS_FILE.
FILES = (RANKS_FILE, CONFIG_FILE, TEMPLATE_FILE, FAST_FILE)

# Of transformers' settings, those that change the ids. Any other class splits text its own way.
_MUST_BE_OFF = ("add_bos_token", "add_eos_token", "add_prefix_space", "do_lower_case")
_TOKEN_FLAGS = ("lstrip", "rstrip", "single_word")
_CLASSES = (None, "TikTokenTokenizer", "PreTrainedTokenizerFast", "TokenizersBackend")


class Tokenizer(Chat):
    """A `Vocabulary`, with the methods of `Chat`, that can be saved and loaded."""

    def to_files(self) -> dict[str, bytes]:
        """The files that Moonshot's tokenizers come as."""
        ranked = sorted(self.ranks.items(), key=lambda item: item[1])
        lines = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranked)
        added = {str(i): {"content": name} for i, name in sorted(self._spelt.items())}
        config = json_bytes({"added_tokens_decoder": added} | self.config)
        template = {TEMPLATE_FILE: self.chat_template.encode()} if self.chat_template else {}
        return {RANKS_FILE: lines, CONFIG_FILE: config, **template}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids."""
        contents = [token.hex() for token in sorted(self.ranks, key=self.ranks.__getitem__)]
        return hashlib.sha256("\n".join([*contents, *self.special_ids]).encode()).hexdigest()


class JsonTokenizer(JsonVocabulary, Tokenizer):
    def to_files(self) -> dict[str, bytes]:
        config: dict[str, Any] = {"added_tokens_decoder": {}} | self.config
        return {FAST_FILE: self.with_controls_as_json().encode(), CONFIG_FILE: json_bytes(config)}

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.description_digest


def byte_tokenizer() -> Tokenizer:
    """Each byte is its own id."""
    return Tokenizer({bytes([value]): value for value in range(256)})


def with_medium_effort(tokenizer: Tokenizer) -> Tokenizer:
    """K3.1's is K3's, but for that."""
    twin = copy.copy(tokenizer)
    twin.config = tokenizer.config | {MEDIUM_EFFORT: True}
    return twin


def _decoded(data: bytes, name: object) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # By its byte order mark, or else UTF-8.
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is not UTF-8 text ({error}); save it as that.") from None


def _parse_ranks(data: bytes, name: object) -> dict[bytes, int]:
    # tiktoken's own loader caches by path, and so returns stale ranks after a file is rewritten.
    ranks = {}
    for number, line in enumerate(_decoded(data, name).splitlines(), 1):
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


def _parse_template(file: bytes | None, config: dict[str, Any], name: object) -> str | None:
    """The file wins over the config's field, which may hold several templates by name."""
    where = f"The chat template beside {name}"
    template = _decoded(file, where) if file else config.get("chat_template")
    if isinstance(template, list):
        named = {each.get("name"): each for each in template if isinstance(each, dict)}
        template = named.get("default", {}).get("template", template)
    require(isinstance(template, str | None), f"{where} is malformed.")
    return template if template and not is_xtml_template(template, name) else None


def parse_tokenizer(files: Mapping[str, bytes], name: object) -> Tokenizer:
    """Builds a tokenizer from the contents of its `FILES`. With no config it has K3's specials."""
    where = f"The {CONFIG_FILE} beside {name}"
    config = parse_json(files[CONFIG_FILE], where) if files.get(CONFIG_FILE) else {}
    if files.get(FAST_FILE) and not files.get(RANKS_FILE):
        described = read_description(files[FAST_FILE], name)
        # Another model's config and template are for its own special tokens.
        return JsonTokenizer(described, config if has_control_tokens(described) else None)
    require(files.get(RANKS_FILE), f"The tokenizer {name} is an empty file; download it again.")
    ranks = _parse_ranks(files[RANKS_FILE], name)
    added = config.get("added_tokens_decoder", {})
    try:
        special = {int(i): str(token["content"]) for i, token in added.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(f"{where} has a malformed added_tokens_decoder.") from None
    template = _parse_template(files.get(TEMPLATE_FILE), config, name)
    tokenizer = Tokenizer(ranks, special, config, template)
    require(
        {"[EOS]", "[PAD]"} <= set(tokenizer.special_ids),
        f"{where} has no [EOS] and [PAD] after the last rank, so it belongs to another tokenizer.",
    )
    return tokenizer


def _find_file(source: str | os.PathLike[str]) -> Path | None:
    path = hub.small_files(source)
    inside = (path / x / name for name in (RANKS_FILE, FAST_FILE) for x in ("", "tokenizer"))
    return next((candidate for candidate in (path, *inside) if candidate.is_file()), None)


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def find_tokenizer(source: str | os.PathLike[str]) -> Path | None:
    """A model's own. An adapter that has none has its base's."""
    return next(filter(None, map(own_tokenizer, hub.with_bases(source))), None)


def own_tokenizer(source: str | os.PathLike[str]) -> Path | None:
    """With control tokens added, a plain tokenizer.json would have ids that the model lacks."""
    path = _find_file(source)
    return None if path and _is_json(path) and not has_control_tokens(read_json(path)) else path


def is_models_own(files: Mapping[str, bytes]) -> bool:
    """What `find_tokenizer` asks of a folder, of its files' contents."""
    if RANKS_FILE in files or FAST_FILE not in files:
        return RANKS_FILE in files
    return has_control_tokens(parse_json(files[FAST_FILE], FAST_FILE))


def read_tokenizer_files(main: Path) -> dict[str, bytes]:
    """The tiktoken file or tokenizer.json `main`, and those that go with it."""
    paths = {name: main.with_name(name) for name in (CONFIG_FILE, TEMPLATE_FILE)}
    paths[FAST_FILE if _is_json(main) else RANKS_FILE] = main
    return {name: path.read_bytes() for name, path in paths.items() if path.exists()}


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    """Takes a tiktoken file or a tokenizer.json, or a run, store, model or hub id that has one."""
    is_adapter = hub.holds_adapter(hub.small_files(source))
    path = find_tokenizer(source) if is_adapter else _find_file(source)
    if path is None:
        raise UserError(
            f"{source} is neither a tokenizer's file nor a folder with a {RANKS_FILE} or a "
            f"{FAST_FILE}."
        )
    model = path.with_name("config.json")
    model_type = str(read_json(model).get("model_type")) if model.is_file() else ""
    require(
        not model_type.startswith("kimi") or find_tokenizer(path),
        f"{source} has only a {FAST_FILE}, without K3's control tokens; copy in the {RANKS_FILE} "
        "that it was made from.",
    )
    tokenizer = parse_tokenizer(read_tokenizer_files(path), path)
    # A run or a token store must go on with the ids that it began with.
    manifests = (path.with_name("store.json"), path.parent.parent / "run.json")
    if (unfollowed := _unfollowed_settings(tokenizer)) and not any(x.is_file() for x in manifests):
        raise UserError(
            f"The {CONFIG_FILE} beside {path} has {name_some(unfollowed)}, which k3jax does not "
            "follow, so its ids could be wrong; remove that if the model does not depend on it."
        )
    return with_medium_effort(tokenizer) if model_type == "kimi_k31" else tokenizer


def _unfollowed_settings(tokenizer: Tokenizer) -> list[str]:
    """Whatever in its config would make transformers give other ids than we do."""
    config = tokenizer.config
    found = [f"{key}={config[key]!r}" for key in _MUST_BE_OFF if config.get(key)]
    if (kind := config.get("tokenizer_class")) not in _CLASSES:
        found.append(f"tokenizer_class={kind!r}")
    for number, token in config.get("added_tokens_decoder", {}).items():
        spelling = token["content"]
        if tokenizer.special_ids.get(spelling) != int(number):
            found.append(f"the added token {spelling} at id {number}")
        found += [f"{flag} for {spelling}" for flag in _TOKEN_FLAGS if token.get(flag)]
    templates = config.get("chat_template")
    for each in templates if isinstance(templates, list) else ():
        if isinstance(each, dict) and each.get("name") == "tool_use":
            found.append("a separate chat template for tool_use")
    return found
