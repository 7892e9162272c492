"""What a Hugging Face checkpoint has besides its weights' values, kept for when it is saved."""

import fnmatch
import json
from pathlib import Path
from typing import Any, NamedTuple

from k3jax import hub
from k3jax.checkpoints.hf_tensors import Tensors
from k3jax.files import json_bytes, parse_json
from k3jax.model.origin import Origin

LAYOUT = "layout.json"  # Ours, and never exported.


class Layout(NamedTuple):
    """The ways in which the two releases store the same weights."""

    prefix: str = ""
    a_log_shape: list[int] | None = None
    bfloat16: tuple[str, ...] = ()  # Those of `FLOAT32` that were stored so.


# K3 stores these in float32. Kimi Linear does so for the first two only.
FLOAT32 = ("A_log", "dt_bias", "e_score_correction_bias", "conv1d.weight", "o_norm.weight")


def layout_of(origin: Origin) -> Layout:
    return Layout(**json.loads(origin.files.get(LAYOUT, b"{}")))


def read_companions(folder: Path) -> dict[str, bytes]:
    patterns = (*hub.COMPANIONS, LAYOUT)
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
    # However it was spelt, the same config gives an equal origin, and so the same pytree.
    config = parse_json(files["config.json"], "config.json")
    return Origin(files | {"config.json": json_bytes(config)})
