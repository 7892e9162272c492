"""One change to a list in a file: small enough for a tiny model to learn."""

import random
import zlib
from typing import NamedTuple

from k3jax.agents.tasks import Budgets, Task
from k3jax.agents.verifiers import Verifier

FILES = ("shopping", "pantry", "garden", "market", "orders", "recipe", "picnic", "stock")
WORDS = (
    *("apple", "bread", "carrot", "fig", "grape", "honey", "kale", "lemon"),
    *("mango", "nut", "olive", "plum", "rice", "salt", "tomato", "yam"),
)
OBJECTIVES = {
    "append": ("Add {word} at the end of {file}.", "Append a line with {word} to {file}."),
    "overwrite": ("Make {word} the only line of {file}.", "Keep nothing but {word} in {file}."),
    "remove": ("Remove {word} from {file}.", "Delete the line with {word} in {file}."),
    "mark": ("Mark {word} as done in {file}.", "Write done after {word} in {file}."),
}
_VERIFIER = """\
EXPECTED = {expected!r}


def verify(sandbox):
    listed = sandbox.run("grep -H '' " + " ".join(EXPECTED)).output.splitlines()
    return listed == [f"{{path}}:{{line}}" for path, lines in EXPECTED.items() for line in lines]
"""


class Edit(NamedTuple):
    kind: str
    file: str
    word: str


def draw_edit(draws: random.Random, held_out: bool) -> Edit:
    """One pair of a file and a word in five is held out, whatever the kind."""
    while True:
        file, word = f"{draws.choice(FILES)}.txt", draws.choice(WORDS)
        if (zlib.crc32(f"{file} {word}".encode()) % 5 == 0) == held_out:
            return Edit(draws.choice(list(OBJECTIVES)), file, word)


def task_for(edit: Edit, draws: random.Random) -> Task:
    kind, file, word = edit
    before = [word, *draws.sample([x for x in WORDS if x != word], 2)]
    draws.shuffle(before)
    after = {
        "append": [*before, word],
        "overwrite": [word],
        "remove": [x for x in before if x != word],
        "mark": [f"{x} done" if x == word else x for x in before],
    }[kind]
    bystander = {f"{draws.choice([x for x in FILES if f'{x}.txt' != file])}.txt": before[::-1]}
    files = {file: before} | bystander
    return Task(
        name="edit",
        domain="edit",
        objective=draws.choice(OBJECTIVES[kind]).format(word=word, file=file),
        files={name: "".join(f"{x}\n" for x in lines).encode() for name, lines in files.items()},
        hidden=Verifier(_VERIFIER.format(expected={file: after} | bystander)),
        budgets=Budgets(turns=8),
    )


def generate(draws: random.Random, held_out: bool) -> Task:
    return task_for(draw_edit(draws, held_out), draws)
