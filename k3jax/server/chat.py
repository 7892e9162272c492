"""`/v1/chat/completions`."""

from collections.abc import Callable

from k3jax.errors import UserError
from k3jax.image_files import from_data_url
from k3jax.inference.requests import ContextExceeded, Request, check_room
from k3jax.model.images import Image, preprocess
from k3jax.server.answers import Answer, Choice, spelling
from k3jax.server.chat_body import ChatBody
from k3jax.server.config import Served
from k3jax.server.fields import Json
from k3jax.text.messages import partial_message, text_of
from k3jax.text.reply import Delta, ReplyParser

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


class ChatAnswer(Answer):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, sent: Json, served: Served):
        if served.tokenizer is None:
            raise UserError("This model has no tokenizer; send token ids to /v1/completions.")
        tokenizer = self._tokenizer = served.tokenizer
        body = ChatBody.read(sent, served)
        thinking = body.thinks(by_default=served.thinks)
        if served.config.strict_sampling:
            body = body.with_strict_sampling(thinking)
        super().__init__(body, served)

        messages, tools, choice = sent["messages"], sent.get("tools"), sent.get("tool_choice")
        options: Json = {
            "thinking": thinking,
            "tool_choice": "required" if isinstance(choice, dict) else choice,
            "response_format": sent.get("response_format"),
        }
        effort = body.effort(tokenizer.efforts) if thinking else "max"
        prompt, images = tokenizer.encode_chat_with_images(
            messages, tools, read=_image_reader(served), thinking_effort=effort, **options
        )
        # The prompt only says that a call is required. The grammar holds it to a named function.
        enforced: Json = {"tool_choice": choice, "parallel_tool_calls": body.parallel_tool_calls}
        shared: Json = {
            "images": images,
            "max_new_tokens": self._limit(body, Request(prompt, images=images).length),
            "top_logprobs": body.top_logprobs,
            "turn_ends": tokenizer.turn_ends(prompt, messages, **options),
            "grammar": tokenizer.reply_grammar(messages, tools, **options | enforced),
        }
        self.requests = [Request(prompt, **shared, **each) for each in body.sampling(served)]

        partial = partial_message(messages)
        self._stop, self._has_logprobs = body.stop, body.logprobs
        self._needs_call = options["tool_choice"] == "required"
        self._thinking = thinking and not (partial and text_of(partial.get("content")))
        self.uncounted = 0 if partial or tokenizer.chat_template else CHANNEL_TAG

    def _limit(self, body: ChatBody, length: int) -> int:
        context, default = self.served.context, self.served.config.default_max_tokens
        room = max(min(default or context, context - length), 1)
        limit = body.max_completion_tokens or body.max_tokens or room
        check_room(length, limit, context)
        return limit

    def parser(self, request: Request) -> ReplyParser:
        parser = self._tokenizer.reply_parser(self._thinking, self._stop)
        parser.awaits_call = self._needs_call
        return parser

    def pieces(self, choice: Choice, deltas: list[Delta], start: int) -> list[Json]:
        first = [] if choice.has_begun else [{"role": "assistant", "content": ""}]
        pieces: list[Json] = [{"delta": delta} for delta in first + deltas]
        if choice.finish_reason or (not pieces and (self._has_logprobs or self.returns_ids)):
            pieces.append({"delta": {}})
        if self._has_logprobs:
            pieces[-1]["logprobs"] = self._logprobs(choice, start)
        return pieces

    def whole_choice(self, choice: Choice) -> Json:
        logprobs = self._logprobs(choice, 0) if self._has_logprobs else None
        return {"message": choice.parser.message, "logprobs": logprobs}

    def whole(self) -> Json:
        ids = {"prompt_token_ids": self.requests[0].prompt} if self.returns_ids else {}
        return super().whole() | ids

    def _logprobs(self, choice: Choice, start: int) -> Json:
        def described(token: int, logprob: float) -> Json:
            name, data = spelling(self._tokenizer, token), self._tokenizer.bytes_of(token)
            return {"token": name, "logprob": logprob, "bytes": list(data)}

        new, generation = slice(start, choice.count), choice.generation
        return {
            "content": [
                described(token, score.logprob)
                | {"top_logprobs": [described(*each) for each in score.top.items()]}
                for token, score in zip(generation.ids[new], generation.scores[new], strict=True)
            ]
        }
