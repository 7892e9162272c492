"""A checkpoint's own Jinja chat template, such as Kimi Linear's, run in Jinja's sandbox.

A template returns one string, in which its control tokens and the users' text are mixed. So
whatever in that text could be read as a control token, or as part of one, is first broken by a
secret mark. The marks are taken out once the template's own tokens have been found.
"""

import datetime
import itertools
import json
import re
import secrets
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from k3jax.errors import UserError, require
from k3jax.text.messages import Message, Segment, is_trained

# transformers' own tag, which only marks the assistant's words.
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts the keys, which templates do not expect."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class Template:
    """`specials` spell the control tokens. `variables` are such as `bos_token`."""

    def __init__(self, source: str, specials: Iterable[str], variables: dict[str, str]):
        spellings = sorted(specials, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings))})")
        self._all = "\0".join(spellings)
        self._starts = tuple({x[:n] for x in spellings for n in range(1, len(x))})
        self._ends = tuple({x[n:] for x in spellings for n in range(1, len(x))})
        self._mark = str(10**30 + secrets.randbelow(10**30))  # Digits pass through every filter.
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

    def render(
        self, messages: Sequence[Message], tools: Sequence[Message] | None = None, **options: Any
    ) -> list[Segment]:
        """`options` become the template's variables."""
        return self._segments(self._whole(messages, tools, options), trained=False)

    def render_for_training(
        self, messages: Sequence[Message], tools: Sequence[Message] | None = None, **options: Any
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
        if any(message.get("tools") for message in messages):
            bare = [message | {"tools": None} for message in messages]
            require(
                text != self._text(bare, tools, options),
                "This model's chat template ignores tools in a message; pass them all as tools.",
            )
        return text

    def _text(self, messages: Sequence[Message], tools: Any, options: dict[str, Any]) -> str:
        # Templates loop over a content that is not a string.
        filled = [message | {"content": message.get("content") or ""} for message in messages]
        variables = {"add_generation_prompt": True, **self._disarmed(options, is_text=False)}
        variables |= self._disarmed({"messages": filled, "tools": tools})
        try:
            return self._template.render(variables)
        except Exception as error:  # Someone else's program, which can fail in any way.
            cause = str(error).replace(self._mark, "")
            raise UserError(f"The chat template refused these messages: {cause}") from None

    def _disarmed(self, value: Any, is_text: bool = True) -> Any:
        """Keys, roles and options must stay as they are, unless they spell a whole token."""
        if isinstance(value, dict):
            return {
                self._disarmed(k, False): self._disarmed(v, is_text and k not in ("role", "type"))
                for k, v in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._disarmed(item, is_text) for item in value]
        if not isinstance(value, str) or not value.strip():
            return value
        text = self._special.sub(lambda found: found[0][0] + self._mark + found[0][1:], value)
        core = marked = text.strip()
        # The rest of a token could come from the template, or from the next part of a message.
        if core.endswith(self._starts):
            marked += self._mark
        if is_text and (core.startswith(self._ends) or core in self._all):
            marked = self._mark + marked
        return text.replace(core, marked, 1)

    def _segments(self, text: str, trained: bool) -> list[Segment]:
        pieces = enumerate(self._special.split(text))
        return [Segment(x.replace(self._mark, ""), i % 2 == 1, trained) for i, x in pieces if x]
