"""Reads a JSON Schema far enough to spell its values in XTML. llguidance does the rest."""

import json
import re
import urllib.parse
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from k3jax.errors import require

Schema = Any  # An object, or true or false.

TYPES = ("string", "number", "boolean", "null", "object", "array")
LIMITS = LLParserLimits(verbose_errors=False)
ANY_TEXT = "/(?s:.*)/"
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$id"}
_NOTES |= {"$defs", "definitions"}
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf", "not", "if"}
_OF_WHOLE_OBJECT = {"enum", "const", "minProperties", "maxProperties", "patternProperties"}
_OF_WHOLE_OBJECT |= {"propertyNames", "dependentRequired", "dependentSchemas", "dependencies"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_DATA = {"const", "enum", "default", "examples"}
_PATTERN_PIECE = re.compile(r"\\.|\[\^?(?:\\.|[^]\\])*\]|.", re.DOTALL)
_MOST_PROPERTIES = 64  # llguidance keeps a bit for each, in one word.


def json_rule(schema: Schema, strict: bool, root: Schema = None) -> str:
    """Lark for the JSON that fits `schema`, whose references are into `root`, or else itself."""
    schema = {"allOf": [schema]} if isinstance(schema, bool) else schema
    if root is not None and '"$ref"' in json.dumps(schema):
        base = "#/$defs/root"
        schema = {"allOf": [_tidied(schema, base)], "$defs": {"root": _tidied(root, base)}}
    else:
        schema = _tidied(schema, "#")
    # Unbounded, the whitespace would let a model pad for ever.
    options = {"whitespace_pattern": r"[ \n\t]{1,24}", "lenient": not strict}
    return "%json " + json.dumps(schema | {"x-guidance": options | {"coerce_one_of": not strict}})


def _tidied(schema: Any, base: str) -> Any:
    """Points references at `base`, and drops what llguidance refuses but that asks next to nothing:
    that keys be strings, or that a number fit in 64 bits."""
    if isinstance(schema, list):
        return [_tidied(x, base) for x in schema]
    if not isinstance(schema, dict):
        return schema
    new = {}
    for key, value in schema.items():
        is_vast = key in _BOUNDS and type(value) in (int, float) and abs(value) >= 2**53
        if is_vast or (key, value) == ("propertyNames", {"type": "string"}):
            continue
        if key in _BY_NAME and isinstance(value, dict):
            value = {name: _tidied(x, base) for name, x in value.items()}
        elif key == "$ref" and isinstance(value, str) and value[:2] in ("#", "#/"):
            value = base + value[1:]
        elif key not in _DATA:
            value = _tidied(value, base)
        if key != "$id" or base == "#":
            new[key] = value
    return new


def cause_of(error: str) -> str:
    """llguidance's message, without the places and lines of a grammar that the user never saw."""
    lines = (line.strip() for line in error.splitlines() if not re.match(r"\s*\d*\s*[|^]", line))
    text = re.sub(
        r"at \d+\(\d+\): |failed to compile JSON schema: |<non-verbose/>", "", " ".join(lines)
    )
    return text.strip()[:300]


def fault_in(lark: str, is_lexeme: bool = False) -> str:
    """Why llguidance cannot enforce this, or nothing if it can."""
    grammar = f"start: T\nT: {lark}" if is_lexeme else f"start: {lark}"
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    return cause_of(messages[0]) if is_error else ""


def properties_of(schema: dict[str, Any]) -> dict[str, Schema] | None:
    """The properties, the required ones first, if the schema asks no more than that each fits."""
    properties, required = schema.get("properties"), schema.get("required", [])
    is_plain = (
        isinstance(properties, dict)
        and (properties or schema.get("additionalProperties", False) is False)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and len(properties) <= _MOST_PROPERTIES
        and not schema.keys() & (_COMBINING | _OF_WHOLE_OBJECT)
    )
    if not is_plain or properties is None:
        return None
    return {
        key: properties[key] for key in [*required, *properties] if properties[key] is not False
    }


def _differ(branches: list[Schema]) -> bool:
    """Whether no value can fit two of these, as far as constants or types alone show it."""
    if not all(isinstance(x, dict) for x in branches):
        return False
    constants = {x["const"] for x in branches if isinstance(x.get("const"), str)}
    types = {
        x["type"].replace("integer", "number")
        for x in branches
        if x.get("type") in (*TYPES, "integer")
    }
    return len(branches) in (len(constants), len(types))


def _branches(schema: Schema, root: Schema, depth: int = 0) -> list[Schema]:
    """Opens up references and unions, where nothing stands beside them."""
    keys = schema.keys() - _NOTES if isinstance(schema, dict) and depth < 4 else set()
    for key in ("anyOf", "oneOf", "allOf"):
        if keys == {key} and isinstance(schema[key], list):
            found = [x for each in schema[key] for x in _branches(each, root, depth + 1)]
            if key == "anyOf" or len(schema[key]) == 1 or (key == "oneOf" and _differ(found)):
                return found
    if keys == {"$ref"} and str(schema["$ref"]).startswith("#/"):
        target = root
        for step in urllib.parse.unquote(schema["$ref"]).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            target = target.get(step) if isinstance(target, dict) else None
        if target is not None:
            return _branches(target, root, depth + 1)
    return [{} if schema is True else schema]


def _type_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}
    return kinds.get(type(value), "number")


def _whole_match(pattern: str) -> str | None:
    """A regex for all of a text in which `pattern` is found, unless it has an anchor inside it."""
    choices: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            choices.append([])
        else:
            choices[-1].append(piece)
    wholes = []
    for pieces in choices:
        starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        inside = pieces[starts : len(pieces) - ends]
        if {"^", "$"} & set(inside):
            return None
        before, after = ("" if anchored else "(?s:.*)" for anchored in (starts, ends))
        wholes.append(f"{before}(?:{regex_to_lark(''.join(inside), 'dw')}){after}")
    return "|".join(wholes)


def _raw_text(schema: dict[str, Any]) -> str | None:
    """Lark for a string with no quotes or escapes, or None if the schema is beyond this."""
    limits = schema.keys() & {"minLength", "maxLength", "pattern"}
    if "enum" in schema or "const" in schema:
        choices = [schema["const"]] if "const" in schema else schema["enum"]
        texts = [json.dumps(x, ensure_ascii=False) for x in choices if isinstance(x, str)]
        return None if limits else " | ".join(texts).replace("\x7f", r"\u007f")
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if not (type(least) is int and (most == "" or type(most) is int)):
        return None
    text = f"/(?s:.{{{least},{most}}})/"
    if "pattern" not in schema:
        return text
    whole = _whole_match(str(schema["pattern"]))
    return whole and f"{text} & /{whole}/"


def spellings(schema: Schema, root: Schema, strict: bool) -> list[tuple[str, str]]:
    """Each way to write a value that fits: XTML's `type`, and Lark for what follows it.

    The parser reads any type but `string` as JSON, so that serves for what has no simpler form.
    What cannot be enforced raises if `strict`, and otherwise only its type is.
    """
    found = []

    def add(kind: str, lark: str, loosest: Schema) -> None:
        if fault := fault_in(lark, is_lexeme=kind == "string"):
            require(not strict, fault)
            lark = ANY_TEXT if kind == "string" else json_rule(loosest, strict)
            require(not fault_in(lark, is_lexeme=kind == "string"), fault)
        found.append((kind, lark))

    for branch in _branches(schema, root):
        if branch is False:
            continue
        require(isinstance(branch, dict), f"a schema is an object, not {branch!r:.40}")
        if branch.keys() & _COMBINING:
            add("object", json_rule(branch, strict, root), {})
            continue
        named = branch.get("type", list(TYPES))
        choices = [branch["const"]] if "const" in branch else branch.get("enum")
        for name in named if isinstance(named, list) else [named]:
            kind = "number" if name == "integer" else name
            if isinstance(choices, list) and kind not in map(_type_of, choices):
                continue
            if kind == "string" and (text := _raw_text(branch)):
                add(kind, text, {})
            else:
                lark = json_rule(branch | {"type": name}, strict, root)
                add(kind if kind in TYPES[1:] else "object", lark, {"type": name})
    require(found, "no value fits it")
    return found
