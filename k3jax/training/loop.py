"""The loop around the training step, for texts and conversations."""

import contextlib
import logging
from typing import Any

import jax
import numpy as np

from k3jax.checkpoints.run_folder import RunFolder
from k3jax.data.batches import evaluation_batches, training_batches
from k3jax.data.packing import PackedConversations
from k3jax.model.model import Model
from k3jax.parallel.hosts import failing_together, is_first_host
from k3jax.parallel.rows import from_own_rows, own_rows
from k3jax.training.compiling import batch_layout, lower_step, micro_batch_layout
from k3jax.training.config import TrainConfig
from k3jax.training.job import Job
from k3jax.training.metrics import open_recorder
from k3jax.training.result import TrainResult
from k3jax.training.setup import initial_state, opened
from k3jax.training.speed import Speedometer
from k3jax.training.step import TrainState, eval_step
from k3jax.training.step_endings import step_endings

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
    return TrainResult(model=model, tokenizer=job.tokenizer, eval_loss=eval_loss)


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


def _evaluate(model: Model, job: Job) -> float:
    assert job.eval
    config = job.config
    rows = max(1, config.eval.max_tokens // config.data.sequence_length)
    layout = micro_batch_layout(config, job.model)
    batches = evaluation_batches(job.eval, layout.shape[0], rows, own_rows(layout))
    sums = [eval_step(model, from_own_rows(batch, layout)) for batch in batches]
    loss, weight = np.sum(jax.device_get(sums), axis=0, dtype=np.float64)
    return float(loss / weight)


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
    batches = (from_own_rows(batch, layout) for batch in rows)
    with failing_together():  # A barrier: a first collective does not wait long for a slow host.
        batch = next(batches)
        log.info("Compiling the training step.")
        take_step = lower_step(config, job.model).compile()
    # Counted from this start, and brought forward if the run would end first.
    left = config.last_step - job.start
    first = max(1, min(config.profile.start, left - config.profile.steps + 1))
    profiled = range(first, first + config.profile.steps * is_first_host())
    eval_loss, speedometer = None, Speedometer(job.model, data)

    with (
        open_recorder(run, job.start, config.steps) as recorder,
        step_endings(config, run, recorder, state) as endings,
        contextlib.ExitStack() as profiler,
    ):
        if job.eval and config.init_from and not job.start:  # So that any harm to the model shows.
            before = _evaluate(state.model, job)
            recorder.write(
                {"step": 0, "tokens": 0, "eval_loss": before}, f"held-out loss {before:.4f}"
            )
        for step in range(job.start + 1, config.last_step + 1):
            if step - job.start in profiled[:1]:
                profiler.enter_context(jax.profiler.trace(run.tensorboard))
            with speedometer.timing_a_step():
                state, results = take_step(state, batch, step)
                batch = next(batches)  # While the devices work.
                metrics = {name: value.item() for name, value in jax.device_get(results).items()}
            if step - job.start in profiled[-1:]:
                profiler.close()
            recorder.advance(metrics["loss"])

            skipped = metrics.pop("skipped")
            if job.eval and config.is_due(step, config.eval.every):
                metrics["eval_loss"] = eval_loss = _evaluate(state.model, job)
            if config.is_due(step, config.log_every) or "eval_loss" in metrics or skipped:
                tokens = stage.tokens + (step - stage.step) * step_tokens
                record = {"step": step, "tokens": tokens, **metrics, **speedometer.read()}
                recorder.write(record, _summary(record))
            if not endings.goes_on(step, skipped, state):
                break
    return state, eval_loss
