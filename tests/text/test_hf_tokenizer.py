"""What an export gives transformers' `AutoTokenizer`, against our own tokenizer and Moonshot's."""

import json

import hypothesis
import jinja2
import pytest
import transformers
from hypothesis import strategies as st

import k3jax
from k3jax.errors import UserError
from k3jax.text import xtml
from k3jax.text.bpe import train_bpe
from k3jax.text.hf_tokenizer import transformers_files
from k3jax.text.tokenizer import Tokenizer
from k3jax.text.vocabulary import SPECIAL_TOKENS
from tests.helpers import ROOT
from tests.text.test_jinja import TOKENIZER as WITH_TEMPLATE
from tests.text.test_xtml import CASES, HI, VALID, arguments, everywhere

PLAYS = [path.read_text() for path in sorted((ROOT / "k3jax/data/corpus").glob("*.txt"))]
QUICK = hypothesis.settings(deadline=None, derandomize=True, max_examples=100)


def export(tokenizer, folder, other_files=()):
    for name, contents in transformers_files(tokenizer, True, other_files).items():
        (folder / name).write_bytes(contents)
    return transformers.AutoTokenizer.from_pretrained(folder)


def chat_ids(theirs, messages, **options):
    options = {"add_generation_prompt": True} | options
    return theirs.apply_chat_template(messages, **options)["input_ids"]


@pytest.fixture(scope="module")
def ours():
    """It has learnt the chats too, so that it has tokens that span their pieces."""
    return train_bpe([*PLAYS[:3], *(case["text"] for case in VALID)], 4096)


@pytest.fixture(scope="module")
def theirs(ours, tmp_path_factory):
    return export(ours, tmp_path_factory.mktemp("export"))


def test_the_sample_corpus_gets_our_ids(ours, theirs):
    paragraphs = [paragraph for play in PLAYS for paragraph in play.split("\n\n")]
    ids = theirs(paragraphs)["input_ids"]
    assert len(ids) > 2000 and ids == list(map(ours.encode, paragraphs))
    assert theirs.decode(theirs.encode(PLAYS[0])) == PLAYS[0]
    assert (theirs.eos_token_id, theirs.pad_token_id) == (ours.eos_id, ours.pad_id)
    assert len(theirs) == ours.vocab_size


@QUICK
@hypothesis.given(st.lists(st.text() | st.sampled_from([*SPECIAL_TOKENS.values(), " \n", "'S"])))
def test_any_text_gets_our_ids(ours, theirs, pieces):
    assert theirs.encode("".join(pieces)) == ours.encode("".join(pieces), allow_special=True)


def test_long_runs_and_long_texts_are_cut_where_we_cut_them(ours, theirs):
    for text in ("a " + "the" * 17_000, "a" + "\x1c  " * 17_000, " the" * 99_999 + " a then"):
        assert theirs.encode(text) == ours.encode(text)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_golden_chat_gets_our_ids(ours, theirs, case):
    if case.get("error"):
        with pytest.raises((jinja2.TemplateError, TypeError)):
            chat_ids(theirs, **arguments(case))
    else:
        assert chat_ids(theirs, **arguments(case)) == ours.encode_chat(**arguments(case))


def test_k3s_tokenizer_gives_moonshots_ids_with_none_of_its_code(outside_data, tmp_path):
    k3 = k3jax.load_tokenizer(outside_data / "golden" / "released" / "tokenizer")
    theirs = export(k3, tmp_path)
    assert "auto_map" not in json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert theirs.encode(PLAYS[0]) == k3.encode(PLAYS[0])
    for case in VALID:
        assert chat_ids(theirs, **arguments(case)) == case["ids"], case["name"]


def test_a_tokenizers_own_code_is_still_named_if_it_is_there(ours):
    auto_map = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    tokenizer = Tokenizer(ours.ranks, config={"auto_map": auto_map})
    files = transformers_files(tokenizer, True, ["tokenization_kimi.py"])
    assert json.loads(files["tokenizer_config.json"])["auto_map"] == auto_map


FRAGMENTS = [*SPECIAL_TOKENS.values(), "<|reserved_token_4000|>", "<|", "sep|>", xtml.IMAGE]
FRAGMENTS += ["the", " ", "\n", '"', "&", "=", "1", "é", "\\"]


@hypothesis.settings(QUICK, max_examples=60)
@hypothesis.given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=4).map("".join))
def test_text_stays_text_wherever_it_is(ours, theirs, text):
    assert chat_ids(theirs, **everywhere(text)) == ours.encode_chat(**everywhere(text))


STRINGS = st.text('a"\\\n{,😀', max_size=4)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | STRINGS
KEYS = st.text('ab"\\', max_size=2)
VALUES = st.recursive(SCALARS, lambda x: st.lists(x) | st.dictionaries(KEYS, x), max_leaves=5)


@QUICK
@hypothesis.given(
    st.dictionaries(KEYS, VALUES, max_size=3).map(json.dumps),
    st.integers(0, 1000),
    st.integers(0, 1),
    st.sampled_from(["", *'{}[]:,"\\ \n0-+.eEu']),
)
def test_arguments_are_split_as_we_split_them_even_if_damaged(ours, theirs, whole, at, gone, new):
    at %= len(whole) + 1
    for source in (whole, whole[:at] + new + whole[at + gone :]):
        call = {"function": {"name": "f", "arguments": source}}
        messages = [{"role": "assistant", "tool_calls": [call]}]
        assert chat_ids(theirs, messages) == ours.encode_chat(messages)


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("fields", [{}, {"content": "A"}, {"content": "A", "reasoning": "B"}])
def test_a_partial_message_is_left_open(ours, theirs, fields, thinking):
    messages = [*HI, {"role": "assistant", "name": "Kim", "partial": True, **fields}]
    want = ours.encode_chat(messages, thinking=thinking)
    assert chat_ids(theirs, messages, enable_thinking=thinking) == want


def test_a_models_own_template_goes_along(tmp_path):
    messages = [{"role": "user", "content": "Say <|im_end|>"}]
    theirs = export(WITH_TEMPLATE, tmp_path)
    assert chat_ids(theirs, messages) == WITH_TEMPLATE.encode_chat(messages)


def test_k3jax_takes_the_exported_template_for_xtml_unless_it_is_edited(ours, tmp_path):
    export(ours, tmp_path).save_pretrained(tmp_path)
    path = tmp_path / "chat_template.jinja"
    template = path.read_text()
    path.write_text(template.replace("\n", " \n") + "\n", encoding="utf-8-sig", newline="\r\n")
    again = k3jax.load_tokenizer(tmp_path)
    assert (again.chat_template, again.fingerprint) == (None, ours.fingerprint)
    path.write_text(template.replace('default("max")', 'default("low")'))
    with pytest.raises(UserError, match="but edited"):
        k3jax.load_tokenizer(tmp_path)
