"""The loss, the advantages, the effort budgets and the packing, against figures worked by hand."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from k3jax.agents.episodes import Trajectory
from k3jax.agents.harness import Harness
from k3jax.agents.policy import Conversation, Sampling, Trace
from k3jax.agents.tasks import Budgets, Task
from k3jax.rl import rewards
from k3jax.rl.loss import PolicyLoss, teacher_advantage
from k3jax.rl.samples import pack_samples, sample_of
from k3jax.rl.teachers import teacher_for
from k3jax.training.reference import tempered
from tests.agents.doubles import HAS_OK
from tests.helpers import golden

LOSS = PolicyLoss(low=-0.2, high=0.2, drift_penalty=0.1, teacher_clip=2.0)


def slope(drift, advantage=0.0, teacher=None):
    batch = {
        "weights": 1.0,
        "sampler_logprobs": -3.0,
        "advantages": advantage,
        "teacher_logprobs": teacher or 0.0,
        "is_taught": teacher is not None,
    }
    return jax.grad(LOSS.token_losses)(jnp.float32(drift - 3), batch)


@pytest.mark.parametrize(
    ("drift", "advantage", "wanted"),
    [
        (0, 1, -1),
        (0.1, 1, -1.0852),
        (0.1, -1, 1.1252),
        (0.5, 1, 0.1),
        (-0.5, 1, -0.1),
        (0.5, -1, 0.1),
    ],
)
def test_the_slope_is_the_papers_and_outside_the_window_only_the_penaltys(drift, advantage, wanted):
    assert slope(drift, float(advantage)) == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(("teacher", "wanted"), [(-3.0, 0), (-2.0, -1), (-9.0, 2)])
def test_a_teachers_clipped_log_ratio_replaces_the_advantage(teacher, wanted):
    assert slope(0, 7.0, teacher) == pytest.approx(wanted, abs=1e-6)


def test_the_kl_penaltys_mean_gradient_is_that_of_the_exact_kl():
    loss, first = dataclasses.replace(LOSS, kl_weight=0.3), jnp.log(jnp.array([0.1, 0.2, 0.7]))

    def exact(logits):
        return 0.3 * jax.nn.softmax(logits) @ (jax.nn.log_softmax(logits) - first)

    def over_samples(logits):
        logprobs = jax.nn.log_softmax(logits)
        sampled = jax.lax.stop_gradient(logprobs)
        batch = dict.fromkeys(("advantages", "teacher_logprobs", "is_taught"), 0)
        batch |= {"weights": 1, "sampler_logprobs": sampled, "reference_logprobs": first}
        return jnp.exp(sampled) @ loss.token_losses(logprobs, batch)

    logits = jnp.array([1.0, -0.5, 0.2])
    np.testing.assert_allclose(jax.grad(over_samples)(logits), jax.grad(exact)(logits), atol=1e-6)


def test_a_tempered_model_has_the_logits_over_the_temperature():
    model, expected = golden("k3-text")
    ids = expected["input_ids"]
    np.testing.assert_allclose(tempered(model, 0.7)(ids), model(ids) / 0.7, atol=1e-4)


def test_a_teachers_mean_advantage_is_minus_the_kl():
    student, teacher = np.array([0.5, 0.25, 0.25]), np.array([0.125, 0.125, 0.75])
    mean = student @ teacher_advantage(np.log(teacher), np.log(student), most=99)
    assert mean == pytest.approx(-(0.5 * np.log(4) + 0.25 * np.log(2) - 0.25 * np.log(3)), abs=1e-6)


def test_the_most_exactly_named_teacher_is_chosen():
    teachers = ["edit/low=a", "edit=b", "*/high=c", "./lr=3"]
    asked = [("edit", "low"), ("edit", "high"), ("table", "high"), ("table", "low")]
    assert [teacher_for(teachers, *each) for each in asked] == ["a", "b", "c", "./lr=3"]
    assert teacher_for(teachers[:2], "table", "low") is None


def test_advantages_are_unscaled_and_leave_errors_out():
    def rollout(score, tokens=1, **fields):
        task = Task(name="", objective="x", hidden=HAS_OK, budgets=Budgets(typical_tokens=10))
        conversation = Conversation([], [], Trace([1, 2], [0, -1], [-1, 0]))
        fixed = {"harness": Harness(), "sampling": Sampling(effort="low"), "task": task}
        return Trajectory(
            conversations=[conversation], score=score, tokens=tokens, **fixed, **fields
        )

    group = [
        rollout(1),
        rollout(1, failed_submissions=4),
        rollout(None, error="Crash."),
        rollout(0),
        rollout(1, tokens=21),
    ]
    found = [x.advantage for x in rewards.Grader({"low": 2}, {}).samples(group)]
    assert found == pytest.approx([0.8, 0.6, -0.2, -1.2])


def test_an_effort_budget_counts_all_tokens_with_a_verifier_and_all_but_the_answer_without():
    def spent(tokens, thinking, effort="low", **fields):
        task, sampling = Task(name="", objective="x", **fields), Sampling(effort=effort)
        counts = {"tokens": tokens, "answer_tokens": tokens - thinking, "conversations": []}
        return Trajectory(task=task, harness=Harness(), sampling=sampling, **counts)

    verified = [spent(50, 0, hidden=HAS_OK), spent(150, 0, hidden=HAS_OK)]
    typical = rewards.measure_typical([*verified, spent(500, 10)])
    cases = [
        (spent(150, 0, hidden=HAS_OK), False),
        (spent(151, 0, hidden=HAS_OK), True),
        (spent(151, 0, "max", hidden=HAS_OK), False),
        (spent(151, 0, hidden=HAS_OK, budgets=Budgets(typical_tokens=101)), False),
        (spent(999, 15), False),
        (spent(999, 16), True),
    ]
    grader = rewards.Grader({"low": 1.5, "max": 8}, typical)
    assert [grader.is_over_budget(x) for x, _ in cases] == [x for _, x in cases]


def test_each_written_token_is_packed_once_with_its_own_figures_and_no_other_has_weight():
    rng, samples, wanted, first = np.random.default_rng(0), [], set(), 1
    for number in range(40):
        ids = np.arange(first, first := first + rng.integers(2, 34))
        versions = rng.integers(-1, 2, len(ids))
        versions[0] = -1
        samples.append(sample_of(Trace(ids, -ids * (versions >= 0), versions), number, "max", None))
        wanted |= {(x - 1, x, -x, number) for x in ids[versions >= 0]}
    found, used = [], []
    for batch, _, _ in pack_samples(samples, rows=6, length=32, seed=0):
        names = ("tokens", "targets", "sampler_logprobs", "advantages")
        found += zip(*(batch[name][batch["weights"] > 0] for name in names), strict=True)
        used.append(batch["segment_ids"].any(1).sum())
        for segments, owners in zip(batch["segment_ids"], batch["advantages"], strict=True):
            assert len(set(zip(segments, owners, strict=True))) == len(set(segments))
    assert sorted(found) == sorted(wanted) and len(used) > 1 and max(used) - min(used) <= 1
