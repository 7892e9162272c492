"""What an agent needs of a model."""

import dataclasses
from typing import NamedTuple, Protocol

from k3jax.text.messages import Message


@dataclasses.dataclass
class Trace:
    """A conversation's ids, as the model read and wrote them. The lists are equally long."""

    ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)  # The sampler's own, or 0.
    versions: list[int] = dataclasses.field(default_factory=list)  # Of the writing weights, or -1.
    messages: int = 0  # How many of the conversation's they cover.


@dataclasses.dataclass
class Conversation:
    """It only ever grows. To rewrite its history, an agent starts another."""

    tools: list[Message]
    messages: list[Message]
    trace: Trace = dataclasses.field(default_factory=Trace)  # If the policy works on ids.
    density: float | None = None  # If it does not: the tokens of a byte, as last counted.


class Sampling(NamedTuple):
    temperature: float = 1.0
    effort: str | None = None  # low, high or max, or none for no thinking. None: the model's own.
    seed: int = 0


class Reply(NamedTuple):
    message: Message
    tokens: int  # All that the model wrote.
    thinking_tokens: int = 0
    is_cut_off: bool = False


class ContextFull(Exception):
    """The conversation leaves the model no room to reply."""


class Policy(Protocol):
    """Many threads may call it at once."""

    context: int  # The most tokens of a conversation. If it is a guess, ContextFull may lower it.

    def count(self, conversation: Conversation, sampling: Sampling) -> int:
        """The tokens of its prompt, or an estimate."""

    def reply(self, conversation: Conversation, sampling: Sampling, max_tokens: int) -> Reply:
        """Raises ContextFull."""
