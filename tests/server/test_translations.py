"""Messages and Responses become the prompt that a chat request would. No server runs here."""

import json

import pytest

from k3jax.errors import UserError
from k3jax.server.chat import ChatAnswer
from k3jax.server.messages import answer as messages
from k3jax.server.responses import answer as responses
from k3jax.text.tokenizer import load_tokenizer
from tests.server.clients import CITY, HI, tool
from tests.server.test_requests import BYTES, TEMPLATED, read

OSLO, ROME = {"city": "Øslo", "days": 2}, {"city": "Rome", "days": [1, {"a": None}]}
ANTHROPIC_TOOL = {"name": "weather", "input_schema": CITY, "description": "Forecasts."}
FLAT_TOOL = {"type": "function"} | tool(description="Forecasts.")["function"]


def text(words, kind="text"):
    return {"type": kind, "text": words}


def called(name, arguments, call_id):
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}


CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [text("Two <|sep|>"), text("cities?")]},
        {
            "role": "assistant",
            "reasoning_content": "Ask.",
            "content": "Looking.",
            "tool_calls": [called("weather", OSLO, "a"), called("weather", ROME, "b")],
        },
        {"role": "tool", "tool_call_id": "b", "content": "Hot."},
        {"role": "tool", "tool_call_id": "a", "content": ""},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": "Mixed."},
        {"role": "assistant", "reasoning_content": "More.", "content": "Quite."},
        {"role": "developer", "content": "Use JSON."},
        *HI,
    ],
    "tools": [tool(description="Forecasts.")],
}
MESSAGES = {
    "system": [
        text("x-anthropic-billing-header: cc_version=2.1; cch=5f3a1;"),
        text("Be brief.") | {"cache_control": {"type": "ephemeral"}},
    ],
    "messages": [
        {"role": "user", "content": [text("Two <|sep|>"), text("cities?")]},
        {
            "role": "assistant",
            "content": [
                {"type": "redacted_thinking", "data": "abc"},
                {"type": "thinking", "thinking": "Ask.", "signature": "another's"},
                text("Looking.") | {"citations": None},
                {"type": "tool_use", "id": "a", "name": "weather", "input": OSLO},
                {"type": "tool_use", "id": "b", "name": "weather", "input": ROME},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "b", "content": [text("Hot.")]},
                {"type": "tool_result", "tool_use_id": "a", "is_error": False},
                text("Well?"),
            ],
        },
        {"role": "assistant", "content": "Mixed."},
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "More."}, text("Quite.")],
        },
        {"role": "system", "content": "Use JSON."},
        *HI,
    ],
    "tools": [ANTHROPIC_TOOL | {"cache_control": {"type": "ephemeral"}}],
    "metadata": {"user_id": "u"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
}
RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [text("Two <|sep|>", "input_text"), text("cities?")]},
        {
            "type": "reasoning",
            "id": "r",
            "summary": [],
            "content": [text("Ask.", "reasoning_text")],
        },
        {"type": "message", "role": "assistant", "content": [text("Looking.", "output_text")]},
        *(
            {"type": "function_call", "call_id": x["id"], "status": "completed", **x["function"]}
            for x in CHAT["messages"][2]["tool_calls"]
        ),
        {"type": "function_call_output", "call_id": "b", "output": [text("Hot.", "input_text")]},
        {"type": "function_call_output", "call_id": "a", "output": ""},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": "Mixed."},
        {"type": "reasoning", "summary": [text("More.", "summary_text")], "encrypted_content": "x"},
        {"role": "assistant", "content": "Quite."},
        {"role": "developer", "content": "Use JSON."},
        *HI,
    ],
    "tools": [FLAT_TOOL | {"strict": None}],
    **{"store": False, "include": ["reasoning.encrypted_content"], "background": False},
    **{"prompt_cache_key": "k", "client_metadata": {"turn_id": "t"}, "truncation": "disabled"},
}
NAMED = {"type": "function", "name": "weather"}
OPTIONS = [  # For chat, Messages and Responses.
    ({}, {}, {}),
    (
        {"reasoning_effort": "medium", "max_tokens": 7, "temperature": 0.5, "top_k": 3},
        {"thinking": {"type": "adaptive"}, "output_config": {"effort": "medium"}}
        | {"max_tokens": 7, "temperature": 0.5, "top_k": 3},
        {"reasoning": {"effort": "medium", "summary": "auto"}}
        | {"max_output_tokens": 7, "temperature": 0.5, "top_k": 3},
    ),
    (
        {"reasoning_effort": "none", "tool_choice": "none"},
        {"thinking": {"type": "disabled"}, "tool_choice": {"type": "none"}},
        {"reasoning": {"effort": "none"}, "tool_choice": "none"},
    ),
    (
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        {"tool_choice": "required", "parallel_tool_calls": False},
    ),
    (
        {"tool_choice": tool()},
        {"tool_choice": {"type": "tool", "name": "weather"}},
        {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [NAMED]}},
    ),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": CITY}}},
        {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
        {"text": {"format": {"type": "json_schema", "name": "x", "schema": CITY}}},
    ),
]


def asked_of_the_engine(body, route, tokenizer=BYTES):
    [request] = read(body, route, tokenizer).requests
    return vars(request) | {"grammar": request.grammar and request.grammar.lark}


@pytest.fixture(params=["bytes", "released", "templated"])
def tokenizer(request):
    if request.param == "released":
        return load_tokenizer(request.getfixturevalue("outside_data") / "golden/released/tokenizer")
    return BYTES if request.param == "bytes" else TEMPLATED


def test_one_conversation_is_one_request_by_all_three_routes(tokenizer):
    for as_chat, as_message, as_response in OPTIONS:
        want = asked_of_the_engine(CHAT | as_chat, ChatAnswer, tokenizer)
        count = len(want["prompt"]) - (0 if tokenizer.chat_template else 3)
        for body, route, counter in (
            (MESSAGES | as_message, messages.MessageAnswer, messages.count_tokens),
            (RESPONSES | as_response, responses.ResponseAnswer, responses.count_tokens),
        ):
            assert asked_of_the_engine(body, route, tokenizer) == want
            assert read(body, counter, tokenizer)["input_tokens"] == count


def prompt(body, route=messages.MessageAnswer):
    return read(body, route).requests[0].prompt


def test_a_last_message_of_the_assistants_is_continued():
    begun = {"role": "assistant", "content": "Well"}
    assert prompt({"messages": [*HI, begun]}) == BYTES.encode_chat([*HI, begun | {"partial": True}])


def test_a_failed_call_says_so():
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No.", "is_error": True}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    assert 'index="1"<|sep|>Error: No.<|close|>' in BYTES.decode(prompt({"messages": turns}))


def test_a_deferred_tool_is_declared_where_it_is_loaded():
    tools = [{"name": "search", "input_schema": CITY}, ANTHROPIC_TOOL | {"defer_loading": True}]
    found = [{"type": "tool_reference", "tool_name": "weather"}] * 2
    use = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    turns = [
        *HI,
        {"role": "assistant", "content": [use]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "a", "content": found}],
        },
    ]
    want = [
        *HI,
        {"role": "assistant", "tool_calls": [called("search", {}, "a")]},
        {"role": "tool", "tool_call_id": "a", "content": "Loaded weather.\n" * 2},
        {"role": "system", "tools": CHAT["tools"]},
    ]
    assert prompt({"messages": turns, "tools": tools}) == BYTES.encode_chat(want, [tool("search")])


def test_tools_are_added_and_removed_in_mid_conversation():
    added = {
        "type": "tool_addition",
        "tool": {"type": "tool_definition", "definition": ANTHROPIC_TOOL},
    }
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}}
    body = {"messages": [*HI, {"role": "system", "content": [added, removed]}]}
    body |= {"tools": [{"name": "old", "input_schema": CITY}], "tool_choice": {"type": "any"}}
    note = {"role": "system", "content": "The tool old is not available now.\n"}
    later = {"role": "system", "tools": CHAT["tools"]}
    chat = {"messages": [*HI, note, later], "tools": [tool("old")], "tool_choice": tool()}
    assert asked_of_the_engine(body, messages.MessageAnswer) == asked_of_the_engine(
        chat, ChatAnswer
    )
    items = [*HI, {"type": "additional_tools", "role": "developer", "tools": [FLAT_TOOL]}]
    assert prompt({"input": items}, responses.ResponseAnswer) == BYTES.encode_chat([*HI, later])


def test_a_reply_that_comes_back_in_pieces_is_one_turn():
    *before, reply, results = MESSAGES["messages"][:3]
    pieces = [reply | {"content": [block]} for block in reply["content"]]
    want = prompt({"messages": [*before, reply, results]})
    assert prompt({"messages": [*before, *pieces, results]}) == want
    asked, thought, words, *rest = RESPONSES["input"][:8]
    assert prompt({"input": [asked, words, thought, *rest]}, responses.ResponseAnswer) == want


def test_only_the_line_of_a_billing_header_is_dropped():
    joined = {"system": "x-anthropic-billing-header: a\n\nBe brief.", "messages": HI}
    assert prompt(joined) == BYTES.encode_chat([CHAT["messages"][0], *HI])


REMOVAL = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}}


def test_strict_sampling_lets_a_tool_be_removed():
    body = saying(REMOVAL, role="system") | {"tools": [ANTHROPIC_TOOL]}
    assert read(body, messages.MessageAnswer, strict_sampling=True).requests[0].grammar


def saying(*blocks, role="user"):
    return {"messages": [{"role": role, "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"messages": []}, "^messages must be a list of at least one"),
        ({"messages": [{"role": "tool"}]}, r"^messages\[0\] must have a role of user or"),
        ({"messages": [{"role": "user"}]}, r"^messages\[0\].content must be text or a list"),
        (saying({"type": "document"}), r"content\[0\] must have a type of text or image or"),
        (saying({"type": ["text"]}), "must have a type of"),
        (saying({"type": "text", "text": 1}), r"^messages\[0\].content\[0\].text must be text"),
        (saying({"type": "image", "source": {"type": "url", "url": "x"}}), "reads only text"),
        (saying({"type": "tool_result", "tool_use_id": "a"}), "answers no call"),
        (saying({"type": "thinking", "signature": "k3jax.!"}, role="assistant"), "damaged"),
        ({"tools": [{"type": "web_search_20250305", "name": "w"}]}, "none of Anthropic's tools"),
        ({"tools": [{"function": {}}]}, "must be like"),
        ({"tools": [ANTHROPIC_TOOL] * 2}, "same name"),
        ({"tool_choice": {"type": "tool"}}, "needs the tool's name"),
        ({"tool_choice": {"type": "any"}}, "no tool is declared"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "never edits"),
        ({"mcp_servers": [{}]}, "does not take the field mcp_servers"),
        ({"n": 2}, "does not take n"),
        ({"stop": ["a"]}, "use stop_sequences"),
        ({"messages": [*HI, CHAT["messages"][2]]}, "which only a chat's message takes"),
        ({"output_config": {"effort": "none"}}, "disable thinking"),
        (saying(REMOVAL, role="system"), "which is no tool"),
        (
            saying(REMOVAL, role="system")
            | {"tools": [ANTHROPIC_TOOL], "tool_choice": {"type": "tool", "name": "weather"}},
            "was removed",
        ),
        ({"max_tokens": 10**6}, "may be 131,072 at most"),
    ],
)
def test_bad_messages_are_refused(body, message):
    with pytest.raises(UserError, match=message):
        read({"messages": HI} | body, messages.MessageAnswer)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"previous_response_id": "resp_1"}, "keeps no state"),
        ({"conversation": "conv_1"}, "keeps no state"),
        ({"prompt": {"id": "p"}}, "keeps no state"),
        ({"background": True}, "keeps no state"),
        ({"input": [{"type": "item_reference", "id": "m"}]}, "keeps no state"),
        ({"input": [{"id": "m"}]}, "keeps no state"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "no call"),
        ({"input": None}, "^input must be"),
        ({"input": [{"type": "web_search_call"}]}, r"^input\[0\] must have a type of message"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "not 'input_file'"),
        ({"tools": [{"type": "web_search"}]}, 'web_search = "disabled"'),
        ({"tools": [tool()]}, "must be like"),
        ({"tools": [FLAT_TOOL] * 2}, "declared twice"),
        ({"tool_choice": "any"}, "^tool_choice must have a type of"),
        ({"truncation": "auto"}, "^truncation must be disabled"),
        ({"include": ["message.output_text.logprobs"]}, "only /v1/chat/completions"),
        ({"text": {"format": {"type": "json_schema"}}}, "^text.format.schema must be an object"),
        ({"messages": HI}, "use input"),
        ({"max_tokens": 9}, "use max_output_tokens"),
        ({"input": [*HI, CHAT["messages"][2]]}, "which only a chat's message takes"),
        ({"tools": [FLAT_TOOL], "tool_choice": tool()}, "must be like"),
    ],
)
def test_bad_responses_are_refused(body, message):
    with pytest.raises(UserError, match=message):
        read({"input": "Hi"} | body, responses.ResponseAnswer)
