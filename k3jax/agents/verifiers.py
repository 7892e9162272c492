"""Verifiers. One runs on the host and examines a fork, so its answers never enter a sandbox."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from k3jax.agents.sandboxes.protocol import FileError, Sandbox, SandboxError
from k3jax.agents.threads import in_thread
from k3jax.errors import UserError, where_in


class VerifierError(UserError):
    """It has given no verdict, which is not a verdict of failure."""


class Verdict(NamedTuple):
    score: float  # From 0 to 1. Only 1 is a success.
    feedback: str = ""


class _Watched:
    """A sandbox that notes its own failures, which a verifier might catch and score as 0."""

    def __init__(self, sandbox: Sandbox, failures: list[SandboxError]):
        self._sandbox, self._failures = sandbox, failures

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._sandbox, name)

        def watched(*arguments: Any, **keywords: Any) -> Any:
            try:
                result = method(*arguments, **keywords)
            except SandboxError as error:
                self._failures.append(error)
                raise
            return _Watched(result, self._failures) if name == "fork" else result

        return watched


@dataclasses.dataclass(frozen=True)
class Verifier:
    """Python whose `verify(sandbox)` returns a score, or a score and feedback.

    With a parameter named `reply`, it is also given the text of the agent's last reply.
    """

    source: str
    path: str = "<verifier>"

    def __post_init__(self) -> None:
        try:
            compile(self.source, self.path, "exec")
        except SyntaxError as error:
            raise UserError(f"{self.path}, line {error.lineno}: {error.msg}.") from None

    def __call__(self, sandbox: Sandbox, seconds: float, reply: str = "") -> Verdict:
        try:
            with contextlib.closing(sandbox.fork()) as fork:
                returned = in_thread(lambda: self._run(fork, reply)).result(seconds)
        except FileError as error:  # The agent's doing, like a file that it did not make.
            return Verdict(0.0, str(error))
        except TimeoutError:
            raise VerifierError(
                f"{self.path} gave no verdict in {seconds:g} s; mend it, or raise "
                "budgets.verifier_seconds."
            ) from None
        is_pair = isinstance(returned, tuple) and len(returned) == 2
        score, feedback = returned if is_pair else (returned, "")
        with contextlib.suppress(TypeError, ValueError):
            if not isinstance(score, str | bytes) and 0 <= float(score) <= 1:
                return Verdict(float(score), str(feedback))
        raise VerifierError(
            f"{self.path} must define verify(sandbox), which returns a score from 0 to 1, or that "
            f"and feedback; it gave {returned!r:.60}."
        )

    def _run(self, fork: Sandbox, reply: str) -> Any:
        names: dict[str, Any] = {"__name__": __name__, "__file__": self.path}
        failures: list[SandboxError] = []
        try:
            exec(compile(self.source, self.path, "exec"), names)
            if "verify" not in names:
                return None
            wants_reply = "reply" in inspect.signature(names["verify"]).parameters
            return names["verify"](
                _Watched(fork, failures), **{"reply": reply} if wants_reply else {}
            )
        except (FileError, SandboxError):
            raise
        except (Exception, SystemExit) as error:  # The user's own code.
            raise VerifierError(
                f"A verifier crashed at {where_in(self.path, error)} with {error!r:.200}; to fail "
                "the agent, it must return 0."
            ) from error
        finally:
            if failures:
                raise failures[0]
