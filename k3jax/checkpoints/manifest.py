"""A run's run.json, which is read, checked and upgraded here alone. See docs/formats.md.

A run has stages. Each may have longer rows than the last, other data, another batch size and
another learning rate. The manifest describes the present stage, and its `stages` keep the others.
"""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import StrictBool, StrictInt

from k3jax.errors import UserError
from k3jax.files import check_version, json_bytes, read_json, write_atomically
from k3jax.model.config import ModelConfig
from k3jax.settings import from_dict, wanted_by

FORMAT_VERSION = 2

# The optimiser's keys whose defaults depend on the kind of run.
DefaultedKey = Literal["learning_rate", "warmup_fraction", "weight_decay", "balance_experts"]


class _Section(pydantic.BaseModel, frozen=True, extra="allow"):
    """Part of the training config. Loading a model must not import training, so only the keys that
    the manifest's readers need are typed. The rest are kept, and checked when the run resumes."""


class StoredData(_Section, frozen=True):
    train: str | tuple[str, ...]
    eval: str | None = None
    holdout_from: Literal["everywhere", "end"] | None = None
    thinking: StrictBool = True
    batch_size: StrictInt
    sequence_length: StrictInt


class StoredRL(_Section, frozen=True):
    tasks: tuple[str, ...] = ()
    prompts: str | None = None
    efforts: tuple[str, ...] = ()


class StoredConfig(_Section, frozen=True):
    init_from: str | None = None
    data: StoredData
    rl: StoredRL = StoredRL()

    def to_dict(self) -> dict[str, Any]:
        """Just the keys that were stored, so that any others take `TrainConfig`'s defaults."""
        return self.model_dump(exclude_unset=True)


class Sources(pydantic.BaseModel, frozen=True):
    """Digests of the models that the run began from, which are known by content and not by name."""

    init_from: str | None = None
    teachers: tuple[str, ...] = ()


class PastStage(pydantic.BaseModel, frozen=True):
    end: StrictInt  # Its last step.
    config: StoredData
    data: dict[str, str]
    stores: dict[str, str]
    settings: dict[str, Any] = {}  # Its other parts of the config that a later stage may change.


@dataclasses.dataclass(frozen=True)
class Stage:
    """Where the present stage began."""

    number: int = 0
    step: int = 0
    tokens: int = 0


def _as_model_config(stored: object) -> ModelConfig:
    if isinstance(stored, ModelConfig):
        return stored
    if not isinstance(stored, dict):
        raise UserError(f"model must be a section, not {stored!r}.")
    return from_dict(ModelConfig, stored, "model.")


StoredModel = Annotated[
    ModelConfig,
    pydantic.PlainValidator(_as_model_config),
    pydantic.PlainSerializer(lambda model: dataclasses.asdict(model)),
]


class Manifest(pydantic.BaseModel, frozen=True):
    config: StoredConfig  # As it was given.
    model: StoredModel  # With what the tokenizer and `init_from` decide filled in.
    data: dict[str, str]  # The SHA-256 of each split's tokens.
    stores: dict[str, str] = {}  # Each split's folder in tokens/, by default the split's name.
    stages: tuple[PastStage, ...] = ()
    sources: Sources = Sources()
    defaults: tuple[DefaultedKey, ...] = ()  # The keys that the user left alone.
    thinking: StrictBool = True  # False if its data, or the model it began from, never thinks.
    loss_fn: str | None = None  # The name of the user's loss. None: the default loss.

    @property
    def thinks(self) -> bool:
        """Whether the run's model is to be prompted in thinking mode."""
        rl = self.config.rl
        never_thinks_in_rl = bool(rl.tasks or rl.prompts) and set(rl.efforts) == {"none"}
        return self.config.data.thinking and self.thinking and not never_thinks_in_rl

    @property
    def present_stage(self) -> Stage:
        stage = Stage()
        for past in self.stages:
            step_tokens = past.config.batch_size * past.config.sequence_length
            tokens = stage.tokens + (past.end - stage.step) * step_tokens
            stage = Stage(stage.number + 1, past.end, tokens)
        return stage

    def with_stage_ended(self, step: int) -> Self:
        config = self.config.to_dict()
        settings = {"stage": config.get("stage", 0), "optimizer": config.get("optimizer", {})}
        ended = PastStage(
            end=step, config=self.config.data, data=self.data, stores=self.stores, settings=settings
        )
        return self.model_copy(update={"stages": (*self.stages, ended)})

    def as_of_step(self, step: int) -> Self:
        """Forgets the stages that began after `step` was taken."""
        earlier = tuple(stage for stage in self.stages if stage.end < step)
        if len(earlier) == len(self.stages):
            return self
        then = self.stages[len(earlier)]
        config = self.config.model_copy(update={"data": then.config, **then.settings})
        return self.model_copy(
            update={"config": config, "data": then.data, "stores": then.stores, "stages": earlier}
        )

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)

    def _from_version_1(self) -> Self:
        """Version 1 always held out the end of the data, and had no key that said so."""
        upgraded = self.to_dict()
        earlier = [stage["config"] for stage in upgraded.get("stages", ())]
        for data in (*earlier, upgraded["config"]["data"]):
            data["holdout_from"] = "end"
        return self.model_validate(upgraded)


def read_manifest(path: Path) -> Manifest | None:
    """Returns None for a folder that a trainer has claimed, but has not yet described."""
    stored = read_json(path)
    check_version(stored, FORMAT_VERSION, path)
    version = stored.pop("format_version")
    if not stored:
        return None
    try:
        manifest = Manifest.model_validate(stored)
    except pydantic.ValidationError as error:
        raise UserError(_complaint(path, error)) from None
    return manifest._from_version_1() if version == 1 else manifest


def write_manifest(path: Path, manifest: Manifest | None) -> None:
    contents = manifest.to_dict() if manifest else {}
    write_atomically(path, json_bytes({"format_version": FORMAT_VERSION, **contents}))


def _complaint(path: Path, error: pydantic.ValidationError) -> str:
    fault = error.errors()[0]
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "value_error":  # From `ModelConfig`, which names the key itself.
        return f"{path} describes a model that cannot be built: {fault['ctx']['error']}"
    cause = f"{key} must be {wanted_by(fault)}, not {fault['input']!r}"
    if fault["type"] == "missing":
        cause = f"{key} is missing"
    return f"{path} is damaged: {cause}; mend that key, or restore the file from a copy."
