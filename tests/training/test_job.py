"""Which tokenizer and which tokens a run gets."""

import json
import os
import shutil

import pytest

from k3jax.checkpoints.manifest import Stage
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.cli.main import main
from k3jax.errors import UserError
from k3jax.training.config import for_a_new_run
from k3jax.training.job import open_job
from k3jax.training.presets import freeze


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("abcdefghi " * 99 + "the end!\n")
    (tmp_path / "b.txt").write_text("something else\n")


def job(loss_name=None, **data):
    run = RunFolder("run")
    with run.locked():
        return open_job(freeze({"data": {"sequence_length": 2000} | data}), run, loss_name)


def only(job):
    [rows] = job.rows.train.sources.values()
    return rows


def text(job, windows):
    row = windows[0]
    return job.tokenizer.decode([row["tokens"][0], *row["targets"][row["weights"] > 0]])


def test_the_end_can_be_held_out_and_is_then_not_trained_on():
    opened = job(train="a.txt", holdout=0.01, holdout_from="end")
    assert text(opened, only(opened)) == "abcdefghi " * 99
    assert text(opened, opened.rows.eval) == "the end!\n[EOS]"
    assert job(train="a.txt", holdout=0).rows.eval is None


def test_a_store_brings_its_tokenizer_to_the_model_and_to_raw_eval_data(capsys):
    assert main(["prepare", "a.txt", "--output=store", "--tokenizer=bpe", "--vocab_size=520"]) == 0
    assert "of 1 document(s), with a vocabulary of 520" in capsys.readouterr().out
    opened = job(train="store", eval="b.txt")
    assert (opened.model.vocab_size, opened.model.stop_ids) == (520, (265,))
    assert text(opened, opened.rows.eval) == "something else\n[EOS]"
    assert job(train="b.txt", tokenizer="store/tiktoken.model").model.vocab_size == 520
    with pytest.raises(UserError, match="another tokenizer"):
        job(train="b.txt", eval="store")


def test_before_the_first_checkpoint_data_may_change_and_is_tokenized_only_if_it_did(tmp_path):
    stored = tmp_path / "run" / "tokens" / "train" / "store.json"
    job(train="a.txt")
    written = stored.stat().st_mtime_ns
    job(train="a.txt", batch_size=2)
    assert stored.stat().st_mtime_ns == written
    opened = job(train="b.txt", holdout=0)
    assert text(opened, only(opened)) == "something else\n[EOS]"


def test_after_a_checkpoint_a_store_with_other_tokens_is_refused(tmp_path):
    main(["prepare", "a.txt", "--output=store"])
    job(train="store")
    (tmp_path / "run" / "checkpoints" / "5").mkdir(parents=True)
    assert job(train=f"{tmp_path}/store/").start == 5
    shutil.rmtree("store")
    main(["prepare", "b.txt", "--output=store"])
    with pytest.raises(UserError, match="does not hold the data"):
        job(train="store")


@pytest.mark.parametrize("kind", ["raw", "store"])
def test_data_may_move_but_not_change(tmp_path, kind):
    (tmp_path / "here").mkdir()
    shutil.copy("a.txt", "here")
    main(["prepare", "a.txt", "--output=here/store"])
    name = {"raw": "a.txt", "store": "store"}[kind]
    before = job(train=f"here/{name}")
    trained_on = text(before, only(before))
    (tmp_path / "run" / "checkpoints" / "5").mkdir(parents=True)
    shutil.copytree("here", "there", copy_function=shutil.copy)
    shutil.rmtree("here")
    with pytest.raises(UserError, match="does not hold the"):
        job(train="b.txt")
    for path in (f"there/{name}", "there/a.txt", "there/store"):
        after = job(train=path)
        assert (after.start, text(after, only(after))) == (5, trained_on)
    with pytest.raises(UserError, match=r"data.eval=None \(not"):
        job(train="there/store", eval="b.txt")


def overwrite_in_disguise(path):
    """Other contents, with the same name, size and time."""
    before = path.stat()
    path.write_text(path.read_text().upper())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_files_are_known_by_their_contents(tmp_path, caplog):
    job(train="b.txt", holdout=0)
    overwrite_in_disguise(tmp_path / "b.txt")
    opened = job(train="b.txt", holdout=0)
    assert text(opened, only(opened)) == "SOMETHING ELSE\n[EOS]"
    checkpoint(tmp_path, 5)
    shutil.copy("b.txt", "renamed.txt")
    job(train="renamed.txt", holdout=0)
    assert not caplog.text
    (tmp_path / "other").mkdir()
    for name in ("renamed.txt", "other/renamed.txt"):
        (tmp_path / name).write_text("something else\n")
    with pytest.raises(UserError, match="does not hold the same files"):
        job(train="other/renamed.txt", holdout=0)
    opened = job(train="renamed.txt", holdout=0)
    assert "has changed or gone" in caplog.text
    assert text(opened, only(opened)) == "SOMETHING ELSE\n[EOS]"


def test_a_run_with_no_checksums_of_its_files_resumes_and_says_so(tmp_path, caplog):
    job(train="a.txt")
    checkpoint(tmp_path, 5)
    stored = tmp_path / "run" / "tokens" / "train" / "store.json"
    manifest = json.loads(stored.read_text())
    del manifest["source"]["contents"], manifest["source"]["encoding"], manifest["notes"]
    stored.write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="does not hold the same files"):
        job(train="b.txt")
    (tmp_path / "moved").mkdir()
    shutil.move("a.txt", "moved")
    assert job(train="moved/a.txt").start == 5
    assert "no checksums" in caplog.text


def test_held_out_files_in_the_training_folder_are_not_trained_on(caplog):
    opened = job(train=".", eval="a.txt")
    assert text(opened, only(opened)) == "something else\n[EOS]"
    assert "Left out of training 1 file(s) of data.eval" in caplog.text


def test_what_is_left_out_is_told_by_prepare_and_by_each_run_of_those_tokens(tmp_path, caplog):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.jsonl").write_bytes('{"text": "café"}\n{"text": ""}'.encode("cp1252"))
    (tmp_path / "in" / "b.png").write_bytes(b"\x89PNG")

    def is_told():
        told = caplog.text
        caplog.clear()
        return told.count("b.png") == told.count("a.jsonl, line 2") == 1

    for _ in range(2):
        assert main(["prepare", "in", "--output=store", "--encoding=cp1252"]) == 0
        assert is_told()
    for source in ("store", "in", "in"):
        opened = job(train=source, encoding="cp1252", holdout=0)
        assert is_told() and text(opened, only(opened)) == "café[EOS]"
    job(train="store", text_field="body", holdout=0)
    assert "data.text_field=body does not change the token store" in caplog.text


@pytest.mark.parametrize("pattern", [".", "**"])
def test_runs_and_stores_among_the_data_are_not_data(tmp_path, pattern):
    main(["prepare", "a.txt", "--output=store"])
    job(train=pattern)
    (tmp_path / "run" / "metrics.jsonl").write_text('{"step": 1}')
    (tmp_path / "run" / "c.txt").write_text("the user's own")
    opened = job(train=pattern, holdout=0)
    assert text(opened, only(opened)).endswith("something else\n[EOS]the user's own\n[EOS]")


def test_a_run_folder_serves_as_its_own_config(tmp_path):
    config = job(train="a.txt", batch_size=2).config
    stored = freeze(tmp_path / "run")
    assert for_a_new_run(stored, stored.model) == config


def checkpoint(tmp_path, step):
    (tmp_path / "run" / "checkpoints" / str(step)).mkdir(parents=True)


def test_longer_rows_begin_a_stage_that_may_bring_other_data_and_another_batch(tmp_path):
    job(train="a.txt", holdout=0)
    checkpoint(tmp_path, 5)
    second = {"train": "b.txt", "holdout": 0, "sequence_length": 4000, "batch_size": 2}
    opened = job(**second)
    assert opened.stage == Stage(number=1, step=5, tokens=5 * 16 * 2000)
    assert text(opened, only(opened)) == "something else\n[EOS]"
    checkpoint(tmp_path, 8)
    assert job(**second).stage == opened.stage
    with pytest.raises(UserError, match=r"sequence_length=4000 \(not 2000\)"):
        job(train="a.txt", holdout=0)
    (tmp_path / "b.txt").unlink()
    opened = job(**second | {"sequence_length": 8000})
    assert opened.stage == Stage(number=2, step=8, tokens=5 * 16 * 2000 + 3 * 2 * 4000)
    assert text(opened, only(opened)) == "something else\n[EOS]"


def test_a_stage_that_never_saved_can_be_taken_back(tmp_path):
    before = job(train="a.txt")
    checkpoint(tmp_path, 5)
    job(train="b.txt", sequence_length=10**6)
    with pytest.raises(UserError, match="to take back the stage"):
        job(train="a.txt", batch_size=2)
    assert job(train="a.txt", sequence_length=4000).stage.number == 1
    after = job(train="a.txt")
    assert (after.stage, text(after, only(after))) == (Stage(), text(before, only(before)))


@pytest.mark.parametrize(
    ("began", "asked", "mend"),
    [
        ("z_loss", None, r"not the default loss; resume it by k3jax.train\(..., loss_fn=z_loss\)"),
        ("z_loss", "other", "with loss_fn=z_loss, not loss_fn=other; resume it by"),
        (None, "z_loss", "the default loss, not loss_fn=z_loss; resume it with no loss_fn"),
    ],
)
def test_a_run_resumes_only_under_the_loss_that_it_began_with(tmp_path, began, asked, mend):
    job(asked, train="a.txt")  # Before the first checkpoint, nothing binds.
    job(began, train="a.txt")
    checkpoint(tmp_path, 5)
    with pytest.raises(UserError, match=mend):
        job(asked, train="a.txt")
    assert job(began, train="a.txt").start == 5
    assert json.loads((tmp_path / "run/run.json").read_text())["loss_fn"] == began
