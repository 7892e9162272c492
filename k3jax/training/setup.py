"""What every kind of run does before its first step, and what it returns after its last."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator

import jax

from k3jax.checkpoints.loading import Checkpoint
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.errors import require
from k3jax.model import accounting
from k3jax.model.model import Model, create_model
from k3jax.model.sublayer import check_mesh
from k3jax.parallel.hosts import failing_together, is_first_host
from k3jax.parallel.mesh import describe_mesh, make_mesh
from k3jax.text.tokenizer import Tokenizer
from k3jax.training.compiling import (
    abstract_state,
    check_batch,
    compiled_programs_in,
    compiler_options,
    weight_dtype,
)
from k3jax.training.config import TrainConfig
from k3jax.training.job import Job, open_job
from k3jax.training.metrics import run_log
from k3jax.training.new_run import initial_model_config
from k3jax.training.optimizer import INITIALIZERS
from k3jax.training.presets import preset_names
from k3jax.training.step import TrainState

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainResult:
    model: Model
    tokenizer: Tokenizer
    eval_loss: float | None = None  # In nats a token. None if nothing was held out.
    eval_success: float | None = None  # Of reinforcement learning, on held-out tasks.


@contextlib.contextmanager
def opened(config: TrainConfig, run: RunFolder, loss_name: str | None = None) -> Iterator[Job]:
    """Holds the mesh, and the run folder's lock and log."""
    with contextlib.ExitStack() as held:
        with failing_together():
            held.enter_context(jax.set_mesh(make_mesh(**dataclasses.asdict(config.mesh))))
            check_fit(config, resuming=run.exists() and run.latest_step() is not None)
            if is_first_host():
                held.enter_context(run.locked())
                held.enter_context(run_log(run))
        job = open_job(config, run, loss_name)
        held.enter_context(compiled_programs_in(run))
        _describe(job, run)
        yield job


def check_fit(config: TrainConfig, resuming: bool) -> None:
    """Fails before the data is read, which can take long."""
    check_batch(config)
    compiler_options(config)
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
    mesh = jax.sharding.get_mesh()
    total, active = (accounting.count_parameters(job.model, active) for active in (False, True))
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


def initial_state(job: Job, run: RunFolder) -> TrainState:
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
        source = Checkpoint(config.init_from, config.init_step)
        at = f", at step {source.step}" if source.step else ""
        log.info("Starting from the model in %s%s.", config.init_from, at)
        model = source.read(job.model, weight_dtype(job.model), config.seed)
        run.write_frozen(model)
    else:
        model = create_model(job.model, config.seed)
    shardings = jax.tree.map(lambda x: x.sharding, targets.optimizer)
    init = jax.jit(INITIALIZERS[config.optimizer.name], out_shardings=shardings)
    return TrainState(model, init(model))
