"""What every chat template takes and gives: OpenAI's messages in, segments of text out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from k3jax.errors import UserError, require

ROLES = ("system", "user", "assistant", "tool")
IMAGE_PARTS = ("image", "image_url")
_TEXT_PARTS = ("text", "input_text", "output_text")
_TEXT_FIELDS = ("name", "tool", "reasoning_content", "reasoning")

Message = dict[str, Any]
# "auto", "none" or "required"; or, in OpenAI's form, a named function or `allowed_tools`.
ToolChoice = str | dict[str, Any] | None


class Segment(NamedTuple):
    """Each is encoded alone, so no token spans two, and text cannot spell a control token."""

    text: str
    special: bool = False  # Whether the spelling of a special token stands for its id.
    trained: bool = False  # Whether the model writes it, so that fine-tuning has a loss on it.


def function_of(call: Message) -> Message:
    """What holds a call's name and arguments."""
    return call.get("function") or call


def is_trained(message: Message) -> bool:
    """OpenAI's fine-tuning files turn an assistant message's loss off with a `weight` of 0."""
    return message["role"] == "assistant" and message.get("weight") != 0


def partial_message(messages: Sequence[Message]) -> Message | None:
    """The last message, if it is the start of a reply that the model is to go on with."""
    last = messages[-1] if messages else {}
    return last if last.get("role") == "assistant" and last.get("partial") is True else None


def text_of(content: str | Sequence[Message] | None) -> str:
    return (
        content if isinstance(content, str) else "".join(x.get("text", "") for x in content or ())
    )


def image_parts(messages: Sequence[Message]) -> list[Message]:
    contents = (x["content"] for x in messages if isinstance(x.get("content"), list | tuple))
    return [part for content in contents for part in content if part.get("type") in IMAGE_PARTS]


def image_source(part: Message) -> Any:
    """What an image part holds, in OpenAI's spelling or in that of transformers."""
    source = next((part[k] for k in ("image_url", "image", "url", "path") if part.get(k)), None)
    source = source.get("url") if isinstance(source, dict) else source
    require(
        source,
        'An image part must be like {"type": "image_url", "image_url": {"url": ...}}, not '
        f"{part!r:.60}.",
    )
    return source


def declared_tools(messages: Sequence[Message], tools: Sequence[Message] | None) -> list[Message]:
    """With those that were declared in mid-conversation."""
    return [*(tools or ()), *(tool for message in messages for tool in message.get("tools") or ())]


def read_tool_choice(choice: ToolChoice) -> tuple[str, list[str] | None]:
    """Its mode, and the names of the tools that may be called, if not all may."""
    match choice:
        case {"allowed_tools": {"mode": str(mode), "tools": list(tools)}}:
            return mode, [function_of(tool)["name"] for tool in tools]
        case {"function": {"name": str(name)}}:
            return "required", [name]
        case str() | None:
            return choice or "auto", None
    raise UserError(f"tool_choice must name a function or allowed_tools, not {choice!r:.60}.")


def effort_options(effort: str | None) -> dict[str, Any]:
    """A template's options for an effort. "none" is instruct mode, and None the template's own."""
    if effort == "none":
        return {"thinking": False}
    return {"thinking": True} | ({} if effort is None else {"thinking_effort": effort})


def check_conversation(messages: Any, tools: Any) -> None:
    """Checks the shape of everything that a template reads."""
    require(
        isinstance(messages, list | tuple),
        'messages must be a list, like [{"role": "user", "content": "Hi"}].',
    )
    _check_objects(tools, "tools")
    for number, message in enumerate(messages):
        try:
            _check_message(message)
        except UserError as error:
            raise UserError(f"messages[{number}]: {error}") from None


def _check_objects(values: Any, name: str) -> None:
    is_list = isinstance(values, list | tuple) and all(isinstance(x, dict) for x in values)
    require(values is None or is_list, f"{name} must be a list of objects, not {values!r:.60}.")


def _check_message(message: Any) -> None:
    require(isinstance(message, dict), f"a message must be an object, not {message!r:.60}.")
    role, content = message.get("role"), message.get("content")
    require(role in ROLES, f"the role must be {' or '.join(ROLES)}, not {role!r:.60}.")
    for key in _TEXT_FIELDS:
        value = message.get(key)
        require(isinstance(value, str | None), f"{key} must be text, not {value!r:.60}.")
    require(
        isinstance(content, str | list | tuple | None),
        f"content must be text or a list of parts, not {content!r:.60}.",
    )
    if not isinstance(content, str):
        _check_objects(content, "content")
        for part in content or ():
            kind = part.get("type", "text")
            require(
                kind in IMAGE_PARTS or (kind in _TEXT_PARTS and isinstance(part.get("text"), str)),
                f'a part must be an image or like {{"type": "text", "text": "Hi"}}, not '
                f"{part!r:.60}.",
            )
    for key in ("tools", "tool_calls"):
        _check_objects(message.get(key), key)
    for function in map(function_of, message.get("tool_calls") or ()):
        name = function.get("name") if isinstance(function, dict) else None
        require(name and isinstance(name, str), "each tool call needs a function with a name.")
