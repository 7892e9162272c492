"""Translates a request in Anthropic's Messages API into a chat request."""

import itertools
import re
from collections.abc import Iterable

from k3jax.errors import require
from k3jax.server.blocks import unpack_reasoning
from k3jax.server.chat_body import as_content, named_tool
from k3jax.server.fields import Json, shown
from k3jax.server.messages import body as api

# Claude Code's first system block is this line. It varies, and so would spoil the prefix.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header.*\n*")
_MODES = {"auto": "auto", "none": "none", "any": "required"}


def as_chat(body: api.MessagesBody) -> Json:
    history = _History(body.tools)
    texts = (_BILLING_HEADER.sub("", block.text) for block in body.system)
    if system := [api.Text(type="text", text=text) for text in texts if text]:
        history.add("system", system)
    for turn in _with_calls_joined(body.messages):
        match turn:
            case api.UserTurn():
                history.add_user(turn)
            case api.AssistantTurn():
                history.add_assistant(turn)
            case api.SystemTurn():
                history.add_system(turn)
    last, choice, thinking = history.messages[-1], body.tool_choice, body.thinking
    chat = body.shared_fields() | {
        "messages": history.messages,
        "continue_final_message": last["role"] == "assistant" and not last["tool_calls"],
        "tools": [tool.as_tool() for tool in body.tools if not tool.defer_loading] or None,
        "tool_choice": _tool_choice(choice, history),
        "parallel_tool_calls": not (choice and choice.disable_parallel_tool_use),
        "reasoning_effort": body.output_config.effort,
        "max_tokens": body.max_tokens,
        "stop": body.stop_sequences,
    }
    if thinking:
        chat["thinking"] = {"type": "disabled" if thinking.type == "disabled" else "enabled"}
    formats = [x for x in (body.output_config.format, body.output_format) if x]
    require(len(formats) < 2, "Give output_config.format or output_format, not both.")
    for wanted in formats:
        described = {"name": "output", "schema": wanted.schema_}
        chat["response_format"] = {"type": "json_schema", "json_schema": described}
    return chat


def _with_calls_joined(turns: list[api.Turn]) -> list[api.Turn]:
    """Some clients send a reply's blocks as several messages. Its results answer all its calls."""
    joined: list[api.Turn] = []
    for turn in turns:
        last = joined[-1] if joined else None
        if isinstance(last, api.AssistantTurn) and isinstance(turn, api.AssistantTurn):
            blocks = [*last.content, *turn.content]
            is_thought = last.content and all(isinstance(x, api.Thought) for x in last.content)
            if is_thought or any(isinstance(x, api.ToolUse) for x in blocks):
                joined[-1] = last.model_copy(update={"content": blocks})
                continue
        joined.append(turn)
    return joined


def _tool_choice(choice: api.ToolChoice | None, history: "_History") -> str | Json | None:
    if choice and choice.type == "tool":
        require(choice.name, "A tool_choice of type tool needs the tool's name.")
        require(choice.name not in history.removed, "tool_choice names a tool that was removed.")
        return named_tool(choice.name or "")
    require(not (choice and choice.name), "Only a tool_choice of type tool takes a name.")
    mode = _MODES[choice.type] if choice else None
    if mode == "none" or not history.removed:
        return mode
    allowed = [named_tool(name) for name in history.loaded if name not in history.removed]
    return {"type": "allowed_tools", "mode": mode or "auto", "tools": allowed}


class _History:
    """A deferred tool is declared in mid-conversation, where it is loaded, so the prefix stays."""

    def __init__(self, tools: list[api.Tool]):
        self.messages: list[Json] = []
        self.loaded = [tool.name for tool in tools if not tool.defer_loading]
        self.removed: set[str] = set()
        self._tools = {tool.name: tool for tool in tools}
        require(len(self._tools) == len(tools), "Two tools have the same name; keep one.")

    def add(self, role: str, blocks: Iterable[api.Text | api.Picture]) -> None:
        self.messages.append({"role": role, "content": as_content([x.as_part() for x in blocks])})

    def add_user(self, turn: api.UserTurn) -> None:
        results = [x for x in turn.content if isinstance(x, api.ToolResult)]
        for result in results:
            mark = [{"type": "text", "text": "Error: "}] if result.is_error else []
            content = as_content(mark + [x.as_part() for x in result.content])
            self.messages.append(
                {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
            )
        blocks = itertools.chain.from_iterable(x.content for x in results)
        self._load([x.tool_name for x in blocks if isinstance(x, api.ToolReference)])
        rest = [x for x in turn.content if not isinstance(x, api.ToolResult)]
        if rest or not results:
            self.add("user", rest)

    def add_assistant(self, turn: api.AssistantTurn) -> None:
        thoughts = (x for x in turn.content if isinstance(x, api.Thought))
        self.add("assistant", (x for x in turn.content if isinstance(x, api.Text)))
        self.messages[-1] |= {
            "reasoning_content": "".join(
                x.thinking or unpack_reasoning(x.signature) for x in thoughts
            ),
            "tool_calls": [x.as_call() for x in turn.content if isinstance(x, api.ToolUse)],
        }

    def add_system(self, turn: api.SystemTurn) -> None:
        texts, added = [], []
        for block in turn.content:
            if isinstance(block, api.Text):
                texts.append(block)
                continue
            if isinstance(block.tool, api.DefinedTool):
                name = block.tool.definition.name
                require(
                    name not in self.loaded or self._tools[name] == block.tool.definition,
                    f"The tool {name} is declared twice; keep one.",
                )
                self._tools[name] = block.tool.definition
            else:
                name = block.tool.name
            if block.type == "tool_removal":
                require(name in self._tools, f"A message removes {shown(name)}, which is no tool.")
                self.removed.add(name)
                texts.append(api.Text(type="text", text=f"The tool {name} is not available now.\n"))
            elif name in self.removed and name in self.loaded:
                self.removed.remove(name)
                texts.append(api.Text(type="text", text=f"The tool {name} is available again.\n"))
            else:
                self.removed.discard(name)
                added.append(name)
        if texts or not added:
            self.add("system", texts)
        self._load(added)

    def _load(self, names: list[str]) -> None:
        new = [name for name in dict.fromkeys(names) if name not in self.loaded]
        for name in new:
            require(name in self._tools, f"A message loads {shown(name)}, which is not in tools.")
        if new:
            tools = [self._tools[name].as_tool() for name in new]
            self.messages.append({"role": "system", "tools": tools})
            self.loaded += new
