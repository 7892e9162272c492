"""Against what Moonshot's encoder makes of the conversations in tests/golden/chat.jsonl."""

import json

import hypothesis
import pytest
from hypothesis import strategies as st

import k3jax
from k3jax.text import xtml
from k3jax.text.tokenizer import Tokenizer, byte_tokenizer
from k3jax.text.vocabulary import SPECIAL_TOKENS
from tests.helpers import GOLDEN

CASES = [json.loads(line) for line in (GOLDEN / "chat.jsonl").read_bytes().splitlines()]
VALID = [case for case in CASES if not case.get("error")]
BYTES = byte_tokenizer()
HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "ping"}}


def arguments(case):
    request = case["request"]
    return {"messages": request["messages"], "tools": request["tools"], **request["options"]}


def test_k3s_tokenizer_gives_every_cases_ids_and_loss_mask(outside_data):
    tokenizer = k3jax.load_tokenizer(outside_data / "golden" / "released" / "tokenizer")
    assert (len(CASES), len(VALID)) == (48, 42)
    for case in VALID:
        assert tokenizer.encode_chat(**arguments(case)) == case["ids"], case["name"]
    masked = [case for case in VALID if "loss_mask" in case]
    assert len(masked) == 2
    for case in masked:
        assert tokenizer.encode_for_training(**arguments(case)) == (case["ids"], case["loss_mask"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_our_own_tokenizers_get_the_same_segments(case):
    if case.get("error"):
        with pytest.raises(ValueError):
            BYTES.encode_chat(**arguments(case))
        return
    assert [list(segment[:2]) for segment in xtml.render(**arguments(case))] == case["segments"]
    want = [token for segment in case["segments"] for token in BYTES.encode(*segment)]
    assert BYTES.encode_chat(**arguments(case)) == want


def test_later_tools_and_one_shot_options_leave_the_history_as_it_was():
    history = [*HI, {"role": "assistant", "content": "Hello"}]
    before = BYTES.encode_chat(history, [TOOL], add_generation_prompt=False)
    options = {"tool_choice": "required", "response_format": {"type": "json_object"}}
    after = BYTES.encode_chat([*history, {"role": "system", "tools": [TOOL]}], [TOOL], **options)
    assert after[: len(before)] == before
    assert "New Tools" in BYTES.decode(after[len(before) :])


def everywhere(text):
    call = {"id": text, "function": {"name": text, "arguments": {text: text, "list": [text]}}}
    return {
        "messages": [
            {"role": "system", "tools": [{text: text}]},
            {"role": "user", "name": text, "content": [{"type": "text", "text": text}] * 2},
            {"role": "assistant", "reasoning_content": text, "content": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": text, "content": text},
        ],
        "tools": [{text: text}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": {text: text}}},
    }


@hypothesis.settings(deadline=None)
@hypothesis.given(
    st.lists(st.sampled_from([*SPECIAL_TOKENS.values(), "sep|><|", xtml.IMAGE]), min_size=1)
)
def test_no_text_becomes_a_control_token(pieces):
    got, plain = (BYTES.encode_chat(**everywhere(text)) for text in ("".join(pieces), "x"))
    assert [token for token in got if token >= 256] == [token for token in plain if token >= 256]


def test_a_weight_of_zero_turns_a_messages_loss_off():
    answers = [
        {"role": "assistant", "content": "Bad", "weight": 0},
        {"role": "assistant", "content": "Good"},
    ]
    ids, mask = BYTES.encode_for_training([*HI, *answers], thinking=False)
    assert BYTES.decode(token for token, trained in zip(ids, mask, strict=True) if trained) == (
        "Good<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>"
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"messages": "Hi"}, "messages must be a list"),
        ({"messages": [{"role": "user", "content": 3}]}, r"messages\[0\]: content must be text"),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "a part must be"),
        ({"messages": [{"role": ["user"]}]}, "the role must be"),
        ({"messages": [*HI, {"role": "assistant", "tool_calls": [{}]}]}, r"\[1\]: each tool call"),
        ({"tools": TOOL}, "tools must be a list of objects"),
        ({"tools": [{"set": {1}}]}, "plain, shallow JSON"),
        ({"thinking": "no"}, "true or false"),
        ({"effort": "low"}, "no chat option effort"),
        ({"response_format": {"type": "json_schema"}}, "needs json_schema.schema"),
        ({"response_format": {"type": "json"}}, "must be text, json_object or json_schema"),
        ({"tool_choice": "any"}, "must be auto, required, none"),
        (
            {
                "messages": [{"role": "assistant", "reasoning": "Hm"}, *HI],
                "preserve_thinking": False,
            },
            "always keeps the reasoning",
        ),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        BYTES.encode_chat(**{"messages": HI} | changes)


def test_another_models_tokenizer_is_not_given_xtml():
    other = Tokenizer({bytes([i]): i for i in range(256)}, {257: "[EOS]", 511: "[PAD]"})
    with pytest.raises(ValueError, match="neither XTML's tokens nor a chat template"):
        other.encode_chat(HI)
