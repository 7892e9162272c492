"""What a step makes of failing services and of changed tasks. A script stands for the model."""

import contextlib

import pytest

from k3jax.agents.policy import Reply
from k3jax.agents.scripted import Script
from k3jax.agents.tasks import Task, write_task
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.errors import UserError
from k3jax.rl.environment import Environment
from k3jax.rl.rollouts import Position
from k3jax.training.config import RLConfig, TrainConfig
from tests.agents.doubles import endpoint
from tests.agents.test_judge import reasoning_on


class Answers(Script):
    """Each is an episode's only reply, whose ids are its bytes. None is a failure."""

    def reply(self, conversation, sampling, max_tokens):
        if (answer := next(self._turns)) is None:
            raise UserError("It is down.")
        trace, count = conversation.trace, len(answer)
        trace.ids, trace.logprobs, trace.versions = list(answer.encode()), [0] * count, [0] * count
        return Reply({"role": "assistant", "content": answer}, count)


@pytest.fixture
def begin(tmp_path):
    write_task(Task(name="stars", objective="Write stars."), tmp_path / "tasks/stars")
    with endpoint(reasoning_on("***", 10**6)) as judge, contextlib.ExitStack() as held:

        def begin(answers=(), begun=0):
            rl = RLConfig(
                tasks=(str(tmp_path / "tasks"),),
                harnesses=("minimal",),
                groups=1,
                group_size=4,
                judge_url=judge.url,
                verbosity_limit=None,
            )
            environment = Environment(TrainConfig(rl=rl), held)
            environment.begin(Answers(answers), RunFolder(tmp_path), Position(begun))
            return environment

        yield begin


def test_void_games_and_errors_are_counted_and_enter_no_reward(begin, caplog):
    harvest = begin(["*", "**", "***", None]).harvest()
    assert {len(x.ids): x.advantage for x in harvest.samples} == {1: -0.5, 2: 0.5}
    counts = [harvest.metrics[x] for x in ("reward", "episodes", "errors", "void_games")]
    assert counts == [0.5, 2, 2, 4] and harvest.groups[0]["rewards"].count(None) == 2
    assert "no verdict in 4 game(s)" in caplog.text and "It is down." in caplog.text


def test_a_resumed_run_knows_its_tasks_by_their_contents(begin, tmp_path, caplog):
    begin()
    (tmp_path / "tasks/stars").rename(tmp_path / "tasks/moved")
    begin(begun=5)
    assert not caplog.messages
    (tmp_path / "tasks/moved/task.toml").write_text("objective = 'Write moons.'")
    begin(begun=5)
    assert caplog.messages == ["Changed, added or removed since the run last ran: moved."]
