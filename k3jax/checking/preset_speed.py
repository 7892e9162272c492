"""Times the `small` preset on one device: a training step, prefill and decode."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from k3jax.checking.kernel_jobs import Size
from k3jax.checking.report import Row
from k3jax.checking.timing import median_seconds, milliseconds
from k3jax.checking.worker import Timer
from k3jax.inference import forward, picking, programs
from k3jax.inference.config import EngineConfig, choose_sizes, tokens_for_all
from k3jax.inference.shapes import Shape
from k3jax.inference.unstacking import unstacked
from k3jax.model.accounting import abstract_model, training_flops_per_token
from k3jax.model.cache import empty_cache
from k3jax.model.config import ModelConfig
from k3jax.model.model import create_model
from k3jax.model.trees import on_devices
from k3jax.model.weights import cast
from k3jax.parallel.chips import peak_flops
from k3jax.parallel.mesh import make_mesh
from pallas_kernels.arrays import ceil_div

if TYPE_CHECKING:
    from k3jax.training.config import TrainConfig

TOY = {
    "model.layers": "KM",
    "model.width": "32",
    "model.kda_heads": "1",
    "model.mla_heads": "1",
    "model.experts": "0",
    "model.dense_hidden": "32",
    "data.vocab_size": "512",
    "data.batch_size": "2",
    "data.sequence_length": "16",
}


def small(size: Size) -> tuple["TrainConfig", ModelConfig]:
    from k3jax.training.presets import freeze, with_overrides

    config = freeze(with_overrides("small", list(TOY.items()) if size is Size.TOY else []))
    return config, dataclasses.replace(config.model, vocab_size=config.data.vocab_size)


def _one_device() -> Any:
    return jax.set_mesh(make_mesh(jax.local_devices()[:1]))


def time_training(size: Size) -> Timer:
    """The preset's whole step, with its accumulation and its optimiser, on one random batch."""
    # Only this case needs the data libraries, which these bring in.
    from k3jax.training.compiling import batch_layout, compile_step, step_tracer
    from k3jax.training.optimizer import init_optimizer
    from k3jax.training.step import TrainState

    config, model = small(size)

    def first_state() -> TrainState:
        weights = create_model(model)
        return TrainState(weights, init_optimizer(weights))

    with _one_device():
        step = compile_step(config, model, step_tracer(config, model))
        layout = batch_layout(config, model)
        create = jax.jit(first_state).lower().compile()

    def timer() -> Row:
        ids = np.random.default_rng(0).integers(config.data.vocab_size, size=layout.shape)
        batch = {"tokens": ids, "targets": np.roll(ids, -1, -1), "segment_ids": np.ones_like(ids)}
        batch = {name: x.astype(np.int32) for name, x in batch.items()}
        batch = jax.device_put(batch | {"weights": np.ones(ids.shape, np.float32)}, layout.sharding)
        state = create()
        losses: list[jax.Array] = []

        def run() -> Any:
            nonlocal state
            state, metrics = step(state, batch, config.optimizer.learning_rate, True)
            losses.append(metrics["loss"])
            return state

        seconds = median_seconds({"": run}, rounds=5)[""]
        row = {
            "Result": "ok"
            if float(losses[-1]) < float(losses[0])
            else "wrong: no fall in the loss",
            "Job": f"{config.data.batch_size} rows of {config.data.sequence_length:,} tokens",
            "With backward ms": round(1000 * seconds, 1),
            "Tokens/s": round(ids.size / seconds),
        }
        if peak := peak_flops(jax.local_devices()[0].device_kind):
            flops = ids.size * training_flops_per_token(model, config.data.sequence_length)
            row["MFU"] = f"{flops / seconds / peak:.1%}"
        return row

    return timer


def time_serving(size: Size, is_prefill: bool) -> Timer:
    """The engine's own program, at the end of a full context. The host's work is left out."""
    _, model = small(size)
    slots, context, chunk = (2, 64, 16) if size is Size.TOY else (32, 2048, 1024)
    rows, length = (1, chunk) if is_prefill else (slots, 1)
    shape = Shape(slots, 1, 1, chunk) if is_prefill else Shape(slots)
    with _one_device():
        tokens = tokens_for_all(model, slots, context)
        options = EngineConfig(
            slots=slots, context=context, prefill_chunk=chunk, cache_tokens=tokens
        )
        sizes = choose_sizes(options, model, None, 0)
        abstract = on_devices(abstract_model(model, model.dtype))
        step = programs.trace_programs(abstract, sizes, [shape])["forward", shape].lower().compile()
        create = jax.jit(lambda: cast(create_model(model), model.dtype)).lower().compile()

    def timer() -> Row:
        rng, pages = np.random.default_rng(0), ceil_div(context, sizes.page_size)
        columns = np.zeros((shape.rows + shape.prompts, forward.FIRST_PAGE + pages), np.int32)
        own = columns[-rows:]
        own[:, forward.LENGTH], own[:, forward.CACHED] = length, context - length
        own[:, forward.SLOT] = np.arange(rows)
        own[:, forward.FIRST_PAGE :] = np.arange(rows * pages).reshape(rows, pages)
        table = np.append(columns, rng.integers(256, size=shape.tokens, dtype=np.int32))[None]
        with _one_device():
            weights = jax.tree.leaves(create()) if is_prefill else unstacked(create())
            cache = empty_cache(model, slots, sizes.blocks, sizes.page_size)
            latest = picking.empty_records(model, sizes).latest

        def run() -> Any:
            nonlocal cache
            forwarded, cache = step(weights, cache, latest, table, None)  # No images.
            return forwarded.logits

        elapsed = milliseconds(run)
        return {
            "Result": "ok" if np.isfinite(np.asarray(run())).all() else "wrong: not finite",
            "Job": f"{rows} row(s) of {length:,} new token(s), in a context of {context:,}",
            "Forward ms": elapsed,
            "Tokens/s": round(1000 * rows * length / elapsed),
        }

    return timer
