"""A task, and the folder that holds one. docs/agents.md describes the format."""

import dataclasses
import hashlib
import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from k3jax.agents.sandboxes.protocol import MOST_SECONDS, Limits, check_file_names
from k3jax.agents.skills import Skill, read_skills, skill_files
from k3jax.agents.verifiers import Verifier
from k3jax.errors import UserError, require
from k3jax.files import check_version, is_clutter, new_folder
from k3jax.settings import NonNegativeFloat, NonNegativeInt, check_types, from_dict
from k3jax.text_files import read_text

FORMAT_VERSION = 1
MANIFEST = "task.toml"

Count = Annotated[int, Field(ge=1, description="1 or more")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Budgets:
    """Of an episode, with its subagents and summaries."""

    turns: Count = 30
    tokens: Count = 32_768  # That the model writes.
    submissions: NonNegativeInt = 3
    submission_penalty: NonNegativeFloat = 0.05  # For each that fails.
    verifier_seconds: Annotated[float, Field(ge=1, description="1 or more")] = 1800.0
    typical_tokens: Count | None = None  # What effort budgets are multiples of.
    answer_characters: Count | None = None  # A judged answer that is longer loses.

    def __post_init__(self) -> None:
        check_types(self, "budgets.")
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
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)  # "a/" is an empty folder.
    public: Verifier | None = None
    hidden: Verifier | None = None  # With none, a judge compares the answers.
    skills: tuple[Skill, ...] = ()

    def __post_init__(self) -> None:
        require(self.objective.strip(), "the objective is missing; say what the agent is to do.")
        check_file_names(self.files)

    @property
    def is_verified(self) -> bool:
        """Whether an episode is scored on its own, with no judge."""
        return self.hidden is not None

    @property
    def digest(self) -> str:
        """Of all that it asks, gives and checks, wherever it is kept."""
        statement = [getattr(self, x) for x in ("prompt", "domain", "deliverables", "skills")]
        settings = [_toml(vars(x)) for x in (self.budgets, self.limits)]
        files = {name: hashlib.sha256(data).hexdigest() for name, data in self.files.items()}
        sources = [x and x.source for x in (self.public, self.hidden)]
        whole = json.dumps([statement, settings, files, sources], sort_keys=True)
        return hashlib.sha256(whole.encode()).hexdigest()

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
    return Verifier(read_text(path), str(path.absolute())) if _is_there(path) else None


def _is_there(path: Path) -> bool:
    """A link that leads nowhere stands for a part that is lost, not for one that was left out."""
    require(path.exists() or not path.is_symlink(), f"{path} is a link that leads nowhere.")
    return path.exists()


def _entries(folder: Path) -> list[Path]:
    """All that is in it, at any depth, but for clutter. Unlike a glob, it hides no error."""
    if not _is_there(folder):
        return []
    require(folder.is_dir(), f"{folder} must be a folder.")
    found: list[Path] = []
    for parent, folders, files in folder.walk(on_error=_raise):
        found += (parent / name for name in folders + files)
    return sorted(path for path in found if not is_clutter(path.relative_to(folder)))


def _raise(error: OSError) -> None:
    raise error


def _read_files(folder: Path) -> dict[str, bytes]:
    files, entries = {}, _entries(folder)
    parents = {path.parent for path in entries}
    for path in entries:
        name = path.relative_to(folder).as_posix()
        require(
            not path.is_symlink()
            or (path.is_file() and path.resolve().is_relative_to(folder.resolve())),
            f"{path} is a link to a folder, or out of {folder}; put a copy in its place.",
        )
        if path.is_file():
            files[name] = path.read_bytes()
        elif path.is_dir() and path not in parents:
            files[f"{name}/"] = b""
    return files


def unused_parts(folder: Path, task: Task) -> list[str]:
    """What a task's folder holds that no episode reads. A verifier uses the data that it names."""
    sources = "".join(x.source for x in (task.public, task.hidden) if x)
    known = (MANIFEST, "files", "skills", "public.py", "hidden.py")
    others = (x for x in sorted(folder.iterdir()) if not x.name.startswith("."))
    paths = [x for x in others if x.name not in known and x.name not in sources]
    paths += [x for x in _entries(folder / "files") if not (x.is_file() or x.is_dir())]
    read = set(skill_files(folder / "skills").values())
    skills = (x for x in _entries(folder / "skills") if not x.is_dir())
    paths += [x for x in skills if x not in read]
    unused = [str(x) for x in paths if not is_clutter(x.relative_to(folder))]
    # A key that nothing reads is not refused, since its task may be judged another day.
    judges = {
        "deliverables": task.deliverables,
        "answer_characters": task.budgets.answer_characters,
    }
    keys = [key for key, value in judges.items() if value and task.hidden]
    return unused + [f"{key} in {folder / MANIFEST} (only a judge reads it)" for key in keys]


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
            (path / name).mkdir() if name.endswith("/") else (path / name).write_bytes(data)


def _toml(values: Mapping[str, Any]) -> str:
    """JSON's strings, numbers and lists are TOML's too."""
    given = {key: value for key, value in values.items() if value is not None}
    return "".join(f"{key} = {json.dumps(x, ensure_ascii=False)}\n" for key, x in given.items())
