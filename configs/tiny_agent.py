"""A tiny agent learns to use tools from scripts, and then which edit a task wants from rewards."""

from ml_collections import ConfigDict

import k3jax


def get_config() -> ConfigDict:
    config = k3jax.get_config()
    config.steps = 60
    config.log_every = 1
    config.model.update(width=96, layers="KKM", kda_heads=2, mla_heads=2, remat="none")
    config.model.update(dense_hidden=192, experts=4, expert_hidden=64)
    config.data.update(
        tokenizer="bpe", vocab_size=1024, thinking=False, batch_size=8, sequence_length=512
    )
    config.optimizer.update(learning_rate=1e-3, momentum=0.8, weight_decay=0.0)
    config.optimizer.update(balance_experts=False)
    config.eval.every = config.checkpoint.every = 10
    config.rl.update(
        tasks=("sample:edit",),
        harnesses=("tools=shell|terminal|files+prompt=none|brief|terse",),
        warm_up_steps=200,
    )
    return config
