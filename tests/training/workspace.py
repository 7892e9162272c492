"""Starts train.py as a user does, and watches it."""

import json
import os
import subprocess
import sys
import time

import k3jax
from k3jax.data.sources import SAMPLE, find_files
from k3jax.training.metrics import read_metrics
from tests.helpers import ROOT, TOY

STEPS = 60
PLAY = find_files(SAMPLE)[0].read_text()


class Workspace:
    """A folder with data and a config file."""

    def __init__(self, path):
        self.path, self.config_file = path, path / "job.py"
        speeches = PLAY[:60_000].split("\n\n")
        (path / "train.jsonl").write_text("\n".join(json.dumps({"text": s}) for s in speeches))
        (path / "eval.txt").write_text(PLAY[-2000:])
        settings = {
            "steps": STEPS,
            "log_every": 1,
            "model": TOY | {"vocab_size": None, "layers": "KM"},
            "data": {"train": f"{path}/*.jsonl", "eval": f"{path}/eval.txt", "sequence_length": 32},
            "optimizer": {"learning_rate": 0.01},
            "eval": {"every": 20},
            "checkpoint": {"every": 4},
        }
        self.config_file.write_text(f"def get_config():\n    return {settings!r}\n")
        self.environment = dict(os.environ)

    def config(self, **changes):
        config = k3jax.get_config(str(self.config_file))
        config.update_from_flattened_dict(changes)
        return config

    def start(self, *command, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.path, env=self.environment | variables, **pipes)

    def train(self, name, *options, **variables):
        command = (sys.executable, ROOT / "train.py", "--config=job.py", f"--workdir={name}")
        return self.start(*command, *options, **variables)


def finish(process, status=0):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == status, output
    assert "Traceback" not in output
    return output


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def records(run):
    return [
        {k: v for k, v in r.items() if k != "tokens_per_second"}
        for r in read_metrics(run / "metrics.jsonl")
    ]
