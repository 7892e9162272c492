"""A tiny model is taught to guess whether a number is odd or even, and rewarded for being right."""

import k3jax


def reward(reply: str, record: dict[str, str]) -> float:
    return reply.rpartition(": ")[2] == record["answer"]


def get_config() -> object:
    config = k3jax.get_config()
    config.steps, config.eval.every, config.data.sequence_length = 100, 20, 192
    config.model.update(width=96, layers="KM", kda_heads=2, experts=4, remat="none")
    config.data.update(train="sample:parity", tokenizer="bpe", vocab_size=570, thinking=False)
    config.optimizer.update(learning_rate=3e-3, momentum=0.5, schedule="constant")
    config.rl.update(prompts="sample:parity", reward=f"{__file__}:reward", eval_count=200)
    config.rl.update(groups=16, group_size=4, finished_fraction=1.0, warm_up_steps=100)
    return config
