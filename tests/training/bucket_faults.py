"""Fails each call to a stand-in bucket in turn, during a run's start, its saves and its resumption.

    python -m tests.training.bucket_faults FOLDER STRIDE

It is a program of its own, since a bucket's clients read their environment only once. It prints a
line of JSON: how many faults the run stopped at and went on from, and any that did harm.
"""

import collections
import contextlib
import io
import json
import os
import sys
import time
from pathlib import Path

from tests.training.bucket import bucket

RUN = "gs://bucket/run"


def wait_for_quiet(objects):
    """A failed save's other writes go on for a while. In a real restart they would have died."""
    count = None
    while count != len(objects.calls):
        count = len(objects.calls)
        time.sleep(1.5)


def main(folder, stride):
    with bucket() as (objects, environment):
        os.environ.update(environment)

        import k3jax
        from k3jax import locks
        from k3jax.errors import UserError

        locks.PATIENCE_SECONDS, locks.RENEW_SECONDS = 0, 3600
        Path(folder, "text.txt").write_text("To be, or not to be, that is the question. " * 20)
        model = {"width": 8, "layers": "M", "mla_heads": 1, "experts": 0, "dense_hidden": 8}
        config = {"steps": 3, "log_every": 1, "model": model | {"residual_block": None}}
        config["data"] = {"train": f"{folder}/text.txt", "batch_size": 8, "sequence_length": 8}
        config |= {"checkpoint": {"every": 1, "keep": 2}, "eval": {"every": 0, "max_tokens": 8}}

        def train(stop_at):
            with contextlib.redirect_stderr(io.StringIO()):
                k3jax.train(config | {"stop_at": stop_at}, RUN)

        def steps():
            marks = [name.split("/") for name in objects if name.endswith("/commit_success.txt")]
            return [int(parts[2]) for parts in marks if len(parts) == 4]

        def losses():
            lines = objects.get("run/metrics.jsonl", [b""])[0].splitlines()
            return {x["step"]: x["loss"] for x in map(json.loads, lines)}

        outcomes, harm = collections.Counter(), []
        for stop_at in (2, 3):  # A start with two saves, and then a resumption with a third.
            before, kept, first_step = dict(objects), losses(), max(steps(), default=0)
            objects.calls.clear()
            train(stop_at)
            after, want, calls = dict(objects), losses(), list(objects.calls)
            for number in range(0, len(calls), stride):
                objects.clear(), objects.update(before), objects.calls.clear()
                # gcsfs raises an OSError for the one, and an error of its own for the other.
                objects.faults = {number: (403, 400)[number // stride % 2]}
                try:
                    train(stop_at)
                    outcomes["went on"] += 1
                    is_right = max(steps()) == stop_at
                except (UserError, OSError):
                    outcomes["stopped"] += 1
                    is_right = max(steps(), default=0) >= first_step
                    wait_for_quiet(objects)
                is_right &= kept.items() <= losses().items()
                objects.faults, failed = {}, objects.calls[number : number + 1]
                train(stop_at)
                if not (is_right and max(steps()) == stop_at and losses().items() <= want.items()):
                    harm.append(failed)
            objects.clear(), objects.update(after)
    print(json.dumps({**outcomes, "harm": harm}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
