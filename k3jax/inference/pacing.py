"""How many tokens of prefill a step may hold. All replicas step together, and so share one limit.

A step cannot be interrupted, so new and streaming requests wait for it. A prompt that holds up no
other request is read in whole chunks. Otherwise there is a budget of one chunk between two decode
steps, and a token counts for more the later it comes, since its attention takes longer.
"""

from k3jax.inference.scheduler import Row, SequenceState, Sizes

SHORT_CHUNKS = 4  # A sequence with more than this many chunks left to read is long.
MEMORY_STEPS = 256  # For this long after a short sequence has come, another is expected.


def prefill_sizes(sizes: Sizes) -> list[int]:
    """The lengths that a prefill is padded to, each of which costs a compile.

    The short ones are for a new turn of a cached conversation, which often has few tokens.
    """
    chunk = sizes.prefill_chunk
    return [*(n for k in (16, 4) if (n := chunk // k) >= 16), chunk]


class Pacer:
    """`break_even` is the length at which a token's attention costs as much as its weights."""

    def __init__(self, sizes: Sizes, break_even: int):
        self._sizes, self._break_even = prefill_sizes(sizes), break_even
        self._chunk = self._left = sizes.prefill_chunk  # The budget until the next decode.
        self._quiet_steps, self._is_decoding = MEMORY_STEPS, False

    def may_prefill(self, is_decoding: bool) -> bool:
        """Call this once a step. If it says no, the step must decode."""
        self._quiet_steps += 1
        self._is_decoding = is_decoding
        if not is_decoding:
            self.decoded()
        return self._left >= self._sizes[0]

    def limit(self, sequence: SequenceState) -> int:
        room = self._left // self._token_cost(sequence)
        return max((n for n in self._sizes if n <= room), default=self._sizes[0])

    def prefilled(self, rows: list[Row]) -> None:
        size = next(n for n in self._sizes if n >= max(row.count for row in rows))
        self._left -= size * max(self._token_cost(row.sequence) for row in rows)

    def decoded(self) -> None:
        self._left = self._chunk

    def arrived(self, sequence: SequenceState) -> None:
        if not self._is_long(sequence):
            self._quiet_steps = 0

    def _is_long(self, sequence: SequenceState) -> bool:
        return sequence.remaining > SHORT_CHUNKS * self._chunk

    def _token_cost(self, sequence: SequenceState) -> int:
        """How much of the budget one token takes. If nobody would be held up, that is 1."""
        is_long = self._is_long(sequence)
        expects_short = is_long and self._quiet_steps < MEMORY_STEPS
        if not (self._is_decoding or expects_short):
            return 1
        cost = 1 + sequence.computed // self._break_even
        return 2 * cost if is_long else cost
