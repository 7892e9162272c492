"""Finds or makes the token stores that a run trains and evaluates on."""

import logging
from pathlib import Path

import numpy as np

from k3jax.checkpoints.manifest import Manifest
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.data.batches import Rows, Windows
from k3jax.data.holdout import MOST_HELD_OUT, choose_conversations, held_out_tokens, split_tokens
from k3jax.data.packing import ImagesInRows, PackedConversations
from k3jax.data.prepare import log_notes, make_store, make_tokenizer
from k3jax.data.provenance import (
    Source,
    describe_source,
    has_contents,
    has_names_and_sizes,
    is_same_source,
)
from k3jax.data.sources import find_files
from k3jax.data.store import TokenStore, delete_store, open_store, read_manifest, read_tokens
from k3jax.data.tally import Tally
from k3jax.errors import UserError, require
from k3jax.model.config import ModelConfig
from k3jax.text.tokenizer import Tokenizer
from k3jax.training.config import DataConfig, TrainConfig

log = logging.getLogger(__name__)


def patterns_of(config: TrainConfig) -> dict[str, str]:
    splits = () if config.rl.tasks else ("train", "eval")
    return {split: pattern for split in splits if (pattern := getattr(config.data, split))}


def open_split(pattern: str, run: RunFolder, folder: str) -> TokenStore:
    """The store that `pattern` names, or else the one made from it in the run's `folder`."""
    return open_store(pattern if read_manifest(pattern) else str(run.tokens / folder))


def new_tokenizer(data: DataConfig) -> Tokenizer:
    """The one that `data.tokenizer` asks for, when the training data is raw files."""
    files = _raw_files("train", data, Tally())
    return make_tokenizer(data.tokenizer, data.vocab_size, files, data.text_field, data.encoding)


def learns_to_think(store: TokenStore, data: DataConfig) -> bool:
    """Whether a model that is trained on it should be prompted in thinking mode by default."""
    return data.thinking and store.manifest.get("thinking_conversations") != 0


def prepare_split(
    split: str,
    data: DataConfig,
    run: RunFolder,
    folder: str,
    tokenizer: Tokenizer,
    resumed: Manifest | None = None,
) -> str:
    """Checks a token store, or makes one in the run folder out of raw files. Returns its digest.

    `resumed` is the run's manifest, if the run has trained on this split already.
    """
    pattern, location = getattr(data, split), str(run.tokens / folder)
    made = read_manifest(location) or {}
    if read_manifest(pattern):
        check_store(pattern, data, tokenizer)
    elif resumed and made.get("complete") and made["sha256"] == resumed.data.get(split):
        trained_on = getattr(resumed.config.data, split)
        if doubt := _doubt_about_files(split, data, tokenizer, made["source"], trained_on, run):
            log.warning("%s %s; the run keeps the tokens it began with.", pattern, doubt)
        log_notes(made.get("notes", ()))
    else:
        tally = Tally()
        source = _describe(_raw_files(split, data, tally), data, tokenizer)
        is_current = made.get("complete") and is_same_source(made["source"], source)
        if made and (not is_current or "images" in made):  # Those by path may have changed.
            delete_store(location)
        make_store(location, source, tokenizer, tally)
    digest = open_split(pattern, run, folder).manifest["sha256"]
    require(
        not resumed or resumed.data.get(split) == digest,
        f"{pattern} does not hold the data that {run.path} was trained with; set data.{split} to "
        "that data, or start a new run with init_from.",
    )
    return digest


def _raw_files(split: str, data: DataConfig, tally: Tally) -> list[Path]:
    """Held-out files often lie in the folder of the training files, and are not trained on."""
    files = find_files(getattr(data, split), data.text_field, data.encoding, tally)
    if split == "eval" or not data.eval or read_manifest(data.eval):
        return files
    try:
        held_out = {path.resolve() for path in _raw_files("eval", data, Tally())}
    except UserError:  # That split reports it, unless it has its tokens already.
        return files
    shared = {path for path in files if path.resolve() in held_out}
    if len(shared) == len(files):  # Evaluating on the training data is then what was asked for.
        tally.add("# file(s) of data.eval are trained on too, being all of data.train", files[0])
        return files
    for path in sorted(shared):
        tally.add("Left out of training # file(s) of data.eval", path)
    return [path for path in files if path not in shared]


def _describe(files: list[Path], data: DataConfig, tokenizer: Tokenizer) -> Source:
    return describe_source(files, data.text_field, tokenizer, data.thinking, data.encoding)


def check_store(location: str, data: DataConfig, tokenizer: Tokenizer) -> None:
    store = open_store(location)
    require(
        store.tokenizer.fingerprint == tokenizer.fingerprint
        and (store.ends is None or store.tokenizer.chat_template == tokenizer.chat_template),
        f"The token store {location} has another tokenizer than this model; prepare it again "
        "with --tokenizer set to the model's, or to the training store's.",
    )
    source = store.manifest["source"]
    for key in ("text_field", "encoding", "thinking"):
        asked = getattr(data, key)
        if asked not in (getattr(DataConfig, key), source.get(key, asked)):
            log.warning(
                f"data.{key}={asked} does not change the token store {location}, which was "
                f"prepared with {source[key]}."
            )
    log_notes(store.manifest.get("notes", ()))


def _doubt_about_files(
    split: str,
    data: DataConfig,
    tokenizer: Tokenizer,
    source: Source,
    trained_on: str,
    run: RunFolder,
) -> str | None:
    """None if a resumed run's files are those of `source`. Others by a new path are refused."""
    pattern = getattr(data, split)
    try:
        if has_contents(source):
            files = _raw_files(split, data, Tally())
            if _describe(files, data, tokenizer)["contents"] == source["contents"]:
                return None
        elif has_names_and_sizes(source, find_files(pattern, data.text_field, data.encoding)):
            return "has files of the right names and sizes, but the run has no checksums of them"
        cause = ""
    except (UserError, OSError) as error:  # The run needs the files no more.
        cause = f" ({str(error).rstrip('.')})"
    require(
        pattern == trained_on,
        f"{run.path} was trained with data.{split}={trained_on}, and {pattern} does not hold the "
        f"same files{cause}; name those, or use another workdir.",
    )
    return f"has changed or gone{cause}"


def check_images(stores: dict[str, TokenStore], model: ModelConfig) -> None:
    for split, store in stores.items():
        if store.images:
            require(
                model.vision_layers,
                f"data.{split} has images, but the model has no vision tower; start from one that "
                "has, or set model.vision_layers to train a new tower.",
            )
            require(
                store.tokenizer.image_id == model.image_id,
                f"The tokenizer marks an image by the id {store.tokenizer.image_id}, but the model "
                f"by {model.image_id}; use the model's own tokenizer.",
            )


def rows_of(
    stores: dict[str, TokenStore], data: DataConfig, model: ModelConfig
) -> tuple[Rows, Rows | None]:
    """The rows to train on, and those to evaluate on."""

    def cut(store: TokenStore, holdout: float) -> tuple[Rows, Rows | None]:
        if store.ends is None:
            return _windows(store, data, holdout)
        return _conversations(store, data, holdout, model)

    check_images(stores, model)
    train, held_out = cut(stores["train"], 0 if "eval" in stores else data.holdout)
    return train, cut(stores["eval"], 0)[0] if "eval" in stores else held_out


def _windows(store: TokenStore, data: DataConfig, holdout: float) -> tuple[Rows, Rows | None]:
    tokens, row = store.tokens, (data.sequence_length, store.tokenizer.eos_id)
    if not holdout:
        return Windows(tokens, *row), None
    if data.holdout_from != "end":
        train, held_out = split_tokens(tokens, holdout, store.tokenizer.eos_id)
        return Windows(tokens, *row, train), Windows(tokens, *row, held_out)
    count = tokens.shape[0]
    border = count - held_out_tokens(count, holdout)
    require(border >= 2, f"The data set has only {count} tokens, too few to hold some out.")
    return Windows(tokens[:border], *row), Windows(tokens[border:], *row)


def _conversations(
    store: TokenStore, data: DataConfig, holdout: float, model: ModelConfig
) -> tuple[Rows, Rows | None]:
    """Whole conversations are held out, and none if their share is less than one."""
    assert store.ends is not None
    ends = read_tokens(store.ends, 0, store.ends.shape[0])
    starts, length = np.append(0, ends[:-1]), data.sequence_length
    held = np.zeros(len(ends), bool)
    if data.holdout_from == "end":
        most = int(np.sum(starts >= ends[-1] - MOST_HELD_OUT))
        held[len(ends) - min(int(len(ends) * holdout), most) :] = True
    else:
        held[choose_conversations(len(ends), int(ends[-1]), holdout)] = True
    images = ImagesInRows(store.images, model) if store.images else None
    sizes = ends - starts - 1 + (images.added(starts, ends) if images else 0)
    if np.all(sizes[held] > length):  # There is nothing to evaluate on.
        held[:] = False
    train = PackedConversations(store.tokens, starts[~held], ends[~held], length, images)
    require(
        len(train),
        f"All {train.count:,} conversations are longer than data.sequence_length={length}; raise "
        f"it, to {train.longest} for the longest.",
    )
    if held.any():
        return train, PackedConversations(store.tokens, starts[held], ends[held], length, images)
    if holdout:
        log.info("Too few conversations fit a row to hold any out; data.eval can name some.")
    return train, None
