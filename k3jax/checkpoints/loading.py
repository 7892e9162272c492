"""`k3jax.load`: a model from whichever kind of place holds one."""

import dataclasses
import functools
import logging
import os
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
from jax.typing import DTypeLike

from k3jax import hub
from k3jax.checkpoints import hf_reading
from k3jax.checkpoints.conversion import convert
from k3jax.checkpoints.hf_config import read_config, says_mxfp4, says_thinking
from k3jax.checkpoints.hf_identity import content_id
from k3jax.checkpoints.hf_origin import read_origin
from k3jax.checkpoints.hf_tensors import Tensors
from k3jax.checkpoints.orbax_io import whole_steps
from k3jax.checkpoints.peft_reading import Adapter
from k3jax.checkpoints.run_folder import RunFolder, Step
from k3jax.checkpoints.shard_files import Files
from k3jax.errors import UserError, require
from k3jax.files import is_remote, read_json
from k3jax.model.accounting import abstract_model
from k3jax.model.config import ModelConfig
from k3jax.model.model import Model
from k3jax.model.origin import Origin
from k3jax.model.trees import on_devices

log = logging.getLogger(__name__)

Source = str | os.PathLike[str]


def _folder(source: Source) -> Path:
    folder = hub.small_files(source)
    require(
        is_remote(folder) or folder.is_dir(),
        f"There is no folder {source}; give a run folder, a Hugging Face folder or a hub id.",
    )
    if RunFolder(folder).exists() or (folder / "config.json").exists() or hub.holds_adapter(folder):
        return folder
    parents = () if is_remote(folder) else folder.resolve().parents
    run = next((above for above in parents if RunFolder(above).exists()), None)
    raise UserError(
        f"{source} holds no model: it has neither a run's run.json nor a Hugging Face config.json"
        + (f"; give the run folder, {run}." if run else ".")
    )


class Checkpoint:
    """Opening one reads only its config. `step` picks one of a run's; by default, the latest.

    An adapter's folder stands for its base with the adapter merged in. `base` replaces the one
    that it names.
    """

    def __init__(self, source: Source, step: Step = None, base: Source | None = None):
        self._source, self._folder = source, _folder(source)
        self._adapters: list[Adapter] = []  # In the order in which they are merged.
        if hub.holds_adapter(self._folder):
            require(step is None, f"{source} is an adapter, which has no steps; leave step out.")
            list(hub.with_bases(base or source))  # Which refuses a circle.
        while hub.holds_adapter(self._folder):
            self._adapters.insert(0, Adapter(self._source))
            self._source, step = _base_of(self._adapters[0], base)
            self._folder, base = _folder(self._source), None
        require(not base, f"{source} is no adapter, so it takes no base.")
        self._notes = next((x.notes for x in reversed(self._adapters) if x.notes), None)
        self._step: int | None = None
        self._run = RunFolder(self._folder)
        self._manifest = self._run.read() if self._run.exists() else None
        if self._manifest:
            self._step = self._run.saved_step(step)
            if step is not None:  # It never saw the longer rows of a later stage.
                self._manifest = self._manifest.as_of_step(self._step)
            self.config = self._manifest.model
        else:
            require(
                step is None,
                f"{source} is a Hugging Face model, which has no steps; leave step out, or give a "
                "run folder.",
            )
            self.config = read_config(self._folder)
        self.step = None if self._adapters else self._step  # If `source` is a run.
        if self._notes:
            ids = self._notes.model_dump(include={"stop_ids", "pad_id"})
            self.config = dataclasses.replace(self.config, **ids)
        for adapter in self._adapters:
            adapter.check_fit(abstract_model(self.config.plain()))
        self._tensors: Tensors | None = None

    def _open(self) -> Tensors:
        self._tensors = self._tensors or Tensors(Files(self._source))
        return self._tensors

    def is_packed(self, by_config: bool = False) -> bool:
        """Whether its experts are stored in MXFP4. `by_config` needs no weights to be there."""
        return bool(self._notes and self._notes.packed_experts) or self._stores_packed(by_config)

    def _stores_packed(self, by_config: bool = False) -> bool:
        if self._manifest:
            return self.config.packed_experts
        return says_mxfp4(self._folder) if by_config else self._open().has_packed_experts

    @functools.cached_property
    def stored_config(self) -> ModelConfig:
        """`config`, less a vision tower that it declares but has no tensors for."""
        if self._manifest or not self.config.vision_layers or self._open().has_tower:
            return self.config
        log.warning("%s has no vision tensors, so it reads only text.", self._source)
        return self.config.without_tower()

    def identity(self) -> str:
        """Stands for its contents, wherever it lies. It reads little."""
        own = self._run.identity(self._step) if self._manifest else content_id(self._source)
        return "+".join([own, *(x.identity() for x in self._adapters)])

    def thinks(self) -> bool:
        """False for a model that was trained in instruct mode."""
        if self._notes:
            return self._notes.thinking
        if self._manifest:
            return self._manifest.thinks
        return says_thinking(read_json(self._folder / "config.json"))

    @property
    def row_length(self) -> int | None:
        """Of a run, in training."""
        return self._manifest.config.data.sequence_length if self._manifest else None

    def holdout_for(self, digest: str | None) -> Literal["everywhere", "end"] | None:
        """Where a run held out from, if it trained on the tokens with this digest."""
        if self._manifest and digest and self._manifest.data.get("train") == digest:
            return self._manifest.config.data.holdout_from
        return None

    def origin(self) -> Origin:
        own = self._run.read_origin(self._manifest) if self._manifest else read_origin(self._open())
        for adapter in self._adapters:
            own = adapter.origin_after(own)
        return own

    def read(self, config: ModelConfig, dtype: Any, seed: int = 0) -> Model:
        """Its weights under `config`, on the current mesh, with the large ones in `dtype`."""
        if self._manifest:
            model = self._run.read_model(on_devices(abstract_model(self.config, dtype)), self._step)
        else:
            stored = self.stored_config.plain(config.packed_experts and self._stores_packed())
            model = hf_reading.read_weights(self._open(), on_devices(abstract_model(stored, dtype)))
        for adapter in self._adapters:
            plain = convert(model, model.config.plain(model.config.packed_experts), dtype)
            model = adapter.merged_into(plain)
        return convert(model, config, dtype, seed)


def _base_of(adapter: Adapter, given: Source | None) -> tuple[Source, int | None]:
    """With the step of a run that the adapter was trained on, which may have gone on since."""
    base, wanted = given or adapter.base, adapter.notes and adapter.notes.base_identity
    if not wanted:
        return base, None
    for step in [None, *whole_steps(RunFolder(_folder(base)).checkpoints)]:
        if Checkpoint(base, step).identity() == wanted:
            return base, step
    require(
        given or not adapter.names_its_first_base,
        f"{base} no longer holds the model that the adapter {adapter.folder} was trained on; set "
        f"base_model_name_or_path in its {hub.ADAPTER} to a copy, or give k3jax.load a base.",
    )
    log.warning("%s is not known to be the model that %s was trained on.", base, adapter.folder)
    return base, None


def dtype_name(dtype: Any) -> str:
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    require(name in ("bfloat16", "float32"), f"dtype must be bfloat16 or float32, not {name}.")
    return name


def load(
    source: Source,
    dtype: DTypeLike | None = None,
    *,
    kernels: str = "auto",
    packed: bool | None = None,
    step: Step = None,
    base: Source | None = None,
) -> Model:
    """Loads a model onto the current mesh. A LoRA run's adapters are merged in.

    Args:
        source: A run folder, a Hugging Face folder or a PEFT adapter's, local or in gs://, or a
            hub id. An adapter is merged into its base.
        dtype: bfloat16 or float32, for the activations and the large weights. By default a run
            has the one that it was trained in, and any other model bfloat16, unless its config
            says float32.
        kernels: "auto" picks by device; "triton" does so with no Hopper kernel; "xla" uses no
            Pallas kernel; "interpret" and "interpret_gpu" interpret the TPU's and Triton's kernels.
        packed: Whether to hold the routed experts in MXFP4, in which they have no gradient. By
            default they are if they were stored or trained so.
        step: Which of a run's checkpoints to load: its number, or "best". By default, its latest.
        base: For an adapter, the model to put it on, in place of the one that it names.

    Raises:
        ValueError: There is no such model or step, or a tensor is missing, unused or misshapen.
    """
    dtype = None if dtype is None else dtype_name(dtype)
    checkpoint = Checkpoint(source, step, base)
    dtype = dtype or checkpoint.config.dtype
    execution: dict[str, Any] = {"dtype": dtype, "kernels": kernels}
    config = dataclasses.replace(
        checkpoint.stored_config, scan_layers=True, remat="auto", **execution
    )
    packed = config.quantize_experts or checkpoint.is_packed() if packed is None else packed
    # Quantised training used its experts as they are once packed, so even plain ones go that way.
    model = checkpoint.read(config.plain(packed or config.quantize_experts), dtype)
    return convert(model, config.plain(packed), dtype).with_origin(checkpoint.origin())
