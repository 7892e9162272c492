"""From a group's scores to its rollouts' advantages, with effort budgets."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from k3jax.agents.episodes import Trajectory

OVER_BUDGET = -1.0


class Typical(NamedTuple):
    """What the model that a run starts from spends on a domain's tasks."""

    tokens: float
    answer_characters: float


def effort_spent(trajectory: Trajectory) -> int:
    """With a verifier, all that the model wrote. Else its thinking: the judge limits the rest."""
    return trajectory.tokens if trajectory.task.hidden else trajectory.thinking_tokens


def measure_typical(trajectories: Sequence[Trajectory]) -> dict[str, Typical]:
    def typical(own: list[Trajectory]) -> Typical:
        spent = statistics.mean(map(effort_spent, own)), statistics.mean(len(x.answer) for x in own)
        return Typical(*(max(float(x), 1.0) for x in spent))

    sound = [each for each in trajectories if not each.error]
    domains = sorted({each.task.domain for each in sound})
    return {name: typical([x for x in sound if x.task.domain == name]) for name in domains}


def is_over_budget(
    trajectory: Trajectory, limits: Mapping[str, float], typical: Mapping[str, Typical]
) -> bool:
    """`limits` gives each effort's budget, as a multiple of what is typical."""
    task, limit = trajectory.task, limits.get(trajectory.sampling.effort or "")
    if limit is None:
        return False
    usual = task.budgets.typical_tokens or typical[task.domain].tokens
    return effort_spent(trajectory) > limit * usual


def advantages(rewards: Sequence[float]) -> list[float]:
    """Against the group's mean, with no division by its spread."""
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]
