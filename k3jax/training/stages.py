"""A run's stages. Each has longer rows than the last, and may have other data and another batch.

The manifest describes the present stage. Its `stages` keep those before, each with its last step.
"""

import dataclasses
from typing import Any

# The settings that a new stage may change, besides those that any resumed run may.
STAGE_KEYS = tuple(
    f"data.{key}"
    for key in ("sequence_length", "batch_size", "train", "eval", "text_field", "encoding")
)


@dataclasses.dataclass(frozen=True)
class Stage:
    """Where the present stage began."""

    number: int = 0
    step: int = 0
    tokens: int = 0


def present_stage(manifest: dict[str, Any]) -> Stage:
    stage = Stage()
    for past in manifest.get("stages", []):
        step_tokens = past["config"]["batch_size"] * past["config"]["sequence_length"]
        tokens = stage.tokens + (past["end"] - stage.step) * step_tokens
        stage = Stage(stage.number + 1, past["end"], tokens)
    return stage


def end_stage(manifest: dict[str, Any], step: int) -> dict[str, Any]:
    ended = {"end": step, "config": manifest["config"]["data"]}
    ended |= {"data": manifest["data"], "stores": manifest.get("stores", {})}
    return manifest | {"stages": [*manifest.get("stages", []), ended]}


def as_of_step(manifest: dict[str, Any], step: int) -> dict[str, Any]:
    """Forgets the stages that began after `step` was taken: one that never saved binds nobody."""
    while manifest.get("stages") and manifest["stages"][-1]["end"] >= step:
        *earlier, past = manifest["stages"]
        config = manifest["config"] | {"data": past["config"]}
        manifest = manifest | {"config": config, "data": past["data"], "stores": past["stores"]}
        manifest["stages"] = earlier
    return manifest
