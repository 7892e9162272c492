"""What K3's traced step leaves free to overlap, and what it computes twice."""

import collections
import functools

import pytest

from k3jax.costs.program import read_program
from k3jax.costs.tasks import group_into_tasks
from k3jax.costs.timing import every_task, prerequisites
from k3jax.planning.topology import absent_devices
from k3jax.training.presets import freeze, with_overrides
from tests.whole_programs import programs

pytestmark = [pytest.mark.slow, pytest.mark.ci]

PERIODS, MICRO_BATCHES, MOE_LAYERS = 22, 4, 92
SUBLAYERS = ("kda", "mla", "moe")


@functools.cache
def step():
    config = freeze(with_overrides("k3", [("model.remat", "latent")]))
    with programs.training_mesh(config, absent_devices("v5p:8x8x16", on_paper=True)):
        return group_into_tasks(read_program(programs.training_step(config)))


def bodies(program):
    for task in program.tasks:
        for trips, body in task.bodies:
            yield task, trips, body
            yield from bodies(body)


@pytest.fixture(params=[0, 1], ids=["forward", "backward"])
def period(request):
    """Its tasks, and a function that gives those which neither wait for a task nor hold it up."""
    loops = [
        body
        for task, trips, body in bodies(step())
        if "layers_x22" in task.op.scopes and trips == PERIODS
    ]
    assert len(loops) == 2
    ancestors = {}
    for task, direct in prerequisites(loops[request.param]).items():
        ancestors[task] = direct.union(*(ancestors[each] for each in direct))

    def beside(task):
        return [x for x in ancestors if x not in ancestors[task] and task not in ancestors[x]]

    return list(ancestors), beside


def test_every_loop_has_a_known_trip_count():
    assert {task.op.name for task, *_ in bodies(step())} == {"scan", "cond"}


def test_weights_are_gathered_beside_the_whole_sublayer_before_and_no_earlier(period):
    tasks, beside = period
    gathers = [x for x in tasks if x.kind == "all-gather" and x.op.part in SUBLAYERS]
    assert {x.op.part for x in gathers} == set(SUBLAYERS)
    for gather in gathers:
        work = collections.Counter(x.kind for x in beside(gather))
        if gather.op.part == "moe":
            assert work["kda_forward"] + work["attention_forward"] + work["attention_backward"] >= 1
        else:
            assert work["megablox"] >= 6
        assert work["megablox"] <= 3 * 16  # So memory holds only a few sublayers' weights.


def test_each_half_of_the_tokens_travels_beside_the_experts_work_on_the_other(period):
    tasks, beside = period
    exchanges = [x for x in tasks if x.kind == "ragged-all-to-all" and x.op.part == "experts"]
    halves = [x for x in exchanges if x.bytes == 8192 * 16 * 3584]
    assert len(halves) >= 4 * 4 and sum(x.bytes for x in halves) > 0.9 * sum(
        x.bytes for x in exchanges
    )
    # A layer's last half comes back after all the experts' work, beside the shared experts'.
    last = [half for half in halves if sum(x.kind == "megablox" for x in beside(half)) < 3]
    assert len(last) <= 4
    for half in last:
        assert sum((x.op.part, x.kind) == ("moe", "matmuls") for x in beside(half)) >= 3


def test_gradients_are_scattered_beside_the_next_sublayer_but_for_a_periods_last(period):
    tasks, beside = period
    scatters = [x for x in tasks if x.kind == "reduce-scatter"]
    exposed = {x.op.part for x in scatters if not any(y.kind == "matmuls" for y in beside(x))}
    assert exposed == ({"mla"} if scatters else set())  # This loop's period is MKKK.


def test_neither_the_experts_last_matmul_nor_its_exchange_nor_attention_runs_twice():
    again = collections.Counter()
    for times, task in every_task(step()):
        again[task.op.part, task.kind] += times * task.op.is_recomputed / MICRO_BATCHES
    assert again["experts", "megablox"] == MOE_LAYERS * 2 * 2  # Gate and up, for each half.
    assert again["experts", "ragged-all-to-all"] == MOE_LAYERS * 3  # The halves, and their weights.
    assert again["mla", "attention_forward"] == 0 < again["kda", "kda_forward"]
