"""Lark for the JSON values that fit a schema. llguidance writes numbers' ranges and patterns."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from k3jax.text.constrained.lark import Rules, literal
from k3jax.text.constrained.members import Members, members_rule
from k3jax.text.constrained.patterns import whole_match
from k3jax.text.constrained.schemas import Branch, Document, NotASchema, Schema

# The space between tokens has a bound, or a model could pad for ever.
ONE_LINE, ANY_SPACE = " ?", r"[ \n\t]{0,24}"
MOST_KEY_PATTERNS = 4  # Each subset of an object's patternProperties needs a rule.
# One spelling for each character, as Python's `json` has it, so no key can pose as another.
_CHARACTER = r'(?:[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00(?:0[0-7bef]|1[0-9a-f]))'
_RANGE = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LIMITS = {
    "string": ("minLength", "maxLength", "pattern"),
    "number": (*_RANGE, "multipleOf"),
    "integer": (*_RANGE, "multipleOf"),
}

# From a lexeme for keys, and the schemas that their values fit, to Lark for such a member.
type WriteMember = Callable[[str, list[Schema]], str | None]


def _json_rule(kind: str, limits: list[Schema]) -> str:
    options = {"whitespace_flexible": False}
    return "%json " + json.dumps({"allOf": [{"type": kind}, *limits], "x-guidance": options})


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class Values:
    """For one schema and its parts. A method returns None where no value fits."""

    def __init__(self, rules: Rules, root: Schema, strict: bool, space: str):
        self.document = Document(root, strict, rules.spend)
        self._rules, self._space = rules, space
        self._comma = self._lexeme(f"/{space},{space}/")
        # By the ids of the schemas, which are kept so that no others can take those ids.
        self._known: dict[frozenset[int], tuple[str | None, Sequence[Schema]]] = {}

    def value(self, schemas: Sequence[Schema]) -> str | None:
        """The name of a rule for what fits all of these."""
        key = frozenset(id(x) for x in schemas if x is not True and x != {})
        if not key and self._space in self._rules.any_value:
            return self._rules.any_value[self._space]
        if key not in self._known:
            name = self._rules.new_name()
            self._known[key] = name, schemas  # Before it is defined, since it may refer to itself.
            if not key:
                self._rules.any_value[self._space] = name
            try:
                branches = self.document.branches(schemas)
            except NotASchema as error:
                self.document.cannot(str(error))
                branches = [Branch()]
            choices = dict.fromkeys(lark for x in branches for _, lark in self.spellings(x))
            # With no choice, whatever refers to it already gets a rule that never ends.
            self._rules.define(name, list(choices) or [f'"{{" {name}'])
            self._known[key] = name if choices else None, schemas
        return self._known[key][0]

    def spellings(self, branch: Branch) -> Iterator[tuple[str, str]]:
        """Each type that fits, with Lark for its values."""
        for kind in sorted(branch.types):
            if kind in ("object", "array"):
                write = self._object if kind == "object" else self._array
                larks = [write(x) for x in self.containers(branch, kind)]
            elif branch.constants is not None:
                texts = (json.dumps(x, ensure_ascii=False) for x in self.constants(branch, kind))
                choices = " | ".join(map(literal, texts))
                larks = [choices and self._lexeme(choices)]
            elif kind == "integer" and "number" in branch.types:
                continue
            else:
                larks = [self.scalar(branch, kind)]
            yield from ((kind, lark) for lark in larks if lark)

    def containers(self, branch: Branch, kind: str) -> list[Branch]:
        """A constant object or array becomes a schema, so that it too has every spelling."""

        def fitting_only(value: Any) -> Schema:
            if kind == "array":
                items = [{"const": x} for x in value]
                return {"prefixItems": items, "minItems": len(items), "items": False}
            properties = {key: {"const": x} for key, x in value.items()}
            return {"properties": properties, "required": [*value], "additionalProperties": False}

        if kind not in branch.types:
            return []
        if branch.constants is None:
            return [branch]
        values = (value for own, value in branch.constants if own == kind)
        return [Branch((*branch.parts, fitting_only(value))) for value in values]

    def constants(self, branch: Branch, kind: str) -> list[Any]:
        """The branch's constants of one scalar type, less those that its other keywords ban."""
        limits = self._limits(branch, kind)
        values = [value for own, value in branch.constants or () if own == kind]
        if kind == "integer":  # To JSON Schema, 1 and 1.0 are the same.
            values = [*map(int, values), *(x for x in values if isinstance(x, float))]
        return [x for x in values if not limits or self._fits(x, kind, limits)]

    def scalar(self, branch: Branch, kind: str) -> str | None:
        if kind in ("boolean", "null"):
            return self._lexeme('"true" | "false"' if kind == "boolean" else '"null"')
        limits = self._limits(branch, kind)
        # To JSON Schema a format is only a note, so an unknown one is no fault.
        formats = [{"format": x} for x in branch.each("format") if kind == "string"]
        limits += [x for x in formats if not self._rules.fault_in(_json_rule(kind, [x]))]
        if kind == "string" and not any(x.keys() & {"pattern", "format"} for x in limits):
            least, most = branch.bounds("Length")
            if most is not None and most < least:
                return None
            return self._lexeme(f'/"{_CHARACTER}{{{least},{"" if most is None else most}}}"/')
        if fault := self._rules.fault_in(_json_rule(kind, limits)):
            if fault.startswith("Unsatisfiable"):
                return None
            self.document.cannot(fault)
            limits = []
        return self._rules.named(_json_rule(kind, limits))

    def members(
        self, branch: Branch, write: WriteMember, escape: Callable[[str], str], character: str
    ) -> Members | None:
        """`escape` spells a key, and `character` is a regex for one character of that spelling."""
        patterns = self._key_patterns(branch)
        keys = dict.fromkeys(itertools.chain(*branch.each("properties"), branch.required))
        needed, declared = set(branch.required), [literal(escape(key)) for key in keys]

        def schemas(key: str | None, matched: Sequence[str]) -> list[Schema]:
            found = []
            for part in branch.parts:
                own = [x for p, x in part.get("patternProperties", {}).items() if p in matched]
                own += [part["properties"][key]] if key in part.get("properties", ()) else []
                is_known = part.get("patternProperties", {}).keys() <= patterns.keys()
                found += own or [part.get("additionalProperties", True) if is_known else True]
            return found

        members = Members({}, {}, [])
        for key, spelt in zip(keys, declared, strict=True):
            self._rules.spend(1)
            matched = [x for x in patterns if self._fits(key, "string", [{"pattern": x}])]
            if lark := write(spelt, schemas(key, matched)):
                (members.required if key in needed else members.optional)[key] = lark
            elif key in needed:
                return None
        for size in range(len(patterns) + 1):
            for chosen in itertools.combinations(patterns, size):
                # A pattern is matched against the spelling, so no escape may be in that.
                terms = [r'/[^"&\\\x00-\x1f]*/' if patterns else f"/{character}*/"]
                terms += [x if p in chosen else f"~{x}" for p, x in patterns.items()]
                terms += [f"~({' | '.join(declared)})"] if declared else []
                if lark := write(f"({' & '.join(terms)})", schemas(None, chosen)):
                    members.extra.append(lark)
        return members

    def _key_patterns(self, branch: Branch) -> dict[str, str]:
        """Each of the branch's patternProperties, with a lexeme for the keys that it matches."""
        patterns = dict.fromkeys(itertools.chain(*branch.each("patternProperties")), "")
        if len(patterns) > MOST_KEY_PATTERNS:
            self.document.cannot(f"an object has over {MOST_KEY_PATTERNS} patternProperties")
            return {}
        for pattern in patterns:
            patterns[pattern] = lexeme = whole_match(pattern) or ""
            if not lexeme or self._rules.fault_in(lexeme, is_lexeme=True):
                self.document.cannot(f"the pattern {pattern:.60} is not supported")
                return {}
        return patterns

    def _object(self, branch: Branch) -> str | None:
        def member(keys: str, schemas: list[Schema]) -> str | None:
            value, space = self.value(schemas), self._space
            return value and f"{self._lexeme(rf'"\"" {keys} /"{space}:{space}/')} {value}"

        members = self.members(branch, member, _escaped, _CHARACTER)
        if members is None:
            return None
        inside = members_rule(self._rules, members, branch.bounds("Properties"), self._comma)
        return inside and self._between("{", inside, "}")

    def _array(self, branch: Branch) -> str | None:
        lists = []  # For each part, the schemas of the first items, and then that of all others.
        for part in branch.parts:
            if isinstance(items := part.get("items", True), list):  # As before the 2020 draft.
                lists.append([*items, part.get("additionalItems", True)])
            else:
                lists.append([*part.get("prefixItems", ()), items])
        least, most = branch.bounds("Items")
        larks: list[str] = []
        for place in range(max(map(len, lists), default=1)):
            self._rules.spend(1)
            item = self.value([x[min(place, len(x) - 1)] for x in lists]) if place != most else None
            if not item:
                most = place
                break
            larks.append(item)
        if most is not None and most < least:
            return None
        if not larks:
            return self._between("[", '""', "]")
        # From the end: the last rule serves for all further items.
        fewest, further = max(least - len(larks), 0), "" if most is None else most - len(larks)
        again = self._rules.named(f"{self._comma} {larks[-1]}")
        rest = f"{again}{{{fewest},{further}}}" if further != 0 else ""
        for place, item in reversed(list(enumerate(larks))):
            rest = f"{self._comma if place else ''} {item} {rest}"
            if place >= least:
                rest = f"{self._rules.named(rest)}?"
        return self._between("[", rest, "]")

    def _between(self, left: str, inside: str, right: str) -> str:
        opening, closing = f"/\\{left}{self._space}/", f"/{self._space}\\{right}/"
        return self._rules.named(f"{self._lexeme(opening)} {inside} {self._lexeme(closing)}")

    def _lexeme(self, body: str) -> str:
        return self._rules.named(body, is_lexeme=True)

    def _limits(self, branch: Branch, kind: str) -> list[Schema]:
        """Without bounds that llguidance refuses, and that ask only that a number fit 64 bits."""

        def is_vast(key: str, value: Any) -> bool:
            return key in _RANGE and type(value) in (int, float) and abs(value) >= 2**53

        keys = _LIMITS.get(kind, ())
        found = ({k: x[k] for k in keys if k in x and not is_vast(k, x[k])} for x in branch.parts)
        return [x for x in found if x]

    def _fits(self, value: Any, kind: str, limits: list[Schema]) -> bool:
        fault = self._rules.fault_in(_json_rule(kind, [{"const": value}, *limits]))
        if fault and not fault.startswith("Unsatisfiable"):
            self.document.cannot(fault)
            return True
        return not fault
