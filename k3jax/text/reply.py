"""An assistant's message, put together from ids as they come. A subclass knows the markup."""

import abc
import bisect
import codecs
import operator
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from k3jax.errors import UserError
from k3jax.text.messages import Message

Delta = dict[str, Any]  # As in OpenAI's streams.


def _as_id(token: Any) -> int:
    try:
        return operator.index(token)
    except TypeError:
        raise UserError(f"A reply is one list of ids, but it holds {token!r:.40}.") from None


def _begins_any(text: str, ordered: list[str]) -> bool:
    place = bisect.bisect_left(ordered, text)
    return place < len(ordered) and ordered[place].startswith(text)


class ReplyParser(abc.ABC):
    """Serves streamed and whole replies alike: the deltas that it returns add up to `message`.

    No ids make it raise, and their grouping into calls of `feed` changes nothing.
    """

    def __init__(
        self,
        bytes_of: Callable[[int], bytes],
        special_ids: Mapping[str, int],
        stop_ids: Iterable[int],
        thinking: bool,
        stop: Iterable[str] = (),
    ):
        self.stop_ids = frozenset(stop_ids)
        self.done = False  # Once the turn has ended, further ids are ignored.
        self.met_stop_string: str | None = None
        self.heeds_stop_strings = True  # Its user may turn this off for the start of a reply.
        self.awaits_call = False  # If this is set, a stop string ends the content but not the turn.
        self.reasoning_tokens = 0  # Those of its text, without the tags.
        self._bytes_of = bytes_of
        self._specials = {token: spelling for spelling, token in special_ids.items()}
        self._thinking = thinking
        self._stop = sorted(filter(None, [stop] if isinstance(stop, str) else stop))
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._texts: dict[str, list[str]] = {"reasoning_content": [], "content": []}
        self._held = ""  # Content that may be the start of a stop string.
        self._calls: list[tuple[Message, list[str]]] = []
        self._has_whole_call = False
        self._deltas: list[Delta] = []

    def feed(self, ids: Iterable[int]) -> list[Delta]:
        for token in map(_as_id, ids):
            if self.done:
                break
            is_control = token in self._specials or token in self.stop_ids
            if self._is_reasoning and not is_control:
                self.reasoning_tokens += 1
            self._decode(b"" if is_control else self._bytes_of(token), final=is_control)
            if token in self.stop_ids:
                self.done = True
            elif is_control and not self.done:
                self._on_special(self._specials[token])
        if self.done:
            self._release()
        return self._take_deltas()

    def finish(self) -> list[Delta]:
        """Call this when no more ids will come. It returns what was held back."""
        if not self.done:
            self._decode(b"", final=True)
        self._release()
        return self._take_deltas()

    @property
    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": "".join(self._texts["content"])}
        if self._thinking:
            message["reasoning_content"] = "".join(self._texts["reasoning_content"])
        if self._calls:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": "".join(pieces)}}
                for call, pieces in self._calls
            ]
        return message

    @property
    def finish_reason(self) -> str:
        """`length` for as long as the turn has not ended."""
        return "length" if not self.done else "tool_calls" if self._has_whole_call else "stop"

    @property
    def _is_reasoning(self) -> bool:
        return False

    @abc.abstractmethod
    def _on_text(self, text: str) -> None: ...

    @abc.abstractmethod
    def _on_special(self, spelling: str) -> None: ...

    def _decode(self, data: bytes, final: bool) -> None:
        if text := self._decoder.decode(data, final):
            self._on_text(text)

    def _take_deltas(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def _add(self, field: str, text: str) -> None:
        if text:
            self._texts[field].append(text)
            self._deltas.append({field: text})

    def _add_content(self, text: str) -> None:
        if self.met_stop_string:
            return
        text = self._held + text
        stops = self._stop if self.heeds_stop_strings else []
        if found := [(text.index(stop), stop) for stop in stops if stop in text]:
            end, self.met_stop_string = min(found)
            self._held = text[:end]
            self.done = not self.awaits_call
            self._release()
            return
        starts = (i for i in range(len(text)) if _begins_any(text[i:], stops))
        safe = next(starts, len(text)) if stops else len(text)
        self._add("content", text[:safe])
        self._held = text[safe:]

    def _release(self) -> None:
        self._add("content", self._held)
        self._held = ""

    def _begin_call(self, name: str, call_id: str | None = None) -> None:
        self._release()  # Or the end of the content would come after the call.
        call_id = call_id or f"call_{secrets.token_hex(12)}"
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
        self._deltas.append({"tool_calls": [{"index": len(self._calls), **call}]})
        self._calls.append((call, []))

    def _add_arguments(self, text: str) -> None:
        self._calls[-1][1].append(text)
        piece = {"index": len(self._calls) - 1, "function": {"arguments": text}}
        self._deltas.append({"tool_calls": [piece]})
