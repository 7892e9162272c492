"""Tokenizes a large corpus into parts, which outlast a kill and which several jobs can share.

A part is a run of whole files. Its ids are saved a segment at a time, in a folder that is named
after its files and the options, so a part is never taken for that of other data. Whichever job
finds every part finished joins them into the store, and deletes them.
"""

import contextlib
import functools
import hashlib
import io
import itertools
import json
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import numpy as np
import tensorstore as ts
from tqdm.auto import tqdm

from k3jax.data.images import ImageFile
from k3jax.data.prepare import log_notes, make_store, write_encoded
from k3jax.data.provenance import Source, check_unchanged, file_contents, files_of, with_contents
from k3jax.data.remote import local_copies, with_urls
from k3jax.data.store import delete_store, read_manifest, reserve, storage_errors
from k3jax.data.tally import Tally
from k3jax.data.tokenizing import Batch, Encoded, encode_batch, read_batches
from k3jax.data.workers import in_order, in_order_by_files, with_tokenizer, worker_pool
from k3jax.errors import UserError, require
from k3jax.files import LOCK, as_path, is_remote, json_bytes
from k3jax.locks import locked
from k3jax.text.tokenizer import Tokenizer

PART_BYTES = 2**25  # A part ends with the first file that fills it.
SEGMENT_BYTES = 2**24  # Of ids and images. A kill loses at most this much of a reader's work.
FOLDER, DONE = "parts", "done.json"
_FED_BY_A_READER = 6  # Reading JSON is about this much faster than tokenizing it.

type Encoder = Callable[[Iterable[Batch]], Iterator[Encoded]]


class Share(NamedTuple):
    """This job is number `job`, from 0, of the `jobs` that were given the same command."""

    job: int
    jobs: int


class _Part:
    def __init__(self, parts: ts.KvStore, source: Source):
        """`source` has only this part's files."""
        self.source = source
        self._folder = parts / f"{_digest(source)}/"

    def summary(self) -> dict[str, Any] | None:
        """None until it is finished."""
        found = self._folder.read(DONE).result()
        return json.loads(found.value) if found.state == "value" else None

    def _segments(self) -> list[int]:
        """Each is named by how many of the part's batches it brings to an end."""
        return sorted(int(name) for name in self._folder.list().result() if name.isdigit())

    def save(self, encode: Encoder, tokenizer: Tokenizer) -> Iterator[int]:
        """Yields each segment's tokens. Batches that were saved before a kill are only read."""
        tally, segments = Tally(), self._segments()
        done = max(segments, default=0)
        with local_copies(self.source["files"]) as files, ThreadPoolExecutor(1) as beside:
            here = self.source | {"files": files}
            contents = beside.submit(file_contents, here)  # Afterwards, it would leave cores idle.
            batches = read_batches(files_of(here), here, tokenizer, tally)
            for run in _in_segments(encode(itertools.islice(batches, done, None))):
                segments.append(done := done + len(run))
                self._folder.write(str(done), _pack(run)).result()
                yield sum(len(each.ids) for each in run)
            summary = {"segments": segments, "contents": contents.result(), "tally": _rows(tally)}
            check_unchanged(here)
        self._folder.write(DONE, json_bytes(summary)).result()

    def read(self, segment: int) -> Encoded:
        try:
            return _unpack(self._folder.read(str(segment)).result().value)
        except (EOFError, zipfile.BadZipFile):
            raise UserError(
                f"{self._folder.url}{segment} is damaged or missing; delete the folder that held "
                "it, and run the command again."
            ) from None


def _rows(tally: Tally) -> list[Any]:
    rows = tally.to_json()
    return [(x, count, list(map(with_urls, places)), most) for x, count, places, most in rows]


def _in_segments(batches: Iterable[Encoded]) -> Iterator[list[Encoded]]:
    run, size = [], 0
    for each in batches:
        run.append(each)
        size += each.ids.nbytes + sum(len(image.data) for image in each.images)
        if size >= SEGMENT_BYTES:
            yield run
            run, size = [], 0
    if run:
        yield run


def _pack(run: list[Encoded]) -> bytes:
    """A zip archive, which has checksums."""
    tally, images = Tally(), [image for each in run for image in each.images]
    for each in run:
        tally.update(each.tally)
    facts = {
        "lengths": [length for each in run for length in each.lengths],
        "thinking": sum(each.thinking for each in run),
        "sizes": [image.size for image in images],
        "tally": _rows(tally),
    }
    with io.BytesIO() as data:
        with zipfile.ZipFile(data, "w") as archive:
            archive.writestr("facts", json.dumps(facts))
            archive.writestr("ids", b"".join(each.ids.data for each in run))
            for number, image in enumerate(images):
                archive.writestr(str(number), image.data)
        return data.getvalue()


def _unpack(data: bytes) -> Encoded:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        facts, ids = json.loads(archive.read("facts")), archive.read("ids")
        images = [ImageFile(archive.read(str(n)), tuple(x)) for n, x in enumerate(facts["sizes"])]
    tally = Tally.from_json(facts["tally"])
    return Encoded(
        np.frombuffer(ids, np.uint32), facts["lengths"], facts["thinking"], images, tally
    )


def _size(source: Source) -> int:
    return sum(size for _, size, _ in source["files"])


def _cut(source: Source, jobs: int) -> Iterator[Source]:
    """Several jobs get at least a few parts each, if there are files enough."""
    most = PART_BYTES if jobs == 1 else min(PART_BYTES, _size(source) // (4 * jobs))
    files, held = [], 0
    for stats in source["files"]:
        files.append(stats)
        if (held := held + stats[1]) >= most:
            yield source | {"files": files}
            files, held = [], 0
    if files:
        yield source | {"files": files}


def prepare_in_parts(
    location: str, source: Source, tokenizer: Tokenizer, tally: Tally, share: Share, processes: int
) -> bool:
    """Takes a source without its `contents`. Returns whether the store is finished."""
    with storage_errors(location):
        folder = reserve(location) / f"{FOLDER}/"
        is_new = not _is_finished(location)
        if is_new:
            parts = [_Part(folder, own) for own in _cut(source, share.jobs)]
            left = [part for part in parts[share.job :: share.jobs] if not part.summary()]
            bar = tqdm(
                desc="Tokenizing", unit=" tokens", unit_scale=True, disable=None, leave=False
            )
            with bar:
                for count in _tokenize(left, tokenizer, processes):
                    bar.update(count)
            if share.jobs > 1:
                folder.write(_marker(share.job, share), _digest(source)).result()
            if not _join(location, parts, source, tokenizer, tally):
                _check_other_jobs(folder, source, share, parts)
                return False
        manifest = read_manifest(location) or {}
        is_same = manifest["source"] | {"contents": None} == source | {"contents": None}
        if (is_new and is_same) or any(is_remote(name) for name, *_ in source["files"]):
            require(
                is_same,
                f"{location} already holds a token store, made from other files or versions of "
                "them, or with other options; delete it, or use a new folder.",
            )
            log_notes(manifest["notes"])
        else:  # Which refuses a store of other files.
            make_store(location, with_contents(source), tokenizer, tally)
    delete_parts(location)
    return True


def delete_parts(location: str) -> None:
    with storage_errors(location):
        (reserve(location) / f"{FOLDER}/").delete_range(ts.KvStore.KeyRange()).result()
    if not is_remote(location):  # Its empty folders.
        shutil.rmtree(as_path(location) / FOLDER, ignore_errors=True)


def _check_other_jobs(folder: ts.KvStore, source: Source, share: Share, parts: list[_Part]) -> None:
    """If every job has finished and parts are still missing, no job will ever join them."""
    seen = [folder.read(_marker(job, share)).result().value for job in range(share.jobs)]
    own = _digest(source).encode()
    others = [str(job) for job, digest in enumerate(seen) if digest != own]
    require(
        not (all(seen) and others) or all(part.summary() for part in parts),
        f"This job's part is done, but job(s) {', '.join(others)} of {share.jobs} saw other files, "
        "other versions of them or other options; run those again, as this one was run.",
    )


def _marker(job: int, share: Share) -> str:
    return f"job-{job}-of-{share.jobs}"


def _digest(source: Source) -> str:
    return hashlib.sha256(json_bytes(source)).hexdigest()[:32]


def _is_finished(location: str) -> bool:
    manifest = read_manifest(location)
    return bool(manifest and manifest["complete"])


def _tokenize(parts: list[_Part], tokenizer: Tokenizer, processes: int) -> Iterator[int]:
    """Yields counts of the tokens that it has saved."""
    sizes = [_size(part.source) for part in parts]
    if processes == 1 or not parts:
        for part in parts:
            yield from _save_alone(tokenizer, part)
        return
    with worker_pool(tokenizer, processes) as pool:
        if sum(sizes) >= 2 * min(processes, _FED_BY_A_READER) * max(sizes):
            running = [pool.submit(with_tokenizer, _save_whole, part) for part in parts]
            yield from (each.result() for each in as_completed(running))
            return
        for part in parts:  # They are too few to go round, so this process reads for the others.
            work = functools.partial(with_tokenizer, encode_batch, part.source | {"files": None})
            encode = functools.partial(in_order_by_files, pool, work, ahead=16 * processes)
            yield from part.save(encode, tokenizer)


def _save_alone(tokenizer: Tokenizer, part: _Part) -> Iterator[int]:
    work = functools.partial(encode_batch, tokenizer, part.source)
    return part.save(lambda batches: map(work, batches), tokenizer)


def _save_whole(tokenizer: Tokenizer, part: _Part) -> int:
    return sum(_save_alone(tokenizer, part))


def _join(
    location: str, parts: list[_Part], source: Source, tokenizer: Tokenizer, tally: Tally
) -> bool:
    """Returns False if that is left to another job."""
    summaries = list(itertools.takewhile(bool, (part.summary() for part in parts)))
    if len(summaries) < len(parts):
        return _is_finished(location)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locked(as_path(location) / FOLDER / LOCK, "busy"))
        except UserError:
            return False
        manifest = read_manifest(location) or {}
        if manifest.get("complete"):
            return True
        if "writer" in manifest:  # It held this lock, and so was killed.
            delete_store(location)
        contents, segments = [], []
        for part, summary in zip(parts, filter(None, summaries), strict=True):
            contents += summary["contents"]
            segments += [(part, segment) for segment in summary["segments"]]
            tally.update(Tally.from_json(summary["tally"]))
        reader = held.enter_context(ThreadPoolExecutor(1))
        encoded = in_order(reader, lambda pair: pair[0].read(pair[1]), segments, ahead=2)
        write_encoded(location, source | {"contents": contents}, tokenizer, encoded, tally)
    return True
