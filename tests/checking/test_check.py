"""`k3jax check`: how it survives its cases, that it can fail, and a whole run on a CPU."""

import dataclasses
import functools
import itertools
import json
import os
import signal
import sys

import jax
import numpy as np
import pytest

from k3jax.checking import cases, kernel_jobs, supervisor, whole_model
from k3jax.checking.accuracy import KERNEL_LIMITS, Arrays, compare
from k3jax.checking.kernel_jobs import Size
from k3jax.checking.kernels import check_kernel, cotangents_for, everything, time_kernel
from k3jax.cli.main import main
from pallas_kernels.experts import xla

FAKE_CASES = """
import os, signal, time
from k3jax.checking.worker import Case, work

def ok():
    print("A library's own output")
    return {"Result": "ok"}

def crash():
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)

def fail():
    raise ValueError("no\\n| good")

def hang():
    time.sleep(600)

every = [Case("first", ok), Case("crash", crash, "Avoid it."), Case("raise", fail, "Avoid it.")]
every += [Case("hang", hang), Case("time a peer", lambda: ok), Case("extra", ok, is_optional=True)]
work(lambda: ({"Device": "none"}, every))
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the command on made-up cases, and returns its status and each case's result."""

    def check(*options, worker=FAKE_CASES, cores=2):
        monkeypatch.setattr(supervisor, "WORKER", [sys.executable, "-c", worker])
        monkeypatch.setattr(os, "cpu_count", lambda: cores)
        try:
            status = main(["check", f"--output={tmp_path}", *options])
        except SystemExit as exit:
            status = exit.code
        saved = tmp_path / "check.json"
        rows = json.loads(saved.read_text())["rows"] if saved.exists() else []
        return status, {row["Case"]: row["Result"] for row in rows}

    return check


def test_the_other_cases_survive_a_crash_an_error_and_a_hang(check, monkeypatch, capsys):
    monkeypatch.setattr(supervisor, "SILENT_SHARE", 0.01)
    monkeypatch.setattr(supervisor, "LEAST_SILENCE", 0)
    assert check() == (
        1,
        {
            "first": "ok",
            "crash": "failed: the process ended with status -9",
            "raise": "failed: ValueError: no | good",
            "hang": "failed: it hung, or was too slow to compile",
            "time a peer": "ok",
        },
    )
    report = capsys.readouterr().out
    assert "FAILED: crash; raise. Avoid it." in report and "TIMED OUT: hang. Try it alone" in report
    assert r"| raise | failed: ValueError: no \| good |" in report


def test_of_cases_that_run_together_only_the_guilty_one_is_blamed(check):
    worker = FAKE_CASES.replace("time.sleep(600)", "time.sleep(1); return ok()")
    status, results = check(worker=worker, cores=16)
    assert status == 1
    assert [name for name, result in results.items() if result != "ok"] == ["crash", "raise"]


def test_a_kernel_that_hangs_every_case_it_is_in_does_not_cost_a_peer_its_time(check, monkeypatch):
    monkeypatch.setattr(supervisor, "LEAST_SILENCE", 0)
    hanging = "[Case(str(n), hang, 'Avoid it.') for n in range(5)] + every[-2:]"
    _, results = check("--minutes=0.2", worker=FAKE_CASES.replace("}, every)", f"}}, {hanging})"))
    assert results["time a peer"] == "ok" and results["4"] == "skipped: out of time"


def test_a_timer_is_not_blamed_for_a_device_that_another_case_has_spoilt(check):
    spoiling = """
def spoil():
    os.environ["SPOILT"] = "1"
    fail()
every = [Case("spoil", spoil)]
every += [Case("timer", lambda: lambda: fail() if os.getenv("SPOILT") else ok())]
work("""
    _, results = check(worker=FAKE_CASES.replace("\nwork(", spoiling), cores=16)
    assert results == {"spoil": "failed: ValueError: no | good", "timer": "ok"}


def test_a_signal_stops_the_worker_and_keeps_the_results_so_far(check, monkeypatch):
    report = supervisor.Supervisor._report

    def report_and_be_stopped(self, row):
        report(self, row)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(supervisor.Supervisor, "_report", report_and_be_stopped)
    assert check("--only=first|hang") == (1, {"first": "ok", "hang": "skipped: interrupted"})


def test_a_timed_kernel_that_gives_nan_is_wrong():
    job = kernel_jobs.norm(Size.TOY)

    def spoilt(*arguments, implementation, **_):
        [out] = job.run(*arguments, implementation="xla")
        return (out if implementation == "xla" else out * np.nan,)

    assert time_kernel(dataclasses.replace(job, run=spoilt), "tpu")()["Result"].startswith("wrong")


def test_only_picks_cases_and_all_must_be_right(check):
    assert check("--only=FIRST|extra") == (0, {"first": "ok", "extra": "ok"})


def test_a_case_that_had_no_time_is_not_taken_for_right(check, capsys):
    assert check("--only=hang", "--minutes=0.1") == (1, {"hang": "skipped: out of time"})
    assert "Give more --minutes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("option", "worker", "message"),
    [
        ("--only=(", FAKE_CASES, "--only must be a regular expression"),
        ("--only=nothing", FAKE_CASES, "No case on this machine (none) matches"),
        ("--minutes=nan", FAKE_CASES, "--minutes must be positive"),
        ("--output=gs://bucket/check", FAKE_CASES, "must be a local folder"),
        (
            "--only=",
            "import os; os._exit(3)",
            "JAX did not start (the process ended with status 3)",
        ),
    ],
)
def test_what_stops_it_is_said_in_a_sentence(check, capsys, option, worker, message):
    assert check(option, worker=worker) == (1, {})
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("output", "gradient", "is_right"),
    [(1.005, 1.02, True), (1.02, 1, False), (1, 1.04, False), (1, np.nan, False)],
)
def test_the_worst_array_of_either_run_decides(output, gradient, is_right):
    want = Arrays([1.0] * 2, [1.0] * 3)
    row = compare([want, Arrays([1.0, output], [1.0, gradient, 1.0])], want, KERNEL_LIMITS)
    assert (row["Result"] == "ok") == is_right


def test_a_kernel_whose_runs_differ_by_one_bit_is_reported_as_a_race():
    job, calls = kernel_jobs.norm(Size.TOY), itertools.count()

    def racy(*arguments, **_):
        def nudge(x):
            return (x.view(np.uint16) + (next(calls) == 0)).astype(np.uint16).view(x.dtype)

        [out] = job.run(*arguments, implementation="xla")
        first = jax.pure_callback(lambda x: nudge(np.asarray(x)), out[0, 0, :1], out[0, 0, :1])
        return (out.at[0, 0, :1].set(first),)

    row = check_kernel(dataclasses.replace(job, run=racy, has_gradients=False), "tpu")
    assert row["Output error"] < 0.01 and "race" in row["Result"]


@pytest.mark.parametrize("kernel", cases.kernels(), ids=lambda kernel: kernel.name)
@pytest.mark.slow
@pytest.mark.ci
def test_the_jobs_of_a_real_tpu_do_reach_its_kernels(kernel):
    """Kernels leave the shapes that they do not suit to XLA, which would check nothing."""
    v5e = jax.sharding.AbstractDevice("TPU v5 lite", 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=v5e)):
        jobs = [kernel.checked(Size.CHECKED), *([kernel.timed(Size.TIMED)] if kernel.timed else [])]
        for job in jobs:
            run = functools.partial(job.run, implementation="tpu")
            arguments = (cotangents_for(job, run), job.constants, *job.inputs)
            traced = jax.jit(everything(job, run)).trace(*arguments)
            assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.slow
def test_float32_that_is_rounded_in_the_experts_alone_is_caught(monkeypatch):
    exact = xla.matmul

    def rounded(a, b, dtype):
        return exact(*(jax.lax.reduce_precision(x, 8, 7) for x in (a, b)), dtype)

    tokens = whole_model._tokens(Size.TOY)
    whole_model._on_host(tokens, np.ones_like(tokens))  # So that it is compiled without the fault.
    monkeypatch.setattr(xla, "matmul", rounded)
    assert whole_model.check_model(Size.TOY, "float32", "auto")["Result"].startswith("wrong")


# One function times all the kernels, so the gate times only three of them.
FEWER_TIMINGS = (
    r"--only=^(?!time|blocks)(?!.*hopper)|^time (\w+ of small|KDA \(|KDA in slots|paged)"
)


@pytest.mark.slow
@pytest.mark.parametrize("only", [pytest.param([FEWER_TIMINGS], marks=pytest.mark.ci), []])
def test_every_case_is_right_on_a_cpu(tmp_path, only):
    assert main(["check", f"--output={tmp_path}", "--minutes=30", *only]) == 0
    saved = json.loads((tmp_path / "check.json").read_text())
    rows = {row["Case"]: row for row in saved["rows"]}
    assert saved["ok"] and "NO TPU OR GPU" in saved["machine"]["Device"]
    for kernel in ("KDA (tpu)", "KDA (gpu)", "MLA (tpu)", "MXFP4 experts (gpu)", "token exchange"):
        assert 1e-4 < rows[kernel]["Gradient error"] < 1e-2  # bfloat16 leaves some.
    for whole in ("model", "engine"):
        errors = [rows[f"{whole} in {dtype}"]["Output error"] for dtype in ("float32", "bfloat16")]
        assert 0 < 100 * errors[0] < errors[1]
    for timed in ("training", "prefill", "decode"):
        assert rows[f"time {timed} of small"]["Tokens/s"] > 0
    assert rows["time KDA (xla)"]["With backward ms"] > 0
    assert "| paged attention (tpu) | ok |" in (tmp_path / "check.md").read_text()
