"""Reads a record of preference data as two conversations that differ only in their reply."""

from typing import Any

from k3jax.data.chat_formats import PAIRS, Record, as_turns, in_openai_form, is_blank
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
        # Each is the whole conversation, and any field for the prompt only repeats it.
        given = {key: x for key, x in given.items() if key not in (*_PROMPTS, "messages")}
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    else:
        prompt = _prompt(given)
    require(
        chosen[0].get("role") == rejected[0].get("role") == "assistant",
        "chosen and rejected must have one prompt, and differ from a reply of the assistant's on.",
    )
    for key in given.keys() & {"messages", "conversations", "conversation"}:
        given[f"{key}, beside a prompt"] = given.pop(key)  # It is then counted as unused.
    first, second = (
        in_openai_form(given | {"prompt": prompt, "completion": reply})
        for reply in (chosen, rejected)
    )
    assert first and second
    return first, second


def _reply(value: Any) -> list[Message]:
    return as_turns([value] if isinstance(value, dict) else value, "assistant")


def _prompt(record: Record) -> list[Message]:
    """Takes its fields out of the record."""
    if isinstance(record.get("input"), dict):  # As in OpenAI's files.
        record |= record.pop("input")
    if "instruction" in record:
        alpaca = {x: record.pop(x) for x in ("instruction", "input", "history") if x in record}
        whole = in_openai_form(alpaca | {"output": "A reply, which is left out."})
        return whole["messages"][:-1] if whole else []
    name = next((x for x in (*_PROMPTS, "messages") if not is_blank(record.get(x))), None)
    require(name, "a preference needs a prompt, or chosen and rejected as whole conversations.")
    return as_turns(record.pop(name or ""), "user")
