"""Verifiers. One runs on the host and examines a fork, so its answers never enter a sandbox."""

import contextlib
import dataclasses
import numbers
from typing import Any, NamedTuple

from k3jax.agents.sandboxes.protocol import FileError, Sandbox, SandboxError
from k3jax.errors import UserError, where_in


class VerifierError(UserError):
    """It has given no verdict, which is not a verdict of failure."""


class Verdict(NamedTuple):
    score: float  # From 0 to 1. Only 1 is a success.
    feedback: str = ""


@dataclasses.dataclass(frozen=True)
class Verifier:
    """Python whose `verify(sandbox)` returns a score, or a score and feedback."""

    source: str
    path: str = "<verifier>"

    def __post_init__(self) -> None:
        try:
            compile(self.source, self.path, "exec")
        except SyntaxError as error:
            raise UserError(f"{self.path}, line {error.lineno}: {error.msg}.") from None

    def __call__(self, sandbox: Sandbox) -> Verdict:
        with contextlib.closing(sandbox.fork()) as fork:
            names: dict[str, Any] = {"__name__": __name__, "__file__": self.path}
            try:
                exec(compile(self.source, self.path, "exec"), names)
                returned: Any = names["verify"](fork) if "verify" in names else None
            except FileError as error:  # The agent's doing: a file that should be there is not.
                return Verdict(0.0, str(error))
            except SandboxError:
                raise
            except (Exception, SystemExit) as error:  # The user's own code.
                raise VerifierError(
                    f"A verifier crashed at {where_in(self.path, error)} with {error!r:.200}."
                ) from error
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        score, feedback = returned if is_pair else (returned, "")
        if not (isinstance(score, numbers.Real) and 0 <= float(score) <= 1):
            raise VerifierError(
                f"{self.path} must define verify(sandbox), which returns a score from 0 to 1, or "
                f"that and feedback; it gave {returned!r:.60}."
            )
        return Verdict(float(score), str(feedback))
