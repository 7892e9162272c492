"""One attempt at a task, from a new sandbox to the hidden verifier's score."""

import contextlib
import dataclasses
from typing import Any

from k3jax.agents.agent import Agent, Episode, OutOfBudget
from k3jax.agents.harness import Harness
from k3jax.agents.mcp_servers import McpServers
from k3jax.agents.policy import ContextFull, Conversation, Policy, Sampling
from k3jax.agents.sandboxes.protocol import Backend, FileError, Sandbox, SandboxError
from k3jax.agents.tasks import Task
from k3jax.agents.tools import ToolError, shortened
from k3jax.errors import UserError


@dataclasses.dataclass(kw_only=True)
class Trajectory:
    task: Task
    harness: Harness
    sampling: Sampling
    conversations: list[Conversation]  # More than one, with subagents or a rewritten history.
    ending: str = "answer"  # Or the budget that ran out: turns, tokens or context.
    answer: str = ""  # The last reply, and the task's deliverables.
    turns: int = 0
    tokens: int = 0
    answer_tokens: int = 0  # Those of the last reply, if it is an answer, without its thinking.
    failed_submissions: int = 0
    score: float | None = None  # The hidden verifier's or a judge's. None if there is neither.
    void_games: int = 0  # Those of its games for which the judge gave no verdict.
    error: str | None = None  # What failed that was not the agent. There is then no score.

    @property
    def is_success(self) -> bool:
        return self.score is not None and self.score >= 1

    @property
    def reward(self) -> float:
        assert self.score is not None
        return self.score - self.failed_submissions * self.task.budgets.submission_penalty

    def records(self) -> list[dict[str, Any]]:
        """Its conversations, as lines of a file for fine-tuning."""
        effort = {"reasoning_effort": self.sampling.effort} if self.sampling.effort else {}
        return [
            {"messages": each.messages, "tools": each.tools, **effort}
            for each in self.conversations
        ]


def run_episode(
    task: Task,
    harness: Harness,
    policy: Policy,
    backend: Backend,
    sampling: Sampling = Sampling(),  # noqa: B008
    mcp: McpServers | None = None,
) -> Trajectory:
    """The state is scored however the agent ends, even out of budget."""
    episode = Episode(task, policy, sampling, mcp)
    trajectory = Trajectory(
        task=task, harness=harness, sampling=sampling, conversations=episode.conversations
    )
    try:
        with contextlib.closing(_create(backend, task)) as sandbox:
            episode.sandboxes.append(sandbox)
            agent = Agent(episode, sandbox, harness.modules)
            _allow_submissions(agent, trajectory)
            try:
                agent.run(task.prompt)
            except OutOfBudget as budget:
                trajectory.ending = str(budget)
            except ContextFull:
                trajectory.ending = "context"
            said = [x.get("content") or "" for x in agent.history if x["role"] == "assistant"]
            delivered = [_deliverable(sandbox, path) for path in task.deliverables]
            reply = "".join(said[-1:])
            trajectory.answer = "".join([reply, *delivered])
            if task.hidden:
                trajectory.score = task.hidden(sandbox, task.budgets.verifier_seconds, reply).score
    except UserError as error:
        trajectory.error = str(error)
    except Exception as error:
        if not (place := harness.place_of(error)):
            raise
        trajectory.error = f"A harness's module crashed at {place} with {error!r:.200}."
    if trajectory.error:  # The sandbox may fail as it is closed, after the verdict.
        trajectory.score = None
    trajectory.turns = len(episode.replies)
    trajectory.tokens = sum(reply.tokens for reply in episode.replies)
    if episode.replies and not (last := episode.replies[-1]).message.get("tool_calls"):
        trajectory.answer_tokens = last.tokens - last.thinking_tokens
    return trajectory


def _create(backend: Backend, task: Task) -> Sandbox:
    try:
        return backend.create(task.files, task.limits)
    except FileError as error:
        raise SandboxError(f"The files of {task.name} cannot be set up. {error}") from error


def _allow_submissions(agent: Agent, trajectory: Trajectory) -> None:
    public, left = trajectory.task.public, trajectory.task.budgets.submissions
    if not (public and left):
        return

    def submit() -> str:
        """Check the workspace against the public cases. Submissions are few; a failure costs."""
        nonlocal left
        if not left:
            raise ToolError("there are no submissions left.")
        left -= 1
        reply = agent.episode.replies[-1].message.get("content") or ""
        score, feedback = public(agent.sandbox, trajectory.task.budgets.verifier_seconds, reply)
        trajectory.failed_submissions += score < 1
        said = f"{'Passed' if score == 1 else 'Failed'}, with {left} submission(s) left."
        return f"{said}\n{shortened(feedback, trajectory.task.limits.output_bytes)}".strip()

    agent.add_tool(submit)


def _deliverable(sandbox: Sandbox, path: str) -> str:
    try:
        return f"\n\nThe file {path}:\n{sandbox.read(path).decode(errors='replace')}"
    except FileError as error:
        return f"\n\nThe file {path} cannot be read ({error})."
