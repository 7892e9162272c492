"""A harness is one choice of each kind of module. docs/agents.md describes the notation."""

import dataclasses
import functools
import random
import runpy
from collections.abc import Sequence
from pathlib import Path

from k3jax.agents.agent import Agent, Module
from k3jax.agents.modules import context, discovery, interfaces, memory, prompts, skills, subagents
from k3jax.errors import UserError, require, users_code, where_in


def _nothing(agent: Agent) -> None:
    pass


def _named(*modules: Module) -> dict[str, Module]:
    return {module.__name__: module for module in modules}


MODULES: dict[str, dict[str, Module]] = {
    "tools": _named(interfaces.shell, interfaces.terminal, interfaces.files, interfaces.editor),
    "prompt": {"none": _nothing} | _named(prompts.brief, prompts.terse, prompts.careful),
    "context": {"keep": _nothing} | _named(context.truncate, context.summarise),
    "skills": {"none": _nothing} | _named(skills.on_demand, skills.preloaded),
    "memory": {"none": _nothing} | _named(memory.notes, memory.file),
    "subagents": {"none": _nothing} | _named(subagents.shared, subagents.forked),
    "mcp": _named(discovery.eager, discovery.search),
}
PRESETS = {
    "minimal": "prompt=brief",
    "terminal": "tools=terminal+prompt=terse+context=summarise+memory=file",
    "pair": "tools=files+prompt=careful+context=truncate+memory=notes",
    "assistant": "tools=editor+prompt=careful+context=summarise+skills=on_demand+memory=file"
    "+subagents=shared+mcp=search",
    "random": "+".join(f"{kind}=any" for kind in MODULES),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Harness:
    """Each field names one of `MODULES`, or a function of the user's, as in mine.py:function."""

    tools: str = "shell"
    prompt: str = "none"
    context: str = "keep"
    skills: str = "none"
    memory: str = "none"
    subagents: str = "none"
    mcp: str = "eager"

    def __post_init__(self) -> None:
        for kind, choice in vars(self).items():
            _module(kind, choice)

    @property
    def modules(self) -> list[Module]:
        return [_module(kind, choice) for kind, choice in vars(self).items()]

    @property
    def name(self) -> str:
        """It parses back to this harness."""
        own = [f"{k}={x}" for k, x in vars(self).items() if x != getattr(Harness, k)]
        return "+".join(own) or "tools=shell"

    def place_of(self, error: BaseException) -> str | None:
        """Where it passed through a user's module, if it did."""
        paths = (_path_of(choice) for choice in vars(self).values() if ":" in choice)
        return next((at for path in paths if (at := where_in(path, error)) != str(path)), None)


def draw_harness(mixture: Sequence[str], seed: object) -> Harness:
    """Draws one of the descriptions, and then one of the choices that it leaves for each kind."""
    draws = random.Random(f"harness {seed}")
    choices = parse_harness(draws.choice(mixture))
    return Harness(**{kind: draws.choice(names) for kind, names in choices.items()})


def parse_harness(description: str) -> dict[str, list[str]]:
    """Takes the likes of `minimal`, `pair+context=keep` and `tools=shell|files+prompt=any`."""
    choices: dict[str, list[str]] = {}
    for part in map(str.strip, description.split("+")):
        if part in PRESETS:
            choices |= parse_harness(PRESETS[part])
            continue
        kind, _, names = part.partition("=")
        require(
            kind in MODULES and names,
            f"The harness {description!r} has {part!r}, which is neither a preset "
            f"({', '.join(PRESETS)}) nor like tools=shell, for one of {', '.join(MODULES)}.",
        )
        choices[kind] = list(MODULES[kind]) if names == "any" else names.split("|")
        for name in choices[kind]:
            _module(kind, name)
    return choices


def _module(kind: str, choice: str) -> Module:
    if choice in MODULES[kind]:
        return MODULES[kind][choice]
    file, _, name = choice.rpartition(":")
    require(
        file,
        f"{kind} must be {' or '.join(MODULES[kind])}, or like mine.py:function, not {choice!r}.",
    )
    path = _path_of(choice)
    require(path.is_file(), f"There is no file {file}, for the harness's {kind}.")
    module = _names_in(path).get(name)
    if not callable(module):
        raise UserError(f"{file} has no function {name}.")
    return module


def _path_of(choice: str) -> Path:
    return Path(choice.rpartition(":")[0]).expanduser().absolute()


@functools.cache
def _names_in(path: Path) -> dict[str, object]:
    with users_code(path):
        return runpy.run_path(str(path))
