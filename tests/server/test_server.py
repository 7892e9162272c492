"""A real server process, through the official client."""

import concurrent.futures
import json
import os
import re
import signal
import sys

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import openai
import pytest

import k3jax
from benchmarks.serving.servers import started
from k3jax.agents.tasks import Budgets, Task, write_task
from k3jax.cli.main import main
from k3jax.text.tokenizer import byte_tokenizer
from tests.agents.doubles import HAS_OK
from tests.server.clients import (
    BLOCK,
    CITY,
    ENDLESS,
    FLAGS,
    HI,
    KEY,
    OTHER_KEY,
    call,
    chat,
    eventually,
    script,
    send,
    tool,
    turn,
)

TOKENIZER = byte_tokenizer()
IDS = {"return_token_ids": True}
AS_CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}


@pytest.fixture(scope="module")
def model(folder):
    return k3jax.load(folder, jnp.float32)


def is_idle(server):
    gauges = ("k3jax_requests_running", "k3jax_requests_waiting", "k3jax_tokens_in_flight")
    return not any(map(server.metric, gauges)) and not server.metric(
        "k3jax_cache_blocks", state="in_use"
    )


@pytest.mark.parametrize("effort", ["low", "none"])
def test_a_reply_is_what_the_model_generates_from_the_rendered_prompt(client, model, effort):
    response = chat(client, reasoning_effort=effort, max_completion_tokens=20, extra_body=IDS)
    prompt = TOKENIZER.encode_chat(HI, thinking=effort != "none", thinking_effort=effort)
    [choice], usage = response.choices, response.usage
    logits = np.array(model([(prompt + choice.token_ids + [1] * 512)[:512]]))[0]
    logits[:, 300] -= 100
    assert choice.token_ids == logits.argmax(-1)[len(prompt) - 1 :][:20].tolist()
    assert choice.message.to_dict() == TOKENIZER.parse_reply(choice.token_ids, effort != "none")
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt) - 3, 20)
    assert bool(usage.completion_tokens_details.reasoning_tokens) == (effort != "none")
    assert choice.finish_reason == "length"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tools": [tool()], "tool_choice": "required", "stop": list("etao ")}, "tool_calls"),
        ({"tools": [tool()], "tool_choice": "required", "max_tokens": 30}, "length"),
        ({"tools": [tool()], "tool_choice": "none"}, "stop"),
        ({"response_format": AS_CITY}, "stop"),
        ({"response_format": {"type": "json_object"}, "reasoning_effort": "none"}, "stop"),
        (
            {"max_tokens": 9, "temperature": 1, "seed": -5, "logprobs": True, "top_logprobs": 2},
            "length",
        ),
    ],
)
def test_a_stream_adds_up_to_the_whole_reply(client, options, reason):
    whole = chat(client, **options)
    *chunks, last = chat(client, **options, stream=True, stream_options={"include_usage": True})
    deltas, message = [x.choices[0].delta.to_dict() for x in chunks], whole.choices[0].message
    assert deltas[0]["role"] == "assistant" and len({x.id for x in chunks}) == 1
    for field in ("content", "reasoning_content"):
        assert "".join(x.get(field, "") for x in deltas) == getattr(message, field, "")
    pieces = [piece for x in deltas for piece in x.get("tool_calls", [])]
    for index, made in enumerate(message.tool_calls or []):
        first, *rest = (x["function"] for x in pieces if x["index"] == index)
        assert first == {"name": "weather", "arguments": ""}
        assert "".join(x["arguments"] for x in rest) == made.function.arguments
        jsonschema.validate(json.loads(made.function.arguments), CITY)
    if wanted := options.get("response_format"):
        jsonschema.validate(
            json.loads(message.content), CITY if wanted is AS_CITY else {"type": "object"}
        )
    if options.get("logprobs"):
        scored = [x for c in chunks if c.choices[0].logprobs for x in c.choices[0].logprobs.content]
        assert [x.token for x in scored] == [x.token for x in whole.choices[0].logprobs.content]
        assert [len(x.top_logprobs) for x in scored] == [2] * 9
    assert bool(message.tool_calls) == (reason == "tool_calls")
    assert [x.choices[0].finish_reason for x in chunks] == [None] * (len(chunks) - 1) + [reason]
    assert whole.choices[0].finish_reason == reason
    assert last.choices == [] and chunks[-1].choices[0].usage == last.usage.to_dict()
    assert last.usage.total_tokens == whole.usage.total_tokens


@pytest.mark.parametrize("variant", ["plain", "format", "edited"])
def test_each_turn_finds_the_last_ones_history_in_the_cache(client, variant):
    messages, history = [{"role": "system", "content": variant * 20}], 0
    options = {"tools": [tool()], "response_format": AS_CITY if variant == "format" else None}
    for number in range(5):
        if number == 3:
            messages.append({"role": "system", "tools": [tool("later")]})
        if messages[-1]["role"] != "tool":
            messages.append({"role": "user", "content": f"Turn {number}. " * 9})
        choice = {1: "required", 3: {"type": "function", "function": {"name": "later"}}}.get(number)
        response = chat(
            client, messages, tool_choice=choice, max_tokens=250 if choice else 20, **options
        )
        assert history - BLOCK < response.usage.prompt_tokens_details.cached_tokens or not number
        if variant == "edited":
            edited = [*messages[:-1], messages[-1] | {"content": "No, rather this."}]
            cached = chat(
                client, edited, max_tokens=1, **options
            ).usage.prompt_tokens_details.cached_tokens
            before = TOKENIZER.encode_chat(messages[:-1], [tool()], add_generation_prompt=False)
            assert len(before) - BLOCK < cached
        history = len(TOKENIZER.encode_chat(messages, [tool()], add_generation_prompt=False))
        messages.append(response.choices[0].message.to_dict())
        for made in messages[-1].get("tool_calls", []):
            assert made["function"]["name"] == ("later" if number == 3 else "weather")
            messages.append({"role": "tool", "tool_call_id": made["id"], "content": "Cold."})
    assert sum(x["role"] == "tool" for x in messages) >= 2


def test_a_second_conversation_finds_the_system_prompt(client):
    system = {"role": "system", "content": "Be brief. " * 30}
    for text in ("One " * 20, "Two " * 20):
        messages = [system, {"role": "user", "content": text}, {"role": "assistant"}, *HI]
        usage = chat(client, messages, max_tokens=1).usage
    shared = len(TOKENIZER.encode_chat([system], add_generation_prompt=False))
    assert usage.prompt_tokens_details.cached_tokens == shared - shared % BLOCK


def test_a_prefix_is_shared_only_under_one_key_and_salt(server):
    clients = [(key, salt) for key in (KEY, OTHER_KEY) for salt in (None, "a", "b")]
    for cached in (0, 2 * BLOCK):
        for key, salt in clients:
            body = {"prompt": [77] * (2 * BLOCK + 1), "max_tokens": 1, "cache_salt": salt}
            usage = call(server, "/v1/completions", body, Authorization=f"Bearer {key}")[1]["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == cached


def test_a_full_context_is_named_as_openai_names_it(client):
    for options in ({"max_tokens": 16_384}, {"messages": HI * 9000}):
        with pytest.raises(openai.BadRequestError) as refusal:
            chat(client, **options)
        assert refusal.value.code == "context_length_exceeded"
        assert "This model's maximum context length is 16384 tokens" in refusal.value.message


def test_equal_prompts_with_no_seed_get_their_own_samples(server):
    body = ENDLESS | IDS | {"prompt": [[1]] * 2, "n": 2, "temperature": 1, "max_tokens": 8}
    choices = call(server, "/v1/completions", body)[1]["choices"]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 4


def test_drafts_are_counted_and_a_stop_string_may_end_among_them(server, client):
    def complete(**options):
        options |= {"temperature": 0, "logit_bias": {"97": 100}, "max_tokens": 60, "logprobs": 0}
        return client.completions.create(model="toy", prompt="b", **options)

    before = server.metric("k3jax_accepted_tokens_total")
    assert complete().choices[0].text == "a" * 60
    eventually(lambda: server.metric("k3jax_accepted_tokens_total") > before + 30)
    for length in range(20, 24):
        response = complete(stop=["a" * length])
        assert (response.choices[0].text, response.usage.completion_tokens) == ("", length)
        assert len(response.choices[0].logprobs.tokens) == length


def test_a_stop_string_ends_the_content_and_frees_the_request(server, client):
    options = {"reasoning_effort": "none", "temperature": 1, "seed": 0}
    options["logit_bias"] = dict.fromkeys(map(str, b"abcd"), 50)
    text = chat(client, max_tokens=200, **options).choices[0].message.content
    response = chat(client, max_tokens=9000, stop=[text[20:23]], **options)
    assert response.choices[0].message.content == text[: text.index(text[20:23])]
    assert response.choices[0].finish_reason == "stop"
    assert response.usage.completion_tokens == text.index(text[20:23]) + 3
    eventually(lambda: is_idle(server))


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"choice": ["oui", "nón"]}, "oui|nón"),
        ({"regex": r"^\d{3}-[a-c]+\.$"}, r"[0-9]{3}-[a-c]+\."),
        ({"grammar": 'root ::= "(" root ")" | [xy]'}, r"\(*[xy]\)*"),
        ({"grammar": 'start: WORD ("," WORD)~2\nWORD: /[ab]{2}/'}, "[ab]{2}(,[ab]{2}){2}"),
        ({"json": json.dumps({"enum": [[1], "a"]})}, r'\[ ?1 ?\]|"a"'),
        ({"json": {"type": "string", "format": "ferry", "maxLength": 1}}, '".{0,6}"'),
        ({"json_object": True}, r"(?s)\{.*\}"),
    ],
)
def test_structured_outputs_hold_on_both_routes(client, wanted, pattern):
    options = {"max_tokens": 120, "temperature": 1, "seed": 0, "logit_bias": {"300": -100}}
    options["extra_body"] = {"structured_outputs": wanted} | IDS
    response = chat(client, **options)
    assert response.prompt_token_ids == TOKENIZER.encode_chat(HI)
    assert re.fullmatch(pattern, response.choices[0].message.content)
    [choice] = client.completions.create(model="toy", prompt="Hi", **options).choices
    assert re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop"


def test_allowed_tools_narrow_the_calls_and_not_the_prompt(client):
    tools = [tool(name) for name in ("db.read", "24h-ferries", "weather")]
    for name in ("db.read", "24h-ferries"):
        allowed = {"mode": "required", "tools": [tool(name)]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        response = chat(client, tools=tools, tool_choice=choice, extra_body=IDS)
        assert {x.function.name for x in response.choices[0].message.tool_calls} == {name}
        assert response.prompt_token_ids == TOKENIZER.encode_chat(HI, tools, tool_choice="required")


@pytest.mark.parametrize("end", [TOKENIZER.turn_end_id, TOKENIZER.special_ids["<|close|>"], 46])
def test_nothing_ends_the_text_before_min_tokens(client, end):
    options = {"reasoning_effort": "none", "stop": ".", "logit_bias": {"97": 50, str(end): 100}}
    texts = [
        chat(client, max_tokens=20, extra_body={"min_tokens": n}, **options).choices[0].message
        for n in (0, 9)
    ]
    assert [x.content for x in texts] == ["", ("." if end == 46 else "a") * 9]


def test_a_grammar_is_not_led_to_its_end_before_min_tokens(server):
    body = {
        "prompt": "x",
        "min_tokens": 50,
        "max_tokens": 60,
        "structured_outputs": {"regex": "a+"},
    }
    assert call(server, "/v1/completions", body)[1]["choices"][0]["text"].startswith("a" * 50)


def test_the_last_of_many_long_stop_strings_is_found(client):
    long = "ab" * 100 + "c"
    asked = [{"role": "user", "content": script(turn(f"x abab{long} y"))}]
    stop = [f"{long[:150]}{n}" for n in range(200)] + [long]
    assert chat(client, asked, stop=stop).choices[0].message.content == "x abab"


def test_routers_can_read_the_load(server):
    def gauges():
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        [load] = call(server, "/v1/loads")[1]["loads"]
        keys = ("num_running_reqs", "num_waiting_reqs", "token_usage")
        return [server.metric(f"vllm:{x}") for x in names], [load[x] for x in keys]

    connections = [send(server, "/v1/completions", ENDLESS) for _ in range(5)]
    eventually(lambda: server.metric("k3jax_requests_waiting") == 1)
    eventually(lambda: server.metric("k3jax_requests_running") == 4)
    assert all(x[:2] == [4, 1] and 0 < x[2] < 1 for x in gauges())
    for connection in connections:
        connection.close()
    eventually(lambda: is_idle(server))
    assert gauges() == ([0, 0, 0],) * 2 and server.metric("k3jax_cache_blocks", state="cached")
    blocks = server.metric("k3jax_cache_blocks") - server.metric(
        "k3jax_cache_blocks", state="on_host"
    )
    assert server.metric("vllm:cache_config_info", num_gpu_blocks=str(int(blocks))) == 1


def test_a_partial_message_is_continued(client):
    begun = {"role": "assistant", "reasoning_content": "Hm.", "content": "Well", "partial": True}
    response = chat(client, [*HI, begun], max_tokens=5, extra_body=IDS)
    ending = "<|open|>think<|sep|>Hm.<|close|>think<|sep|><|open|>response<|sep|>Well"
    assert TOKENIZER.decode(response.prompt_token_ids).endswith(f'"assistant"<|sep|>{ending}')
    assert response.usage.prompt_tokens == len(response.prompt_token_ids)
    assert not response.usage.completion_tokens_details.reasoning_tokens


def test_completions_score_a_batch_of_prompts_as_the_harness_asks(client, model):
    prompts = [TOKENIZER.encode("Ophélia: " * 7), [7]]
    options = {"model": "toy", "prompt": prompts, "echo": True, "logprobs": 1, "temperature": 0}
    for count in (0, 2):
        response = client.completions.create(max_tokens=count, extra_body=IDS, **options)
        for prompt, choice in zip(prompts, response.choices, strict=True):
            ids, scores = prompt + choice.token_ids, choice.logprobs
            want = np.asarray(jax.nn.log_softmax(model([(ids + [1] * 512)[:512]])))[
                0, : len(ids) - 1
            ]
            assert len(choice.token_ids) == count and scores.token_logprobs[0] is None
            np.testing.assert_allclose(
                scores.token_logprobs[1:], want[range(len(want)), ids[1:]], atol=1e-4
            )
            np.testing.assert_allclose(
                [max(x.values()) for x in scores.top_logprobs[1:]], want.max(-1), atol=1e-4
            )
        assert response.choices[0].text.startswith("Ophélia: " * 7)
        assert response.choices[0].logprobs.text_offset[5] == 4
    chunks = [x.choices[0] for x in client.completions.create(max_tokens=2, stream=True, **options)]
    assert "".join(x.text for x in chunks if x.index == 0) == response.choices[0].text


def test_control_tokens_are_no_part_of_the_text_or_its_offsets(server):
    body = {"prompt": [97, TOKENIZER.eos_id, 98], "echo": True, "logprobs": 0, "max_tokens": 0}
    [choice] = call(server, "/v1/completions", body)[1]["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("ab", [0, 1, 1])


def test_the_harness_can_borrow_the_tokenizer(server):
    eos = call(server, "/tokenizer_info")[1]["eos_token"]
    assert call(server, "/tokenize", {"prompt": eos})[1]["tokens"] == [TOKENIZER.eos_id]
    ids = call(server, "/tokenize", {"prompt": f"é{eos}"})[1]["tokens"]
    assert ids == list(f"é{eos}".encode())
    assert call(server, "/detokenize", {"tokens": ids}) == (200, {"prompt": f"é{eos}"})
    assert call(server, "/tokenize", {"prompt": ""}, Authorization="")[0] == 401


def test_several_choices_differ_and_share_their_prompt(client):
    response = chat(client, n=3, temperature=1, seed=1, max_tokens=8, extra_body=IDS)
    assert len({tuple(choice.token_ids) for choice in response.choices}) == 3
    assert response.usage.prompt_tokens == len(response.prompt_token_ids) - 3


def test_the_key_guards_the_api_but_not_the_probes(server, client):
    assert [model.id for model in client.models.list()] == ["toy"]
    assert server.url.startswith("http://127.0.0.1:")
    for key in ("wrong", KEY + "!", KEY[:-1]):
        with pytest.raises(openai.AuthenticationError) as refusal:
            chat(server.client(key))
        assert refusal.value.type == "invalid_authentication_error"
    assert call(server, "/v1/models", Authorization="é")[0] == 401
    assert call(server, "/health", Authorization="") == (200, {"status": "ok"})
    assert KEY not in server.output()


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("chat/completions", b"{", 400, "not valid JSON"),
        ("chat/completions", b"\xff\xfe\xfd", 400, "not valid JSON"),
        ("chat/completions", b'{"metadata": 1e999}', 400, "too large"),
        ("chat/completions", b"[]", 400, "JSON object"),
        ("chat/completions", b"[" * 200_000, 400, "nested"),
        ("chat/completions", b'{"a":' * 70 + b"1" + b"}" * 70, 400, "nested"),
        ("chat/completions", b" " * 5_000_000, 413, "larger than"),
        ("chat/completions", [b" " * 100_000] * 50, 413, "larger than"),
        ("chat/completions", {"messages": HI, "model": "gpt\ud800"}, 404, "no model"),
        (
            "chat/completions",
            {"messages": HI, "max_tokens": 16_384, "stream": True},
            400,
            "context",
        ),
        (
            "chat/completions",
            {
                "messages": HI,
                "tools": [tool(parameters={"properties": {"a": {"type": "x"}}})],
                "tool_choice": "required",
                "stream": True,
            },
            400,
            "schema",
        ),
        ("completions", {"prompt": [512]}, 400, "outside"),
        ("completions", {"prompt": [1, 300]}, 500, "not finite"),
        ("completions", {"prompt": [[1] * 16_000] * 9}, 400, "whole budget"),
        ("embeddings", {}, 404, "no route"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_is_its_own_requests_alone(server, path, body, status, message):
    got, answer = call(server, f"/v1/{path}", body)
    assert got == status and message in answer["error"]["message"]
    assert call(server, "/v1/completions", {"prompt": [1], "max_tokens": 1})[0] == 200


def test_a_nan_in_a_stream_is_an_error_event(client):
    with pytest.raises(openai.APIError, match="not finite"):
        list(chat(client, logit_bias={"300": 100}, stream=True))


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_running_and_waiting_requests(server, stream):
    before = server.metric("k3jax_requests_total", status="499")
    connections = [send(server, "/v1/completions", ENDLESS | {"stream": stream}) for _ in range(6)]
    eventually(lambda: server.metric("k3jax_requests_waiting") == 2)
    for connection in connections:
        connection.close()
    eventually(lambda: is_idle(server))
    assert server.metric("k3jax_requests_total", status="499") == before + 6


def test_long_requests_get_429_while_short_ones_are_served(server, client):
    long = ENDLESS | {"prompt": [2] * 800, "n": 10, "max_tokens": 15_000, "stream": True}
    connection = send(server, "/v1/completions", long)
    response = connection.getresponse()
    assert response.status == 200
    with pytest.raises(openai.RateLimitError) as refusal:
        client.completions.create(model="toy", prompt=[3] * 5000)
    assert int(refusal.value.response.headers["Retry-After"]) > 0
    assert chat(client, max_tokens=2).usage.completion_tokens == 2
    eventually(lambda: server.metric("k3jax_requests_running") == 2)
    assert server.metric("k3jax_requests_waiting") == 8  # Half of the slots stay free.
    response.close()
    connection.close()
    eventually(lambda: is_idle(server))


def test_a_crowd_gets_the_answers_that_each_would_get_alone(server):
    def ask(number):
        body = ENDLESS | {"prompt": [*range(40), *[number] * number], "max_tokens": 12} | IDS
        return call(server, "/v1/completions", body)[1]["choices"][0]["token_ids"]

    with concurrent.futures.ThreadPoolExecutor(30) as threads:
        assert list(threads.map(ask, range(30))) == list(map(ask, range(30)))


def test_a_second_start_compiles_nothing_and_sigterm_drains(server, folder):
    environment = os.environ | {
        "K3JAX_API_KEY": f"{OTHER_KEY}\r\n{KEY}\n",
        "JAX_EXPLAIN_CACHE_MISSES": "true",
    }
    with started(
        f"--model={folder}", *FLAGS, "--drain_seconds=600", environment=environment
    ) as second:
        assert "PERSISTENT COMPILATION CACHE MISS for 'jit_forward'" not in second.wait().output()
        assert call(second, "/v1/models", Authorization="")[0] == 401
        short, endless = (
            send(second, "/v1/completions", ENDLESS | {"max_tokens": n}) for n in (400, 16_000)
        )
        eventually(lambda: second.metric("k3jax_requests_running") == 2)
        second.process.send_signal(signal.SIGTERM)
        assert json.load(short.getresponse())["usage"]["completion_tokens"] == 400
        with pytest.raises((openai.APIConnectionError, openai.InternalServerError)):
            chat(second.client(KEY))
        second.process.send_signal(signal.SIGTERM)
        assert endless.getresponse().status == 503
        assert second.process.wait(60) == 0 and "Traceback" not in second.output()


DYING = """
from k3jax.inference.engine import Engine

def step(self, step=Engine.step):
    if len(self.replicas[0].sequences) == 6:
        raise RuntimeError("A device is lost.")
    return step(self)

Engine.step = step
"""


def test_a_dead_engine_fails_health_and_all_who_wait(server, folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DYING)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with started(f"--model={folder}", *FLAGS, environment=environment) as dying:
        assert (
            call(dying.wait(), "/v1/completions", {}, **{"Sec-Fetch-Site": "cross-site"})[0] == 403
        )
        connections = [send(dying, "/v1/completions", ENDLESS) for _ in range(6)]
        assert [connection.getresponse().status for connection in connections] == [500] * 6
        assert call(dying, "/health")[0] == call(dying, "/v1/completions", ENDLESS)[0] == 503
        dying.process.terminate()
        assert dying.process.wait(60) == 1 and "A device is lost." in dying.output()


def test_an_agent_runs_on_it(server, tmp_path, monkeypatch):
    task = Task(name="", objective="Go.", hidden=HAS_OK, budgets=Budgets(tokens=8))
    write_task(task, tmp_path / "task")
    monkeypatch.setenv("K3JAX_API_KEY", KEY)
    flags = [f"--url={server.url}/v1", f"--tasks={tmp_path}/task", f"--output={tmp_path}/out"]
    assert main(["agent", *flags, "--harness=minimal", "--thinking_effort=low"]) == 0
    row = json.loads((tmp_path / "out/report.json").read_text())["harnesses"]["minimal"]
    assert (row["success"], row["turns"], row["errors"]) == (0, 1, 0) and 0 < row["tokens"] <= 8
