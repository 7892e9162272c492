"""Translates a request in OpenAI's Responses API into a chat request."""

import itertools
import json
from collections.abc import Iterator
from typing import NamedTuple

from k3jax.errors import require
from k3jax.server.blocks import unpack_reasoning
from k3jax.server.chat_body import as_content, named_tool
from k3jax.server.fields import Json
from k3jax.server.responses import body as api

CUSTOM_INPUT = "input"  # To the model, a custom tool is a function with this one argument.


class Declared(NamedTuple):
    """A tool as the client knows it."""

    tool: api.FunctionTool | api.CustomTool
    namespace: api.Namespace | None

    @property
    def full_name(self) -> str:
        return _full_name(self.tool.name, self.namespace.name if self.namespace else None)


def _full_name(name: str, namespace: str | None) -> str:
    """The model's name for a tool."""
    return f"{namespace}__{name}" if namespace else name


def _flattened(tools: api.Tools) -> Iterator[Declared]:
    for tool in tools:
        if isinstance(tool, api.Namespace):
            yield from (Declared(member, tool) for member in tool.tools)
        else:
            yield Declared(tool, None)


def declared_tools(body: api.ResponsesBody) -> dict[str, Declared]:
    later = (tool for x in body.input if isinstance(x, api.MoreTools) for tool in x.tools)
    return {each.full_name: each for each in _flattened([*body.tools, *later])}


def _as_tool(declared: Declared) -> Json:
    tool, namespace = declared
    require(
        len(declared.full_name) <= 256,
        f"The tool {tool.name} has too long a name, with its namespace's; shorten either.",
    )
    function = tool.given("name", "description", "parameters", "strict", "output_schema")
    function["name"] = declared.full_name
    if namespace and namespace.description and tool is namespace.tools[0]:  # It may be long.
        function["namespace_description"] = namespace.description
    if isinstance(tool, api.CustomTool):
        text = {"type": "string"}
        if isinstance(grammar := tool.format, api.InputGrammar):
            text["description"] = f"It must fit this {grammar.syntax}:\n{grammar.definition}"
        function["parameters"] = {
            "type": "object",
            "properties": {CUSTOM_INPUT: text},
            "required": [CUSTOM_INPUT],
            "additionalProperties": False,
        }
    return {"type": "function", "function": function}


def _content(parts: api.Content) -> str | list[Json]:
    return as_content([x.as_part() for x in parts])


def _is_assistants(item: api.InputItem) -> bool:
    is_message = isinstance(item, api.Message) and item.role == "assistant"
    return is_message or isinstance(item, api.Reasoning | api.Call)


def _messages(items: list[api.InputItem]) -> Iterator[Json]:
    for is_assistants, run in itertools.groupby(items, _is_assistants):
        if is_assistants:
            yield from map(_assistant_message, _turns(list(run)))
            continue
        for item in run:
            if isinstance(item, api.Message):
                role = "user" if item.role == "user" else "system"
                yield {"role": role, "content": _content(item.content)}
            elif isinstance(item, api.CallOutput):
                content = _content(item.output)
                yield {"role": "tool", "tool_call_id": item.call_id, "content": content}
            elif isinstance(item, api.MoreTools) and (tools := list(_flattened(item.tools))):
                yield {"role": "system", "tools": list(map(_as_tool, tools))}


def _turns(items: list[api.InputItem]) -> Iterator[list[api.InputItem]]:
    """Adjacent items with a call are one turn. With no call, each text ends a turn."""
    has_call = any(isinstance(item, api.Call) for item in items)
    ends = [] if has_call else [i for i, x in enumerate(items, 1) if isinstance(x, api.Message)]
    for start, end in itertools.pairwise(sorted({0, *ends, len(items)})):
        yield items[start:end]


def _assistant_message(items: list[api.InputItem]) -> Json:
    reasoning, parts, calls = [], [], []
    for item in items:
        if isinstance(item, api.Reasoning):
            reasoning.append(
                "".join(x.text for x in item.content)
                or unpack_reasoning(item.encrypted_content)
                or "".join(x.text for x in item.summary)
            )
        elif isinstance(item, api.Message):
            parts += item.content
        elif isinstance(item, api.FunctionCall | api.CustomCall):
            if isinstance(item, api.FunctionCall):
                arguments = item.arguments
            else:
                arguments = json.dumps({CUSTOM_INPUT: item.input}, ensure_ascii=False)
            function = {"name": _full_name(item.name, item.namespace), "arguments": arguments}
            calls.append({"id": item.call_id, "type": "function", "function": function})
    message = {"role": "assistant", "content": _content(parts)}
    return message | {"reasoning_content": "".join(reasoning), "tool_calls": calls}


def _tool_choice(choice: api.Mode | api.NamedTool | api.AllowedTools | None) -> str | Json | None:
    match choice:
        case api.NamedTool():
            return named_tool(_full_name(choice.name, choice.namespace))
        case api.AllowedTools():
            tools = list(map(_tool_choice, choice.tools))
            return {"type": "allowed_tools", "mode": choice.mode, "tools": tools}
    return choice.type if choice else None


def as_chat(body: api.ResponsesBody) -> Json:
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    chat: Json = body.shared_fields() | {
        "messages": [*system, *_messages(body.input)],
        "tools": list(map(_as_tool, _flattened(body.tools))) or None,
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning.effort,
        "max_tokens": body.max_output_tokens,
        "stop": body.stop,
    }
    if wanted := body.text.format:
        chat["response_format"] = {"type": wanted.type}
    if isinstance(wanted, api.SchemaFormat):
        described = {"name": wanted.name, "schema": wanted.schema_, "strict": wanted.strict}
        chat["response_format"]["json_schema"] = described
    return chat
