"""`k3jax.load`: a model from whichever kind of folder holds one."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from k3jax.checkpoints import huggingface
from k3jax.checkpoints.hf_config import read_config
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.checkpoints.trees import on_devices
from k3jax.errors import UserError, require
from k3jax.files import as_path, is_remote
from k3jax.model.config import ModelConfig
from k3jax.model.model import Model, create_model
from k3jax.model.weights import cast

Source = str | os.PathLike[str]


def _folder(source: Source) -> Path:
    folder = as_path(source)
    if is_remote(folder):
        require(RunFolder(folder).exists(), f"{source} is not a run folder: it has no run.json.")
        return folder
    require(
        folder.is_dir(),
        f"There is no folder {source}; give a run folder or a downloaded Hugging Face folder.",
    )
    if RunFolder(folder).exists() or (folder / "config.json").exists():
        return folder
    run = next((above for above in folder.resolve().parents if RunFolder(above).exists()), None)
    raise UserError(
        f"{source} holds no model: it has neither a run's run.json nor a Hugging Face config.json"
        + (f"; give the run folder, {run}." if run else ".")
    )


def load_config(source: Source) -> ModelConfig:
    folder = _folder(source)
    run = RunFolder(folder)
    return run.model_config() if run.exists() else read_config(folder)


def load_weights(source: Source, config: ModelConfig, dtype: Any) -> Model:
    """Reads the weights onto the current mesh, holding the large ones in `dtype`."""
    folder = _folder(source)
    target = on_devices(jax.eval_shape(lambda: cast(create_model(config), dtype)))
    run = RunFolder(folder)
    return run.read_model(target) if run.exists() else huggingface.read_weights(folder, target)


def load(source: Source, dtype: Any = jnp.bfloat16, *, kernels: str = "auto") -> Model:
    """Loads a run folder's latest checkpoint, or a Hugging Face folder, onto the current mesh.

    Args:
        source: The folder.
        dtype: bfloat16 or float32, for the activations and the large weights.
        kernels: "auto" picks by device; "xla" uses no Pallas kernel; "interpret" runs the TPU
            kernels in the interpreter.

    Raises:
        ValueError: The folder holds no such model, or a tensor is missing, unused or misshapen.
    """
    execution: dict[str, Any] = {"dtype": jnp.dtype(dtype).name, "kernels": kernels}
    execution |= {"scan_layers": True, "remat": "sublayer"}
    config = dataclasses.replace(load_config(source), **execution)
    return load_weights(source, config, dtype)
