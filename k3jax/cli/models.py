"""What the commands that run a model share."""

import argparse
import contextlib
import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import jax

from k3jax.checkpoints.loading import Checkpoint, load
from k3jax.errors import require
from k3jax.inference.config import EngineConfig
from k3jax.model.model import Model
from k3jax.parallel.hosts import can_share_programs
from k3jax.parallel.mesh import MeshConfig, make_mesh


def mesh_sizes(text: str | None) -> dict[str, Any]:
    """Takes `--mesh`."""
    axes = [field.name for field in dataclasses.fields(MeshConfig)]
    parts = text.split(",") if text else []
    pairs = [re.fullmatch(rf"\s*({'|'.join(axes)})=(-?\d+)\s*", x) for x in parts]
    require(all(pairs), f"--mesh must size some of {', '.join(axes)}, as in expert=4,tensor=2.")
    return {pair[1]: int(pair[2]) for pair in pairs if pair}


def mesh_context(text: str | None) -> contextlib.AbstractContextManager[Any]:
    """With no `--mesh`, the model lies on one device."""
    return jax.set_mesh(make_mesh(**mesh_sizes(text))) if text else contextlib.nullcontext()


def settings_in(options: argparse.Namespace, kind: type) -> dict[str, Any]:
    """The flags that were given, of those that are fields of a dataclass."""
    values = {field.name: getattr(options, field.name) for field in dataclasses.fields(kind)}
    return {name: value for name, value in values.items() if value is not None}


def engine_options(options: argparse.Namespace) -> dict[str, Any]:
    """Checked now, before any weight is read."""
    return dataclasses.asdict(EngineConfig(**settings_in(options, EngineConfig)))


def thinks_by_default(source: str) -> bool:
    """A model that was trained in instruct mode is spoken to so, and so is its export."""
    return Checkpoint(source).thinks()


def keep_programs_on_disk() -> None:
    """Turns on JAX's compilation cache: in the user's cache folder, unless JAX has one."""
    if not can_share_programs():
        jax.config.update("jax_enable_compilation_cache", False)
    elif not jax.config.jax_compilation_cache_dir:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "k3jax")
        with contextlib.suppress(OSError):  # A home that is read-only costs only time.
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def load_model(options: argparse.Namespace) -> Model:
    with mesh_context(options.mesh):
        return load(options.model, options.dtype, kernels=options.kernels)
