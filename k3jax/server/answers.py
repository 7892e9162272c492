"""Puts a response together from its generations as they grow, whether it is streamed or not."""

import abc
import secrets
import time
from typing import Any

from k3jax.inference.generation import Generation
from k3jax.inference.requests import Request
from k3jax.server.bodies import SamplingBody
from k3jax.server.config import Served
from k3jax.server.errors import ApiError
from k3jax.server.fields import Json
from k3jax.text.reply import Delta, ReplyParser
from k3jax.text.tokenizer import Tokenizer


def spelling(tokenizer: Tokenizer | None, token: int) -> str:
    """A name for a token that no other has, even if it is only part of a character."""
    data = tokenizer.bytes_of(token) if tokenizer else b""
    try:
        return data.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Choice:
    """Reads one generation, which another thread is adding to."""

    def __init__(self, index: int, generation: Generation, parser: ReplyParser):
        self.index, self.generation, self.parser = index, generation, parser
        self.count = 0  # Of the ids that are part of the reply.
        self.finish_reason: str | None = None
        self.has_begun = False

    def read(self) -> list[Delta] | None:
        """What has come since the last call, or None if nothing has."""
        generation, parser, before = self.generation, self.parser, self.count
        # The reason is read first: the ids are complete by the time it is set.
        reason, ids, deltas = generation.finish_reason, generation.ids[before:], []
        if reason == "error":
            raise ApiError(500, f"This request failed: {generation.error}")
        is_over = False
        for token in ids:
            # After the last closing tag comes the id that ends the turn, which counts too.
            was_done, self.count = parser.done, self.count + 1
            deltas += parser.feed([token])
            if is_over := was_done or (parser.met_stop_string and not parser.awaits_call):
                break
        if reason or is_over:
            deltas += parser.finish()
            self.finish_reason = parser.finish_reason if parser.done else reason
        return deltas if self.finish_reason or self.count > before else None


class Answer(abc.ABC):
    """A subclass reads its route's request, and sets `requests`, with `n` in a row to a prompt."""

    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str
    requests: list[Request]
    uncounted = 0  # Tokens of each prompt that usage leaves out.

    def __init__(self, body: SamplingBody, served: Served):
        self.served, self.stream, self.n = served, body.stream, body.n
        self._sends_usage = body.stream_options.include_usage
        self.returns_ids = body.return_token_ids
        self._head = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "object": self.CHUNK_OBJECT if self.stream else self.OBJECT,
            "created": int(time.time()),
            "model": served.names[0],
        }
        self.choices: list[Choice] = []

    @abc.abstractmethod
    def parser(self, request: Request) -> ReplyParser: ...

    @abc.abstractmethod
    def pieces(self, choice: Choice, deltas: list[Delta], start: int) -> list[Json]:
        """The fields of a choice in one chunk or more, for the ids from `start` on."""

    @abc.abstractmethod
    def whole_choice(self, choice: Choice) -> Json: ...

    def follow(self, generations: list[Generation]) -> None:
        self.choices = [Choice(i, x, self.parser(x.request)) for i, x in enumerate(generations)]

    @property
    def is_done(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    def advance(self) -> list[Json]:
        """Reads what is new. Returns the chunks that a stream should send."""
        chunks = []
        for choice in self.choices:
            start = choice.count
            if choice.finish_reason or (deltas := choice.read()) is None or not self.stream:
                continue
            pieces = [{"finish_reason": None} | x for x in self.pieces(choice, deltas, start)]
            if self.returns_ids:
                pieces[-1] |= self._ids(choice, start)
            if choice.finish_reason:
                pieces[-1] |= {"finish_reason": choice.finish_reason, "usage": self.usage([choice])}
            choice.has_begun = True
            chunks += [self._head | {"choices": [{"index": choice.index} | x]} for x in pieces]
        if self.is_done and self.stream and self._sends_usage:
            chunks.append(self._head | {"choices": [], "usage": self.usage(self.choices)})
        return chunks

    def whole(self) -> Json:
        choices = [
            {"index": x.index, **self.whole_choice(x), "finish_reason": x.finish_reason}
            | (self._ids(x, 0) if self.returns_ids else {})
            for x in self.choices
        ]
        return self._head | {"choices": choices, "usage": self.usage(self.choices)}

    def usage(self, choices: list[Choice]) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        prompts = [choice.generation for choice in choices[:: self.n]]
        lengths = [x.prompt_length - self.uncounted for x in prompts]
        cached = sum(min(x.cached_tokens or 0, n) for x, n in zip(prompts, lengths, strict=True))
        new = sum(choice.count for choice in choices)
        return {
            "prompt_tokens": sum(lengths),
            "completion_tokens": new,
            "total_tokens": sum(lengths) + new,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "reasoning_tokens": sum(choice.parser.reasoning_tokens for choice in choices)
            },
        }

    def _ids(self, choice: Choice, start: int) -> Json:
        prompt = {} if choice.has_begun else {"prompt_token_ids": choice.generation.request.prompt}
        return {"token_ids": choice.generation.ids[start : choice.count], **prompt}
