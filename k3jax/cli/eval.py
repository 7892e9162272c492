"""`k3jax eval`."""

import argparse
import contextlib
import json
import math
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import jax

from k3jax.checkpoints.loading import Checkpoint, load
from k3jax.cli.models import keep_programs_on_disk, mesh_sizes
from k3jax.data.packing import PackedConversations
from k3jax.data.prepare import prepare
from k3jax.data.sources import find_files, without_repeats
from k3jax.data.store import TokenStore, open_store, read_manifest
from k3jax.data.tally import Tally
from k3jax.errors import UserError, require
from k3jax.extras import import_extra
from k3jax.inference.engine import Engine
from k3jax.inference.sampling import NOT_FINITE
from k3jax.model.model import Model
from k3jax.parallel.hosts import failing_together, is_first_host
from k3jax.parallel.launch import connect_hosts
from k3jax.parallel.mesh import make_mesh
from k3jax.parallel.sharding import BATCH, shards
from k3jax.text.tokenizer import Tokenizer, load_tokenizer
from k3jax.training.compiling import micro_batch_layout
from k3jax.training.config import DataConfig, TrainConfig
from k3jax.training.evaluation import figures, summed_loss, target_bytes
from k3jax.training.rows import check_images, cut_store
from k3jax.training.splits import Split, check_store

CONTEXT = 2048  # For a model that is no run, and so states no length of its rows.
TOKENS_AT_ONCE = 4096  # On each replica, unless one row is longer.
_FOR_DATA = ("max_tokens", "encoding", "text_field")
_FOR_TASKS = ("include_path", "num_fewshot", "limit")


def run(options: argparse.Namespace) -> None:
    _check(options)
    connect_hosts(options.coordinator_address, options.num_processes, options.process_id)
    keep_programs_on_disk()
    with contextlib.ExitStack() as held:
        with failing_together():  # All that can fail early does, since a large model loads slowly.
            checkpoint = Checkpoint(options.model, options.step)
            tokenizer = load_tokenizer(options.model)
            data = DataConfig(
                sequence_length=options.context or checkpoint.row_length or CONTEXT,
                encoding=options.encoding,
                thinking=checkpoint.thinks(),
            )
            store = options.data and held.enter_context(_store_of(options, data, tokenizer))
            tasks = options.tasks and _task_manager(options)
            is_alone = not options.mesh and jax.process_count() == 1
            sizes = mesh_sizes(options.mesh or (None if is_alone else "fsdp=-1"))
            held.enter_context(
                jax.set_mesh(make_mesh(jax.devices()[:1] if is_alone else None, **sizes))
            )
        model = load(options.model, options.dtype, kernels=options.kernels, step=checkpoint.step)
        report: dict[str, Any] = {"step": checkpoint.step}
        if store:
            report |= _on_data(model, store, data, options.max_tokens)
        if tasks:
            report |= _on_tasks(model, tokenizer, tasks, options)
    if is_first_host():
        print(json.dumps(report, indent=2) if options.json else _as_text(report))


def _check(options: argparse.Namespace) -> None:
    require(options.data or options.tasks, "Give --data=FILES, or --tasks=NAMES, or both.")
    for needed, names in {"data": _FOR_DATA, "tasks": _FOR_TASKS}.items():
        for name in (x for x in names if getattr(options, x) is not None):
            require(getattr(options, needed), f"--{name} does nothing without --{needed}.")
    for name, least in {"context": 2, "max_tokens": 1, "limit": 1, "num_fewshot": 0}.items():
        value = getattr(options, name)
        require(value is None or value >= least, f"--{name} must be {least} or more, not {value}.")


@contextlib.contextmanager
def _store_of(
    options: argparse.Namespace, data: DataConfig, tokenizer: Tokenizer
) -> Iterator[TokenStore]:
    patterns, field = options.data, options.text_field or "text"
    if any(map(read_manifest, patterns)):
        require(len(patterns) == 1, "Give a token store on its own as --data.")
        check_store(Split("eval", patterns[0], field), data, tokenizer)
        yield open_store(patterns[0])
        return
    encoding, tally = data.encoding, Tally()
    found = [path for each in patterns for path in find_files(each, field, encoding, tally)]
    with tempfile.TemporaryDirectory() as folder:
        files = without_repeats(found, tally)
        prepare(files, folder, tokenizer, field, data.thinking, encoding, tally)
        yield open_store(folder)


def _on_data(
    model: Model, store: TokenStore, data: DataConfig, max_tokens: int | None
) -> dict[str, Any]:
    length = data.sequence_length
    try:
        check_images({"train": store}, model.config)
        rows, _ = cut_store(store, data, 0, model.config)
    except UserError as error:
        ours = str(error).replace("data.sequence_length", "--context")
        raise UserError(ours.replace("data.train", "--data")) from None
    most_rows = min(max(1, max_tokens // length) if max_tokens else len(rows), len(rows))
    per_replica = min(max(1, TOKENS_AT_ONCE // length), math.ceil(most_rows / shards(BATCH)))
    batch = DataConfig(batch_size=per_replica * shards(BATCH), sequence_length=length)
    layout = micro_batch_layout(TrainConfig(data=batch), model.config)
    loss = summed_loss(model, rows, layout, most_rows)
    require(math.isfinite(loss.nats), NOT_FINITE)
    report = figures(loss, target_bytes(rows, store.tokenizer, most_rows)) | {"context": length}
    if isinstance(rows, PackedConversations):
        report["too_long"] = rows.too_long
        if rows.too_long:
            print(
                f"Left out {rows.too_long:,} of {rows.count:,} conversations as too long; "
                f"--context={rows.longest} would hold them all.",
                file=sys.stderr,
            )
    return report


def _task_manager(options: argparse.Namespace) -> Any:
    import_extra("lm_eval", "eval")
    from lm_eval.tasks import TaskManager

    options.tasks = [name for each in options.tasks for name in each.split(",") if name]
    manager = TaskManager(include_path=options.include_path)
    for name in options.tasks:
        require(
            name in manager.all_tasks,
            f"There is no task {name}; `lm_eval ls tasks` lists them, and --include_path adds a "
            "folder of your own.",
        )
    return manager


def _on_tasks(
    model: Model, tokenizer: Tokenizer, manager: Any, options: argparse.Namespace
) -> dict[str, Any]:
    import lm_eval

    from k3jax.inference.lm_eval_model import EngineLM

    scorer = EngineLM(Engine(model, tokenizer, context=options.context or CONTEXT), tokenizer)
    with contextlib.redirect_stdout(sys.stderr):  # So that --json prints nothing else.
        results = lm_eval.simple_evaluate(
            scorer,
            tasks=options.tasks,
            task_manager=manager,
            num_fewshot=options.num_fewshot,
            limit=options.limit,
            log_samples=False,
        )["results"]
    if scorer.truncated:
        print(f"{scorer.truncated:,} prompts lost their start; raise --context.", file=sys.stderr)
    # A metric's key is its name and its filter, with a comma between.
    tasks = {
        task: {
            key.removesuffix(",none"): float(x)
            for key, x in metrics.items()
            if "," in key and not isinstance(x, str) and math.isfinite(x)
        }
        for task, metrics in results.items()
    }
    return {"tasks": tasks, "truncated": scorer.truncated}


def _as_text(report: dict[str, Any]) -> str:
    lines = [] if report["step"] is None else [f"Step {report['step']}"]
    if "loss" in report:
        lines += [
            f"{report['tokens']:,} tokens of {report['bytes']:,} bytes, in rows of "
            f"{report['context']:,}",
            f"Loss: {report['loss']:.4f} nats per token",
            f"Perplexity: {report['perplexity']:,.2f}",
        ]
    if report.get("bits_per_byte"):
        lines.append(f"Bits per byte: {report['bits_per_byte']:.4f}")
    for task, metrics in report.get("tasks", {}).items():
        lines.append(f"{task}: " + ", ".join(f"{name} {x:.4f}" for name, x in metrics.items()))
    return "\n".join(lines)
