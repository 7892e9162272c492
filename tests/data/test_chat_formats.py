"""One conversation gives the same tokens, in whichever form and kind of file it is kept."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from k3jax.data.prepare import prepare
from k3jax.data.sources import find_files
from k3jax.data.store import TRAINED, open_store
from k3jax.errors import UserError
from k3jax.text.tokenizer import byte_tokenizer
from tests.text.test_jinja import TOKENIZER as TEMPLATED

BYTES = byte_tokenizer()


def said(*turns):
    return [{"role": role, "content": text} for role, text in turns]


def shared(*turns):
    return [{"from": who, "value": text} for who, text in turns]


def function(name, key):
    return {"name": name, "parameters": {"type": "object", "properties": {key: {"type": "string"}}}}


TEXTS = ("Be brief.", "Hi", "Héllo", "Add.\n\n1 2", "3")
CHAT = said(*zip(("system", *("user", "assistant") * 2), TEXTS, strict=True))
FUNCTIONS = [function("find", "city"), function("wait", "until")]
TOOLS = [{"type": "function", "function": x} for x in FUNCTIONS]
CALLS = [
    {"name": "find", "arguments": {"city": "Oslo"}},
    {"name": "wait", "arguments": {"until": "noon"}},
]
WITH_CALLS = [
    *said(("user", "Go.")),
    {
        "role": "assistant",
        "content": "Wait.",
        "tool_calls": [{"id": x["name"], "function": x} for x in CALLS],
    },
    {"role": "tool", "tool_call_id": "find", "content": "Found."},
    {"role": "tool", "tool_call_id": "wait", "content": "Waited."},
    *said(("assistant", "Done.")),
]
SHARED_CALLS = shared(
    *(("human", "Go."), ("gpt", "Wait."), ("function_call", json.dumps(CALLS))),
    *(("observation", "Found."), ("observation", "Waited."), ("gpt", "Done.")),
)
LAST_ONLY = [x | {"weight": 0} if x["content"] == "Héllo" else x for x in CHAT]
ALPACA = {"instruction": "Add.", "input": "1 2", "output": "3"}
FORMS = {  # A record, and the messages and tools that it stands for.
    "messages": ({"messages": CHAT, "id": 7}, CHAT, None),
    "messages as text": ({"messages": json.dumps(CHAT), "tools": ""}, CHAT, None),
    "system apart": ({"system": TEXTS[0], "messages": CHAT[1:], "text": "Hi"}, CHAT, None),
    "sharegpt": (
        {"conversations": shared(*zip(("system", *("human", "gpt") * 2), TEXTS, strict=True))},
        CHAT,
        None,
    ),
    "alpaca": (ALPACA | {"system": TEXTS[0], "history": [TEXTS[1:3]], "text": "#"}, CHAT, None),
    "alpaca with no input": (
        {"instruction": "Hi", "input": "", "output": "Héllo"},
        CHAT[1:3],
        None,
    ),
    "dolly": ({"instruction": "Add.", "context": "1 2", "response": "3"}, CHAT[3:], None),
    "completion": ({"prompt": "Hi", "completion": "Héllo"}, CHAT[1:3], None),
    "completion as messages": ({"prompt": CHAT[:4], "completion": CHAT[4:]}, LAST_ONLY, None),
    "tools": ({"messages": WITH_CALLS, "tools": TOOLS}, WITH_CALLS, TOOLS),
    "tools as text": ({"messages": WITH_CALLS, "tools": json.dumps(TOOLS)}, WITH_CALLS, TOOLS),
    "sharegpt with tools": (
        {"conversations": SHARED_CALLS, "tools": json.dumps(FUNCTIONS), "system": ""},
        WITH_CALLS,
        TOOLS,
    ),
}


def stored(folder, records, suffix, tokenizer=BYTES):
    path = folder / "data" / f"train{suffix}"
    path.parent.mkdir()
    (folder / "data/README.md").write_text("About this set.")
    if suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif suffix == ".json":
        path.write_text(json.dumps(records, indent=2))
    else:
        path.write_text("\n".join(map(json.dumps, records)))
    prepare(find_files(str(path.parent)), str(folder / "store"), tokenizer)
    marked = open_store(str(folder / "store")).tokens.read().result()
    return (marked & ~TRAINED).tolist(), (marked >= TRAINED).tolist()


every_file = pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet"])


@every_file
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_tokens_of_openais(tmp_path, form, suffix):
    record, messages, tools = FORMS[form]
    want = BYTES.encode_for_training(messages, tools, thinking=False)
    assert stored(tmp_path, [record], suffix) == want


def test_sharegpts_results_find_their_calls_under_a_models_own_template(tmp_path):
    record, messages, tools = FORMS["sharegpt with tools"]
    ids, _ = stored(tmp_path, [record], ".jsonl", TEMPLATED)
    assert ids == TEMPLATED.encode_for_training(messages, tools, thinking=False)[0][: len(ids)]


@every_file
@pytest.mark.parametrize(
    ("record", "blanks"),
    [
        ({"id": 1, "messages": CHAT[3:]}, [{"messages": None}, {"messages": []}]),
        (ALPACA, [{"output": None}, {"output": " "}]),
    ],
)
def test_blank_conversations_are_counted(tmp_path, caplog, suffix, record, blanks):
    first, last = (record | blank for blank in blanks)
    got = stored(tmp_path, [first, record, last], suffix)
    assert got == BYTES.encode_for_training(CHAT[3:], thinking=False)
    assert "Left out 2 blank record(s)" in caplog.text


def test_nothing_but_blanks_is_no_data_set(tmp_path):
    with pytest.raises(UserError, match=r"every conversation .* is blank"):
        stored(tmp_path, [ALPACA | {"output": ""}], ".jsonl")


def test_a_bad_row_of_parquet_is_named(tmp_path):
    with pytest.raises(UserError, match=r"train.parquet, row 2: .*the role must be"):
        stored(tmp_path, [{"conversations": shared((x, "Hi"))} for x in ("gpt", "elf")], ".parquet")


def test_a_prompt_beside_a_text_leaves_it_a_document(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "Write.", "text": "Hi"}))
    prepare([tmp_path / "a.jsonl"], str(tmp_path / "store"), BYTES)
    assert open_store(str(tmp_path / "store")).tokens.read().result().tolist() == [72, 105, 257]
