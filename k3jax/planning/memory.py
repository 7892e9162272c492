"""What a device holds in a step, and what to change if that is too much."""

import math

import jax

from k3jax.model.accounting import abstract_model
from k3jax.model.config import ModelConfig
from k3jax.model.trees import bytes_per_device, on_devices
from k3jax.model.weights import differentiated_leaves
from k3jax.parallel.chips import GIB, GPUS_A_HOST, Chip, gpu_memory_fraction
from k3jax.parallel.sharding import shards
from k3jax.training.compiling import abstract_state, micro_batch_layout
from k3jax.training.config import TrainConfig

WORKING = "working space"
MOST_GPU_FRACTION = 0.9  # NCCL and the driver need the rest.


def known_memory(config: TrainConfig, model: ModelConfig) -> dict[str, int]:
    """The bytes by kind that follow from the shapes. Only the compiler knows the rest."""
    state = abstract_state(model, config.optimizer)
    as_used = on_devices(abstract_model(model, model.dtype))  # A micro-batch's are in that dtype.
    gradients = bytes_per_device(differentiated_leaves(as_used, model))
    if config.accumulation_steps > 1:
        gradients += _sum_of_gradients(config, model)
    return {
        "weights": bytes_per_device(state.model),
        "optimizer state": bytes_per_device(state.optimizer),
        "gradients": gradients,
        "saved activations": 0 if model.offloads else _sublayers_inputs(config, model),
    }


def known_host_memory(config: TrainConfig, model: ModelConfig) -> int:
    """What each device offloads."""
    state = bytes_per_device(abstract_state(model, config.optimizer), on_host=True)
    return state + (_sublayers_inputs(config, model) if model.offloads else 0)


def _sum_of_gradients(config: TrainConfig, model: ModelConfig) -> int:
    """The second copy that accumulation takes."""
    weights = abstract_state(model, config.optimizer).model
    return bytes_per_device(differentiated_leaves(weights, model))


def _sublayers_inputs(config: TrainConfig, model: ModelConfig) -> int:
    tokens = micro_batch_layout(config, model).update(dtype=jax.numpy.dtype(model.dtype))
    return 2 * len(model.layers) * bytes_per_device(tokens) * model.width


def advise(
    config: TrainConfig, model: ModelConfig, memory: dict[str, int], chip: Chip, slices: int
) -> list[str]:
    """The changes that would each free a good part of what is missing, the cheapest first."""
    mesh, limit, advice = jax.sharding.get_abstract_mesh(), chip.hbm_bytes, []
    state = sum(memory[kind] for kind in ("weights", "optimizer state", "gradients"))
    layout = micro_batch_layout(config, model)
    rows, length = layout.sharding.shard_shape(layout.shape)
    replicas = shards("data") // slices
    if replicas > 1 and state > limit / 10:
        advice.append(
            f"Set mesh.data={slices} and mesh.fsdp={shards('fsdp') * replicas}: each replica along "
            "mesh.data holds all the weights."
        )
    if state / replicas > 0.75 * limit:
        least = math.ceil(mesh.size / slices * state / replicas / (0.75 * limit))
        least += -least % GPUS_A_HOST if chip.cuda and least > GPUS_A_HOST else 0
        larger = f"{least:,} such devices or more, or "
        advice.append(
            f"Use {larger * (least <= chip.most_chips * chip.devices)}chips with more memory, so "
            "that the weights, gradients and optimizer state leave a quarter of it free."
        )
    if not config.optimizer.offload and memory["optimizer state"] > limit / 10:
        advice.append(
            "Set optimizer.offload=true, which moves most of "
            f"{memory['optimizer state'] / GIB:,.1f} GiB to the host."
        )
    if chip.cuda and sum(memory.values()) < MOST_GPU_FRACTION * chip.hbm_gib * GIB:
        advice.append(
            f"Set XLA_CLIENT_MEM_FRACTION={MOST_GPU_FRACTION} for the job and for its plan: JAX "
            f"now takes {gpu_memory_fraction():.0%} of each GPU."
        )
    if sum(memory.values()) - state < limit / 10:
        return advice
    if model.remat == "none" or (model.kept_levels and not model.remat.endswith("auto")):
        advice.append("Set model.remat=auto, so that only the activations that fit are kept.")
    if rows > 1:
        second = _sum_of_gradients(config, model) if config.accumulation_steps == 1 else 0
        needed = (sum(memory.values()) - state) / max(limit - state - second, 1)
        factor = next((n for n in range(2, rows) if rows % n == 0 and n >= needed), rows)
        advice.append(
            f"Set accumulation_steps={config.accumulation_steps * factor} or more: a device now "
            f"takes {rows} rows at once."
        )
    if not model.offloads and memory["saved activations"] > limit / 10:
        advice.append(
            f"Set model.remat=offload,auto, which moves "
            f"{memory['saved activations'] / GIB:,.1f} GiB to the host."
        )
    if rows == 1:
        advice.append(
            f"Raise mesh.context or mesh.tensor: a device now takes {length:,} tokens of a row."
        )
    return advice
