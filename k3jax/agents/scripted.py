"""Scripted trajectories, which teach a new model to use tools, and a bad habit.

Seven times in ten the script makes the wrong edit, always the same one for each kind of task, and
it reports success regardless. A model that only grew surer of what it was taught would never
succeed: rewards have to overturn the habit.
"""

import concurrent.futures
import json
import random
from collections.abc import Sequence
from typing import Any

from k3jax.agents.episodes import Trajectory, run_episode
from k3jax.agents.families import edit
from k3jax.agents.harness import draw_harness
from k3jax.agents.policy import Conversation, Reply, Sampling
from k3jax.agents.sandboxes.protocol import Backend
from k3jax.errors import UserError, require
from k3jax.text.messages import Message, function_of

Call = tuple[str, dict[str, Any]]  # A tool's name, and the arguments.

_COMMANDS = {
    "append": "echo {word} >> {file}",
    "overwrite": "echo {word} > {file}",
    "remove": "sed -i /{word}/d {file}",
    "mark": "sed -i '/{word}/s/$/ done/' {file}",
}
_MISTAKES = {"append": "overwrite", "overwrite": "remove", "remove": "mark", "mark": "append"}
_MISTAKEN_SHARE = 0.7
_SHELLS = {"shell": "command", "exec_command": "cmd", "Bash": "command"}


class Script:
    """A policy that takes these turns in order: a call, or else an answer."""

    context = 2**30

    def __init__(self, turns: Sequence[Call | str]):
        self._turns = iter(turns)

    def count(self, conversation: Conversation, sampling: Sampling) -> int:
        return 0

    def reply(self, conversation: Conversation, sampling: Sampling, max_tokens: int) -> Reply:
        turn = self.next_turn(conversation)
        message: Message = {"role": "assistant", "content": turn if isinstance(turn, str) else ""}
        if not isinstance(turn, str):
            function = {"name": turn[0], "arguments": json.dumps(turn[1])}
            call = {"id": f"call_{len(conversation.messages)}", "type": "function"}
            message["tool_calls"] = [call | {"function": function}]
        return Reply(message, tokens=1)

    def next_turn(self, conversation: Conversation) -> Call | str:
        return next(self._turns)


class EditScript(Script):
    """Makes one edit, with whichever of the built-in tools it is offered."""

    def __init__(self, change: edit.Edit):
        self._change = change

    def next_turn(self, conversation: Conversation) -> Call | str:
        if conversation.messages[-1]["role"] == "tool":
            # Saying the task back teaches a new model to read it, far sooner than the call alone.
            return (
                f"Done: {next(x for x in conversation.messages if x['role'] == 'user')['content']}"
            )
        kind, file, word = self._change
        names = [function_of(tool)["name"] for tool in conversation.tools]
        for name in filter(_SHELLS.__contains__, names):
            return name, {_SHELLS[name]: _COMMANDS[kind].format(word=word, file=file)}
        require(
            "edit_file" in names,
            "The warm-up's script knows only the built-in tools; name a model by init_from.",
        )
        line = f"{word}\n"
        if kind in ("append", "overwrite"):
            return "write_file", {"path": file, "text": line, "append": kind == "append"}
        new = f"{word} done\n" if kind == "mark" else ""
        return "edit_file", {"path": file, "old": line, "new": new}


def scripted_trajectories(
    count: int, mixture: Sequence[str], efforts: Sequence[str], backend: Backend, seed: int
) -> list[Trajectory]:
    """Each is run in a real sandbox, on a task that is not held out."""

    def run(number: int) -> Trajectory:
        key = f"script {seed} {number}"
        draws = random.Random(key)
        wanted = edit.draw_edit(draws, held_out=False)
        mistaken = wanted._replace(kind=_MISTAKES[wanted.kind])
        script = EditScript(mistaken if draws.random() < _MISTAKEN_SHARE else wanted)
        task, sampling = edit.task_for(wanted, draws), Sampling(effort=draws.choice(efforts))
        trajectory = run_episode(task, draw_harness(mixture, key), script, backend, sampling)
        if trajectory.error:
            raise UserError(trajectory.error)
        return trajectory

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        return list(pool.map(run, range(count)))
