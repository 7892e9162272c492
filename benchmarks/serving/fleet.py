"""Replays the cache benchmark's conversations to three servers behind routers, and kills one."""

import argparse
import collections
import contextlib
import os
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from benchmarks.serving.cache import COMMON, ask, record, reusable_tokens
from benchmarks.serving.routers import BY_PREFIX, nginx, smg
from benchmarks.serving.servers import Server, benchmark_model, started
from k3jax.checking.report import markdown_table

ALIAS = "--model-alias kimi=model"  # Or smg would drop the tools that are declared halfway.
ROUTERS: dict[str, Callable[[Sequence[Server]], contextlib.AbstractContextManager[Server]]] = {
    "smg, round robin": lambda servers: smg(servers, f"--policy round_robin {ALIAS}"),
    "smg, cache-aware": lambda servers: smg(servers, f"{BY_PREFIX} {ALIAS}"),
    "nginx, by session": nginx,
}


class Turn(NamedTuple):
    conversation: int
    request: dict[str, Any]
    wanted: Any  # One server's response.


class Outcome(NamedTuple):
    server: int
    cached_tokens: int
    is_equal: bool


def recorded(client: Any, teams: int, conversations: int, turns: int) -> list[Turn]:
    """Each team's conversations share a system prompt.

    The teams take turns at random, or round robin could keep each on one server by luck.
    """
    logs = [record(client, conversations, turns, seed) for seed in range(teams)]
    queues = [queue for log in logs for queue in [iter(log)] * len(log)]
    random.Random(0).shuffle(queues)
    numbers: dict[str, int] = {}
    return [
        Turn(numbers.setdefault(str(request["messages"][:2]), len(numbers)), request, response)
        for request, response in map(next, queues)
    ]


def replay(
    router: Server, servers: Sequence[Server], turns: Sequence[Turn], salt: str
) -> Iterator[Outcome]:
    """A new `salt` makes the servers' caches as good as empty. The client never retries."""

    def counts() -> dict[int, float]:
        alive = ((i, x) for i, x in enumerate(servers) if x.process.poll() is None)
        return {i: x.metric("k3jax_prompt_tokens_total") for i, x in alive}

    client = router.client()
    for conversation, request, wanted in turns:
        before = counts()
        response = ask(
            client,
            **request,
            extra_body={"return_token_ids": True, "cache_salt": salt},
            extra_headers={"session-id": str(conversation)},
        )
        [server] = (i for i, count in counts().items() if count > before[i])
        is_equal = response.choices[0].token_ids == wanted.choices[0].token_ids
        yield Outcome(server, response.usage.prompt_tokens_details.cached_tokens, is_equal)


def kill_halfway(
    router: Server,
    servers: Sequence[Server],
    turns: Sequence[Turn],
    unbroken: Sequence[Outcome],
    salt: str,
) -> dict[str, Any]:
    """Kills the server with the most requests, and compares what follows with an unbroken run."""
    half = len(turns) // 2
    before = list(replay(router, servers, turns[:half], salt))
    [(victim, _)] = collections.Counter(x.server for x in before).most_common(1)
    homes = {turn.conversation: x.server for turn, x in zip(turns, before, strict=False)}
    servers[victim].process.kill()
    servers[victim].process.wait()
    after = list(replay(router, servers, turns[half:], salt))
    others = [
        (x, usual, homes[turn.conversation])
        for turn, x, usual in zip(turns[half:], after, unbroken[half:], strict=True)
        if homes[turn.conversation] != victim
    ]
    return {
        "Conversations on it": list(homes.values()).count(victim),
        "Later requests": len(after),
        "Equal replies": sum(x.is_equal for x in after),
        "Others' requests": len(others),
        "That moved": sum(x.server != home for x, _, home in others),
        "That found less cached": sum(x.cached_tokens < y.cached_tokens for x, y, _ in others),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teams", type=int, default=3, help="of four conversations each")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    with benchmark_model() as model, contextlib.ExitStack() as stack:

        def start() -> Server:
            flags = f"--model={model}", *COMMON
            return stack.enter_context(started(*flags, environment=environment)).wait()

        servers = [start() for _ in range(3)]
        turns = recorded(servers[0].client(), options.teams, conversations=4, turns=6)
        reusable, rows, kills, outcomes = reusable_tokens([x.wanted for x in turns]), [], [], {}
        print(f"{len(turns)} requests, in which {reusable:,} tokens could be reused.", flush=True)
        for name, routed in ROUTERS.items():
            with routed(servers) as router:
                got = outcomes[name] = list(replay(router, servers, turns, name))
            spread = [sum(x.server == i for x in got) for i in range(len(servers))]
            rows.append(
                {
                    "Routing": name,
                    "Reused": f"{sum(x.cached_tokens for x in got) / reusable:.1%}",
                    "Equal replies": sum(x.is_equal for x in got),
                    "Requests to each server": ", ".join(map(str, spread)),
                }
            )
        print(markdown_table(rows), flush=True)
        for name in list(ROUTERS)[1:]:
            servers = [x if x.process.poll() is None else start() for x in servers]
            with ROUTERS[name](servers) as router:
                figures = kill_halfway(router, servers, turns, outcomes[name], f"{name}, killed")
            kills.append({"Routing": name} | figures)
        print(f"\nWith one server killed halfway:\n{markdown_table(kills)}")


if __name__ == "__main__":
    main()
