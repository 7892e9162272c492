"""Lark for a call's arguments as XTML spells them: a tag for each, and strings with no quotes."""

from k3jax.text import xtml
from k3jax.text.constrained.lark import Rules, literal
from k3jax.text.constrained.members import members_rule
from k3jax.text.constrained.patterns import whole_match
from k3jax.text.constrained.schemas import Branch, Schema
from k3jax.text.constrained.values import Values
from k3jax.text.messages import Segment

_KEY_CHARACTER = '(?:[^"&]|&amp;|&quot;)'


def _escaped(key: str) -> str:
    return key.replace("&", "&amp;").replace('"', "&quot;")


class XtmlArguments:
    """`name` is a parameter's while it is being read, or if no value fits it, for errors."""

    def __init__(self, rules: Rules, values: Values):
        self._rules, self._values = rules, values
        self.name = ""
        tag = xtml.opening("argument", {"key": "KEY", "type": "TYPE"})
        key, kind = (next(i for i, x in enumerate(tag) if x.text == y) for y in ("KEY", "TYPE"))
        self._before_key, self._after_key = rules.ids(tag[:key]), rules.ids(tag[key + 1 : kind])
        self._after_type, self._closing = rules.ids(tag[kind + 1 :]), rules.closing("argument")

    def rule(self) -> str | None:
        """None if no object fits the schema."""
        document, choices = self._values.document, []
        for branch in document.branches([document.root]):
            for each in self._values.containers(branch, "object"):
                members = self._values.members(each, self._argument, _escaped, _KEY_CHARACTER)
                if members is not None:
                    self.name = ""
                    bounds, closing = each.bounds("Properties"), self._closing
                    choices.append(members_rule(self._rules, members, bounds, closing, closing))
        return " | ".join(filter(None, choices)) or None

    def _argument(self, keys: str, schemas: list[Schema]) -> str | None:
        """All but its closing tag. The key is text, not ids, since llguidance would hold an
        undeclared key to the declared one whose first id it shares."""
        rules, self.name = self._rules, keys[1:-1] if keys.startswith('"') else ""
        by_type: dict[str, dict[str, None]] = {}
        for branch in self._values.document.branches(schemas):
            for kind, lark in self._values.spellings(branch):
                if kind == "string":
                    # The parser reads any other type as JSON, which serves if there is no raw form.
                    raw = self._raw_text(branch)
                    kind, lark = ("string", raw) if raw else ("object", lark)
                by_type.setdefault("number" if kind == "integer" else kind, {})[lark] = None
        if not by_type:
            return None
        ways = (
            f"{rules.ids([Segment(kind)])} {self._after_type} ({' | '.join(larks)})"
            for kind, larks in by_type.items()
        )
        value = rules.named(f"{self._after_key} ({' | '.join(ways)})")
        return f"{self._before_key} {rules.named(keys, is_lexeme=True)} {value}"

    def _raw_text(self, branch: Branch) -> str | None:
        if branch.constants is not None:
            choices = " | ".join(map(literal, self._values.constants(branch, "string")))
            return self._rules.named(choices, is_lexeme=True)
        least, most = branch.bounds("Length")
        terms = [f"/(?s:.{{{least},{'' if most is None else most}}})/"]
        for pattern in branch.each("pattern"):
            if not (lexeme := whole_match(pattern)):
                return None
            if fault := self._rules.fault_in(lexeme, is_lexeme=True):
                self._values.document.cannot(fault)
            else:
                terms.append(lexeme)
        return self._rules.named(" & ".join(terms), is_lexeme=True)
