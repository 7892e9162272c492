"""The text tensors of a folder of safetensors files, by name, with MXFP4 decoded."""

import logging
import re
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
import numpy as np
import safetensors

from k3jax.checkpoints import mxfp4
from k3jax.errors import UserError, name_some, require
from k3jax.files import read_json

log = logging.getLogger(__name__)

TEXT_PREFIX = "language_model."
VISION_PREFIXES = ("vision_tower.", "mm_projector.")
_FLOATS = ("BF16", "F16", "F32", "F64")
# transformers saves a dense layer's MLP under the name of the expert layers' block.
_MISNAMED_DENSE = re.compile(r"\.block_sparse_moe\.(?=(gate|up|down)_proj\.)")


def _open(path: Path) -> Any:
    require(path.is_file(), f"{path} is missing; download it again.")
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is truncated or damaged ({error}); download it again.") from None


def _file_names(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        single = "model.safetensors"
        require((folder / single).exists(), f"{folder} has neither {single} nor {index.name}.")
        return [single]
    weight_map = read_json(index).get("weight_map")
    require(isinstance(weight_map, dict), f"{index} has no weight_map; download it again.")
    assert weight_map is not None
    return sorted(set(weight_map.values()))


class Tensors:
    """Opening reads only the headers. A packed matrix appears under its `.weight` name."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._stored: dict[str, tuple[Any, str]] = {}
        skipped = 0
        for file in [_open(folder / name) for name in _file_names(folder)]:
            for key in file.keys():  # noqa: SIM118  It is not a dict.
                name = _MISNAMED_DENSE.sub(".mlp.", key.removeprefix(TEXT_PREFIX))
                require(name not in self._stored, f"{folder} holds the tensor {name} twice.")
                if name.startswith(VISION_PREFIXES):
                    skipped += 1
                else:
                    self._stored[name] = (file, key)
        if skipped:
            log.warning("Skipped %d vision tensors: k3jax runs the text model only.", skipped)

    def _parts(self, name: str) -> list[str]:
        packed = [name + "_packed", name + "_scale"]
        return packed if any(part in self._stored for part in packed) else [name]

    def _header(self, name: str) -> tuple[tuple[int, ...], str]:
        file, key = self._stored[name]
        view = file.get_slice(key)
        return tuple(view.get_shape()), view.get_dtype()

    def check_names(self, names: list[str]) -> None:
        """Fails unless the folder holds exactly these."""
        wanted = {part for name in names for part in self._parts(name)}
        missing, unused = sorted(wanted - set(self._stored)), sorted(set(self._stored) - wanted)
        problems = [f"lacks {name_some(missing)}"] if missing else []
        problems += [f"has no use for {name_some(unused)}"] if unused else []
        require(
            not problems,
            f"The model in {self._folder} {', and '.join(problems)}; "
            "check that config.json belongs to these weights.",
        )

    def shape(self, name: str) -> tuple[int, ...]:
        (shape, dtype), *scales = map(self._header, self._parts(name))
        if not scales:
            require(dtype in _FLOATS, f"{name} in {self._folder} is {dtype}, which is unsupported.")
            return shape
        scale_shape, scale_dtype = scales[0]
        require(
            dtype == scale_dtype == "U8"
            and len(scale_shape) == 2
            and shape == (scale_shape[0], scale_shape[1] * mxfp4.GROUP // 2),
            f"{name} in {self._folder} is packed, but not as MXFP4 in groups of {mxfp4.GROUP}.",
        )
        return shape[0], 2 * shape[1]

    def read(self, name: str) -> np.ndarray:
        parts = [file.get_tensor(key) for file, key in map(self._stored.get, self._parts(name))]  # type: ignore[misc]
        return mxfp4.decode(*parts) if len(parts) == 2 else parts[0]
