"""Reads a JSON Schema far enough to spell its values in XTML. llguidance does the rest."""

import json
import re
import urllib.parse
from typing import Any

from llguidance import regex_to_lark

Schema = Any  # An object, or true or false.

TYPES = ("string", "number", "boolean", "null", "object", "array")
ANY_TEXT = "/(?s:.*)/"
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$id"}
_NOTES |= {"$defs", "definitions"}
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf", "not", "if"}
_OF_WHOLE_OBJECT = {"enum", "const", "minProperties", "maxProperties", "patternProperties"}
_OF_WHOLE_OBJECT |= {"propertyNames", "dependentRequired", "dependentSchemas", "dependencies"}
_PLAIN_PATTERN = re.compile(r"(\^?)((?:\[\^|\\.|[^^$|\\])*)(\$?)")
_MOST_PROPERTIES = 64  # llguidance keeps a bit for each, in one word.


def json_rule(schema: Schema, strict: bool, root: Schema = None) -> str:
    """Lark for the JSON that fits `schema`, whose references are into `root`, or else itself."""
    schema = {"allOf": [schema]} if isinstance(schema, bool) else schema
    if root is not None and '"$ref"' in json.dumps(schema):
        schema = {"allOf": [_rebased(schema)], "$defs": {"root": _rebased(root)}}
    # Unbounded, the whitespace would let a model pad for ever.
    options = {"whitespace_pattern": r"[ \n\t]{1,24}", "lenient": not strict}
    return "%json " + json.dumps(schema | {"x-guidance": options | {"coerce_one_of": not strict}})


def _rebased(node: Any) -> Any:
    if isinstance(node, list):
        return [_rebased(x) for x in node]
    if not isinstance(node, dict):
        return node
    new = {k: _rebased(x) for k, x in node.items() if not (k == "$id" and isinstance(x, str))}
    if isinstance(target := new.get("$ref"), str) and target.startswith("#"):
        new["$ref"] = "#/$defs/root" + target[1:]
    return new


def properties_of(schema: dict[str, Any]) -> dict[str, Schema] | None:
    """The properties, the required ones first, if the schema asks no more than that each fits."""
    properties, required = schema.get("properties"), schema.get("required", [])
    is_plain = (
        isinstance(properties, dict)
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


def _branches(schema: Schema, root: Schema, depth: int = 0) -> list[Schema]:
    """Opens up references and unions, where nothing stands beside them."""
    keys = schema.keys() - _NOTES if isinstance(schema, dict) and depth < 4 else set()
    if keys == {"anyOf"} and isinstance(schema["anyOf"], list):
        return [x for each in schema["anyOf"] for x in _branches(each, root, depth + 1)]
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


def _raw_text(schema: dict[str, Any]) -> str | None:
    """Lark for a string with no quotes or escapes, or None if the schema is beyond this."""
    limits = schema.keys() & {"minLength", "maxLength", "pattern"}
    if "enum" in schema or "const" in schema:
        choices = [schema["const"]] if "const" in schema else schema["enum"]
        texts = [json.dumps(x, ensure_ascii=False) for x in choices if isinstance(x, str)]
        return None if limits else " | ".join(texts)
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if not (type(least) is int and (most == "" or type(most) is int)):
        return None
    text = f"/(?s:.{{{least},{most}}})/"
    if "pattern" not in schema:
        return text
    if not (parts := _PLAIN_PATTERN.fullmatch(str(schema["pattern"]))):
        return None
    before, after = ("" if anchor else "(?s:.*)" for anchor in (parts[1], parts[3]))
    return f"{text} & /{before}(?:{regex_to_lark(parts[2], 'dw')}){after}/"


def spellings(schema: Schema, root: Schema, strict: bool) -> list[tuple[str, str]]:
    """Each way to write a value that fits: XTML's `type`, and Lark for what follows it.

    The parser reads any type but `string` as JSON, so that serves for what has no simpler form.
    """
    found = []
    for branch in _branches(schema, root):
        if branch is False:
            continue
        if not isinstance(branch, dict) or branch.keys() & _COMBINING:
            found.append(("object", json_rule(branch, strict, root)))
            continue
        named = branch.get("type", list(TYPES))
        choices = [branch["const"]] if "const" in branch else branch.get("enum")
        for name in named if isinstance(named, list) else [named]:
            kind = "number" if name == "integer" else name
            if isinstance(choices, list) and kind not in map(_type_of, choices):
                continue
            if kind == "string" and (text := _raw_text(branch)):
                found.append((kind, text))
            else:
                kind = kind if kind in TYPES[1:] else "object"
                found.append((kind, json_rule(branch | {"type": name}, strict, root)))
    return found
