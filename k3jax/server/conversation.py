"""The one request that all three chat protocols become: its prompt, and the engine's work."""

from collections.abc import Callable

from k3jax.errors import UserError, require
from k3jax.image_files import from_data_url
from k3jax.inference.requests import ContextExceeded, Request, check_room
from k3jax.model.images import Image, preprocess
from k3jax.server.chat_body import ChatBody
from k3jax.server.config import Served
from k3jax.server.fields import Json
from k3jax.server.strict import within_moonshots_limits
from k3jax.text.messages import partial_message, read_tool_choice, text_of
from k3jax.text.reply import ReplyParser

CHANNEL_TAG = 3  # Moonshot does not count the tag that opens the reply, which is 3 of K3's tokens.


def _image_reader(served: Served) -> Callable[[object], Image]:
    """It takes only data URLs, and stops decoding once the images alone would fill the context."""
    count = 0

    def read(url: object) -> Image:
        nonlocal count
        assert served.model
        image = preprocess(from_data_url(url), served.model)
        if (count := count + len(image)) > served.context:
            cause = "The images alone exceed it; send fewer or smaller ones."
            raise ContextExceeded(served.context, cause)
        return image

    return read


class Conversation:
    """`sent` is the body of a chat completion, or if it `is_translated`, stands for another."""

    def __init__(self, sent: Json, served: Served, is_translated: bool = False):
        if served.tokenizer is None:
            raise UserError("This model has no tokenizer; send token ids to /v1/completions.")
        self.served, self.tokenizer = served, served.tokenizer
        body = ChatBody.read(sent, served)
        thinking = body.thinks(by_default=served.thinks)
        is_strict = served.config.strict_sampling
        if is_strict:
            body = within_moonshots_limits(body, thinking, is_translated)
        self.body = body

        self._messages, self._tools = body.as_rendered(sent["messages"]), sent.get("tools")
        self._opens_reply = body.is_partial or body.add_generation_prompt is not False
        self._mode, _ = read_tool_choice(body.choice)
        # The prompt only says whether a call is required. The grammar holds it to the named tools.
        self._options: Json = {
            "thinking": thinking,
            "tool_choice": self._mode if sent.get("tool_choice") else None,
            "response_format": sent.get("response_format"),
        }
        self.prompt, self.images = self.tokenizer.encode_chat_with_images(
            self._messages,
            self._tools,
            read=_image_reader(served),
            thinking_effort=body.effort(self.tokenizer.efforts, is_strict) if thinking else "max",
            add_generation_prompt=self._opens_reply,
            **self._options,
        )
        self.length = Request(self.prompt, images=self.images).length

        partial = partial_message(self._messages)
        self._begins_in_reasoning = thinking and not (partial and text_of(partial.get("content")))
        self.uncounted = 0 if partial or self.tokenizer.chat_template else CHANNEL_TAG

    @property
    def prompt_tokens(self) -> int:
        """As usage counts them."""
        return self.length - self.uncounted

    @property
    def room(self) -> int:
        """For new tokens. It is 1 if there is none, which `requests` then refuses."""
        return max(self.served.context - self.length, 1)

    def requests(self, limit: int | None = None) -> list[Request]:
        """One for each choice. `limit` stands in for the body's own limit on new tokens."""
        body, tokenizer, served = self.body, self.tokenizer, self.served
        require(
            self._opens_reply,
            "This route does not take an add_generation_prompt of false, unless "
            "continue_final_message is true.",
        )
        default = max(served.config.default_max_tokens or served.context, body.min_tokens)
        limit = limit or body.max_completion_tokens or body.max_tokens or min(default, self.room)
        check_room(self.length, limit, served.context)
        enforced: Json = {
            "tool_choice": body.choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "structured_outputs": body.structure,
        }
        shared: Json = {
            "images": self.images,
            "top_logprobs": body.top_logprobs,
            "closing_ids": tokenizer.closing_ids if body.min_tokens else (),
            "turn_ends": tokenizer.turn_ends(self.prompt, self._messages, **self._options),
            "grammar": tokenizer.reply_grammar(
                self._messages, self._tools, **self._options | enforced
            ),
        }
        return [Request(self.prompt, **shared, **each) for each in body.sampling(served, limit)]

    def parser(self) -> ReplyParser:
        parser = self.tokenizer.reply_parser(self._begins_in_reasoning, self.body.stop)
        parser.awaits_call = self._mode == "required"
        return parser
