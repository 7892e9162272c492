"""Finds the files that a path or a glob names."""

import atexit
import functools
import glob
import shutil
import tempfile
from pathlib import Path

from k3jax.data import synthetic
from k3jax.errors import require
from k3jax.files import is_remote

SAMPLE = "sample:shakespeare"
SAMPLES = (SAMPLE, "sample:chat", "sample:chat_held_out")
_CORPUS = Path(__file__).parent / "corpus"
_IN_FOLDERS = (".txt", ".txt.gz", ".jsonl", ".jsonl.gz", ".ndjson", ".json.gz", ".parquet")
_IN_RUNS = (
    *("run.json", "metrics.jsonl", "train.log", "groups.jsonl", "scripted.jsonl"),
    *("checkpoints", "tensorboard", "tokenizer", "tokens", "frozen", "origin"),
)


def _is_manifest(path: Path) -> bool:
    return path.is_file() and b'"format_version"' in path.read_bytes()


def _is_ours(path: Path) -> bool:
    """Whether k3jax wrote this file. A run folder or a token store may lie among the data."""
    return any(
        _is_manifest(part.parent / "store.json")
        or (part.name in _IN_RUNS and _is_manifest(part.parent / "run.json"))
        for part in (path, *path.parents)
    )


@functools.cache
def _sample(name: str) -> Path:
    if name == SAMPLE:
        return _CORPUS
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (folder / "synthetic.jsonl").write_text(synthetic.json_lines(name.endswith("held_out")))
    return folder


def find_files(pattern: str) -> list[Path]:
    """Takes a file, a folder of data files, a glob or a sample. The order is always the same."""
    require(
        not is_remote(pattern),
        f"{pattern} is not a token store, and raw files must be local; copy them here, or run "
        "`k3jax prepare` first.",
    )
    path = _sample(pattern) if pattern in SAMPLES else Path(pattern).expanduser()
    if path.is_dir():
        visible = (p for p in path.rglob("*") if "/." not in f"/{p.relative_to(path).as_posix()}")
        found = [p for p in visible if p.name.lower().endswith(_IN_FOLDERS) and not _is_ours(p)]
        require(
            found, f"{pattern} holds no .txt, .jsonl or .parquet file; name its files by a glob."
        )
    elif path.exists():  # Before globbing, since a real name may hold brackets.
        found = [path]
    else:
        found = [p for p in map(Path, glob.glob(str(path), recursive=True)) if not _is_ours(p)]
    files = sorted(p.absolute() for p in found if p.is_file())
    require(files, f"No file matches {pattern}; check the path, from {Path.cwd()}.")
    return files
