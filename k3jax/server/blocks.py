"""A reply as a row of blocks: reasoning, text and calls. Messages and Responses both send it so."""

import abc
import base64
import dataclasses
import json
from typing import Literal

from k3jax.errors import UserError
from k3jax.inference.requests import Request
from k3jax.server.answers import Answer
from k3jax.server.conversation import Conversation
from k3jax.server.fields import Json
from k3jax.text.reply import Delta, ReplyParser

_PACKED = "k3jax."


def pack_reasoning(text: str) -> str:
    """For the opaque field that clients send back, whatever else they drop. It hides nothing."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Empty for what another provider has encrypted."""
    try:
        data = packed.removeprefix(_PACKED) if packed.startswith(_PACKED) else ""
        return base64.b64decode(data, validate=True).decode()
    except ValueError:
        raise UserError("An earlier turn's reasoning is damaged; send it as it came.") from None


@dataclasses.dataclass
class Block:
    kind: Literal["reasoning_content", "content", "call"]
    call_id: str = ""
    name: str = ""
    pieces: list[str] = dataclasses.field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json | None:
        """A call's, or None unless they are an object that any client can read."""
        try:
            value = json.loads(self.text)
            json.dumps(value, allow_nan=False)
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None


class BlockAnswer(Answer):
    """A subclass gives its protocol's events. The block that they tell of is `blocks[-1]`."""

    def __init__(self, conversation: Conversation, limit: int | None = None):
        self.conversation, self.requests = conversation, conversation.requests(limit)
        self.stream, self.uncounted = conversation.body.stream, conversation.uncounted
        self.blocks: list[Block] = []  # Those that the client has been told of.
        self._open: Block | None = None
        self._has_begun = False

    @abc.abstractmethod
    def is_held(self, call: Block) -> bool:
        """Whether this call is sent only once it is whole, and not at all if it is cut off."""

    @abc.abstractmethod
    def first_events(self) -> list[Json]: ...

    @abc.abstractmethod
    def opening_events(self, block: Block) -> list[Json]: ...

    @abc.abstractmethod
    def piece_events(self, block: Block, piece: str) -> list[Json]: ...

    @abc.abstractmethod
    def closing_events(self, block: Block, is_cut: bool) -> list[Json]: ...

    def encode(self, events: list[Json]) -> str:
        return "".join(f"event: {x['type']}\ndata: {json.dumps(x)}\n\n" for x in events)

    def begin(self) -> list[Json]:
        """The `first_events`, unless they have been sent."""
        had_begun, self._has_begun = self._has_begun, True
        return [] if had_begun else self.first_events()

    def parser(self, request: Request) -> ReplyParser:
        return self.conversation.parser()

    def advance(self) -> str:
        [choice] = self.choices
        if (deltas := choice.read()) is None:
            return ""
        events = self.begin()
        for delta in deltas:
            events += self._take(delta)
        if choice.finish_reason:
            events += self._close(is_cut=self._is_cut(choice.finish_reason))
        return self.encode(events) if self.stream else ""

    def _is_cut(self, finish_reason: str) -> bool:
        """Whether the reply ended inside its last block. Only a whole call has its JSON closed."""
        if self._open and self._open.kind == "call":
            return finish_reason != "tool_calls" and self._open.arguments is None
        return finish_reason == "length"

    def _take(self, delta: Delta) -> list[Json]:
        match delta:
            case {"tool_calls": [{"id": call_id, "function": {"name": name}}]}:
                return self._begin_block(Block("call", call_id, name))
            case {"tool_calls": [{"function": {"arguments": piece}}]}:
                return self._add(piece)
            case {"content": piece}:
                block = Block("content")
            case _:
                block, piece = Block("reasoning_content"), delta["reasoning_content"]
        goes_on = self._open and self._open.kind == block.kind
        return ([] if goes_on else self._begin_block(block)) + self._add(piece)

    def _waits(self, block: Block) -> bool:
        return block.kind == "call" and self.is_held(block)

    def _begin_block(self, block: Block) -> list[Json]:
        events, self._open = self._close(is_cut=False), block
        return events if self._waits(block) else events + self._announce(block)

    def _announce(self, block: Block) -> list[Json]:
        self.blocks.append(block)
        return self.opening_events(block)

    def _add(self, piece: str) -> list[Json]:
        assert self._open
        self._open.pieces.append(piece)
        return [] if self._waits(self._open) else self.piece_events(self._open, piece)

    def _close(self, is_cut: bool) -> list[Json]:
        block, self._open = self._open, None
        if not block or (self._waits(block) and is_cut):
            return []
        events = []
        if self._waits(block):
            events = self._announce(block) + self.piece_events(block, block.text)
        return events + self.closing_events(block, is_cut)
