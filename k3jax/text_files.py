"""Opens text files as people save them: gzipped or not, in any Unicode encoding and line ending."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from k3jax.errors import UserError

# Undecodable bytes become a lone surrogate, which real text never holds, so their line is known.
_UNDECODABLE = "\udcff"
codecs.register_error("k3jax.mark", lambda error: (_UNDECODABLE, error.end))
_NOT_TEXT = re.compile(f"[{_UNDECODABLE}\0]")
_ARCHIVES = {b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"BZh9": "bzip2"}


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # With no mark, UTF-16 shows in the zero half of its spaces, newlines and Latin letters.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 40, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Every line ending reads as a newline. Pass what is read to `check_text`."""
    with path.open("rb") as raw:
        stream: Any = gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # noqa: SIM115
        try:
            start = stream.read(4096)
            stream.seek(0)
            for magic, name in _ARCHIVES.items():
                if start.startswith(magic):
                    raise UserError(f"{path} is a {name} file; unpack it, or use gzip.")
            with io.TextIOWrapper(stream, _encoding(start), errors="k3jax.mark") as text:
                yield text
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"{path} is truncated or damaged ({error}); copy it again.") from None


def check_text(text: str, path: Path, first_line: int) -> None:
    if bad := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, bad.start())
        raise UserError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text; save it as UTF-8.")


def read_text(path: Path) -> str:
    with open_text(path) as file:
        text = file.read()
    check_text(text, path, 1)
    return text
