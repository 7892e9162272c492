"""The engine's settings, and the sizes that follow from them on the current mesh."""

import dataclasses
import math
import os

import jax

from k3jax.errors import require
from k3jax.inference.sequences import Sizes
from k3jax.model.cache import empty_cache
from k3jax.model.config import ModelConfig
from k3jax.model.trees import bytes_per_device, on_devices
from k3jax.parallel.sharding import BATCH, SEQUENCE, shards
from k3jax.settings import check_types
from pallas_kernels.arrays import ceil_div
from pallas_kernels.devices import target_platform

GIB = 2**30
LONGEST_CONTEXT = 2**20  # K3's, and Kimi Linear's.
CPU_CONTEXT = 2**15
DRAFT_TOKENS = {"ngram": 7, "mtp": 3}  # The default for each way to speculate.
MOST_DRAFT_TOKENS = 15  # Verifying takes memory and time by the square of their number.


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """None picks by the device. docs/engine.md describes every field."""

    slots: int = 32
    context: int | None = None
    prefill_chunk: int | None = None
    prefix_cache: bool = True
    hash_block_size: int = 64
    page_size: int | None = None
    cache_tokens: int | None = None
    host_cache_gib: float | None = None
    speculate: str | None = None
    draft_tokens: int | None = None

    def __post_init__(self) -> None:
        check_types(self, "")
        for name, value in vars(self).items():
            least = 0 if name in ("host_cache_gib", "prefix_cache") else 1
            if isinstance(value, int | float):
                require(value >= least, f"{name} must be {least} or more, not {value}.")
        require(
            self.speculate is None or self.speculate in DRAFT_TOKENS,
            f"speculate must be {' or '.join(DRAFT_TOKENS)}, not {self.speculate!r}.",
        )
        require(
            self.speculate or not self.draft_tokens,
            "draft_tokens does nothing without speculate; set that to ngram or mtp.",
        )
        require(
            (self.draft_tokens or 0) <= MOST_DRAFT_TOKENS,
            f"draft_tokens must be {MOST_DRAFT_TOKENS} or less, not {self.draft_tokens}.",
        )


def _page_size(options: EngineConfig) -> int:
    """The tokens in a page of the KV cache, which is split between a replica's devices.

    On a TPU each device's share must fill whole registers of 128, and should be long enough that
    attending to one page hides the time to fetch the next.
    """
    stripes, is_tpu = shards(SEQUENCE), target_platform() == "tpu"
    unit = math.lcm(options.hash_block_size, stripes * (128 if is_tpu else 1))
    least = max(4 * options.hash_block_size, 512 * stripes if is_tpu else 256)
    size = options.page_size or ceil_div(least, unit) * unit
    require(
        size % unit == 0,
        f"page_size must be a multiple of {unit}, to suit hash_block_size and these devices, not "
        f"{size}.",
    )
    return size


def unit_bytes(model: ModelConfig, page_size: int) -> tuple[int, int]:
    """The bytes that one slot, and one block, take on each device of their replica."""
    cache = on_devices(jax.eval_shape(lambda: empty_cache(model, 1, 1, page_size)))
    block = bytes_per_device(cache.pop("pool"))
    return bytes_per_device(cache), block


def cache_bytes(sizes: Sizes, model: ModelConfig) -> int:
    """What the slots and the pool take of each device."""
    slot_bytes, block_bytes = unit_bytes(model, sizes.page_size)
    return sizes.slots * slot_bytes + sizes.blocks * block_bytes


def _blocks_for_all(model: ModelConfig, slots: int, context: int, page_size: int) -> int:
    slot_bytes, block_bytes = unit_bytes(model, page_size)
    return slots * (ceil_div(context, page_size) + 2 * ceil_div(slot_bytes, block_bytes))


def tokens_for_all(model: ModelConfig, slots: int, context: int) -> int:
    """The `cache_tokens` at which every slot can fill its context and keep two snapshots."""
    page_size = _page_size(EngineConfig())
    return page_size * _blocks_for_all(model, slots, context, page_size)


def host_share() -> int:
    """The most that each of this process's devices may take of the host's memory by default."""
    mesh = jax.sharding.get_mesh()
    devices = 1 if mesh.empty else max(len(mesh.local_devices), 1)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4 // devices


def choose_sizes(
    options: EngineConfig, model: ModelConfig, room: int | None, host_room: int
) -> Sizes:
    """`room` is the bytes of each device that the cache may take, or None on a CPU."""
    page_size = _page_size(options)
    slot_bytes, block_bytes = unit_bytes(model, page_size)
    snapshot_blocks = ceil_div(slot_bytes, block_bytes)
    context = options.context or (CPU_CONTEXT if room is None else LONGEST_CONTEXT)
    if options.cache_tokens:
        blocks = ceil_div(options.cache_tokens, page_size)
    elif room is None:
        wanted = 4 * ceil_div(context, page_size) + 4 * options.slots * snapshot_blocks
        blocks = min(wanted, host_room // block_bytes)
    else:
        usable = _blocks_for_all(model, options.slots, context, page_size)
        blocks = min(usable, (room - options.slots * slot_bytes) // block_bytes)
    require(
        blocks >= 1,
        f"The weights, {options.slots} slots of {slot_bytes / GIB:.2f} GiB and a step's working "
        "space leave no memory for the cache; use more devices, fewer slots, or a smaller "
        "prefill_chunk.",
    )
    require(
        not options.context or context <= blocks * page_size,
        f"A context of {context:,} tokens does not fit the cache, which holds "
        f"{blocks * page_size:,}; lower context, or give the cache more room.",
    )
    if not options.prefix_cache:
        host_bytes = 0
    elif options.host_cache_gib is not None:
        host_bytes = int(options.host_cache_gib * GIB)
    else:
        host_bytes = min(blocks * block_bytes * (1 if room is None else 2), host_room)
    return Sizes(
        slots=options.slots,
        blocks=blocks,
        host_blocks=host_bytes // block_bytes,
        snapshot_blocks=snapshot_blocks,
        page_size=page_size,
        hash_block_size=options.hash_block_size,
        prefill_chunk=options.prefill_chunk or (256 if room is None else 1024),
        context=min(context, blocks * page_size),
        prefix_cache=options.prefix_cache,
        speculate=options.speculate,
        draft_tokens=options.draft_tokens or DRAFT_TOKENS.get(options.speculate or "", 0),
    )


def describe_sizes(sizes: Sizes, model: ModelConfig) -> str:
    block_bytes, replicas = unit_bytes(model, sizes.page_size)[1], shards(BATCH)
    hashing = (
        f"Prefixes are hashed every {sizes.hash_block_size:,} tokens, a snapshot takes "
        f"{sizes.snapshot_blocks} block(s), and {sizes.host_blocks:,} more can wait on the host."
    )
    return (
        f"Cache: {replicas * sizes.blocks * sizes.page_size:,} tokens, for a context of "
        f"{sizes.context:,}. Each of {replicas} replica(s) has {sizes.slots} slots and "
        f"{sizes.blocks:,} blocks of {sizes.page_size:,} tokens "
        f"({sizes.blocks * block_bytes / GIB:,.2f} GiB a device). "
        f"{hashing if sizes.prefix_cache else 'The prefix cache is off.'}"
    )
