"""`model.remat="auto"`, and the flags for asynchronous collectives."""

import functools
import re

import jax
import pytest

import k3jax
from k3jax.errors import UserError
from k3jax.model.config import KEEPING
from k3jax.parallel.async_flags import FLAGS
from k3jax.parallel.chips import CHIPS, GIB
from k3jax.planning.meshes import planned_mesh
from k3jax.planning.topology import absent_devices, slices_of
from k3jax.training import fitting
from k3jax.training.compiling import compiler_options, step_tracer
from k3jax.training.presets import freeze
from tests.helpers import ROOT, TOY

CONFIG = freeze({"model": TOY | {"layers": "MMMMMM"}, "data": {"sequence_length": 256}})


@pytest.fixture(scope="module")
def trace():
    return functools.cache(step_tracer(CONFIG, CONFIG.model))


def test_the_most_that_fits_is_kept(trace, monkeypatch):
    sizes = [fitting.estimated_bytes(trace(name)) for name in KEEPING]
    assert sizes == sorted(set(sizes))
    for name, size in [("sublayer", 1), *zip(KEEPING, sizes, strict=True)]:
        monkeypatch.setattr(fitting, "device_bytes", lambda size=size: 1.18 * size)
        assert next(fitting.choices(CONFIG.model, trace)).remat == name
    chosen = CONFIG.model.keeping("attention")
    assert [each.remat for each in fitting.choices(chosen, trace)] == ["attention"]


@pytest.mark.parametrize(
    ("verdicts", "remat"),
    [
        ([("fits", 1)], "matmuls"),
        ([(None, 5), ("too full", 3.95), ("fits", 3)], "latent"),
        ([(None, 5)] * 5, "sublayer"),
    ],
)
def test_a_step_that_the_compiler_finds_too_large_is_compiled_with_less(
    trace, monkeypatch, verdicts, remat
):
    answers = ((compiled, gib * GIB) for compiled, gib in verdicts)
    monkeypatch.setattr(jax.stages.Traced, "lower", lambda self: None)
    monkeypatch.setattr(fitting, "compile_and_measure", lambda *_: next(answers))
    fitted = fitting.compile_first_fit(CONFIG.model, trace, {})
    assert (fitted.remat, fitted.compiled) == (remat, verdicts[-1][0])


@pytest.mark.parametrize("name", CHIPS)
def test_every_chip_has_its_memory_and_its_flags_which_are_off_by_default(name):
    with planned_mesh(absent_devices(slices_of(name)[0], on_paper=True), {}):
        assert fitting.device_bytes() == CHIPS[name].hbm_bytes
        assert compiler_options(CONFIG) == {}
        flags = compiler_options(freeze({"async_collectives": True}))
    assert flags == FLAGS["gpu" if CHIPS[name].cuda else name]


def test_flags_that_cannot_be_had_are_refused(tmp_path):
    with pytest.raises(UserError, match="not for this device; turn it off"):
        k3jax.train({"async_collectives": True}, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(UserError, match="does not take the flags"):
        fitting.compile_and_measure(jax.jit(abs).lower(1.0), FLAGS["v5p"])


def test_the_manual_lists_every_flag():
    listed = set(re.findall(r"`(xla_\w+)", (ROOT / "docs/pods.md").read_text()))
    assert listed == {flag for flags in FLAGS.values() for flag in flags}
