"""`k3jax.train`: the loop around the training step."""

import contextlib
import dataclasses
import logging
import os
import time
from typing import Any

import jax
import numpy as np

from k3jax.checkpoints import orbax_io
from k3jax.checkpoints.loading import Checkpoint
from k3jax.checkpoints.run_folder import RunFolder, split_frozen
from k3jax.data.batches import Batch, evaluation_batches, training_batches
from k3jax.data.packing import PackedConversations
from k3jax.errors import require
from k3jax.model import accounting
from k3jax.model.layout import check_mesh
from k3jax.model.model import Model, create_model
from k3jax.parallel.hosts import failing_together, from_own_rows, is_first_host, own_rows
from k3jax.parallel.mesh import describe_mesh, make_mesh
from k3jax.text.tokenizer import Tokenizer
from k3jax.training.compiling import (
    abstract_state,
    batch_layout,
    check_batch,
    lower_step,
    micro_batch_layout,
    weight_dtype,
)
from k3jax.training.config import TrainConfig, freeze, preset_names
from k3jax.training.job import Job, initial_model_config, open_job
from k3jax.training.metrics import PEAK_FLOPS, Recorder, Silent, run_log
from k3jax.training.optimizer import init_optimizer
from k3jax.training.signals import deferred_stop
from k3jax.training.step import TrainState, eval_step

log = logging.getLogger(__name__)

MOST_SKIPPED_IN_A_ROW = 10


@dataclasses.dataclass(frozen=True)
class TrainResult:
    model: Model
    tokenizer: Tokenizer
    eval_loss: float | None  # In nats a token. None if nothing was held out.
    on_conversations: bool


def train(config: Any, workdir: str | os.PathLike[str]) -> TrainResult:
    """Trains in the run folder `workdir`, resuming from its latest checkpoint if it has one.

    `config` is a ConfigDict from `get_config`, a nested dict, or a preset's name. On SIGTERM or
    Ctrl-C the step is finished and saved, and then SystemExit or KeyboardInterrupt is raised.
    In a job of several processes, every one calls this, and a signal to any of them stops them all.

    Raises:
        ValueError: The config, the data or the folder is unusable, or the run has diverged.
    """
    require(
        jax.process_count() == 1 or jax.distributed.is_initialized(),
        "This job has several processes; call k3jax.connect_hosts() before anything uses a device.",
    )
    with contextlib.ExitStack() as held:
        with failing_together():
            config, run = freeze(config), RunFolder(workdir)
            held.enter_context(jax.set_mesh(make_mesh(**dataclasses.asdict(config.mesh))))
            _check_mesh(config, resuming=run.exists() and run.latest_step() is not None)
            if is_first_host():
                held.enter_context(run.locked())
                held.enter_context(run_log(run))
        job = open_job(config, run)
        _describe(job, run)
        state, eval_loss = _initial_state(job, run), None
        if job.start < config.last_step:
            state, eval_loss = _run_steps(job, run, state)
        elif job.eval:
            eval_loss = _evaluate(state.model, job)
    model = state.model.with_origin(run.read_origin())
    return TrainResult(model, job.tokenizer, eval_loss, isinstance(job.train, PackedConversations))


def _check_mesh(config: TrainConfig, resuming: bool) -> None:
    """Fails before the data is read, which can take long."""
    check_batch(config)
    require(
        config.init_from or not config.model.lora_rank,
        "LoRA tunes a model that is trained already; name one by init_from.",
    )
    if not (resuming and config.init_from):  # The source may be gone by now.
        _check_source(config.init_from)
        model = initial_model_config(config)
        check_mesh(model)
        if model.lora_rank:
            accounting.abstract_model(model)  # Which checks model.lora_targets.


def _check_source(source: str | None) -> None:
    """A preset may start from the run of another."""
    if source and os.path.basename(source) in preset_names() and source.startswith("./runs/"):
        require(
            os.path.exists(source),
            f"There is no run {source} to start from; make it by `k3jax train "
            f"--config={os.path.basename(source)}`, or name another model by init_from.",
        )


def _describe(job: Job, run: RunFolder) -> None:
    data, mesh = job.config.data, jax.sharding.get_mesh()
    total, active = (accounting.count_parameters(job.model, active) for active in (False, True))
    steps = job.config.steps - job.stage.step
    passes = steps * data.batch_size / len(job.train)
    log.info(f"Run folder: {run.path}")
    log.info(
        f"Model: {total:,} parameters in {job.model.dtype}; a token uses {active:,} besides the "
        "embedding and the head"
    )
    if job.model.lora_rank:
        log.info(f"LoRA: {accounting.count_trained(job.model):,} parameters are trained")
    log.info(
        f"Devices: {mesh.size} x {jax.devices()[0].device_kind}, in {jax.process_count()} "
        f"process(es), as {describe_mesh(mesh.shape)}"
    )
    log.info(f"Kernels: {accounting.describe_kernels(job.model)}")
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


def _initial_state(job: Job, run: RunFolder) -> TrainState:
    config = job.config
    targets = abstract_state(job.model, config.optimizer)
    if job.start:
        if job.start < config.last_step:
            log.info("Resuming from step %d.", job.start)
        elif job.start < config.steps:
            log.info("The run has stopped at step %d; raise stop_at to go on.", job.start)
        else:
            log.info("The run ended at step %d.", job.start)
        return TrainState(**run.restore(job.start, **targets._asdict()))
    if config.init_from:
        log.info("Starting from the model in %s, whose sizes replace model.*.", config.init_from)
        model = Checkpoint(config.init_from).read(job.model, weight_dtype(job.model), config.seed)
        run.write_frozen(model)
    else:
        model = create_model(job.model, config.seed)
    shardings = jax.tree.map(lambda x: x.sharding, targets.optimizer)
    return TrainState(model, jax.jit(init_optimizer, out_shardings=shardings)(model))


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


def _run_steps(job: Job, run: RunFolder, state: TrainState) -> tuple[TrainState, float | None]:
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
            last, stopping = step == config.last_step, stop_requested()

            def due(every: int, step: int = step, last: bool = last) -> bool:
                return last or (every > 0 and step % every == 0)

            if job.eval and due(config.eval.every):
                metrics["eval_loss"] = eval_loss = _evaluate(state.model, job)
            if due(config.log_every) or "eval_loss" in metrics or skipped_in_a_row:
                speed = _speed(job, timed_steps * step_tokens, seconds)
                tokens = stage.tokens + (step - stage.step) * step_tokens
                recorder.write({"step": step, "tokens": tokens, **metrics, **speed})
                timed_steps, seconds = 0, 0.0
            require(
                skipped_in_a_row < min(MOST_SKIPPED_IN_A_ROW, config.steps),
                f"The run has diverged: none of the last {skipped_in_a_row} steps was finite, and "
                "none was applied; start again with a lower optimizer.learning_rate.",
            )
            if stopping or due(config.checkpoint.every):
                recorder.sync()
                saver.save(step, state._asdict() | {"model": split_frozen(state.model)[0]})
            if stopping:
                log.info("Stopping at step %d; the same command resumes from there.", step)
                break
    return state, eval_loss
