"""A job for each kernel, in bfloat16, with a plain reference. They use K3's head sizes."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from k3jax.checking.kda_job import LOWER_BOUND, KdaJob
from pallas_kernels import kda, kda_step
from pallas_kernels.convolution.api import short_convolution
from pallas_kernels.delta_attention.pieces import kda_piece
from pallas_kernels.delta_attention.slots import Slots, step_in_slots
from pallas_kernels.devices import target_platform
from pallas_kernels.experts.api import grouped_matmul, layer_matmul
from pallas_kernels.experts.mxfp4 import GROUP, Packed, unpack
from pallas_kernels.gated_norm.api import gated_norm
from pallas_kernels.paged_attention.api import paged_attention, pool_dtype
from pallas_kernels.softmax_attention.api import causal_attention
from pallas_kernels.softmax_attention.latent import latent_attention, prefill_attention
from pallas_kernels.sparse_attention.api import Selection, sparse_attention
from pallas_kernels.sparse_attention.scores import IndexQueries


class Size(enum.IntEnum):
    TOY = 0  # For the interpreter.
    CHECKED = 1  # Several grid steps and ragged edges, but small enough for the host's reference.
    TIMED = 2  # As in a real model.

    def pick[T](self, *choices: T) -> T:
        return choices[self]


@dataclasses.dataclass(frozen=True)
class KernelJob:
    """Both functions take `constants` and the `inputs`, and return a tuple of arrays.

    `run` also takes `implementation` and `interpret`. The reference gets float32 inputs.
    """

    summary: str
    constants: Any
    inputs: Sequence[np.ndarray]
    run: Callable[..., tuple[Array, ...]]
    reference: Callable[..., tuple[Array, ...]]
    has_gradients: bool = True
    is_in_place: bool = False  # Its last output replaces its last input.


def noise(*shape: int, scale: float = 1, seed: int = 0) -> np.ndarray:
    """Equal shapes need different seeds."""
    rng = np.random.default_rng([seed, *shape])
    return (scale * rng.standard_normal(shape, np.float32)).astype(jnp.bfloat16)


def _documents(rows: int, tokens: int) -> np.ndarray:
    """Segment ids, with about four documents in a row."""
    starts = np.random.default_rng(0).random((rows, tokens)) < 3 / tokens
    return 1 + np.cumsum(starts, axis=1, dtype=np.int32)


def _kda_inputs(batch: int, tokens: int, heads: int) -> list[np.ndarray]:
    """What `kda` takes, ending with a state."""
    _, *inputs, _ = KdaJob(batch, tokens, heads).arrays()
    inputs[:4] = (x.reshape(batch, tokens, heads, -1) for x in inputs[:4])
    return [*inputs, noise(batch, heads, 128, 128).astype(np.float32)]


def benchmark_job(size: Size) -> KdaJob:
    """The one that peers are timed on too."""
    return KdaJob(tokens=128, heads=1) if size is Size.TOY else KdaJob()


def kda_benchmark(size: Size) -> KernelJob:
    job = benchmark_job(size)
    ids, *inputs, _ = job.arrays()

    def run(ids: Array, *inputs: Array, **options: Any) -> tuple[Array, ...]:
        return (job.ours(inputs, ids, **options),)

    summary = f"{job.tokens:,} tokens, {job.heads} heads"
    return KernelJob(summary, ids, inputs, run, Partial(run, implementation="reference"))


def kda_with_states(size: Size, shape: tuple[int, int] | None = None) -> KernelJob:
    """With documents, and padding at the start, in the middle and at the end of a row."""
    tokens, heads = shape or size.pick((150, 1), (700, 6))
    ids = _documents(2, tokens)
    ids[0], ids[0, :5], ids[1, 60:80], ids[1, -tokens // 5 :] = 1, 0, 0, 0

    def run(ids: Array, *inputs: Any, **options: Any) -> tuple[Array, ...]:
        options.update(initial_state=inputs[-1], segment_ids=ids)
        return kda(*inputs[:-1], **options)

    reference = Partial(run, implementation="reference")
    return KernelJob("", ids, _kda_inputs(2, tokens, heads), run, reference)


def kda_on_many_heads(size: Size) -> KernelJob:
    """So many that the Hopper kernels leave each row whole, which is another path through them."""
    return kda_with_states(size, (200, 34))


def kda_in_pieces(size: Size) -> KernelJob:
    """Context parallelism's op. A row's three pieces lie side by side here, as a batch."""
    tokens, heads = size.pick((64, 1), (384, 2))

    def incoming_states(transitions: Array, finals: Array) -> Array:
        third = jnp.matmul(transitions[1], finals[0], precision="highest") + finals[1]
        return jnp.stack([jnp.zeros_like(third), finals[0], third])

    def run(_: None, *inputs: Any, **options: Any) -> tuple[Array, ...]:
        options.update(lower_bound=LOWER_BOUND, segment_ids=None, exchange=Partial(incoming_states))
        return (kda_piece(*inputs, **options),)

    def reference(_: None, *inputs: Any) -> tuple[Array, ...]:
        q, k, v, gate, beta = (x.reshape(1, -1, *x.shape[2:]) for x in inputs[:5])
        a_log, dt_bias = inputs[5:]
        out = kda(q, k, v, gate, beta, a_log, dt_bias, implementation="reference")[0]
        return (out.reshape(inputs[2].shape),)

    return KernelJob("", None, _kda_inputs(3, tokens, heads)[:-1], run, reference)


def kda_decoding(size: Size) -> KernelJob:
    """With a row that is reset, and an idle one."""
    rows, heads = size.pick((3, 2), (7, 10), (32, 96))
    inputs = _kda_inputs(rows, 1, heads)
    inputs[:5] = (x[:, 0] for x in inputs[:5])
    flags = {"reset": np.arange(rows) == 1, "active": np.arange(rows) != 2}

    def run(flags: Any, *inputs: Any, **options: Any) -> tuple[Array, ...]:
        return kda_step(*inputs, **flags | options)

    def reference(flags: Any, *inputs: Any) -> tuple[Array, ...]:
        q, k, v, gate, beta = (x[:, None] for x in inputs[:5])
        a_log, dt_bias, state = inputs[5:]
        state = state * ~flags["reset"][:, None, None, None]
        ids = flags["active"][:, None].astype(jnp.int32)
        arrays = (q, k, v, gate, beta, a_log, dt_bias)
        out, state = kda(*arrays, initial_state=state, segment_ids=ids, implementation="reference")
        return out[:, 0], state

    summary = f"{rows} rows, {heads} heads"
    return KernelJob(summary, flags, inputs, run, reference, has_gradients=False, is_in_place=True)


def kda_in_slots(size: Size) -> KernelJob:
    """The same as a server runs it: the rows' states lie in a stack, in another order."""
    job = kda_decoding(size)
    *inputs, states = job.inputs
    slots = np.arange(len(states), 0, -1, dtype=np.int32)
    at = Slots(np.int32(1), slots, **job.constants)  # type: ignore[arg-type]
    stack = noise(2, len(states) + 1, *states.shape[1:]).astype(np.float32)

    def run(at: Slots, *inputs: Any, **options: Any) -> tuple[Array, ...]:
        out, stack = step_in_slots(inputs[:-1], inputs[-1], at, LOWER_BOUND, **options)
        return jnp.where(at.active[:, None, None], out, 0), stack

    def reference(at: Slots, *inputs: Any) -> tuple[Array, ...]:
        states = inputs[-1].at[at.layer, at.slots]
        out, new = job.reference(at._asdict(), *inputs[:-1], states.get())
        return out, states.set(new)

    changes = {"constants": at, "inputs": [*inputs, stack], "run": run, "reference": reference}
    return dataclasses.replace(job, **changes)  # type: ignore[arg-type]


def convolution(size: Size) -> KernelJob:
    rows, tokens, channels = size.pick((2, 150, 128), (2, 2200, 1536), (1, 8192, 4096))
    taps = noise(4, channels, scale=0.5).astype(np.float32)
    inputs = [noise(rows, tokens, channels), taps, noise(rows, 3, channels)]

    def run(ids: Array, x: Array, taps: Array, history: Array, **options: Any) -> tuple[Array, ...]:
        return (short_convolution(x, taps, history, ids, **options),)

    summary, reference = f"{tokens:,} tokens of {channels:,}", Partial(run, implementation="xla")
    return KernelJob(summary, _documents(rows, tokens), inputs, run, reference)


def norm(size: Size) -> KernelJob:
    shape = size.pick((2, 150, 128), (2, 2200, 1536), (1, 8192, 4096))
    inputs = [noise(*shape), noise(*shape, seed=1), noise(128).astype(np.float32)]

    def run(_: None, x: Array, gate: Array, weight: Array, **options: Any) -> tuple[Array, ...]:
        return (gated_norm(x, gate, weight, 1e-5, **options),)

    summary = f"{shape[1]:,} tokens of {shape[2]:,}"
    return KernelJob(summary, None, inputs, run, Partial(run, implementation="xla"))


def _dense_attention(ids: Array, q: Array, k: Array, v: Array) -> tuple[Array, ...]:
    visible = (ids[:, :, None] == ids[:, None]) & jnp.tri(ids.shape[1], dtype=bool)
    logits = jnp.where(visible[:, None], q @ k.mT, -jnp.inf)
    return jax.nn.softmax(logits) @ v, jax.lax.stop_gradient(logits.max(-1))


def mla(size: Size) -> KernelJob:
    heads, tokens = size.pick((2, 200), (4, 2500), (32, 8192))
    q, k = noise(1, heads, tokens, 192, scale=0.1), noise(1, heads, tokens, 192, seed=1)
    ids = np.ones((1, tokens), np.int32) if size is Size.TIMED else _documents(1, tokens)

    def run(ids: Array, q: Array, k: Array, v: Array, **options: Any) -> tuple[Array, ...]:
        return causal_attention(q, k, v, ids, **options)

    inputs = [q, k, noise(1, heads, tokens, 128)]
    return KernelJob(f"{tokens:,} tokens, {heads} heads", ids, inputs, run, _dense_attention)


def _keys_and_values(latents: Array, ups: Sequence[Array], heads: int) -> tuple[Array, Array]:
    """Each [H, T, ...], from one row's blocks."""
    latent, shared_key = jnp.split(latents.reshape(-1, latents.shape[-1]), [len(ups[0])], axis=-1)
    k, v = ((latent @ up).reshape(len(latent), heads, -1).swapaxes(0, 1) for up in ups)
    return jnp.concatenate([k, jnp.stack([shared_key] * heads)], axis=-1), v


def mla_in_blocks(size: Size) -> KernelJob:
    """Context parallelism's op, on all three blocks of a row."""
    blocks, heads, rank, tokens = 3, 2, 128, size.pick(128, 1024)
    ups = [noise(rank, heads * 128, scale=rank**-0.5, seed=seed) for seed in range(2)]
    q = noise(blocks, 1, heads, tokens, 192, scale=0.1)

    def run(ids: Array, q: Array, *others: Array, **options: Any) -> tuple[Array, ...]:
        latents, key_up, value_up = others
        places, ids = jnp.arange(blocks), ids.reshape(blocks, 1, tokens)
        return latent_attention(q, places, latents, key_up, value_up, ids, **options)

    def reference(ids: Array, q: Array, latents: Array, *ups: Array) -> tuple[Array, ...]:
        k, v = _keys_and_values(latents, ups, heads)
        results = _dense_attention(ids, jnp.concatenate(list(q), axis=2), k[None], v[None])
        return tuple(jnp.stack(jnp.split(x, blocks, axis=2)) for x in results)

    inputs = [q, noise(blocks, 1, tokens, rank + 64), *ups]
    return KernelJob("", _documents(1, blocks * tokens), inputs, run, reference)


def sparse_mla(size: Size) -> KernelJob:
    """With the indexer's loss. Its inputs are small whole numbers, so that its scores are exact in
    any precision, and often tie."""
    heads, rank, (tokens, k) = 2, 128, size.pick((128, 24), (1536, 300))
    ups = [noise(rank, heads * 128, scale=rank**-0.5, seed=seed) for seed in range(2)]
    index = [np.round(noise(1, 1, tokens, *shape)) for shape in [(4, 128), (4,), (128,)]]

    def run(ids: Array, q: Array, *others: Array, **options: Any) -> tuple[Array, ...]:
        latents, key_up, value_up, index_heads, weights, keys = others
        inputs = (q, jnp.zeros(1, jnp.int32), latents, key_up, value_up, ids[None])
        queries = IndexQueries(index_heads, weights.astype(jnp.float32) / 32)
        out, peak, loss = sparse_attention(*inputs, queries, keys, Selection(k, True), **options)
        assert loss is not None
        return out, peak, loss

    inputs = [
        noise(1, 1, heads, tokens, 192, scale=0.1),
        noise(1, 1, tokens, rank + 64),
        *ups,
        *index,
    ]
    return KernelJob(
        "", _documents(1, tokens), inputs, run, Partial(run, implementation="reference")
    )


def mla_in_prefill(size: Size) -> KernelJob:
    """A chunk of a prompt, which begins in the second of a cache's three blocks."""
    heads, rank, (tokens, block) = 2, 128, size.pick((128, 128), (512, 1024))
    ups = [noise(rank, heads * 128, scale=rank**-0.5, seed=seed) for seed in range(2)]
    positions = 2 * block - tokens // 3 + np.arange(tokens, dtype=np.int32)[None]

    def run(positions: Array, q: Array, latents: Array, *ups: Any, **options: Any) -> Any:
        blocks = jnp.int32(len(latents))
        return (
            prefill_attention(q, positions, lambda i: (latents[i], None), blocks, ups, **options),
        )

    def reference(positions: Array, q: Array, latents: Array, *ups: Array) -> tuple[Array, ...]:
        k, v = _keys_and_values(latents, ups, heads)
        is_seen = jnp.arange(k.shape[1]) <= positions[0, :, None]
        logits = jnp.where(is_seen, q[0].swapaxes(0, 1) @ k.mT, -jnp.inf)
        return ((jax.nn.softmax(logits) @ v).swapaxes(0, 1)[None],)

    inputs = [noise(1, tokens, heads, 192, scale=0.1), noise(3, 1, block, rank + 64), *ups]
    return KernelJob("", positions, inputs, run, reference, has_gradients=False)


def _uneven_groups(rows: int, experts: int) -> np.ndarray:
    """The first has one row, and the second none."""
    rng = np.random.default_rng(0)
    rest = rng.multinomial(rows - 1, rng.dirichlet(np.full(experts - 2, 4)))
    return np.array([1, 0, *rest], np.int32)


def experts(size: Size, is_packed: bool = False, is_decoding: bool = False) -> KernelJob:
    """Decoding finds the second of two layers in their stack. The timed matrices are K3's."""
    rows = size.pick(20, 40, 64) if is_decoding else size.pick(100, 1100, 16384)
    count, inputs, outputs = size.pick((4, 128, 128), (5, 1792, 1280), (14, 3584, 3072))
    stack, sizes = (2, count) if is_decoding else (count,), _uneven_groups(rows, count)
    packed, arrays = None, [noise(rows, inputs)]
    if is_packed:
        rng = np.random.default_rng(0)
        codes = rng.integers(256, size=(*stack, inputs // 2, outputs), dtype=np.uint8)
        scales = rng.integers(118, 123, size=(*stack, inputs // GROUP, outputs), dtype=np.uint8)
        packed = Packed._make((codes, scales))
    else:
        arrays.append(noise(*stack, inputs, outputs, scale=inputs**-0.5))

    def run(constants: Any, x: Array, *plain: Array, **options: Any) -> tuple[Array, ...]:
        sizes, layer, packed = constants
        if is_decoding:
            return (layer_matmul(x, packed or plain[0], sizes, layer, **options),)
        return (grouped_matmul(x, packed or plain[0], sizes, **options),)

    def reference(constants: Any, x: Array, *plain: Array) -> tuple[Array, ...]:
        _, layer, packed = constants
        weights = unpack(packed, x.dtype) if packed else plain[0]
        groups = jnp.split(x, np.cumsum(sizes)[:-1])
        matrices = weights[layer] if is_decoding else weights
        return (jnp.concatenate(list(map(jnp.matmul, groups, matrices))),)

    summary = f"{rows:,} rows, {count} experts of {inputs:,} x {outputs:,}"
    constants = (sizes, np.int32(1), packed)
    return KernelJob(summary, constants, arrays, run, reference, has_gradients=not is_decoding)


def paged(size: Size) -> KernelJob:
    """Rows of uneven lengths, whose pages lie anywhere in the second layer of a pool."""
    rows, queries, pages, page_size = size.pick((2, 8, 2, 128), (3, 300, 5, 512), (32, 96, 16, 512))
    k3s = (576 if target_platform() == "gpu" else 640, 512)  # A TPU pads its entries.
    width, value_size = size.pick((128, 128), k3s, k3s)
    rng = np.random.default_rng(0)
    table = rng.permutation(rows * pages).reshape(rows, pages).astype(np.int32)
    visible = np.full((rows, queries), pages * page_size, np.int32)
    if size is not Size.TIMED:
        visible = rng.integers(1, visible // np.arange(1, rows + 1)[:, None], dtype=np.int32)
    pool = noise(2, rows * pages, page_size, width).view(pool_dtype(jnp.bfloat16))

    def run(constants: Any, q: Array, **options: Any) -> tuple[Array, ...]:
        pool, layer, table, visible = constants
        return paged_attention(q, pool, layer, table, visible, value_size, **options)

    def reference(constants: Any, q: Array) -> tuple[Array, ...]:
        pool, layer, table, visible = constants
        entries = pool[layer, table].view(jnp.bfloat16).astype(q.dtype).reshape(rows, -1, width)
        is_seen = jnp.arange(pages * page_size) < visible[..., None]
        logits = jnp.where(is_seen, q @ entries.mT, -jnp.inf)
        return jax.nn.softmax(logits) @ entries[..., :value_size], jax.nn.logsumexp(logits, -1)

    summary = f"{rows} rows of {pages * page_size:,} tokens, {queries} heads"
    constants, q = (pool, np.int32(1), table, visible), noise(rows, queries, width, scale=0.1)
    return KernelJob(summary, constants, [q], run, reference, has_gradients=False)
