"""Skills: instructions for one kind of job, in Markdown files as coding agents keep them."""

import re
from pathlib import Path
from typing import NamedTuple

from k3jax.files import is_clutter
from k3jax.text_files import read_text

_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|\Z)", re.DOTALL)
_DESCRIPTION = re.compile(r"^description:[ \t]*(?:[>|][-+]?)?(.*(?:\n[ \t]+.*)*)", re.MULTILINE)


class Skill(NamedTuple):
    name: str
    description: str
    instructions: str

    def to_text(self) -> str:
        return f"---\ndescription: {self.description}\n---\n{self.instructions}\n"


def skill_files(folder: Path) -> dict[str, Path]:
    """Each NAME.md and NAME/SKILL.md, by its name."""
    found = {path.stem: path for path in folder.glob("*.md")}
    found |= {path.parent.name: path for path in folder.glob("*/SKILL.md")}
    return {k: x for k, x in sorted(found.items()) if not is_clutter(x.relative_to(folder))}


def read_skills(folder: Path) -> tuple[Skill, ...]:
    """With no `description`, a skill's first line is that."""
    return tuple(_parse(name, read_text(path)) for name, path in skill_files(folder).items())


def _parse(name: str, text: str) -> Skill:
    front = _FRONT_MATTER.match(text)
    body = text[front.end() if front else 0 :].strip()
    given = _DESCRIPTION.search(front[1]) if front else None
    description = given[1] if given else body.partition("\n")[0].lstrip("# ")
    return Skill(name, " ".join(description.split()).strip("\"'"), body)
