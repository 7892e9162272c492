"""Follows a request's generations as they grow. Each protocol makes its response from them."""

import abc
from typing import NamedTuple

from k3jax.inference.generation import Generation
from k3jax.inference.requests import Request
from k3jax.server.errors import ApiError
from k3jax.server.fields import Json
from k3jax.text.reply import Delta, ReplyParser


class Usage(NamedTuple):
    prompt: int
    cached: int  # Of the prompt's.
    new: int
    reasoning: int  # Of the new ones.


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
            parser.heeds_stop_strings = self.count > generation.request.min_new_tokens
            deltas += parser.feed([token])
            if is_over := was_done or bool(parser.met_stop_string and not parser.awaits_call):
                break
        if reason or is_over:
            deltas += parser.finish()
            self.finish_reason = parser.finish_reason if parser.done else reason
        return deltas if self.finish_reason or self.count > before else None


class Answer(abc.ABC):
    """A subclass reads its route's request, and sets `requests`, with `n` in a row to a prompt."""

    requests: list[Request]
    stream: bool
    choices: list[Choice]
    n = 1
    uncounted = 0  # Tokens of each prompt that usage leaves out.

    @abc.abstractmethod
    def parser(self, request: Request) -> ReplyParser: ...

    @abc.abstractmethod
    def advance(self) -> str:
        """Reads what is new. Returns the server-sent events that a stream should send."""

    @abc.abstractmethod
    def ending(self, failure: ApiError | None) -> str:
        """A stream's last events."""

    @abc.abstractmethod
    def whole(self) -> Json:
        """The response, if it is not streamed."""

    def heartbeat(self) -> str:
        """Events that tell the client of a silent stream to go on waiting, if there are such."""
        return ""

    def follow(self, generations: list[Generation]) -> None:
        self.choices = [Choice(i, x, self.parser(x.request)) for i, x in enumerate(generations)]

    @property
    def is_done(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    def usage(self, choices: list[Choice]) -> Usage:
        """A prompt counts once, however many choices it has."""
        prompts = [choice.generation for choice in choices[:: self.n]]
        lengths = [x.prompt_length - self.uncounted for x in prompts]
        return Usage(
            prompt=sum(lengths),
            cached=sum(min(x.cached_tokens or 0, n) for x, n in zip(prompts, lengths, strict=True)),
            new=sum(choice.count for choice in choices),
            reasoning=sum(choice.parser.reasoning_tokens for choice in choices),
        )
