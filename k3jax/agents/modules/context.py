"""Context management: what happens when a conversation nears the model's limit."""

from k3jax.agents.agent import Agent
from k3jax.agents.policy import ContextFull
from k3jax.text.messages import Message

FULL = 0.75  # Of the context. The rest is room for the next reply, or for a summary.
ROOMY = 0.5  # Each rewrite costs the prefix cache, so one should last for some turns.
SUMMARY_SHARE = 0.15
_SUMMARISE = (
    "Your context is nearly full. Call no tool. Write what you have done and found, and what is "
    "left to do: you will go on from that and the task alone."
)


def _turn_starts(history: list[Message]) -> list[int]:
    return [place for place, message in enumerate(history) if message["role"] == "assistant"]


def _shorten(agent: Agent, share: float) -> None:
    """Drops the oldest turns but the last, and then halves that one's results."""
    while agent.fullness > share and (starts := _turn_starts(history := agent.history)):
        if len(starts) > 1:
            agent.rewrite(history[: starts[0]] + history[starts[1] :])
        elif agent.fullness > FULL and any(map(_is_long_result, history)):
            agent.rewrite(_halved(x) if _is_long_result(x) else x for x in history)
        else:
            return


def _is_long_result(message: Message) -> bool:
    return message["role"] == "tool" and len(message["content"]) > 100


def _halved(message: Message) -> Message:
    text, quarter = message["content"], len(message["content"]) // 4
    return message | {"content": f"{text[:quarter]}\n[...]\n{text[-quarter:]}"}


def truncate(agent: Agent) -> None:
    """Keeps the task and the latest turns."""
    agent.before_turn.append(lambda: _shorten(agent, ROOMY) if agent.fullness > FULL else None)


def summarise(agent: Agent) -> None:
    """Has the model write a summary, which replaces every turn so far."""
    task: list[str] = []

    def compact() -> None:
        task[:] = task or [agent.history[0]["content"]]
        if agent.fullness <= FULL or not _turn_starts(agent.history):
            return
        if agent.fullness > 1 - SUMMARY_SHARE:  # One long result can leave no room for a summary.
            _shorten(agent, FULL)
        agent.conversation.messages.append({"role": "user", "content": _SUMMARISE})
        most = max(int(agent.episode.policy.context * SUMMARY_SHARE), 1)
        try:
            summary = agent.episode.ask(agent.conversation, most).get("content") or ""
        except ContextFull:
            agent.conversation.messages.pop()
            raise
        agent.rewrite([{"role": "user", "content": f"{task[0]}\n\nYour work so far:\n{summary}"}])

    agent.before_turn.append(compact)
