import gzip
import json
import random

import numpy as np
import pytest

from k3jax.data import conversations, synthetic
from k3jax.data.packing import pack
from k3jax.data.prepare import make_tokenizer, prepare
from k3jax.data.store import open_store
from k3jax.errors import UserError
from k3jax.model.config import ModelConfig
from k3jax.text.tokenizer import Tokenizer, byte_tokenizer
from k3jax.training.config import DataConfig
from k3jax.training.rows import cut_store
from k3jax.training.splits import learns_to_think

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
    data = DataConfig(sequence_length=600, holdout=0.1, holdout_from="end")
    train, held_out = cut_store(store, data, 0.1, ModelConfig())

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
        cut_store(store, DataConfig(sequence_length=50), 0, ModelConfig())


def test_packing_loses_nothing_and_wastes_little():
    sizes = np.random.default_rng(0).integers(1, 101, 5000)
    rows = pack(sizes, 100)
    assert sorted(item for row in rows for item in row) == list(range(5000))
    assert max(sizes[row].sum() for row in rows) == 100
    assert sizes.sum() / (100 * len(rows)) > 0.97


def answered(content, **fields):
    return {"messages": [HI, {"role": "assistant", "content": content, **fields}]}


def ids_of(folder, record, **options):
    marked = store_of(folder, json.dumps(record), **options).tokens.read().result()
    return [token % 2**31 for token in marked.tolist()]


PLAIN, REASONED = answered("1"), answered("1", reasoning_content="add one")
INSTRUCT = {"thinking": False}


@pytest.mark.parametrize(
    ("record", "thinking", "options", "note"),
    [
        (REASONED, True, {}, None),
        (REASONED, False, INSTRUCT, "Left out the reasoning of 1"),
        (REASONED | {"reasoning_effort": "none"}, True, INSTRUCT, "Left out the reasoning"),
        (REASONED | {"thinking": {"type": "disabled"}}, True, INSTRUCT, "Left out the reasoning"),
        (REASONED | {"reasoning_effort": "high"}, False, {"thinking_effort": "high"}, None),
        (PLAIN, True, INSTRUCT, "1 conversation(s) with no reasoning in instruct mode"),
        (PLAIN, False, INSTRUCT, None),
        (PLAIN | {"thinking": {"type": "enabled"}}, True, {}, "Teaching empty thinking in 1"),
        (PLAIN | {"text": "Hi 1"}, False, INSTRUCT, "left out the field 'text'"),
        (answered("1", loss=False), False, INSTRUCT, "the field 'loss' of assistant messages"),
    ],
)
def test_a_conversation_is_in_the_mode_that_it_states_or_shows(
    tmp_path, caplog, record, thinking, options, note
):
    want, _ = BYTES.encode_for_training(record["messages"], **options)
    assert ids_of(tmp_path, record, thinking=thinking) == want
    assert note in caplog.text if note else not caplog.text


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (answered("<think>add one</think>1"), REASONED),
        (answered("\n<think>\nadd one\n</think>\n\n1", reasoning_content=None), REASONED),
        (answered([{"type": "text", "text": "<think>add one</think> 1"}]), REASONED),
        (answered("<think>add one</think>1", reasoning_content="add one"), REASONED),
        (answered("<think>\n\n</think>\n\n1"), PLAIN),
        (answered("Use <think> and </think>."), answered("Use <think> and </think>.")),
        (answered("Use </think>.", reasoning_content=""), answered("Use </think>.")),
    ],
)
def test_think_tags_that_begin_an_answer_hold_its_reasoning(tmp_path, given, meant):
    want, _ = BYTES.encode_for_training(meant["messages"], thinking=meant is REASONED)
    assert ids_of(tmp_path, given) == want


def test_a_template_with_no_place_for_reasoning_keeps_the_tags(tmp_path):
    template = "{% for m in messages %}{{ m.content }}[EOS]{% endfor %}"
    tokenizer = Tokenizer({bytes([i]): i for i in range(256)}, chat_template=template)
    (tmp_path / "a.jsonl").write_text(json.dumps(answered("<think>a</think>1")))
    [ids] = conversations.encode_conversations([tmp_path / "a.jsonl"], tokenizer, thinking=True)
    assert tokenizer.decode(ids % 2**31) == "Hi[EOS]<think>a</think>1[EOS]"


def test_a_store_says_whether_any_of_it_thinks(tmp_path):
    assert not learns_to_think(store_of(tmp_path, GOOD), DataConfig())
    mixed = store_of(tmp_path, f"{GOOD}\n{json.dumps(REASONED)}", "mixed.jsonl")
    assert learns_to_think(mixed, DataConfig())
    assert not learns_to_think(mixed, DataConfig(thinking=False))


def test_another_field_beside_messages_is_text_if_it_is_named(tmp_path):
    assert ids_of(tmp_path, PLAIN | {"prompt": "Hi"}, text_field="prompt") == [72, 105, 257]


def test_a_conversation_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(conversations, "LONGEST_CONVERSATION", 200)
    with pytest.raises(UserError, match="line 2: a record may have 200 characters"):
        store_of(tmp_path, f"{GOOD}\n{json.dumps(answered('a' * 200))}")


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
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "An image part must be like",
        ),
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
        (PLAIN | {"thinking": {"type": "Disabled"}}, "enabled or disabled, not 'Disabled'"),
        (PLAIN | {"thinking": {"enabled": False}}, "remove enabled"),
        (PLAIN | {"reasoning_effort": "low", "chat_template_kwargs": INSTRUCT}, "contradicts"),
        (PLAIN | {"tools": "[{"}, "tools is text, but not valid JSON"),
        ({"conversations": [{"from": "function_call", "value": "1"}]}, "must be like"),
        ({"instruction": 1, "output": "a"}, "must be text"),
        ({"instruction": "a", "output": "b", "history": [["c"]]}, "list of pairs"),
        ({"prompt": None, "completion": "a"}, "text or messages, not None"),
        (PLAIN | {"functions": [{"name": "f"}]}, "use tools"),
        (answered("<think>add one"), "<think> with no </think>"),
        (answered("add one</think>1"), "</think> with no <think>"),
        (answered("<think>a</think>1", reasoning_content="b"), "keep one"),
        ({"messages": [HI]}, "no assistant message"),
        ({"messages": [{"role": "wizard"}]}, r"messages\[0\]: the role must be"),
        (json.loads(GOOD) | {"reasoning_effort": "medium"}, "thinking_effort must be"),
        (json.loads(GOOD) | {"chat_template_kwargs": {"tools": []}}, "cannot hold tools"),
    ],
)
def test_a_bad_record_is_named_with_its_line(record, message, tmp_path):
    with pytest.raises(UserError, match=f"chat.jsonl, line 2: .*{message}"):
        store_of(tmp_path, f"{GOOD}\n{json.dumps(record)}")


def test_a_bpe_learnt_from_conversations_knows_their_tags(tmp_path):
    (tmp_path / "chat.jsonl").write_text(f"{GOOD}\n" * 9)
    tokenizer = make_tokenizer("bpe", 900, [([tmp_path / "chat.jsonl"], "text")])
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
