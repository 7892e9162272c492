"""The notebooks, run from top to bottom in a real kernel."""

import base64
import importlib.util
import io
import re
import subprocess
import sys

import matplotlib.image
import nbformat
import pytest

from scripts.run_notebooks import executed
from tests.helpers import ROOT

# How many plots each has, and what it must print.
EXPECTED = {
    "1_train": (3, ["Resuming from step 150", 'call: weather {"city": "Oslo"}']),
    "2_bounded_decay": (3, [r"Linear\): overflows at [1-9]", r"K3\): overflows at 0 "]),
    "3_sharding": (3, [r"(?s)(gradients off by \de-0[5-9].*){3}", "It may fit"]),
    "4_serving_an_agent": (1, ['lights {"room": "kitchen"} -> done', "stopped with status 0"]),
    "5_pictures_and_sparse_attention": (3, [r"Right: (2\d|30) of 30", "sparse, k = 16"]),
}


def first_cell(name):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    return next(cell.source for cell in notebook.cells if cell.cell_type == "code")


def test_they_all_begin_with_the_same_cell():
    assert sorted(x.stem for x in (ROOT / "notebooks").glob("*.ipynb")) == list(EXPECTED)
    assert len(set(map(first_cell, EXPECTED))) == 1


@pytest.fixture
def pip_calls(monkeypatch):
    calls = []
    succeeded = subprocess.CompletedProcess([], 0)
    monkeypatch.setattr(subprocess, "run", lambda command, **_: calls.append(command) or succeeded)
    monkeypatch.setattr("glob.glob", lambda _: [])
    monkeypatch.setattr("shutil.which", lambda _: None)
    return calls


def set_up(source, monkeypatch):
    """Where k3jax cannot be imported."""
    find = importlib.util.find_spec
    monkeypatch.setattr("importlib.util.find_spec", lambda x: None if x == "k3jax" else find(x))
    exec(first_cell("1_train").replace('SOURCE = ".."', f"SOURCE = {source!r}"), {})


def test_nothing_is_installed_over_what_can_be_imported(pip_calls):
    exec(first_cell("1_train"), {})
    assert not pip_calls


@pytest.mark.parametrize(
    ("source", "address"),
    [
        ("https://example.com/k3jax.git", "git+https://example.com/k3jax.git"),
        ("git+ssh://example.com/k3jax@main", "git+ssh://example.com/k3jax@main"),
        ("https://example.com/k3jax-0.1.0.whl", "https://example.com/k3jax-0.1.0.whl"),
        ("file:///k3jax", "git+file://localhost/k3jax"),
        (str(ROOT), ROOT.as_uri()),
    ],
)
def test_the_source_is_a_url_or_a_path(pip_calls, monkeypatch, source, address):
    set_up(source, monkeypatch)
    assert pip_calls[:1] == [[sys.executable, "-m", "pip", "install", f"k3jax[serve] @ {address}"]]


def test_a_source_that_holds_no_k3jax_is_explained(pip_calls, monkeypatch, tmp_path):
    with pytest.raises(SystemExit, match="set SOURCE"):
        set_up(str(tmp_path), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_it_runs_from_top_to_bottom(name, tmp_path):
    notebook = executed(ROOT / "notebooks" / f"{name}.ipynb", tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    plots = [base64.b64decode(x.data["image/png"]) for x in outputs if "data" in x]
    assert len(plots) == EXPECTED[name][0]
    for plot in plots:  # Axes alone would be grey.
        assert matplotlib.image.imread(io.BytesIO(plot))[..., :3].std(-1).max() > 0.05
    printed = "".join(output.get("text", "") for output in outputs)
    for pattern in EXPECTED[name][1]:
        assert re.search(pattern, printed), pattern
