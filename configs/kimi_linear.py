"""Kimi-Linear-48B-A3B, on v5p:2x2x2: the same code as K3, with every switch the other way."""

from ml_collections import ConfigDict

import k3jax


def get_config() -> ConfigDict:
    config = k3jax.get_config("k3")
    config.model.update(
        width=2304,
        layers="KKKM" * 6 + "KKM",
        residual_block=None,
        kda_heads=32,
        decay_lower_bound=None,
        kda_full_rank_gate=False,
        mla_heads=32,
        query_rank=None,
        mla_gate=False,
        activation="silu",
        situ_gate_cap=1.0,
        situ_up_cap=None,
        dense_hidden=9216,
        experts=256,
        experts_per_token=8,
        expert_hidden=1024,
        expert_width=None,
        expert_norm=False,
        shared_experts=1,
        routed_scale=2.446,
    )
    config.data.batch_size = 8
    config.accumulation_steps = 1
    config.mesh.expert = 8
    return config
