"""`k3jax tasks`."""

import argparse

from k3jax.agents.task_sets import generate_task
from k3jax.agents.tasks import write_task
from k3jax.errors import require
from k3jax.files import is_remote, new_folder


def run(options: argparse.Namespace) -> None:
    require(options.count > 0, f"--count must be positive, not {options.count}.")
    require(not is_remote(options.output), "Tasks must be in a local folder.")
    tasks = [generate_task(options.family, number) for number in range(options.count)]
    with new_folder(options.output) as folder:
        for task in tasks:
            write_task(task, folder / task.name)
    print(f"Wrote {len(tasks)} task(s) to {options.output}.")
