"""Messages and Responses on a real server process, through their makers' clients."""

import asyncio
import json
import os

import agents
import anthropic
import openai
import pydantic
import pytest

from k3jax.text.tokenizer import byte_tokenizer
from tests.server.clients import BLOCK, CITY, HI, KEY, call, chat, script, tool, turn

OSLO, ROME = {"city": 'Ø"slo\n', "days": 2}, {"city": "Rome", "days": 3}
CALLS = turn("Looking.", "I should ask.", weather=OSLO, **{"db.read": ROME})
LOOP = script(CALLS, turn("Cold ❄", "Now I know."))
NAMES = ("weather", "db.read")
ANTHROPIC_TOOLS = [{"name": name, "input_schema": CITY} for name in NAMES]
FLAT_TOOLS = [{"type": "function", "name": name, "parameters": CITY} for name in NAMES]
NO_NAN = {"logit_bias": {"300": -100}}


class Forecast(pydantic.BaseModel):
    is_cold: bool


def user(content):
    return [{"role": "user", "content": content}]


def message(claude, stream, messages, **options):
    options = {"model": "toy", "max_tokens": 400, "messages": messages} | options
    if not stream:
        return claude.messages.create(**options)
    with claude.messages.stream(**options) as events:
        return events.get_final_message()


def response(client, stream, items, **options):
    """Every event must have the types and fields that the client's own models ask for."""
    options = {"model": "toy", "max_output_tokens": 400, "input": items} | options
    if not stream:
        whole = client.responses.create(**options)
        return type(whole).model_validate(whole.to_dict())
    events = [
        type(x).model_validate(x.to_dict()) for x in client.responses.create(stream=True, **options)
    ]
    assert [x.sequence_number for x in events] == list(range(len(events)))
    whole = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    for index, item in enumerate(whole.output):
        added, *inside, done = (x for x in events if getattr(x, "output_index", None) == index)
        assert (added.item.id, done.item) == (item.id, item)
        fields = item.to_dict()
        text = fields["content"][0]["text"] if "content" in fields else fields.get("arguments")
        assert "".join(getattr(x, "delta", "") for x in inside) == fields.get("input", text)
    return whole


both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_message_sent_back_as_it_came_is_in_the_cache(claude, stream, display):
    history = user(LOOP)
    options = {"tools": ANTHROPIC_TOOLS, "system": f"{stream} {display}"}
    options["thinking"] = {"type": "adaptive", "display": display}
    first = message(claude, stream, history, **options)
    thought, words, *uses = first.content
    assert thought.thinking == ("I should ask." if display == "summarized" else "")
    assert (words.text, first.stop_reason) == ("Looking.", "tool_use") and thought.signature
    assert [(x.name, x.input) for x in uses] == [("weather", OSLO), ("db.read", ROME)]
    counted = claude.messages.count_tokens(model="toy", messages=history, **options).input_tokens
    assert first.usage.input_tokens + first.usage.cache_read_input_tokens == counted

    results = [{"type": "tool_result", "tool_use_id": x.id, "content": "Snow."} for x in uses]
    history += [{"role": "assistant", "content": first.content}, *user(results)]
    second = message(claude, stream, history, **options)
    assert (second.content[1].text, second.stop_reason) == ("Cold ❄", "end_turn")
    assert second.usage.cache_read_input_tokens > counted + first.usage.output_tokens - BLOCK
    assert second.usage.output_tokens_details.thinking_tokens == len("Now I know.")


@both_ways
@pytest.mark.parametrize("kept", ["content", "encrypted_content"])
def test_a_response_sent_back_as_it_came_is_in_the_cache(client, stream, kept):
    options = {"tools": FLAT_TOOLS, "instructions": f"{stream} {kept}"}
    first = response(client, stream, LOOP, **options)
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text) == ("I should ask.", "Looking.")
    assert [(x.name, json.loads(x.arguments)) for x in calls] == [
        ("weather", OSLO),
        ("db.read", ROME),
    ]

    setattr(thought, "encrypted_content" if kept == "content" else "content", None)
    results = [
        {"type": "function_call_output", "call_id": x.call_id, "output": "Snow."} for x in calls
    ]
    second = response(client, stream, [*user(LOOP), *first.output, *results], **options)
    assert (second.output_text, second.status) == ("Cold ❄", "completed")
    assert second.usage.input_tokens_details.cached_tokens > first.usage.total_tokens - BLOCK


def test_the_routes_share_the_cache_and_give_one_reply(client, claude):
    asked, greedy = user("Three ways. " * 9), {"temperature": 0} | NO_NAN
    first = chat(client, asked, max_tokens=12)
    second = message(claude, False, asked, max_tokens=12, extra_body=greedy)
    third = response(client, False, asked, max_output_tokens=12, extra_body=greedy)
    want = first.choices[0].message.reasoning_content
    assert second.content[0].thinking == third.output[0].content[0].text == want
    cached = third.usage.input_tokens_details.cached_tokens
    assert second.usage.cache_read_input_tokens == cached > first.usage.prompt_tokens - BLOCK
    assert (
        second.usage.input_tokens + cached == third.usage.input_tokens == first.usage.prompt_tokens
    )
    assert (second.stop_reason, third.incomplete_details.reason) == (
        "max_tokens",
        "max_output_tokens",
    )


@both_ways
def test_a_call_that_is_cut_off_never_looks_whole(client, claude, stream):
    calls = turn(weather=OSLO, **{"db.read": {"city": "Rome", "days": "x" * 300}})
    asked, options = script(calls), {"max_tokens": 420}
    got = message(claude, stream, user(asked), tools=ANTHROPIC_TOOLS, **options)
    assert ([x.input for x in got.content], got.stop_reason) == ([OSLO], "max_tokens")
    got = response(client, stream, asked, tools=FLAT_TOOLS, max_output_tokens=420)
    assert [x.status for x in (*got.output, got)] == ["completed", "incomplete", "incomplete"]
    assert got.output[1].arguments.endswith("xxx")
    custom = [FLAT_TOOLS[0], {"type": "custom", "name": "db.read"}]
    assert len(response(client, stream, asked, tools=custom, max_output_tokens=420).output) == 1


@pytest.mark.parametrize("eager", [False, True])
def test_a_tool_may_ask_for_its_input_as_it_comes(claude, eager):
    tools = [ANTHROPIC_TOOLS[0] | {"eager_input_streaming": eager}]
    asked = user(script(turn(weather=OSLO)))
    with claude.messages.stream(model="toy", max_tokens=400, messages=asked, tools=tools) as events:
        pieces = [x.partial_json for x in events if x.type == "input_json"]
    assert json.loads("".join(pieces)) == OSLO and (len(pieces) > 1) == eager


@both_ways
def test_arguments_that_are_no_object_are_named_so(claude, stream):
    [use] = message(claude, stream, user(script(turn(weather='{"days": 1e999}')))).content
    assert use.input == {"INVALID_JSON": '{"days": 1e999}'}


@both_ways
def test_a_message_says_why_it_stopped(claude, stream):
    asked = user(script(turn("One. Two!", weather=OSLO)))
    got = message(claude, stream, asked, stop_sequences=["!", "Tw", "Two"])
    assert (got.content[0].text, got.stop_reason, got.stop_sequence) == (
        "One. ",
        "stop_sequence",
        "Tw",
    )
    got = message(claude, stream, asked, stop_sequences=["!?"])
    assert (got.content[0].text, len(got.content), got.stop_reason) == ("One. Two!", 2, "tool_use")


def test_a_large_limit_means_the_room_that_is_left(claude):
    room = 16_384 - len(byte_tokenizer().encode_chat(user("")))
    got = message(claude, True, user("a" * (room - 4)), max_tokens=32_000, extra_body=NO_NAN)
    assert (got.usage.output_tokens, got.stop_reason) == (4, "model_context_window_exceeded")
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 16384 max"
    ):
        message(claude, True, user("a" * room))


@both_ways
def test_namespaces_and_custom_tools_come_back_as_they_were_declared(client, stream):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /.*/'}
    patch = {"type": "custom", "name": "patch", "format": grammar}
    tools = [{"type": "namespace", "name": "sky", "description": "Up.", "tools": FLAT_TOOLS}, patch]
    asked = script(turn(sky__weather=OSLO, patch={"input": '*** Begin\n"é"'}), turn("Done."))
    first = response(client, stream, asked, tools=tools)
    function, custom = first.output
    assert (function.namespace, function.name) == ("sky", "weather")
    assert (custom.type, custom.input) == ("custom_tool_call", '*** Begin\n"é"')
    outputs = [
        {"type": f"{x.type}_output", "call_id": x.call_id, "output": "Ok."} for x in first.output
    ]
    second = response(client, stream, [*user(asked), *first.output, *outputs], tools=tools)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.total_tokens - BLOCK


def test_the_clients_own_parsers_get_structured_output(client, claude):
    options = {"model": "toy", "extra_body": NO_NAN | {"seed": 0}}
    got = claude.messages.parse(messages=HI, max_tokens=300, output_format=Forecast, **options)
    assert isinstance(got.parsed_output, Forecast)
    with client.responses.stream(input="Hi", text_format=Forecast, **options) as events:
        assert events.get_final_response().output_parsed == got.parsed_output


def test_each_protocol_has_its_own_key_and_errors(server, client, claude):
    bearer = anthropic.Anthropic(base_url=server.url, auth_token=KEY)
    assert call(server, "/v1/models", **{"x-api-key": "stale"})[0] == 200
    assert [x.id for x in bearer.models.list()] == [x.id for x in claude.models.list()] == ["toy"]
    wrong = claude.with_options(api_key="wrong")
    for kind, status, ask in (
        ("authentication_error", 401, lambda: message(wrong, False, HI)),
        ("authentication_error", 401, wrong.models.list),
        ("not_found_error", 404, lambda: message(claude, True, HI, model="claude")),
        ("not_found_error", 404, claude.messages.batches.list),
        ("invalid_request_error", 400, lambda: message(claude, True, [])),
        ("request_too_large", 413, lambda: message(claude, False, user(" " * 5_000_000))),
        (
            "api_error",
            200,
            lambda: message(claude, True, HI, extra_body={"logit_bias": {"300": 99}}),
        ),
    ):
        with pytest.raises(anthropic.APIStatusError) as refusal:
            ask()
        assert (refusal.value.status_code, refusal.value.body["type"]) == (status, "error")
        assert refusal.value.body["error"]["type"] == kind

    with pytest.raises(openai.AuthenticationError):
        response(server.client("wrong"), False, "Hi")
    with pytest.raises(openai.BadRequestError) as refusal:
        response(client, True, "a" * 17_000)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="keeps no state"):
        response(client, False, "Hi", previous_response_id="resp_1")
    for ask in (lambda: client.responses.retrieve("resp_1"), client.conversations.create):
        with pytest.raises(openai.NotFoundError, match="keeps no state"):
            ask()
    failed = response(client, True, "Hi", extra_body={"logit_bias": {"300": 99}})
    assert failed.status == "failed" and "not finite" in failed.error.message


@both_ways
def test_the_agents_sdk_runs_a_tool_loop_with_its_defaults(server, monkeypatch, stream):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def weather(city: str, days: int) -> str:
        """Forecasts."""
        asked.append({"city": city, "days": days})
        return "Snow."

    async def run(agent, text):
        async with openai.AsyncOpenAI() as own:  # The SDK's shared one would outlive this loop.
            agents.set_default_openai_client(own, use_for_tracing=False)
            if not stream:
                return await agents.Runner.run(agent, text)
            result = agents.Runner.run_streamed(agent, text)
            assert [x async for x in result.stream_events()]
            return result

    agent = agents.Agent(name="Sky", instructions=f"{stream}", model="toy", tools=[weather])
    turns = turn("", "Ask.", weather=OSLO), turn("And?", weather=ROME), turn("Cold.", "Done.")
    result = asyncio.run(run(agent, script(*turns)))
    assert (result.final_output, asked) == ("Cold.", [OSLO, ROME])
    *_, before, last = (x.usage for x in result.raw_responses)
    assert last.input_tokens_details.cached_tokens > before.total_tokens - BLOCK


@pytest.fixture
def quiet(monkeypatch):
    """No client may trace, or fetch its table of prices."""
    for name in [x for x in os.environ if x.startswith(("LANGSMITH_", "LANGCHAIN_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")


def optional(name):
    return pytest.importorskip(name, reason="see docs/contributing.md")


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("route", ["chat", "responses", "messages"])
def test_langchain_runs_a_tool_loop(server, quiet, route, stream):
    options = {"model": "toy", "api_key": KEY, "streaming": stream, "max_tokens": 400}
    if route == "messages":
        model = optional("langchain_anthropic").ChatAnthropic(base_url=server.url, **options)
    else:
        options |= {"use_responses_api": route == "responses", "stream_usage": True}
        model = optional("langchain_openai").ChatOpenAI(base_url=f"{server.url}/v1", **options)
    model, history = (
        model.bind_tools(list(map(tool, NAMES))),
        [("user", f"{route} {stream} {LOOP}")],
    )
    first = model.invoke(history)
    assert [x["args"] for x in first.tool_calls] == [OSLO, ROME]
    results = [
        {"role": "tool", "tool_call_id": x["id"], "content": "Snow."} for x in first.tool_calls
    ]
    second = model.invoke([*history, first, *results])
    # Its chat client drops the reasoning, so there the cache ends with the first prompt.
    sent_back = first.usage_metadata["input_tokens" if route == "chat" else "total_tokens"]
    assert second.usage_metadata["input_token_details"]["cache_read"] > sent_back - 3 * BLOCK
    assert second.text == "Cold ❄"


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("provider", ["openai", "hosted_vllm", "anthropic", "openai/responses"])
def test_litellm_runs_a_tool_loop(server, quiet, provider, stream):
    litellm = optional("litellm")
    litellm.telemetry = False
    base = server.url if provider == "anthropic" else f"{server.url}/v1"

    def complete(messages):
        options = {"api_base": base, "api_key": KEY, "tools": [tool()], "stream": stream}
        got = litellm.completion(f"{provider}/toy", messages, **options)
        return (litellm.stream_chunk_builder(list(got)) if stream else got).choices[0].message

    history = user(script(turn("", "Ask.", weather=OSLO), turn("Cold ❄")))
    first = complete(history)
    [made] = first.tool_calls
    assert json.loads(made.function.arguments) == OSLO
    result = {"role": "tool", "tool_call_id": made.id, "content": "Snow."}
    assert complete([*history, first, result]).content == "Cold ❄"
