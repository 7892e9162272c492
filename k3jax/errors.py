"""The error for bad input."""

import contextlib
import importlib
import traceback
from collections.abc import Iterator
from types import ModuleType


class UserError(ValueError):
    """Its message names the cause and the mend, so the command line shows it with no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def name_some(names: list[str], most: int = 3) -> str:
    """Lists the first few names, and counts the rest."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports a library that only one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}, from the extra `{extra}`; in k3jax's folder, run "
            f"`pip install '.[{extra}]'` or `uv sync --inexact --extra {extra}`."
        ) from error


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
