"""The tensors of a checkpoint in the Hugging Face layout, by name."""

import concurrent.futures
import functools
import logging
import re

import numpy as np

from k3jax.checkpoints import mxfp4
from k3jax.checkpoints.shard_files import DTYPES, Files, Stored, read_header, read_rows
from k3jax.errors import UserError, name_some, require
from k3jax.files import read_json
from k3jax.hub import ADAPTER

log = logging.getLogger(__name__)

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
TEXT_PREFIX = "language_model."
VISION_PREFIXES = ("vision_tower.", "mm_projector.")
CODES, SCALES = "_packed", "_scale"  # After `.weight`, the two tensors of an MXFP4 matrix.
# transformers saves a dense layer's MLP under the name of the expert layers' block.
_MISNAMED_DENSE = re.compile(r"\.block_sparse_moe\.(?=(gate|up|down)_proj\.)")


def canonical_name(key: str) -> str:
    return _MISNAMED_DENSE.sub(".mlp.", key.removeprefix(TEXT_PREFIX))


def _read_index(files: Files) -> dict[str, str]:
    """The file of each tensor. Empty if one file has them all."""
    require(
        not files.has(ADAPTER),
        f"{files.name} holds a PEFT adapter ({ADAPTER}) beside a model, so it is unclear which "
        "is meant; give each a folder of its own.",
    )
    if not files.has(INDEX):
        require(files.size(SINGLE) is not None, f"{files.name} has neither {SINGLE} nor {INDEX}.")
        return {}
    places = read_json(files.folder / INDEX).get("weight_map")
    if not (places and isinstance(places, dict) and {str} == set(map(type, places.values()))):
        raise UserError(f"{files.name}/{INDEX} has no weight_map; download it again.")
    require(
        SINGLE in places.values() or not files.has(SINGLE),
        f"{files.name} holds two models: {SINGLE}, and the files that {INDEX} lists; remove one.",
    )
    return places


class Tensors:
    """Opening reads only the headers. A packed matrix can also be read by its `.weight` name."""

    def __init__(self, files: Files):
        self.files, self.prefix = files, ""
        self.sizes: dict[str, int] = {}
        self.stored: dict[str, Stored] = {}
        index = _read_index(files)
        text_files = {file for name, file in index.items() if not name.startswith(VISION_PREFIXES)}
        # Those who need no images may have downloaded only the text model's files.
        present = (file for file in set(index.values()) if file in text_files or files.has(file))
        needed = sorted(present) or [SINGLE]
        with concurrent.futures.ThreadPoolExecutor(1 if files.is_local else 16) as pool:
            headers = pool.map(functools.partial(read_header, files), needed)
            for file, (tensors, size) in zip(needed, headers, strict=True):
                self.sizes[file] = size
                for key, tensor in tensors.items():
                    self._add(key, tensor)

    @property
    def has_tower(self) -> bool:
        return any(name.startswith(VISION_PREFIXES) for name in self.stored)

    def _add(self, key: str, tensor: Stored) -> None:
        name = canonical_name(key)
        if key.startswith(TEXT_PREFIX):
            self.prefix = TEXT_PREFIX
        if self.stored.setdefault(name, tensor) is not tensor:
            raise UserError(f"{self.files.name} holds the tensor {name} twice.")

    @property
    def has_packed_experts(self) -> bool:
        """Whether all are. The tensors decide: the release's config also covers some plain ones."""
        experts = [name for name in self.stored if ".experts." in name]
        return bool(experts) and all(name.endswith((CODES, SCALES)) for name in experts)

    def find(self, ending: str) -> Stored | None:
        return next((x for name, x in self.stored.items() if name.endswith(ending)), None)

    def _parts(self, name: str) -> list[Stored]:
        return [self.stored[part] for part in self._part_names(name)]

    def _part_names(self, name: str) -> list[str]:
        codes, scales = name + CODES, name + SCALES
        return [codes, scales] if codes in self.stored or scales in self.stored else [name]

    def check_names(self, names: list[str]) -> None:
        """Fails unless the checkpoint holds exactly these, and perhaps a tower if they are text."""
        wanted = {part for name in names for part in self._part_names(name)}
        missing, unused = sorted(wanted - set(self.stored)), sorted(set(self.stored) - wanted)
        if self.has_tower and not any(name.startswith(VISION_PREFIXES) for name in names):
            log.warning("Skipped the vision tensors, since config.json has no vision_config.")
            unused = [name for name in unused if not name.startswith(VISION_PREFIXES)]
        problems = [f"lacks {name_some(missing)}"] if missing else []
        problems += [f"has no use for {name_some(unused)}"] if unused else []
        require(
            not problems,
            f"The model in {self.files.name} {', and '.join(problems)}; "
            "check that config.json belongs to these weights.",
        )

    def shape(self, name: str) -> tuple[int, ...]:
        (_, dtype, shape, _), *scales = self._parts(name)
        if not scales:
            if dtype not in DTYPES or (dtype == "U8") != name.endswith((CODES, SCALES)):
                raise UserError(f"{name} in {self.files.name} is {dtype}, which is unsupported.")
            return shape
        _, scale_dtype, scale_shape, _ = scales[0]
        if not (
            dtype == scale_dtype == "U8"
            and len(scale_shape) == 2
            and shape == (scale_shape[0], scale_shape[1] * mxfp4.GROUP // 2)
        ):
            raise UserError(
                f"{name} in {self.files.name} is packed, but not as MXFP4 in groups of "
                f"{mxfp4.GROUP}."
            )
        return shape[0], 2 * shape[1]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """The tensor's rows from `start` to `stop`."""
        parts = [read_rows(self.files, x, start, stop or x.shape[0]) for x in self._parts(name)]
        return mxfp4.decode(*parts) if len(parts) == 2 else parts[0]
