"""Kimi K3 in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from k3jax.checkpoints.export import save
    from k3jax.checkpoints.loading import load
    from k3jax.inference.engine import Engine
    from k3jax.inference.generate import generate
    from k3jax.inference.generation import Generation
    from k3jax.inference.requests import Request
    from k3jax.inference.scoring import log_likelihood
    from k3jax.model.config import ModelConfig
    from k3jax.model.model import Model, create_model
    from k3jax.model.probing import Probe, probe
    from k3jax.model.selections import selections
    from k3jax.model.types import Batch, Output
    from k3jax.parallel.launch import connect_hosts
    from k3jax.parallel.mesh import make_mesh
    from k3jax.text.tokenizer import Tokenizer, load_tokenizer
    from k3jax.trainer import train
    from k3jax.training.optimizer import muon
    from k3jax.training.presets import get_config
    from k3jax.training.setup import TrainResult
    from k3jax.training.step import after_update, next_token_loss, weighted_mean

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Engine",
    "Generation",
    "Model",
    "ModelConfig",
    "Output",
    "Probe",
    "Request",
    "Tokenizer",
    "TrainResult",
    "after_update",
    "connect_hosts",
    "create_model",
    "generate",
    "get_config",
    "load",
    "load_tokenizer",
    "log_likelihood",
    "make_mesh",
    "muon",
    "next_token_loss",
    "probe",
    "save",
    "selections",
    "train",
    "weighted_mean",
]

# Imported on first use, so that a script pays only for the libraries that it needs.
_HOMES = {
    "Batch": "model.types",
    "Engine": "inference.engine",
    "Generation": "inference.generation",
    "Model": "model.model",
    "ModelConfig": "model.config",
    "Output": "model.types",
    "Probe": "model.probing",
    "Request": "inference.requests",
    "Tokenizer": "text.tokenizer",
    "TrainResult": "training.setup",
    "after_update": "training.step",
    "connect_hosts": "parallel.launch",
    "create_model": "model.model",
    "generate": "inference.generate",
    "get_config": "training.presets",
    "load": "checkpoints.loading",
    "load_tokenizer": "text.tokenizer",
    "log_likelihood": "inference.scoring",
    "make_mesh": "parallel.mesh",
    "muon": "training.optimizer",
    "next_token_loss": "training.step",
    "probe": "model.probing",
    "save": "checkpoints.export",
    "selections": "model.selections",
    "train": "trainer",
    "weighted_mean": "training.step",
}


def _look_up(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'k3jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"k3jax.{_HOMES[name]}"), name)


if not TYPE_CHECKING:  # Or a type checker would accept any name.
    __getattr__ = _look_up


def __dir__() -> list[str]:
    return __all__
