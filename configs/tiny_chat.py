"""Fine-tunes the run of `tiny` on synthetic conversations, in which it learns to call tools."""

from ml_collections import ConfigDict

import k3jax


def get_config() -> ConfigDict:
    config = k3jax.get_config("tiny")
    config.init_from = "./runs/tiny"
    config.steps = 550
    config.model.remat = "none"  # It has memory to spare, and this is faster.
    config.data.update(
        train="sample:chat", eval="sample:chat_held_out", batch_size=2, sequence_length=1280
    )
    # It has a whole new format to learn and little to forget, so it trains as hard as at first.
    config.optimizer.update(
        learning_rate=6e-3, warmup_fraction=0.01, weight_decay=0.01, balance_experts=True
    )
    config.mesh.update(data=1, context=-1)  # Two rows cannot be shared out, but their tokens can.
    return config
