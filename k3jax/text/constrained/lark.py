"""Collects the rules of a grammar in llguidance's Lark, and keeps count of what they cost."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence

from llguidance import LLMatcher, LLParserLimits

from k3jax.errors import UserError, require
from k3jax.text import xtml
from k3jax.text.messages import Segment
from k3jax.text.vocabulary import Vocabulary

# The parser has an item for each key that may come next, in each branch of a union.
LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=20_000)
MOST_BYTES = 2**22  # Of a grammar, which can be far larger than its schemas.
MOST_STEPS = 50_000  # A step is a visit to one subschema, or to one value of an enum.
MOST_CHECKS = 1024  # Distinct patterns and ranges. llguidance takes up to milliseconds for each.
MOST_DEPTH = 500  # Of rules in rules. llguidance overflows its stack at about 1,700.
_TOO_COSTLY = "the request's schemas have over {:,} {}"


def hint_id(vocabulary: Vocabulary) -> int:
    """An id past the vocabulary, which no model writes. Where an object lacks a required key, the
    grammar takes this id, and then only such a key. That is how `Endings` finds one."""
    return max(vocabulary.special_ids.values()) + 1


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def cause_of(error: str) -> str:
    """llguidance's message, without the places and lines of a grammar that the user never saw."""
    if "symbols.len()" in error:
        return "the request's schemas are too large in all"
    if "NoExtensionBias" in error:
        return "no text can go on to fit it"
    lines = (line.strip() for line in error.splitlines() if not re.match(r"\s*\d*\s*[|^]", line))
    text = re.sub(
        r"at \d+\(\d+\): |failed to compile JSON schema: |<non-verbose/>", "", " ".join(lines)
    )
    return text.strip()[:300]


@contextlib.contextmanager
def naming(what: Callable[[], str]) -> Iterator[None]:
    """Says in an error whose schema it was."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise UserError(
            f"The schema of {what()} cannot be enforced ({cause}); mend or simplify it."
        ) from None


class Rules:
    """One request's. Past any limit above, its methods raise UserError."""

    def __init__(self, vocabulary: Vocabulary):
        self._vocabulary, self._size, self._steps, self._count = vocabulary, 0, 0, 0
        self._names: dict[tuple[str, bool], str] = {}
        self._faults: dict[str, str] = {}
        self._lines: dict[str, str] = {}
        self._uses: dict[str, list[str]] = {}
        self.any_value: dict[str, str] = {}  # The rule for any JSON, by its spacing.
        self.hint = f"<[{hint_id(vocabulary)}]>"

    def spend(self, steps: int = 1) -> None:
        self._steps += steps
        require(self._steps <= MOST_STEPS, _TOO_COSTLY.format(MOST_STEPS, "parts, once expanded"))

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, choices: Sequence[str]) -> None:
        body, bare = "\n  | ".join(choices), name.removesuffix("::_")
        self._lines[bare] = f"{name} : {body}"
        is_leaf = name.startswith("T") or body.startswith(("%json", "%lark"))
        self._uses[bare] = [] if is_leaf else re.findall(r"\b[rT]\d+", body)
        self._size += len(body.encode())
        require(self._size <= MOST_BYTES, _TOO_COSTLY.format(MOST_BYTES, "bytes of grammar"))

    def named(self, body: str, is_lexeme: bool = False) -> str:
        if (body, is_lexeme) not in self._names:
            name = self._names[body, is_lexeme] = self.new_name("T" if is_lexeme else "r")
            self.define(name, [body])
        return self._names[body, is_lexeme]

    def grammar(self, start: str) -> str:
        """`start`, and the rules that it leads to. They are walked as llguidance will walk them."""
        self.define("start", [start])
        lines, path = {}, [iter(["start"])]
        while path:
            require(len(path) <= MOST_DEPTH, "These schemas are nested too deeply to enforce.")
            if name := next((x for x in path[-1] if x not in lines), None):
                lines[name] = self._lines[name]
                path.append(iter(self._uses[name]))
            else:
                path.pop()
        return "\n".join(lines.values())

    def fault_in(self, body: str, is_lexeme: bool = False) -> str:
        """Why llguidance cannot enforce this, or nothing if it can."""
        grammar = f"start: T\nT: {body}" if is_lexeme else f"start: {body}"
        if grammar not in self._faults:
            require(
                len(self._faults) < MOST_CHECKS,
                _TOO_COSTLY.format(MOST_CHECKS, "patterns and ranges"),
            )
            is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
            self._faults[grammar] = cause_of(messages[0]) if is_error else ""
        return self._faults[grammar]

    def ids(self, segments: Sequence[Segment]) -> str:
        """Markup is given as ids, so that it is split just as it will be in the next prompt."""
        ids = (i for x in segments for i in self._vocabulary.encode(x.text, x.special))
        return self.named(" ".join(f"<[{i}]>" for i in ids))

    def opening(self, name: str, /, **attributes: str) -> str:
        return self.ids(xtml.opening(name, attributes))

    def closing(self, name: str) -> str:
        return self.ids(xtml.closing(name))

    def special(self, spelling: str) -> str:
        require(
            spelling in self._vocabulary.special_ids,
            f"This model's tokenizer has no {spelling}, so tool calls cannot be enforced.",
        )
        return self.ids([Segment(spelling, True)])
