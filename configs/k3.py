"""The text model of Kimi K3, 2.78T parameters, at 8K tokens on v5p:8x8x16.

Moonshot did not publish its batch or its rates.
"""

from ml_collections import ConfigDict

import k3jax


def get_config() -> ConfigDict:
    config = k3jax.get_config()
    config.model.update(
        vocab_size=163_840,
        width=7168,
        layers="KKKM" * 23 + "M",
        residual_block=12,
        kda_heads=96,
        kda_head_size=128,
        mla_heads=96,
        query_rank=1536,
        kv_rank=512,
        key_size=128,
        shared_key_size=64,
        value_size=128,
        dense_hidden=33_792,
        experts=896,
        experts_per_token=16,
        expert_hidden=3072,
        expert_width=3584,
        shared_experts=2,
        pad_id=163_839,
        stop_ids=(163_586,),
        dtype="bfloat16",
    )
    config.data.update(batch_size=4096, sequence_length=8192)
    config.optimizer.learning_rate = 2e-4
    config.accumulation_steps = 4
    config.mesh.update(fsdp=-1, expert=64)
    return config
