"""Real servers behind real routers, set up as docs/fleet.md says."""

import contextlib
import dataclasses
import shutil
import subprocess

import anthropic
import openai
import pytest
import yaml

from benchmarks.serving import fleet
from benchmarks.serving.routers import BY_PREFIX, FILES, SMG, nginx, report, smg
from benchmarks.serving.servers import started
from k3jax.cli.flags import make_parser
from k3jax.text.tokenizer import byte_tokenizer
from tests.helpers import ROOT
from tests.server.clients import (
    BLOCK,
    ENDLESS,
    FLAGS,
    HI,
    KEY,
    call,
    chat,
    eventually,
    script,
    send,
    tool,
    turn,
)

pytest.importorskip("smg", reason="smg is built only for Linux")

TOKENIZER = byte_tokenizer()
BEGUN = {"role": "assistant", "content": "Well"}
DYNAMIC = [*HI, {"role": "system", "tools": [tool("later")]}]
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def by_prefix(server):
    with smg([server], f"{BY_PREFIX} --model-alias kimi=toy --load-monitor-interval 1", KEY) as x:
        yield x


@pytest.fixture(scope="module")
def by_session(server):
    if not shutil.which("nginx"):
        pytest.skip("nginx is not on the PATH")
    with nginx([server] * 3) as router:
        yield router


def prompt(router, messages, **more):
    return chat(router.client(KEY), messages, IDS | more, max_tokens=1).prompt_token_ids


def test_the_manual_has_these_settings():
    page = " ".join((ROOT / "docs/fleet.md").read_text().replace("\\\n", "").split())
    assert f"{BY_PREFIX} --model-alias kimi=" in page


def test_the_manifests_commands_parse():
    serving, routing, *_ = yaml.safe_load_all((FILES / "gke.yaml").read_text())
    ours, theirs = (x["spec"]["template"]["spec"]["containers"][0] for x in (serving, routing))
    assert make_parser().parse_args(ours["command"][1:]).name == "k3"
    parse = "import sys, smg.launch_router as x; print(x.parse_router_args(sys.argv[1:]))"
    command = [SMG.with_name("python"), "-c", parse, *theirs["command"][2:]]
    assert "selector={'app': 'k3jax'}" in subprocess.check_output(command, text=True)


def test_continue_final_message_gets_through_where_partial_does_not(by_prefix):
    partial = [*HI, BEGUN | {"partial": True}]
    want = TOKENIZER.encode_chat(partial)
    assert prompt(by_prefix, [*HI, BEGUN], continue_final_message=True) == want
    assert prompt(by_prefix, partial) == TOKENIZER.encode_chat([*HI, BEGUN]) != want


def test_a_messages_tools_get_through_only_with_the_alias(server, by_prefix):
    assert prompt(by_prefix, DYNAMIC) == TOKENIZER.encode_chat(DYNAMIC)
    with smg([server], BY_PREFIX, KEY) as plain:
        assert "later" not in TOKENIZER.decode(prompt(plain, DYNAMIC))


def test_other_fields_get_through(by_prefix):
    allowed = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "b"}],
    }
    options = {"tools": [tool("a"), tool("b")], "tool_choice": allowed}
    extra = {"thinking": {"type": "enabled", "effort": "low"}, "cache_salt": "s"} | IDS
    response = chat(by_prefix.client(KEY), HI, extra, **options)
    options |= {"tool_choice": "required", "thinking_effort": "low"}
    assert response.prompt_token_ids == TOKENIZER.encode_chat(HI, **options)
    assert {x.function.name for x in response.choices[0].message.tool_calls} == {"b"}


def test_routing_by_session_changes_no_body(by_session):
    messages = [*DYNAMIC, BEGUN | {"partial": True}]
    assert prompt(by_session, messages, user="u" * 100_000) == TOKENIZER.encode_chat(messages)
    body = {"model": "toy", "input": script(turn("Hello.")), "client_metadata": {"a": "b"}}
    assert call(by_session, "/v1/responses", body, **{"Content-Type": "application/json"})[0] == 200


@pytest.mark.parametrize("policy", ["by_prefix", "by_session"])
def test_the_agents_routes_work_through_it(request, policy):
    router, asked = (
        request.getfixturevalue(policy),
        policy + script(turn("One.", "Hm."), turn("Two.")),
    )
    claude = anthropic.Anthropic(base_url=router.url, auth_token=KEY)
    history = [{"role": "user", "content": asked}]
    with claude.messages.stream(model="toy", max_tokens=99, messages=history) as events:
        assert events.get_final_text() == "One."
    first = router.client(KEY).responses.create(model="toy", input=asked)
    second = router.client(KEY).responses.create(model="toy", input=[*history, *first.output, *HI])
    assert second.output_text == "Two."
    assert second.usage.input_tokens_details.cached_tokens > first.usage.total_tokens - BLOCK
    with pytest.raises(openai.AuthenticationError):
        chat(router.client("wrong"))


def test_it_reads_the_load(server, by_prefix):
    def running():
        return [x["num_running_reqs"] for x in report(by_prefix, "/loads", KEY)["loads"]]

    with contextlib.closing(send(server, "/v1/completions", ENDLESS)):
        eventually(lambda: running() == [1])
    eventually(lambda: running() == [0])


def test_a_conversation_stays_put_when_a_turn_adds_much_text(server):
    """One server stands for two, under two names."""
    twin = dataclasses.replace(server, url=server.url.replace("127.0.0.1", "localhost"))
    with smg([server, twin], BY_PREFIX, KEY) as router:
        create = router.client(KEY).chat.completions.with_raw_response.create
        for letter in "abcdef":
            turns = [{"role": "user", "content": letter * size} for size in (10, 60, 400)]
            replies = (create(model="toy", messages=turns[:n], max_tokens=1) for n in (1, 2, 3))
            assert len({reply.headers["x-smg-routed-worker-id"] for reply in replies}) == 1


@pytest.mark.slow
def test_conversations_stay_with_their_cache_and_outlast_a_server(folder):
    policy = "smg, cache-aware"
    flags = f"--model={folder}", "--name=model", *FLAGS
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(started(*flags)).wait() for _ in range(3)]
        turns = fleet.recorded(servers[0].client(), teams=3, conversations=1, turns=3)
        outcomes = {}
        for name in ("smg, round robin", policy):
            with fleet.ROUTERS[name](servers) as router:
                outcomes[name] = list(fleet.replay(router, servers, turns, name))
        scattered, kept = (sum(x.cached_tokens for x in each) for each in outcomes.values())
        assert scattered < 0.9 * fleet.reusable_tokens([x.wanted for x in turns]) < kept
        with fleet.ROUTERS[policy](servers) as router:
            figures = fleet.kill_halfway(router, servers, turns, outcomes[policy], "killed")
    assert figures["Equal replies"] == figures["Later requests"] > figures["Others' requests"] > 0
    assert figures["That moved"] == figures["That found less cached"] == 0
