"""A tool call's arguments as XTML has them: a key, a JSON type and a text for each."""

import json
import re
from typing import Any, NamedTuple

from k3jax.errors import require

_SPACE = "[ \t\n\r]*"
_START, _COLON, _NEXT = (re.compile(f"{_SPACE}({x}){_SPACE}") for x in (r"\{", ":", "[,}]"))
_TYPES = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
# Only a string's value is used, and Python refuses to read a very long integer.
_LENIENT = json.JSONDecoder(strict=False, parse_int=len)


class Argument(NamedTuple):
    key: str
    type: str
    text: str


def split_arguments(arguments: Any) -> list[Argument] | None:
    """None for a string that does not begin with a JSON object."""
    if arguments is None or arguments == "":
        return []
    if isinstance(arguments, str):
        try:
            return _split_source(arguments)
        except (ValueError, RecursionError):
            return None
    require(
        isinstance(arguments, dict),
        f"a call's arguments must be an object or a string of JSON, not {arguments!r:.60}.",
    )
    return [
        _argument(str(key), value, json.dumps(value, ensure_ascii=False))
        for key, value in arguments.items()
    ]


def _argument(key: str, value: Any, source: str) -> Argument:
    kind = _TYPES.get(source[0], "number")
    return Argument(key, kind, value if kind == "string" else source)


def _split_source(source: str) -> list[Argument]:
    """Walks the top level itself, to keep each value's own spelling and every repeated key."""

    def expect(pattern: re.Pattern[str], at: int) -> re.Match[str]:
        if match := pattern.match(source, at):
            return match
        raise ValueError

    found: list[Argument] = []
    mark = expect(_START, 0)
    if source.startswith("}", mark.end()):
        return found
    while mark[1] != "}":
        key, at = _LENIENT.raw_decode(source, mark.end())
        if not isinstance(key, str):
            raise ValueError
        start = expect(_COLON, at).end()
        value, end = _LENIENT.raw_decode(source, start)
        found.append(_argument(key, value, source[start:end]))
        mark = expect(_NEXT, end)
    return found


def as_json(text: str) -> str:
    """The text itself if it is valid JSON, and otherwise a JSON string of it."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        json.loads(text, parse_int=len, parse_constant=refuse)
    except (ValueError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
    return text
