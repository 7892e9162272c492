"""Models on the Hugging Face hub. Files are fetched, and none of their code is ever run.

Every request has a time-out and is retried. The client's `snapshot_download` and `HfFileSystem` are
not used, since they can wait for ever. The first also takes a failed listing for a whole folder,
and the second returns the wrong bytes from a mirror that knows no ranges.
"""

import concurrent.futures
import contextlib
import fnmatch
import functools
import logging
import os
import re
import shutil
import sys
import time
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from k3jax.errors import UserError, require
from k3jax.files import as_path, is_remote, read_json, write_atomically

log = logging.getLogger(__name__)

_ID = re.compile(r"(hf://)?(?P<name>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>\S+))?")
# What goes with a model's weights. Its code and its licence are only passed on to an export.
COMPANIONS = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "LICENSE*", "*.py"),
    *("tiktoken.model", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    "chat_template.jinja",
)
ADAPTER = "adapter_config.json"
_SMALL_FILES = (*COMPANIONS, "model.safetensors.index.json", ADAPTER, "k3jax.json")
RETRY_SECONDS = (1, 2, 4, 8, 8)  # The waits between attempts, as in the hub's own client.


def is_id(source: object) -> bool:
    """`owner/name[@revision]` is a path if the folder `owner` is here, unless hf:// leads it."""
    match = _ID.fullmatch(source) if isinstance(source, str) else None
    return bool(match and (match[1] or not os.path.exists(match["owner"])))


def small_files(source: str | os.PathLike[str]) -> Path:
    """The path `source`, or for a hub id, a folder with all but its weights."""
    return Repository(str(source)).folder if is_id(source) else as_path(source)


def with_bases(source: str | os.PathLike[str]) -> Iterator[str | os.PathLike[str]]:
    """`source`, and while the last is a PEFT adapter, the model that it names as its base."""
    seen = [small_files(source)]
    yield source
    while holds_adapter(seen[-1]):
        config = read_json(seen[-1] / ADAPTER)
        name, revision = config.get("base_model_name_or_path"), config.get("revision")
        mend = f"set base_model_name_or_path in its {ADAPTER}, or give k3jax.load a base"
        require(
            isinstance(name, str) and (is_id(name) or is_remote(name) or os.path.isdir(name)),
            f"The adapter {source} is for the model {name}, which is not here; {mend}.",
        )
        base = f"{name}@{revision}" if revision and is_id(name) else str(name)
        require(small_files(base) not in seen, f"The adapter {source} is its own base; {mend}.")
        seen.append(small_files(source := base))
        yield source


def holds_adapter(folder: Path) -> bool:
    return (folder / ADAPTER).is_file() and not (folder / "config.json").exists()


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:200] or type(error).__name__


@contextlib.contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The hub's client and its HTTP library have no common error type.
        raise UserError(
            f"{problem} ({_cause(error)}); check the name, the network and `hf auth login`."
        ) from error


def _retried[T](request: Callable[[], T], is_transient: Callable[[Exception], bool]) -> T:
    """For the failures that the hub's client does not retry by itself."""
    for seconds in RETRY_SECONDS:
        try:
            return request()
        except Exception as error:
            if not is_transient(error):
                raise
            log.warning("A read from the hub failed (%s); retrying.", _cause(error))
            time.sleep(seconds)
    return request()


def _look_up(name: str, revision: str) -> tuple[str, list[str]]:
    """The commit that a revision stands for now, and the files in it."""
    facts = _describe(name, revision)
    return facts["sha"], [file["rfilename"] for file in facts["siblings"]]


def list_files(name: str, revision: str) -> tuple[str, dict[str, int | None]]:
    """The same, with the files' sizes, which a mirror may leave out.

    `name` is a model's, or like datasets/owner/name.
    """
    with _explained(f"{name} cannot be listed"):
        facts = _describe(name, urllib.parse.unquote(revision), "?blobs=true")
        return facts["sha"], {file["rfilename"]: file.get("size") for file in facts["siblings"]}


def _repository(name: str) -> dict[str, Any]:
    kind = "dataset" if name.count("/") == 2 else "model"
    return {"repo_id": "/".join(name.split("/")[-2:]), "repo_type": kind}


def file_size(name: str, commit: str, file: str) -> int:
    import huggingface_hub

    with _explained(f"{file} of {name} cannot be fetched"):
        url = huggingface_hub.hf_hub_url(filename=file, revision=commit, **_repository(name))
        size = huggingface_hub.get_hf_file_metadata(url, retry_on_errors=True).size
        if size is None:
            raise ValueError("the hub does not say how large it is")
        return size


def fetch_file(name: str, commit: str, file: str, folder: Path) -> None:
    """Into `folder`, and not into the cache. `name` is as for `list_files`."""
    _download(name, commit, [file], quiet=True, local_dir=folder)


def _describe(name: str, revision: str, query: str = "") -> dict[str, Any]:
    from huggingface_hub import constants, utils  # Only now, since it is slow to import.

    httpx, place = utils.httpx, name if name.count("/") == 2 else f"models/{name}"
    response = utils.http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/{place}/revision/{urllib.parse.quote(revision, safe='')}{query}",
        headers=utils.build_hf_headers(),
        timeout=constants.HF_HUB_ETAG_TIMEOUT,
        # Not a failure to connect: with no network, the cache or the error should come at once.
        retry_on_exceptions=(httpx.ReadTimeout, httpx.ReadError, httpx.RemoteProtocolError),
    )
    utils.hf_raise_for_status(response)
    facts = response.json()
    if not re.fullmatch("[0-9a-f]{40}", facts["sha"]):
        raise ValueError("its answer names no commit")
    return facts


def _agree(key: str, value: str) -> str:
    """The value of whichever process of the job gave one first.

    It goes through the coordinator's key-value store and is no collective, since some callers
    run on the first process alone. Reading a tokenizer must not import JAX.
    """
    distributed = sys.modules.get("jax._src.distributed")
    client = distributed and distributed.global_state.client
    if not client:
        return value
    with contextlib.suppress(RuntimeError):  # The key is taken.
        client.key_value_set(f"k3jax/hub/{key}", value)
    return client.blocking_key_value_get(f"k3jax/hub/{key}", 60_000)


def _download(name: str, commit: str, files: list[str], quiet: bool = False, **place: Any) -> None:
    """Brings files into the hub's cache. Those that are there already cost no request."""
    import huggingface_hub.errors
    import huggingface_hub.utils

    class Bar(huggingface_hub.utils.tqdm):
        def __init__(self, *arguments: Any, **options: Any):
            super().__init__(*arguments, **options | ({"disable": True} if quiet else {}))

    def is_server_error(error: Exception) -> bool:
        is_answer = isinstance(error, huggingface_hub.errors.HfHubHTTPError)
        return is_answer and error.response.status_code >= 500  # type: ignore[attr-defined]

    def download(file: str) -> None:
        with _explained(f"{file} of {name} cannot be fetched"):
            _retried(
                lambda: huggingface_hub.hf_hub_download(
                    filename=file, revision=commit, tqdm_class=Bar, **_repository(name), **place
                ),
                is_server_error,
            )

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(download, files))


@functools.cache
def _snapshot(name: str, revision: str) -> tuple[Path, list[str]]:
    """The cache's folder for one commit, with its small files, and the names of all its files.

    A process asks only once.
    """
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--")).expanduser()
    reference = cache / "refs" / revision
    try:
        latest, files = _look_up(name, revision)
    except Exception as error:
        commit = reference.read_text().strip() if reference.is_file() else revision
        folder = cache / "snapshots" / commit
        _check_cached(name, folder, error)
        return folder, os.listdir(folder)
    with _explained(f"{name} cannot be fetched"):
        commit = _agree(f"{name}@{revision}", latest)
        if commit != latest:
            _, files = _look_up(name, commit)
    small = [x for x in files if "/" not in x and any(fnmatch.fnmatch(x, y) for y in _SMALL_FILES)]
    _download(name, commit, small, quiet=True)
    folder = cache / "snapshots" / commit
    with contextlib.suppress(OSError):  # The cache may be read-only, or shared with another host.
        _whole_mark(folder).touch()
        if commit != revision:
            reference.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(reference, commit.encode())
    return folder, files


def _whole_mark(snapshot: Path) -> Path:
    """Says that every small file is there. Other programs cache only those that they need."""
    return snapshot.parents[1] / f".k3jax-{snapshot.name}"


def _check_cached(name: str, snapshot: Path, failure: Exception) -> None:
    """It stands in for the hub, unless a file that was never fetched could pass for absent."""
    from huggingface_hub import constants, errors

    if not snapshot.is_dir():
        not_found = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
        answer = "no such model" if isinstance(failure, not_found) else "no answer"
        with _explained(f"There is no folder {name}, and the hub gave {answer}"):
            raise failure
    if not constants.HF_HUB_OFFLINE:
        problem = f"The hub gave no answer about {name} ({_cause(failure)})"
        require(
            _whole_mark(snapshot).exists(),
            f"{problem}, and the cache may have only a part of it; try again, or set "
            "HF_HUB_OFFLINE=1 to take the cache as it is.",
        )
        log.warning("%s, so commit %s comes from the cache.", problem, snapshot.name)


class Repository:
    """One commit of a model, the same for all processes. `folder` is its place in the cache."""

    def __init__(self, source: str):
        match = _ID.fullmatch(source)
        assert match
        self.name, revision = match["name"], match["revision"] or "main"
        self.folder, self.files = _snapshot(self.name, revision)
        self.commit = self.folder.name
        # This one may have come from the cache, or been looked up before the hosts connected.
        agreed = _agree(f"{self.name}@{revision}", self.commit)
        require(
            agreed == self.commit,
            f"{source} is commit {self.commit} here, but {agreed} on another host; name one, as "
            f"in {self.name}@{agreed}.",
        )

    def _url(self, file: str) -> str:
        import huggingface_hub

        return huggingface_hub.hf_hub_url(self.name, file, revision=self.commit)

    def size(self, file: str) -> int | None:
        """None if the hub says that there is no such file."""
        import huggingface_hub.errors

        try:
            return file_size(self.name, self.commit, file)
        except UserError as error:
            cause = error.__cause__
            is_answer = isinstance(cause, huggingface_hub.errors.HfHubHTTPError)
            if is_answer and cause.response.status_code == 404:  # type: ignore[union-attr]
                return None
            raise

    def read(self, file: str, start: int, stop: int) -> bytes:
        """A range of bytes, which is not cached."""
        from huggingface_hub.utils import httpx

        with _explained(f"{file} of {self.name} cannot be fetched"):
            return _retried(
                lambda: self._read_once(file, start, stop),
                lambda error: isinstance(error, httpx.TransportError | EOFError),
            )

    def _read_once(self, file: str, start: int, stop: int) -> bytes:
        from huggingface_hub import constants, utils

        with utils.http_stream_backoff(
            "GET",
            self._url(file),
            headers=utils.build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            retry_on_exceptions=(),  # It would retry only those that come before the body.
        ) as response:
            utils.hf_raise_for_status(response)
            data, seen = bytearray(), 0
            if response.status_code == 206:
                data += response.read()
            else:  # A mirror that knows no ranges sends the file from its start.
                for chunk in response.iter_bytes():
                    data += chunk[max(start - seen, 0) : stop - seen]
                    if (seen := seen + len(chunk)) >= stop:
                        break
        if len(data) != stop - start:
            raise EOFError(f"{len(data):,} bytes came, not {stop - start:,}")
        return bytes(data)

    def download(self, sizes: dict[str, int]) -> None:
        """Brings these files into `folder`. An interrupted download keeps the finished ones."""
        missing = [file for file in sizes if not (self.folder / file).exists()]
        if not missing:
            return
        needed, free = sum(sizes[file] for file in missing), shutil.disk_usage(self.folder).free
        amount = f"{needed / 1e9:,.2f} GB" if needed >= 1e8 else f"{needed / 1e6:.1f} MB"
        require(
            needed < free,
            f"{self.name} needs {amount} more, but {self.folder.parents[2]} has {free / 1e9:,.1f} "
            "GB free; set HF_HOME to a larger disk, or load a copy in gs://.",
        )
        log.warning("Downloading %s of %s, in %d file(s).", amount, self.name, len(missing))
        _download(self.name, self.commit, missing)
