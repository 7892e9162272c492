"""What the commands that run a model share."""

import argparse
import contextlib
import dataclasses
import re
from typing import Any

import jax

from k3jax.checkpoints.loading import Checkpoint, load
from k3jax.errors import require
from k3jax.model.model import Model
from k3jax.parallel.mesh import MeshConfig, make_mesh


def mesh_context(text: str | None) -> contextlib.AbstractContextManager[Any]:
    """Takes `--mesh`. Without one, the model lies on one device."""
    if not text:
        return contextlib.nullcontext()
    axes = [field.name for field in dataclasses.fields(MeshConfig)]
    pairs = [re.fullmatch(rf"\s*({'|'.join(axes)})=(-?\d+)\s*", x) for x in text.split(",")]
    require(all(pairs), f"--mesh must size some of {', '.join(axes)}, as in expert=4,tensor=2.")
    sizes: dict[str, Any] = {pair[1]: int(pair[2]) for pair in pairs if pair}
    return jax.set_mesh(make_mesh(**sizes))


def load_model(options: argparse.Namespace) -> Model:
    with mesh_context(options.mesh):
        return load(options.model, options.dtype or Checkpoint(options.model).config.dtype)
