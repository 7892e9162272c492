"""What a Hugging Face checkpoint has besides its weights' values, kept for when it is saved."""

import fnmatch
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from k3jax import hub
from k3jax.checkpoints.hf_config import GENERATION_FILE, says_thinking
from k3jax.checkpoints.hf_tensors import Tensors
from k3jax.checkpoints.manifest import Manifest
from k3jax.files import json_bytes, parse_json
from k3jax.model.origin import Origin

log = logging.getLogger(__name__)

LAYOUT, TRAINING = "layout.json", "training.json"  # Ours, and never exported.
# In a generation config, these leave the choice of tokens alone.
_NOT_SAMPLING = ("_from_model_config", "transformers_version", "max_length", "use_cache")


class Layout(NamedTuple):
    """The ways in which the two releases store the same weights."""

    prefix: str = ""
    a_log_shape: list[int] | None = None
    bfloat16: tuple[str, ...] = ()  # Those of `FLOAT32` that were stored so.


# K3 stores these in float32. Kimi Linear does so for the first two only.
FLOAT32 = ("A_log", "dt_bias", "e_score_correction_bias", "conv1d.weight", "o_norm.weight")


def layout_of(origin: Origin) -> Layout:
    return Layout(**json.loads(origin.files.get(LAYOUT, b"{}")))


class Training(NamedTuple):
    """What an export must say of how the model was trained."""

    context: int | None = None  # The longest sequence, over all the runs that it went through.
    thinking: bool = True  # False for instruct mode.
    lora_targets: Sequence[str] = ()  # Of the last run, if it trained adapters.
    is_tuned: bool = False  # Whether that run began from a trained model.


def training_of(origin: Origin) -> Training:
    if TRAINING in origin.files:
        return Training(**json.loads(origin.files[TRAINING]))
    return Training(thinking=says_thinking(json.loads(origin.files.get("config.json", b"{}"))))


def after_run(origin: Origin, manifest: Manifest) -> Origin:
    """The origin of the model that a run, given by its run.json, made of one with `origin`."""
    context = max(training_of(origin).context or 0, manifest.config.data.sequence_length)
    targets = manifest.model.lora_targets if manifest.model.lora_rank else ()
    training = Training(context, manifest.thinks, targets, bool(manifest.config.init_from))
    return Origin(origin.files | {TRAINING: json_bytes(training._asdict())})


def read_companions(folder: Path) -> dict[str, bytes]:
    patterns = (*hub.COMPANIONS, LAYOUT, TRAINING)
    paths = (x for x in folder.iterdir() if any(fnmatch.fnmatch(x.name, y) for y in patterns))
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def read_origin(tensors: Tensors) -> Origin:
    examples: dict[str, Any] = {end: tensors.find(end) for end in FLOAT32}
    layout = Layout(
        tensors.prefix,
        examples["A_log"] and examples["A_log"].shape,
        tuple(end for end, tensor in examples.items() if tensor and tensor.dtype == "BF16"),
    )
    files = read_companions(tensors.files.folder) | {LAYOUT: json_bytes(layout._asdict())}
    files.pop(TRAINING, None)  # In a Hugging Face folder, it is someone else's.
    if GENERATION_FILE in files:
        _mention_sampling(parse_json(files[GENERATION_FILE], GENERATION_FILE))
    # However it was spelt, the same config gives an equal origin, and so the same pytree.
    config = parse_json(files["config.json"], "config.json")
    return Origin(files | {"config.json": json_bytes(config)})


def _mention_sampling(generation: dict[str, Any]) -> None:
    if suggested := [
        f"{key}={value}"
        for key, value in generation.items()
        if value is not None and key not in _NOT_SAMPLING and not key.endswith("_token_id")
    ]:
        log.warning(
            "%s suggests %s, but k3jax samples only as each request says.",
            GENERATION_FILE,
            ", ".join(suggested),
        )
