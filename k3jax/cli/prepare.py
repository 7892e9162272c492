"""`k3jax prepare`."""

import argparse
import os
import re
import shlex

from k3jax.data.parts import Share, prepare_in_parts
from k3jax.data.prepare import make_tokenizer, prepare
from k3jax.data.provenance import outline_source
from k3jax.data.sources import find_files, without_repeats
from k3jax.data.store import read_manifest
from k3jax.data.tally import Tally
from k3jax.errors import require

SMALL_BYTES = 2**22  # Less is tokenized before processes could start.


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


def run(options: argparse.Namespace) -> None:
    share = _share(options.part)
    require(options.processes is None or options.processes > 0, "--processes must be 1 or more.")
    require(
        options.vocab_size is None or options.tokenizer == "bpe",
        "--vocab_size is the size of a new BPE; add --tokenizer=bpe, or leave it out.",
    )
    vocab_size = 4096 if options.vocab_size is None else options.vocab_size
    field, encoding, tally = options.text_field, options.encoding, Tally()
    found = [path for each in options.inputs for path in find_files(each, field, encoding, tally)]
    files = without_repeats(found, tally)
    tokenizer = make_tokenizer(options.tokenizer, vocab_size, [(files, field)], encoding)
    thinking = not options.nothinking
    if share.jobs == 1 and sum(path.stat().st_size for path in files) < SMALL_BYTES:
        prepare(
            files, options.output, tokenizer, field, thinking, encoding, tally, options.preferences
        )
    else:
        source = outline_source(files, field, tokenizer, thinking, encoding, options.preferences)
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
