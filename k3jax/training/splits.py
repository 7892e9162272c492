"""Finds or makes the token stores that a run trains and evaluates on."""

import itertools
import logging
from pathlib import Path
from typing import NamedTuple

from k3jax.checkpoints.run_folder import RunFolder
from k3jax.data.prepare import log_notes, make_store, make_tokenizer
from k3jax.data.provenance import (
    Source,
    has_contents,
    has_names_and_sizes,
    is_same_source,
    outline_source,
    with_contents,
)
from k3jax.data.sources import find_files
from k3jax.data.store import TokenStore, delete_store, open_store, read_manifest
from k3jax.data.tally import Tally
from k3jax.errors import UserError, require
from k3jax.text.tokenizer import Tokenizer
from k3jax.training.config import DataConfig, TrainConfig, listed

log = logging.getLogger(__name__)


class Split(NamedTuple):
    """One source of training data, or the held-out data."""

    name: str  # In the manifest: train, train2 and so on, or eval.
    pattern: str
    text_field: str

    @property
    def key(self) -> str:
        return "data.eval" if self.name == "eval" else "data.train"


def splits_in(data: DataConfig) -> list[Split]:
    """The held-out data has the first source's text field."""
    patterns, fields = listed(data.train), listed(data.text_field)
    names = ["train", *(f"train{number + 1}" for number in range(1, len(patterns)))]
    held_out = [Split("eval", data.eval, fields[0])] if data.eval else []
    return [*map(Split, names, patterns, itertools.cycle(fields)), *held_out]


def splits_of(config: TrainConfig) -> list[Split]:
    return [] if config.is_rl else splits_in(config.data)


def training_stores(stores: dict[str, TokenStore]) -> list[TokenStore]:
    return [store for name, store in stores.items() if name != "eval"]


def open_split(pattern: str, run: RunFolder, folder: str) -> TokenStore:
    """The store that `pattern` names, or else the one made from it in the run's `folder`."""
    return open_store(pattern if read_manifest(pattern) else str(run.tokens / folder))


def new_tokenizer(data: DataConfig) -> Tokenizer:
    """The one that `data.tokenizer` asks for, when the training data is raw files."""
    sources = [
        (_raw_files(split, data, Tally()), split.text_field)
        for split in splits_in(data)
        if split.name != "eval"
    ]
    return make_tokenizer(data.tokenizer, data.vocab_size, sources, data.encoding)


def learns_to_think(store: TokenStore, data: DataConfig) -> bool:
    """Whether a model that is trained on it should be prompted in thinking mode by default."""
    return data.thinking and store.manifest.get("thinking_conversations") != 0


def prepare_split(
    split: Split,
    data: DataConfig,
    run: RunFolder,
    folder: str,
    tokenizer: Tokenizer,
    trained_on: tuple[Split, str | None] | None = None,
) -> str:
    """Checks a token store, or makes one in the run folder out of raw files. Returns its digest.

    `trained_on` is what a resumed run has known this split as, with its digest.
    """
    pattern, location = split.pattern, str(run.tokens / folder)
    made = read_manifest(location) or {}
    if read_manifest(pattern):
        check_store(split, data, tokenizer)
    elif trained_on and made.get("complete") and made["sha256"] == trained_on[1]:
        before = trained_on[0].pattern
        if doubt := _doubt_about_files(split, data, tokenizer, made["source"], before, run):
            log.warning("%s %s; the run keeps the tokens it began with.", pattern, doubt)
        log_notes(made.get("notes", ()))
    else:
        tally = Tally()
        source = _describe(split, data, tokenizer, tally)
        is_current = made.get("complete") and is_same_source(made["source"], source)
        if made and (not is_current or "images" in made):  # Those by path may have changed.
            delete_store(location)
        make_store(location, source, tokenizer, tally)
    digest = open_split(pattern, run, folder).manifest["sha256"]
    require(
        not trained_on or trained_on[1] == digest,
        f"{pattern} does not hold the data that {run.path} was trained with; set {split.key} to "
        "that data, or start a new run with init_from.",
    )
    return digest


def _raw_files(split: Split, data: DataConfig, tally: Tally) -> list[Path]:
    """Held-out files often lie in the folder of the training files, and are not trained on."""
    files = find_files(split.pattern, split.text_field, data.encoding, tally)
    if split.name == "eval" or not data.eval or read_manifest(data.eval):
        return files
    try:
        held_out = {path.resolve() for path in _raw_files(splits_in(data)[-1], data, Tally())}
    except UserError:  # That split reports it, unless it has its tokens already.
        return files
    shared = {path for path in files if path.resolve() in held_out}
    if len(shared) == len(files):  # Evaluating on the training data is then what was asked for.
        tally.add("# file(s) of data.eval are trained on too, being all of data.train", files[0])
        return files
    for path in sorted(shared):
        tally.add("Left out of training # file(s) of data.eval", path)
    return [path for path in files if path not in shared]


def _describe(split: Split, data: DataConfig, tokenizer: Tokenizer, tally: Tally) -> Source:
    files = _raw_files(split, data, tally)
    options = (data.thinking, data.encoding, data.preferences)
    return with_contents(outline_source(files, split.text_field, tokenizer, *options))


def check_store(split: Split, data: DataConfig, tokenizer: Tokenizer) -> None:
    location = split.pattern
    store = open_store(location)
    require(
        store.tokenizer.fingerprint == tokenizer.fingerprint
        and (store.ends is None or store.tokenizer.chat_template == tokenizer.chat_template),
        f"The token store {location} has another tokenizer than this model; prepare it again "
        "with --tokenizer set to the model's, or to the training store's.",
    )
    require(
        store.has_pairs == data.preferences,
        f"The token store {location} holds preferences, which only data.preferences=true trains on."
        if store.has_pairs
        else f"The token store {location} holds no preferences; prepare it with --preferences.",
    )
    source = store.manifest["source"]
    for key in ("text_field", "encoding", "thinking"):
        asked = getattr(split if key == "text_field" else data, key)
        if asked not in (getattr(DataConfig, key), source.get(key, asked)):
            log.warning(
                f"data.{key}={asked} does not change the token store {location}, which was "
                f"prepared with {source[key]}."
            )
    log_notes(store.manifest.get("notes", ()))


def _doubt_about_files(
    split: Split,
    data: DataConfig,
    tokenizer: Tokenizer,
    source: Source,
    trained_on: str,
    run: RunFolder,
) -> str | None:
    """None if a resumed run's files are those of `source`. Others by a new path are refused."""
    pattern = split.pattern
    try:
        if has_contents(source):
            if _describe(split, data, tokenizer, Tally())["contents"] == source["contents"]:
                return None
        elif has_names_and_sizes(source, find_files(pattern, split.text_field, data.encoding)):
            return "has files of the right names and sizes, but the run has no checksums of them"
        cause = ""
    except (UserError, OSError) as error:  # The run needs the files no more.
        cause = f" ({str(error).rstrip('.')})"
    require(
        pattern == trained_on,
        f"{run.path} was trained with {split.key}={trained_on}, and {pattern} does not hold the "
        f"same files{cause}; name those, or use another workdir.",
    )
    return f"has changed or gone{cause}"
