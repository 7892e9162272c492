"""`/v1/chat/completions`."""

from k3jax.inference.requests import Request
from k3jax.server.answers import Choice
from k3jax.server.choices import ChoicesAnswer, spelling
from k3jax.server.config import Served
from k3jax.server.conversation import Conversation
from k3jax.server.fields import Json
from k3jax.text.reply import Delta, ReplyParser


class ChatAnswer(ChoicesAnswer):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, sent: Json, served: Served):
        conversation = self._conversation = Conversation(sent, served)
        super().__init__(conversation.body, served)
        self.requests, self.uncounted = conversation.requests(), conversation.uncounted
        self._tokenizer, self._has_logprobs = conversation.tokenizer, conversation.body.logprobs

    def parser(self, request: Request) -> ReplyParser:
        return self._conversation.parser()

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
