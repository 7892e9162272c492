"""Subagents: the same model and harness on an empty context, out of the same budgets."""

import contextlib

from k3jax.agents.agent import Agent, OutOfBudget
from k3jax.agents.policy import ContextFull
from k3jax.agents.sandboxes.protocol import Sandbox
from k3jax.agents.tools import ToolError


def _run_child(agent: Agent, sandbox: Sandbox, prompt: str) -> str:
    try:
        return Agent(agent.episode, sandbox, agent.modules, agent.depth + 1).run(prompt)
    except (ContextFull, OutOfBudget) as error:
        if isinstance(error, OutOfBudget) and str(error) != "context":
            raise
        raise ToolError("the subagent ran out of context.") from None


def shared(agent: Agent) -> None:
    """A worker in the same sandbox."""

    def delegate(instructions: str) -> str:
        """Have a subagent do part of the work. It sees only the instructions and the workspace."""
        return _run_child(agent, agent.sandbox, instructions)

    if not agent.depth:
        agent.add_tool(delegate)


def forked(agent: Agent) -> None:
    """An explorer in a fork, of whose work only the report comes back."""

    def explore(question: str) -> str:
        """Have a subagent answer a question, in a copy of the workspace that is then discarded."""
        with contextlib.closing(agent.sandbox.fork()) as fork:
            agent.episode.sandboxes.append(fork)
            try:
                return _run_child(agent, fork, question)
            finally:
                agent.episode.sandboxes.remove(fork)

    if not agent.depth:
        agent.add_tool(explore)
