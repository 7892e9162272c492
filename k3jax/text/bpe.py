"""Learns a BPE vocabulary from text."""

from collections.abc import Iterable, Iterator

import rustbpe

from k3jax.errors import require
from k3jax.text.tokenizer import Tokenizer
from k3jax.text.vocabulary import PATTERN, SPECIAL_COUNT, cut

SAMPLE_CHARACTERS = 100_000_000  # The trainer's memory grows with the text that it has seen.


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """`vocab_size` counts the special tokens. Little text may give a smaller vocabulary."""
    least = 256 + SPECIAL_COUNT
    require(
        vocab_size >= least,
        f"A BPE vocab_size must be at least {least}, for the bytes and the special tokens, "
        f"not {vocab_size}.",
    )

    def sample() -> Iterator[str]:
        seen = 0
        for text in texts:
            # JSON can hold half a surrogate pair, which Rust's strings cannot.
            yield from cut(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
            seen += len(text)
            if seen >= SAMPLE_CHARACTERS:
                return

    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(sample(), vocab_size - SPECIAL_COUNT, 256, PATTERN)
    ranked = sorted(trainer.get_mergeable_ranks(), key=lambda item: item[1])
    # Two merges can spell the same bytes; the ids must have no gap where the second was.
    tokens = dict.fromkeys(bytes(token) for token, _ in ranked)
    return Tokenizer({token: rank for rank, token in enumerate(tokens)})
