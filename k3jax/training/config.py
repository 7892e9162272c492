"""A training job's settings. docs/config.md describes every field."""

import dataclasses
import re

from k3jax.data.sources import SAMPLE
from k3jax.errors import require
from k3jax.model.config import ModelConfig
from k3jax.parallel.mesh import MeshConfig
from k3jax.settings import flatten
from k3jax.text.xtml import EFFORTS


class Default(float):
    """A value for pre-training that no user chose. training/defaults.py says what replaces it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig:
    train: str = SAMPLE
    eval: str | None = None  # None: a part of the training data is held out.
    holdout: float = 0.02
    holdout_from: str | None = None  # "everywhere" or "end". None is the first, in a new run.
    text_field: str = "text"
    encoding: str | None = None  # Of text files with no byte order mark. None: UTF-8.
    thinking: bool = True  # For the conversations that do not say.
    tokenizer: str = "bytes"
    vocab_size: int = 4096  # Of a BPE tokenizer that is trained on the data.
    batch_size: int = 16
    sequence_length: int = 128

    def __post_init__(self) -> None:
        require(
            self.holdout_from in (None, "everywhere", "end"),
            f"data.holdout_from must be everywhere or end, not {self.holdout_from!r}.",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    learning_rate: float = Default(3e-3)
    warmup_fraction: float = Default(0.01)
    final_fraction: float = 0.1
    weight_decay: float = Default(0.1)
    momentum: float = 0.95
    adam_b1: float = 0.9
    adam_b2: float = 0.95
    clip_norm: float | None = 1.0
    qk_clip: float | None = 100.0
    balance_experts: bool | None = None  # None: on, but in tuning.
    offload: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalConfig:
    every: int = 250
    max_tokens: int = 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every: int = 250
    keep: int = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProfileConfig:
    start: int = 5
    steps: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class RLConfig:
    tasks: tuple[str, ...] = ()  # With any, the run is one of reinforcement learning.
    eval_tasks: tuple[str, ...] = ()  # With none, the held-out tasks of the families in `tasks`.
    eval_count: int = 100
    harnesses: tuple[str, ...] = ("random",)
    groups: int = 8
    group_size: int = 8
    finished_fraction: float = 0.75
    clip_low: float = -0.2
    clip_high: float = 0.2
    drift_penalty: float = 0.1
    efforts: tuple[str, ...] = ()  # With none, "max", or "none" for a model in instruct mode.
    effort_limits: tuple[float, ...] = ()
    teachers: tuple[str, ...] = ()
    teacher_clip: float = 5.0
    judge_url: str | None = None
    judge_model: str | None = None
    verbosity_limit: float | None = 2.0
    mcp: str | None = None
    sandbox_url: str | None = None
    sandbox_template: str = "base"
    cache_tokens: int | None = None
    warm_up_episodes: int = 1500
    warm_up_steps: int = 400
    warm_up_learning_rate: float = 5e-3

    def __post_init__(self) -> None:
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


def split_teacher(teacher: str) -> tuple[str, str]:
    """`DOMAIN/EFFORT=SOURCE` to its two sides. The left one may be `DOMAIN`, or left out."""
    match = re.fullmatch(r"([\w*-]+(?:/\w+)?)=(.+)", teacher)
    return (match[1], match[2]) if match else ("*", teacher)


_POSITIVE = ("positive", lambda x: x > 0)
_FRACTION = ("from 0 to 1", lambda x: 0 <= x <= 1)
_BELOW_ONE = ("at least 0 and below 1", lambda x: 0 <= x < 1)
_NOT_NEGATIVE = ("0 or more", lambda x: x >= 0)
# Any other number must be positive.
_RANGES = {
    "seed": ("from 0 to 2^31 - 1", lambda x: 0 <= x < 2**31),
    "data.holdout": _BELOW_ONE,
    # Within these, one update cannot take a weight anywhere near overflow.
    "optimizer.learning_rate": _FRACTION,
    "optimizer.weight_decay": _FRACTION,
    "optimizer.warmup_fraction": _FRACTION,
    "optimizer.final_fraction": _FRACTION,
    "optimizer.momentum": _BELOW_ONE,
    "optimizer.adam_b1": _BELOW_ONE,
    "optimizer.adam_b2": _BELOW_ONE,
    "eval.every": _NOT_NEGATIVE,
    "checkpoint.every": _NOT_NEGATIVE,
    "profile.steps": _NOT_NEGATIVE,
    "rl.finished_fraction": ("above 0 and at most 1", lambda x: 0 < x <= 1),
    "rl.clip_low": ("negative", lambda x: x < 0),
    "rl.drift_penalty": _NOT_NEGATIVE,
    "rl.warm_up_learning_rate": _FRACTION,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: int = 1000
    stop_at: int | None = None
    seed: int = 0
    log_every: int = 10
    accumulation_steps: int = 1
    init_from: str | None = None
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    profile: ProfileConfig = ProfileConfig()
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    rl: RLConfig = RLConfig()

    def __post_init__(self) -> None:
        for key, value in flatten(dataclasses.asdict(self)).items():
            if type(value) in (int, float, Default) and not key.startswith(("model.", "mesh.")):
                description, holds = _RANGES.get(key, _POSITIVE)
                require(holds(value), f"{key} must be {description}, not {value}.")
        require(self.data.train, "data.train is empty; give a file, a glob or a token store.")
        require(
            self.data.batch_size % self.accumulation_steps == 0,
            f"accumulation_steps ({self.accumulation_steps}) must divide data.batch_size "
            f"({self.data.batch_size}).",
        )

    @property
    def last_step(self) -> int:
        return min(self.steps, self.stop_at or self.steps)

    @property
    def is_tuning(self) -> bool:
        """Whether it starts from a trained model. RL always does, if only from its warm-up's."""
        return bool(self.init_from or self.rl.tasks)

    @property
    def efforts(self) -> tuple[str, ...]:
        return (self.rl.efforts or ("max",)) if self.data.thinking else ("none",)

    def is_due(self, step: int, every: int) -> bool:
        """What is done `every` so many steps, or never for 0, is also done after the last."""
        return step == self.last_step or (every > 0 and step % every == 0)
