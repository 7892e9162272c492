"""`k3jax agent`."""

import argparse
import contextlib
import functools
import logging
import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from k3jax.agents import report
from k3jax.agents.endpoint import Endpoint
from k3jax.agents.episodes import Trajectory
from k3jax.agents.groups import Arena, Attempt
from k3jax.agents.harness import PRESETS, draw_harness, parse_harness
from k3jax.agents.judge import count_void_games
from k3jax.agents.policy import Policy, Sampling
from k3jax.agents.services import open_services
from k3jax.agents.task_sets import TaskSet
from k3jax.agents.tasks import Task
from k3jax.errors import name_some, require
from k3jax.files import check_unused, is_remote, json_bytes, write_atomically

log = logging.getLogger(__name__)

TASKS_OF_A_FAMILY = 20


def run(options: argparse.Namespace) -> None:
    harnesses = list(dict.fromkeys(options.harness or (x for x in PRESETS if x != "random")))
    tasks = _checked_tasks(options, harnesses)
    if options.output:
        check_unused(options.output)
    with contextlib.ExitStack() as held:
        services = held.enter_context(open_services(options))
        policy, effort, serving = _open_policy(options, held)
        work = [(x, _attempts(options, harnesses, effort, n)) for n, x in enumerate(tasks)]
        output = Path(options.output or report.dated_folder(Path("trajectories"))).expanduser()
        report.claim_folder(output)
        bar = held.enter_context(tqdm(total=len(work), unit="task", disable=None, leave=False))

        def keep(trajectories: list[Trajectory]) -> None:
            report.append_trajectories(output, trajectories)
            bar.update()

        arena = Arena(policy, *services)
        results = serving(functools.partial(arena.run, work, options.parallel, keep))

    summaries = {x: report.summarise(results[n :: len(harnesses)]) for n, x in enumerate(harnesses)}
    summary: dict[str, Any] = {"format_version": report.FORMAT_VERSION, "harnesses": summaries}
    summary["episodes"] = list(map(report.outcome, results))
    write_atomically(output / "report.json", json_bytes(summary))
    print(f"{report.table(summaries)}\n\nTrajectories: {output}", flush=True)
    if unheard := sum(not (each.turns or each.error) for each in results):
        print(
            f"In {unheard} episode(s), the prompt alone filled the context of {policy.context:,}."
        )
    if void := count_void_games(results):
        print(f"The judge gave no verdict in {void} game(s), which are void and count in no rate.")
    errors = [each.error for each in results if each.error]
    require(
        not errors,
        f"{len(errors)} of {len(results)} episodes had an error, and count in no rate. The first: "
        f"{errors and errors[0]}",
    )


def _checked_tasks(options: argparse.Namespace, harnesses: list[str]) -> list[Task]:
    for name in ("count", "samples", "parallel", "context"):
        value = getattr(options, name)
        require(value is None or value > 0, f"--{name} must be positive, not {value}.")
    require(0 <= options.temperature <= 100, "--temperature must be from 0 to 100.")
    require(
        not options.url or not (options.dtype or options.mesh or options.kernels != "auto"),
        "--dtype, --mesh and --kernels are for a local --model; leave them out with --url.",
    )
    require(
        options.url or not (options.name or options.api_key),
        "--name and --api_key are for --url; leave them out with a local --model.",
    )
    require(not is_remote(options.output), "--output must be a local folder.")
    for description in harnesses:
        parse_harness(description)
    tasks = TaskSet(options.tasks).first(options.count or TASKS_OF_A_FAMILY)
    if options.count and not any(x.startswith("sample:") for x in options.tasks):
        log.warning("--count is only for families, so all %d task(s) will run.", len(tasks))
    if unverified := name_some([task.name for task in tasks if not task.hidden]):
        require(options.judge_url, f"{unverified} has no hidden.py; add one, or give --judge_url.")
        require(
            len(harnesses) * options.samples > 1,
            "A judge compares attempts; give another --harness, or --samples=2.",
        )
    elif options.judge_url:
        log.warning("--judge_url is unused, since every task has a hidden.py.")
    return tasks


def _attempts(
    options: argparse.Namespace, harnesses: list[str], effort: str | None, task: int
) -> list[Attempt]:
    """The harnesses take turns, and each gets the same seeds."""
    keys = [f"{options.seed} {task} {sample}" for sample in range(options.samples)]
    return [
        Attempt(
            draw_harness([description], key),
            Sampling(options.temperature, effort, random.Random(key).getrandbits(31)),
        )
        for key in keys
        for description in harnesses
    ]


def _open_policy(
    options: argparse.Namespace, held: contextlib.ExitStack
) -> tuple[Policy, str | None, Callable[[Any], Any]]:
    """With its effort, and what runs a function for as long as that needs the policy."""
    if options.url:
        # A server takes each of its lines as a key, so any one of them will do.
        key = (
            options.api_key
            or os.environ.get("K3JAX_API_KEY", "").strip().partition("\n")[0]
            or None
        )
        endpoint = Endpoint(options.url, options.name, key, options.context)
        return endpoint, options.thinking_effort, lambda work: work()
    # Only now, since an endpoint needs no JAX.
    from k3jax.cli import models
    from k3jax.inference.engine import Engine
    from k3jax.rl.sampler import Sampler
    from k3jax.text.tokenizer import load_tokenizer

    model, tokenizer = models.load_model(options), load_tokenizer(options.model)
    models.keep_programs_on_disk()
    own_effort = None if models.thinks_by_default(options.model) else "none"
    engine = Engine(model, slots=options.parallel, context=options.context)
    sampler = held.enter_context(Sampler(engine, tokenizer))
    return sampler, options.thinking_effort or own_effort, sampler.serving
