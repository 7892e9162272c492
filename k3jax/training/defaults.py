"""Settles the settings that a user has left alone, which depend on the kind of run.

Pre-training's learning rate wrecks a trained model, and a pre-training preset is often what a
fine-tuning job starts from. So such values are marked as `Default`, and give way.
"""

import dataclasses
from typing import Any

from k3jax.model.config import ModelConfig
from k3jax.training.config import Default, TrainConfig

OPTIMIZER_KEYS = ("learning_rate", "warmup_fraction", "weight_decay", "balance_experts")


def tuning_values(model: ModelConfig, is_rl: bool) -> dict[str, Any]:
    """A weight's size falls with the width, and so does the rate: it is 1.1e-5 for K3."""
    rate = min(3e-4, 0.08 / model.width)
    if model.lora_rank:  # An adapter moves its matrix far less than the same rate would directly.
        rate = min(5e-4, 10 * rate)
    rate /= 3 if is_rl else 1  # Its gradients are far noisier.
    return dict(zip(OPTIMIZER_KEYS, (float(f"{rate:.2g}"), 0.05, 0.0, False), strict=True))


def marked_as_defaults(optimizer: dict[str, Any]) -> dict[str, Any]:
    """Those of a pre-training preset's or run's settings that must give way in tuning."""
    return {key: Default(optimizer[key]) for key in OPTIMIZER_KEYS[:-1]} | {
        "balance_experts": False if optimizer["balance_experts"] is False else None
    }


def left_alone(config: TrainConfig) -> list[str]:
    values = {key: getattr(config.optimizer, key) for key in OPTIMIZER_KEYS}
    return [key for key, value in values.items() if value is None or isinstance(value, Default)]


def for_a_new_run(config: TrainConfig, model: ModelConfig) -> TrainConfig:
    values = dataclasses.asdict(config.optimizer) | {"balance_experts": True}
    if config.is_tuning:
        values = tuning_values(model, bool(config.rl.tasks))
    return _settled(config, values, "everywhere")


def as_stored(config: TrainConfig, stored: TrainConfig) -> TrainConfig:
    """A run resumes with the values that it began with."""
    return _settled(config, dataclasses.asdict(stored.optimizer), stored.data.holdout_from)


def _settled(config: TrainConfig, values: dict[str, Any], holdout_from: str | None) -> TrainConfig:
    chosen = {key: values[key] for key in left_alone(config)}
    plain: Any = {key: float(x) if isinstance(x, Default) else x for key, x in chosen.items()}
    return dataclasses.replace(
        config,
        optimizer=dataclasses.replace(config.optimizer, **plain),
        data=dataclasses.replace(
            config.data, holdout_from=config.data.holdout_from or holdout_from
        ),
    )
