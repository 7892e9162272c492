"""`/v1/messages`: the reply as a message, or as its events."""

import json
import secrets

from k3jax.errors import require
from k3jax.server.blocks import Block, BlockAnswer, pack_reasoning
from k3jax.server.config import MOONSHOT_MAX_TOKENS, Served
from k3jax.server.conversation import Conversation
from k3jax.server.errors import ApiError
from k3jax.server.fields import Json
from k3jax.server.messages.body import MessagesBody
from k3jax.server.messages.translation import as_chat

_DELTAS = {  # The type of a block's deltas, and the key of their text.
    "reasoning_content": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_tokens(sent: Json, served: Served) -> Json:
    chat = as_chat(MessagesBody.read(sent, served))
    return {"input_tokens": Conversation(chat, served, is_translated=True).prompt_tokens}


class MessageAnswer(BlockAnswer):
    def __init__(self, sent: Json, served: Served):
        body = MessagesBody.read(sent, served)
        conversation = Conversation(as_chat(body), served, is_translated=True)
        # Its clients must give a limit, and so give a large one whatever room is left.
        asked, room = body.max_tokens or 0, conversation.room
        most = max(served.context, MOONSHOT_MAX_TOKENS)
        require(asked <= most, f"max_tokens may be {most:,} at most, not {asked:,}.")
        self._is_short_of_room = room < asked
        super().__init__(conversation, room if self._is_short_of_room else None)
        self._shows_reasoning = not (body.thinking and body.thinking.display == "omitted")
        self._eager = {tool.name for tool in body.tools if tool.eager_input_streaming}
        self._head: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": served.names[0],
        }

    def is_held(self, call: Block) -> bool:
        """Anthropic's clients close open JSON, which would make a cut-off call look runnable."""
        return not (self.stream and call.name in self._eager)

    def whole(self) -> Json:
        content = list(map(self._whole_block, self.blocks))
        return self._head | {"content": content, **self._why_stopped(), "usage": self._usage()}

    def first_events(self) -> list[Json]:
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": message | {"usage": self._usage()}}]

    def opening_events(self, block: Block) -> list[Json]:
        empty: dict[str, Json] = {
            "reasoning_content": {"type": "thinking", "thinking": "", "signature": ""},
            "content": {"type": "text", "text": ""},
            "call": {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}},
        }
        return [self._event("start", content_block=empty[block.kind])]

    def piece_events(self, block: Block, piece: str) -> list[Json]:
        if block.kind == "reasoning_content" and not self._shows_reasoning:
            return []
        if block.kind == "call" and self.is_held(block) and block.arguments is None:
            piece = json.dumps(self._whole_block(block)["input"])
        kind, key = _DELTAS[block.kind]
        return [self._event("delta", delta={"type": kind, key: piece})]

    def closing_events(self, block: Block, is_cut: bool) -> list[Json]:
        if block.kind != "reasoning_content":
            return [self._event("stop")]
        signature = {"type": "signature_delta", "signature": self._whole_block(block)["signature"]}
        return [self._event("delta", delta=signature), self._event("stop")]

    def heartbeat(self) -> str:
        return self.encode([{"type": "ping"}])

    def ending(self, failure: ApiError | None) -> str:
        if failure:
            return self.encode([failure.anthropic_body])
        delta = {"type": "message_delta", "delta": self._why_stopped(), "usage": self._usage()}
        return self.encode([delta, {"type": "message_stop"}])

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self.blocks) - 1, **fields}

    def _whole_block(self, block: Block) -> Json:
        if block.kind == "content":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning_content":
            # K3 needs its reasoning back, so the signature carries what is not shown.
            shown, hidden = (block.text, "") if self._shows_reasoning else ("", block.text)
            return {"type": "thinking", "thinking": shown, "signature": pack_reasoning(hidden)}
        arguments = block.arguments
        given = {"INVALID_JSON": block.text} if arguments is None else arguments
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": given}

    def _why_stopped(self) -> Json:
        [choice] = self.choices
        met = choice.parser.met_stop_string if choice.finish_reason == "stop" else None
        reasons = {
            "stop": "stop_sequence" if met else "end_turn",
            "tool_calls": "tool_use",
            "length": "model_context_window_exceeded" if self._is_short_of_room else "max_tokens",
        }
        return {"stop_reason": reasons[choice.finish_reason or ""], "stop_sequence": met}

    def _usage(self) -> Json:
        usage = self.usage(self.choices)
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.new,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }
