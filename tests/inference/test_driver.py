"""The driver, on an engine that only counts. The server's tests and RL's run it on a real one."""

import gc
import weakref

import numpy as np
import pytest

from k3jax.inference.driver import Driver
from k3jax.inference.generation import Generation
from k3jax.inference.requests import Request
from k3jax.model.images import Expansion


class CountingEngine:
    """Each step gives every generation its next whole number."""

    def __init__(self):
        self.running = []

    @property
    def is_busy(self):
        return bool(self.running)

    def submit(self, generation):
        self.running.append(generation)
        return generation

    def cancel(self, generation, reason="cancelled"):
        if generation in self.running:
            self.running.remove(generation)
            generation.finish_reason = reason

    def step(self):
        stepped = list(self.running)
        for generation in stepped:
            generation.ids.append(len(generation.ids))
            if len(generation.ids) == generation.request.max_new_tokens:
                self.cancel(generation, "length")
        return stepped


@pytest.fixture
def driver():
    return Driver(CountingEngine())


def submit(driver, tokens):
    request = Request([1], max_new_tokens=tokens)
    generation = Generation(request, Expansion(np.ones(1, int), []), frozenset(), None, 64)
    driver.submit(generation)
    return generation


def run_steps(driver, count, **options):
    steps = []
    driver.run(steps.append, lambda: len(steps) == count, **options)
    return steps


def test_an_unfinished_generation_goes_on_at_the_next_run(driver):
    short, long = submit(driver, 1), submit(driver, 3)
    assert run_steps(driver, 2) == [[short, long], [long]]
    assert (long.ids, long.finish_reason) == ([0, 1], None)
    assert run_steps(driver, 1) == [[long]] and long.finish_reason == "length"


def test_cancelling_ends_that_generation_alone_whether_or_not_it_has_begun(driver):
    begun, other = submit(driver, 9), submit(driver, 9)
    run_steps(driver, 1)
    queued = submit(driver, 9)
    for generation in (begun, queued, begun):
        driver.cancel(generation)
    assert run_steps(driver, 1) == [[other]]
    assert (begun.finish_reason, queued.finish_reason) == ("cancelled", "cancelled")


def test_what_is_submitted_as_a_run_ends_is_not_lost(driver):
    generation = submit(driver, 1)
    assert run_steps(driver, 0) == []
    assert run_steps(driver, 1) == [[generation]]


def test_cancel_all_leaves_nothing_running_or_queued(driver):
    begun = submit(driver, 9)
    run_steps(driver, 1)
    submit(driver, 9)
    driver.cancel_all()
    assert begun.finish_reason == "cancelled" and run_steps(driver, 1) == [[]]


def test_a_signal_is_remembered_and_ends_nothing(driver):
    generation, signals = submit(driver, 3), iter([False, True, False, False])
    run_steps(driver, 3, is_signalled=signals.__next__)
    assert driver.was_signalled and generation.finish_reason == "length"


def test_a_finished_generation_is_not_kept(driver):
    generation = weakref.ref(submit(driver, 1))
    run_steps(driver, 1)
    gc.collect()
    assert generation() is None
