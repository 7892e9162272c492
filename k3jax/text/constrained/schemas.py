"""Reads a JSON Schema: opens up its references and unions, and leaves a list of plain branches."""

import itertools
import urllib.parse
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from k3jax.errors import UserError, require

Schema = Any  # An object, or true or false.

MOST_BRANCHES = 256  # Of one value.
_TYPES = frozenset({"string", "number", "integer", "boolean", "null", "object", "array"})
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment"}
_DATA = {"const", "enum", "default", "examples"}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# What each keyword's value must be.
_FORMS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_COUNTS, (int,)),
    **dict.fromkeys(("anyOf", "oneOf", "allOf", "enum", "required", "prefixItems"), (list,)),
    **dict.fromkeys(("properties", "patternProperties"), (dict,)),
    **dict.fromkeys(("$ref", "pattern", "format"), (str,)),
}
# What a grammar cannot enforce, each with the values of it that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("not", "if", "contains", "$dynamicRef", "$recursiveRef"), ()),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems"), ({}, True)),
    "propertyNames": ({}, True, {"type": "string"}),
    "uniqueItems": (False,),
}


class NotASchema(UserError):
    pass


def type_of(value: Any) -> str:
    if isinstance(value, float) and not value.is_integer():
        return "number"
    kinds = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}
    return kinds.get(type(value), "integer")


class Branch(NamedTuple):
    """The values that fit all of `parts`, whose references and unions are dealt with already."""

    parts: tuple[dict[str, Any], ...] = ()
    types: frozenset[str] = _TYPES  # With "number" comes "integer".
    constants: tuple[tuple[str, Any], ...] | None = None  # With their types, since True == 1.
    read: frozenset[int] = frozenset()  # The ids of the schemas that it was made of.

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def bounds(self, of: str) -> tuple[int, int | None]:
        """`of` is Length, Items or Properties. A bound that no reply can reach is none."""
        upper = (x for x in self.each(f"max{of}") if x < 2**30)
        return max(self.each(f"min{of}"), default=0), min(upper, default=None)

    @property
    def required(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.each("required"))))

    def declared(self, key: str) -> list[Schema]:
        return [properties[key] for properties in self.each("properties") if key in properties]


class Document:
    """A whole schema. `spend` is told of all work, and may raise to stop it."""

    def __init__(self, root: Schema, strict: bool, spend: Callable[[int], None]):
        self.root, self._strict, self._spend = root, strict, spend
        self._places: dict[str, Schema] = {"": root}  # By `$id`, or `$id#anchor`.
        self._bases: dict[int, str] = {}  # What each subschema's reference is relative to.
        # By a subschema's id. Each keeps the subschema too, so that the id stays its own.
        self._tidied: dict[int, tuple[Schema, dict[str, Any]]] = {}
        self._unions: set[int] = set()  # Each `oneOf` that has been looked at.
        self._index(root, "")

    def cannot(self, why: str) -> None:
        """What cannot be enforced raises if `strict`. Otherwise the caller goes on without it."""
        require(not self._strict, why)

    def branches(self, schemas: Sequence[Schema]) -> list[Branch]:
        """A value fits all of `schemas` if it fits one of these."""
        return self._meet([Branch()], schemas)

    def _index(self, node: Any, base: str) -> None:
        if isinstance(node, list):
            for child in node:
                self._index(child, base)
        elif isinstance(node, dict):
            if isinstance(name := node.get("$id"), str):
                url = urllib.parse.urljoin(base, name).removesuffix("#")
                self._places[url], base = node, url.partition("#")[0]
            if isinstance(anchor := node.get("$anchor"), str):
                self._places[f"{base}#{anchor}"] = node
            self._bases[id(node)] = base
            for key, child in node.items():
                if key in _BY_NAME and isinstance(child, dict):
                    self._index(list(child.values()), base)
                elif key not in _DATA:
                    self._index(child, base)

    def _target(self, reference: str, base: str) -> Schema:
        name, _, fragment = reference.partition("#")
        url = urllib.parse.urljoin(base, name)
        if fragment and not fragment.startswith("/"):
            url, fragment = f"{url}#{fragment}", ""
        target = self._places.get(url)
        for step in urllib.parse.unquote(fragment).split("/")[1:]:
            if isinstance(target, list):
                target = {str(i): x for i, x in enumerate(target)}
            step = step.replace("~1", "/").replace("~0", "~")
            target = target.get(step) if isinstance(target, dict) else None
        if target is None:
            self.cannot(f"{reference:.60} is nowhere in it")
        return True if target is None else target

    def _tidy(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Its usable keywords. What `$ref` points at joins `allOf`, and constants become `enum`."""
        self._spend(len(schema) // 16)
        part = {}
        for key, value in schema.items():
            if key in _COUNTS and type(value) is float and value.is_integer():
                value = int(value)
            if key in _UNSUPPORTED and value not in _UNSUPPORTED[key]:
                self.cannot(f"{key} is not supported")
            elif type(value) not in _FORMS.get(key, (type(value),)) or (
                (key in _COUNTS and value < 0)
                or (key == "required" and not all(isinstance(x, str) for x in value))
            ):
                self.cannot(f"{key} cannot be {value!r:.40}")
            else:
                part[key] = value
        names = part.get("type", [])
        for name in names if isinstance(names, list) else [names]:
            if not (isinstance(name, str) and name in _TYPES):
                raise NotASchema(f"there is no type {name!r:.40}")
        also = part["allOf"] = list(part.get("allOf", ()))
        if "$ref" in part:
            also.append(self._target(part["$ref"], self._bases.get(id(schema), "")))
        if "const" in part:
            also.append({"enum": [part["const"]]})
        for key in ("anyOf", "oneOf"):
            # A list of titled constants is one branch, however long it is.
            choices = part.get(key, ())
            if choices and all(type(x) is dict and x.keys() - _NOTES == {"const"} for x in choices):
                texts = {x["const"] for x in choices if isinstance(x["const"], str)}
                if key == "anyOf" or len(texts) == len(choices):
                    also.append({"enum": [x["const"] for x in part.pop(key)]})
        return part

    def _meet(self, branches: list[Branch], schemas: Iterable[Schema]) -> list[Branch]:
        for schema in schemas:
            branches = _limited(x for branch in branches for x in self._narrow(branch, schema))
        return branches

    def _narrow(self, branch: Branch, schema: Schema) -> list[Branch]:
        """What is left of `branch` where `schema` holds too."""
        self._spend(1)
        if not isinstance(schema, dict | bool):
            raise NotASchema(f"a schema is an object, not {schema!r:.40}")
        if schema is False:
            return []
        if schema is True or id(schema) in branch.read:
            return [branch]
        if id(schema) not in self._tidied:
            self._tidied[id(schema)] = schema, self._tidy(schema)
        part, types, constants = self._tidied[id(schema)][1], branch.types, branch.constants
        if "type" in part:
            names = part["type"] if isinstance(part["type"], list) else [part["type"]]
            types &= {*names, "integer"} if "number" in names else {*names}
        if "enum" in part:
            self._spend(len(part["enum"]) * (1 + len(constants or ()) // 64) // 16)
            own = [(type_of(x), x) for x in part["enum"]]
            constants = tuple(x for x in own if constants is None or x in constants)
        if constants is not None:
            types &= {kind for kind, _ in constants}
        if not types:
            return []
        narrowed = Branch((*branch.parts, part), types, constants, branch.read | {id(schema)})
        branches = self._meet([narrowed], part["allOf"])
        for key in ("anyOf", "oneOf"):
            if key in part:
                before = branches
                branches = _limited(x for each in part[key] for x in self._meet(before, [each]))
        if "oneOf" in part and self._strict and id(part) not in self._unions:
            self._unions.add(id(part))
            shared = {key: part[key] for key in ("type", "required") if key in part}
            for pair in itertools.combinations(part["oneOf"], 2):
                if not self._is_empty([*pair, shared]):
                    self.cannot("a value might fit two branches of its oneOf, so use anyOf")
        return branches

    def _is_empty(self, schemas: Sequence[Schema], depth: int = 2) -> bool:
        """Whether types, constants or required properties show that no value fits them all."""

        def lacks(branch: Branch, key: str) -> bool:
            is_banned = any(
                part.get("additionalProperties") is False
                and key not in part.get("properties", ())
                and "patternProperties" not in part
                for part in branch.parts
            )
            return is_banned or self._is_empty(branch.declared(key), depth - 1)

        return all(
            depth and x.types == {"object"} and any(lacks(x, key) for key in x.required)
            for x in self.branches(schemas)
        )


def _limited(branches: Iterable[Branch]) -> list[Branch]:
    found = list(itertools.islice(branches, MOST_BRANCHES + 1))
    require(len(found) <= MOST_BRANCHES, f"a value has over {MOST_BRANCHES} alternatives")
    return found
