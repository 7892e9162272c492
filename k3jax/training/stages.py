"""When a resumed run begins a new stage, and what that stage may change."""

from k3jax.training.config import TrainConfig

# Besides those that any resumed run may change.
_DATA_KEYS = ("batch_size", "train", "weights", "eval", "text_field", "encoding")
_RATE_KEYS = ("learning_rate", "schedule", "warmup_fraction", "decay_fraction", "final_fraction")
STAGE_KEYS = (*(f"data.{key}" for key in _DATA_KEYS), *(f"optimizer.{key}" for key in _RATE_KEYS))


def is_new_stage(config: TrainConfig, stored: TrainConfig) -> bool:
    return config.stage > stored.stage or config.data.sequence_length > stored.data.sequence_length


def changed_by_stage(config: TrainConfig, stored: TrainConfig) -> tuple[str, ...]:
    """The keys in which `config` may differ. Neither the stage nor the rows' length may fall."""
    if not is_new_stage(config, stored):
        return ()
    risen = {
        "stage": config.stage > stored.stage,
        "data.sequence_length": config.data.sequence_length > stored.data.sequence_length,
    }
    return (*STAGE_KEYS, *(key for key, has_risen in risen.items() if has_risen))
