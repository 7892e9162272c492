"""What earlier releases stored still opens. The samples are never rewritten.

Each zip holds a run folder that was trained to step 8, with its step-4 checkpoint too, and the text
that its token stores were made from. The `lora` one trained adapters on conversations, over packed
experts, and also holds the export that it gave.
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
from tests.helpers import assert_trees_close, config_in, tensors_in

SAMPLES = sorted(Path(__file__).parent.glob("*.zip"))


@pytest.fixture(params=SAMPLES, ids=lambda path: path.stem)
def sample(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path


def test_a_token_store_gives_back_its_text(sample):
    store = open_store(str(sample / "run" / "tokens" / "train"))
    ids = store.tokens.read().result()
    if store.ends is None:
        assert store.tokenizer.decode(ids) == (sample / "play.txt").read_text() + "[EOS]"
        return
    lines = (sample / "chats.jsonl").read_text().splitlines()
    for line, marked in zip(lines, np.split(ids, store.ends.read().result()[:-1]), strict=True):
        want = store.tokenizer.encode_for_training(json.loads(line)["messages"], thinking=False)
        assert ((marked % 2**31).tolist(), (marked >= 2**31).tolist()) == want


@pytest.mark.parametrize("sample", [x for x in SAMPLES if "lora" in x.name], indirect=True)
def test_a_lora_run_gives_the_export_that_it_gave(sample):
    k3jax.save(k3jax.load(sample / "run", "float32"), sample / "again", dtype="float32")
    assert_trees_close(tensors_in(sample / "again"), tensors_in(sample / "export"), 1e-6)
    assert config_in(sample / "again") == config_in(sample / "export")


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
