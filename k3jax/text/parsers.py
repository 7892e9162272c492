"""The markup of the two models' replies. Only control ids are markup: their spellings are text."""

import json
import re

from k3jax.text.arguments import as_json
from k3jax.text.reply import ReplyParser
from k3jax.text.xtml import CLOSE, OPEN, SEP

_ATTRIBUTE = re.compile(r'\s(\w+)="([^"]*)"')


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class PlainParser(ReplyParser):
    """For text that has no markup. Control ids are dropped."""

    def _on_text(self, text: str) -> None:
        self._add_content(text)

    def _on_special(self, spelling: str) -> None:
        pass


class XtmlParser(ReplyParser):
    """Starts inside the channel that the prompt opened. It forgives missing tags."""

    _channel = "first"  # Then "response" or "tools".
    _tag: list[str] | None = None  # An unfinished tag: its marker, and then its text.
    _arguments: int | None = None  # How many the open call has had.
    _in_string = False  # A string argument is passed on as it comes.
    _value: list[str] | None = None  # Any other waits, since it may turn out not to be JSON.
    _is_raw = False  # The call's arguments are one `json` element, which is passed on as it is.

    @property
    def _is_thinking(self) -> bool:
        return self._thinking and self._channel == "first"

    @property
    def _is_reasoning(self) -> bool:
        return self._is_thinking and self._tag is None

    def _on_text(self, text: str) -> None:
        if self._tag is not None:
            self._tag.append(text)
        elif self._is_raw:
            self._add_arguments(text)
        elif self._in_string:
            self._add_arguments(_quoted(text)[1:-1])
        elif self._value is not None:
            self._value.append(text)
        elif self._is_thinking:
            self._add("reasoning_content", text)
        elif self._channel != "tools":
            self._add_content(text)

    def _on_special(self, spelling: str) -> None:
        if spelling in (OPEN, CLOSE):
            self._tag = [spelling]
        elif spelling == SEP and self._tag is not None:
            marker, text, self._tag = self._tag[0], "".join(self._tag[1:]), None
            name = (text.split(maxsplit=1) or [""])[0]
            if marker == CLOSE:
                self._on_closing(name)
            else:
                pairs = _ATTRIBUTE.findall(text)
                self._on_opening(
                    name, {k: v.replace("&quot;", '"').replace("&amp;", "&") for k, v in pairs}
                )

    def _on_opening(self, name: str, attributes: dict[str, str]) -> None:
        if name in ("response", "tools", "call"):
            self._end_call()
            self._channel = "response" if name == "response" else "tools"
        if name == "call" and attributes.get("tool"):
            self._begin_call(attributes["tool"])
            self._arguments = 0
        elif name == "json" and self._arguments == 0:
            self._is_raw, self._arguments = True, None
        elif name == "argument" and self._arguments is not None:
            self._end_argument()
            self._in_string = attributes.get("type", "string") == "string"
            self._value = None if self._in_string else []
            lead, key = ", " if self._arguments else "{", _quoted(attributes.get("key", ""))
            quote = '"' if self._in_string else ""
            self._add_arguments(f"{lead}{key}: {quote}")
            self._arguments += 1

    def _on_closing(self, name: str) -> None:
        if name == "argument":
            self._end_argument()
        elif name in ("call", "tools", "message") or (name == "json" and self._is_raw):
            self._end_call()
        if name == "message":
            self.done = True
        elif name in ("think", "response") and self._is_thinking:
            self._channel = "response"
            if name == "response":  # On long prompts, K3 may answer without leaving `think`.
                self._add_content("".join(self._texts["reasoning_content"]))
        elif name == self._channel == "tools":
            self._channel = "response"

    def _end_argument(self) -> None:
        if self._in_string:
            self._add_arguments('"')
        elif self._value is not None:
            self._add_arguments(as_json("".join(self._value)))
        self._in_string, self._value = False, None

    def _end_call(self) -> None:
        """Only a tag leads here, so a call that was cut off is never closed to look runnable."""
        if self._is_raw:
            self._is_raw, self._has_whole_call = False, True
        if self._arguments is not None:
            self._end_argument()
            self._add_arguments("}" if self._arguments else "{}")
            self._arguments, self._has_whole_call = None, True


class TemplateParser(ReplyParser):
    """For a model with its own template: plain text, and tool calls as Kimi Linear writes them."""

    _header: str | None = None  # Like `functions.NAME:0`, which is also the call's id.
    _in_call = False
    _in_section = False

    def _on_text(self, text: str) -> None:
        if self._header is not None:
            self._header += text
        elif self._in_call:
            self._add_arguments(text)
        elif not self._in_section:
            self._add_content(text)

    def _on_special(self, spelling: str) -> None:
        header, was_in_call = (self._header or "").strip(), self._in_call
        self._header, self._in_call = None, False
        if spelling == "<|tool_call_begin|>":
            self._header = ""
        elif spelling == "<|tool_call_argument_begin|>":
            if name := header.removeprefix("functions.").partition(":")[0]:
                self._begin_call(name, header)
                self._in_call = True
        elif spelling == "<|tool_call_end|>":
            self._has_whole_call |= was_in_call
        elif spelling.startswith("<|tool_calls_section_"):
            self._in_section = spelling == "<|tool_calls_section_begin|>"
