"""Puts a server with its default settings under a flood of long prompts, and then under crowds."""

import argparse
import asyncio
import collections
import os
import random
import statistics
import time
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import openai

import k3jax
from benchmarks.serving.servers import Server, benchmark_model, started
from k3jax.checking.report import markdown_table

CLIENTS, NEW, SHORT, LONG, FLOODERS = 200, 24, 32, 8192, 32


def random_ids(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(256), k=count)


async def complete(client: Any, prompt: list[int], count: int) -> Any:
    """The prompt is passed as it is, or the client spends longer checking it than the server."""
    extra = {"prompt": prompt, "return_token_ids": True, "ignore_eos": True}
    warnings.filterwarnings("ignore", "deprecated")  # The client says so of this whole route.
    options = {"max_tokens": count, "temperature": 0, "stream": True, "extra_body": extra}
    return await client.completions.create(model="model", prompt="", **options)


async def crowd(client: Any, cases: list[tuple[list[int], list[int]]]) -> dict[str, int]:
    async def one(number: int, prompt: list[int], wanted: list[int]) -> str:
        ids: list[int] = []
        try:
            async with await complete(client, prompt, NEW) as stream:
                async for chunk in stream:
                    ids += chunk.choices[0].token_ids
                    if number % 10 == 0:
                        return "Cancelled" if ids == wanted[: len(ids)] else "Wrong"
        except openai.RateLimitError:
            return "429"
        return "Right" if ids == wanted else "Wrong"

    counts = collections.Counter(await asyncio.gather(*(one(i, *x) for i, x in enumerate(cases))))
    return {name: counts[name] for name in ("Right", "Cancelled", "429", "Wrong")}


async def crowds(server: Server, client: Any, model: k3jax.Model, rounds: int) -> None:
    """The answers come from `k3jax.generate`, which has no scheduler and no prefix cache."""
    rng, rows = random.Random(0), []
    shared = random_ids(rng, 128)
    for number in range(rounds):
        prompts = [shared + random_ids(rng, rng.randrange(16, 384)) for _ in range(CLIENTS)]
        batches = (prompts[start : start + 20] for start in range(0, CLIENTS, 20))
        answers = [x for each in batches for x in k3jax.generate(model, each, NEW, stop_ids=())]
        counts = await crowd(client, list(zip(prompts, answers, strict=True)))
        await asyncio.sleep(1)
        after = {
            "Blocks in use after": int(server.metric("k3jax_cache_blocks", state="in_use")),
            "Resident MB": int(server.metric("process_resident_memory_bytes") / 1e6),
        }
        rows.append({"Round": number + 1, **counts, **after})
    print(f"{CLIENTS} clients at once, with new prompts each round:\n{markdown_table(rows)}")


async def floods(client: Any, rounds: int) -> None:
    rng, outcomes = random.Random(1), collections.Counter[str]()

    async def probe() -> float:
        await asyncio.sleep(rng.uniform(0.05, 0.15))
        prompt, start = random_ids(rng, SHORT), time.perf_counter()
        seconds = [time.perf_counter() - start async for _ in await complete(client, prompt, 4)]
        return seconds[0]

    async def flood() -> None:
        while True:
            try:
                async with await complete(client, random_ids(rng, LONG), 4) as stream:
                    if [chunk async for chunk in stream]:
                        outcomes["finished"] += 1
            except openai.RateLimitError as error:
                outcomes["refused"] += 1
                await asyncio.sleep(float(error.response.headers["retry-after"]))

    quiet, flooded = [], []
    for _ in range(rounds):
        quiet += [await probe() for _ in range(15)]
        tasks = [asyncio.create_task(flood()) for _ in range(FLOODERS)]
        await asyncio.sleep(1)
        flooded += [await probe() for _ in range(40)]
        for task in tasks:
            task.cancel()
        await asyncio.sleep(1)
    before, during = statistics.median(quiet), statistics.median(flooded)
    print(
        f"Median time to the first token after {SHORT}: {before * 1e3:.0f} ms alone, and "
        f"{during * 1e3:.0f} ms, or {during / before:.1f} times that, while {FLOODERS} clients "
        f"send {LONG:,} each. Of those, {outcomes['finished']} finished and {outcomes['refused']} "
        "got a 429."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--speculate", choices=["ngram"])
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    flags = ["--dtype=float32", *[f"--speculate={options.speculate}"] * bool(options.speculate)]

    async def run(server: Server, model: k3jax.Model) -> None:
        async with server.async_client() as client:
            await floods(client, options.rounds)
            await crowds(server, client, model, options.rounds)

    with (
        benchmark_model() as folder,
        started(f"--model={folder}", *flags, environment=environment) as server,
    ):
        asyncio.run(run(server.wait(), k3jax.load(folder, jnp.float32)))


if __name__ == "__main__":
    main()
