"""The host's side of a run: it plays the curriculum's episodes, and hands back what they earned."""

import collections
import contextlib
import logging
import statistics
from typing import Any, NamedTuple

from k3jax.agents.episodes import Trajectory
from k3jax.agents.groups import Arena, Group
from k3jax.agents.judge import count_void_games
from k3jax.agents.policy import Policy
from k3jax.agents.services import Services, open_services
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.errors import name_some, require
from k3jax.files import is_there, json_bytes, read_json, write_atomically
from k3jax.rl.curriculum import Curriculum
from k3jax.rl.rewards import Grader, Typical, measure_typical
from k3jax.rl.rollouts import Position, Rollouts
from k3jax.rl.samples import Sample
from k3jax.rl.teachers import teacher_for
from k3jax.training.config import TrainConfig

log = logging.getLogger(__name__)

MOST_TRIES = 3  # To collect anything to train on. Groups that fail are the first to finish.


class Harvest(NamedTuple):
    """What one step trains on."""

    samples: list[Sample]
    metrics: dict[str, float]
    groups: list[dict[str, Any]]  # For groups.jsonl.
    position: Position


class Environment:
    """Only the first process has one. Making it checks all that can be checked without a model."""

    # `begin` makes these, once there is a model.
    _judged: Arena
    _unjudged: Arena
    _rollouts: Rollouts
    _grader: Grader

    def __init__(self, config: TrainConfig, held: contextlib.ExitStack):
        self._config, self._curriculum, rl = config, Curriculum(config), config.rl
        self._parallel = rl.groups * rl.group_size
        self.services = held.enter_context(open_services(rl)) if rl.tasks else Services()

    def set_efforts(self, efforts: tuple[str, ...]) -> None:
        self._curriculum.efforts = efforts

    def begin(self, policy: Policy, run: RunFolder, position: Position) -> None:
        rl = self._config.rl
        if rl.prompts:
            log.info("Held out: %d prompts.", len(self._curriculum.held_out()))
        note_tasks(run, self._curriculum.digests, is_new=not position.begun)
        self._judged = Arena(policy, *self.services)
        self._unjudged = Arena(policy, *self.services._replace(judge=None))
        self._rollouts = Rollouts(self._start, rl.groups, rl.finished_fraction, position)
        limits = dict(zip(self._curriculum.efforts, rl.effort_limits, strict=False))
        is_needed = limits or (self.services.judge and rl.verbosity_limit)
        typical = self._typical(run, is_new=not position.begun) if is_needed else {}
        self._grader = Grader(limits, typical, rl.teachers)

    def evaluate(self) -> dict[str, float]:
        if not (trajectories := self._unjudged.run(self._curriculum.held_out(), self._parallel)):
            return {}
        sound = self._sound(trajectories)
        success = statistics.fmean(each.is_success for each in sound)
        return {
            "eval_success": success,
            "eval_reward": statistics.fmean(each.reward for each in sound),
            "eval_errors": len(trajectories) - len(sound),
        }

    def harvest(self) -> Harvest:
        groups: dict[int, list[Trajectory]] = {}
        for _ in range(MOST_TRIES):
            groups |= self._rollouts.collect()
            if samples := [x for group in groups.values() for x in self._grader.samples(group)]:
                break
        trajectories = [each for group in groups.values() for each in group]
        sound, position = self._sound(trajectories), self._rollouts.position
        counts = {"episodes": len(sound), "errors": len(trajectories) - len(sound)}
        if self.services.judge:
            counts["void_games"] = void = count_void_games(trajectories)
            if void:
                log.warning("The judge gave no verdict in %d game(s), which are void.", void)
        metrics = self._grader.metrics(sound) | counts | {"paused_groups": len(position.unfinished)}
        described = [{"group": number, **self._grader.describe(x)} for number, x in groups.items()]
        return Harvest(samples, metrics, described, position)

    def _start(self, number: int) -> Group:
        rl, (task, attempts) = self._config.rl, self._curriculum.group(number)
        if task.is_verified or teacher_for(
            rl.teachers, task.domain, attempts[0].sampling.effort or ""
        ):
            return self._unjudged.start(task, attempts)
        if not rl.verbosity_limit:
            return self._judged.start(task, attempts)
        longest = round(rl.verbosity_limit * self._grader.typical_of(task).answer_characters)
        return self._judged.start(task, attempts, longest)

    def _typical(self, run: RunFolder, is_new: bool) -> dict[str, Typical]:
        """Measured once, since a budget that followed the model would not hold it."""
        if is_new:
            log.info("Measuring the model's typical effort and answers.")
            survey = self._unjudged.run(self._curriculum.survey(), self._parallel)
            found = measure_typical(survey)
            _warn_of_errors(survey)
            write_atomically(run.typical, json_bytes({k: x._asdict() for k, x in found.items()}))
        return {kind: Typical(**x) for kind, x in read_json(run.typical).items()}

    def _sound(self, trajectories: list[Trajectory]) -> list[Trajectory]:
        """Those with no error. If they are no use, the run cannot go on."""
        sound = [each for each in trajectories if not each.error]
        require(
            sound, f"All of the last {len(trajectories)} episodes failed: {trajectories[0].error}"
        )
        _warn_of_errors(trajectories)
        require(
            any(each.turns for each in sound),
            "The prompts alone fill a rollout's context, which is data.sequence_length="
            f"{self._config.data.sequence_length}; raise it.",
        )
        return sound


def note_tasks(run: RunFolder, digests: dict[str, str], is_new: bool) -> None:
    """Warns of tasks that have changed since the run last had them.

    They are not refused, since a verifier that crashes must be mended for the run to go on.
    """
    if not is_new and is_there(run.tasks):
        before = read_json(run.tasks)
        changed = sorted({(before | digests)[x] for x in before.keys() ^ digests.keys()})
        if changed:
            log.warning("Changed, added or removed since the run last ran: %s.", name_some(changed))
    write_atomically(run.tasks, json_bytes(digests))


def _warn_of_errors(trajectories: list[Trajectory]) -> None:
    errors = collections.Counter(each.error for each in trajectories if each.error)
    commonest = errors.most_common(3)
    for error, count in commonest:
        log.warning("%d episode(s) were left out: %s", count, error)
    if rest := errors.total() - sum(count for _, count in commonest):
        log.warning("%d more were left out, for other errors.", rest)
