"""LoRA on K3, with its experts left in MXFP4. Give it init_from and data.train."""

from ml_collections import ConfigDict

import k3jax


def get_config() -> ConfigDict:
    config = k3jax.get_config("k3")
    config.model.update(lora_rank=16, packed_experts=True)
    config.data.update(batch_size=128, sequence_length=4096)
    config.accumulation_steps = 4
    config.mesh.update(fsdp=1, expert=-1)
    return config
