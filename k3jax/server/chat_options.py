"""Checks the fields of a chat request that decide its prompt, as Moonshot's API does."""

import json
import re
from typing import Any

from k3jax.errors import UserError, require
from k3jax.inference.requests import ContextExceeded
from k3jax.server.fields import Json, field
from k3jax.server.known_fields import check_keys, check_message_fields
from k3jax.text.messages import IMAGE_PARTS, check_conversation, declared_tools
from k3jax.text.xtml import EFFORTS

MOST_SCHEMA_BYTES = 2**17
MOST_TOOLS = 1024
_TOOL_NAME = re.compile("[A-Za-z_][A-Za-z0-9_-]{0,255}")
_TEMPLATE_KEYS = ("thinking", "enable_thinking", "thinking_effort", "preserve_thinking")


def read_messages(body: Json, context: int) -> list[Json]:
    messages = field(body, "messages", list)
    require(messages, "messages must be a list of at least one message.")
    if len(messages) > context // 2:
        raise ContextExceeded(context, f"{len(messages):,} messages exceed it; send fewer.")
    check_conversation(messages, body.get("tools"))
    for number, message in enumerate(messages):
        where, role, content = f"messages[{number}]", message["role"], message.get("content")
        check_message_fields(message, where)
        require(
            message.get("tools") is None or (role == "system" and not content),
            f"{where}: tools can be declared only in a system message with no content.",
        )
        require(
            role != "tool" or field(message, "tool_call_id", str, inside=f"{where}."),
            f"{where}: a tool message needs the tool_call_id of the call that it answers.",
        )
        require(
            not field(message, "partial", bool, inside=f"{where}.")
            or (role == "assistant" and number == len(messages) - 1),
            f"{where}: only a last message of the assistant's can be partial.",
        )
        parts = content if isinstance(content, list) else ()
        require(
            not any(part.get("type") in IMAGE_PARTS for part in parts),
            f"{where} holds an image, and this model reads only text.",
        )
    return messages


def _check_schema(schema: Json | None, name: str) -> None:
    require(
        len(json.dumps(schema, separators=(",", ":"))) <= MOST_SCHEMA_BYTES,
        f"{name} is longer than the {MOST_SCHEMA_BYTES:,} bytes that a schema may have.",
    )


def read_tool_choice(body: Json, messages: list[Json]) -> Any:
    """Checks every declared tool too."""
    tools, names = declared_tools(messages, body.get("tools")), set()
    require(len(tools) <= MOST_TOOLS, f"At most {MOST_TOOLS:,} tools can be declared.")
    for tool in tools:
        function = tool.get("function")
        require(
            tool.get("type") == "function" and isinstance(function, dict),
            f'A tool must be like {{"type": "function", "function": {{...}}}}, not {tool!r:.80}.',
        )
        assert isinstance(function, dict)
        check_keys(tool, ("type", "function", "cache_control"), "A tool")
        require("input_schema" not in function, "A function's schema goes in its parameters.")
        name = function.get("name")
        require(
            isinstance(name, str) and _TOOL_NAME.fullmatch(name),
            f"A tool's name must match {_TOOL_NAME.pattern}, and {name!r:.80} does not.",
        )
        require(name not in names, f"The tool {name} is declared twice; keep one.")
        names.add(name)
        field(function, "strict", bool, inside=f"{name}'s ")
        parameters = field(function, "parameters", dict, inside=f"{name}'s ")
        _check_schema(parameters, f"{name}'s parameters")
    match choice := body.get("tool_choice"):
        case None | "auto" | "none":
            return choice
        case "required":
            require(names, "tool_choice is required, but no tool is declared.")
            return choice
        case {"type": "function", "function": {"name": str(name)}}:
            require(name in names, f"tool_choice names {name:.80}, which is not declared.")
            return choice
    raise UserError(
        f"tool_choice must be auto, none, required or a named function, not {choice!r:.80}."
    )


def read_response_format(body: Json) -> Json | None:
    if (wanted := field(body, "response_format", dict)) is None:
        return None
    kind, inside = wanted.get("type"), "response_format.json_schema."
    require(
        kind in ("text", "json_object", "json_schema"),
        f"response_format.type must be text, json_object or json_schema, not {kind!r:.60}.",
    )
    check_keys(
        wanted,
        ("type", "json_schema") if kind == "json_schema" else ("type",),
        "This response_format",
    )
    if kind == "json_schema":
        described = field(wanted, "json_schema", dict, {}, "response_format.")
        check_keys(described, ("name", "description", "schema", "strict"), inside[:-1])
        schema = field(described, "schema", dict, inside=inside)
        require(
            field(described, "name", str, inside=inside) and schema is not None,
            "response_format.json_schema must be an object with a name and a schema.",
        )
        field(described, "strict", bool, inside=inside)
        _check_schema(schema, f"{inside}schema")
    return wanted


def read_thinking(body: Json, by_default: bool) -> tuple[bool, str]:
    """Whether to think, and how hard. Of the three spellings, `thinking` comes first."""
    own, inside = field(body, "thinking", dict, {}), "chat_template_kwargs."
    template = field(body, "chat_template_kwargs", dict, {})
    for key in template:
        require(key in _TEMPLATE_KEYS, f"{inside}{key:.60} is none of {', '.join(_TEMPLATE_KEYS)}.")
    kind, effort = own.get("type"), body.get("reasoning_effort")
    require(
        kind in (None, "enabled", "disabled"),
        f"thinking.type must be enabled or disabled, not {kind!r:.60}.",
    )
    require(
        effort in (None, "none", *EFFORTS),
        f"reasoning_effort must be none, {', '.join(EFFORTS)}, not {effort!r:.60}.",
    )
    efforts = (own.get("effort"), effort != "none" and effort, template.get("thinking_effort"))
    wishes = [
        kind and kind == "enabled",
        None if efforts[0] is None else True,
        effort and effort != "none",
        *(field(template, key, bool, inside=inside) for key in _TEMPLATE_KEYS[:2]),
        None if efforts[2] is None else True,
    ]
    if not next((wish for wish in wishes if wish is not None), by_default):
        return False, "max"
    for key, value in own.items():
        require(
            value is None or key in ("type", "effort") or (key, value) == ("keep", "all"),
            f"thinking.{key:.60} cannot be {value!r:.60}; thinking takes a type, an effort, and a "
            'keep of "all".',
        )
    chosen = next((x for x in efforts if x is not None and x is not False), "max")
    require(chosen in EFFORTS, f"The effort must be {' or '.join(EFFORTS)}, not {chosen!r:.60}.")
    return True, chosen


def check_strict_sampling(body: Json, thinking: bool) -> Json:
    """Moonshot's own limits. Returns the body with its defaults."""
    allowed = {
        "temperature": (1.0, 0.6, 0.0) if thinking else (0.6,),
        "top_p": (0.95,),
        "presence_penalty": (0.0,),
        "frequency_penalty": (0.0,),
        "n": (1,),
    }
    values = {name: field(body, name, type(each[0]), each[0]) for name, each in allowed.items()}
    for name, value in values.items():
        choices = " or ".join(map(str, allowed[name]))
        require(value in allowed[name], f"This server takes only a {name} of {choices}.")
    return body | values
