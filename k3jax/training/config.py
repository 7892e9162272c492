"""A training job's settings, and the defaults that depend on the kind of run.

docs/config.md describes every field.
"""

import dataclasses
import itertools
import re
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from k3jax.checkpoints.manifest import DefaultedKey, Manifest
from k3jax.data.sources import SAMPLE
from k3jax.errors import UserError, require
from k3jax.model.config import ModelConfig
from k3jax.parallel.mesh import MeshConfig
from k3jax.settings import (
    BelowOne,
    Fraction,
    NegativeFloat,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveFraction,
    PositiveInt,
    check_types,
    from_dict,
)
from k3jax.text.xtml import EFFORTS, K3_EFFORTS

HoldoutFrom = Literal["everywhere", "end"]
OPTIMIZER_KEYS: tuple[DefaultedKey, ...] = get_args(DefaultedKey)


class Default(float):
    """A value for pre-training that no user chose, which `for_a_new_run` replaces in tuning.

    Pre-training's learning rate wrecks a trained model, and a pre-training preset is often what a
    fine-tuning job starts from. So such values are marked, and give way.
    """


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    train: str | tuple[str, ...] = SAMPLE
    weights: tuple[PositiveFloat, ...] = ()  # With none, each source counts by its size.
    eval: str | None = None  # None: a part of the training data is held out.
    holdout: BelowOne = 0.02
    holdout_from: HoldoutFrom | None = None  # None: everywhere, in a new run.
    text_field: str | tuple[str, ...] = "text"
    encoding: str | None = None  # Of text files with no byte order mark. None: UTF-8.
    thinking: bool = True  # For the conversations that do not say.
    preferences: bool = False  # With this, the run is one of DPO.
    tokenizer: str = "bytes"
    vocab_size: PositiveInt = 4096  # Of a BPE tokenizer that is trained on the data.
    batch_size: PositiveInt = 16
    sequence_length: PositiveInt = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    name: Literal["muon", "adamw"] = "muon"
    schedule: Literal["cosine", "wsd", "constant"] = "cosine"
    # With the rate and the decay at most 1, no update can take a weight anywhere near overflow.
    learning_rate: Fraction = Default(3e-3)
    warmup_fraction: Fraction = Default(0.01)
    final_fraction: Fraction = 0.1
    decay_fraction: PositiveFraction = 0.2
    weight_decay: Fraction = Default(0.1)
    momentum: BelowOne = 0.95
    adam_b1: BelowOne = 0.9
    adam_b2: BelowOne = 0.95
    clip_norm: PositiveFloat | None = 1.0
    qk_clip: PositiveFloat | None = 100.0
    balance_experts: bool | None = None  # None: on, but in tuning.
    mtp_weight: NonNegativeFloat = 0.3
    dpo_beta: PositiveFloat = 0.1
    offload: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalConfig:
    every: NonNegativeInt = 250
    max_tokens: PositiveInt = 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every: NonNegativeInt = 250
    keep: PositiveInt = 2
    keep_every: NonNegativeInt = 0
    keep_best: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProfileConfig:
    start: PositiveInt = 5
    steps: NonNegativeInt = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class RLConfig:
    tasks: tuple[str, ...] = ()  # With these or `prompts`, the run is one of RL.
    eval_tasks: tuple[str, ...] = ()  # With none, the held-out tasks of the families in `tasks`.
    prompts: str | None = None
    eval_prompts: str | None = None  # With none, some of `prompts` are held out.
    prompt_field: str = "prompt"
    reward: str | None = None
    max_tokens: PositiveInt | None = None
    eval_count: PositiveInt = 100
    harnesses: tuple[str, ...] = ("random",)
    groups: PositiveInt = 8
    group_size: PositiveInt = 8
    finished_fraction: PositiveFraction = 0.75
    temperature: PositiveFloat = 1.0
    kl_weight: NonNegativeFloat = 0.0
    clip_low: NegativeFloat = -0.2
    clip_high: PositiveFloat = 0.2
    drift_penalty: NonNegativeFloat = 0.1
    efforts: tuple[str, ...] = ()  # With none, "max", or "none" for a model in instruct mode.
    effort_limits: tuple[float, ...] = ()
    teachers: tuple[str, ...] = ()
    teacher_clip: PositiveFloat = 5.0
    judge_url: str | None = None
    judge_model: str | None = None
    verbosity_limit: PositiveFloat | None = 2.0
    mcp: str | None = None
    sandbox_url: str | None = None
    sandbox_template: str = "base"
    cache_tokens: PositiveInt | None = None
    speculate: Literal["ngram", "mtp"] | None = None
    warm_up_episodes: PositiveInt = 1500
    warm_up_steps: PositiveInt = 400
    warm_up_learning_rate: Fraction = 5e-3

    def __post_init__(self) -> None:
        require(not (self.tasks and self.prompts), "Give rl.tasks or rl.prompts, not both.")
        require(
            bool(self.prompts) == bool(self.reward),
            "rl.prompts and rl.reward go together: a file of prompts, and the function that scores "
            "a reply, like mine.py:reward. Set both, or neither.",
        )
        require(self.harnesses, "rl.harnesses is empty; name one, such as minimal.")
        require(
            set(self.efforts) <= {"none", *EFFORTS},
            f"rl.efforts must be some of none, {', '.join(EFFORTS)}, not {self.efforts}.",
        )
        require(
            len(self.effort_limits) in (0, len(self.efforts) or 1)
            and all(limit > 0 for limit in self.effort_limits),
            "rl.effort_limits must be empty, or have a positive number for each of rl.efforts.",
        )


def listed(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


def _check_sources(data: DataConfig) -> None:
    patterns, fields = listed(data.train), listed(data.text_field)
    count = len(patterns)
    require(count and all(patterns), "data.train is empty; give a file, a glob or a token store.")
    require(
        len(data.weights) in (0, count),
        f"data.weights has {len(data.weights)} number(s) for the {count} source(s) of data.train; "
        "give one for each, or none.",
    )
    require(
        len(fields) in (1, count),
        f"data.text_field has {len(fields)} name(s) for the {count} source(s) of data.train; give "
        "one for each, or one for all.",
    )
    require(
        len(set(zip(patterns, itertools.cycle(fields)))) == count,
        "data.train has a source twice; keep one, and give it more of data.weights.",
    )


def split_teacher(teacher: str) -> tuple[str, str]:
    """`DOMAIN/EFFORT=SOURCE` to its two sides. The left one may be `DOMAIN`, or left out."""
    match = re.fullmatch(r"([\w*-]+(?:/\w+)?)=(.+)", teacher)
    return (match[1], match[2]) if match else ("*", teacher)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: PositiveInt = 1000
    epochs: PositiveFloat | None = None  # Once the data is known, this decides `steps`.
    stop_at: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31, description="from 0 to 2^31 - 1")] = 0
    stage: NonNegativeInt = 0  # A resumed run that raises this begins a new stage.
    log_every: PositiveInt = 10
    accumulation_steps: PositiveInt = 1
    async_collectives: bool = False
    init_from: str | None = None
    init_step: PositiveInt | Literal["best"] | None = None
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    profile: ProfileConfig = ProfileConfig()
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    rl: RLConfig = RLConfig()

    def __post_init__(self) -> None:
        check_types(self, "")
        require(
            "medium" not in self.rl.efforts or "S" in self.model.layers or self.init_from,
            f"rl.efforts must be some of none, {', '.join(K3_EFFORTS)}; only K3.1 has medium.",
        )
        require(not (self.epochs and self.is_rl), "RL has no epochs; unset that, and set steps.")
        require(self.init_from or not self.init_step, "init_step is a step of init_from; set that.")
        require(
            not self.data.preferences or (self.init_from and not self.is_rl),
            "DPO tunes a model that can chat already; with data.preferences, set init_from, and "
            "no rl.tasks or rl.prompts.",
        )
        require(
            not self.rl.prompts or self.init_from or self.data.train != DataConfig.train,
            "RL on prompts needs a model that can chat; set init_from, or for a new model, set "
            "data.train to conversations that it is to learn from first.",
        )
        _check_sources(self.data)
        require(
            self.data.batch_size % self.accumulation_steps == 0,
            f"accumulation_steps ({self.accumulation_steps}) must divide data.batch_size "
            f"({self.data.batch_size}).",
        )

    @property
    def last_step(self) -> int:
        return min(self.steps, self.stop_at or self.steps)

    @property
    def is_rl(self) -> bool:
        return bool(self.rl.tasks or self.rl.prompts)

    @property
    def is_tuning(self) -> bool:
        """Whether it starts from a trained model. RL always does, if only from its warm-up's."""
        return bool(self.init_from or self.is_rl)

    @property
    def efforts(self) -> tuple[str, ...]:
        return (self.rl.efforts or ("max",)) if self.data.thinking else ("none",)

    def is_due(self, step: int, every: int) -> bool:
        """What is done `every` so many steps, or never for 0, is also done after the last."""
        return step == self.last_step or (every > 0 and step % every == 0)


def stored_config(manifest: Manifest, path: object) -> TrainConfig:
    """The config in the manifest that was read from `path`."""
    try:
        return from_dict(TrainConfig, manifest.config.to_dict())
    except UserError as error:
        raise UserError(f"{path} holds a config that cannot be used: {error}") from None


def tuning_values(model: ModelConfig, is_noisy: bool) -> dict[str, Any]:
    """A weight's size falls with the width, and so does the rate: it is 1.1e-5 for K3."""
    rate = min(3e-4, 0.08 / model.width)
    if model.lora_rank:  # An adapter moves its matrix far less than the same rate would directly.
        rate = min(5e-4, 10 * rate)
    if model.indexer == "warm_up":  # Nothing else learns, so there is nothing to harm.
        rate = 1e-3
    rate /= 3 if is_noisy else 1  # The gradients of RL and DPO are far noisier.
    return {
        "learning_rate": float(f"{rate:.2g}"),
        "warmup_fraction": 0.05,
        "weight_decay": 0.0,
        "balance_experts": False,
    }


def marked_as_defaults(optimizer: dict[str, Any]) -> dict[str, Any]:
    """Those of a pre-training preset's or run's settings that must give way in tuning."""
    numbers = (key for key in OPTIMIZER_KEYS if key != "balance_experts")
    marked: dict[str, Any] = {key: Default(optimizer[key]) for key in numbers}
    return marked | {"balance_experts": False if optimizer["balance_experts"] is False else None}


def left_alone(config: TrainConfig) -> list[DefaultedKey]:
    values = {key: getattr(config.optimizer, key) for key in OPTIMIZER_KEYS}
    return [key for key, value in values.items() if value is None or isinstance(value, Default)]


def for_a_new_run(config: TrainConfig, model: ModelConfig) -> TrainConfig:
    values = dataclasses.asdict(config.optimizer) | {"balance_experts": True}
    if config.is_tuning:
        values = tuning_values(model, config.is_rl or config.data.preferences)
    return _settled(config, values, "everywhere")


def as_stored(config: TrainConfig, stored: TrainConfig) -> TrainConfig:
    """A run resumes with the values that it began with."""
    return _settled(config, dataclasses.asdict(stored.optimizer), stored.data.holdout_from)


def _settled(
    config: TrainConfig, values: dict[str, Any], holdout_from: HoldoutFrom | None
) -> TrainConfig:
    chosen = {key: values[key] for key in left_alone(config)}
    plain: dict[str, Any] = {
        key: float(x) if isinstance(x, Default) else x for key, x in chosen.items()
    }
    return dataclasses.replace(
        config,
        optimizer=dataclasses.replace(config.optimizer, **plain),
        data=dataclasses.replace(
            config.data, holdout_from=config.data.holdout_from or holdout_from
        ),
    )
