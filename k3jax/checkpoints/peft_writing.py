"""`k3jax export --adapter`: a LoRA run's adapters alone, as Hugging Face's PEFT stores them."""

import collections
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from k3jax import hub
from k3jax.checkpoints import orbax_io
from k3jax.checkpoints.hf_config import is_nested
from k3jax.checkpoints.hf_origin import layout_of
from k3jax.checkpoints.hf_tensors import TEXT_PREFIX
from k3jax.checkpoints.manifest import Manifest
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
from k3jax.checkpoints.run_folder import RunFolder, Step, split_frozen
from k3jax.checkpoints.shard_files import create_file
from k3jax.errors import name_some, require
from k3jax.files import json_bytes, new_folder, write_atomically
from k3jax.model.accounting import abstract_model
from k3jax.model.trees import on_devices
from k3jax.parallel.hosts import failing_together, is_first_host, to_host
from k3jax.text.hf_tokenizer import transformers_files
from k3jax.text.tokenizer import load_tokenizer

type Factors = dict[str, tuple[np.ndarray, np.ndarray]]  # A [r, in] and B [out, r], by module.

_MODULE = re.compile(r"model\.layers\.(\d+)\.(?:self_attn\.|block_sparse_moe\.)?(.+)")


def save_adapter(source: str, folder: str, step: Step = None, dtype: str = "float32") -> str:
    """It reads none of the frozen weights. Returns the name of the adapter's base."""
    run = None if hub.is_id(source) else RunFolder(source)
    manifest = run.read() if run and run.exists() else None
    require(
        manifest and manifest.model.lora_rank,
        f"{source} is no run that was trained with model.lora_rank, so it has no adapters; leave "
        "--adapter out.",
    )
    assert run and manifest
    factors, origin = _read_factors(run, manifest, run.saved_step(step)), run.read_origin(manifest)
    prefix = PREFIX + (TEXT_PREFIX if is_nested(manifest.model) else layout_of(origin).prefix)
    tensors = {
        prefix + module + ending: factor
        for module, pair in factors.items()
        for ending, factor in zip((DOWN, UP), pair, strict=True)
    }
    described = _describe(manifest, factors)
    notes = Notes(
        base=described["base_model_name_or_path"],
        base_identity=manifest.sources.init_from if manifest.sources else None,
        stop_ids=manifest.model.stop_ids,
        pad_id=manifest.model.pad_id,
        thinking=manifest.thinks,
        packed_experts=manifest.model.uses_mxfp4,
    )
    files = transformers_files(load_tokenizer(run.tokenizer), manifest.thinks, ())
    # In a bucket, the last of these marks the folder as whole.
    files |= {NOTES: json_bytes(notes.model_dump()), hub.ADAPTER: json_bytes(described)}
    stored = {"float32": "F32", "bfloat16": "BF16"}[dtype]
    with failing_together():
        if is_first_host():
            with new_folder(folder) as place:
                layout = {name: (stored, tensor.shape) for name, tensor in tensors.items()}
                with create_file(place / WEIGHTS, layout) as write:
                    for tensor in tensors.values():
                        write(tensor)
                for name, data in files.items():
                    write_atomically(place / name, data)
    return notes.base


def _read_factors(run: RunFolder, manifest: Manifest, step: int) -> Factors:
    """MLA's keys and values are stored as one matrix, so their adapters join, at twice the rank."""
    model = on_devices(abstract_model(manifest.model, "float32"))
    target, _ = split_frozen(model)
    left = dict(orbax_io.restore(run.checkpoints, step, {"model": target})["model"])
    parts = collections.defaultdict(list)
    for path, place in adaptable_places(model).items():
        adapter = path.replace(".body.", ".lora.")
        if f"{adapter}.down" not in left:
            continue
        downs, ups = (to_host(left.pop(f"{adapter}.{factor}")) for factor in ("down", "up"))
        for module, down, up in zip(module_names(place), downs, ups, strict=True):
            padded = np.zeros((place.stored_shape[0], len(up)), up.dtype)
            padded[stored_rows(place)] = up.T
            parts[module].append((down.T, padded))
    require(
        not left,
        f"{run.path} has trained {name_some(sorted(left))}, for which PEFT's layout has no place; "
        "export it whole, without --adapter.",
    )
    return {
        module: (np.concatenate([a for a, _ in own]), np.concatenate([b for _, b in own], axis=1))
        for module, own in parts.items()
    }


def _describe(manifest: Manifest, factors: Factors) -> dict[str, Any]:
    rank, alpha = manifest.model.lora_rank, manifest.model.lora_alpha
    wider = {k.rpartition(".")[2]: len(a) for k, (a, _) in factors.items() if len(a) != rank}
    base, revision = str(manifest.config.init_from), None
    if hub.is_id(base):  # Whose identity is its commit.
        base = base.removeprefix("hf://").partition("@")[0]
        revision = manifest.sources.init_from if manifest.sources else None
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": wider,
        "alpha_pattern": {name: alpha * own / (rank or 1) for name, own in wider.items()},
        "target_modules": _pattern(factors),
    }


def _pattern(modules: Iterable[str]) -> str:
    """It goes by a module's layer and last names, since transformers renames those between."""
    layers = collections.defaultdict(list)
    for match in filter(None, map(_MODULE.fullmatch, modules)):
        layers[re.escape(match[2])].append(match[1])
    return "|".join(rf".*\.layers\.({'|'.join(x)})\.(.*\.)?{name}" for name, x in layers.items())
