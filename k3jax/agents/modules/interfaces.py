"""Tool interfaces: different ways to reach the same sandbox."""

import io
import shlex

from k3jax.agents.agent import Agent
from k3jax.agents.tools import ToolError


def _run(agent: Agent, command: str, always_status: bool = False) -> str:
    result = agent.sandbox.run(command)
    status = "[timed out]" if result.timed_out else f"[exit {result.exit_code}]"
    shown = always_status or result.exit_code or not result.output
    notes = ["[output truncated]" if result.truncated else "", status if shown else ""]
    return "\n".join(filter(None, [result.output.rstrip("\n"), *notes]))


def _read(agent: Agent, path: str, first_line: int = 1, numbered: bool = False) -> str:
    data, first = agent.sandbox.read(path), max(first_line, 1)
    most, stream = agent.episode.task.limits.output_bytes, io.BytesIO(data)
    for _ in zip(range(first - 1), stream, strict=False):
        pass  # Never split whole: millions of short lines would take gigabytes.
    lines = [x.decode(errors="replace").removesuffix("\n") for x in io.BytesIO(stream.read(most))]
    shown = [f"{number}\t{x}" if numbered else x for number, x in enumerate(lines, first)]
    if stream.read(1):
        shown.append(f"[cut off at line {first + len(lines) - 1}]")
    return "\n".join(shown) or "[empty]"


def _write(agent: Agent, path: str, text: str, append: bool = False) -> str:
    exists = append and not agent.sandbox.run(f"test -e {shlex.quote(path)}").exit_code
    before = agent.sandbox.read(path) if exists else b""
    agent.sandbox.write(path, before + text.encode(errors="replace"))
    return "Saved."


def _replace(agent: Agent, path: str, old: str, new: str) -> str:
    data, wanted = agent.sandbox.read(path), old.encode(errors="replace")
    if not wanted or data.count(wanted) != 1:
        raise ToolError(
            f"the old text must occur once, not {data.count(wanted) if old else 0} times."
        )
    agent.sandbox.write(path, data.replace(wanted, new.encode(errors="replace")))
    return "Saved."


def shell(agent: Agent) -> None:
    """One shell."""

    def shell(command: str) -> str:
        """Run a shell command."""
        return _run(agent, command)

    agent.add_tool(shell)


def terminal(agent: Agent) -> None:
    """One shell, by another name and schema, which always gives the exit status."""

    def exec_command(cmd: str, workdir: str = ".") -> str:
        """Execute cmd with bash."""
        return _run(agent, f"cd -- {shlex.quote(workdir)} || exit\n{cmd}", always_status=True)

    agent.add_tool(exec_command)


def files(agent: Agent) -> None:
    """File tools, and no way to run anything."""

    def list_files() -> str:
        """List all files."""
        return _run(agent, r"find . -name .git -prune -o -type f -printf '%P\n' | sort")

    def read_file(path: str, first_line: int = 1) -> str:
        """Read a file."""
        return _read(agent, path, first_line)

    def write_file(path: str, text: str, append: bool = False) -> str:
        """Write a file."""
        return _write(agent, path, text, append)

    def edit_file(path: str, old: str, new: str) -> str:
        """Replace text in a file."""
        return _replace(agent, path, old, new)

    for function in (list_files, read_file, write_file, edit_file):
        agent.add_tool(function)


def editor(agent: Agent) -> None:
    """A shell, with separate tools to read, write, edit and search."""

    def bash(command: str) -> str:
        """Run a bash command in the workspace. Each starts in a new shell."""
        return _run(agent, command)

    def read(file_path: str, offset: int = 1) -> str:
        """Show a file with line numbers, from line `offset` on."""
        return _read(agent, file_path, offset, numbered=True)

    def write(file_path: str, content: str) -> str:
        """Create a file, or replace all of one."""
        return _write(agent, file_path, content)

    def edit(file_path: str, old_string: str, new_string: str) -> str:
        """Replace `old_string`, which must occur exactly once in the file."""
        return _replace(agent, file_path, old_string, new_string)

    def grep(pattern: str, path: str = ".") -> str:
        """Find the lines that match an extended regular expression."""
        return _run(agent, shlex.join(["grep", "-rnIE", "-e", pattern, "--", path]))

    for function in (bash, read, write, edit, grep):
        agent.add_tool(function, function.__name__.title())
