"""Replays agents' conversations against three servers that differ only in their prefix cache."""

import argparse
import contextlib
import itertools
import operator
import os
import random
import statistics
import time
from typing import Any

import jax

from benchmarks.serving.servers import benchmark_model, first_token_seconds, started
from k3jax.checking.report import markdown_table
from k3jax.data.sources import SAMPLE, find_files
from k3jax.data.synthetic import TOOLS
from k3jax.text.tokenizer import byte_tokenizer

HISTORY = 8192
# The pool holds about two of the four conversations, so the idle ones go to the host.
COMMON = ("--dtype=float32", "--page_size=1024", "--cache_tokens=20480", "--host_cache_gib=0.25")
CACHES = {
    "Off": ["--noprefix_cache"],
    "Hashing at page size": ["--hash_block_size=1024"],
    "Ours": [],
}
TEXT = find_files(SAMPLE)[0].read_text().encode("ascii", "ignore").decode()


def passage(rng: random.Random, length: int) -> str:
    start = rng.randrange(len(TEXT) - length)
    return TEXT[start : start + length]


def ask(client: Any, **request: Any) -> Any:
    options = {"temperature": 0, "max_tokens": 256, "extra_body": {"return_token_ids": True}}
    return client.chat.completions.create(model="model", **options | request)


def record(
    client: Any, conversations: int, turns: int, seed: int = 0
) -> list[tuple[dict[str, Any], Any]]:
    """Each turn is a request for a call, its result, and a request for the answer."""
    rng, log = random.Random(seed), []
    system = {"role": "system", "content": passage(rng, 1500)}
    histories: list[list[Any]] = [[system] for _ in range(conversations)]

    def reply(messages: list[Any], **options: Any) -> Any:
        request = {"messages": list(messages), "tools": TOOLS[:2], **options}
        log.append((request, ask(client, **request)))
        messages.append(log[-1][1].choices[0].message.to_dict())
        return messages[-1]

    for turn in range(turns):
        for messages in rng.sample(histories, conversations):  # Each idles while the others run.
            if turn == turns // 2:
                messages.append({"role": "system", "tools": TOOLS[2:]})
            messages.append({"role": "user", "content": passage(rng, rng.randrange(40, 200))})
            for call in reply(messages, tool_choice="required")["tool_calls"]:
                result = passage(rng, rng.randrange(200, 800))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            reply(messages, max_tokens=32)
    return log


def reusable_tokens(responses: list[Any]) -> int:
    """What each prompt shares, to the token, with anything that was read or written before it."""
    seen: list[Any] = [[]]
    total = 0
    for response in responses:
        prompt = response.prompt_token_ids
        pairs = (map(operator.eq, prompt[:-1], earlier) for earlier in seen)
        total += max(sum(itertools.takewhile(bool, equal)) for equal in pairs)
        seen.append(prompt + response.choices[0].token_ids[:-1])
    return total


def time_next_turns(clients: dict[str, Any], rounds: int) -> dict[str, float]:
    """A new message of 100 bytes, after a history that the server saw in the last request."""
    rng, seconds = random.Random(1), dict[str, list[float]]({name: [] for name in clients})
    for _ in range(rounds):
        history = [{"role": "user", "content": ""}, {"role": "assistant", "content": "Noted."}]
        markup = len(byte_tokenizer().encode_chat(history, add_generation_prompt=False))
        history[0]["content"] = passage(rng, HISTORY - markup)
        for name, client in clients.items():
            ask(client, messages=history[:1], max_tokens=1)
            messages = [*history, {"role": "user", "content": passage(rng, 100)}]
            start = time.perf_counter()
            stream = ask(client, messages=messages, max_tokens=1, stream=True, extra_body=None)
            seconds[name].append(first_token_seconds(stream, start))
    return {name: statistics.median(values) for name, values in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--speculate", choices=["ngram"], help="in the servers that have a cache")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    drafts = [f"--speculate={options.speculate}"] if options.speculate else []
    caches = {name: flags + drafts * (name != "Off") for name, flags in CACHES.items()}
    with benchmark_model() as model, contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(
                started(f"--model={model}", *COMMON, *flags, environment=environment)
            ).wait()
            for name, flags in caches.items()
        }
        clients = {name: server.client() for name, server in servers.items()}
        requests, wanted = zip(*record(clients["Off"], conversations=4, turns=6), strict=True)
        reusable, rows = reusable_tokens(list(wanted)), []
        for name, client in clients.items():
            responses = wanted if name == "Off" else [ask(client, **x) for x in requests]
            cached = sum(x.usage.prompt_tokens_details.cached_tokens for x in responses)
            pairs = zip(responses, wanted, strict=True)
            rows.append(
                {
                    "Cache": name,
                    "Reused": f"{cached / reusable:.1%}",
                    "Equal replies": sum(
                        a.choices[0].token_ids == b.choices[0].token_ids for a, b in pairs
                    ),
                    "Blocks on the host": int(
                        servers[name].metric("k3jax_cache_blocks", state="on_host")
                    ),
                }
            )
        seconds = time_next_turns(clients, options.rounds)
    longest = max(x.usage.prompt_tokens for x in wanted)
    print(f"{len(requests)} requests of up to {longest:,} tokens; {reusable:,} could be reused.")
    for row, value in zip(rows, seconds.values(), strict=True):
        row[f"First token after {HISTORY:,}"] = f"{value * 1e3:,.0f} ms"
        row["Times sooner"] = f"{seconds['Off'] / value:.1f}"
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
