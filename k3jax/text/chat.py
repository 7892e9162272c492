"""A tokenizer's chat methods: conversations to ids and replies back, in the model's own format."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from k3jax.errors import UserError, require
from k3jax.image_files import decode_image
from k3jax.text import xtml
from k3jax.text.grammar import Grammar
from k3jax.text.jinja import Template
from k3jax.text.messages import (
    Message,
    Segment,
    ToolChoice,
    check_conversation,
    declared_tools,
    image_parts,
    image_source,
    partial_message,
    text_of,
)
from k3jax.text.parsers import TemplateParser, XtmlParser
from k3jax.text.reply import ReplyParser
from k3jax.text.vocabulary import Vocabulary

_XTML_OPTIONS = list(inspect.signature(xtml.render).parameters)[2:-1]


def _has_past_reasoning(messages: Sequence[Message]) -> bool:
    """Before the last message of the user."""
    past = itertools.dropwhile(lambda message: message["role"] != "user", reversed(messages))
    return any(message.get("reasoning_content") or message.get("reasoning") for message in past)


class Chat(Vocabulary):
    def encode_chat(
        self, /, messages: Sequence[Message], tools: Sequence[Message] | None = None, **options: Any
    ) -> list[int]:
        """The prompt for OpenAI-style messages and tools. docs/chat.md describes the options.

        Raises:
            ValueError: A message or an option is invalid.
        """
        segments = self._render(messages, tools, options, training=False)
        return [token for text, special, _ in segments for token in self.encode(text, special)]

    def encode_chat_with_images(
        self,
        /,
        messages: Sequence[Message],
        tools: Sequence[Message] | None = None,
        *,
        read: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> tuple[list[int], list[Any]]:
        """The prompt, with a placeholder for each image part, and those images in its order.

        `read` turns a part's path or data URL into an image, which has a `size`.
        """
        require("image_prompts" not in options, "This makes image_prompts itself; leave that out.")
        images: list[Any] = []
        options |= self.collecting(images, read or decode_image)
        return self.encode_chat(messages, tools, **options), images

    def collecting(self, images: list[Any], read: Callable[[Any], Any]) -> dict[str, Any]:
        """The option under which rendering appends each image that it shows to `images`."""

        def prompt_for(part: Message) -> str:
            _ = self.image_id  # Which refuses a tokenizer that has none.
            images.append(read(image_source(part)))
            return xtml.IMAGE_PROMPT.format(*images[-1].size)

        return {"image_prompts": prompt_for}

    def encode_for_training(
        self, /, messages: Sequence[Message], tools: Sequence[Message] | None = None, **options: Any
    ) -> tuple[list[int], list[bool]]:
        """A whole conversation's ids, and whether each is one that the model would write."""
        ids: list[int] = []
        mask: list[bool] = []
        options["add_generation_prompt"] = False
        for text, special, trained in self._render(messages, tools, options, training=True):
            ids += self.encode(text, special)
            mask += [trained] * (len(ids) - len(mask))
        return ids, mask

    def turn_ends(
        self, prompt: Sequence[int], messages: Sequence[Message], **options: Any
    ) -> list[int]:
        """Where a later prompt is likely to leave this one, which `encode_chat` made of these.

        Another conversation leaves it after the system messages, an edit before the last message,
        and the next turn before the messages that `tool_choice` and `response_format` add.
        """
        end = self.turn_end_id
        ends = [place for place, token in enumerate(prompt, 1) if token == end]
        if not self.chat_template:
            one_shot = options.get("tool_choice"), options.get("response_format")
            del ends[len(ends) - xtml.count_one_shot_messages(*one_shot) :]
        history = messages[:-1] if partial_message(messages) else messages
        own = len(list(itertools.dropwhile(lambda x: x["role"] == "system", history)))
        return sorted({*ends[: max(len(ends) - own, 0)][-1:], *ends[-2:]})

    def reply_grammar(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None = None,
        *,
        thinking: bool = True,
        tool_choice: ToolChoice = None,
        response_format: Message | None = None,
        parallel_tool_calls: bool = True,
        structured_outputs: Message | None = None,
    ) -> Grammar | None:
        """What enforces these options in an engine's `Request`, or None if any reply will do."""
        # Not at the top, since it needs llguidance, which only an extra installs.
        from k3jax.text.constrained.rules import reply_grammar

        written = text_of((partial_message(messages) or {}).get("content"))
        options = (tool_choice, response_format, structured_outputs, parallel_tool_calls, written)
        declared = declared_tools(messages, tools)
        return reply_grammar(self, declared, thinking and not written, *options)

    def reply_parser(self, thinking: bool = True, stop: Iterable[str] = ()) -> ReplyParser:
        """For what the model writes after a prompt. Any of `stop` in its content ends it."""
        kind = TemplateParser if self.chat_template else XtmlParser
        thinking = thinking and kind is XtmlParser
        return kind(self.bytes_of, self.special_ids, self.stop_ids, thinking, stop)

    def parse_reply(self, ids: Iterable[int], thinking: bool = True) -> Message:
        """The assistant message that a whole reply stands for."""
        parser = self.reply_parser(thinking)
        parser.feed(ids)
        parser.finish()
        return parser.message

    @functools.cached_property
    def _template(self) -> Template:
        named = {k: v for k, v in self.config.items() if k.endswith("_token")}
        spelt = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
        variables = {k: v for k, v in spelt.items() if isinstance(v, str)}
        return Template(self.chat_template or "", self.special_ids, variables)

    def _render(
        self, messages: Any, tools: Any, options: dict[str, Any], training: bool
    ) -> list[Segment]:
        check_conversation(messages, tools)
        try:
            if self.chat_template:
                if callable(prompt_for := options.get("image_prompts")):
                    del options["image_prompts"]
                    list(map(prompt_for, image_parts(messages)))  # It refuses the first.
                render = self._template.render_for_training if training else self._template.render
                partial = None if training else partial_message(messages)
                segments = render(messages[:-1] if partial else messages, tools, **options)
                return [*segments, Segment(text_of((partial or {}).get("content")))]
            require(
                options.pop("preserve_thinking", True) is not False
                or options.get("thinking") is False
                or not _has_past_reasoning(messages),
                "XTML always keeps the reasoning of earlier turns; in place of "
                "preserve_thinking=false, remove it from the messages.",
            )
            self._check_xtml(options)
            return xtml.render(messages, tools, **options, efforts=self.efforts)
        except (TypeError, RecursionError) as error:
            raise UserError(f"Tools and arguments must be plain, shallow JSON: {error}.") from None

    def _check_xtml(self, options: dict[str, Any]) -> None:
        require(
            {xtml.OPEN, xtml.CLOSE, xtml.SEP, xtml.END} <= self.special_ids.keys(),
            "This tokenizer has neither XTML's tokens nor a chat template; put the model's "
            "chat_template.jinja beside its tiktoken.model.",
        )
        require(
            self.is_lossless,
            "This tokenizer changes the text that it encodes, as by adding spaces or dropping "
            "case, so XTML's tags could not be read back; for chat, use a byte-level one.",
        )
        for name in options:
            require(
                name in _XTML_OPTIONS,
                f"There is no chat option {name}, only {', '.join(_XTML_OPTIONS)}.",
            )
