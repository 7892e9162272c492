"""Which chat requests are refused, and what the others become. No server runs here."""

import json
import os
import re

import pytest

from k3jax.cli.serve import latest_run
from k3jax.errors import UserError
from k3jax.server import tokens
from k3jax.server.chat import ChatAnswer
from k3jax.server.completions import TextAnswer
from k3jax.server.config import Served, ServerConfig
from k3jax.server.fields import parse_body
from k3jax.text.tokenizer import byte_tokenizer, load_tokenizer, with_medium_effort
from tests.server.clients import CITY, HI, tool, turn
from tests.text.test_jinja import TOKENIZER as TEMPLATED

BYTES = byte_tokenizer()


def read(body, route=ChatAnswer, tokenizer=BYTES, **config):
    served = Served(("toy",), tokenizer, (), True, 4096, ServerConfig(**config))
    body = {"messages": HI} | body if route is ChatAnswer else body
    return route(parse_body(json.dumps(body).encode(), served), served)


def dynamic(tools, **more):
    return {"messages": [{"role": "system", "tools": tools} | more, *HI]}


def allowing(*names, mode="auto"):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def structured(**wanted):
    return {"structured_outputs": wanted}


def as_schema(**described):
    return {"response_format": {"type": "json_schema", "json_schema": described}}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"messages": []}, "at least one"),
        ({"messages": "Hi"}, "must be a list"),
        ({"messages": [{"role": "wizard"}]}, "role must be"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image"),
        ({"messages": [{"role": "tool", "name": "f", "content": "1"}]}, "tool_call_id"),
        ({"messages": [HI[0] | {"partial": True}]}, "partial"),
        ({"messages": HI * 3000}, "context"),
        (dynamic([tool()], role="user"), "only in a system message"),
        (dynamic([tool()], content="Hi"), "no content"),
        (dynamic({}), "list of objects"),
        (dynamic(["weather"]), "list of objects"),
        (dynamic([{"function": {"name": "f"}}]), "must be like"),
        (dynamic([{"type": "function"}]), "must be like"),
        (dynamic([tool() | {"type": "search"}]), "must be like"),
        *(
            (dynamic([tool(name)]), "name must match")
            for name in (None, "", "a b", "a@", "a\n", "a" * 257)
        ),
        (dynamic([tool()]) | {"tools": [tool()]}, "declared twice"),
        ({"tools": [tool(parameters="{}")]}, "must be an object"),
        ({"tools": [tool(parameters={"title": "x" * 140_000})]}, "bytes that a schema"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": "required"}, "no tool is declared"),
        ({"tools": [tool()], "tool_choice": tool("other")}, "not declared"),
        ({"response_format": {"type": "yaml"}}, "type must be"),
        ({"response_format": {"type": "json_schema"}}, "a name and a schema"),
        ({"response_format": {"type": "json_object", "schema": CITY}}, "does not take schema"),
        (as_schema(name="x", schema=CITY, grammar="y"), "does not take grammar"),
        ({"tools": [tool() | {"strict": True}]}, "does not take strict"),
        ({"tools": [tool(input_schema=CITY)]}, "goes in its parameters"),
        (as_schema(name="x"), "a name and a schema"),
        (as_schema(schema=CITY), "a name and a schema"),
        (as_schema(name="x", schema="object"), "must be an object"),
        (as_schema(name="x", schema=CITY, strict="yes"), "true or false"),
        ({"reasoning_effort": "some"}, "reasoning_effort must be"),
        ({"thinking": {"effort": "some"}}, "effort must be"),
        ({"thinking": {"type": "auto"}}, "enabled or disabled"),
        ({"thinking": True}, "must be an object"),
        ({"chat_template_kwargs": {"image_prompts": ["<|sep|>"]}}, "is none of"),
        ({"stop": ["a"] * 257}, "at most 256"),
        ({"stop": "é" * 513}, "1,024 bytes"),
        ({"tools": [tool()], "tool_choice": allowing("other")}, "not declared"),
        ({"tools": [tool()], "tool_choice": allowing(mode="required")}, "allows no tool"),
        ({"continue_final_message": True}, "last message of the assistant's"),
        ({"add_generation_prompt": False}, "unless continue_final_message"),
        ({"messages": [turn(f={}) | {"role": "assistant", "partial": True}]}, "send their results"),
        ({"min_tokens": 9, "max_tokens": 8}, "above the limit of 8"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        (structured(), "exactly one of"),
        (structured(regex="a", choice=["a"]), "exactly one of"),
        (structured(structural_tag="{}"), "does not take structural_tag"),
        (structured(choice=[]), "choose from"),
        *((structured(regex=x), "unmatched bracket") for x in ("(a", "a)|(b", "\ud83d")),
        (structured(regex="(?=a)b"), "regex cannot be enforced"),
        (structured(json="{"), "json is not valid JSON"),
        (structured(json={"not": {}}), "not is not supported"),
        (structured(grammar="root ::= (nothing"), "neither Lark nor valid GBNF"),
        (structured(grammar="start: nothing"), "grammar cannot be enforced"),
        (structured(grammar="".join(f"r{i}: r{i + 1}\n" for i in range(3000))), "over 500 rules"),
        (structured(regex="a") | as_schema(name="x", schema=CITY), "not both"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"max_tokens": True}, "whole number"),
        ({"max_completion_tokens": 4000}, "context length of 4,096"),
        ({"temperature": -0.1}, "temperature must be"),
        ({"temperature": 10**400}, "temperature must be"),
        ({"temperature": float("nan")}, "not valid JSON"),
        ({"logit_bias": {"a": 1}}, "token ids"),
        ({"stream": "yes"}, "true or false"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"cache_salt": ""}, "is empty"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "budget_tokens"),
        ({"messages": [*HI, {"role": "assistant", "prefix": True}]}, "partial"),
        ({"echo": True}, "echo"),
    ],
)
def test_bad_chat_requests_are_refused(body, message):
    with pytest.raises(UserError, match=message):
        read(body)


CHAT_FAULTS = [
    ({"temprature": 0}, "This route does not take the field temprature; did you mean temperature?"),
    ({"zzz\ud800": 0}, "This route does not take the field zzz\\ud800; leave it out."),
    (
        {"stream_options": {"include_usages": True}},
        "stream_options does not take include_usages, which is none of include_usage, "
        "include_obfuscation; did you mean include_usage?",
    ),
    ({"n": "1"}, "n must be a whole number, not '1'."),
    ({"seed": 1.5}, "seed must be a whole number, not 1.5."),
    ({"top_p": True}, "top_p must be a number, not True."),
    ({"top_p": 2}, "top_p must be from 0 to 1, not 2.0."),
    ({"ignore_eos": 1}, "ignore_eos must be true or false, not 1."),
    ({"top_a": False}, "This route does not take top_a, unless it is 0; leave it out."),
    ({"stop": ["a", 1]}, "stop[1] must be text, not 1."),
    ({"messages": None}, "messages must be a list of at least one message."),
    (
        dynamic([tool(), tool("g", strict=1)]),
        "messages[0].tools[1].function.strict must be true or false, not 1.",
    ),
    (
        {"tool_choice": tool("\ud800")},
        "tool_choice names \\ud800, which is not declared.",
    ),
]


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        *((ChatAnswer, *each) for each in CHAT_FAULTS),
        (TextAnswer, {}, "prompt must be text, a list of token ids, or a list of either."),
        (tokens.tokenize, {"prompt": [1]}, "prompt must be the text to tokenize, not [1]."),
        (tokens.detokenize, {"tokens": [True]}, "tokens must be a list of token ids, not [True]."),
    ],
)
def test_an_error_names_the_field_and_says_no_more(route, body, message):
    with pytest.raises(UserError, match=f"^{re.escape(message)}$"):
        read(body, route)


def test_a_null_is_absent_and_a_whole_number_may_have_a_point():
    nulls = dict.fromkeys(("temperature", "stop", "tools", "response_format", "unknown"))
    nulls |= {"thinking": {"type": None, "unknown": None}, "max_tokens": 5.0}
    assert read(nulls).requests == read({"max_tokens": 5}).requests


ROUTES = [(ChatAnswer, {"seed": 1}), (TextAnswer, {"seed": 1, "prompt": "Hi"})]


@pytest.mark.parametrize(("route", "body"), ROUTES)
def test_a_field_that_could_change_the_reply_is_never_ignored(route, body):
    asked = {"guided_json": CITY, "length_penalty": 1.1, "bad_words": ["a"], "temprature": 0}
    for name, value in (asked | {"best_of": 2, "functions": [{"name": "f"}]}).items():
        with pytest.raises(UserError, match=f"does not take.* {name}"):
            read(body | {name: value}, route)


@pytest.mark.parametrize(("route", "body"), ROUTES)
def test_what_clients_fill_in_unasked_changes_nothing(route, body):
    filled = {"user": "u", "metadata": {"a": "b"}, "store": True, "guided_json": None}
    filled |= {"repetition_penalty": 1.0, "min_p": 0.0, "continue_final_message": False}
    assert read(body | filled, route).requests == read(body, route).requests


@pytest.mark.parametrize(
    ("body", "effort"),
    [
        ({}, "max"),
        ({"reasoning_effort": "none"}, None),
        ({"reasoning_effort": "minimal"}, "low"),
        ({"reasoning_effort": "medium"}, "high"),
        ({"thinking": {"effort": "xhigh"}}, "max"),
        ({"reasoning_effort": "low", "thinking": {"effort": "high", "keep": "all"}}, "high"),
        ({"reasoning_effort": "low", "thinking": {"type": "enabled"}}, "low"),
        ({"thinking": {"type": "disabled", "effort": "nonsense", "keep": 3}}, None),
        ({"chat_template_kwargs": {"thinking": False, "preserve_thinking": True}}, None),
        ({"chat_template_kwargs": {"thinking": True, "thinking_effort": "low"}}, "low"),
    ],
)
def test_the_spellings_of_effort(body, effort):
    want = BYTES.encode_chat(HI, thinking=bool(effort), thinking_effort=effort)
    assert read(body).requests[0].prompt == want


@pytest.mark.parametrize(("effort", "count"), [("max", 86), ("low", 87)])
def test_prompt_tokens_are_counted_as_moonshot_counts_them(outside_data, effort, count):
    tokenizer = load_tokenizer(outside_data / "golden/released/tokenizer")
    body = {"messages": [{"role": "user", "content": "hello"}], "reasoning_effort": effort}
    answer = read(body, tokenizer=tokenizer)
    assert len(answer.requests[0].prompt) - answer.uncounted == count


def test_a_stop_string_ends_the_content_but_not_a_required_call():
    answer = read({"tools": [tool()], "tool_choice": "required", "stop": "."})
    call = {"function": {"name": "weather", "arguments": '{"city": "St. Ives"}'}}
    reply = {"role": "assistant", "content": "Wait. More.", "tool_calls": [call]}
    parser = answer.parser(answer.requests[0])
    parser.feed(BYTES.encode_for_training([*HI, reply])[0][len(BYTES.encode_chat(HI)) :])
    assert (parser.message["content"], parser.finish_reason) == ("Wait", "tool_calls")
    assert parser.message["tool_calls"][0]["function"] == call["function"]


def test_the_default_limit_is_the_room_that_is_left():
    [request] = read({}, default_max_tokens=10**6).requests
    assert len(request.prompt) + request.max_new_tokens == 4096


@pytest.mark.parametrize(
    "body",
    [
        *({"temperature": x} for x in (1.1, 2)),
        {"temperature": 0, "reasoning_effort": "none"},
        {"top_p": 1},
        {"n": 2},
        {"presence_penalty": 0.5},
        {"frequency_penalty": 0.5},
        {"repetition_penalty": 1.1},
        {"min_p": 0.1},
        {"min_tokens": 1},
        structured(regex="a"),
        *({"reasoning_effort": x} for x in ("minimal", "medium", "xhigh")),
        {"thinking": {"effort": "medium"}},
        {"stop": ["a"] * 6},
        {"stop": "é" * 17},
        {"messages": [{"role": "developer", "content": "Be brief."}, *HI]},
        {"tools": [tool("db.read")]},
        dynamic([tool("24h-ferries")]),
        {"tools": [tool()], "tool_choice": allowing("weather")},
        {"tools": [tool()], "tool_choice": allowing()},
    ],
)
def test_what_moonshot_refuses_is_refused_only_under_strict_sampling(body):
    read(body)
    with pytest.raises(UserError, match=r"takes only|must be low or high or max"):
        read(body, strict_sampling=True)


@pytest.mark.parametrize(
    "body",
    [
        *({"temperature": x} for x in (0, 0.6, 1)),
        {"temperature": 0.6, "thinking": {"type": "disabled"}},
        {"top_p": 0.95, "presence_penalty": 0, "frequency_penalty": 0, "n": 1},
        {"stop": ["é" * 16] * 5},
        dynamic([tool("_a-1"), tool("a" * 256)]) | {"tool_choice": "required"},
    ],
)
def test_strict_sampling_takes_moonshots_values(body):
    [request] = read(body, strict_sampling=True).requests
    assert (request.top_p, request.prompt) == (0.95, read(body).requests[0].prompt)


def test_medium_is_kept_for_a_model_that_knows_it():
    k31 = with_medium_effort(BYTES)
    [request] = read({"reasoning_effort": "medium"}, tokenizer=k31, strict_sampling=True).requests
    assert "thinking_effort=medium" in k31.decode(request.prompt)


def test_other_spellings_give_moonshots_prompt():
    begun, rule = {"role": "assistant", "content": "Well"}, {"content": "Be brief."}
    moonshots = [rule | {"role": "system"}, *HI, begun | {"partial": True}]
    body = {"messages": [rule | {"role": "developer"}, *HI, begun], "continue_final_message": True}
    for more in ({}, {"add_generation_prompt": False}):
        assert read(body | more).requests[0].prompt == BYTES.encode_chat(moonshots)


@pytest.mark.parametrize("opens", [True, False])
def test_tokenize_takes_a_conversation(opens):
    body = {"messages": HI, "tools": [tool()], "add_generation_prompt": opens}
    ids = read(body | {"chat_template_kwargs": {"thinking": False}}, tokens.tokenize)["tokens"]
    assert ids == BYTES.encode_chat(HI, [tool()], thinking=False, add_generation_prompt=opens)


def test_a_model_with_its_own_template_keeps_its_turn_ends():
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    [request] = read({"messages": messages, "tool_choice": "none"}, tokenizer=TEMPLATED).requests
    ends = (TEMPLATED.encode_chat(messages[:n], add_generation_prompt=False) for n in (1, 2))
    assert request.turn_ends == list(map(len, ends))


@pytest.mark.parametrize(
    ("route", "body"),
    [(ChatAnswer, {}), (TextAnswer, {"prompt": "Hi"}), (TextAnswer, {"prompt": [1], "stop": "."})],
)
def test_text_needs_a_tokenizer(route, body):
    with pytest.raises(UserError, match="no tokenizer"):
        read(body, route, tokenizer=None)


def test_a_text_prompt_cannot_spell_a_control_token():
    assert read({"prompt": "<|sep|>"}, TextAnswer).requests[0].prompt == list(b"<|sep|>")


def test_the_latest_run_is_the_one_that_saved_last(tmp_path):
    (tmp_path / "begun/checkpoints/5.orbax-checkpoint-tmp").mkdir(parents=True)
    with pytest.raises(UserError, match="make train"):
        latest_run(tmp_path)
    for name, seconds in {
        "a/checkpoints/900": 1,
        "b/checkpoints/10": 3,
        "c/checkpoints/20": 2,
    }.items():
        (tmp_path / name).mkdir(parents=True)
        os.utime(tmp_path / name, (seconds, seconds))
    assert latest_run(tmp_path) == str(tmp_path / "b")
