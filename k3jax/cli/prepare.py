"""`k3jax prepare`."""

import argparse
import shlex

from k3jax.data.prepare import make_tokenizer, prepare
from k3jax.data.sources import find_files, without_repeats
from k3jax.data.store import open_store
from k3jax.data.tally import Tally
from k3jax.errors import require


def run(options: argparse.Namespace) -> None:
    require(
        options.vocab_size is None or options.tokenizer == "bpe",
        "--vocab_size is the size of a new BPE; add --tokenizer=bpe, or leave it out.",
    )
    vocab_size = 4096 if options.vocab_size is None else options.vocab_size
    field, encoding, tally = options.text_field, options.encoding, Tally()
    found = [path for each in options.inputs for path in find_files(each, field, encoding, tally)]
    files = without_repeats(found, tally)
    tokenizer = make_tokenizer(options.tokenizer, vocab_size, [(files, field)], encoding)
    reading = (field, not options.nothinking, encoding, tally, options.preferences)
    prepare(files, options.output, tokenizer, *reading)
    manifest = open_store(options.output).manifest
    kind = "conversation" if "conversations" in manifest else "document"
    print(
        f"{options.output} holds {manifest['tokens']:,} tokens of {manifest[kind + 's']:,} "
        f"{kind}(s), with a vocabulary of {tokenizer.vocab_size:,}, from {len(files):,} file(s).\n"
        f"Train on it with --config.data.train={shlex.quote(options.output)}"
        + " --config.data.preferences=true"
        * options.preferences
    )
