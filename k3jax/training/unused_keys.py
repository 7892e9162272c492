"""Finds the settings that a run of this kind will not read, so that none is ignored in silence."""

import dataclasses
from typing import Any

from k3jax.model.config import EXECUTION_KEYS, TUNING_KEYS, ModelConfig
from k3jax.settings import flatten
from k3jax.training.config import Default, TrainConfig


def unused_keys(config: TrainConfig, model: ModelConfig, tokenizer_is_given: bool) -> list[str]:
    """A sentence for each reason. `tokenizer_is_given` by `init_from` or by a token store."""
    given, defaults = (flatten(dataclasses.asdict(each)) for each in (config, TrainConfig()))
    changed = [
        key
        for key, value in given.items()
        if value != defaults[key] and not isinstance(value, Default)
    ]

    def among(*prefixes: str) -> list[str]:
        return [key for key in changed if key.startswith(prefixes)]

    is_rl, rl, data = bool(config.rl.tasks), config.rl, config.data
    # RL's warm-up made its tokenizer from these same keys.
    is_warmed_up = is_rl and (config.init_from or "").endswith("/warm_up")
    decay = config.optimizer.weight_decay
    own = {f"model.{key}" for key in (*EXECUTION_KEYS, *TUNING_KEYS)}
    used: dict[str, Any] = flatten({"model": dataclasses.asdict(model)})
    reasons = {
        "there are no rl.tasks": not is_rl and among("rl."),
        "RL makes its own data": is_rl
        and among("data.train", "data.eval", "data.holdout", "eval.max_tokens", "profile."),
        "there is no rl.judge_url": is_rl and not rl.judge_url and among("rl.judge_model"),
        "there is no rl.sandbox_url": is_rl and not rl.sandbox_url and among("rl.sandbox_template"),
        "there are no rl.teachers": is_rl and not rl.teachers and among("rl.teacher_clip"),
        "data.eval is given": not is_rl
        and data.eval
        and among("data.holdout") * (data.holdout != TrainConfig.data.holdout),
        "the model or the token store has its own tokenizer": tokenizer_is_given
        and not is_warmed_up
        and among("data.tokenizer", "data.vocab_size"),
        "data.tokenizer is not bpe": not tokenizer_is_given
        and data.tokenizer != "bpe"
        and among("data.vocab_size"),
        "the model in init_from decides its own shape": config.init_from
        and [key for key in among("model.") if key not in own and given[key] != used[key]],
        "there is no model.lora_rank": not model.lora_rank and among("model.lora_alpha"),
        "LoRA trains only its adapters, by AdamW": model.lora_rank
        and among("optimizer.momentum", "optimizer.offload", "optimizer.qk_clip")
        + ["optimizer.weight_decay"] * (type(decay) is float and decay > 0)
        + among("optimizer.balance_experts") * bool(config.optimizer.balance_experts),
        "profile.steps is 0": not is_rl and not config.profile.steps and among("profile.start"),
    }
    return [f"Not used, since {why}: {', '.join(keys)}." for why, keys in reasons.items() if keys]
