"""Reads conversations in OpenAI's JSON Lines form, and renders them for fine-tuning."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from k3jax.data.readers import is_json_lines, read_records
from k3jax.data.store import TRAINED
from k3jax.errors import UserError, require
from k3jax.text.arguments import split_arguments
from k3jax.text.messages import IMAGE_PARTS, Message, effort_options, function_of, is_trained
from k3jax.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# These are fields of their own, or belong to one request and not to a whole conversation.
_NOT_OPTIONS = ("messages", "tools", "tool_choice", "response_format", "image_prompts")
_OTHER_NAMES = {"function_call": "tool_calls", "thinking": "reasoning_content"}


def holds_conversations(files: Iterable[Path], text_field: str) -> bool:
    """Whether the first record has `messages`, and no other field that is named as its text."""
    records = (record for path in files if is_json_lines(path) for _, record in read_records(path))
    first = next(records, {})
    return "messages" in first and (text_field == "messages" or text_field not in first)


def encode_conversations(
    files: Iterable[Path], tokenizer: Tokenizer, thinking: bool
) -> Iterator[np.ndarray]:
    """Each one's ids, up to the last that the model writes. Those have the bit `TRAINED` set."""
    broken, first = 0, ""
    for path in files:
        require(is_json_lines(path), f"{path} is text among conversations; train on one kind.")
        for where, record in read_records(path):
            try:
                yield _encode(record, tokenizer, thinking)
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            calls = (call for x in record["messages"] for call in x.get("tool_calls") or ())
            for text in (function_of(call).get("arguments") for call in calls):
                if isinstance(text, str) and split_arguments(text) is None:
                    broken, first = broken + 1, first or where
    if broken:
        log.warning("The arguments of %d call(s) are not a JSON object, from %s on.", broken, first)


def _options(record: dict[str, Any], thinking: bool) -> dict[str, Any]:
    """As a request would give them."""
    options: dict[str, Any] = {"thinking": thinking}
    if (effort := record.get("reasoning_effort")) is not None:
        options = effort_options(effort)
    given = {key: value for key, value in record.items() if value is not None}
    mode, extra = given.get("thinking", {}), given.get("chat_template_kwargs", {})
    require(isinstance(mode, dict), 'thinking must be an object, like {"type": "disabled"}.')
    require(isinstance(extra, dict), "chat_template_kwargs must be an object.")
    if mode:
        options["thinking"] = mode.get("type") != "disabled"
        options |= {"thinking_effort": mode["effort"]} if mode.get("effort") else {}
    for key in _NOT_OPTIONS:
        require(key not in extra, f"chat_template_kwargs cannot hold {key} here; remove it.")
    return options | extra


def _encode(record: dict[str, Any], tokenizer: Tokenizer, thinking: bool) -> np.ndarray:
    require("messages" in record, f"there is no field 'messages', only {list(record)}.")
    options = _options(record, thinking)
    ids, mask = tokenizer.encode_for_training(record["messages"], record.get("tools"), **options)
    for message in record["messages"]:
        _check_nothing_is_lost(message)
    require(any(mask[1:]), "there is no assistant message to learn from; mend or remove the line.")
    marked = np.array(ids, np.uint32) | np.array(mask, np.uint32) * TRAINED
    return marked[: np.flatnonzero(mask)[-1] + 1]


def _check_nothing_is_lost(message: Message) -> None:
    """A template passes over what it does not know, and the model would learn to say nothing."""
    content, weight = message.get("content"), message.get("weight")
    require(weight in (None, 0, 1), f"a weight must be 0 or 1, not {weight!r}.")
    for theirs, ours in _OTHER_NAMES.items():
        require(not message.get(theirs), f"a message has {theirs}; use {ours}.")
    require(
        not isinstance(content, list) or all(x.get("type") not in IMAGE_PARTS for x in content),
        "there is an image, but k3jax runs the text model only; remove it.",
    )
    says = content is not None or message.get("tool_calls") or message.get("tools")
    require(
        says or (message["role"] == "assistant" and not is_trained(message)),
        f"a message has no content, only {[k for k, x in message.items() if x is not None]}.",
    )
    for function in map(function_of, message.get("tool_calls") or ()):
        others = sorted(function.keys() - {"name", "id", "type", "index"})
        require(not others or "arguments" in others, f"a call has {others}; use arguments.")
