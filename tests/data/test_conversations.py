import gzip
import json
import random

import numpy as np
import pytest

from k3jax.data import synthetic
from k3jax.data.packing import pack
from k3jax.data.prepare import make_tokenizer, prepare
from k3jax.data.store import open_store
from k3jax.errors import UserError
from k3jax.text.tokenizer import byte_tokenizer
from k3jax.training.config import DataConfig
from k3jax.training.splits import rows_of

BYTES = byte_tokenizer()
HI = {"role": "user", "content": "Hi"}
GOOD = json.dumps({"messages": [HI, {"role": "assistant", "content": "Héllo"}]}, ensure_ascii=False)


def store_of(folder, contents, name="chat.jsonl", **options):
    (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    prepare([folder / name], str(folder / f"{name}.store"), BYTES, **options)
    return open_store(str(folder / f"{name}.store"))


def test_each_conversation_that_fits_lies_whole_in_one_segment(tmp_path):
    records = list(synthetic.conversations(60))
    store = store_of(tmp_path, "\n".join(map(json.dumps, records)))
    train, held_out = rows_of({"train": store}, DataConfig(sequence_length=600, holdout=0.1))

    def segments(rows):
        for row in map(rows.__getitem__, range(len(rows))):
            assert not row["weights"][row["segment_ids"] == 0].any()
            assert (np.diff(row["segment_ids"][row["segment_ids"] > 0]) >= 0).all()
            for number in range(1, row["segment_ids"].max() + 1):
                own = row["segment_ids"] == number
                yield [row[name][own].tolist() for name in ("tokens", "targets", "weights")]

    encoded = [
        BYTES.encode_for_training(x["messages"], x.get("tools"), **x["chat_template_kwargs"])
        for x in records
    ]
    for rows, share in [(train, encoded[:54]), (held_out, encoded[54:])]:
        want = [[ids[:-1], ids[1:], mask[1:]] for ids, mask in share if len(ids) <= 601]
        assert sorted(segments(rows)) == sorted(want)
        assert (rows.count, rows.too_long) == (len(share), len(share) - len(want))
    assert train.too_long and len(train) < train.count - train.too_long
    longest = max(len(ids) for ids, _ in encoded) - 1
    with pytest.raises(UserError, match=f"All 60 conversations are longer .* to {longest} for"):
        rows_of({"train": store}, DataConfig(sequence_length=50))


def test_packing_loses_nothing_and_wastes_little():
    sizes = np.random.default_rng(0).integers(1, 101, 5000)
    rows = pack(sizes, 100)
    assert sorted(item for row in rows for item in row) == list(range(5000))
    assert max(sizes[row].sum() for row in rows) == 100
    assert sizes.sum() / (100 * len(rows)) > 0.97


def test_a_record_chooses_its_mode_or_else_the_config_does(tmp_path):
    def length(name, thinking, /, **fields):
        store = store_of(tmp_path, json.dumps(json.loads(GOOD) | fields), name, thinking=thinking)
        return store.manifest["tokens"]

    def want(**options):
        return len(BYTES.encode_for_training(json.loads(GOOD)["messages"], **options)[0])

    assert length("a.jsonl", True) == want()
    assert length("b.jsonl", False) == want(thinking=False)
    assert length("c.jsonl", True, reasoning_effort="none") == want(thinking=False)
    assert length("e.jsonl", True, thinking={"type": "disabled"}) == want(thinking=False)
    assert length("d.jsonl", False, reasoning_effort="high") == want(thinking_effort="high")


def test_a_record_with_text_too_is_text_unless_messages_are_named(tmp_path):
    both = json.dumps(json.loads(GOOD) | {"text": "Hi"})
    assert store_of(tmp_path, both).manifest["tokens"] == 3
    assert store_of(tmp_path, both, "b.jsonl", text_field="messages").manifest["conversations"] == 1


def test_arguments_that_teach_nothing_are_counted(tmp_path, caplog):
    answer = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{'a': 1}"}] * 2}
    store_of(tmp_path, f"{GOOD}\n{json.dumps({'messages': [HI, answer]})}")
    assert "2 call(s) are not a JSON object" in caplog.text and "line 2" in caplog.text


def test_files_as_people_save_them_give_the_same_tokens(tmp_path):
    files = {
        "clean.jsonl": f"{GOOD}\n{GOOD}\n",
        "windows.jsonl": f"\r\n{GOOD}\r\n\r\n{GOOD}".encode("utf-16"),
        "packed.jsonl.gz": gzip.compress(f"\ufeff{GOOD}\n\ufeff{GOOD}".encode()),
    }
    assert len({store_of(tmp_path, x, name).manifest["sha256"] for name, x in files.items()}) == 1


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "Hi"}, "no field 'messages'"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "use tool_calls"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text model only"),
        ({"messages": [HI, {"role": "assistant", "text": "Yo"}]}, "no content, only .*'text'"),
        ({"messages": [{"role": "assistant", "content": "Yo", "weight": 0.5}]}, "0 or 1"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "args": {}}]}]},
            "use arg",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "reasoning", "text": "a"}]}]},
            "a part",
        ),
        (json.loads(GOOD) | {"chat_template_kwargs": {"tool_choice": "none"}}, "cannot hold"),
        (json.loads(GOOD) | {"chat_template_kwargs": {"self": 1}}, "no chat option self"),
        ({"messages": [HI]}, "no assistant message"),
        ({"messages": [{"role": "human"}]}, r"messages\[0\]: the role must be"),
        (json.loads(GOOD) | {"reasoning_effort": "medium"}, "thinking_effort must be"),
        (json.loads(GOOD) | {"chat_template_kwargs": {"tools": []}}, "cannot hold tools"),
    ],
)
def test_a_bad_record_is_named_with_its_line(record, message, tmp_path):
    with pytest.raises(UserError, match=f"chat.jsonl, line 2: .*{message}"):
        store_of(tmp_path, f"{GOOD}\n{json.dumps(record)}")


def test_a_bpe_learnt_from_conversations_knows_their_tags(tmp_path):
    (tmp_path / "chat.jsonl").write_text(f"{GOOD}\n" * 9)
    tokenizer = make_tokenizer("bpe", 900, [tmp_path / "chat.jsonl"], "text")
    assert [len(tokenizer.encode(word)) for word in ("message", "response", "Héllo")] == [1, 1, 1]


def test_the_synthetic_conversations_follow_their_seed_and_hold_requests_out():
    def requests(**options):
        messages = (x for each in synthetic.conversations(500, **options) for x in each["messages"])
        return [message["content"] for message in messages if message["role"] == "user"]

    assert requests(seed=1) == requests(seed=1) != requests(seed=2)
    rng, taught = random.Random(0), " ".join(requests()).lower()
    asked = {synthetic.draw_request(rng, held_out=True)[0].lower() for _ in range(300)}
    phrases = {text.removeprefix("please ").rstrip(".?") for text in asked}
    assert len(phrases) > 25
    assert not phrases & {text.lower().removeprefix("please ").rstrip(".?") for text in requests()}
    assert all(word in taught for phrase in phrases for word in phrase.split())
