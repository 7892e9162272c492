"""XTML, Kimi K3's chat format. The wording of the option messages is part of that format."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from k3jax.errors import UserError, require
from k3jax.text.arguments import split_arguments
from k3jax.text.messages import (
    IMAGE_PARTS,
    Message,
    Segment,
    ToolChoice,
    function_of,
    is_trained,
    partial_message,
)

OPEN, CLOSE, SEP, END = "<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"
IMAGE = "<|kimi_image_placeholder|>"
IMAGE_PROMPT = "<|media_begin|>image {}x{}<|media_content|><|media_pad|><|media_end|>"
EFFORTS = ("low", "medium", "high", "max")
K3_EFFORTS = ("low", "high", "max")  # Its encoder refuses medium, which came with K3.1.

TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n"
MORE_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n"
)
EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the "
    "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
INVOKED = "The system is invoked with `{}={}`.\n"
CHOICES = {
    "required": "You MUST call tools in the next message.",
    "none": "You MUST NOT call any tools in the next message.",
}
JSON_FORMATS = ("json_object", "json_schema")
RAW_JSON = (
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional "
    "formatting."
)
SCHEMA = "\nThe JSON data must match the following schema:\n"

# A function is called with each image part, in the order that they are shown.
type ImagePrompts = Sequence[str] | Callable[[Message], str] | None


def render(
    messages: Sequence[Message],
    tools: Sequence[Message] | None = None,
    *,
    thinking: bool = True,
    thinking_effort: str | None = "max",
    tool_choice: ToolChoice = None,
    response_format: Message | None = None,
    add_generation_prompt: bool = True,
    image_prompts: ImagePrompts = None,
    efforts: Sequence[str] = K3_EFFORTS,
) -> list[Segment]:
    """Takes what `check_conversation` has passed. docs/chat.md describes the options."""
    require(isinstance(thinking, bool), f"thinking must be true or false, not {thinking!r}.")
    require(
        isinstance(tool_choice, dict) or tool_choice in (None, "auto", *CHOICES),
        f"tool_choice must be auto, required, none or an object, not {tool_choice!r:.60}.",
    )
    images = _Images(image_prompts)
    segments = _option("tool-declare", TOOLS + _json_block(tools)) if tools else []
    if thinking and thinking_effort is not None:
        require(
            thinking_effort in efforts,
            f"thinking_effort must be {' or '.join(efforts)}, or None, not {thinking_effort!r}.",
        )
        segments += _option("thinking-effort", EFFORT.format(thinking_effort))
    partial = partial_message(messages) if add_generation_prompt else None
    for message, attributes in _with_attributes(messages[:-1] if partial else messages):
        if message["role"] == "system" and message.get("tools"):
            segments += _option("tool-declare", MORE_TOOLS + _json_block(message["tools"]))
        elif message["role"] == "assistant":
            segments += opening("message", attributes) + _turn(message, thinking, images)
        else:
            segments += _message(attributes, images.content(message.get("content")))
    begun = _begun(partial or {}, thinking, images)
    images.check_all_used()
    # These come last, so that they leave the ids of the history as they were.
    if isinstance(tool_choice, str) and tool_choice in CHOICES:
        body = INVOKED.format("tool_choice", tool_choice) + CHOICES[tool_choice]
        segments += _option("tool-choice", body)
    segments += _response_format(response_format or {})
    if add_generation_prompt:
        named = {"name": partial["name"]} if partial and partial.get("name") else {}
        segments += opening("message", {"role": "assistant", **named}) + begun
    return [segment for segment in segments if segment.text]


def count_one_shot_messages(tool_choice: ToolChoice, response_format: Message | None) -> int:
    """Those that `render` puts after the history."""
    is_json = (response_format or {}).get("type") in JSON_FORMATS
    has_choice = isinstance(tool_choice, str) and tool_choice in CHOICES
    return [is_json, has_choice].count(True)


def _begun(message: Message, thinking: bool, images: "_Images") -> list[Segment]:
    """The start of the assistant's turn, which the model goes on from."""
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    thought = images.content(reasoning) if thinking else []
    if thinking and not message.get("content"):
        return opening("think") + thought
    before = _element("think", thought) if thought else []
    return before + opening("response") + images.content(message.get("content"))


def opening(name: str, attributes: dict[str, str] | None = None) -> list[Segment]:
    texts = [name]
    for key, value in (attributes or {}).items():
        texts += [f" {key}", '="', value.replace("&", "&amp;").replace('"', "&quot;"), '"']
    return [Segment(OPEN, True), *map(Segment, texts), Segment(SEP, True)]


def closing(name: str) -> list[Segment]:
    return [Segment(CLOSE, True), Segment(name), Segment(SEP, True)]


def _element(name: str, body: list[Segment], /, **attributes: str) -> list[Segment]:
    return opening(name, attributes) + body + closing(name)


def _message(attributes: dict[str, str], body: list[Segment]) -> list[Segment]:
    return [*_element("message", body, **attributes), Segment(END, True)]


def _option(kind: str, body: str) -> list[Segment]:
    return _message({"role": "system", "type": kind}, [Segment(body)])


def _json_block(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
    return f"```json\n{text}\n```"


def _response_format(wanted: Message) -> list[Segment]:
    require(isinstance(wanted, dict), f"response_format must be an object, not {wanted!r:.60}.")
    kind = wanted.get("type")
    if not wanted or kind == "text":
        return []
    require(
        kind in JSON_FORMATS,
        f"response_format.type must be text, {' or '.join(JSON_FORMATS)}, not {kind!r:.60}.",
    )
    body = INVOKED.format("response_format", kind) + RAW_JSON
    if kind == "json_schema":
        described = wanted.get("json_schema", {})
        require(
            isinstance(described, dict) and "schema" in described,
            "A response_format of type json_schema needs json_schema.schema.",
        )
        body += SCHEMA + _json_block(described["schema"])
    return _option("response-format", body)


def _turn(message: Message, thinking: bool, images: "_Images") -> list[Segment]:
    """What follows an assistant message's opening tag."""

    def written(segments: Iterable[Segment]) -> list[Segment]:
        # Of the special segments, the model writes the markers but no image.
        markers = (OPEN, CLOSE, SEP, END)
        return [
            x._replace(trained=is_trained(message) and (not x.special or x.text in markers))
            for x in segments
        ]

    channels = []
    if thinking:
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        channels += _element("think", images.content(reasoning))
    channels += _element("response", images.content(message.get("content")))
    prompted = len(opening("think"))
    segments = channels[:prompted] + written(channels[prompted:])
    if calls := message.get("tool_calls"):
        segments += written(opening("tools"))
        for index, function in enumerate(map(function_of, calls), 1):
            segments += written(opening("call", {"tool": function["name"], "index": str(index)}))
            arguments = split_arguments(function.get("arguments"))
            if arguments is None:  # Shown as history, but never taught.
                segments += _element("json", images.content(function["arguments"]), type="object")
            for key, kind, text in arguments or ():
                segments += written(_element("argument", images.content(text), key=key, type=kind))
            segments += written(closing("call"))
        segments += written(closing("tools"))
    return segments + written([*closing("message"), Segment(END, True)])


def _with_attributes(messages: Sequence[Message]) -> Iterator[tuple[Message, dict[str, str]]]:
    """The messages in the order that they are shown, each with the attributes of its tag."""
    calls: Sequence[Message] = ()
    answered = 0
    for are_results, run in itertools.groupby(messages, lambda x: x["role"] == "tool"):
        if are_results:
            for result, name in _in_call_order(list(run), calls):
                answered += 1
                if not name and answered <= len(calls):
                    name = function_of(calls[answered - 1])["name"]
                if not name:
                    raise UserError(
                        "A tool's result answers no call of the assistant message before it; give "
                        "it that call's id (in a chat as tool_call_id, or else the tool's name)."
                    )
                yield result, {"role": "tool", "tool": name, "index": str(answered)}
            continue
        for message in run:
            if message["role"] == "assistant":
                calls, answered = message.get("tool_calls") or (), 0
            named = {"name": message["name"]} if message.get("name") else {}
            yield message, {"role": message["role"], **named}


def _in_call_order(
    results: list[Message], calls: Sequence[Message]
) -> list[tuple[Message, str | None]]:
    """Each result with its tool's name. Unless every one has a call's id, none is moved."""
    known = [call.get("id") for call in calls]
    ids = [result.get("tool_call_id") or result.get("id") for result in results]
    if not all(each is not None and each in known for each in ids):
        return [(result, result.get("tool") or result.get("name")) for result in results]
    pairs = sorted(zip(map(known.index, ids), results, strict=True), key=lambda pair: pair[0])
    return [(result, function_of(calls[place])["name"]) for place, result in pairs]


class _Images:
    """Hands out a list of `image_prompts` in order, to image parts and to placeholders in text.

    A function's go to image parts alone, so that no text can take an image.
    """

    def __init__(self, prompts: ImagePrompts):
        self._prompt_for = prompts if callable(prompts) else None
        prompts = None if callable(prompts) else prompts
        is_list = isinstance(prompts, list | tuple) and all(isinstance(x, str) for x in prompts)
        require(prompts is None or is_list, "image_prompts must be a list of strings.")
        self._prompts, self._used = prompts, 0

    def content(self, content: str | Sequence[Message] | None) -> list[Segment]:
        parts = [{"text": content}] if isinstance(content, str) else content or ()
        segments = []
        for part in parts:
            if part.get("type") in IMAGE_PARTS:
                prompt_for = self._prompt_for
                segments.append(Segment(prompt_for(part), True) if prompt_for else self._next())
                continue
            first, *rest = [part["text"]] if self._prompts is None else part["text"].split(IMAGE)
            segments.append(Segment(first))
            for text in rest:
                segments += [self._next(), Segment(text)]
        return segments

    def _next(self) -> Segment:
        prompts, self._used = self._prompts or (), self._used + 1
        return Segment(prompts[self._used - 1] if self._used <= len(prompts) else IMAGE, True)

    def check_all_used(self) -> None:
        count = self._used if self._prompts is None else len(self._prompts)
        require(
            count == self._used,
            f"The messages hold {self._used} image(s), but image_prompts has {count}.",
        )
