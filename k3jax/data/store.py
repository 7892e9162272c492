"""The token store: one array of ids in TensorStore, with its tokenizer. See docs/formats.md."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from k3jax.errors import UserError, require
from k3jax.files import check_version, json_bytes, parse_json
from k3jax.text.tokenizer import CONFIG_FILE, RANKS_FILE, Tokenizer, parse_tokenizer

FORMAT_VERSION = 1
MANIFEST = "store.json"
FILE_TOKENS = 2**23  # Written at once, as one file.
READ_TOKENS = 2**13  # The least that a read fetches.


@dataclasses.dataclass(frozen=True)
class TokenStore:
    tokens: ts.TensorStore  # [N]: each document, followed by [EOS].
    tokenizer: Tokenizer
    manifest: dict[str, Any]


def _folder(location: str) -> ts.KvStore:
    if "://" in location:
        require(
            location.startswith("gs://"), f"{location} must be a local path or start with gs://."
        )
        return ts.KvStore.open(location.rstrip("/") + "/").result()
    path = Path(location).expanduser().resolve()
    return ts.KvStore.open({"driver": "file", "path": f"{path}/"}).result()


@contextlib.contextmanager
def storage_errors(location: str) -> Iterator[None]:
    """TensorStore reports a refused request or a damaged file as a ValueError, at great length."""
    try:
        yield
    except UserError:
        raise
    except ValueError as error:
        cause = str(error).partition(" [")[0]
        raise UserError(f"The token store {location} cannot be used: {cause}") from error


def read_manifest(location: str) -> dict[str, Any] | None:
    """None if there is no store here. An unfinished one has `complete` false."""
    if "://" not in location and not Path(location).expanduser().is_dir():
        return None
    with storage_errors(location):
        result = _folder(location).read(MANIFEST).result()
    if result.state != "value":
        return None
    manifest = parse_json(result.value, f"{location}/{MANIFEST}")
    check_version(manifest, FORMAT_VERSION, f"{location}/{MANIFEST}")
    return manifest


def open_store(location: str) -> TokenStore:
    manifest = read_manifest(location)
    if not (manifest and manifest["complete"]):
        raise UserError(f"{location} is not a finished token store; run `k3jax prepare` again.")
    with storage_errors(location):
        folder = _folder(location)
        ranks, config = (folder.read(name).result().value for name in (RANKS_FILE, CONFIG_FILE))
        spec = {
            "driver": "zarr3",
            "fill_missing_data_reads": False,
        }  # A lost file is no run of zeros.
        tokens = ts.open(spec, kvstore=folder / "tokens/", read=True).result()
    return TokenStore(tokens, parse_tokenizer(ranks, config, f"{location}/{RANKS_FILE}"), manifest)


def delete_store(location: str) -> None:
    """It is marked as unfinished first, so that a half-deleted one never opens."""
    with storage_errors(location):
        folder = _folder(location)
        manifest = {"format_version": FORMAT_VERSION, "complete": False, "source": None}
        folder.write(MANIFEST, json_bytes(manifest)).result()
        (folder / "tokens/").delete_range(ts.KvStore.KeyRange()).result()


def _regroup(arrays: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Yields the same values in arrays of `size`, and then the rest."""
    held, count = [], 0
    for array in arrays:
        held.append(array)
        count += len(array)
        if count >= size:
            *whole, rest = np.split(np.concatenate(held), range(size, count + 1, size))
            yield from whole
            held, count = [rest], len(rest)
    if count:
        yield np.concatenate(held)


def write_store(
    location: str, ids: Iterable[np.ndarray], tokenizer: Tokenizer, source: dict[str, Any]
) -> None:
    """Writes to an empty folder, or over an unfinished store. It opens only once it is whole."""
    manifest = {"format_version": FORMAT_VERSION, "complete": False, "source": source}
    dtype = np.dtype(np.uint16 if tokenizer.vocab_size <= 2**16 else np.uint32)
    with storage_errors(location):
        folder = _folder(location)
        require(
            read_manifest(location) or not folder.list().result(),
            f"{location} holds other files; write the token store to a new folder.",
        )
        folder.write(MANIFEST, json_bytes(manifest)).result()
        for name, contents in tokenizer.to_files().items():
            folder.write(name, contents).result()
        array = ts.open(
            {"driver": "zarr3", "store_data_equal_to_fill_value": True},
            kvstore=folder / "tokens/",
            create=True,
            delete_existing=True,
            dtype=ts.dtype(dtype),
            shape=[0],
            chunk_layout=ts.ChunkLayout(
                write_chunk_shape=[FILE_TOKENS], read_chunk_shape=[READ_TOKENS]
            ),
            codec=ts.CodecSpec({"driver": "zarr3", "codecs": ["zstd", "crc32c"]}),
        ).result()
        count, documents, digest = 0, 0, hashlib.sha256()
        for block in _regroup((piece.astype(dtype) for piece in ids), FILE_TOKENS):
            array = array.resize(exclusive_max=[count + len(block)]).result()
            array[count:].write(block).result()
            count += len(block)
            documents += int(np.count_nonzero(block == tokenizer.eos_id))
            digest.update(block)
        totals = {"tokens": count, "documents": documents, "sha256": digest.hexdigest()}
        folder.write(MANIFEST, json_bytes(manifest | totals | {"complete": True})).result()
