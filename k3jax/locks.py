"""Keeps two writers out of one folder, on a disk or in a bucket."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

from k3jax.errors import UserError, require

log = logging.getLogger(__name__)

RENEW_SECONDS = 5
PATIENCE_SECONDS = 30  # A lease that is not renewed for this long is a dead process's.


def locked(path: PurePath, busy: str) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Holds the lock file `path`, or raises `busy` if a live process does.

    It yields a function that raises if the lock has been lost, as one in a bucket can be by a
    process that was frozen for a while. Call it before a write that could harm another's work.
    """
    return _on_disk(path, busy) if isinstance(path, Path) else _in_bucket(path, busy)


@contextlib.contextmanager
def _on_disk(path: Path, busy: str) -> Iterator[Callable[[], None]]:
    """The lock dies with the process."""
    import filelock

    lock = filelock.FileLock(path, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(busy) from None
    try:
        yield lambda: None
    finally:
        lock.release()


class _Lease:
    """An object that holds its owner's token. Each write names the generation that it replaces."""

    def __init__(self, path: PurePath):
        import tensorstore

        self._store = tensorstore.KvStore.open(f"{path.parent}/").result()
        self._path, self._token = path, secrets.token_hex().encode()

    def _result(self, future: Any) -> Any:
        try:
            return future.result()
        except ValueError as error:  # TensorStore's type for every failure.
            cause = str(error).partition(" [")[0][:200]
            raise OSError(
                f"{self._path} cannot be used ({cause}); check its name and your permissions."
            ) from error

    def _read(self) -> Any:
        return self._result(self._store.read(self._path.name))

    def _replace(self, seen: Any, value: bytes | None) -> None:
        self._result(self._store.write(self._path.name, value, if_equal=seen.stamp.generation))

    def take(self) -> bool:
        first = seen = self._read()
        if seen.state == "value":
            log.warning("Waiting up to %d s for %s to be given up.", PATIENCE_SECONDS, self._path)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while seen.state == "value" and time.monotonic() < deadline:
            if seen.stamp.generation != first.stamp.generation:
                return False
            time.sleep(RENEW_SECONDS / 5)
            seen = self._read()
        self._replace(seen, self._token)
        return self.is_held()

    def is_held(self) -> bool:
        return self._read().value == self._token

    def update(self, keep: bool) -> None:
        """Renews or gives up the lease, if it is still ours. After a failure it simply runs out."""
        with contextlib.suppress(OSError):
            if (seen := self._read()).value == self._token:
                self._replace(seen, self._token if keep else None)


@contextlib.contextmanager
def _in_bucket(path: PurePath, busy: str) -> Iterator[Callable[[], None]]:
    """A bucket cannot tell that a process has died, so the holder keeps renewing a lease."""
    lease, done = _Lease(path), threading.Event()
    require(lease.take(), busy)

    def keep_renewing() -> None:
        while not done.wait(RENEW_SECONDS):
            lease.update(keep=True)

    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield lambda: require(lease.is_held(), busy)
    finally:
        done.set()
        renewer.join()
        lease.update(keep=False)
