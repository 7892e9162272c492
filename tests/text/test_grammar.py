"""Grammars, against the jsonschema library and against what the chat template would write."""

import functools
import json

import jsonschema
import llguidance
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
    "listed": ({"type": "string", "pattern": "(^|,)x$", "enum": ["a,x", "ax"]}, "a,x"),
    "anchored": ({"type": "string", "pattern": "(^x$|^y$)"}, "y"),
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


@functools.cache
def constraints(tokenizer):
    return Constraints(tokenizer, tokenizer.vocab_size)


def start(tokenizer, limit, messages=HI, tools=None, **options):
    grammar = tokenizer.reply_grammar(messages, tools, **options)
    return constraints(tokenizer).start(grammar, limit)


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
    constraint = start(tokenizer, limit, **options)
    return count_allowed(tokenizer, constraint, message, limit, options.get("thinking", True))


def count_allowed(tokenizer, constraint, message, limit, thinking):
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
    for seed in range(2):
        parser = babble(BYTES, seed, response_format=json_format(schema), thinking=seed == 0)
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
    tokenizer = k3jax.load_tokenizer(outside_data / "golden/released/tokenizer")
    check_own_spelling(tokenizer)
    check_keys(tokenizer)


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
        (
            calling("g", {}, content="Not JSON."),
            {"tool_choice": "required", "response_format": {"type": "json_object"}},
        ),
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


def test_a_tool_that_is_not_strict_may_have_a_sloppy_schema():
    sloppy = {"type": "array", "items": {"type": "int"}, "required": True, "uniqueItems": True}
    options = {"tools": [tool("f", object_of({"a": sloppy}), False)], "tool_choice": "required"}
    assert len(set(follows(BYTES, calling("f", {"a": [1, 1]}), **options))) == 1
    assert len(set(follows(BYTES, calling("f", {"a": 1}), **options))) == 2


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


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def can_answer(text, schema, tokenizer=BYTES):
    message = {"role": "assistant", "content": text}
    allowed, length = follows(tokenizer, message, response_format=json_format(schema))
    return allowed == length


def can_call(arguments, schema, tokenizer=BYTES):
    allowed, length = follows(tokenizer, calling("f", arguments), tools=[tool("f", schema)])
    return allowed == length


def check_keys(tokenizer):
    times = {"start_time": {"type": "string"}, "end": {"type": "integer"}}
    schema = object_of(times, required=[], additionalProperties=True)
    for value, is_valid in [
        ({"end": 2, "start_time": "noon"}, True),
        ({"start_time": "noon", "end": 2}, True),
        ({"start": [1], "end": 2, "start_time_zone": "UTC"}, True),
        ({"start": [1], "end": "2"}, False),
    ]:
        assert can_answer(json.dumps(value), schema, tokenizer) == is_valid
        assert can_call(value, schema, tokenizer) == is_valid
        assert can_call({"span": value}, object_of({"span": schema}), tokenizer) == is_valid


def test_keys_come_in_any_order_and_undeclared_ones_too():
    check_keys(BYTES)


def test_no_key_comes_twice_in_another_spelling():
    schema = object_of({"a": {"type": "integer"}})
    assert not can_answer(r'{"a": 1, "\u0061": "x"}', schema)
    assert not can_answer('{"a": 1, "a": 2}', schema)


@pytest.mark.parametrize("required", [3, 70])
def test_a_wide_object_can_be_written_as_declared_or_as_shown(required):
    keys = [f"k{i}" for i in range(72)]
    schema = object_of(dict.fromkeys(keys, True), required=keys[:required])
    for order in (keys, sorted(keys), keys[1:]):
        assert can_answer(json.dumps(dict.fromkeys(order, 0)), schema) == ("k0" in order)


def test_the_number_of_properties_is_bounded():
    schema = object_of(dict.fromkeys("abcd", True), required=["d"], additionalProperties=False)
    schema |= {"minProperties": 2, "maxProperties": 3}
    for keys in ("d", "ad", "abd", "dcb", "abc", "abcd"):
        assert can_call(dict.fromkeys(keys, 0), schema) == (keys in ("ad", "abd", "dcb"))


def test_a_union_with_a_discriminator_is_enforced():
    """As pydantic writes one."""
    kinds = {"cat": {"lives": {"type": "integer"}}, "dog": {"bark": {"type": "string"}}}
    defs = {name: object_of({"kind": {"const": name}, **own}) for name, own in kinds.items()}
    schema = {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in kinds], "$defs": defs}
    assert can_call({"bark": "Wuf", "kind": "dog"}, schema)
    assert not can_call({"bark": "Wuf", "kind": "cat"}, schema)


def test_a_json_answer_is_on_one_line():
    value = {"a": [1, {"b": "x\ny"}], "c": {}}
    assert can_answer(json.dumps(value), {}) and can_answer(json.dumps(value, separators=",:"), {})
    text = json.dumps(value, separators=",:")
    for place in range(len(text) + 1):
        assert not any(can_answer(text[:place] + x + text[place:], {}) for x in "\n\t")


def chain(length):
    defs = {str(i): object_of({"a": {"$ref": f"#/$defs/{i + 1}"}}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": defs | {str(length): {}}}


def square(size):
    union = {"anyOf": [{"type": "integer", "minimum": i} for i in range(size)]}
    return {"anyOf": [{"$ref": "#/$defs/u"}] * size, "$defs": {"u": union}}


def doubling(depth):
    """Each level visits the next twice, and the last has no value."""
    defs = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(depth)}
    return {"$ref": "#/$defs/0", "$defs": defs | {str(depth): False}}


@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        (square(30), "over 256 alternatives"),
        (square(150), "over 256 alternatives"),
        (doubling(40), "over 50,000 parts"),
        (object_of({str(i): {"minimum": i} for i in range(1100)}), "over 1,024 patterns"),
        (chain(1500), "nested too deeply"),
        ({"prefixItems": [True] * 5000}, "nested too deeply"),
    ],
)
def test_a_costly_schema_meets_a_limit(schema, limit):
    with pytest.raises(UserError, match=limit):
        BYTES.reply_grammar(HI, response_format=json_format(schema))


def test_the_choices_of_a_request_share_one_compiled_grammar(monkeypatch):
    made, make = [], llguidance.LLMatcher
    monkeypatch.setattr(llguidance, "LLMatcher", lambda *a, **k: made.append(a) or make(*a, **k))
    grammar = BYTES.reply_grammar(HI, thinking=False, response_format={"type": "json_object"})
    first, second = (constraints(BYTES).start(grammar, 100) for _ in range(2))
    first.allowed()
    first.accept(ord("{"), ord("{"))
    assert len(made) == 1 and bits(second.allowed()).tolist() == [ord("{")]
