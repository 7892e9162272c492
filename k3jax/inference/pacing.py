"""How long a chunk of a prompt may be. All replicas step together, and so share one rule.

A step cannot be interrupted, and its decoding rows wait for its chunks. A prompt that holds up no
other request is read in whole chunks. Otherwise its chunks shrink as it goes on, since attention
takes longer for each later token.
"""

from k3jax.inference.sequences import SequenceState, Sizes
from k3jax.inference.shapes import MOST_PROMPTS, short_chunk

SHORT_CHUNKS = 4  # A sequence with more than this many chunks left to read is long.
MEMORY_STEPS = 256  # For this long after a short sequence has come, another is expected.


class Pacer:
    """`break_even` is the length at which a token's attention costs as much as its weights."""

    def __init__(self, sizes: Sizes, break_even: int):
        self._sizes, self._break_even = sizes, break_even
        self._quiet_steps, self._is_decoding = MEMORY_STEPS, False

    def begin_step(self, is_decoding: bool) -> None:
        self._quiet_steps += 1
        self._is_decoding = is_decoding

    def arrived(self, sequence: SequenceState) -> None:
        if not self._is_long(sequence):
            self._quiet_steps = 0

    def gives_way(self, sequence: SequenceState) -> bool:
        """Whether it is long, and a short one may arrive at any moment."""
        return self._is_long(sequence) and self._quiet_steps < MEMORY_STEPS

    def limit(self, sequence: SequenceState) -> int:
        whole = self._sizes.prefill_chunk
        if not (self._is_decoding or self.gives_way(sequence)):
            return whole
        cost = (1 + sequence.launched // self._break_even) * (2 if self._is_long(sequence) else 1)
        if cost == 1:
            return whole
        # Only these lengths are compiled. One between them would be padded, and take as long.
        short = short_chunk(self._sizes) or whole
        return short if 2 * (whole // cost) >= short else max(short // MOST_PROMPTS, 1)

    def _is_long(self, sequence: SequenceState) -> bool:
        return sequence.remaining > SHORT_CHUNKS * self._sizes.prefill_chunk
