"""Prompts that are answered in one reply, with no tools, and scored by a function of that reply."""

import copy
import dataclasses
import inspect
import math
import numbers
import runpy
import sys
from pathlib import Path
from typing import Any

from k3jax.agents.agent import Episode, OutOfBudget
from k3jax.agents.episodes import Trajectory
from k3jax.agents.harness import Harness
from k3jax.agents.policy import ContextFull, Conversation, Policy, Sampling
from k3jax.agents.tasks import Task
from k3jax.errors import UserError, require, users_code, where_in
from k3jax.text.messages import Message


class Reward:
    """The user's `function(reply, record)`, named like mine.py:function."""

    def __init__(self, name: str):
        file, _, self.name = name.rpartition(":")
        require(
            file, f"rl.reward must name a file and its function, as mine.py:reward, not {name}."
        )
        self.path = Path(file)
        require(self.path.is_file(), f"There is no file {file}, for rl.reward.")
        sys.path.append(str(self.path.absolute().parent))  # It may import the modules beside it.
        with users_code(self.path):
            names = runpy.run_path(file)
        self._function: Any = names.get(self.name, "")
        require(callable(self._function), f"{file} has no function {self.name}.")
        try:
            inspect.signature(self._function).bind("", {})
        except TypeError:
            raise UserError(
                f"{self.name} of {file} must take two arguments: one reply's text, and its record."
            ) from None

    def __call__(self, reply: str, record: dict[str, Any]) -> float:
        try:
            score = self._function(reply, record)
        except (Exception, SystemExit) as error:  # The user's own code.
            raise UserError(
                f"{self.name}(reply, record) crashed at {where_in(self.path, error)} with "
                f"{error!r:.200}; for a wrong reply, it must return 0."
            ) from error
        score = score.item() if getattr(score, "shape", None) == () else score
        require(
            isinstance(score, numbers.Real) and math.isfinite(score),
            f"{self.name} of {self.path} must return a finite number; it gave {score!r:.60}.",
        )
        return float(score)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Question(Task):
    messages: list[Message]
    record: dict[str, Any]
    reward: Reward

    @property
    def is_verified(self) -> bool:
        return True

    def __post_init__(self) -> None:
        """Its messages take the place of an objective."""


def answer(question: Question, policy: Policy, sampling: Sampling) -> Trajectory:
    """A reply that is cut off is scored as it stands."""
    episode, conversation = Episode(question, policy, sampling), Conversation([], [])
    conversation.messages += question.messages
    trajectory = Trajectory(
        task=question, harness=Harness(), sampling=sampling, conversations=episode.conversations
    )
    try:
        try:
            episode.ask(conversation)
        except OutOfBudget as budget:
            trajectory.ending = str(budget)
        (reply,) = episode.replies
        trajectory.turns, trajectory.tokens = 1, reply.tokens
        trajectory.answer = reply.message.get("content") or ""
        trajectory.answer_tokens = reply.tokens - reply.thinking_tokens
        # A copy, since the rest of the group is scored by the same record.
        trajectory.score = question.reward(trajectory.answer, copy.deepcopy(question.record))
    except ContextFull:
        trajectory.error = (
            f"{question.name}: the prompt leaves no room for a reply in {policy.context} tokens; "
            "raise data.sequence_length."
        )
    except UserError as error:
        trajectory.error = str(error)
    return trajectory
