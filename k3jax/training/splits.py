"""Finds or makes the token stores that a run trains and evaluates on."""

import logging
from pathlib import Path
from typing import Any

import tensorstore as ts

from k3jax.checkpoints.run_folder import RunFolder
from k3jax.data.prepare import describe_source, prepare
from k3jax.data.sources import find_files
from k3jax.data.store import TokenStore, delete_store, open_store, read_manifest
from k3jax.errors import UserError, require
from k3jax.text.tokenizer import Tokenizer
from k3jax.training.config import DataConfig

log = logging.getLogger(__name__)

MOST_HELD_OUT = 2**22


def patterns_of(data: DataConfig) -> dict[str, str]:
    return {split: pattern for split in ("train", "eval") if (pattern := getattr(data, split))}


def open_split(pattern: str, run: RunFolder, folder: str) -> TokenStore:
    """The store that `pattern` names, or else the one made from it in the run's `folder`."""
    return open_store(pattern if read_manifest(pattern) else str(run.tokens / folder))


def prepare_split(
    split: str,
    data: DataConfig,
    run: RunFolder,
    folder: str,
    tokenizer: Tokenizer,
    resumed: dict[str, Any] | None,
) -> str:
    """Checks a token store, or makes one in the run folder out of raw files. Returns its digest.

    `resumed` is the run's manifest, if the run has trained on this split already.
    """
    pattern, location = getattr(data, split), str(run.tokens / folder)
    made = read_manifest(location) or {}
    if read_manifest(pattern):
        require(
            open_store(pattern).tokenizer.fingerprint == tokenizer.fingerprint,
            f"The token store {pattern} has another tokenizer than this run; prepare it again "
            "with --tokenizer set to the run's, or to the training store's.",
        )
    elif resumed and made.get("complete") and made["sha256"] == resumed["data"][split]:
        if not _looks_like(pattern, made["source"]):
            trained_on = resumed["config"]["data"][split]
            require(
                pattern == trained_on,
                f"{run.path} was trained with data.{split}={trained_on}, and {pattern} does not "
                "hold the same files; name those, or use another workdir.",
            )
            log.warning("%s has changed or gone; the run keeps the tokens it began with.", pattern)
    else:
        files = find_files(pattern)
        if made and made["source"] != describe_source(files, data.text_field, tokenizer):
            delete_store(location)
        prepare(files, location, tokenizer, data.text_field)
    digest = open_split(pattern, run, folder).manifest["sha256"]
    require(
        not resumed or resumed["data"][split] == digest,
        f"{pattern} does not hold the data that {run.path} was trained with; set data.{split} to "
        "that data, or start a new run with init_from.",
    )
    return digest


def _looks_like(pattern: str, source: dict[str, Any]) -> bool:
    """Whether the files have the same names and sizes, as they do after a copy or a move."""
    try:
        found = [(path.name, path.stat().st_size) for path in find_files(pattern)]
    except UserError:
        return False
    return found == [(Path(path).name, size) for path, size, _ in source["files"]]


def streams(
    stores: dict[str, TokenStore], holdout: float
) -> tuple[ts.TensorStore, ts.TensorStore | None]:
    train = stores["train"].tokens
    if "eval" in stores:
        return train, stores["eval"].tokens
    if not holdout:
        return train, None
    count = train.shape[0]
    border = count - min(max(round(count * holdout), 2), MOST_HELD_OUT)
    require(border >= 2, f"The data set has only {count} tokens, too few to hold some out.")
    return train[:border], train[border:]
