"""A LoRA adapter in the layout of Hugging Face's PEFT, and how it is merged into its base."""

import hashlib
import itertools
import json
import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from k3jax import hub
from k3jax.checkpoints.conversion import merge_stacks
from k3jax.checkpoints.hf_names import Place
from k3jax.checkpoints.hf_origin import TRAINING, training_of
from k3jax.checkpoints.hf_tensors import canonical_name
from k3jax.checkpoints.peft_layout import (
    DOWN,
    NOTES,
    PREFIX,
    UP,
    WEIGHTS,
    Notes,
    adaptable_places,
    module_names,
    stored_rows,
)
from k3jax.checkpoints.shard_files import DTYPES, Files, Stored, read_header, read_rows
from k3jax.errors import UserError, name_some, require
from k3jax.files import check_version, json_bytes, read_json
from k3jax.hub import ADAPTER
from k3jax.model.model import Model
from k3jax.model.origin import Origin
from k3jax.model.trees import named_leaves, with_leaves
from k3jax.text.tokenizer import FILES, own_tokenizer, read_tokenizer_files

# With any of these, PEFT adds something other than a scaled product of two matrices.
_VARIANTS = ("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "layer_replication")
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # Of `init_lora_weights`.
_RENAMED_BY_TRANSFORMERS = {
    ".forget_gate.": ".",
    ".mlp.shared_experts.": ".block_sparse_moe.shared_experts.",
}


class Adapter:
    """Opening one reads only its config and its tensors' shapes. `notes` is None for PEFT's own."""

    def __init__(self, source: str | os.PathLike[str]):
        self._source, self._files = source, Files(source)
        self.folder, self._where = self._files.folder, f"The adapter {source}"
        self._config = read_json(self.folder / ADAPTER)
        self._check_config()
        self.notes = _read_notes(self.folder / NOTES)
        self._factors = self._pair(read_header(self._files, WEIGHTS)[0])

    @property
    def base(self) -> str:
        _, base = itertools.islice(hub.with_bases(self._source), 2)
        return str(base)

    @property
    def names_its_first_base(self) -> bool:
        """False if the user has named another since it was exported, such as a copy."""
        return bool(self.notes and self.notes.base == self._config["base_model_name_or_path"])

    def identity(self) -> str:
        digest = hashlib.sha256(json.dumps(list(map(self._scale, self._factors))).encode())
        for module in sorted(self._factors):
            for factor in self._read(module):
                digest.update(factor.tobytes())
        return digest.hexdigest()

    def origin_after(self, base: Origin) -> Origin:
        """The base's small files, but with the adapter's tokenizer if it has one."""
        files, training = (
            dict(base.files),
            training_of(base)._replace(lora_targets=(), is_tuned=True),
        )
        if main := own_tokenizer(self.folder):
            files = {k: x for k, x in files.items() if k not in FILES} | read_tokenizer_files(main)
        if self.notes:
            training = training._replace(thinking=self.notes.thinking)
        return Origin(files | {TRAINING: json_bytes(training._asdict())})

    def check_fit(self, model: Model) -> None:
        """Takes an abstract model, so that a wrong base is refused before it is read."""
        places = adaptable_places(model).values()
        shapes = {name: x.stored_shape for x in places for name in module_names(x)}
        misfits = [
            module
            for module, (_, down, up) in self._factors.items()
            if shapes.get(module) != (up.shape[0], down.shape[1])
        ]
        require(
            not misfits,
            f"{self._where} is for {name_some(misfits)}, which its base lacks, has in another "
            "shape, or cannot adapt; check the base, or merge them with peft's merge_and_unload.",
        )

    def merged_into(self, model: Model) -> Model:
        leaves, merged = named_leaves(model), {}
        for path, place in adaptable_places(model).items():
            if self._factors.keys() & set(module_names(place)):
                merged[path] = merge_stacks(1.0, leaves[path], *self._stacks(place))
        return with_leaves(model, merged)

    def _stacks(self, place: Place) -> tuple[np.ndarray, np.ndarray]:
        """[L, in, r] and scaled [L, r, out]. Layers with a smaller adapter, or none, have zeros."""
        modules = dict(enumerate(module_names(place)))
        own = {layer: self._read(x) for layer, x in modules.items() if x in self._factors}
        rank, (inputs, outputs) = max(len(a) for a, _ in own.values()), place.shape
        downs = np.zeros((len(modules), inputs, rank), np.float32)
        ups = np.zeros((len(modules), rank, outputs), np.float32)
        for layer, (a, b) in own.items():
            downs[layer, :, : len(a)] = a.T
            ups[layer, : len(a)] = self._scale(modules[layer]) * b[stored_rows(place)].T
        return downs, ups

    def _read(self, module: str) -> list[np.ndarray]:
        _, *pair = self._factors[module]
        return [read_rows(self._files, x, 0, x.shape[0]).astype(np.float32) for x in pair]

    def _scale(self, module: str) -> float:
        spelt, down, _ = self._factors[module]
        patterns, rank = self._config.get("alpha_pattern") or {}, down.shape[0]
        own = (x for key, x in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", spelt))
        alpha = next(own, self._config["lora_alpha"])
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _check_config(self) -> None:
        config: dict[str, Any] = self._config
        unknown = [key for key in _VARIANTS if config.get(key)]
        if config.get("peft_type") != "LORA":
            unknown.append(f"peft_type={config.get('peft_type')}")
        if config.get("init_lora_weights", True) not in _KEEP_THE_BASE:
            unknown.append(f"init_lora_weights={config['init_lora_weights']}")
        require(
            not unknown,
            f"{self._where} has {name_some(unknown)}, and k3jax applies only plain LoRA; merge it "
            "with peft's merge_and_unload.",
        )
        require(
            isinstance(config.get("lora_alpha"), int | float),
            f"{self._where} has no number for lora_alpha in its {ADAPTER}; copy it again.",
        )

    def _pair(self, tensors: dict[str, Stored]) -> dict[str, tuple[str, Stored, Stored]]:
        """By Moonshot's names for the modules: the name as it is spelt here, A and B."""
        pairs, left = {}, dict(tensors)
        for key in (x.removesuffix(DOWN) for x in tensors if x.endswith(DOWN)):
            down, up = left[key + DOWN], left.get(key + UP)
            is_pair = up and len(down.shape) == 2 and up.shape[1:] == down.shape[:1]
            if up and is_pair and {down.dtype, up.dtype} <= DTYPES.keys():
                del left[key + DOWN], left[key + UP]
                module = spelt = key.removeprefix(PREFIX)
                for theirs, ours in _RENAMED_BY_TRANSFORMERS.items():
                    module = module.replace(theirs, ours)
                pairs[canonical_name(module + ".").removesuffix(".")] = spelt, down, up
        require(
            not left,
            f"{self._where} has {name_some(sorted(left))}, which is no half of a LoRA pair; merge "
            "it with peft's merge_and_unload.",
        )
        return pairs


def _read_notes(path: Path) -> Notes | None:
    if not path.is_file():
        return None
    values = read_json(path)
    check_version(values, Notes.model_fields["format_version"].default, path)
    try:
        return Notes(**values)
    except pydantic.ValidationError:
        raise UserError(f"{path} is damaged; copy it again.") from None
