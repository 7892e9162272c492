"""The response that chat and text completions share: a list of choices, whole or in chunks."""

import abc
import json
import secrets
import time

from k3jax.server.answers import Answer, Choice
from k3jax.server.bodies import ChoicesBody
from k3jax.server.config import Served
from k3jax.server.errors import ApiError
from k3jax.server.fields import Json
from k3jax.text.reply import Delta
from k3jax.text.tokenizer import Tokenizer


def spelling(tokenizer: Tokenizer | None, token: int) -> str:
    """A name for a token that no other has, even if it is only part of a character."""
    data = tokenizer.bytes_of(token) if tokenizer else b""
    try:
        return data.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChoicesAnswer(Answer):
    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, body: ChoicesBody, served: Served):
        self.served, self.stream, self.n = served, body.stream, body.n
        self._sends_usage = body.stream_options.include_usage
        self.returns_ids = body.return_token_ids
        self._head = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "object": self.CHUNK_OBJECT if self.stream else self.OBJECT,
            "created": int(time.time()),
            "model": served.names[0],
        }

    @abc.abstractmethod
    def pieces(self, choice: Choice, deltas: list[Delta], start: int) -> list[Json]:
        """The fields of a choice in one chunk or more, for the ids from `start` on."""

    @abc.abstractmethod
    def whole_choice(self, choice: Choice) -> Json: ...

    def advance(self) -> str:
        chunks = []
        for choice in self.choices:
            start = choice.count
            if choice.finish_reason or (deltas := choice.read()) is None or not self.stream:
                continue
            pieces = [{"finish_reason": None} | x for x in self.pieces(choice, deltas, start)]
            if self.returns_ids:
                pieces[-1] |= self._ids(choice, start)
            if choice.finish_reason:
                pieces[-1] |= {"finish_reason": choice.finish_reason} | self._usage([choice])
            choice.has_begun = True
            chunks += [self._head | {"choices": [{"index": choice.index} | x]} for x in pieces]
        if self.is_done and self.stream and self._sends_usage:
            chunks.append(self._head | {"choices": []} | self._usage(self.choices))
        return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)

    def ending(self, failure: ApiError | None) -> str:
        return f"data: {json.dumps(failure.body) if failure else '[DONE]'}\n\n"

    def whole(self) -> Json:
        choices = [
            {"index": x.index, **self.whole_choice(x), "finish_reason": x.finish_reason}
            | (self._ids(x, 0) if self.returns_ids else {})
            for x in self.choices
        ]
        return self._head | {"choices": choices} | self._usage(self.choices)

    def _usage(self, choices: list[Choice]) -> Json:
        usage = self.usage(choices)
        return {
            "usage": {
                "prompt_tokens": usage.prompt,
                "completion_tokens": usage.new,
                "total_tokens": usage.prompt + usage.new,
                "prompt_tokens_details": {"cached_tokens": usage.cached},
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
            }
        }

    def _ids(self, choice: Choice, start: int) -> Json:
        prompt = {} if choice.has_begun else {"prompt_token_ids": choice.generation.request.prompt}
        return {"token_ids": choice.generation.ids[start : choice.count], **prompt}
