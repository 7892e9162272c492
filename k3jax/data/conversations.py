"""Reads conversations and renders them for fine-tuning."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from k3jax.data.chat_formats import AS_TEXT, Record, has_messages_as_text, in_openai_form
from k3jax.data.images import ImageFile, read_image_file
from k3jax.data.kinds import kind_of, read_records
from k3jax.data.pairs import as_pair
from k3jax.data.readers import BLANK, NO_TEXT
from k3jax.data.store import TRAINED
from k3jax.data.tally import Tally
from k3jax.data.thinking import reasoning_of, stated_options, without_think_tags
from k3jax.errors import UserError, require
from k3jax.text.arguments import split_arguments
from k3jax.text.messages import Message, check_conversation, function_of, is_trained
from k3jax.text.tokenizer import Tokenizer

LONGEST_CONVERSATION = 16_000_000  # Characters. Unlike a document, it is tokenized in one piece.
_NO_PREFERENCE = "Left out # pair(s) with a blank reply, or with two that are the same"
_OTHER_NAMES = {"function_call": "tool_calls", "thinking": "reasoning_content"}
_RECORD_FIELDS = {"messages", "tools", "reasoning_effort", "thinking", "chat_template_kwargs"}
_MESSAGE_FIELDS = {  # Besides the role, the content and a name.
    "system": {"tools"},
    "user": set(),
    "assistant": {"reasoning_content", "reasoning", "tool_calls", "weight"},
    "tool": {"tool_call_id", "id", "tool"},
}


class Conversation(NamedTuple):
    ids: np.ndarray  # Up to the last that the model writes. Those have the bit `TRAINED` set.
    thinking: bool
    images: list[ImageFile]  # One for each placeholder among the ids.


# With sentences for the tally about what its record was not taken to say.
type Rendered = tuple[Conversation, list[str]]


type Located = tuple[Path, str, Record]  # Its file, and its place in words.


def conversation_records(
    files: Iterable[Path], encoding: str | None, tally: Tally
) -> Iterator[Located]:
    for path in files:
        kind = kind_of(path, "messages", encoding)
        require(kind != "text", f"{path} is text among conversations; train on one kind.")
        where = None
        for where, record in read_records(path, kind, None, encoding, LONGEST_CONVERSATION):
            yield path, where, record
        if where is None:
            tally.add(NO_TEXT, path)


def render_records(
    records: Iterable[Located],
    tokenizer: Tokenizer,
    thinking: bool,
    tally: Tally,
    as_pairs: bool = False,
) -> Iterator[Conversation]:
    """One that does not state its mode thinks if it has reasoning, and `thinking` allows it.

    With `as_pairs`, each record gives its chosen conversation, and then its rejected one.
    """
    render = _render_pair if as_pairs else _render_one
    for path, where, given in records:
        try:
            read = render(given, tokenizer, thinking, path.parent)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if not read:
            tally.add(_NO_PREFERENCE if as_pairs else BLANK, where)
        for remark in (x for _, each in read for x in each):
            tally.add(remark, where)
        yield from (conversation for conversation, _ in read)


def encode_conversations(
    files: Iterable[Path], tokenizer: Tokenizer, thinking: bool, encoding: str | None = None
) -> Iterator[np.ndarray]:
    """Just the ids of each."""
    records = conversation_records(files, encoding, Tally())
    return (each.ids for each in render_records(records, tokenizer, thinking, Tally()))


def _render_one(given: Record, *options: Any) -> list[Rendered]:
    record = in_openai_form(given)
    return [_render(record, *options)] if record else []


def _render_pair(given: Record, *options: Any) -> list[Rendered]:
    """If one reply thinks, both do, or their prompts would differ."""
    records = as_pair(given) or ()
    pair = [_render(record, *options) for record in records]
    if len({conversation.thinking for conversation, _ in pair}) > 1:
        return [_render(x | {"thinking": {"type": "enabled"}}, *options) for x in records]
    return pair


def _render(record: Record, tokenizer: Tokenizer, thinking: bool, folder: Path) -> Rendered:
    _check_record(record)
    messages, template = record["messages"], tokenizer.chat_template
    can_reason = template is None or "reasoning" in template
    if can_reason:  # If not, tags in the answer are the only way for this model to think.
        messages = list(map(without_think_tags, messages))
    stated, has_reasoning = stated_options(record), any(map(reasoning_of, messages))
    wants_to_think = has_reasoning or stated.get("thinking_effort") is not None
    options: dict[str, Any] = {"thinking": thinking and wants_to_think} | stated
    images: list[ImageFile] = []
    options |= tokenizer.collecting(images, functools.partial(read_image_file, folder=folder))
    ids, mask = tokenizer.encode_for_training(messages, record.get("tools"), **options)
    require(any(mask[1:]), "there is no assistant message to learn from; mend or remove the line.")
    marked = np.array(ids, np.uint32) | np.array(mask, np.uint32) * TRAINED
    thinks = bool(options["thinking"])

    happened = {
        AS_TEXT: has_messages_as_text(messages),
        "Read <think> tags as reasoning in # conversation(s)": messages != record["messages"],
        "Rendered # conversation(s) with no reasoning in instruct mode": (
            thinking and can_reason and not thinks and "thinking" not in stated
        ),
        "Left out the reasoning of # conversation(s), which their mode or template does not show": (
            has_reasoning and not (thinks and can_reason)
        ),
        "Teaching empty thinking in # conversation(s) that ask to think but have no reasoning": (
            thinks and can_reason and not has_reasoning
        ),
        "Left out what follows the last answer of # conversation(s)": not is_trained(messages[-1]),
        "Left out the content of a message that declares tools, in # conversation(s)": (
            template is None and any(x.get("tools") and x.get("content") for x in messages)
        ),
    }
    remarks = [sentence for sentence, is_so in happened.items() if is_so]
    remarks += _unused_fields(record) + _broken_calls(messages)
    marked = marked[: np.flatnonzero(mask)[-1] + 1]
    images = images and images[: np.count_nonzero(marked == tokenizer.image_id)]
    return Conversation(marked, thinks, images), remarks


def _unused_fields(record: Record) -> list[str]:
    unused = [repr(k) for k, x in record.items() if k not in _RECORD_FIELDS and x is not None]
    for message in record["messages"]:
        known = {"role", "content", "name", *_MESSAGE_FIELDS[message["role"]]}
        others = [k for k, x in message.items() if k not in known and x not in (None, "", [])]
        unused += [f"{key!r} of {message['role']} messages" for key in others]
    return [f"In # conversation(s), left out the field {name}" for name in dict.fromkeys(unused)]


def _broken_calls(messages: list[Message]) -> list[str]:
    calls = (call for message in messages for call in message.get("tool_calls") or ())
    return [
        "The arguments of # call(s) are not a JSON object"
        for text in (function_of(call).get("arguments") for call in calls)
        if isinstance(text, str) and split_arguments(text) is None
    ]


def _check_record(record: Record) -> None:
    messages = record["messages"]
    check_conversation(messages, record.get("tools"))
    require(
        record.get("tools") or not record.get("functions"), "a record has functions; use tools."
    )
    require(
        not (record.get("images") or record.get("image")),
        'a record has images beside its messages; put each where it belongs, as the part {"type": '
        '"image_url", "image_url": {"url": "photo.jpg"}}.',
    )
    for message in messages:
        _check_nothing_is_lost(message)


def _check_nothing_is_lost(message: Message) -> None:
    """A template passes over what it does not know, and the model would learn to say nothing."""
    content, weight = message.get("content"), message.get("weight")
    require(weight in (None, 0, 1), f"a weight must be 0 or 1, not {weight!r}.")
    for theirs, ours in _OTHER_NAMES.items():
        require(not message.get(theirs), f"a message has {theirs}; use {ours}.")
    says = content is not None or message.get("tool_calls") or message.get("tools")
    require(
        says or (message["role"] == "assistant" and not is_trained(message)),
        f"a message has no content, only {[k for k, x in message.items() if x is not None]}.",
    )
    for function in map(function_of, message.get("tool_calls") or ()):
        others = sorted(function.keys() - {"name", "id", "type", "index"})
        require(not others or "arguments" in others, f"a call has {others}; use arguments.")
