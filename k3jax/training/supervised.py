"""Learning from texts, conversations and preferences: pre-training, fine-tuning and DPO."""

import functools
import logging
import time

import jax
import numpy as np

from k3jax.checkpoints.run_folder import RunFolder
from k3jax.data.batches import BATCH_DTYPES, Rows, training_batches
from k3jax.data.packing import PackedConversations
from k3jax.errors import require
from k3jax.model.accounting import training_flops_per_token
from k3jax.model.model import Model
from k3jax.model.sublayer import KINDS
from k3jax.model.types import IMAGE_ARRAYS, Arrays
from k3jax.parallel.chips import peak_flops
from k3jax.parallel.hosts import failing_together
from k3jax.parallel.rows import from_own_rows, own_rows
from k3jax.training.compiling import batch_layout, compile_step, micro_batch_layout, step_tracer
from k3jax.training.config import TrainConfig
from k3jax.training.evaluation import summed_loss
from k3jax.training.fitting import Trace
from k3jax.training.job import Job
from k3jax.training.loop import run_steps
from k3jax.training.metrics import Callback, Record
from k3jax.training.optimizer import learning_rate
from k3jax.training.preferences import PreferenceLoss, held_out_preferences
from k3jax.training.reference import REFERENCE, Reference
from k3jax.training.setup import TrainResult, initial_state, opened
from k3jax.training.step import LossFn, TrainState, next_token_loss

log = logging.getLogger(__name__)


def train_on_data(
    config: TrainConfig,
    run: RunFolder,
    loss_fn: LossFn | None = None,
    callback: Callback | None = None,
) -> TrainResult:
    loss_name = None
    if loss_fn is None or loss_fn is next_token_loss:
        loss_fn = next_token_loss
    else:
        # A new object, which JAX traces anew: a global that the function reads may have changed.
        loss_fn = functools.partial(loss_fn)
        loss_name = getattr(loss_fn.func, "__name__", type(loss_fn.func).__name__)
    with opened(config, run, loss_name) as job:
        _describe_data(job)
        state = initial_state(job, run)
        reference = Reference(job, run, state.model) if config.data.preferences else None
        if job.start < job.config.last_step:
            loss_fn = PreferenceLoss(job.config.optimizer.dpo_beta) if reference else loss_fn
            learner = DataLearner(job, loss_fn, reference)
            state, evaluation = run_steps(job, run, state, learner, callback)
        else:
            evaluation = held_out_loss(state.model, job, reference)
    model = state.model.with_origin(run.read_origin())
    return TrainResult(model=model, tokenizer=job.tokenizer, eval_loss=evaluation.get("eval_loss"))


class DataLearner:
    """A step's batch depends only on the seed and the step, so there is no position to save."""

    headline = "loss"

    def __init__(self, job: Job, loss_fn: LossFn, reference: Reference | None):
        assert job.rows
        self._mixture, self._reference = job.rows.train, reference
        config, stage, layout = job.config, job.stage, batch_layout(job.config, job.model)
        order, taken = self._mixture.shuffled(config.seed + stage.number), job.start - stage.step
        rows = training_batches(order, config.data.batch_size, taken, own_rows(layout))
        self._job, self._batches = job, (from_own_rows(batch, layout) for batch in rows)
        self._step_tokens = config.data.batch_size * config.data.sequence_length
        self._timed_tokens, self._seconds = 0, 0.0
        # A barrier: a first collective does not wait long for a slow host.
        with failing_together():
            self._batch = next(self._batches)
            log.info("Compiling the training step.")
            dtypes = BATCH_DTYPES | ({REFERENCE: "float32"} if reference else {})
            tracer = step_tracer(config, job.model, loss_fn, dtypes, IMAGE_ARRAYS[0] in self._batch)
            trace = functools.partial(_with_plain_metrics, tracer)
            self._update = compile_step(config, job.model, trace)
        unused = [name for kind in job.model.layers_of for name in KINDS[kind].losses]
        if unused and loss_fn is next_token_loss:
            log.warning(
                "The sublayers' losses (%s) are only recorded; a loss_fn can add them to the loss.",
                ", ".join(unused),
            )

    def take_step(self, state: TrainState, step: int) -> tuple[TrainState, Record]:
        config, stage, started = self._job.config, self._job.stage, time.perf_counter()
        rate = learning_rate(config.optimizer, step, config.steps)
        if self._reference:
            self._batch = self._reference.added_to(self._batch, state.model)
        state, results = self._update(state, self._batch, rate, True)
        self._batch = next(self._batches)  # While the devices work.
        metrics = {name: value.item() for name, value in jax.device_get(results).items()}
        self._timed_tokens += self._step_tokens
        self._seconds += time.perf_counter() - started
        if len(self._mixture.sources) > 1:
            metrics |= self._mixture.progress((step - stage.step) * config.data.batch_size)
        return state, {"tokens": stage.tokens + (step - stage.step) * self._step_tokens} | metrics

    def evaluate(self, model: Model) -> Record:
        return held_out_loss(model, self._job, self._reference)

    def first_record(self, model: Model) -> Record:
        """Of a model that is being tuned, so that any harm to it shows."""
        before = self.evaluate(model) if self._job.config.init_from else {}
        return {"tokens": 0, **before} if before else {}

    def since_last_record(self) -> Record:
        """Only the steps are timed, not the evaluations and saves between them."""
        speed = {"tokens_per_second": self._timed_tokens / self._seconds}
        if peak := peak_flops(jax.devices()[0].device_kind):
            flops = training_flops_per_token(self._job.model, self._job.config.data.sequence_length)
            speed["mfu"] = speed["tokens_per_second"] * flops / (peak * jax.device_count())
        self._timed_tokens, self._seconds = 0, 0.0
        return speed

    def position(self) -> dict[str, Arrays]:
        return {}


def _with_plain_metrics(trace: Trace, remat: str) -> jax.stages.Traced:
    traced = trace(remat)
    arrays = sorted(name for name, x in traced.out_info[1].items() if x.shape)
    require(not arrays, f"Each of output.metrics must be one number, unlike {arrays}.")
    return traced


def held_out_loss(model: Model, job: Job, reference: Reference | None) -> Record:
    """DPO's loss, or else the next-token loss, so that runs with users' losses can be compared."""
    assert job.rows
    config, shares = job.config, job.rows.train.shares
    most_rows = max(1, config.eval.max_tokens // config.data.sequence_length)
    layout = micro_batch_layout(config, job.model)

    def scores(rows: Rows) -> Record:
        if reference:
            loss_fn = PreferenceLoss(config.optimizer.dpo_beta)
            return held_out_preferences(model, reference, loss_fn, rows, layout, most_rows)
        return {"eval_loss": summed_loss(model, rows, layout, most_rows).mean}

    by_source = {name: scores(rows) for name, rows in job.rows.held_out.items()}
    record = {f"{key}/{name}": x for name, own in by_source.items() for key, x in own.items()}
    if job.rows.eval:
        return scores(job.rows.eval) | record
    weights = [shares[name] for name in by_source]
    return {
        key: float(np.average([own[key] for own in by_source.values()], weights=weights))
        for key in next(iter(by_source.values()), ())
    } | record


def _describe_data(job: Job) -> None:
    assert job.rows
    (train, held_out, held_out_by_source), config = job.rows, job.config
    data, steps = config.data, config.steps - job.stage.step
    passes = steps * data.batch_size / len(train)
    log.info(
        f"Data: {len(train):,} rows of {data.sequence_length} tokens, with a vocabulary of "
        f"{job.tokenizer.vocab_size:,}; {steps:,} steps make {passes:.2g} passes"
    )
    if config.epochs:
        log.info(f"The run ends at step {config.steps:,}, as set by epochs and not by steps.")
    if config.checkpoint.keep_best and not (held_out or held_out_by_source):
        log.warning("Not used, since nothing is held out: checkpoint.keep_best.")
    is_mixture, at_end = len(train.sources) > 1, train.progress(steps * data.batch_size)
    for name, rows in train.sources.items():
        if is_mixture:
            log.info(
                f"Source {name}: {train.shares[name]:.1%} of the tokens, which is "
                f"{at_end[f'tokens/{name}']:,} in {at_end[f'passes/{name}']:.2g} passes over its "
                f"{rows.tokens:,}"
            )
        _describe_conversations(rows, "training")
        _describe_conversations(held_out_by_source.get(name), "held-out")
    _describe_conversations(held_out, "held-out")


def _describe_conversations(rows: Rows | None, kind: str) -> None:
    if not isinstance(rows, PackedConversations):
        return
    filled = rows.tokens / (len(rows) * rows.length)
    log.info(f"Conversations: {rows.count - rows.too_long:,} fill {filled:.0%} of the {kind} rows")
    if rows.too_long:
        log.warning(
            f"Left out {rows.too_long:,} of {rows.count:,} {kind} conversations as too long; "
            f"data.sequence_length={rows.longest} would hold them all."
        )
