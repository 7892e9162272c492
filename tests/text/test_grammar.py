"""Grammars, against the jsonschema library and against what the chat template would write."""

import json

import jsonschema
import numpy as np
import pytest

import k3jax
from k3jax.errors import UserError
from k3jax.text.constrained.constraint import Constraints
from k3jax.text.tokenizer import byte_tokenizer
from tests.text.test_jinja import TOKENIZER as TEMPLATED

BYTES = byte_tokenizer()
HI = [{"role": "user", "content": "Hi"}]
NODE = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}},
    "required": ["next"],
    "additionalProperties": False,
}
VALUES = {
    "text": ({"type": "string"}, 'a "b"\n<|close|>é'),
    "short": ({"type": "string", "minLength": 2, "maxLength": 4}, "日本"),
    "code": ({"type": "string", "pattern": r"^[A-Z]{2}/\d+$"}, "AB/12"),
    "choice": ({"type": "string", "pattern": "^(ab|c[|$])$|^z"}, "c|"),
    "one": ({"oneOf": [{"const": "a\x7f"}, {"const": "b"}]}, "a\x7f"),
    "wrapped": ({"allOf": [{"$ref": "#/$defs/name"}]}, "Al"),
    "data": ({"const": {"$ref": "#/x"}}, {"$ref": "#/x"}),
    "wide": ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**60),
    "map": ({"type": "object", "propertyNames": {"type": "string"}}, {"a": 1}),
    "loose": ({"type": "string", "pattern": "@"}, "a@b"),
    "unit": ({"type": "string", "enum": ["°C", 'a"b', ""]}, 'a"b'),
    "count": ({"type": "integer", "minimum": 17, "maximum": 40}, 20),
    "ratio": ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, 0.5),
    "maybe": ({"type": ["string", "null"]}, None),
    "mixed": ({"enum": [1, "one", True, [1]]}, "one"),
    "either": ({"anyOf": [{"type": "boolean"}, {"type": "string"}], "description": "x"}, "true"),
    "items": ({"type": "array", "items": {"type": "string"}, "minItems": 2}, ["a", "b"]),
    "linked": ({"$ref": "#/$defs/node"}, {"next": {"next": None}}),
    "named": ({"$ref": "#/$defs/name"}, "Bo"),
    'a "key" & so on': ({}, {"any": [1.5]}),
}
DEFS = {"$defs": {"node": NODE, "name": {"type": "string", "maxLength": 3}}}


def object_of(properties, **more):
    return {"type": "object", "properties": properties, "required": list(properties)} | DEFS | more


SCHEMAS = [
    *(object_of({key: schema}) for key, (schema, _) in VALUES.items()),
    object_of({k: x for k, (x, _) in VALUES.items()}, required=["unit", "count", "linked"]),
    object_of({"a": {"type": "string", "pattern": "(^x$|^y$)"}, "b": {"allOf": [{"const": 3}]}}),
    object_of({"self": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}),
    object_of({"a": {"type": "null"}}, required=["a", "undeclared"]),
    {"anyOf": [object_of({"a": {"const": 1}}), object_of({"b": {"const": 2}})]} | DEFS,
    {"type": "object", "additionalProperties": {"type": "integer"}, "minProperties": 1},
    {"type": "object", "properties": {}},
    object_of({"a": {"$ref": "#at"}, "b": {"$anchor": "at", "type": "boolean"}}),
]


def tool(name, parameters, strict=True):
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def start(tokenizer, limit, messages=HI, tools=None, **options):
    grammar = tokenizer.reply_grammar(messages, tools, **options)
    return Constraints(tokenizer, tokenizer.vocab_size).start(grammar, limit)


def bits(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def babble(tokenizer, seed, limit=700, **options):
    """The reply of a model that has no idea."""
    constraint, rng = start(tokenizer, limit, **options), np.random.default_rng(seed)
    parser = tokenizer.reply_parser(options.get("thinking", True))
    for _ in range(limit):
        token = int(rng.choice(bits(constraint.allowed())))
        parser.feed([token])
        if constraint.accept(token, int(rng.integers(tokenizer.vocab_size))):
            break
    return parser


def follows(tokenizer, message, limit=10_000, **options):
    """How much of a message a model that knows the format gets to write, and how much there is."""
    thinking, constraint = options.get("thinking", True), start(tokenizer, limit, **options)
    ids, mask = tokenizer.encode_for_training([*HI, message], thinking=thinking)
    ids = np.array(ids)[mask].tolist()
    for count, token in enumerate(ids[:limit]):
        if token not in bits(constraint.allowed()):
            return count, len(ids)
        constraint.accept(token, token)
    return min(limit, len(ids)), len(ids)


def calling(name, arguments, **more):
    call = {"function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]} | more


@pytest.mark.parametrize("schema", SCHEMAS)
@pytest.mark.parametrize("tokenizer", [BYTES, TEMPLATED], ids=["xtml", "template"])
def test_any_model_makes_a_valid_call_in_time(tokenizer, schema):
    for seed in range(2):
        options = {"tools": [tool("f", schema)], "tool_choice": "required", "thinking": seed == 0}
        parser = babble(tokenizer, seed, **options)
        assert parser.finish_reason == "tool_calls"
        for call in parser.message["tool_calls"]:
            assert call["function"]["name"] == "f"
            jsonschema.validate(json.loads(call["function"]["arguments"]), schema)


@pytest.mark.parametrize("schema", SCHEMAS[-7:])
def test_any_model_gives_valid_json_in_time(schema):
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    for seed in range(2):
        parser = babble(BYTES, seed, response_format=wanted, thinking=seed == 0)
        assert parser.finish_reason == "stop"
        jsonschema.validate(json.loads(parser.message["content"]), schema)


def check_own_spelling(tokenizer):
    tools = [tool("other", None), tool("_get-it", SCHEMAS[len(VALUES)])]
    arguments = {key: value for key, (_, value) in reversed(VALUES.items())}
    message = calling("_get-it", arguments, reasoning_content="Hm.", content="One moment.")
    message["tool_calls"] += calling("other", {})["tool_calls"]
    allowed, length = follows(tokenizer, message, tools=tools, tool_choice="required")
    assert allowed == length


def test_a_call_may_be_written_just_as_the_template_writes_it():
    check_own_spelling(BYTES)


def test_that_holds_for_k3s_own_tokens(outside_data):
    check_own_spelling(k3jax.load_tokenizer(outside_data / "golden/released/tokenizer"))


TWO = [tool("f", object_of({"a": {"type": "integer"}})), tool("g", None)]


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ({"role": "assistant", "content": "No."}, {"tool_choice": "required"}),
        (calling("g", {}), {"tool_choice": "none"}),
        (calling("g", {}), {"tool_choice": {"type": "function", "function": {"name": "f"}}}),
        (calling("h", {}), {}),
        (calling("f", {}), {}),
        (calling("f", {"a": "1"}), {}),
        (calling("f", '{"a": 1, "a": 2}'), {}),
        (calling("g", {}, tool_calls=[{"name": "g"}] * 2), {"parallel_tool_calls": False}),
        ({"role": "assistant", "content": "[]"}, {"response_format": {"type": "json_object"}}),
    ],
)
def test_what_breaks_a_promise_is_not_allowed(message, options):
    allowed, length = follows(BYTES, message, tools=TWO, **options)
    assert allowed < length


def test_a_model_that_knows_the_format_never_has_its_command_cut_short():
    shell = [tool("sh", object_of({"command": {"type": "string"}}))]
    message = calling("sh", {"command": "rm -r /tmp/" + "build/" * 100})
    assert follows(BYTES, message, 400, tools=shell, tool_choice="required")[0] == 400


def test_a_partial_answer_counts_towards_its_json():
    options = {"response_format": {"type": "json_object"}}
    begun = [*HI, {"role": "assistant", "content": '{"a": [', "partial": True}]
    parser = babble(BYTES, 0, messages=begun, thinking=False, **options)
    assert isinstance(json.loads('{"a": [' + parser.message["content"])["a"], list)
    with pytest.raises(UserError, match="partial message does not fit"):
        start(BYTES, 100, [*HI, begun[1] | {"content": "Sure"}], **options)


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced():
    schema = object_of({"a": {"type": "string", "pattern": r"^(?!x)\bq"}, "b": {"type": "null"}})
    options = {"tools": [tool("f", schema, strict=False)], "tool_choice": "required"}
    assert len(set(follows(BYTES, calling("f", {"a": "q", "b": None}), **options))) == 1
    assert len(set(follows(BYTES, calling("f", {"a": "q", "b": 1}), **options))) == 2
    for refused in (schema, {"type": "array"}):
        with pytest.raises(UserError, match="schema of f's"):
            start(BYTES, 100, tools=[tool("f", refused)])


def test_a_tool_with_no_named_parameters_can_still_take_some():
    schema = {"properties": {}, "additionalProperties": {"type": "null"}}
    options = {"tools": [tool("f", schema)], "tool_choice": "required", "thinking": False}
    calls = (x for seed in range(8) for x in babble(BYTES, seed, **options).message["tool_calls"])
    assert any(json.loads(call["function"]["arguments"]) for call in calls)


def test_plain_requests_have_no_grammar():
    assert BYTES.reply_grammar(HI, [tool("f", None, strict=False)], tool_choice="auto") is None


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "nonsense"},
        {"type": 3},
        {"type": [{}]},
        {"enum": 3},
        {"type": "string", "pattern": "("},
        {"type": "string", "minLength": 5, "maxLength": 2},
        {"type": "string", "enum": ["\ud800"]},
        {"type": "string", "pattern": "\ud83d"},
        {"$ref": "#/nowhere"},
        {"$ref": "http://127.0.0.1:0/schema"},
        {"not": {"type": "string"}},
        "string",
        [],
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema):
    with pytest.raises(UserError, match="schema of f's parameter a"):
        start(BYTES, 100, tools=[tool("f", object_of({"a": schema}))], tool_choice="required")
