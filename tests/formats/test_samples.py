"""What earlier releases stored still opens. The samples are never rewritten.

| Sample | Its `run/` | Beside it |
|---|---|---|
| plain | Trained on raw text to step 8, with step 4 kept too | That text |
| lora | The same, with adapters over packed experts, on conversations | Those, and its export |
| stages | The same, with longer rows from step 2 on | Its text, `store/` and `logits.npy` |
| rl | Two steps of RL, with one group unfinished | Its `task/` and `logits.npy` |
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import k3jax
from k3jax.agents.tasks import read_task
from k3jax.data.store import open_store
from k3jax.errors import UserError
from k3jax.training.metrics import read_metrics
from tests.helpers import assert_trees_close, config_in, tensors_in

SAMPLES = sorted(path.stem for path in Path(__file__).parent.glob("*.zip"))
SUPERVISED = [name for name in SAMPLES if not name.endswith("-rl")]


def on(*names):
    return pytest.mark.parametrize("sample", names, indirect=True)


@pytest.fixture
def sample(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(f"{request.param}.zip"), tmp_path)
    return tmp_path


@on(*SUPERVISED)
def test_a_token_store_gives_back_its_text(sample):
    [manifest] = sample.rglob("store.json")
    store = open_store(str(manifest.parent))
    ids = store.tokens.read().result()
    if store.ends is None:
        assert store.tokenizer.decode(ids) == (sample / "play.txt").read_text() + "[EOS]"
        return
    lines = (sample / "chats.jsonl").read_text().splitlines()
    for line, marked in zip(lines, np.split(ids, store.ends.read().result()[:-1]), strict=True):
        want = store.tokenizer.encode_for_training(json.loads(line)["messages"], thinking=False)
        assert ((marked % 2**31).tolist(), (marked >= 2**31).tolist()) == want


@on("version-1-stages", "version-1-rl")
def test_a_run_gives_the_logits_that_it_gave(sample):
    logits = k3jax.load(sample / "run", "float32")([[5, 80, 101, 114, 7, 32]])
    np.testing.assert_allclose(logits, np.load(sample / "logits.npy"), atol=1e-5)


@on("version-1-lora")
def test_a_lora_run_gives_the_export_that_it_gave(sample):
    k3jax.save(k3jax.load(sample / "run", "float32"), sample / "again", dtype="float32")
    assert_trees_close(tensors_in(sample / "again"), tensors_in(sample / "export"), 1e-6)
    for_other_programs = {
        "architectures": ["KimiK3LinearForCausalLM", "KimiLinearForCausalLM"],
        "max_position_embeddings": 192,
        "model_max_length": 192,
        "default_chat_template_kwargs": {"thinking": False},
    }
    assert config_in(sample / "again") == config_in(sample / "export") | for_other_programs


@on(*SUPERVISED)
def test_a_run_resumes_to_the_losses_that_it_recorded(sample):
    run = sample / "run"
    recorded, config = read_metrics(run / "metrics.jsonl"), k3jax.get_config(run)
    shutil.rmtree(run / "checkpoints" / "8")
    if (sample / "store").exists():
        config.data.train = sample / "store"
    k3jax.train(config, run)
    resumed = read_metrics(run / "metrics.jsonl")
    assert resumed[-1]["tokens_per_second"] != recorded[-1]["tokens_per_second"]
    assert [r["tokens"] for r in resumed] == [r["tokens"] for r in recorded]
    np.testing.assert_allclose(
        *([r["loss"] for r in x if r["step"]] for x in (resumed, recorded)), 1e-4
    )
    assert resumed[-1]["eval_loss"] == pytest.approx(recorded[-1]["eval_loss"], rel=1e-4)


@on("version-1-rl")
def test_a_task_keeps_all_its_parts(sample):
    task = read_task(sample / "task")
    assert task.prompt == "Keep the list.\n\nConstraints:\n- Be brief."
    assert (task.domain, task.deliverables) == ("lists", ("list.txt",))
    assert (task.budgets.turns, task.budgets.tokens, task.limits.seconds) == (2, 8, 5)
    assert task.files == {"list.txt": b"tea\n"} and "def verify" in task.hidden.source
    assert task.skills == (("lists", "Keep lists.", "One item a line."),)


@pytest.mark.slow
@pytest.mark.ci
@on("version-1-rl")
def test_a_moved_run_of_rl_goes_on_with_the_groups_that_it_had_left(sample):
    run = sample / "run"
    config = k3jax.get_config(run)
    config.steps = 8
    config.rl.update(tasks=[sample / "task"], eval_tasks=[sample / "task"])
    assert k3jax.train(config, run).eval_success == 1
    groups = read_metrics(run / "groups.jsonl")
    assert [x["group"] for x in groups[:3]] == [2, 0, 1]
    numbers = [x["group"] for x in groups]
    assert len(set(numbers)) == len(numbers) and 3 in numbers


@on(*SAMPLES)
def test_a_newer_version_is_refused(sample):
    for manifest in [sample / "run" / "run.json", *sample.rglob("store.json")]:
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
        with pytest.raises(UserError, match=r"version 99.*upgrade k3jax"):
            (k3jax.load if manifest.name == "run.json" else open_store)(str(manifest.parent))
