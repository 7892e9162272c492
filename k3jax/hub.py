"""Models on the Hugging Face hub. Files are fetched, and none of their code is ever run."""

import contextlib
import functools
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from k3jax.errors import UserError, require
from k3jax.files import as_path

log = logging.getLogger(__name__)

_ID = re.compile(r"(hf://)?(?P<name>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>\S+))?")
# What goes with a model's weights. Its code and its licence are only passed on to an export.
COMPANIONS = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "LICENSE*", "*.py"),
    *("tiktoken.model", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
)


def is_id(source: object) -> bool:
    """`owner/name[@revision]` is a path if the folder `owner` is here, unless hf:// leads it."""
    match = _ID.fullmatch(source) if isinstance(source, str) else None
    return bool(match and (match[1] or not os.path.exists(match["owner"])))


def small_files(source: str | os.PathLike[str]) -> Path:
    """The path `source`, or for a hub id, a folder with all but its weights."""
    return Repository(str(source)).folder if is_id(source) else as_path(source)


@contextlib.contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client and its HTTP library have no common error type.
        cause = str(error).strip().partition("\n")[0].rstrip(".")[:200]
        raise UserError(
            f"{problem} ({cause}); check the name, the network and `hf auth login`."
        ) from error


@functools.cache
def _snapshot(name: str, revision: str | None) -> Path:
    """Cached, so that one process sees one commit."""
    import huggingface_hub.utils  # Only now, since it is slow to import.

    class NoBar(huggingface_hub.utils.tqdm):
        def __init__(self, *arguments: Any, **options: Any):
            super().__init__(*arguments, **options | {"disable": True})

    patterns = [*COMPANIONS, "model.safetensors.index.json"]
    with _explained(f"There is no folder {name}, and the hub gave no such model"):
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, tqdm_class=NoBar
            )
        )


class Repository:
    """One commit of a model. `folder` is its place in the hub's cache on this machine."""

    def __init__(self, source: str):
        match = _ID.fullmatch(source)
        assert match
        self.name = match["name"]
        self.folder = _snapshot(self.name, match["revision"])

    def _url(self, file: str) -> str:
        import huggingface_hub

        return huggingface_hub.hf_hub_url(self.name, file, revision=self.folder.name)

    def size(self, file: str) -> int | None:
        """None if there is no such file."""
        import huggingface_hub.errors

        with _explained(f"{file} of {self.name} cannot be fetched"):
            try:
                return huggingface_hub.get_hf_file_metadata(self._url(file)).size
            except huggingface_hub.errors.HfHubHTTPError as error:
                if error.response.status_code == 404:
                    return None
                raise

    def read(self, file: str, start: int, stop: int) -> bytes:
        """A range of bytes, which is not cached."""
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
        with (
            _explained(f"{file} of {self.name} cannot be fetched"),
            http_stream_backoff("GET", self._url(file), headers=headers) as response,
        ):
            hf_raise_for_status(response)
            if response.status_code == 206:
                return response.read()
            # A mirror that knows no ranges sends the file from its start.
            data, seen = bytearray(), 0
            for chunk in response.iter_bytes():
                data += chunk[max(start - seen, 0) : stop - seen]
                if (seen := seen + len(chunk)) >= stop:
                    break
            return bytes(data)

    def download(self, sizes: dict[str, int]) -> None:
        """Brings these files into `folder`. An interrupted download keeps the finished ones."""
        import huggingface_hub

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
        with _explained(f"{self.name} could not be downloaded"):
            huggingface_hub.snapshot_download(
                self.name, revision=self.folder.name, allow_patterns=missing
            )
