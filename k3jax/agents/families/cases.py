"""Verifiers that feed a command its input, and compare what it prints on the host."""

import pprint
from collections.abc import Sequence
from typing import NamedTuple

from k3jax.agents.verifiers import Verifier

_SOURCE = """\
COMMAND = {command!r}
CASES = {cases}


def verify(sandbox):
    for given, expected in CASES:
        result = sandbox.run(COMMAND, given.encode())
        if result.exit_code or result.output.strip() != expected:
            return 0{feedback}
    return 1
"""
_FEEDBACK = ', f"Given:\\n{given}\\nExpected:\\n{expected}\\nGot:\\n{result.output}"'


class Case(NamedTuple):
    stdin: str
    expected: str


def verifier(command: str, cases: Sequence[Case], is_public: bool) -> Verifier:
    listed, feedback = pprint.pformat(list(map(tuple, cases))), _FEEDBACK if is_public else ""
    return Verifier(_SOURCE.format(command=command, cases=listed, feedback=feedback))
