"""About 125M active parameters, with the head sizes of the real model, for one TPU v5e."""

from ml_collections import ConfigDict

import k3jax


def get_config() -> ConfigDict:
    config = k3jax.get_config()
    config.steps = 10_000
    config.model.update(
        width=768,
        layers="KKKM" * 3,
        residual_block=4,
        kda_heads=6,
        kda_head_size=128,
        mla_heads=6,
        query_rank=384,
        kv_rank=256,
        key_size=128,
        shared_key_size=64,
        value_size=128,
        dense_hidden=3072,
        experts=32,
        experts_per_token=4,
        expert_hidden=512,
        expert_width=384,
        shared_experts=2,
        dtype="bfloat16",
    )
    config.data.update(tokenizer="bpe", vocab_size=32_768, batch_size=32, sequence_length=2048)
    config.accumulation_steps = 2
    config.optimizer.learning_rate = 2e-3
    config.mesh.fsdp = -1
    return config
