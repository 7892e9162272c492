"""Fix a fault in a function. It is checked on inputs that the visible tests do not have."""

import json
import random
import shlex
from typing import Any, NamedTuple

from k3jax.agents.families.cases import Case, verifier
from k3jax.agents.tasks import Task


class Function(NamedTuple):
    """Of `values`, a list of whole numbers, and `n`, which is from 1 to 4."""

    name: str
    description: str
    body: str
    faults: tuple[tuple[str, str], ...]  # Each replaces the first text with the second.


FUNCTIONS = (
    Function(
        "window_sums",
        "The sum of every run of n neighbouring values, in order.",
        "return [sum(values[i : i + n]) for i in range(len(values) - n + 1)]",
        (("- n + 1", "- n"), ("i : i + n", "i : i + n - 1"), ("range(", "range(1, ")),
    ),
    Function(
        "rotate",
        "The values moved n places to the right, with those that fall off coming round.",
        "cut = len(values) - n % len(values)\nreturn values[cut:] + values[:cut]",
        (
            ("len(values) - n", "n"),
            ("n % len(values)", "min(n, len(values))"),
            ("[:cut]", "[1:cut]"),
        ),
    ),
    Function(
        "largest_distinct",
        "The n largest distinct values, or all if there are fewer, the largest first.",
        "distinct = set(values)\nreturn sorted(distinct, reverse=True)[:n]",
        (("set(", "list("), ("reverse=True", "reverse=False"), ("[:n]", "[: n + 1]")),
    ),
    Function(
        "limit_repeats",
        "The values in order, but with each kept only the first n times that it occurs.",
        "kept = []\nfor value in values:\n    if kept.count(value) < n:\n"
        "        kept.append(value)\nreturn kept",
        (("< n", "<= n"), ("kept.count", "values.count"), ("return kept", "return sorted(kept)")),
    ),
    Function(
        "running_peak",
        "For each place, the largest of the value there and the n values before it.",
        "return [max(values[max(i - n, 0) : i + 1]) for i in range(len(values))]",
        (("max(i - n, 0)", "0"), ("i - n,", "i - n + 1,"), ("i + 1]", "i + 2]")),
    ),
    Function(
        "chunks",
        "The values in lists of n, of which the last may be shorter.",
        "return [values[i : i + n] for i in range(0, len(values), n)]",
        (("len(values), n", "len(values) - n + 1, n"), (", n)]", ")]"), ("i + n]", "n]")),
    ),
)
HELD_OUT_FUNCTIONS = (
    Function(
        "clamp",
        "The values, each brought into the range from -n to n.",
        "return [max(-n, min(value, n)) for value in values]",
        (("max(-n", "max(0"), ("min(value, n)", "value"), ("value, n)", "value, n - 1)")),
    ),
    Function(
        "jumps",
        "The places whose value differs by n or more from the one before.",
        "return [i for i in range(1, len(values)) if abs(values[i] - values[i - 1]) >= n]",
        (("range(1, ", "range("), (">= n", "> n"), ("abs(", "(")),
    ),
    Function(
        "drop_every",
        "The values without every nth one, counting from 1.",
        "return [value for place, value in enumerate(values, 1) if place % n]",
        (("values, 1", "values"), ("place % n", "place != n"), ("place % n", "value % n")),
    ),
)
_DRIVER = (
    "import json, sys; from solution import {name}; inputs = json.load(sys.stdin); "
    "print(json.dumps([{name}(*each) for each in inputs]))"
)


def source_of(function: Function, fault: tuple[str, str] = ("", "")) -> str:
    body = "".join(f"    {line}\n" for line in function.body.replace(*fault, 1).splitlines())
    return f'def {function.name}(values, n):\n    """{function.description}"""\n{body}'


def _results(source: str, name: str, inputs: list[Any]) -> list[Any]:
    """Runs this file's own functions, never an agent's."""
    names: dict[str, Any] = {}
    exec(source, names)
    return [names[name](*each) for each in inputs]


def generate(draws: random.Random, held_out: bool) -> Task:
    function = draws.choice(HELD_OUT_FUNCTIONS if held_out else FUNCTIONS)
    name, sound = function.name, source_of(function)
    faulty = source_of(function, draws.choice(function.faults))

    def telling_inputs(count: int) -> list[Any]:
        """The fault shows on at least one."""
        while True:
            lists = (draws.choices(range(-6, 7), k=draws.randint(1, 9)) for _ in range(count))
            inputs = [[values, draws.randint(1, 4)] for values in lists]
            if _results(sound, name, inputs) != _results(faulty, name, inputs):
                return inputs

    def case(inputs: list[Any]) -> Case:
        return Case(json.dumps(inputs), json.dumps(_results(sound, name, inputs)))

    visible, command = telling_inputs(3), f"python3 -c {shlex.quote(_DRIVER.format(name=name))}"
    pairs = zip(visible, _results(sound, name, visible), strict=True)
    asserts = "".join(
        f"assert {name}({values}, {n}) == {wanted}\n" for (values, n), wanted in pairs
    )
    tests = f'from solution import {name}\n\n{asserts}print("All tests pass.")\n'
    return Task(
        name="repair",
        domain="repair",
        objective=(
            f"`{name}` in solution.py does not do what its docstring says, and `python3 tests.py` "
            "fails. Fix the function."
        ),
        constraints=("Keep its name and arguments.", "It must print nothing."),
        files={"solution.py": faulty.encode(), "tests.py": tests.encode()},
        public=verifier(command, [case(visible)], is_public=True),
        hidden=verifier(command, [case(telling_inputs(60))], is_public=False),
    )
