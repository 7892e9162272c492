"""The speed and memory of `k3jax prepare`, beside tiktoken's own batch speed on one core.

python -m benchmarks.prepare TOKENIZER [--megabytes 10 100 1000] [--cores 1 2]

The corpus is the sample text's lines, shuffled into documents of about 4 KB, as JSON Lines. The
command is timed whole, with its start and its writing. tiktoken is timed on texts that are in
memory, and at most 20 MB of them. Ratios are to its speed on one core.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from k3jax.data.sources import SAMPLE, find_files
from k3jax.text.tokenizer import load_tokenizer


def write_corpus(path: Path, megabytes: int) -> list[str]:
    """Returns its first documents."""
    lines = [line for file in find_files(SAMPLE) for line in file.read_text().splitlines()]
    rng, first = random.Random(0), list[str]()
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            texts = ["\n".join(rng.choices(lines, k=140)) for _ in range(100)]
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
            first += texts if file.tell() < 20 * 10**6 else []
    return first


def tiktoken_speed(tokenizer: str, texts: list[str], cores: list[int]) -> float:
    """The best of three, with a thread for each core."""
    encoding, every, speeds = load_tokenizer(tokenizer).encoding, os.sched_getaffinity(0), []
    os.sched_setaffinity(0, cores)
    for _ in range(3):
        started = time.perf_counter()
        count = sum(map(len, encoding.encode_ordinary_batch(texts, num_threads=len(cores))))
        speeds.append(count / (time.perf_counter() - started))
    os.sched_setaffinity(0, every)
    return max(speeds)


def prepare_speed(tokenizer: str, corpus: Path, cores: list[int]) -> tuple[float, int]:
    """Tokens a second, and the peak memory of the largest of its processes, in MB."""
    store = corpus.with_name("store")
    # GNU time reports the peak. A process that is forked from this one would inherit ours.
    command = ["time", "--format=%M", "taskset", "--cpu-list", ",".join(map(str, cores))]
    command += [sys.executable, "-m", "k3jax", "prepare", str(corpus), f"--output={store}"]
    started = time.perf_counter()
    result = subprocess.run([*command, f"--tokenizer={tokenizer}"], check=True, capture_output=True)
    seconds = time.perf_counter() - started
    tokens = json.loads((store / "store.json").read_text())["tokens"]
    shutil.rmtree(store)
    return tokens / seconds, int(result.stderr.split()[-1]) // 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    options, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    print("| Corpus | Cores | Tokens/s | Ratio | tiktoken's own ratio | Largest process |")
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            corpus = Path(folder, "corpus.jsonl")
            texts = write_corpus(corpus, megabytes)
            peer = {
                n: tiktoken_speed(options.tokenizer, texts, cores[:n]) for n in {1, *options.cores}
            }
            for count in options.cores:
                speed, peak = prepare_speed(options.tokenizer, corpus, cores[:count])
                ratios = f"{speed / peer[1]:.2f} | {peer[count] / peer[1]:.2f}"
                print(f"| {megabytes:,} MB | {count} | {speed / 1e6:.2f}M | {ratios} | {peak} MB |")


if __name__ == "__main__":
    main()
