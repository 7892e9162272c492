"""Which task, harness and effort each group gets. They follow from the seed and its number."""

import collections
import math
import random
from collections.abc import Sequence

from k3jax.agents.groups import Attempt, Work
from k3jax.agents.harness import draw_harness, parse_harness
from k3jax.agents.policy import Sampling
from k3jax.agents.task_sets import TaskSet
from k3jax.agents.tasks import Task
from k3jax.errors import name_some, require
from k3jax.rl.prompts import PromptSet
from k3jax.rl.rewards import kind_of
from k3jax.rl.teachers import teacher_for
from k3jax.training.config import TrainConfig, split_teacher


def held_out_patterns(config: TrainConfig) -> list[str]:
    families = (x.removesuffix("_held_out") for x in config.rl.tasks if x.startswith("sample:"))
    return list(config.rl.eval_tasks) or [f"{family}_held_out" for family in families]


class Curriculum:
    """Making one checks that every task can be rewarded."""

    def __init__(self, config: TrainConfig):
        self._seed, self._rl, self.efforts = config.seed, config.rl, config.efforts
        self._tasks: TaskSet | PromptSet
        self._held_out: Sequence[Task]
        if config.rl.prompts:
            self._tasks = PromptSet(config)
            self._held_out, self.digests = self._tasks.held_out, self._tasks.digests
        else:
            self._tasks, patterns = TaskSet(config.rl.tasks), held_out_patterns(config)
            held_out = TaskSet(patterns) if patterns else None
            self._held_out = held_out.first(config.rl.eval_count) if held_out else []
            self.digests = self._tasks.digests | (held_out.digests if held_out else {})
        self._check()

    def group(self, number: int) -> Work:
        key, size = f"{self._seed} {number}", self._rl.group_size
        return self._tasks.draw(self._seed, number), [self._attempt(key, i) for i in range(size)]

    def held_out(self) -> list[Work]:
        """The same harnesses and seeds every time, and in every run."""
        return self._once_each(self._held_out)

    def survey(self) -> list[Work]:
        """Attempts at each kind of training task: at least `group_size`, at most `eval_count`."""
        most, kinds = self._rl.eval_count, collections.defaultdict(list)
        for task in self._tasks.first(most):
            kinds[kind_of(task)].append(task)
        repeated = (own * math.ceil(self._rl.group_size / len(own)) for own in kinds.values())
        return self._once_each([task for own in repeated for task in own[:most]])

    def _once_each(self, tasks: Sequence[Task]) -> list[Work]:
        return [(task, [self._attempt(f"fixed {number}")]) for number, task in enumerate(tasks)]

    def _attempt(self, key: str, member: int = 0) -> Attempt:
        """The members of a group share a harness and an effort, so that their rewards compare."""
        effort = random.Random(f"effort {key}").choice(self.efforts)
        seed = random.Random(f"seed {key} {member}").getrandbits(31)
        # rl.temperature is in the policy's weights, so the log-probabilities are at it too.
        return Attempt(draw_harness(self._rl.harnesses, key), Sampling(1.0, effort, seed))

    def _check(self) -> None:
        rl, examples = self._rl, self._tasks.first(1)
        for description in rl.harnesses:
            parse_harness(description)
        domains = {task.domain for task in examples}
        for subject, _ in map(split_teacher, rl.teachers):
            domain, _, effort = subject.partition("/")
            require(
                domain in {"*", *domains} and effort in ("", *self.efforts),
                f"No group would get the teacher for {subject}: the domains are "
                f"{name_some(sorted(domains), 8)}, and the efforts {', '.join(self.efforts)}.",
            )
        for task in examples:
            is_taught = all(teacher_for(rl.teachers, task.domain, x) for x in self.efforts)
            require(
                task.is_verified or rl.judge_url or is_taught,
                f"Nothing would reward the task {task.name}; add a hidden.py, or set rl.judge_url "
                "or rl.teachers.",
            )
            require(
                rl.group_size > 1 or is_taught,
                "rl.group_size must be 2 or more, since a rollout is measured against its group.",
            )
        for task in self._held_out:
            require(task.is_verified, f"The held-out task {task.name} has no hidden.py; add one.")
