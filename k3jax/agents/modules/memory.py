"""Memory: what outlasts a rewrite of the history. None outlasts its episode."""

from k3jax.agents.agent import Agent
from k3jax.agents.sandboxes.protocol import FileError
from k3jax.agents.tools import shortened

MEMORY_FILE = "AGENTS.md"


def notes(agent: Agent) -> None:
    """A tool takes notes, which the harness keeps."""
    kept: list[str] = []

    def remember(note: str) -> str:
        """Keep a note. You will still see it when older turns are gone."""
        kept.append(note)
        return "Noted."

    agent.instructions.append(lambda: "\n- ".join(["Your notes:", *kept]) if kept else "")
    agent.add_tool(remember)


def file(agent: Agent) -> None:
    """A file in the workspace, which the task may provide and subagents see too."""

    def recall() -> str:
        try:
            text = agent.sandbox.read(MEMORY_FILE).decode(errors="replace")
        except FileError:
            text = ""
        text = shortened(text, agent.episode.task.limits.output_bytes)
        held = f" It holds:\n{text}" if text.strip() else ""
        return f"Keep what you must remember in {MEMORY_FILE}.{held}"

    agent.instructions.append(recall)
