"""A task, and the folder that holds one. docs/agents.md describes the format."""

import dataclasses
import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from k3jax.agents.sandboxes.protocol import MOST_SECONDS, Limits, check_file_names
from k3jax.agents.skills import Skill, read_skills
from k3jax.agents.verifiers import Verifier
from k3jax.errors import UserError, require
from k3jax.files import check_version, is_clutter, new_folder
from k3jax.settings import check_types, from_dict
from k3jax.text_files import read_text

FORMAT_VERSION = 1
MANIFEST = "task.toml"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Budgets:
    """Of an episode, with its subagents and summaries."""

    turns: int = 30
    tokens: int = 32_768  # That the model writes.
    submissions: int = 3
    submission_penalty: float = 0.05  # For each that fails.
    verifier_seconds: float = 1800.0
    typical_tokens: int | None = None  # What effort budgets are multiples of.
    answer_characters: int | None = None  # A judged answer that is longer loses.

    def __post_init__(self) -> None:
        check_types(self, "budgets.")
        for name, value in vars(self).items():
            least = 0 if name.startswith("submission") else 1
            require(
                value is None or value >= least,
                f"budgets.{name} must be {least} or more, not {value}.",
            )
        require(self.verifier_seconds <= MOST_SECONDS, "budgets.verifier_seconds is over a week.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Statement:
    """What task.toml holds."""

    objective: str = ""
    constraints: tuple[str, ...] = ()
    domain: str = "general"
    deliverables: tuple[str, ...] = ()  # The files that a judge reads, besides the answer.
    budgets: Budgets = Budgets()
    limits: Limits = dataclasses.field(default_factory=Limits)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(Statement):
    name: str
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    public: Verifier | None = None
    hidden: Verifier | None = None  # With none, a judge compares the answers.
    skills: tuple[Skill, ...] = ()

    def __post_init__(self) -> None:
        require(self.objective.strip(), "the objective is missing; say what the agent is to do.")
        check_file_names(self.files)

    @property
    def prompt(self) -> str:
        """All that the agent is told of it."""
        constraints = "".join(f"\n- {each}" for each in self.constraints)
        return self.objective.strip() + (f"\n\nConstraints:{constraints}" if constraints else "")


def read_task(folder: str | os.PathLike[str]) -> Task:
    path = Path(folder).expanduser()
    manifest = path / MANIFEST
    require(manifest.is_file(), f"{folder} is not a task: it has no {MANIFEST}.")
    text = read_text(manifest)
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{manifest} is not valid TOML: {error}.") from None
    version = values.pop("format_version", 1)
    require(isinstance(version, int), f"{manifest}: format_version must be a whole number.")
    check_version({"format_version": version}, FORMAT_VERSION, manifest)
    parts: dict[str, Any] = {
        "files": _read_files(path / "files"),
        "public": _read_verifier(path / "public.py"),
        "hidden": _read_verifier(path / "hidden.py"),
        "skills": read_skills(path / "skills"),
    }
    try:
        return Task(name=path.resolve().name, **vars(from_dict(Statement, values)), **parts)
    except UserError as error:
        said = str(error).replace("config key", "key").replace("docs/config.md", "docs/agents.md")
        raise UserError(f"{manifest}: {said}") from None


def _read_verifier(path: Path) -> Verifier | None:
    return Verifier(read_text(path), str(path.absolute())) if path.exists() else None


def _read_files(folder: Path) -> dict[str, bytes]:
    files = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        require(
            not path.is_symlink()
            or (path.is_file() and path.resolve().is_relative_to(folder.resolve())),
            f"{path} is a link to a folder, or out of {folder}; put a copy in its place.",
        )
        if path.is_file() and not is_clutter(name):
            files[name.as_posix()] = path.read_bytes()
    return files


def write_task(task: Task, folder: str | os.PathLike[str]) -> None:
    """Makes a new folder, which `read_task` reads back."""
    values = {"format_version": FORMAT_VERSION}
    values |= {field.name: getattr(task, field.name) for field in dataclasses.fields(Statement)}
    tables = {name: vars(values.pop(name)) for name in ("budgets", "limits")}
    manifest = _toml(values) + "".join(f"\n[{name}]\n{_toml(x)}" for name, x in tables.items())
    texts = {MANIFEST: manifest} | {f"skills/{x.name}.md": x.to_text() for x in task.skills}
    verifiers = {"public.py": task.public, "hidden.py": task.hidden}
    texts |= {name: verifier.source for name, verifier in verifiers.items() if verifier}
    files = {f"files/{name}": data for name, data in task.files.items()}
    with new_folder(folder) as path:
        for name, data in (files | {name: x.encode() for name, x in texts.items()}).items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(data)


def _toml(values: Mapping[str, Any]) -> str:
    """JSON's strings, numbers and lists are TOML's too."""
    given = {key: value for key, value in values.items() if value is not None}
    return "".join(f"{key} = {json.dumps(x, ensure_ascii=False)}\n" for key, x in given.items())
