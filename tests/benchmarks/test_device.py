import json
import sys

import numpy as np
import pytest

from benchmarks import device, device_checks

FAKE_WORKER = """
import json, os, signal, sys
def say(**message): print(json.dumps(message), flush=True)
names = ["first", "crash", "raise", "hang", "last"]
say(machine={"device": "none"}, cases=names)
for name in names:
    if name in sys.argv[2:]: continue
    if name == "crash": os.kill(os.getpid(), signal.SIGKILL)
    if name == "raise": sys.exit(say(error="ValueError: no"))
    if name == "hang": signal.pause()
    say(Case=name, Result="ok")
"""


def test_the_other_cases_survive_a_crash_an_error_and_a_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "WORKER", [sys.executable, "-c", FAKE_WORKER])
    monkeypatch.setattr(device, "CASE_SHARE", 0.01)
    assert device.main([f"--output={tmp_path}"]) == 1
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert {row["Case"]: row["Result"] for row in rows} == {
        "first": "ok",
        "crash": "failed: crashed",
        "raise": "failed: ValueError: no",
        "hang": "failed: took too long",
        "last": "ok",
    }


@pytest.mark.parametrize(
    ("output", "gradient", "result"),
    [(1.005, 1.02, "ok"), (1.02, 1, "inexact"), (1, 1.04, "inexact"), (1, np.nan, "inexact")],
)
def test_the_worst_array_decides_a_check(output, gradient, result):
    got = ([1.0, output], [1.0, gradient, 1.0])
    assert device_checks.compare(got, ([1.0] * 2, [1.0] * 3))["Result"] == result


def test_a_bad_pattern_is_named(capsys):
    with pytest.raises(SystemExit):
        device.main(["--only=("])
    assert "--only is not a regular expression" in capsys.readouterr().err


@pytest.mark.slow
def test_every_case_runs_on_a_cpu(tmp_path):
    assert device.main([f"--output={tmp_path}", "--minutes=30"]) == 0
    rows = {row["Case"]: row for row in json.loads((tmp_path / "results.json").read_text())["rows"]}
    assert {
        "tpu",
        "gpu",
        "xla",
        "xla, states",
        "decode",
        "convolution and norm",
        "MXFP4 experts",
        "training",
    } < rows.keys()
    assert any("blocks" in name for name in rows)
    assert {row["Result"] for row in rows.values()} == {"ok"}
    for name in ("tpu", "gpu", "xla"):
        assert 1e-4 < rows[name]["Output error"] < 1e-2  # bfloat16 leaves some.
        assert rows[name]["Forward ms"] > 0
    assert "| training | ok |" in (tmp_path / "results.md").read_text()
