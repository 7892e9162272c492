"""The loop around the training step, for texts and conversations."""

import contextlib
import functools
import logging
import time
from typing import Any

import jax
import numpy as np

from k3jax.checkpoints import orbax_io
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.data.batches import Batch, evaluation_batches, training_batches
from k3jax.data.packing import PackedConversations
from k3jax.model import accounting
from k3jax.model.model import Model
from k3jax.parallel.hosts import failing_together, from_own_rows, is_first_host, own_rows
from k3jax.training.compiling import (
    batch_layout,
    lower_step,
    micro_batch_layout,
)
from k3jax.training.config import TrainConfig
from k3jax.training.job import Job
from k3jax.training.metrics import PEAK_FLOPS, Recorder, Silent
from k3jax.training.setup import (
    TrainResult,
    check_not_diverged,
    checkpoint_trees,
    initial_state,
    opened,
)
from k3jax.training.signals import deferred_stop
from k3jax.training.step import TrainState, eval_step

log = logging.getLogger(__name__)


def train_on_data(config: TrainConfig, run: RunFolder) -> TrainResult:
    with opened(config, run) as job:
        _describe_data(job)
        state, eval_loss = initial_state(job, run), None
        if job.start < config.last_step:
            state, eval_loss = _run_steps(job, run, state)
        elif job.eval:
            eval_loss = _evaluate(state.model, job)
    model = state.model.with_origin(run.read_origin())
    return TrainResult(model, job.tokenizer, eval_loss, isinstance(job.train, PackedConversations))


def _describe_data(job: Job) -> None:
    assert job.train
    data, steps = job.config.data, job.config.steps - job.stage.step
    passes = steps * data.batch_size / len(job.train)
    log.info(
        f"Data: {len(job.train):,} rows of {data.sequence_length} tokens, with a vocabulary of "
        f"{job.tokenizer.vocab_size:,}; {steps:,} steps make {passes:.2g} passes"
    )
    for name, rows in {"training": job.train, "held-out": job.eval}.items():
        if isinstance(rows, PackedConversations):
            filled = rows.tokens / (len(rows) * rows.length)
            kept = rows.count - rows.too_long
            log.info(f"Conversations: {kept:,} fill {filled:.0%} of the {name} rows")
            if rows.too_long:
                log.warning(
                    f"Left out {rows.too_long:,} of {rows.count:,} {name} conversations as too "
                    f"long; data.sequence_length={rows.longest} would hold them all."
                )


def _to_devices(batch: Batch, layout: jax.ShapeDtypeStruct) -> dict[str, jax.Array]:
    return {name: from_own_rows(rows, layout) for name, rows in batch.items()}


def _evaluate(model: Model, job: Job) -> float:
    assert job.eval
    config = job.config
    rows = max(1, config.eval.max_tokens // config.data.sequence_length)
    layout = micro_batch_layout(config, job.model)
    batches = evaluation_batches(job.eval, layout.shape[0], rows, own_rows(layout))
    sums = [eval_step(model, _to_devices(batch, layout)) for batch in batches]
    loss, weight = np.sum(jax.device_get(sums), axis=0, dtype=np.float64)
    return float(loss / weight)


def _speed(job: Job, tokens: int, seconds: float) -> dict[str, float]:
    speed = {"tokens_per_second": tokens / seconds}
    if peak := PEAK_FLOPS.get(jax.devices()[0].device_kind):
        flops = accounting.training_flops_per_token(job.model, job.config.data.sequence_length)
        speed["mfu"] = speed["tokens_per_second"] * flops / (peak * jax.device_count())
    return speed


def _summary(record: dict[str, Any]) -> str:
    held_out = f", held-out loss {record['eval_loss']:.4f}" if "eval_loss" in record else ""
    return f"loss {record['loss']:.4f}{held_out}, {record['tokens_per_second']:,.0f} tokens/s"


def _run_steps(job: Job, run: RunFolder, state: TrainState) -> tuple[TrainState, float | None]:
    assert job.train
    config, data = job.config, job.config.data
    step_tokens = data.batch_size * data.sequence_length
    stage, layout = job.stage, batch_layout(config, job.model)
    position = (config.seed + stage.number, job.start - stage.step)
    rows = training_batches(job.train, data.batch_size, *position, own_rows(layout))
    batches = (_to_devices(batch, layout) for batch in rows)
    with failing_together():  # A barrier: a first collective does not wait long for a slow host.
        batch = next(batches)
        log.info("Compiling the training step.")
        take_step = lower_step(config, job.model).compile()
    # Counted from this start, and brought forward if the run would end first.
    left = config.last_step - job.start
    first = max(1, min(config.profile.start, left - config.profile.steps + 1))
    profiled = range(first, first + config.profile.steps * is_first_host())
    eval_loss, skipped_in_a_row, timed_steps, seconds = None, 0, 0, 0.0

    with (
        deferred_stop() as stop_requested,
        orbax_io.Saver(run.checkpoints, config.checkpoint.keep) as saver,
        Recorder(run, job.start, config.steps) if is_first_host() else Silent() as recorder,
        contextlib.ExitStack() as profiler,
    ):
        for step in range(job.start + 1, config.last_step + 1):
            if step - job.start in profiled[:1]:
                profiler.enter_context(jax.profiler.trace(run.tensorboard))
            started = time.perf_counter()
            state, results = take_step(state, batch, step)
            batch = next(batches)  # While the devices work.
            metrics = {name: value.item() for name, value in jax.device_get(results).items()}
            timed_steps, seconds = timed_steps + 1, seconds + time.perf_counter() - started
            if step - job.start in profiled[-1:]:
                profiler.close()
            recorder.advance(metrics["loss"])

            skipped_in_a_row = skipped_in_a_row + 1 if metrics.pop("skipped") else 0
            if skipped_in_a_row and is_first_host():
                log.warning("Step %d was skipped: its loss or a gradient is not finite.", step)
            due, stopping = functools.partial(config.is_due, step), stop_requested()

            if job.eval and due(config.eval.every):
                metrics["eval_loss"] = eval_loss = _evaluate(state.model, job)
            if due(config.log_every) or "eval_loss" in metrics or skipped_in_a_row:
                speed = _speed(job, timed_steps * step_tokens, seconds)
                tokens = stage.tokens + (step - stage.step) * step_tokens
                record = {"step": step, "tokens": tokens, **metrics, **speed}
                recorder.write(record, _summary(record))
                timed_steps, seconds = 0, 0.0
            check_not_diverged(skipped_in_a_row, config)
            if stopping or due(config.checkpoint.every):
                recorder.sync()
                saver.save(step, checkpoint_trees(state))
            if stopping:
                log.info("Stopping at step %d; the same command resumes from there.", step)
                break
    return state, eval_loss
