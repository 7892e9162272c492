"""From a group's scores to its rollouts' advantages, with effort budgets."""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from k3jax.agents.episodes import Trajectory
from k3jax.agents.questions import Question
from k3jax.agents.tasks import Task
from k3jax.errors import require
from k3jax.rl.samples import Sample, sample_of
from k3jax.rl.teachers import teacher_for

OVER_BUDGET = -1.0


class Typical(NamedTuple):
    """What the model that a run starts from spends on one kind of task."""

    tokens: float
    answer_characters: float


def effort_spent(trajectory: Trajectory) -> int:
    """All that the model wrote, but for an answer whose length a judge limits."""
    return trajectory.tokens - (0 if trajectory.task.is_verified else trajectory.answer_tokens)


def kind_of(task: Task) -> str:
    """Tasks of one kind share what is typical. With a verifier and without, effort differs."""
    return f"{task.domain}, {'verified' if task.is_verified else 'unverified'}"


def measure_typical(trajectories: Sequence[Trajectory]) -> dict[str, Typical]:
    def typical(kind: str) -> Typical:
        own = [each for each in trajectories if kind_of(each.task) == kind]
        sound = [each for each in own if not each.error]
        require(sound, f"Every episode of its kind ({kind}) failed: {own[0].error}")
        columns = [effort_spent(x) for x in sound], [len(x.answer) for x in sound]
        return Typical(*(max(statistics.fmean(column), 1.0) for column in columns))

    return {kind: typical(kind) for kind in sorted({kind_of(x.task) for x in trajectories})}


@dataclasses.dataclass(frozen=True)
class Grader:
    limits: Mapping[str, float]  # Each effort's budget, as a multiple of what is typical.
    typical: Mapping[str, Typical]
    teachers: Sequence[str] = ()

    def typical_of(self, task: Task) -> Typical:
        require(
            kind_of(task) in self.typical,
            f"The run began with no task like {task.name} ({kind_of(task)}); start a new one.",
        )
        return self.typical[kind_of(task)]

    def is_over_budget(self, trajectory: Trajectory) -> bool:
        task, limit = trajectory.task, self.limits.get(trajectory.sampling.effort or "")
        if limit is None:
            return False
        usual = task.budgets.typical_tokens or self.typical_of(task).tokens
        return effort_spent(trajectory) > limit * usual

    def reward(self, trajectory: Trajectory) -> float | None:
        """None after an error, and for a task that only a teacher scores."""
        if trajectory.score is None or trajectory.error:
            return None
        return OVER_BUDGET if self.is_over_budget(trajectory) else trajectory.reward

    def samples(self, group: Sequence[Trajectory]) -> Iterator[Sample]:
        """An advantage is against the group's mean, with no division by its spread.

        A rollout with an error is left out, since it says nothing of the policy.
        """
        sound = [(each, self.reward(each) or 0.0) for each in group if not each.error]
        for each, reward in sound:
            advantage = reward - statistics.mean(other for _, other in sound)
            effort = each.sampling.effort or ""
            teacher = teacher_for(self.teachers, each.task.domain, effort)
            yield from (sample_of(x.trace, advantage, effort, teacher) for x in each.conversations)

    def metrics(self, sound: Sequence[Trajectory]) -> dict[str, float]:
        columns: dict[str, Sequence[float]] = {
            "reward": [x for x in map(self.reward, sound) if x is not None],
            "success": [each.is_success for each in sound if each.task.is_verified],
            "over_budget": [self.is_over_budget(each) for each in sound if self.limits],
            "episode_tokens": [each.tokens for each in sound],
        }
        return {name: statistics.fmean(values) for name, values in columns.items() if values}

    def describe(self, group: Sequence[Trajectory]) -> dict[str, Any]:
        if isinstance(group[0].task, Question):
            own: dict[str, Any] = {"replies": [each.answer for each in group]}
        else:
            own = {"harness": group[0].harness.name}
        return {
            "task": group[0].task.name,
            **own,
            "effort": group[0].sampling.effort,
            "rewards": [self.reward(each) for each in group],
            "endings": [each.error or each.ending for each in group],
        }
