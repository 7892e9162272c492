"""Reads conversations in OpenAI's JSON Lines form, and renders them for fine-tuning."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from k3jax.data.readers import is_json_lines, read_records
from k3jax.data.store import TRAINED
from k3jax.errors import UserError, require
from k3jax.text.messages import IMAGE_PARTS
from k3jax.text.tokenizer import Tokenizer


def holds_conversations(files: Iterable[Path], text_field: str) -> bool:
    """The first record decides. Naming another `text_field` reads it as text all the same."""
    records = (record for path in files if is_json_lines(path) for _, record in read_records(path))
    return text_field in ("text", "messages") and "messages" in next(records, {})


def encode_conversations(
    files: Iterable[Path], tokenizer: Tokenizer, thinking: bool
) -> Iterator[np.ndarray]:
    """Each one's ids, up to the last that the model writes. Those have the bit `TRAINED` set."""
    for path in files:
        require(is_json_lines(path), f"{path} is text among conversations; train on one kind.")
        for where, record in read_records(path):
            try:
                yield _encode(record, tokenizer, thinking)
            except UserError as error:
                raise UserError(f"{where}: {error}") from None


def _encode(record: dict[str, Any], tokenizer: Tokenizer, thinking: bool) -> np.ndarray:
    require("messages" in record, f"there is no field 'messages', only {list(record)}.")
    options: dict[str, Any] = {"thinking": thinking}
    if (effort := record.get("reasoning_effort")) is not None:
        options = {"thinking": effort != "none", "thinking_effort": effort}
    extra = record.get("chat_template_kwargs") or {}
    require(isinstance(extra, dict), "chat_template_kwargs must be an object.")
    for key in extra.keys() & {"messages", "tools"}:
        raise UserError(f"chat_template_kwargs cannot hold {key}; it is a field of its own.")
    ids, mask = tokenizer.encode_for_training(
        record["messages"], record.get("tools"), **options | extra
    )
    for message in record["messages"]:  # A template would pass over these in silence.
        require(not message.get("function_call"), "function_call is obsolete; use tool_calls.")
        parts = message["content"] if isinstance(message.get("content"), list) else ()
        require(
            all(part.get("type") not in IMAGE_PARTS for part in parts),
            "there is an image, but k3jax runs the text model only; remove it.",
        )
    require(any(mask[1:]), "there is no assistant message to learn from; mend or remove the line.")
    marked = np.array(ids, np.uint32) | np.array(mask, np.uint32) * TRAINED
    return marked[: np.flatnonzero(mask)[-1] + 1]
