"""Finds the files that a path or a glob names."""

import glob
from pathlib import Path

from k3jax.errors import require

SAMPLE = "sample:shakespeare"
_CORPUS = Path(__file__).parent / "corpus"
_IN_FOLDERS = (".txt", ".txt.gz", ".jsonl", ".jsonl.gz", ".ndjson", ".json.gz", ".parquet")


def find_files(pattern: str) -> list[Path]:
    """Takes a file, a folder of data files, a glob or `SAMPLE`. The order is always the same."""
    require(
        "://" not in pattern,
        f"{pattern} is not a token store, and raw files must be local; copy them here, or run "
        "`k3jax prepare` first.",
    )
    path = _CORPUS if pattern == SAMPLE else Path(pattern).expanduser()
    if path.is_dir():
        visible = (p for p in path.rglob("*") if "/." not in f"/{p.relative_to(path).as_posix()}")
        found = [p for p in visible if p.name.lower().endswith(_IN_FOLDERS)]
        require(
            found, f"{pattern} holds no .txt, .jsonl or .parquet file; name its files by a glob."
        )
    elif path.exists():  # Before globbing, since a real name may hold brackets.
        found = [path]
    else:
        found = [Path(name) for name in glob.glob(str(path), recursive=True)]
    files = sorted(p.absolute() for p in found if p.is_file())
    require(files, f"No file matches {pattern}; check the path, from {Path.cwd()}.")
    return files
