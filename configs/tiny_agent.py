"""A tiny agent learns to use tools from scripts, and then which edit a task wants from rewards."""

from ml_collections import ConfigDict

import k3jax


def get_config() -> ConfigDict:
    config = k3jax.get_config()
    config.steps = 50
    config.log_every = 1
    config.eval.every = config.checkpoint.every = 10
    config.model.update(width=96, layers="KM", kda_heads=2, dense_hidden=192, remat="none")
    config.model.update(experts=4, expert_hidden=64)
    config.data.update(
        tokenizer="bpe", vocab_size=1024, thinking=False, batch_size=8, sequence_length=448
    )
    config.optimizer.update(learning_rate=3e-4, momentum=0.9, weight_decay=0.01)
    config.optimizer.update(warmup_fraction=0.01, balance_experts=True)
    config.rl.update(
        tasks=("sample:edit",), harnesses=("tools=shell|terminal+prompt=none|brief|terse",)
    )
    config.rl.update(groups=16, group_size=4)
    return config
