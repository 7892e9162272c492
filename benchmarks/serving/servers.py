"""Real server processes on loopback, for the benchmarks and the tests."""

import contextlib
import dataclasses
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import openai
from prometheus_client.parser import text_string_to_metric_families

import k3jax
from benchmarks.transformers_peer import CONFIG
from k3jax.checkpoints.hf_config import read_config
from k3jax.text.tokenizer import byte_tokenizer

SERVE = Path(__file__).parents[2] / "serve.py"


@dataclasses.dataclass
class Server:
    process: subprocess.Popen[bytes]
    log: Path
    url: str = ""

    def wait(self) -> "Server":
        deadline = time.monotonic() + 600
        while not (lines := [x for x in self.output().splitlines() if x.startswith("Serving ")]):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start:\n{self.output()}")
            time.sleep(0.05)
        self.url = lines[0].rpartition(" ")[2]
        return self

    def output(self) -> str:
        return self.log.read_text()

    def client(self, key: str = "none") -> openai.OpenAI:
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def async_client(self) -> openai.AsyncOpenAI:
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def metric(self, name: str, **labels: str) -> float:
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (x for family in families for x in family.samples)
        return sum(
            x.value for x in samples if x.name == name and labels.items() <= x.labels.items()
        )


@contextlib.contextmanager
def running(
    command: Sequence[object], environment: Mapping[str, str] | None = None
) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        try:
            yield Server(process, Path(log.name))
        finally:
            process.kill()
            process.wait()


def started(
    *flags: Any, environment: Mapping[str, str] | None = None, script: Path = SERVE
) -> contextlib.AbstractContextManager[Server]:
    """On a free port. Call `wait` before using it."""
    return running([sys.executable, script, "--port=0", *flags], environment)


@contextlib.contextmanager
def benchmark_model() -> Iterator[Path]:
    """The CPU benchmarks' model with random weights, and a token for each byte so it can chat."""
    with tempfile.TemporaryDirectory() as name:
        folder, tokenizer = Path(name), byte_tokenizer()
        (folder / "config.json").write_text(json.dumps(CONFIG))
        config = dataclasses.replace(read_config(folder), vocab_size=tokenizer.vocab_size)
        k3jax.save(
            k3jax.create_model(config), folder / "model", tokenizer=tokenizer, dtype="float32"
        )
        yield folder / "model"


def first_token_seconds(stream: Any, start: float) -> float:
    """A chat stream sends nothing before its first token. This reads it to the end."""
    seconds = [time.perf_counter() - start for _ in stream]
    return seconds[0]
