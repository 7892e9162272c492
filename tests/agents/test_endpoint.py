"""What an endpoint's refusals and failures count as."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from k3jax.agents import api_client
from k3jax.agents import endpoint as endpoints
from k3jax.agents.endpoint import Endpoint
from k3jax.agents.episodes import run_episode
from k3jax.agents.harness import Harness
from k3jax.agents.policy import ContextFull, Conversation, Sampling
from k3jax.agents.tasks import Task
from k3jax.errors import UserError
from tests.agents.doubles import HAS_OK, calling, endpoint

TASK = Task(name="ok", objective="Write ok.", hidden=HAS_OK)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(api_client, "RETRY_SECONDS", (0.001,) * 4)


def ask(policy, max_tokens=9):
    conversation = Conversation([], [{"role": "user", "content": "Hi"}])
    return policy.reply(conversation, Sampling(), max_tokens)


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ((400, "Invalid 'messages[1].content': string too long."), "string too long"),
        ((400, "max_tokens is not allowed for this key"), "not allowed"),
        ((500, "The context length is unknown."), "500"),
        ((429, {"code": "insufficient_quota"}), "insufficient_quota"),
        ((200, "The provider is down."), "no chat completion"),
        ({"content": "I", "finish_reason": "abort"}, "abort"),
        ({"content": None, "finish_reason": "error"}, "error"),
        ({"content": "", "finish_reason": "content_filter"}, "content_filter"),
        ({"content": "", "finish_reason": "insufficient_system_resource"}, "insufficient"),
        ({"content": "", "finish_reason": "tool_calls"}, "gave no call"),
    ],
)
def test_an_endpoints_failure_is_an_error_and_no_score(backend, reply, said):
    with endpoint(lambda request: reply) as server:
        trajectory = run_episode(TASK, Harness(), Endpoint(server.url), backend)
    assert trajectory.score is None and said in trajectory.error


@pytest.mark.parametrize(
    "said",
    [
        {"code": "context_length_exceeded", "message": "Please reduce the messages."},
        "This model's maximum context length is 4096 tokens.",
        "The decoder prompt (length 5000) is longer than the maximum model length of 4096.",
        "Input length (5000 tokens) exceeds the maximum allowed length (4090 tokens).",
        "the request exceeds the available context size, try increasing it",
        "Invalid request: Your request exceeded model token limit: 8192",
        "prompt is too long: 200001 tokens > 200000 maximum",
    ],
)
def test_a_full_context_is_known_in_each_servers_words(said):
    with endpoint(lambda request: (400, said)) as server, pytest.raises(ContextFull):
        ask(Endpoint(server.url))


def test_requests_wait_their_turn_at_a_busy_server():
    slots, long_refused, refusals = threading.Semaphore(2), threading.Event(), []

    def two_slots(request):
        if long_refused.is_set():
            return "Hello."
        if slots.acquire(blocking=False):
            long_refused.wait(60)
            return "Hello."
        refusals.append(request)
        if len(refusals) > 60:
            long_refused.set()
        return 429, "Busy."

    with endpoint(two_slots) as server, ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(ask, [Endpoint(server.url)] * 8))
    assert [x.message["content"] for x in replies] == ["Hello."] * 8


def test_a_busy_server_is_given_up_only_if_it_works_on_none_of_our_requests(monkeypatch):
    monkeypatch.setattr(api_client, "BUSY_SECONDS", 0.05)
    monkeypatch.setattr(api_client, "_SERVED_AFTER_SECONDS", 0)
    begun, done, replies = threading.Event(), threading.Event(), iter([(429, "")] * 20 + ["Hello."])

    def answer(request):
        if request["max_completion_tokens"] < 100:
            return next(replies, (429, "Busy."))
        begun.set()
        done.wait(60)
        return "At last."

    with endpoint(answer) as server, ThreadPoolExecutor(1) as pool:
        long = pool.submit(ask, policy := Endpoint(server.url), 100)
        begun.wait(60)
        assert ask(policy).message["content"] == "Hello."
        done.set()
        long.result()
        with pytest.raises(UserError, match="Busy"):
            ask(policy)


def test_a_hiccup_is_outlasted():
    replies = iter([(502, ""), (503, ""), (408, ""), "Hello."])
    with endpoint(lambda request: next(replies)) as server:
        assert ask(Endpoint(server.url)).message["content"] == "Hello."


def test_a_reply_has_time_for_its_tokens_and_is_asked_for_once(monkeypatch):
    monkeypatch.setattr(endpoints, "REPLY_SECONDS", -0.8)  # So one token has 0.2 s.
    with endpoint(lambda request: threading.Event().wait(0.6) or "Hello.") as server:
        policy = Endpoint(server.url)
        assert ask(policy, 100).message["content"] == "Hello."
        with pytest.raises(UserError, match="timed out"):
            ask(policy, 1)
    assert len(server.requests) <= 2


def test_only_a_server_with_no_list_of_models_is_taken_to_have_none():
    with endpoint(lambda request: "Hello.", listing=404) as server:
        assert ask(Endpoint(server.url, "mock")).tokens == 7
    with (
        endpoint(lambda request: "Hello.", listing=502) as server,
        pytest.raises(UserError, match="502"),
    ):
        Endpoint(server.url, "mock")


@pytest.mark.parametrize("field", ["max_model_len", "context_length", "context_window"])
def test_a_stated_context_is_taken_and_a_smaller_one_of_the_users_holds(field):
    with endpoint(lambda request: "Hello.", card={field: 4096}) as server:
        assert Endpoint(server.url).context == 4096
        cut = [ask(Endpoint(server.url, context=x)).is_cut_off for x in (107, 106)]
        assert cut == [False, True]  # It counts 100 tokens in, and 7 out.
        with pytest.raises(ContextFull):
            ask(Endpoint(server.url, context=100))


@pytest.mark.parametrize(("context", "score"), [("truncate", 1), ("summarise", 1), ("keep", 0)])
def test_a_context_that_is_not_stated_is_learnt_from_a_refusal(backend, context, score):
    turns = iter([*["printf %01000d 0"] * 6, "echo ok > ok"])

    def small(request):
        if len(str(request["messages"])) > 5000:
            return 400, "This exceeds the context length."
        command = None if "nearly full" in str(request["messages"]) else next(turns, None)
        return calling("shell", {"command": command}) if command else "Done."

    with endpoint(small, usage={"completion_tokens": 7}) as server:
        trajectory = run_episode(TASK, Harness(context=context), Endpoint(server.url), backend)
    assert (trajectory.score, trajectory.ending) == (score, "answer" if score else "context")


def test_no_secret_is_sent_from_the_environment_or_shown(monkeypatch):
    for name in ("API_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "another host's")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: another\nX-Key: another host's")
    with (
        endpoint(lambda request: (401, "our-own-key is wrong")) as server,
        pytest.raises(UserError) as error,
    ):
        ask(Endpoint(server.url, api_key="our-own-key"))
    assert "<key> is wrong" in str(error.value) and server.keys == {"Bearer our-own-key"}
    assert "another" not in str(server.headers)
