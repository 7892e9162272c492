"""Reads a record of preference data as two conversations that differ only in their reply."""

from typing import Any

from k3jax.data.chat_formats import CHAT_FIELDS, PAIRS, Record, as_turns, in_openai_form, is_blank
from k3jax.errors import require
from k3jax.text.messages import Message

_PROMPTS = ("prompt", "question", "conversations", "input")


def as_pair(record: Record) -> tuple[Record, Record] | None:
    """The chosen conversation and the rejected one, in OpenAI's form. None if it is blank."""
    given = {key: value for key, value in record.items() if value is not None}
    fields = next((form for form in PAIRS if all(x in record for x in form)), None)
    require(
        fields or not given,
        f"a preference needs the fields chosen and rejected, not only {list(record)}.",
    )
    if not fields or any(is_blank(given.get(x)) for x in fields):
        return None
    chosen, rejected = (_reply(given.pop(x)) for x in fields)
    if chosen == rejected:
        return None
    shared = next(
        (i for i, pair in enumerate(zip(chosen, rejected, strict=False)) if pair[0] != pair[1]),
        min(len(chosen), len(rejected)) - 1,
    )
    if any(message.get("role") == "user" for message in chosen[:shared]):
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        prompt = _with_other_prompts(prompt, given)  # Each was the whole conversation.
    else:
        prompt = _prompt(given)
    require(
        chosen[0].get("role") == rejected[0].get("role") == "assistant",
        "chosen and rejected must have one prompt, and differ from a reply of the assistant's on.",
    )
    if any(_says_nothing(reply) for reply in (chosen, rejected)):
        return None
    for key in given.keys() & CHAT_FIELDS:  # They are counted as unused, and taken for no form.
        given[f"{key}, beside a preference"] = given.pop(key)
    first, second = (
        in_openai_form(given | {"prompt": prompt, "completion": reply})
        for reply in (chosen, rejected)
    )
    assert first and second
    return first, second


def _says_nothing(reply: list[Message]) -> bool:
    fields = ("content", "tool_calls", "reasoning_content", "reasoning")
    return all(is_blank(message.get(key)) for message in reply for key in fields)


def _with_other_prompts(prompt: list[Message], record: Record) -> list[Message]:
    """Takes out of the record the fields that repeat `prompt`, or that give it a system message."""
    record.pop("messages", None)  # The chosen conversation, once more.
    said = [message.get("content") for message in prompt]
    for key in [x for x in (*_PROMPTS, "instruction") if isinstance(record.get(x), str | list)]:
        new = [x for x in as_turns(record[key], "user") if x.get("content") not in ("", *said)]
        if all(message.get("role") == "system" for message in new):
            prompt = new + prompt
            del record[key]
    return prompt


def _reply(value: Any) -> list[Message]:
    return as_turns([value] if isinstance(value, dict) else value, "assistant")


def _prompt(record: Record) -> list[Message]:
    """Takes its fields out of the record."""
    if isinstance(record.get("input"), dict):  # As in OpenAI's files.
        record |= record.pop("input")
    if not is_blank(record.get("instruction")):
        fields = ("instruction", "input", "context", "history")
        alpaca = {x: record.pop(x) for x in fields if x in record}
        whole = in_openai_form(alpaca | {"output": "A reply, which is left out."})
        return whole["messages"][:-1] if whole else []
    name = next((x for x in (*_PROMPTS, "messages") if not is_blank(record.get(x))), None)
    require(name, "a preference needs a prompt, or chosen and rejected as whole conversations.")
    return as_turns(record.pop(name or ""), "user")
