"""What earlier releases stored still opens. The samples are never rewritten.

Each zip holds a run folder that was trained to step 8, with its step-4 checkpoint too, and the text
that its token stores were made from.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import k3jax
from k3jax.data.store import open_store
from k3jax.errors import UserError
from k3jax.training.metrics import read_metrics

SAMPLES = sorted(Path(__file__).parent.glob("*.zip"))


@pytest.fixture(params=SAMPLES, ids=lambda path: path.stem)
def sample(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path


def test_a_token_store_gives_back_its_text(sample):
    store = open_store(str(sample / "run" / "tokens" / "train"))
    text = store.tokenizer.decode(store.tokens.read().result())
    assert text == (sample / "play.txt").read_text() + "[EOS]"


def test_a_run_resumes_to_the_losses_that_it_recorded(sample):
    run = sample / "run"
    recorded = read_metrics(run / "metrics.jsonl")
    shutil.rmtree(run / "checkpoints" / "8")
    k3jax.train(json.loads((run / "run.json").read_text())["config"], run)
    resumed = read_metrics(run / "metrics.jsonl")
    assert resumed[-1]["tokens_per_second"] != recorded[-1]["tokens_per_second"]
    np.testing.assert_allclose([r["loss"] for r in resumed], [r["loss"] for r in recorded], 1e-4)
    assert resumed[-1]["eval_loss"] == pytest.approx(recorded[-1]["eval_loss"], rel=1e-4)


def test_a_newer_run_folder_is_refused(sample):
    manifest = sample / "run" / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match=r"version 99.*upgrade k3jax"):
        k3jax.load(sample / "run")
