"""The host's side of a run: which task and harness each group gets, and what its rollouts earn."""

import collections
import contextlib
import logging
import random
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from k3jax.agents.endpoint import Endpoint
from k3jax.agents.episodes import Trajectory
from k3jax.agents.groups import Arena, Attempt, Group
from k3jax.agents.harness import draw_harness, parse_harness
from k3jax.agents.judge import Judge, judge_key
from k3jax.agents.mcp_servers import McpServers
from k3jax.agents.policy import Policy, Sampling
from k3jax.agents.sandboxes import open_backend
from k3jax.agents.task_sets import TaskSet
from k3jax.agents.tasks import Task
from k3jax.errors import name_some, require
from k3jax.rl import rewards
from k3jax.rl.rollouts import Position, Rollouts
from k3jax.rl.samples import Sample, sample_of
from k3jax.rl.teachers import teacher_for
from k3jax.training.config import TrainConfig, split_teacher

log = logging.getLogger(__name__)

MOST_BARREN_STEPS = 3


class Harvest(NamedTuple):
    """What one step trains on."""

    samples: list[Sample]
    metrics: dict[str, float]
    groups: list[dict[str, Any]]  # For groups.jsonl.
    position: Position


def efforts_of(config: TrainConfig) -> tuple[str, ...]:
    return config.rl.efforts if config.data.thinking else ("none",)


def held_out_patterns(config: TrainConfig) -> list[str]:
    families = (x.removesuffix("_held_out") for x in config.rl.tasks if x.startswith("sample:"))
    return list(config.rl.eval_tasks) or [f"{family}_held_out" for family in families]


class Environment:
    """Only the first process has one. Making it checks all that can be checked without a model."""

    def __init__(self, config: TrainConfig, held: contextlib.ExitStack):
        self._config, self._rl, self._efforts = config, config.rl, efforts_of(config)
        rl, held_out = config.rl, held_out_patterns(config)
        self._limits = dict(zip(self._efforts, rl.effort_limits, strict=False))
        self._tasks = TaskSet(rl.tasks)
        self._held_out = TaskSet(held_out).first(rl.eval_count) if held_out else []
        for description in rl.harnesses:
            parse_harness(description)
        self._check_tasks()
        self.backend = open_backend(rl.sandbox_url, rl.sandbox_template)
        held.callback(self.backend.close)
        self._mcp = held.enter_context(McpServers(rl.mcp)) if rl.mcp else None
        self._judge = None
        if rl.judge_url:
            self._judge = Judge(Endpoint(rl.judge_url, rl.judge_model, judge_key()))
        self.typical: dict[str, rewards.Typical] = {}

    @property
    def needs_typical(self) -> bool:
        is_judged = self._judge and self._rl.verbosity_limit
        return bool(self._limits or is_judged)

    def begin(self, policy: Policy, position: Position) -> None:
        rl = self._rl
        self._arena = Arena(policy, self.backend, self._judge, self._mcp)
        self._rollouts = Rollouts(self._start_group, rl.groups, rl.finished_fraction, position)

    def measure_typical(self) -> dict[str, rewards.Typical]:
        """On up to `eval_count` training tasks of each domain."""
        count, domains = self._rl.eval_count, collections.defaultdict(list)
        for task in self._tasks.first(count):
            domains[task.domain].append(task)
        tries = max(self._rl.group_size, 2)
        tasks = [x for own in domains.values() for x in (own * -(-tries // len(own)))[:count]]
        trajectories = self._once_each(tasks)
        typical = rewards.measure_typical(trajectories)
        for each in trajectories:
            require(each.task.domain in typical, f"Every episode failed: {each.error}")
        return typical

    def evaluate(self) -> dict[str, float]:
        """The same tasks, harnesses and seeds every time."""
        if not self._held_out:
            return {}
        trajectories = self._once_each(self._held_out)
        sound = self._without_errors(trajectories)
        require(sound, f"Every held-out episode failed: {trajectories[0].error}")
        self._check_room(sound)
        return {
            "eval_success": statistics.fmean(each.is_success for each in sound),
            "eval_errors": len(trajectories) - len(sound),
        }

    def harvest(self) -> Harvest:
        """A rollout with an error is left out of its group: it says nothing of the policy."""
        groups: dict[int, list[Trajectory]] = {}
        for _ in range(MOST_BARREN_STEPS):
            groups |= self._rollouts.collect()
            everything = [each for group in groups.values() for each in group]
            if any(not each.error and each.conversations for each in everything):
                break
        sound = self._without_errors(everything)
        require(sound, f"All of the last {len(everything)} rollouts failed: {everything[0].error}")
        self._check_room(sound)
        samples = [sample for group in groups.values() for sample in self._samples(group)]
        scored = [each for each in sound if each.score is not None]
        means: dict[str, Sequence[float]] = {
            "reward": [self._reward(each) for each in scored],
            "success": [each.is_success for each in scored if each.task.hidden],
            "over_budget": [self._is_over_budget(each) for each in sound if self._limits],
            "episode_tokens": [each.tokens for each in sound],
        }
        position = self._rollouts.position
        metrics = {name: statistics.fmean(values) for name, values in means.items() if values}
        metrics |= {"episodes": len(sound), "errors": len(everything) - len(sound)}
        metrics |= {"paused_groups": len(position.unfinished)}
        return Harvest(samples, metrics, list(map(self._describe, groups.items())), position)

    def _attempt(self, key: str, member: int = 0) -> Attempt:
        """The members of a group share a harness and an effort, so that their rewards compare."""
        effort = random.Random(f"effort {key}").choice(self._efforts)
        seed = random.Random(f"seed {key} {member}").getrandbits(31)
        return Attempt(draw_harness(self._rl.harnesses, key), Sampling(1.0, effort, seed))

    def _start_group(self, number: int) -> Group:
        seed, limit = self._config.seed, self._rl.verbosity_limit
        task = self._tasks.draw(seed, number)
        attempts = [self._attempt(f"{seed} {number}", i) for i in range(self._rl.group_size)]
        typical = self.typical.get(task.domain)
        longest = round(limit * typical.answer_characters) if limit and typical else None
        is_taught = self._teacher(task, attempts[0].sampling.effort)
        arena = (
            Arena(self._arena.policy, self.backend, None, self._mcp) if is_taught else self._arena
        )
        return arena.start(task, attempts, longest)

    def _once_each(self, tasks: Sequence[Task]) -> list[Trajectory]:
        work = [(task, [self._attempt(f"fixed {number}")]) for number, task in enumerate(tasks)]
        unjudged = Arena(self._arena.policy, self.backend, None, self._mcp)
        return unjudged.run(work, self._rl.groups * self._rl.group_size)

    def _teacher(self, task: Task, effort: str | None) -> str | None:
        return teacher_for(self._rl.teachers, task.domain, effort or "")

    def _is_over_budget(self, trajectory: Trajectory) -> bool:
        return rewards.is_over_budget(trajectory, self._limits, self.typical)

    def _reward(self, trajectory: Trajectory) -> float:
        if self._is_over_budget(trajectory):
            return rewards.OVER_BUDGET
        return 0.0 if trajectory.score is None else trajectory.reward

    def _samples(self, group: list[Trajectory]) -> Iterator[Sample]:
        sound = [each for each in group if not each.error]
        advantages = rewards.advantages([self._reward(each) for each in sound]) if sound else []
        for each, advantage in zip(sound, advantages, strict=True):
            effort = each.sampling.effort or ""
            for conversation in each.conversations:
                yield sample_of(
                    conversation.trace, advantage, effort, self._teacher(each.task, effort)
                )

    def _describe(self, numbered: tuple[int, list[Trajectory]]) -> dict[str, Any]:
        number, group = numbered
        return {
            "group": number,
            "task": group[0].task.name,
            "harness": group[0].harness.name,
            "effort": group[0].sampling.effort,
            "rewards": [None if each.error else self._reward(each) for each in group],
            "endings": [each.error or each.ending for each in group],
        }

    def _without_errors(self, trajectories: list[Trajectory]) -> list[Trajectory]:
        errors = collections.Counter(each.error for each in trajectories if each.error)
        for error, count in errors.most_common(3):
            log.warning("%d episode(s) were left out: %s", count, error)
        return [each for each in trajectories if not each.error]

    def _check_room(self, trajectories: list[Trajectory]) -> None:
        require(
            any(each.turns for each in trajectories),
            "The prompts alone fill a rollout's context, which is data.sequence_length="
            f"{self._config.data.sequence_length}; raise it.",
        )

    def _check_tasks(self) -> None:
        unscored = [
            task.name
            for task in self._tasks.examples
            if not (task.hidden or self._rl.judge_url)
            and not all(self._teacher(task, effort) for effort in self._efforts)
        ]
        require(
            not unscored,
            f"Nothing would reward {name_some(unscored)}; add a hidden.py, or set rl.judge_url or "
            "rl.teachers.",
        )
        unverified = [task.name for task in self._held_out if not task.hidden]
        require(
            not unverified, f"A held-out task needs a hidden.py; {name_some(unverified)} has none."
        )
        domains = {task.domain for task in self._tasks.examples}
        for subject, _ in map(split_teacher, self._rl.teachers):
            domain, _, effort = subject.partition("/")
            require(
                domain in {"*", *domains} and effort in ("", *self._efforts),
                f"No group would get the teacher for {subject}: the domains are "
                f"{name_some(sorted(domains), 8)}, and the efforts {', '.join(self._efforts)}.",
            )
