"""`k3jax prepare`."""

import argparse
import contextlib
import os
import re
import shlex
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from k3jax.data.kinds import holds_anything
from k3jax.data.parts import Share, delete_parts, prepare_in_parts
from k3jax.data.prepare import make_store, make_tokenizer
from k3jax.data.provenance import outline_source, stats_of, with_contents
from k3jax.data.remote import find_remote, local_copies
from k3jax.data.sources import REPEATED, find_files
from k3jax.data.store import read_manifest
from k3jax.data.tally import Tally
from k3jax.errors import require
from k3jax.files import is_remote

SMALL_BYTES = 2**22  # Less is tokenized before processes could start.
BPE_BYTES = 2**29  # Of remote files, more than the text that a new BPE learns from.


def _share(text: str | None) -> Share:
    match = re.fullmatch(r"(\d+)/(\d+)", text or "0/1")
    require(
        match and int(match[1]) < int(match[2]),
        f"--part must be like 3/16, where the first number is from 0 to 15, not {text}.",
    )
    assert match
    return Share(int(match[1]), int(match[2]))


def _cores() -> int:
    """Those that a scheduler has given this job, where the system can say."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _find(options: argparse.Namespace, tally: Tally) -> list[list[Any]]:
    """Each file's name, size and version."""
    found: dict[object, list[Any]] = {}
    for pattern in options.inputs:
        if is_remote(pattern):
            files = find_remote(pattern, tally)
        else:
            paths = find_files(pattern, options.text_field, options.encoding, tally)
            files = list(map(stats_of, paths))
        for stats in files:
            name = stats[0] if is_remote(stats[0]) else Path(stats[0])
            if found.setdefault(name if is_remote(name) else name.resolve(), stats) is not stats:
                tally.add(REPEATED, name)
    return list(found.values())


@contextlib.contextmanager
def _leading(files: list[list[Any]], options: argparse.Namespace) -> Iterator[list[Path]]:
    """Local files, which say whether these are conversations, and which a new BPE learns from.

    Of remote files, only as many are copied as that takes.
    """
    if not any(is_remote(name) for name, *_ in files):
        yield [Path(name) for name, *_ in files]
        return
    paths, has_data, missing = [], False, BPE_BYTES if options.tokenizer == "bpe" else 0
    with contextlib.ExitStack() as held:
        for stats in files:
            [(name, size, _)] = held.enter_context(local_copies([stats]))
            paths.append(Path(name))
            has_data = has_data or holds_anything(paths[-1], options.text_field, options.encoding)
            if (missing := missing - size) <= 0 and has_data:
                break
        yield paths


def run(options: argparse.Namespace) -> None:
    # A scheduler's signal would otherwise leave the copies of remote files behind.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        _prepare(options)
    finally:
        signal.signal(signal.SIGTERM, before)


def _prepare(options: argparse.Namespace) -> None:
    share = _share(options.part)
    require(options.processes is None or options.processes > 0, "--processes must be 1 or more.")
    require(
        options.vocab_size is None or options.tokenizer == "bpe",
        "--vocab_size is the size of a new BPE; add --tokenizer=bpe, or leave it out.",
    )
    vocab_size = 4096 if options.vocab_size is None else options.vocab_size
    field, encoding, tally = options.text_field, options.encoding, Tally()
    files = _find(options, tally)
    is_local = not any(is_remote(name) for name, *_ in files)
    with _leading(files, options) as paths:
        tokenizer = make_tokenizer(options.tokenizer, vocab_size, [(paths, field)], encoding)
        reading = (not options.nothinking, encoding, options.preferences)
        source = outline_source(paths, field, tokenizer, *reading) | {"files": files}
    if is_local and share.jobs == 1 and sum(size for _, size, _ in files) < SMALL_BYTES:
        make_store(options.output, with_contents(source), tokenizer, tally)
        delete_parts(options.output)
    else:
        processes = options.processes or _cores()
        if not prepare_in_parts(options.output, source, tokenizer, tally, share, processes):
            print(
                f"Part {share.job}/{share.jobs} is done. The last job to finish joins the parts "
                f"into {options.output}."
            )
            return
    manifest = read_manifest(options.output) or {}
    kind = "conversation" if "conversations" in manifest else "document"
    print(
        f"{options.output} holds {manifest['tokens']:,} tokens of {manifest[kind + 's']:,} "
        f"{kind}(s), with a vocabulary of {tokenizer.vocab_size:,}, from {len(files):,} file(s).\n"
        f"Train on it with --config.data.train={shlex.quote(options.output)}"
        + " --config.data.preferences=true"
        * options.preferences
    )
