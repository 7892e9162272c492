"""`k3jax agent`."""

import argparse
import contextlib
import functools
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from k3jax.agents import report
from k3jax.agents.endpoint import Endpoint
from k3jax.agents.episodes import Trajectory
from k3jax.agents.groups import Arena, Attempt
from k3jax.agents.harness import PRESETS, draw_harness, parse_harness
from k3jax.agents.policy import Policy, Sampling
from k3jax.agents.services import open_services
from k3jax.agents.task_sets import TaskSet
from k3jax.agents.tasks import Task
from k3jax.errors import name_some, require
from k3jax.files import check_unused, is_remote, json_bytes


def run(options: argparse.Namespace) -> None:
    harnesses = list(dict.fromkeys(options.harness or (x for x in PRESETS if x != "random")))
    output = Path(options.output or time.strftime("trajectories/%Y-%m-%d-%H%M%S")).expanduser()
    tasks = _checked_tasks(options, harnesses)
    check_unused(output)
    with contextlib.ExitStack() as held:
        services = held.enter_context(open_services(options))
        policy, effort, serving = _open_policy(options, held)
        work = [(x, _attempts(options, harnesses, effort, n)) for n, x in enumerate(tasks)]
        output.mkdir(parents=True, exist_ok=True)
        bar = held.enter_context(tqdm(total=len(work), unit="task", disable=None, leave=False))

        def keep(trajectories: list[Trajectory]) -> None:
            report.append_trajectories(output, trajectories)
            bar.update()

        arena = Arena(policy, *services)
        results = serving(functools.partial(arena.run, work, options.parallel, keep))

    summaries = {x: report.summarise(results[n :: len(harnesses)]) for n, x in enumerate(harnesses)}
    summary: dict[str, Any] = {"format_version": report.FORMAT_VERSION, "harnesses": summaries}
    summary["episodes"] = list(map(report.outcome, results))
    (output / "report.json").write_bytes(json_bytes(summary))
    print(f"{report.table(summaries)}\n\nTrajectories: {output}", flush=True)
    if unheard := sum(not (each.turns or each.error) for each in results):
        print(
            f"In {unheard} episode(s), the prompt alone filled the context of {policy.context:,}."
        )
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
    require(not is_remote(options.output), "--output must be a local folder.")
    for description in harnesses:
        parse_harness(description)
    tasks = TaskSet(options.tasks).first(options.count)
    if unverified := name_some([task.name for task in tasks if not task.hidden]):
        require(options.judge_url, f"{unverified} has no hidden.py; add one, or give --judge_url.")
        require(
            len(harnesses) * options.samples > 1,
            "A judge compares attempts; give another --harness, or --samples=2.",
        )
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
        key = options.api_key or os.environ.get("K3JAX_API_KEY")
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
