"""`/v1/responses`: the reply as a response, or as its events."""

import itertools
import secrets
import time

from k3jax.server.blocks import Block, BlockAnswer, pack_reasoning
from k3jax.server.config import Served
from k3jax.server.conversation import Conversation
from k3jax.server.errors import ApiError
from k3jax.server.fields import Json
from k3jax.server.responses.body import CustomTool, ResponsesBody
from k3jax.server.responses.translation import CUSTOM_INPUT, as_chat, declared_tools

# For each type of item: the prefix of its id, the name of its events, and the key of its text.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}
_ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "text", "user")


def count_tokens(sent: Json, served: Served) -> Json:
    chat = as_chat(ResponsesBody.read(sent, served))
    count = Conversation(chat, served, is_translated=True).prompt_tokens
    return {"object": "response.input_tokens", "input_tokens": count}


def _part(item: Json, text: str) -> Json:
    if item["type"] == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


class ResponseAnswer(BlockAnswer):
    def __init__(self, sent: Json, served: Served):
        body = ResponsesBody.read(sent, served)
        super().__init__(Conversation(as_chat(body), served, is_translated=True))
        self._tools, self._numbers = declared_tools(body), itertools.count()
        self._output: list[Json] = []  # The items that are done.
        self._item: Json = {}  # The latest, as it was when it was added.
        self._head = {key: sent.get(key) for key in _ECHOED} | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": served.names[0],
            "temperature": self.conversation.body.temperature,
            "top_p": self.conversation.body.top_p,
            "tools": sent.get("tools") or [],
            "tool_choice": sent.get("tool_choice") or "auto",
            "parallel_tool_calls": body.parallel_tool_calls,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }

    def is_held(self, call: Block) -> bool:
        """A custom tool's input is plain text, in which nothing would show that it was cut off."""
        return self._is_custom(call)

    def _is_custom(self, call: Block) -> bool:
        return call.name in self._tools and isinstance(self._tools[call.name].tool, CustomTool)

    def whole(self) -> Json:
        usage, is_cut = self.usage(self.choices), self.choices[0].finish_reason == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.new,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.new,
            },
        }

    def encode(self, events: list[Json]) -> str:
        return super().encode([x | {"sequence_number": next(self._numbers)} for x in events])

    def first_events(self) -> list[Json]:
        return [self._progress("created"), self._progress("in_progress")]

    def opening_events(self, block: Block) -> list[Json]:
        item = self._empty_item(block)
        name = f"{_ITEMS[item['type']][0]}_{secrets.token_hex(12)}"
        self._item = item | {"id": name, "status": "in_progress"}
        events = [self._item_event("added", self._item)]
        if block.kind != "call":
            events.append(self._event("content_part.added", part=_part(item, "")))
        return events

    def piece_events(self, block: Block, piece: str) -> list[Json]:
        piece = self._text(block) if self._item["type"] == "custom_tool_call" else piece
        return [self._text_event("delta", "delta", piece)]

    def closing_events(self, block: Block, is_cut: bool) -> list[Json]:
        item = self._item | {"status": "incomplete" if is_cut else "completed"}
        text, key = self._text(block), _ITEMS[item["type"]][2]
        events = [self._text_event("done", key, text)]
        if block.kind == "call":
            item[key] = text
        else:
            item["content"] = [_part(item, text)]
            events.append(self._event("content_part.done", part=_part(item, text)))
        if item["type"] == "reasoning":  # Even unasked: some clients keep only this.
            item["encrypted_content"] = pack_reasoning(text)
        self._output.append(item)
        return [*events, self._item_event("done", item)]

    def heartbeat(self) -> str:
        return self.encode(self.begin() or [self._progress("in_progress")])

    def ending(self, failure: ApiError | None) -> str:
        if failure:
            error = {"code": "server_error", "message": str(failure)}
            response = self._response("failed") | {"error": error}
        else:
            response = self.whole()
        last = {"type": f"response.{response['status']}", "response": response}
        return self.encode([*self.begin(), last])

    def _response(self, status: str) -> Json:
        return self._head | {"status": status, "output": list(self._output)}

    def _progress(self, kind: str) -> Json:
        return {"type": f"response.{kind}", "response": self._response("in_progress")}

    def _empty_item(self, block: Block) -> Json:
        if block.kind == "reasoning_content":
            return {"type": "reasoning", "summary": [], "content": []}
        if block.kind == "content":
            return {"type": "message", "role": "assistant", "content": []}
        call = {"call_id": block.call_id, "name": block.name}
        if (declared := self._tools.get(block.name)) and declared.namespace:
            call |= {"name": declared.tool.name, "namespace": declared.namespace.name}
        if self._is_custom(block):
            return {"type": "custom_tool_call", **call, "input": ""}
        return {"type": "function_call", **call, "arguments": ""}

    def _text(self, block: Block) -> str:
        """A custom tool gets its one argument, or all that the model wrote if that is not so."""
        if self._item["type"] == "custom_tool_call":
            arguments = block.arguments or {}
            if len(arguments) == 1 and isinstance(text := arguments.get(CUSTOM_INPUT), str):
                return text
        return block.text

    def _item_event(self, kind: str, item: Json) -> Json:
        place = len(self.blocks) - 1
        return {"type": f"response.output_item.{kind}", "output_index": place, "item": item}

    def _event(self, kind: str, **fields: object) -> Json:
        where = {"item_id": self._item["id"], "output_index": len(self.blocks) - 1}
        if "content" in self._item:
            where["content_index"] = 0
        return {"type": f"response.{kind}", **where, **fields}

    def _text_event(self, kind: str, key: str, text: str) -> Json:
        event = self._event(f"{_ITEMS[self._item['type']][1]}.{kind}", **{key: text})
        return event | {"logprobs": []} if self._item["type"] == "message" else event
