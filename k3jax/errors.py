"""The error for bad input."""

import contextlib
import traceback
from collections.abc import Iterator


class UserError(ValueError):
    """Its message names the cause and the mend, so the command line shows it with no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def name_some(names: list[str], most: int = 3) -> str:
    """Lists the first few names, and counts the rest."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def where_in(path: object, error: BaseException) -> str:
    """The file, with the last of its lines that the error passed through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    return f"{path}, line {frames[-1].lineno}" if frames else str(path)


@contextlib.contextmanager
def users_code(path: object) -> Iterator[None]:
    """Around code from the user's file, which can fail in any way."""
    try:
        yield
    except Exception as error:
        raise UserError(f"{where_in(path, error)}: {' '.join(str(error).split())}") from error
