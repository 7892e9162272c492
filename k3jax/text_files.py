"""Opens text files, compressed or not, with any line ending. Their encoding is never guessed."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from xopen import xopen

from k3jax.errors import UserError

# Undecodable bytes become a lone surrogate, which real text never holds, so their line is known.
_UNDECODABLE = "\udcff"
codecs.register_error("k3jax.mark", lambda error: (_UNDECODABLE, error.end))
_BAD_CHARACTER = re.compile(f"[{_UNDECODABLE}\0]")
_CONTROL = re.compile("[\x01-\x08\x0e-\x19\x1c-\x1f]")
_MARKS = {  # UTF-32 comes first, since one of its marks begins with one of UTF-16's.
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Office document",
    b"%PDF-": "a PDF",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"\x93NUMPY": "a NumPy array",
    b"version https://git-lfs": "a Git LFS pointer to a file that was not downloaded",
}


class NotTextError(UserError):
    """The file is of another format altogether, and not just text in another encoding."""


class TextFile:
    """Reads as a file does, and refuses what did not decode, with its line."""

    def __init__(self, stream: IO[str], path: Path, complaint: str):
        self._stream, self._path, self._complaint = stream, path, complaint
        self.line = 1  # The one that the next read begins in.

    def read(self, size: int = -1) -> str:
        return self._checked(self._stream.read(size))

    def readline(self, size: int = -1) -> str:
        return self._checked(self._stream.readline(size))

    def _checked(self, text: str) -> str:
        # `in` is many times faster than the search.
        if (_UNDECODABLE in text or "\0" in text) and (bad := _BAD_CHARACTER.search(text)):
            line = self.line + text.count("\n", 0, bad.start())
            complaint = "a zero byte is not text; remove it" if bad[0] == "\0" else self._complaint
            raise UserError(f"{self._path}, line {line}: {complaint}.")
        self.line += text.count("\n")
        return text


def _check_is_text(start: bytes, encoding: str, path: Path, mend: str) -> None:
    for signature, what in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise NotTextError(f"{path} is {what}, not text; give the text itself.")
    text = codecs.getincrementaldecoder(encoding)("k3jax.mark").decode(start)
    if "\0" in text or (_UNDECODABLE in text and _CONTROL.search(text)):
        raise NotTextError(
            f"{path} is binary data, such as an archive or an array of token ids: it has zero "
            "bytes or control codes. Give the text itself, or if it is UTF-16 or UTF-32 with no "
            f"byte order mark, {mend}."
        )


@contextlib.contextmanager
def open_text(
    path: Path, encoding: str | None = None, mend: str = "save it as UTF-8"
) -> Iterator[TextFile]:
    """A byte order mark decides the encoding. With none it is `encoding`, or else UTF-8.

    `mend` is the advice for a file that does not decode.
    """
    # Given no name, xopen goes by the contents: a browser may unpack a download and keep its .gz.
    compression = "zst" if path.suffix == ".zst" else None  # It does not know pzstd's first frame.
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as raw:
        try:
            with xopen(raw, "rb", threads=0, format=compression) as stream:
                start = stream.read(8192)
                stream.seek(0)
                marked = (name for marks, name in _MARKS.items() if start.startswith(marks))
                encoding = next(marked, encoding or "utf-8")
                _check_is_text(start, encoding, path, mend)
                complaint = f"this is not {encoding.removesuffix('-sig').upper()} text; {mend}"
                with io.TextIOWrapper(stream, encoding, errors="k3jax.mark") as text:
                    yield TextFile(text, path, complaint)
        except (UserError, MemoryError):
            raise
        except UnicodeError:  # Python's UTF-16 and UTF-32 decoders insist on a mark.
            raise UserError(
                f"{path} has no byte order mark, so its encoding must give the order, as "
                "utf-16-le does."
            ) from None
        except Exception as error:  # The decompressors have no common error type.
            raise UserError(f"{path} is truncated or damaged ({error}); copy it again.") from error


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()
