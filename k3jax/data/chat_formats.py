"""Turns the forms in which people keep conversations into OpenAI's, which the templates read."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from k3jax.errors import UserError, require
from k3jax.text.messages import Message

Record = dict[str, Any]

# The fields by which each form is known. If a record has several, the first counts.
_LISTS = (("messages",), ("conversations",), ("conversation",))
_ALPACA = (("instruction", "output"), ("instruction", "response"))
_COMPLETIONS = (("prompt", "completion"), ("prompt", "response"))
PAIRS = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
_FIRST_FIELDS = frozenset(form[0] for form in (*_LISTS, *_ALPACA, *_COMPLETIONS, *PAIRS))
CHAT_FIELDS = frozenset(itertools.chain(*_LISTS, *_ALPACA, *_COMPLETIONS))
FORMS = (
    "`messages`, ShareGPT's `conversations`, `instruction` and `output`, or `prompt` and "
    "`completion`"
)
AS_TEXT = (
    "In # record(s), a message's text looks like a list of messages in JSON, and was kept as text"
)
_JSON_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


def chat_fields(fields: Collection[str]) -> tuple[str, ...]:
    """Those that would hold a conversation, or none."""
    if _FIRST_FIELDS.isdisjoint(fields):  # As for each of a corpus's documents.
        return ()
    forms = (*_LISTS, *_ALPACA, *_COMPLETIONS, *PAIRS)
    return next((form for form in forms if all(x in fields for x in form)), ())


def is_conversation(record: Record, text_field: str) -> bool:
    """A `text` beside a conversation is mostly the same one, in another model's template."""
    form = chat_fields(record)
    if text_field not in record or (text_field,) in _LISTS[:2]:
        return bool(form)
    if text_field != "text" or not form or form in PAIRS:
        return False
    first = record[form[0]]
    if form in _LISTS:
        return isinstance(first, list) and any(isinstance(x, dict) for x in first)
    return all(isinstance(record[key], str | list) for key in form)


def in_openai_form(record: Record) -> Record | None:
    """The record with `messages`, and `tools` as a list. None if it is blank."""
    given = {key: value for key, value in record.items() if value is not None}
    filled = {key for key, value in given.items() if not is_blank(value)}
    form = chat_fields(filled) or chat_fields(given) or chat_fields(record)
    require(form or not given, f"there is no field 'messages', only {list(record)}; use {FORMS}.")
    require(
        form not in PAIRS,
        "this is a preference; set data.preferences=true, or for `k3jax prepare` --preferences. "
        "Only DPO reads those.",
    )
    if not form or is_blank(given.get(form[-1])):
        return None
    if form in _LISTS:
        messages = _from_list(_parsed(given.pop(form[0]), form[0]))
    elif form in _ALPACA:
        if not filled & {"instruction", "input", "context"}:
            return None
        messages = _from_alpaca(given, answer=form[1])
    else:
        messages = _from_completion(given.pop("prompt", None), given.pop(form[1]))
    if given.get("system") and isinstance(messages, list):
        has_one = any(isinstance(x, dict) and x.get("role") == "system" for x in messages)
        if not has_one:
            messages.insert(0, {"role": "system", "content": given.pop("system")})
    if is_blank(given.get("system")):
        given.pop("system", None)
    tools = given.pop("tools", None)
    return given | {"messages": messages} | ({} if is_blank(tools) else {"tools": _tools(tools)})


def has_messages_as_text(messages: list[Message]) -> bool:
    """That may be a table's way to store them, or just what somebody typed."""
    texts = (x.get("content") for x in messages)
    return any(isinstance(text, str) and _JSON_MESSAGES.match(text) for text in texts)


def is_blank(value: object) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _parsed(value: Any, name: str) -> Any:
    """Tables often hold a list, or each of its items, as JSON text."""
    try:
        value = json.loads(value, strict=False) if isinstance(value, str) else value
        if isinstance(value, list):
            is_object = (isinstance(x, str) and x.lstrip().startswith("{") for x in value)
            pairs = zip(value, is_object, strict=True)
            value = [json.loads(x, strict=False) if is_so else x for x, is_so in pairs]
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is text, but not valid JSON ({error}); mend it.") from None
    return value


def _tools(value: Any) -> Any:
    """A function on its own gets the wrapper that it has when the model is served."""

    def wrapped(tool: Any) -> Any:
        if not (isinstance(tool, dict) and "name" in tool and "function" not in tool):
            return tool
        if tool.get("type", "function") != "function":
            return tool
        return {"type": "function", "function": {k: x for k, x in tool.items() if k != "type"}}

    tools = _parsed(value, "tools")
    return list(map(wrapped, tools)) if isinstance(tools, list) else tools


def _from_list(turns: Any) -> Any:
    """OpenAI's messages, or ShareGPT's. What is neither is left for the template's check."""
    if not (isinstance(turns, list) and all(isinstance(x, dict) for x in turns)):
        return turns
    messages: list[Message] = []
    unanswered: list[str] = []  # The ids that were given to ShareGPT's calls, which have none.
    numbers = itertools.count()
    for turn in turns:
        message = dict(turn)
        for theirs, ours in {"from": "role", "value": "content"}.items():
            if message.get(ours) is None and theirs in message:
                message[ours] = message.pop(theirs)
        if isinstance(role := message.get("role"), str):
            message["role"] = _ROLES.get(role, role)
        if isinstance(calls := message.get("tool_calls"), str | list):
            message["tool_calls"] = _parsed(calls, "tool_calls") if calls else None
        if role == "function_call":
            calls = _calls(message.pop("content", None), numbers)
            if not (messages and messages[-1].get("role") == "assistant"):
                messages.append({"role": "assistant", "content": ""})
                unanswered.clear()
            calls_so_far = messages[-1].get("tool_calls") or []
            messages[-1] = message | messages[-1] | {"tool_calls": [*calls_so_far, *calls]}
            unanswered += [call["id"] for call in calls]
            continue
        if message.get("role") == "tool" and unanswered and not message.get("tool_call_id"):
            message["tool_call_id"] = unanswered.pop(0)
        elif message.get("role") == "assistant":
            unanswered.clear()
        messages.append(message)
    return messages


def _calls(value: Any, numbers: Iterator[int]) -> list[Message]:
    calls = _parsed(value, "a function_call")
    calls = calls if isinstance(calls, list) else [calls]
    require(
        all(isinstance(call, dict) for call in calls),
        'a function_call must be like {"name": ..., "arguments": {...}}, or a list of such.',
    )
    return [{"id": f"call_{next(numbers)}", "type": "function", "function": call} for call in calls]


def _from_alpaca(record: Record, answer: str) -> list[Message]:
    """Takes its fields out of the record."""
    parts = [record.pop(key, "") for key in ("instruction", "input", "context")]
    require(all(isinstance(x, str) for x in parts), "instruction and input must be text.")
    history = record.pop("history", [])
    history = _parsed(history, "history") if history else []
    require(
        isinstance(history, list) and all(isinstance(x, list) and len(x) == 2 for x in history),
        "history must be a list of pairs, each a question and its answer.",
    )
    question = "\n\n".join(part for part in parts if part.strip())
    return [
        {"role": role, "content": content}
        for pair in (*history, (question, record.pop(answer)))
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def as_turns(value: Any, role: str) -> list[Message]:
    """Text is one message with this role."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    require(
        isinstance(value, list) and all(isinstance(x, dict) for x in value),
        f"a prompt and its reply must each be text or messages, not {value!r:.60}.",
    )
    return _from_list(value)


def _from_completion(prompt: Any, completion: Any) -> list[Message]:
    """Only the completion is learnt."""
    history = as_turns(prompt, "user")
    history = [x | {"weight": 0} if x.get("role") == "assistant" else x for x in history]
    return history + as_turns(completion, "assistant")
