"""RL on prompts: reading them, and scoring a reply. A script stands for the model."""

import contextlib
import gzip
import json
import sys

import pyarrow
import pyarrow.parquet
import pytest

from k3jax.checkpoints.run_folder import RunFolder
from k3jax.errors import UserError
from k3jax.rl.environment import Environment
from k3jax.rl.prompts import PromptSet
from k3jax.rl.rollouts import Position
from k3jax.training.presets import freeze
from k3jax.training.resuming import check_agreement
from tests.rl.test_environment import Answers

RECORDS = [{"prompt": f"Say {n} é", "answer": str(n)} for n in range(20)]
REWARD = "def reward(reply, record):\n    return 2.0 * (reply == record.pop('answer'))\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(REWARD + "from beside_mine import batched\n")
    (tmp_path / "beside_mine.py").write_text("def batched(completions, **columns): pass\n")
    monkeypatch.setattr(sys, "path", [*sys.path])
    return tmp_path


def config_for(records, name="prompts.jsonl", **rl):
    if records is not None:
        with open(name, "w") as file:
            print(*map(json.dumps, records), sep="\n", file=file)
    return freeze({"init_from": "x", "rl": {"prompts": name, "reward": "mine.py:reward"} | rl})


def contents(prompts):
    return [
        [(x.messages, x.record) for x in part] for part in (prompts.first(99), prompts.held_out)
    ]


def test_every_form_of_file_gives_the_same_questions(folder):
    want = contents(PromptSet(config_for(RECORDS)))
    assert list(map(len, want)) == [16, 4]
    lines = "\r\n\r\n".join(json.dumps(x, ensure_ascii=False) for x in [None, *RECORDS])
    (folder / "windows.jsonl").write_text(lines, "utf-16")
    (folder / "array.json").write_text(json.dumps(RECORDS, indent=2), "utf-8-sig")
    (folder / "small.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), folder / "table.parquet")
    for name in ("windows.jsonl", "array.json", "small.jsonl.gz", "table.parquet"):
        assert contents(PromptSet(config_for(None, name))) == want, name


def test_no_repeat_of_a_held_out_prompt_is_trained_on_and_a_pass_has_each_of_the_rest():
    prompts = PromptSet(config_for(RECORDS + RECORDS[::-1], eval_count=3))
    held = {x.record["answer"] for x in prompts.held_out}
    assert held == {
        x.record["answer"] for x in PromptSet(config_for(RECORDS, eval_count=3)).held_out
    }
    drawn = [prompts.draw(5, number).record["answer"] for number in range(34, 68)]
    assert sorted(drawn) == sorted(2 * list({x["answer"] for x in RECORDS} - held))


def test_a_prompt_may_be_messages_in_any_field_with_a_system_prompt():
    record = {"question": [{"from": "human", "value": "Why?"}], "system": "Be brief."}
    (question,) = PromptSet(config_for([record], prompt_field="question")).first(1)
    assert question.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Why?"},
    ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "Why?"}, "there is no field 'prompt'"),
        ({"prompt": 7}, "must each be text or messages"),
        ({"prompt": [{"role": "assistant", "content": "No."}]}, "ends with the assistant's"),
    ],
)
def test_a_bad_record_is_named_by_its_line(record, message):
    with pytest.raises(UserError, match=rf"prompts.jsonl, line 2: .*{message}"):
        PromptSet(config_for([RECORDS[0], record]))


@pytest.mark.parametrize(
    ("rl", "message"),
    [
        ({"reward": "mine.py"}, "must name a file and its function"),
        ({"reward": "yours.py:reward"}, "There is no file yours.py"),
        ({"reward": "mine.py:score"}, "has no function score"),
        ({"reward": "mine.py:batched"}, "must take two arguments"),
        ({"reward": None}, "go together"),
        ({"tasks": ["sample:edit"]}, "not both"),
    ],
)
def test_bad_settings_are_refused_before_any_model_is_read(rl, message):
    with pytest.raises(UserError, match=message):
        PromptSet(config_for(RECORDS, **rl))


def test_a_resumed_run_cannot_hold_out_other_prompts(folder):
    stored, given = config_for(RECORDS), config_for(RECORDS, eval_prompts="a.jsonl")
    for changed in (config_for(RECORDS, eval_count=2), given):
        with pytest.raises(UserError, match=r"was trained with rl\.eval_"):
            check_agreement(changed, stored, RunFolder(folder), 1)
    check_agreement(config_for(RECORDS, eval_prompts="b.jsonl"), given, RunFolder(folder), 1)


def test_messages_that_a_table_has_made_text_are_pointed_out(caplog):
    PromptSet(config_for([{"prompt": json.dumps([{"role": "user", "content": "Why?"}])}]))
    assert "looks like a list of messages in JSON" in caplog.text


def harvest(folder, replies):
    with contextlib.ExitStack() as held:
        environment = Environment(config_for(RECORDS[7:8], groups=1, group_size=4), held)
        environment.begin(Answers(replies), RunFolder(folder), Position())
        return environment.harvest()


def test_each_reply_is_scored_against_its_own_copy_of_the_record_with_no_sandbox(
    folder, monkeypatch
):
    monkeypatch.setenv("PATH", "")
    found = harvest(folder, ["7", "88", "999", "0000"])
    assert {len(x.ids): x.advantage for x in found.samples} == {1: 1.5, 2: -0.5, 3: -0.5, 4: -0.5}
    (group,) = found.groups
    assert dict(zip(group["replies"], group["rewards"], strict=True))["7"] == 2
    assert (found.metrics["reward"], found.metrics["success"]) == (0.5, 0.25)


@pytest.mark.parametrize(
    ("body", "message"),
    [("1 / 0", r"mine.py, line 2 with ZeroDivision"), ("None", "finite"), ("1e999", "finite")],
)
def test_a_reward_that_gives_no_number_is_an_error_and_no_zero(folder, body, message):
    (folder / "mine.py").write_text(f"def reward(reply, record):\n    return {body}\n")
    with pytest.raises(UserError, match=message):
        harvest(folder, ["7"] * 12)
