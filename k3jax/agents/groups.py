"""Groups of attempts at one task, each attempt on a thread of its own."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple

from k3jax.agents.episodes import Trajectory, run_episode
from k3jax.agents.harness import Harness
from k3jax.agents.judge import Judge
from k3jax.agents.mcp_servers import McpServers
from k3jax.agents.policy import Policy, Sampling
from k3jax.agents.questions import Question, answer
from k3jax.agents.sandboxes.protocol import Backend
from k3jax.agents.tasks import Task
from k3jax.agents.threads import in_thread


class Attempt(NamedTuple):
    harness: Harness
    sampling: Sampling


Work = tuple[Task, Sequence[Attempt]]


class Group(NamedTuple):
    size: int
    scored: Future[list[Trajectory]]  # Done once all have ended, and any judge has compared them.


@dataclasses.dataclass
class Arena:
    """What episodes run on."""

    policy: Policy
    backend: Backend | None  # Questions need none.
    judge: Judge | None = None
    mcp: McpServers | None = None

    def start(
        self,
        task: Task,
        attempts: Sequence[Attempt],
        longest: int | None = None,
        turns: threading.Semaphore | None = None,
    ) -> Group:
        """`longest` is the judge's verbosity budget. `turns` bounds the episodes at once."""

        def begin(harness: Harness, sampling: Sampling) -> Future[Trajectory]:
            if isinstance(task, Question):
                return in_thread(lambda: answer(task, self.policy, sampling), turns)
            assert self.backend
            parts = (task, harness, self.policy, self.backend, sampling, self.mcp)
            return in_thread(lambda: run_episode(*parts), turns)

        def score() -> list[Trajectory]:
            trajectories = [future.result() for future in running]
            if self.judge and not task.is_verified:
                self.judge.score(trajectories, longest)
            return trajectories

        running = [begin(*attempt) for attempt in attempts]
        return Group(len(running), in_thread(score))

    def run(
        self,
        work: Sequence[Work],
        parallel: int,
        on_group: Callable[[list[Trajectory]], None] = lambda _: None,
    ) -> list[Trajectory]:
        """Keeps `parallel` attempts going. The results come in the order of `work`."""
        groups: list[Group] = []
        open_groups: list[Group] = []
        turns = threading.Semaphore(parallel)

        def finish_some() -> None:
            wait([x.scored for x in open_groups], return_when=FIRST_COMPLETED)
            for group in [x for x in open_groups if x.scored.done()]:
                open_groups.remove(group)
                on_group(group.scored.result())

        for task, attempts in work:
            while sum(group.size for group in open_groups) >= parallel:
                finish_some()
            groups.append(self.start(task, attempts, turns=turns))
            open_groups.append(groups[-1])
        while open_groups:
            finish_some()
        return [trajectory for group in groups for trajectory in group.scored.result()]
