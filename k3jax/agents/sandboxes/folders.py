"""The temporary folders that local sandboxes live in."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

NOBODY = 65534  # Whom root's sandboxes run as.
_PREFIX = "k3jax-sandboxes-"
_LOCKED_WITHIN_SECONDS = 60


def hand_over(*paths: Path | int) -> None:
    """Gives files to the user that sandboxes run as."""
    for path in paths if os.geteuid() == 0 else ():
        os.chown(path, NOBODY, NOBODY)


def new_folder(parent: Path | None, prefix: str = "") -> Path:
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    hand_over(folder)
    return folder


def delete(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):  # Locked or very deep folders. Neither program follows links.
        subprocess.run(["chmod", "-R", "u+rwX", folder], capture_output=True, check=False)
        subprocess.run(["rm", "-rf", folder], capture_output=True, check=False)


def claim_root() -> tuple[Path, int]:
    """A new folder, and a lock that dies with this process. Those of dead ones are deleted."""
    for other in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            found = other.lstat()
            is_ours = found.st_uid == (os.geteuid() or NOBODY)
            if is_ours and found.st_mtime < time.time() - _LOCKED_WITHIN_SECONDS:
                release_root(other, _lock(other))
    root = new_folder(None, _PREFIX)
    return root, _lock(root)


def release_root(root: Path, lock: int) -> None:
    delete(root)
    os.close(lock)


def _lock(folder: Path) -> int:
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(lock)
        raise
    return lock
