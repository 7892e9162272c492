"""What the writer and the reader of an adapter's folder share. docs/formats.md describes it."""

import pydantic

from k3jax.checkpoints.hf_names import Place, place_of
from k3jax.model import lora
from k3jax.model.model import Model
from k3jax.model.sublayer import BUILT_IN

WEIGHTS, NOTES = "adapter_model.safetensors", "k3jax.json"
PREFIX, DOWN, UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"


class Notes(pydantic.BaseModel, frozen=True):
    """What a run changes besides the matrices, for which PEFT's config has no place."""

    format_version: int = 1
    base: str
    base_identity: str | None
    stop_ids: tuple[int, ...]
    pad_id: int | None
    thinking: bool
    packed_experts: bool


def adaptable_places(model: Model) -> dict[str, Place]:
    """By their paths in the model, the stacks of matrices that an adapter's folder can name."""
    shapes = {
        f"stack.{kind}.body.{name}": matrix.shape
        for kind in model.config.layers_of
        if kind in BUILT_IN
        for name, matrix in lora.adaptable(model.stack[kind].body).items()
    }
    return {path: place_of(path, shape, model.config) for path, shape in shapes.items()}


def module_names(place: Place) -> list[str]:
    """One for each layer of the stack."""
    return [name.removesuffix(".weight") for name in place.names]


def stored_rows(place: Place) -> list[int]:
    """The stored matrix's rows that are this weight's columns. MLA's keys have only some."""
    runs = place.runs(0, place.shape[1], most=place.shape[1])
    return [row for first, _, count in runs for row in range(first, first + count)]
