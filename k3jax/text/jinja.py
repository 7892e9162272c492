"""A checkpoint's own Jinja chat template, such as Kimi Linear's, run in Jinja's sandbox.

A template returns one string, in which its control tokens and the users' text are mixed. So a
secret mark is put before each control token in its source, and only a marked one counts. The
messages go in untouched, and nothing that the template makes of them can have the mark.
"""

import datetime
import itertools
import json
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from k3jax.errors import UserError, require
from k3jax.text.messages import Message, Segment, function_of, is_trained

# transformers' own tag, which only marks the assistant's words.
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts the keys, which templates do not expect."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _with_kimi_ids(messages: Iterable[Message]) -> Iterator[Message]:
    """Kimi's format shows a tool's name only in the call's id, which is `functions.NAME:N`."""
    numbers, renamed = itertools.count(), {}
    for message in messages:
        calls = []
        for call in message.get("tool_calls") or ():
            lead, old = f"functions.{function_of(call)['name']}:", str(call.get("id"))
            new = f"{lead}{next(numbers)}"
            renamed[old] = old if old.startswith(lead) else new
            calls.append(call | {"id": renamed[old], "function": function_of(call)})
        if answered := renamed.get(str(message.get("tool_call_id", ""))):
            message = message | {"tool_call_id": answered}
        yield message | {"tool_calls": calls} if calls else message


class Template:
    """`specials` spell the control tokens. `variables` are such as `bos_token`."""

    def __init__(self, source: str, specials: Iterable[str], variables: dict[str, str]):
        spellings = sorted(specials, key=len, reverse=True)
        whole = "|".join(map(re.escape, spellings))
        # A template may also begin a token and fill in the rest, as in `<|im_{{ role }}|>`.
        starts = "|".join({re.escape(x[:n]) for x in spellings for n in range(2, len(x))})
        own = re.compile(f"{whole}|(?:{starts})(?=[{{%'\"])")
        self._mark = str(10**30 + secrets.randbelow(10**30))  # Digits pass through every filter.
        self._special = re.compile(f"{self._mark}({whole})")
        self._names_calls_by_id = "<|tool_call_argument_begin|>" in source

        def marked(text: str) -> str:
            return own.sub(lambda token: self._mark + token[0], text)

        source, variables = marked(source), {k: marked(x) for k, x in variables.items()}
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        helpers = {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.datetime.now().strftime(pattern),
        }
        source = _GENERATION.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)
        try:
            self._template = environment.from_string(source, variables | helpers)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}); "
                "download it again."
            ) from None

    def render(self, messages: Sequence[Message], tools: Any, /, **options: Any) -> list[Segment]:
        """`options` become the template's variables."""
        return self._segments(self._whole(messages, tools, options), trained=False)

    def render_for_training(
        self, messages: Sequence[Message], tools: Any, /, **options: Any
    ) -> list[Segment]:
        """The model writes what an assistant message adds to the prompt that asks for it."""

        def text(count: int, prompted: bool) -> str:
            return self._text(
                messages[:count], tools, options | {"add_generation_prompt": prompted}
            )

        whole, cuts = self._whole(messages, tools, options), [0]
        for place in (i for i, message in enumerate(messages) if is_trained(message)):
            prompt, answered = text(place, True), text(place + 1, False)
            require(
                whole.startswith(answered) and answered.startswith(prompt),
                f"The chat template rewrites earlier text at messages[{place}], so the assistant's "
                "tokens are not known; make each answer the end of a conversation of its own, and "
                'give the earlier ones "weight": 0.',
            )
            cuts += [len(prompt), len(answered)]
        spans = enumerate(itertools.pairwise([*cuts, len(whole)]))
        return [x for i, (a, b) in spans for x in self._segments(whole[a:b], trained=i % 2 == 1)]

    def _whole(self, messages: Sequence[Message], tools: Any, options: dict[str, Any]) -> str:
        text = self._text(messages, tools, options)
        require(
            not tools or text != self._text(messages, None, options),
            "This model's chat template ignores tools; describe them in a system message instead.",
        )
        if any(message.get("tools") for message in messages):
            bare = [message | {"tools": None} for message in messages]
            require(
                text != self._text(bare, tools, options),
                "This model's chat template ignores tools in a message; pass them all as tools.",
            )
        return text

    def _text(self, messages: Sequence[Message], tools: Any, options: dict[str, Any]) -> str:
        # A null would be printed as "None", or looped over.
        filled = [message | {"content": message.get("content") or ""} for message in messages]
        filled = list(_with_kimi_ids(filled)) if self._names_calls_by_id else filled
        variables = {"add_generation_prompt": True, **options, "messages": filled, "tools": tools}
        try:
            return self._template.render(variables)
        except Exception as error:  # Someone else's program, which can fail in any way.
            cause = str(error).replace(self._mark, "")
            raise UserError(f"The chat template refused these messages: {cause}") from None

    def _segments(self, text: str, trained: bool) -> list[Segment]:
        pieces = enumerate(self._special.split(text))
        return [Segment(x.replace(self._mark, ""), i % 2 == 1, trained) for i, x in pieces if x]
