"""What a reply's text is held to: OpenAI's `response_format`, or vLLM's `structured_outputs`."""

import re

from llguidance import gbnf_to_lark

from k3jax.errors import UserError, require
from k3jax.text.constrained.lark import MOST_DEPTH, Rules, literal, naming
from k3jax.text.constrained.patterns import is_balanced, whole_match
from k3jax.text.constrained.schemas import Schema
from k3jax.text.constrained.values import ANY_SPACE, ONE_LINE, Values
from k3jax.text.grammar import Grammar
from k3jax.text.messages import Message
from k3jax.text.vocabulary import Vocabulary

# Whatever can take llguidance one level deeper: a rule's definition, a bracket or a negation.
_NESTING = re.compile(r"[:(\[{~]")


def content_rule(
    rules: Rules, response_format: Message | None, structured: Message | None, written: str
) -> str | None:
    """None if any text will do. `written` is what a partial message holds of it."""
    # JSON is on one line, unless a partial message has begun it otherwise.
    space = ANY_SPACE if re.search("[\n\t]|  ", written) else ONE_LINE
    kind = (response_format or {}).get("type")
    if response_format is None or kind not in ("json_object", "json_schema"):
        return None if structured is None else _structured(rules, structured, space)
    require(structured is None, "Give response_format or structured_outputs, not both.")
    described = response_format.get("json_schema") if kind == "json_schema" else None
    # Without `strict`, only an object is promised.
    is_strict = described and described.get("strict") is not False
    schema = described["schema"] if described and is_strict else {"type": "object"}
    return _json(rules, schema, space, "the response's format")


def text_grammar(vocabulary: Vocabulary, structured: Message) -> Grammar:
    """For a completion, which has no markup around its text."""
    rules = Rules(vocabulary)
    return Grammar(rules.grammar(_structured(rules, structured, ONE_LINE)))


def _json(rules: Rules, schema: Schema, space: str, field: str) -> str:
    with naming(lambda: field):
        if not (lark := Values(rules, schema, True, space).value([schema])):
            raise UserError("no value fits it")
    return lark


def _structured(rules: Rules, structured: Message, space: str) -> str:
    match structured:
        case {"json": schema}:
            return _json(rules, schema, space, "structured_outputs")
        case {"json_object": True}:
            return _json(rules, {"type": "object"}, space, "structured_outputs")
        case {"choice": choices}:
            rules.spend(len(choices))
            return _checked(rules, "choice", " | ".join(map(literal, choices)), is_lexeme=True)
        case {"regex": pattern}:
            text = pattern.encode(errors="backslashreplace").decode()
            require(
                text == pattern and is_balanced(pattern),
                "structured_outputs.regex has an unmatched bracket, or half of a surrogate pair.",
            )
            lexeme = whole_match(f"^(?:{pattern})$")
            require(lexeme, "structured_outputs.regex has a ^ or $ inside it; take that out.")
            return _checked(rules, "regex", lexeme or "", is_lexeme=True)
        case {"grammar": source}:
            return _checked(rules, "grammar", f"%lark {{\n{_as_lark(source)}\n}}", is_lexeme=False)
    raise UserError("structured_outputs needs one of json, json_object, choice, regex and grammar.")


def _as_lark(source: str) -> str:
    """From Lark or GBNF. The limit is there because too deep a grammar would end the process."""

    def checked(text: str) -> str:
        require(
            len(_NESTING.findall(text)) <= MOST_DEPTH,
            f"structured_outputs.grammar has over {MOST_DEPTH} rules and brackets; simplify it.",
        )
        return text

    if gbnf_to_lark.is_lark_syntax(checked(source)):
        return source
    try:
        lark = gbnf_to_lark.gbnf_to_lark(source)
    except Exception as error:  # It raises plain exceptions.
        raise UserError(
            f"structured_outputs.grammar is neither Lark nor valid GBNF ({error!s:.200}); mend it."
        ) from None
    return checked(lark)


def _checked(rules: Rules, key: str, body: str, is_lexeme: bool) -> str:
    fault = rules.fault_in(body, is_lexeme)
    require(not fault, f"structured_outputs.{key} cannot be enforced ({fault}); mend it.")
    return rules.named(body, is_lexeme)
