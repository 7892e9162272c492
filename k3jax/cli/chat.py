"""`k3jax chat`."""

import argparse
import contextlib
import dataclasses
import os
import re
import shlex
import signal
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from k3jax.checkpoints.loading import Checkpoint
from k3jax.cli.models import keep_programs_on_disk, load_model, thinks_by_default
from k3jax.errors import UserError, require
from k3jax.files import as_path, parse_any_json
from k3jax.inference.engine import Engine
from k3jax.inference.requests import Request, check_sampling
from k3jax.model.images import preprocess
from k3jax.text.arguments import split_arguments
from k3jax.text.messages import Message, effort_options
from k3jax.text.reply import Delta
from k3jax.text.tokenizer import Tokenizer, load_tokenizer

IMAGE_COMMAND = "/image"
_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")  # A reply must not drive the terminal.


class _Screen:
    """Shows deltas as they come, with a label wherever their kind changes."""

    def __init__(self) -> None:
        self._kind: str | None = None

    def show(self, deltas: Iterable[Delta]) -> None:
        for delta in deltas:
            [(kind, text)] = delta.items()
            if kind == "tool_calls":
                function = text[0]["function"]
                if "name" in function:
                    self.end()
                    self._write("call", f"{function['name']} ")
                self._write("call", function["arguments"])
            else:
                self._write("assistant" if kind == "content" else "thinking", text)

    def _write(self, kind: str, text: str) -> None:
        if kind != self._kind:
            self.end()
            self._kind, text = kind, f"{kind}: {text}"
        print(_CONTROL.sub("\ufffd", text), end="", flush=True)

    def end(self) -> None:
        if self._kind:
            print(flush=True)
        self._kind = None


def _ask(label: str) -> str:
    """Piped input is echoed, so that the output reads as a transcript."""
    label = _CONTROL.sub("\ufffd", label) + ": "
    if sys.stdin.isatty():
        return input(label)
    text = input().lstrip("\ufeff").removesuffix("\r")
    print(label + text, flush=True)
    return text


def _unquoted(path: str) -> str:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    try:
        return path if os.path.exists(path) else " ".join(shlex.split(path))
    except ValueError:
        return path


def _ask_user(engine: Engine) -> str | list[Message]:
    """A message's content. An image that cannot be used is reported, and the chat goes on."""
    parts: list[Message] = []
    while True:
        command, _, path = (text := _ask("user")).strip().partition(" ")
        if command == IMAGE_COMMAND:
            try:
                require(path, f"Give a file, as in {IMAGE_COMMAND} photo.jpg.")
                image = preprocess(_unquoted(os.path.expanduser(path.strip())), engine.config)
                used = len(image) + sum(len(part["image"]) for part in parts)
                require(
                    used < engine.sizes.context, "That is too large for the context; shrink it."
                )
                parts.append({"type": "image", "image": image})
            except UserError as error:
                print(f"[{error}]")
        elif command:
            return [*parts, {"type": "text", "text": text}] if parts else text


def _read_tools(name: str) -> Any:
    path = as_path(name)
    require(path.is_file(), f"There is no file {name}; --tools takes a JSON list of tools.")
    value = parse_any_json(path.read_bytes(), name)
    return value.get("tools", [value]) if isinstance(value, dict) else value


def _is_whole(call: Message) -> bool:
    arguments = call["function"]["arguments"]
    return bool(arguments) and split_arguments(arguments) is not None


@contextlib.contextmanager
def _caught_interrupt() -> Iterator[list[int]]:
    """Ctrl-C ends a reply, not the chat. It must not break into the middle of an engine's step."""
    received: list[int] = []

    def remember(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    previous = signal.signal(signal.SIGINT, remember)
    try:
        yield received
    finally:
        signal.signal(signal.SIGINT, previous)


def _reply(
    engine: Engine, tokenizer: Tokenizer, asked: Request, options: argparse.Namespace
) -> Message:
    parser, screen = tokenizer.reply_parser(options.thinking_effort != "none"), _Screen()
    request = dataclasses.replace(
        asked,
        max_new_tokens=min(options.max_new_tokens, max(engine.sizes.context - asked.length, 1)),
        temperature=options.temperature,
        top_p=options.top_p,
        seed=options.seed,
        stop_ids=[*parser.stop_ids, *engine.config.stop_ids],
    )
    with _caught_interrupt() as interrupted, contextlib.closing(engine.stream(request)) as ids:
        for token in ids:
            screen.show(parser.feed([token]))
            if parser.done or interrupted:
                break
    screen.show(parser.finish())
    screen.end()
    message = parser.message
    if parser.finish_reason == "length":
        print("[The reply was cut off. --max_new_tokens sets its limit.]")
    calls = message.get("tool_calls", [])
    return message | {"tool_calls": [call for call in calls if _is_whole(call)]}


def run(options: argparse.Namespace) -> None:
    check_sampling(options.max_new_tokens, options.temperature, options.top_p, options.seed)
    Checkpoint(options.model)
    tokenizer = load_tokenizer(options.model)
    usual = "max" if thinks_by_default(options.model) else "none"
    effort = options.thinking_effort = options.thinking_effort or usual
    template = effort_options(effort)
    if options.tools:
        template["tools"] = _read_tools(options.tools)
    try:
        tokenizer.encode_chat([{"role": "user", "content": "Hi"}], **template)
    except UserError as error:
        raise UserError(f"{options.tools or options.model}: {error}") from None
    keep_programs_on_disk()
    engine = Engine(load_model(options), slots=1)
    messages = [{"role": "system", "content": options.system}] if options.system else []
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Gives `input` its editing and history.
        print("Ctrl-C stops a reply, and Ctrl-D ends the chat.")
        if engine.config.vision_layers:
            print(f"{IMAGE_COMMAND} PATH adds an image to your next message.")

    with contextlib.suppress(EOFError):
        while True:
            # The user plays the tools, if there are any.
            calls = messages[-1].get("tool_calls", []) if messages and options.tools else []
            for call in calls:
                result = _ask(f"result of {call['function']['name']}")
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            if not calls:
                messages.append({"role": "user", "content": _ask_user(engine)})
            prompt, images = tokenizer.encode_chat_with_images(
                messages, read=lambda x: x, **template
            )
            messages.append(_reply(engine, tokenizer, Request(prompt, images=images), options))
    if sys.stdin.isatty():
        print()
