"""The loop of one agent: the model replies, its calls are run, and their results go back."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Sequence

from k3jax.agents.mcp_servers import McpServers
from k3jax.agents.policy import ContextFull, Conversation, Policy, Reply, Sampling
from k3jax.agents.sandboxes.protocol import Sandbox
from k3jax.agents.tasks import Task
from k3jax.agents.tools import Tool, tool
from k3jax.text.messages import Message, function_of

Module = Callable[["Agent"], None]


class OutOfBudget(Exception):
    """Ends the episode. Its text is the budget's name."""


@dataclasses.dataclass
class Episode:
    """What an agent shares with its subagents."""

    task: Task
    policy: Policy
    sampling: Sampling
    mcp: McpServers | None = None
    sandboxes: list[Sandbox] = dataclasses.field(default_factory=list)  # Those that are open.
    conversations: list[Conversation] = dataclasses.field(default_factory=list)
    replies: list[Reply] = dataclasses.field(default_factory=list)

    def ask(self, conversation: Conversation, max_tokens: int | None = None) -> Message:
        """Adds the model's reply to the conversation. The sandboxes are paused until it comes."""
        budgets = self.task.budgets
        left = budgets.tokens - sum(reply.tokens for reply in self.replies)
        if len(self.replies) >= budgets.turns or left <= 0:
            raise OutOfBudget("turns" if left > 0 else "tokens")
        digest = hashlib.sha256(f"{self.sampling.seed} {len(self.replies)}".encode()).digest()
        sampling = self.sampling._replace(seed=int.from_bytes(digest[:4]) >> 1)
        for sandbox in self.sandboxes:
            sandbox.pause()
        try:
            reply = self.policy.reply(conversation, sampling, min(left, max_tokens or left))
        finally:
            for sandbox in self.sandboxes:
                sandbox.resume()
        if not any(conversation is known for known in self.conversations):
            self.conversations.append(conversation)
        conversation.messages.append(reply.message)
        self.replies.append(reply)
        may_be_cut = max_tokens is not None and max_tokens < left  # As a summary may.
        if reply.is_cut_off and not may_be_cut:  # Half a call must not be run.
            raise OutOfBudget("tokens" if reply.tokens >= left else "context")
        return reply.message


class Agent:
    """Each of a harness's modules is called with it once, and equips it.

    Attributes:
        instructions: The paragraphs of the system prompt. A function among them is called again
            whenever the history is rewritten.
        before_turn: Functions that are called before each of its turns.
        depth: 0, or 1 for a subagent.
    """

    def __init__(
        self, episode: Episode, sandbox: Sandbox, modules: Sequence[Module], depth: int = 0
    ):
        self.episode, self.sandbox, self.modules, self.depth = episode, sandbox, modules, depth
        self.instructions: list[str | Callable[[], str]] = []
        self.before_turn: list[Callable[[], None]] = []
        self.tools: dict[str, Tool] = {}
        self.conversation = Conversation([], [])
        self._undeclared: list[Tool] = []
        for module in modules:
            module(self)

    def add_tool(self, function: Tool | Callable[..., str], name: str | None = None) -> None:
        """Midway, it is declared by a message, which leaves the history and its cache as it is."""
        added = function if isinstance(function, Tool) else tool(function, name)
        if added.name not in self.tools:
            self._undeclared.append(added)
        self.tools[added.name] = added

    @property
    def history(self) -> list[Message]:
        return [x for x in self.conversation.messages if x["role"] != "system"]

    @property
    def fullness(self) -> float:
        """The share of the model's context that the conversation takes."""
        policy = self.episode.policy
        return policy.count(self.conversation, self.episode.sampling) / policy.context

    def rewrite(self, history: Iterable[Message]) -> None:
        """Starts a new conversation. What the model wrote in the last is not trained on again."""
        paragraphs = (x if isinstance(x, str) else x() for x in self.instructions)
        system = "\n\n".join(filter(None, paragraphs))
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        messages += [x | {"weight": 0} if x["role"] == "assistant" else x for x in history]
        tools = [x.declaration for x in self.tools.values()]
        self.conversation = Conversation(tools, messages, density=self.conversation.density)
        self._undeclared = []

    def run(self, prompt: str) -> str:
        """Returns the first reply that calls no tool. Raises OutOfBudget or ContextFull."""
        self.rewrite([{"role": "user", "content": prompt}])
        while True:
            context = self.episode.policy.context
            try:
                message = self._take_turn()
            except ContextFull:
                if self.episode.policy.context == context:
                    raise
                continue  # It is smaller than was thought, and the hooks may yet make room.
            if not message.get("tool_calls"):
                return message.get("content") or ""
            for call in message["tool_calls"]:
                result = {"role": "tool", "tool_call_id": call["id"], "content": self._call(call)}
                self.conversation.messages.append(result)

    def _take_turn(self) -> Message:
        for hook in self.before_turn:
            hook()
        if self._undeclared:
            declared, self._undeclared = [x.declaration for x in self._undeclared], []
            self.conversation.messages.append({"role": "system", "tools": declared})
        return self.episode.ask(self.conversation)

    def _call(self, call: Message) -> str:
        name, arguments = function_of(call)["name"], function_of(call).get("arguments", "")
        if name not in self.tools:
            return f"Error: there is no such tool, only {', '.join(self.tools)}."
        return self.tools[name](arguments)
