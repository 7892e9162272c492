"""DPO: the forms of its data, and whole runs against the paper's formula."""

import json
import shutil

import numpy as np
import pytest

import k3jax
from k3jax.checkpoints.run_folder import RunFolder
from k3jax.cli.main import main
from k3jax.data.prepare import prepare
from k3jax.data.store import TRAINED, open_store
from k3jax.errors import UserError
from k3jax.text.tokenizer import byte_tokenizer
from k3jax.training.config import DataConfig
from k3jax.training.metrics import read_metrics
from k3jax.training.splits import Split, check_store
from tests.helpers import toy_model

BYTES = byte_tokenizer()
ASKED = [{"role": "user", "content": "Hi"}]
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("Hello", "No"))


def stored(folder, *records, preferences=True):
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    prepare([folder / "pairs.jsonl"], str(folder / "store"), BYTES, preferences=preferences)
    return open_store(str(folder / "store"))


def marked(*conversations, thinking=False):
    encoded = (BYTES.encode_for_training(x, thinking=thinking) for x in conversations)
    return [int(x | TRAINED * y) for pair in encoded for x, y in zip(*pair, strict=True)]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Hi", "chosen": "Hello", "rejected": "No"},
        {"system": "", "question": "Hi", "chosen": GOOD[0], "rejected": BAD[0]},
        {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
        {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {"prompt": "Hi", "chosen": ASKED + GOOD, "rejected": ASKED + BAD, "messages": ASKED + GOOD},
        {"prompt": "Hi", "chosen": "Hello", "rejected": "No", "messages": ASKED + GOOD},
        {"instruction": "Hi", "output": "Hm", "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {"prompt": "Hi", "response": "Hm", "instruction": "", "chosen": "Hello", "rejected": "No"},
        {"instruction": "Hi", "input": "", "chosen": "Hello", "rejected": "No"},
        {"input": {"messages": ASKED}, "preferred_output": GOOD, "non_preferred_output": BAD},
        {"conversations": [{"from": "human", "value": "Hi"}], "rejected": "No"}
        | {"chosen": {"from": "gpt", "value": "Hello"}},
    ],
)
def test_each_form_gives_the_two_conversations(tmp_path, caplog, record):
    tie = {"prompt": "Hi", "chosen": "Yes", "rejected": "Yes"}
    store = stored(tmp_path, tie, record, tie | {"chosen": None})
    assert store.tokens.read().result().tolist() == marked(ASKED + GOOD, ASKED + BAD)
    assert "Left out 2 pair(s)" in caplog.text and store.manifest["format_version"] == 3


def test_a_system_prompt_beside_whole_conversations_is_kept_and_a_blank_reply_is_not(tmp_path):
    system, blank = [{"role": "system", "content": "Be kind."}], [GOOD[0] | {"content": ""}]
    record = {"prompt": system, "chosen": ASKED + GOOD, "rejected": ASKED + BAD}
    store = stored(tmp_path, record, record | {"chosen": ASKED + blank})
    want = marked(system + ASKED + GOOD, system + ASKED + BAD)
    assert store.tokens.read().result().tolist() == want


def test_a_pair_has_one_prompt_which_is_not_learnt(tmp_path):
    history, thought = [*ASKED, *BAD, *ASKED], [GOOD[0] | {"reasoning_content": "Greet."}]
    store = stored(tmp_path, {"chosen": history + thought, "rejected": history + BAD})
    history[1] = history[1] | {"weight": 0}
    want = marked(history + thought, history + BAD, thinking=True)
    assert store.tokens.read().result().tolist() == want
    with pytest.raises(UserError, match="holds preferences"):
        check_store(Split("train", str(tmp_path / "store"), "text"), DataConfig(), BYTES)


@pytest.mark.parametrize(
    ("record", "preferences", "message"),
    [
        ({"prompt": "Hi", "chosen": "a", "rejected": "b"}, False, "set data.preferences=true"),
        ({"messages": ASKED + GOOD}, True, "needs the fields chosen and rejected"),
        ({"chosen": "Human: Hi", "rejected": "Human: Ho"}, True, "needs a prompt"),
        ({"chosen": ASKED * 2 + GOOD, "rejected": ASKED + BAD}, True, "must have one prompt"),
    ],
)
def test_a_bad_pair_is_named(tmp_path, record, preferences, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        stored(tmp_path, record, preferences=preferences)


def pairs(count, seed):
    """Small letters are preferred to capitals."""
    rng = np.random.default_rng(seed)

    def word(first):
        return bytes(rng.integers(first, first + 26, 6).tolist()).decode()

    return [
        {"prompt": word(97)[: 1 + i % 5], "chosen": word(97), "rejected": word(65)}
        for i in range(count)
    ]


def margins(model, reference, records):
    prompts = [
        BYTES.encode_chat([ASKED[0] | {"content": x["prompt"]}], thinking=False) for x in records
    ]
    ending = BYTES.encode("<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>", True)
    replies = [BYTES.encode(x[key]) + ending for key in ("chosen", "rejected") for x in records]
    now, before = (k3jax.log_likelihood(x, prompts * 2, replies) for x in (model, reference))
    chosen, rejected = np.split(now - before, 2)
    return 0.2 * (chosen - rejected)


@pytest.mark.parametrize(
    "keys",
    [
        {"accumulation_steps": 2},
        pytest.param(
            {
                "model.lora_rank": 4,
                "mesh.data": 2,
                "mesh.context": 4,
                "optimizer.learning_rate": 0.03,
            },
            marks=pytest.mark.slow,
        ),
    ],
    ids=["all weights", "lora on a mesh"],
)
def test_a_run_has_the_papers_loss_and_moves_held_out_preferences(tmp_path, monkeypatch, keys):
    monkeypatch.chdir(tmp_path)
    first = toy_model(vocab_size=512, layers="M", experts=0)
    k3jax.save(first, "first", tokenizer=BYTES, dtype="float32")
    train, held_out = pairs(16, 0), pairs(31, 1)
    for name, records in {"train": train, "held_out": held_out}.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert main(["prepare", "train.jsonl", "--output=store", "--preferences"]) == 0
    config = k3jax.get_config()
    config.update(init_from="first", steps=12, stop_at=4, log_every=1)
    # Each batch is all of the training data, with two pairs to a row.
    config.data.update(train="store", eval="held_out.jsonl", preferences=True)
    config.data.update(batch_size=8, sequence_length=448)
    config.optimizer.update(dpo_beta=0.2, learning_rate=0.003)
    config.update_from_flattened_dict(keys)
    early = k3jax.train(config, "run").model
    shutil.rmtree("first")
    config.stop_at = None
    last = k3jax.train(config, "run").model

    lines = read_metrics(RunFolder("run").metrics)
    assert [lines[0]["eval_loss"], lines[1]["loss"]] == pytest.approx([np.log(2)] * 2, abs=1e-4)
    for line, prefix, want in (
        (lines[5], "", margins(early, first, train)),
        (lines[-1], "eval_", margins(last, first, held_out)),
    ):
        got = [line[prefix + name] for name in ("loss", "margin", "accuracy")]
        plain = [np.mean(x) for x in (np.log1p(np.exp(-want)), want, want > 0)]
        assert got == pytest.approx(plain, abs=1e-3)
    assert lines[-1]["eval_accuracy"] > 0.9 and lines[-1]["eval_loss"] < 0.6
    assert RunFolder("run").reference.exists() == ("model.lora_rank" not in keys)
