"""The token store: one array of ids in TensorStore, with its tokenizer. See docs/formats.md."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from k3jax.data.claim import MANIFEST, Claim, claimed
from k3jax.data.images import ImageSpool, StoredImages
from k3jax.errors import UserError, require
from k3jax.files import LOCK, check_bucket, check_version, is_remote, json_bytes, parse_json
from k3jax.text.tokenizer import FILES, RANKS_FILE, Tokenizer, parse_tokenizer

FORMAT_VERSION = 1
VERSION_WITH_IMAGES = 2  # So that a release which would pass over them refuses the store.
LATEST_VERSION = 3  # Likewise, for a store with preferences or with a tokenizer.json.
FILE_TOKENS = 2**23  # Written at once, as one file.
READ_TOKENS = 2**13  # The least that a read fetches.
_UNFINISHED = {"format_version": FORMAT_VERSION, "complete": False, "source": None}
TRAINED = np.uint32(2**31)  # In a conversation, the bit that marks an id as the assistant's.


@dataclasses.dataclass(frozen=True)
class TokenStore:
    tokens: ts.TensorStore  # [N]: each document, followed by [EOS], or else each conversation.
    ends: ts.TensorStore | None  # Where each conversation ends. None for documents.
    tokenizer: Tokenizer
    manifest: dict[str, Any]
    images: StoredImages | None = None

    @property
    def has_pairs(self) -> bool:
        """Whether its conversations are by turns a chosen one, and the rejected one beside it."""
        return "preferences" in self.manifest.get("source", ())


def _folder(location: str) -> ts.KvStore:
    if is_remote(location):
        check_bucket(location)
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
    if not is_remote(location) and not Path(location).expanduser().is_dir():
        return None
    with storage_errors(location):
        result = _folder(location).read(MANIFEST).result()
    if result.state != "value":
        return None
    manifest = parse_json(result.value, f"{location}/{MANIFEST}")
    check_version(manifest, LATEST_VERSION, f"{location}/{MANIFEST}")
    return manifest


def open_store(location: str) -> TokenStore:
    manifest = read_manifest(location)
    if not (manifest and manifest["complete"]):
        raise UserError(f"{location} is not a finished token store; run `k3jax prepare` again.")
    with storage_errors(location):
        folder = _folder(location)
        files = {name: folder.read(name).result().value for name in FILES}
        tokens = _open_array(folder / "tokens/")
        ends = _open_array(folder / "ends/") if "conversations" in manifest else None
        images = None
        if "images" in manifest:
            table = _open_array(folder / "image_table/").read().result()
            images = StoredImages(
                table.reshape(manifest["images"], -1), _open_array(folder / "images/")
            )
    tokenizer = parse_tokenizer(files, f"{location}/{RANKS_FILE}")
    return TokenStore(tokens, ends, tokenizer, manifest, images)


def _open_array(place: ts.KvStore) -> ts.TensorStore:
    spec = {"driver": "zarr3", "fill_missing_data_reads": False}  # A lost file is no run of zeros.
    return ts.open(spec, kvstore=place, read=True).result()


def read_tokens(stream: ts.TensorStore, start: int, stop: int) -> np.ndarray:
    return read_spans(stream, np.array([[start, stop]]))[0]


def read_spans(stream: ts.TensorStore, spans: np.ndarray) -> list[np.ndarray]:
    """The tokens from each start to its stop, fetched all at once."""
    with storage_errors(stream.kvstore.url if stream.kvstore else "in memory"):
        reads = [stream[start:stop].read() for start, stop in spans.tolist()]
        return [read.result() for read in reads]


def delete_store(location: str) -> None:
    """For a store in a run folder, which has one writer already, so any claim on it is stale.

    It is marked as unfinished first, so that a half-deleted one never opens.
    """
    with storage_errors(location):
        folder = _folder(location)
        folder.write(MANIFEST, json_bytes(_UNFINISHED)).result()
        for name in ("tokens/", "ends/", "images/", "image_table/"):
            (folder / name).delete_range(ts.KvStore.KeyRange()).result()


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


def _write_array(
    place: ts.KvStore, pieces: Iterable[np.ndarray], dtype: Any, claim: Claim
) -> Iterator[np.ndarray]:
    """Writes the pieces end to end, and yields each block once it is stored."""
    claim.check()
    array = ts.open(
        {"driver": "zarr3", "store_data_equal_to_fill_value": True},
        kvstore=place,
        create=True,
        delete_existing=True,
        dtype=ts.dtype(np.dtype(dtype)),
        shape=[0],
        chunk_layout=ts.ChunkLayout(
            write_chunk_shape=[FILE_TOKENS], read_chunk_shape=[READ_TOKENS]
        ),
        codec=ts.CodecSpec({"driver": "zarr3", "codecs": ["zstd", "crc32c"]}),
    ).result()
    for block in _regroup((piece.astype(dtype) for piece in pieces), FILE_TOKENS):
        claim.check()
        start = array.shape[0]
        array = array.resize(exclusive_max=[start + len(block)]).result()
        array[start:].write(block).result()
        yield block


def _dtype(tokenizer: Tokenizer, conversations: bool) -> Any:
    return np.uint16 if tokenizer.vocab_size <= 2**16 and not conversations else np.uint32


def digest_of(
    ids: Iterable[np.ndarray], tokenizer: Tokenizer, conversations: bool, images: ImageSpool
) -> str:
    """The `sha256` that a store of these ids would have."""
    digest, lengths = hashlib.sha256(), []
    for piece in ids:
        digest.update(piece.astype(_dtype(tokenizer, conversations)))
        lengths.append(len(piece))
    if conversations:
        digest.update(np.cumsum(lengths, dtype=np.int64).tobytes())
    for _, blocks, _ in _image_arrays(images):
        for block in blocks:
            digest.update(block)
    return digest.hexdigest()


def _image_arrays(images: ImageSpool | None) -> Iterator[tuple[str, Iterable[np.ndarray], Any]]:
    if images and images.table:
        yield "image_table/", [np.array(images.table, np.int64).ravel()], np.int64
        yield "images/", images.blocks(), np.uint8


def _own_folder(location: str) -> ts.KvStore:
    folder = _folder(location)
    require(
        set(folder.list().result()) <= {LOCK.encode()} or read_manifest(location),
        f"{location} holds other files; write the token store to a new folder.",
    )
    return folder


def reserve(location: str) -> ts.KvStore:
    """Marks an empty folder as an unfinished store, which any process may yet write."""
    folder = _own_folder(location)
    if (found := folder.read(MANIFEST).result()).state != "value":
        folder.write(MANIFEST, json_bytes(_UNFINISHED), if_equal=found.stamp.generation).result()
    return folder


def write_store(
    location: str,
    ids: Iterable[np.ndarray],
    tokenizer: Tokenizer,
    source: dict[str, Any],
    conversations: bool = False,
    findings: Callable[[], dict[str, Any]] = dict,
    images: ImageSpool | None = None,
) -> None:
    """Writes to an empty folder, or over an unfinished store. It opens only once it is whole.

    With `conversations`, each of `ids` is one. `findings` is called after the last of them, and
    gives more for the manifest. By then `images` holds theirs.
    """
    manifest = {"format_version": FORMAT_VERSION, "complete": False, "source": source}
    dtype = _dtype(tokenizer, conversations)
    lengths: list[int] = []

    def measured() -> Iterator[np.ndarray]:
        for piece in ids:
            lengths.append(len(piece))
            yield piece

    with storage_errors(location):
        folder = _own_folder(location)
        with claimed(folder, location, manifest) as claim:
            files = tokenizer.to_files()
            for name in FILES:
                folder.write(name, files.get(name)).result()  # None deletes an earlier attempt's.
            count, documents, digest = 0, 0, hashlib.sha256()
            pieces = measured() if conversations else ids
            for block in _write_array(folder / "tokens/", pieces, dtype, claim):
                count += len(block)
                documents += int(np.count_nonzero(block == tokenizer.eos_id))
                digest.update(block)
            totals: dict[str, Any] = {"tokens": count, "documents": documents}
            if conversations:
                for block in _write_array(folder / "ends/", [np.cumsum(lengths)], np.int64, claim):
                    digest.update(block)
                totals = {"tokens": count, "conversations": len(lengths)}
            for name, blocks, kind in _image_arrays(images):
                for block in _write_array(folder / name, blocks, kind, claim):
                    digest.update(block)
            if images and images.table:
                totals |= {"images": len(images.table), "format_version": VERSION_WITH_IMAGES}
            if "preferences" in source or RANKS_FILE not in files:
                totals["format_version"] = LATEST_VERSION
            totals |= {"sha256": digest.hexdigest(), "complete": True}
            claim.release(manifest | totals | findings())
