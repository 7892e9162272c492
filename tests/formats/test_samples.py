"""What earlier releases stored still opens. The samples are never rewritten.

| Sample | Its `run/` | Beside it |
|---|---|---|
| plain | Trained on raw text to step 8, with step 4 kept too | That text |
| lora | The same, with adapters over packed experts, on conversations | Those, and its export |
| stages | The same, with longer rows from step 2 on | Its text, `store/` and `logits.npy` |
| rl | Two steps of RL, with one group unfinished | Its `task/` and `logits.npy` |

store-2.tar.gz has a token store with images, and the files that it was made from.
store-3.tar.gz has one of preferences.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import k3jax
from k3jax.agents.tasks import read_task
from k3jax.checkpoints.hf_origin import training_of
from k3jax.checkpoints.loading import Checkpoint
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.data.store import open_store, read_tokens
from k3jax.errors import UserError
from k3jax.model.trees import named_leaves
from k3jax.training.metrics import read_metrics
from tests.helpers import GOLDEN, assert_trees_close, config_in, tensors_in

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


@on("version-2")
def test_a_manifest_is_written_back_as_it_was_read(sample):
    run = RunFolder(sample / "run")
    before = json.loads(run.manifest.read_text())
    run.write(run.read())
    after = json.loads(run.manifest.read_text())
    assert before.pop("model").items() <= after.pop("model").items()
    assert after == before


@on("version-1-stages")
def test_every_stage_of_version_1_held_out_its_end(sample):
    manifest = RunFolder(sample / "run").read()
    first, second = manifest.as_of_step(2).config.data, manifest.as_of_step(3).config.data
    assert (first.sequence_length, second.sequence_length) == (16, 32)
    assert first.holdout_from == second.holdout_from == "end"


@on("version-1-stages")
@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda x: x.pop("model"), "is damaged: model is missing; mend"),
        (lambda x: x.update(config=[]), r"is damaged: config must be a section, not \[\]"),
        (lambda x: x["config"].pop("data"), "is damaged: config.data is missing"),
        (lambda x: x["stages"][0].update(end="2"), "is damaged: stages.0.end must be a whole"),
        (lambda x: x.update(defaults=["rate"]), "is damaged: defaults.0 must be learning_rate, "),
        (lambda x: x.update(loss_fn=3), "is damaged: loss_fn must be text, not 3"),
        (lambda x: x["model"].update(widht=8), "describes a .* did you mean model.width"),
        (lambda x: x["config"].update(steps="8"), "holds a config .* steps must be a whole"),
    ],
)
def test_a_damaged_manifest_is_named_with_its_fault(sample, damage, complaint):
    path = sample / "run" / "run.json"
    manifest = json.loads(path.read_text())
    damage(manifest)
    path.write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=f"run.json {complaint}"):
        k3jax.get_config(path.parent)


@on("version-2")
def test_an_earlier_step_loads_as_if_the_run_had_ended_there(sample):
    run = sample / "run"
    fourth, eighth, latest = (named_leaves(k3jax.load(run, step=x)) for x in (4, 8, None))
    assert_trees_close(eighth, latest, 0)
    assert not all(np.array_equal(fourth[name], eighth[name]) for name in fourth)
    with pytest.raises(UserError, match="no checkpoint of step 5; choose from 4, 8"):
        k3jax.load(run, step=5)
    shutil.rmtree(run / "checkpoints" / "8")
    assert_trees_close(fourth, named_leaves(k3jax.load(run)), 0)


@on("version-1-stages")
def test_a_step_of_an_earlier_stage_has_that_stages_context(sample):
    (sample / "run/checkpoints/4").rename(sample / "run/checkpoints/2")
    origins = (Checkpoint(sample / "run", step).origin() for step in (2, 8))
    assert [training_of(origin).context for origin in origins] == [16, 32]


def test_a_hugging_face_model_has_no_steps():
    with pytest.raises(UserError, match="has no steps; leave step out"):
        k3jax.load(GOLDEN / "k3-text", step=4)


def test_a_token_store_gives_back_its_images(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("store-2.tar.gz"), tmp_path, filter="data")
    store = open_store(str(tmp_path / "store"))
    for number, (name, size) in enumerate({"ramp.png": [40, 30], "grey.jpg": [9, 70]}.items()):
        position, _, *stored_size = store.images.table[number].tolist()
        assert stored_size == size
        assert read_tokens(store.tokens, position, position + 1) == store.tokenizer.image_id
        data = read_tokens(store.images.data, *store.images.span(number))
        assert data.tobytes() == (tmp_path / name).read_bytes()


def test_a_token_store_gives_back_its_pairs(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("store-3.tar.gz"), tmp_path, filter="data")
    store = open_store(str(tmp_path / "store"))
    chosen, rejected, _ = np.split(store.tokens.read().result(), store.ends.read().result())
    replies = (
        store.tokenizer.parse_reply(x[x >= 2**31] - 2**31, False) for x in (chosen, rejected)
    )
    assert store.has_pairs and [x["content"] for x in replies] == ["Hello", "No"]
