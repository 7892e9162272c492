"""Mixtures and stages: which rows a run gets, from real files and run folders."""

import collections
import itertools
import json

import numpy as np
import pytest

from k3jax.checkpoints.run_folder import RunFolder
from k3jax.data.batches import training_batches
from k3jax.errors import UserError
from k3jax.training.job import open_job
from k3jax.training.presets import freeze, with_overrides

MIXTURE = {"data.train": "web/*.jsonl,b.txt,chats.jsonl", "data.text_field": "body,text,text"}
LETTERS = {"web": ord("W"), "b": ord("B"), "chats": ord("C")}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "web").mkdir()
    pages = (json.dumps({"body": f"{i:05}" + "W" * 90}) for i in range(600))
    (tmp_path / "web/0.jsonl").write_text("\n".join(pages))
    (tmp_path / "b.txt").write_text("".join(f"{i:05}BBBBB" for i in range(900)))
    chats = (json.dumps({"prompt": f"{i:03}", "completion": "C" * 40}) for i in range(100))
    (tmp_path / "chats.jsonl").write_text("\n".join(chats))


def job(preset="tiny", **keys):
    """As the command line gives them."""
    keys = {"data.sequence_length": 256} | keys
    run = RunFolder("run")
    with run.locked():
        return open_job(freeze(with_overrides(preset, [(k, str(x)) for k, x in keys.items()])), run)


def save(step):
    (RunFolder("run").checkpoints / str(step)).mkdir(parents=True)


def source_of(row):
    [name] = (name for name, letter in LETTERS.items() if letter in row["tokens"])
    return name


def test_each_source_gives_its_share_of_the_tokens_and_is_counted():
    opened = job(**MIXTURE, **{"data.weights": "5,2,3"})
    mixture, order = opened.rows.train, opened.rows.train.shuffled(0)
    rows = [order[i] for i in range(1001)]
    tokens = collections.Counter()
    for row in rows:
        tokens[source_of(row)] += np.count_nonzero(row["segment_ids"])
    shares = [tokens[name] / tokens.total() for name in LETTERS]
    np.testing.assert_allclose(shares, [0.5, 0.2, 0.3], rtol=0.015)
    for count in (7, 1001):
        assert mixture.rows_taken(count) == collections.Counter(map(source_of, rows[:count]))
    progress = mixture.progress(1001)
    np.testing.assert_allclose([progress[f"tokens/{x}"] for x in tokens], [*tokens.values()], 0.01)

    chats = [row["tokens"].tobytes() for row in rows if source_of(row) == "chats"]
    once = len(mixture.sources["chats"])
    assert progress["passes/chats"] == len(chats) / once
    assert len(set(chats[:once])) == once and chats[:once] != chats[once : 2 * once]
    assert [source_of(x[0]) for x in opened.rows.held_out.values()] == list(LETTERS)
    assert opened.rows.held_out["chats"][0]["tokens"].tobytes() not in chats
    assert opened.tokenizer.turn_end_id in opened.model.stop_ids


def test_by_default_all_sources_are_passed_over_at_one_rate():
    mixture = job(**MIXTURE).rows.train
    passes = [x for name, x in mixture.progress(10 * len(mixture)).items() if "passes" in name]
    np.testing.assert_allclose(passes, 10, rtol=0.01)


def test_a_batch_is_the_same_after_a_resume_and_on_any_hosts():
    def batches(first_step, rows=None):
        order = job(**MIXTURE).rows.train.shuffled(3)
        return [
            x["tokens"] for x in itertools.islice(training_batches(order, 8, first_step, rows), 4)
        ]

    want = batches(0)[3]
    save(3)
    halves = [batches(3, range(start, start + 4))[0] for start in (0, 4)]
    np.testing.assert_array_equal(np.concatenate(halves), want)


def test_a_new_bpe_learns_from_every_source():
    tokenizer = job(**MIXTURE, **{"data.tokenizer": "bpe", "data.vocab_size": 700}).tokenizer
    assert [len(tokenizer.encode(x)) for x in ("W" * 90, "BBBBB", "C" * 40)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.weights": "1,2"}, r"2 number\(s\) for the 3 source"),
        ({"data.weights": "1,0,2"}, "data.weights must be above 0"),
        ({"data.text_field": "a,b"}, "one for each, or one for all"),
        ({"data.train": "a.txt,b.txt,b.txt"}, "a source twice"),
        ({"data.sequence_length": 32}, "chats: All 100 conversations are longer"),
    ],
)
def test_a_bad_mixture_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        job(**MIXTURE | keys)


def test_a_comma_may_be_part_of_a_name_and_a_list_may_have_brackets(tmp_path):
    (tmp_path / "a, b.txt").write_text("B" * 999)
    assert list(job(**{"data.train": "a, b.txt"}).rows.train.sources) == ["a, b"]
    assert list(job(**{"data.train": '["b.txt", "chats.jsonl"]'}).rows.train.sources) == [
        "b",
        "chats",
    ]


ANNEAL = {"data.train": "chats.jsonl,b.txt", "data.weights": "1,3", "data.batch_size": 4}
ANNEAL |= {"optimizer.learning_rate": 1e-4, "optimizer.schedule": "wsd"}


def test_only_a_new_stage_may_change_the_data_the_batch_and_the_rate(tmp_path):
    before = job(**{"data.train": "b.txt"})
    save(5)
    with pytest.raises(UserError, match=r"begin a new stage by --config\.stage=1"):
        job("run", **ANNEAL)
    with pytest.raises(UserError, match=r"optimizer.momentum=0.95 \(not 0.5\)"):
        job("run", stage=1, **{"optimizer.momentum": 0.5})
    (tmp_path / "b.txt").unlink()  # The run has its tokens.
    job("run", stage=1, **ANNEAL)
    for is_saved in (False, True):
        if is_saved:
            save(6)
        after = job("run")
        assert (after.stage.step, after.config.optimizer.learning_rate) == (5, 1e-4)
        assert after.rows.train.shares == {"chats": 0.25, "b": 0.75}
    np.testing.assert_equal(after.rows.held_out["b"][0], before.rows.eval[0])
    assert after.tokenizer.turn_end_id in after.model.stop_ids
    with pytest.raises(UserError, match=r"stage=1 \(not 0\)"):
        job("run", stage=0)


def test_a_stage_that_never_saved_is_taken_back_with_its_rate():
    before = job(**{"data.train": "b.txt"})
    save(5)
    job("run", stage=1, **ANNEAL)
    assert job(**{"data.train": "b.txt"}).config == before.config
