"""On random schemas, a grammar allows just the values that the jsonschema library accepts."""

import json
import random

import jsonschema
import pytest

from k3jax.errors import UserError
from tests.text.test_grammar import (
    BYTES,
    HI,
    babble,
    calling,
    constraints,
    count_allowed,
    json_format,
    tool,
)

KEYS = ["a", "ab", "b", "end", "start", "é", 'q"&', "x-1", ""]
TEXTS = ["", "a", "ab", "abc", "b1", "x,a", "1", "null", "日本", 'a"\\b', "a\tb\x01", "<|sep|>"]
NUMBERS = [-7, -1, 0, 1, 2, 3, 10, 255, -0.5, 0.25, 1.5, 99.75]
PATTERNS = ["^a", "b$", r"\d", "^[a-z]{2,3}$", "(^|,)a", "^(a|b1)$|本"]
SCALARS = [*TEXTS, *NUMBERS, True, False, None]


def any_value(draw, depth=2):
    kind, count = draw.randrange(5) if depth else 2, draw.randrange(3)
    if kind == 0:
        return [any_value(draw, depth - 1) for _ in range(count)]
    if kind == 1:
        return {key: any_value(draw, depth - 1) for key in draw.sample(KEYS, count)}
    return draw.choice(SCALARS)


def some(draw, chance=0.4, **keywords):
    return {key: value for key, value in keywords.items() if draw.random() < chance}


def object_schema(draw, depth):
    keys = draw.sample(KEYS, draw.randrange(5))
    schema = {"type": "object", "properties": {key: any_schema(draw, depth - 1) for key in keys}}
    schema["required"] = [key for key in KEYS if draw.random() < (0.4 if key in keys else 0.02)]
    extra = draw.choice([True, False, False, any_schema(draw, 0)])
    patterns = {x: any_schema(draw, 0) for x in draw.sample(["^a", "-", "b$"], 2)}
    counts = {"minProperties": draw.randrange(2), "maxProperties": draw.randrange(1, 4)}
    rare = some(draw, 0.15, patternProperties=patterns, **counts)
    return schema | some(draw, 0.7, additionalProperties=extra) | rare


def any_schema(draw, depth):
    def several():
        return [any_schema(draw, depth - 1) for _ in range(2)]

    low, high = sorted(draw.sample(NUMBERS, 2))
    match draw.randrange(13 if depth > 0 else 6):
        case 0:
            limits = {"minLength": draw.randrange(3), "maxLength": draw.randrange(1, 5)}
            return {"type": "string"} | some(draw, pattern=draw.choice(PATTERNS), **limits)
        case 1:
            limits = some(draw, minimum=low, exclusiveMaximum=high)
            return {"type": draw.choice(["integer", "number"])} | limits
        case 2:
            return {"type": draw.sample(["string", "null", "boolean", "integer", "array"], 2)}
        case 3:
            values = [any_value(draw, 1) for _ in range(4)]
            return {"enum": values} | some(draw, 0.3, maxLength=2, minimum=low)
        case 4:
            return draw.choice([True, {}, {"const": any_value(draw)}, {"maximum": high}])
        case 5:
            return {"$ref": draw.choice(["#/$defs/leaf", "#/$defs/tree"])}
        case 6 | 7:
            limits = {"minItems": draw.randrange(3), "maxItems": draw.randrange(4)}
            items = {"type": "array", "items": any_schema(draw, depth - 1)}
            return items | some(draw, prefixItems=several(), **limits)
        case 8 | 9:
            return {draw.choice(["anyOf", "anyOf", "allOf", "oneOf"]): several()}
    return object_schema(draw, depth)


def whole_schema(draw):
    schema = object_schema(draw, 2)
    if draw.random() < 0.2:
        schema = {draw.choice(["anyOf", "allOf"]): [schema, object_schema(draw, 1)]}
    children = {"type": "array", "items": {"$ref": "#/$defs/tree"}}
    tree = {"type": "object", "properties": {"b": children, "a": {"type": "integer"}}}
    return schema | {"$defs": {"leaf": {"type": "string", "maxLength": 2}, "tree": tree}}


def near(draw, schema, root):
    """A value that often fits, and otherwise just misses. Its keys come in any order."""
    if not isinstance(schema, dict) or draw.random() < 0.04:
        return any_value(draw)
    if "$ref" in schema:
        return near(draw, root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if choices := schema.get("anyOf") or schema.get("allOf") or schema.get("oneOf"):
        return near(draw, draw.choice(choices), root)
    if "const" in schema or "enum" in schema:
        return draw.choice(schema.get("enum") or [schema["const"]])
    if "properties" in schema:
        declared, required = schema["properties"], schema.get("required", ())
        chances = dict.fromkeys(KEYS, 0.06) | dict.fromkeys(declared, 0.45)
        keys = [x for x in KEYS if draw.random() < (0.95 if x in required else chances[x])]
        draw.shuffle(keys)
        other = schema.get("additionalProperties")
        return {key: near(draw, declared.get(key, other), root) for key in keys}
    if "items" in schema:
        schemas = schema.get("prefixItems", []) + [schema["items"]] * 3
        return [near(draw, x, root) for x in schemas[: draw.randrange(4)]]
    pools = {"string": TEXTS, "integer": NUMBERS, "number": NUMBERS}
    return draw.choice(pools.get(str(schema.get("type")), SCALARS))


def as_call(schema):
    return {"tools": [tool("f", schema)], "tool_choice": "required", "thinking": False}


def as_content(schema):
    return {"response_format": json_format(schema), "thinking": False}


def is_allowed(value, grammar, ask):
    content = {"role": "assistant", "content": json.dumps(value, ensure_ascii=False)}
    message = calling("f", value) if ask is as_call else content
    constraint = constraints(BYTES).start(grammar, 10_000)
    allowed, length = count_allowed(BYTES, constraint, message, 10_000, thinking=False)
    return allowed == length


def check_schema(seed, ask):
    """Returns jsonschema's verdicts."""
    draw = random.Random(seed)
    schema = whole_schema(draw)
    options, validator = ask(schema), jsonschema.Draft202012Validator(schema)
    values = [x for _ in range(8) if isinstance(x := near(draw, schema, schema), dict)]
    if "patternProperties" in json.dumps(schema):  # There, no undeclared key may need an escape.
        values = [x for x in values if "&" not in json.dumps(x)]
    verdicts = list(map(validator.is_valid, values))
    try:
        message = (parser := babble(BYTES, seed, 900, **options)).message
    except UserError as error:
        assert "oneOf" in str(error) or ("fits it" in str(error) and not any(verdicts)), schema
        return []
    grammar = BYTES.reply_grammar(HI, **options)
    for value, is_valid in zip(values, verdicts, strict=True):
        assert is_allowed(value, grammar, ask) == is_valid, (schema, value)
    assert parser.finish_reason != "length", schema
    calls = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
    for text in calls or [message["content"]]:
        assert validator.is_valid(json.loads(text)), (schema, text)
    return verdicts


@pytest.mark.parametrize("ask", [as_call, as_content])
def test_a_value_is_allowed_just_if_it_is_valid(ask):
    verdicts = [x for seed in range(30) for x in check_schema(seed, ask)]
    assert min(verdicts.count(True), verdicts.count(False)) > 60
