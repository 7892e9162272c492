"""The libraries that only an extra installs."""

import importlib
import importlib.metadata
import importlib.util
import shlex
import sys
from pathlib import Path
from types import ModuleType

from k3jax.errors import UserError

_CLONE = Path(__file__).parent.parent


def install_command(extra: str) -> str:
    """It names this interpreter: in another, an installer would ask an index for "k3jax"."""
    is_installed = any(importlib.metadata.distributions(name="k3jax"))
    return pip_command(f"{'k3jax' if is_installed else _CLONE}[{extra}]")


def pip_command(*wanted: str) -> str:
    """Installs these requirements for this interpreter, with pip if it has one."""
    if importlib.util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *wanted])
    own_uv = _CLONE / ".tools" / "bin" / "uv"  # scripts/setup.sh puts one there.
    uv = str(own_uv) if own_uv.exists() else "uv"
    return shlex.join([uv, "pip", "install", *wanted, "--python", sys.executable])


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}, from the extra `{extra}`; run: {install_command(extra)}"
        ) from error
