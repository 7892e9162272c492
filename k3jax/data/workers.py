"""Processes that each hold the tokenizer, and that end when their parent does."""

import collections
import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from k3jax.errors import UserError
from k3jax.text.tokenizer import Tokenizer, parse_tokenizer

_tokenizers: list[Tokenizer] = []  # In a worker, its own.


@contextlib.contextmanager
def worker_pool(tokenizer: Tokenizer, count: int) -> Iterator[Executor]:
    context, others = multiprocessing.get_context("spawn"), set(multiprocessing.active_children())
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(count, context, _start, (tokenizer.to_files(), folder)) as pool,
    ):
        try:
            yield pool
        except BrokenExecutor:
            raise UserError(
                "A tokenizing process was killed, perhaps for lack of memory; run the command "
                "again, with fewer --processes."
            ) from None
        except BaseException:  # The pool would wait for all the work that it was given.
            for worker in set(multiprocessing.active_children()) - others:
                worker.terminate()
            raise


def with_tokenizer[T](function: Callable[..., T], *arguments: Any) -> T:
    """For a worker to run."""
    return function(_tokenizers[0], *arguments)


def in_order[T, U](
    pool: Executor, function: Callable[[T], U], items: Iterable[T], ahead: int
) -> Iterator[U]:
    """A pool's own `map` would read all of the input at once."""
    pending: collections.deque[Future[U]] = collections.deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) >= ahead:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def in_order_by_files[T, U](
    pool: Executor, function: Callable[[T], U], items: Iterable[T], ahead: int
) -> Iterator[U]:
    """The same for large results. Workers share one pipe, and if one of them died in the middle of
    a long message, the parent would wait for its end for ever."""
    for path in in_order(pool, functools.partial(_to_file, function), items, ahead):
        yield pickle.loads(path.read_bytes())
        path.unlink()


def _to_file(function: Callable[[Any], Any], item: Any) -> Path:
    with tempfile.NamedTemporaryFile(delete=False) as file:
        pickle.dump(function(item), file)
    return Path(file.name)


def _start(files: dict[str, bytes], folder: str) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    tempfile.tempdir = folder  # Which the parent deletes, however this process ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report.
    threading.Thread(target=end_with_parent, daemon=True).start()
    _tokenizers.append(parse_tokenizer(files, "the tokenizer"))
