"""`/v1/chat/completions`."""

from k3jax.errors import UserError, require
from k3jax.inference.requests import MOST_TOP_LOGPROBS, Request, check_room
from k3jax.server import chat_options
from k3jax.server.answers import Answer, Choice, spelling
from k3jax.server.config import Served
from k3jax.server.fields import Json, field, in_range, sampling, stop_strings
from k3jax.server.known_fields import CHAT, check_fields
from k3jax.text.messages import partial_message, text_of
from k3jax.text.reply import Delta, ReplyParser

CHANNEL_TAG = 3  # Moonshot does not count the tag that opens the reply, which is 3 of K3's tokens.


class ChatAnswer(Answer):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Json, served: Served):
        super().__init__(body, served)
        if served.tokenizer is None:
            raise UserError("This model has no tokenizer; send token ids to /v1/completions.")
        check_fields(body, CHAT)
        tokenizer = self._tokenizer = served.tokenizer
        messages, tools = chat_options.read_messages(body, served.context), body.get("tools")
        choice = chat_options.read_tool_choice(body, messages)
        thinking, effort = chat_options.read_thinking(body, served.thinks)
        options: Json = {
            "thinking": thinking,
            "tool_choice": "required" if isinstance(choice, dict) else choice,
            "response_format": chat_options.read_response_format(body),
        }
        if served.config.strict_sampling:
            body = chat_options.check_strict_sampling(body, thinking)
        each_choice, self._stop = sampling(body, served), stop_strings(body, 5, 32)
        self._needs_call = options["tool_choice"] == "required"
        self._has_logprobs = field(body, "logprobs", bool, False)
        top_logprobs = in_range(body, "top_logprobs", int, 0, 0, MOST_TOP_LOGPROBS)
        require(self._has_logprobs or not top_logprobs, "top_logprobs needs logprobs to be true.")
        parallel = field(body, "parallel_tool_calls", bool, True)

        prompt = tokenizer.encode_chat(messages, tools, thinking_effort=effort, **options)
        limit = self._limit(body, len(prompt))
        shared: Json = {
            "max_new_tokens": limit,
            "top_logprobs": top_logprobs,
            "turn_ends": tokenizer.turn_ends(prompt, messages, **options),
            "grammar": tokenizer.reply_grammar(
                messages, tools, parallel_tool_calls=parallel, **options | {"tool_choice": choice}
            ),
        }
        self.requests = [Request(prompt, **shared, **each) for each in each_choice]
        self.n, partial = len(each_choice), partial_message(messages)
        self._thinking = thinking and not (partial and text_of(partial.get("content")))
        self.uncounted = 0 if partial or tokenizer.chat_template else CHANNEL_TAG

    def _limit(self, body: Json, length: int) -> int:
        context, default = self.served.context, self.served.config.default_max_tokens
        names = ("max_completion_tokens", "max_tokens")
        asked = [in_range(body, name, int, None, 1, 2**31 - 1) for name in names]
        limit = asked[0] or asked[1] or max(min(default or context, context - length), 1)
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
