"""How much prefill a step may hold. All lanes step together, so this is decided for all of them.

A step cannot be interrupted, so whatever arrives or is streaming waits for it. Alone, a prompt
takes whole chunks. In company its chunks shrink as attention makes its tokens dearer.
"""

from k3jax.inference.scheduler import Job, Row, Sizes

SHORT_CHUNKS = 4  # A job with more than this many chunks left to read is long.
MEMORY_STEPS = 256  # For this long after a short job has come, another is expected.


def prefill_sizes(sizes: Sizes) -> list[int]:
    """Each is a program to compile. A new turn of a cached conversation is often very short."""
    chunk = sizes.prefill_chunk
    return [*(n for k in (16, 4) if (n := chunk // k) >= 16), chunk]


class Pacer:
    """`break_even` is the length at which a token's attention costs as much as its weights."""

    def __init__(self, sizes: Sizes, break_even: int):
        self._sizes, self._break_even = prefill_sizes(sizes), break_even
        self._chunk = self._left = sizes.prefill_chunk  # Left until the next decode.
        self._quiet_steps, self._is_decoding = MEMORY_STEPS, False

    def may_prefill(self, is_decoding: bool) -> bool:
        """Call this once a step. If it says no, the step must decode."""
        self._quiet_steps += 1
        self._is_decoding = is_decoding
        if not is_decoding:
            self.decoded()
        return self._left >= self._sizes[0]

    def limit(self, job: Job) -> int:
        room = self._left // self._weight(job)
        return max((n for n in self._sizes if n <= room), default=self._sizes[0])

    def prefilled(self, rows: list[Row]) -> None:
        size = next(n for n in self._sizes if n >= max(row.count for row in rows))
        self._left -= size * max(self._weight(row.job) for row in rows)

    def decoded(self) -> None:
        self._left = self._chunk

    def arrived(self, job: Job) -> None:
        if not self._is_long(job):
            self._quiet_steps = 0

    def _is_long(self, job: Job) -> bool:
        return job.remaining > SHORT_CHUNKS * self._chunk

    def _weight(self, job: Job) -> int:
        if not (self._is_decoding or (self._is_long(job) and self._quiet_steps < MEMORY_STEPS)):
            return 1
        return (1 + job.computed // self._break_even) * (1 + self._is_long(job))
