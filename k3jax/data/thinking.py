"""Finds a conversation's reasoning, and whether it is in thinking mode or in instruct mode."""

from typing import Any

from k3jax.data.chat_formats import Record
from k3jax.errors import require
from k3jax.text.messages import Message, effort_options, text_of

_OPEN, _CLOSE = "<think>", "</think>"
# These are fields of their own, or belong to one request and not to a whole conversation.
_NOT_OPTIONS = ("messages", "tools", "tool_choice", "response_format", "image_prompts")


def reasoning_of(message: Message) -> str:
    """Empty unless it is an assistant's, and has some."""
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    return reasoning if message["role"] == "assistant" and reasoning.strip() else ""


def without_think_tags(message: Message) -> Message:
    """Many data sets begin an answer with `<think>reasoning</think>`, as other models write it.

    Returns the very same message if it does not. Tags further on are text like any other.
    """
    text = text_of(message.get("content")).lstrip()
    if message["role"] != "assistant":
        return message
    thought, closed, answer = text.partition(_CLOSE)
    if not text.startswith(_OPEN):
        require(
            not closed or _OPEN in thought or message.get("reasoning_content") is not None,
            f"an answer has {_CLOSE} with no {_OPEN}; move the reasoning to reasoning_content, or "
            'set that to "" if the tag is part of the answer.',
        )
        return message
    require(closed, f"an answer has {_OPEN} with no {_CLOSE}; mend or remove the record.")
    thought, given = thought.removeprefix(_OPEN).strip(), reasoning_of(message)
    require(
        not (thought and given) or thought == given.strip(),
        f"an answer has both reasoning_content and other reasoning in {_OPEN}; keep one.",
    )
    # The blank lines after the tag belong to the other model's format, but an indent does not.
    answer = answer.lstrip(" ").lstrip("\r\n")
    return message | {"reasoning_content": given or thought, "content": answer}


def stated_options(record: Record) -> dict[str, Any]:
    """The template's options, as a request would give them. `thinking` is absent if none says."""
    given = {key: value for key, value in record.items() if value is not None}
    options = effort_options(given["reasoning_effort"]) if "reasoning_effort" in given else {}
    mode, extra = given.get("thinking", {}), given.get("chat_template_kwargs", {})
    require(isinstance(mode, dict), 'thinking must be an object, like {"type": "disabled"}.')
    require(isinstance(extra, dict), "chat_template_kwargs must be an object.")
    if mode := {key: value for key, value in mode.items() if value is not None}:
        kind, others = mode.get("type", "enabled"), sorted(mode.keys() - {"type", "effort", "keep"})
        require(
            kind in ("enabled", "disabled"),
            f"thinking.type must be enabled or disabled, not {kind!r:.60}.",
        )
        require(not others, f"thinking takes only type and effort; remove {', '.join(others)}.")
        options["thinking"] = kind == "enabled"
        options |= {"thinking_effort": mode["effort"]} if "effort" in mode else {}
    for key, value in extra.items():
        require(key not in _NOT_OPTIONS, f"chat_template_kwargs cannot hold {key} here; remove it.")
        require(
            options.get(key, value) == value,
            f"chat_template_kwargs.{key} contradicts thinking or reasoning_effort; keep one.",
        )
    return options | extra
