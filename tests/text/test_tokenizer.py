import json

import jax.numpy as jnp
import numpy as np
import pytest

import k3jax
from k3jax.errors import UserError
from k3jax.text.bpe import train_bpe
from k3jax.text.tokenizer import byte_tokenizer
from k3jax.text.vocabulary import cut

TEXT = "To be, or not to be: that's the question.\r\n\t生存还是毁灭 🎭 12345 [EOS] <|open|>\n"


@pytest.fixture(scope="module", params=["bytes", "bpe"])
def tokenizer(request):
    return byte_tokenizer() if request.param == "bytes" else train_bpe([TEXT] * 3, 540)


def test_text_stays_text(tokenizer):
    ids = tokenizer.encode(TEXT)
    assert tokenizer.decode(ids) == TEXT
    assert not set(ids) & set(tokenizer.special_ids.values())


def test_the_special_tokens_are_k3s(tokenizer):
    first = tokenizer.vocab_size - 256
    ids = tokenizer.encode(
        "[BOS][EOS]<|end_of_msg|><|open|><|close|><|sep|>[PAD]", allow_special=True
    )
    assert [i - first for i in ids] == [0, 1, 2, 3, 4, 5, 255]
    assert tokenizer.decode([first + 8]) == f"<|reserved_token_{first + 8}|>"


def test_files_give_the_same_tokenizer_however_they_were_saved(tokenizer, tmp_path):
    for name, contents in tokenizer.to_files().items():
        (tmp_path / name).write_text(contents.decode() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert k3jax.load_tokenizer(tmp_path).encode(TEXT) == tokenizer.encode(TEXT)
    (tmp_path / "tokenizer_config.json").unlink()
    assert k3jax.load_tokenizer(tmp_path / "tiktoken.model").fingerprint == tokenizer.fingerprint


def test_bytes_are_their_own_ids():
    assert byte_tokenizer().encode(TEXT) == list(TEXT.encode())
    assert byte_tokenizer().decode([0xE7, 0x94]) == "\ufffd"


def test_a_batch_is_encoded_and_decoded_text_by_text(tokenizer):
    texts = [TEXT, "", "be"]
    assert tokenizer.decode_batch(tokenizer.encode_batch(iter(texts))) == texts
    assert tokenizer.decode_batch(*tokenizer.encode_padded(texts)) == texts
    assert tokenizer.encode_batch(["[EOS]"], allow_special=True) == [[tokenizer.eos_id]]


def test_padding_comes_last_with_a_segment_id_of_0():
    tokenizer, pad = byte_tokenizer(), 511
    tokens, segment_ids = tokenizer.encode_padded(["abc", "", "[PAD]"], allow_special=True)
    assert tokens.tolist() == [[97, 98, 99], [pad] * 3, [pad] * 3]
    assert segment_ids.tolist() == [[1, 1, 1], [0, 0, 0], [1, 0, 0]]
    assert tokens.dtype == segment_ids.dtype == np.int32
    assert tokenizer.decode_batch(tokens, segment_ids) == ["abc", "", "[PAD]"]
    tokens, segment_ids = tokenizer.pad([np.array([7])], length=3)
    assert (tokens.tolist(), segment_ids.tolist()) == ([[7, pad, pad]], [[1, 0, 0]])


@pytest.mark.parametrize("array", [np.array, jnp.array, lambda x: list(jnp.array(x, "uint8"))])
def test_arrays_are_decoded(array):
    assert byte_tokenizer().decode(array([72, 105])) == "Hi"
    assert byte_tokenizer().decode_batch(array([[72, 105], [72, 111]])) == ["Hi", "Ho"]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x.encode(["a", "b"]), "use encode_batch"),
        (lambda x: x.encode(b"a"), "make it a str"),
        (lambda x: x.encode_batch("ab"), "a list of texts"),
        (lambda x: x.encode_padded("ab"), "a list of texts"),
        (lambda x: x.encode_batch(["a", None]), r"texts\[1\] must be a str"),
        (lambda x: x.encode_padded(["abc"], length=2), "at least 3"),
        (lambda x: x.pad(["a"]), "use encode_padded"),
        (lambda x: x.pad([1, 2]), "lists of ids"),
        (lambda x: x.pad([[2**32]]), "outside"),
        (lambda x: x.decode(np.ones((1, 2), int)), "use decode_batch"),
        (lambda x: x.decode(np.array([72.5])), "72.5 in place of a whole number"),
        (lambda x: x.decode(np.int32(72)), "in place of a list"),
        (lambda x: x.decode([-1]), "outside"),
        (lambda x: x.decode_batch([72, 105]), "for one, use decode"),
        (lambda x: x.decode_batch([[72, 105]], [[1]]), "for each id"),
    ],
)
def test_a_batch_and_a_single_text_are_not_mistaken_for_each_other(misuse, message):
    with pytest.raises(UserError, match=message):
        misuse(byte_tokenizer())


def test_bpe_learns_frequent_words_and_takes_half_a_surrogate_pair():
    tokenizer = train_bpe(["the cat and the hat " * 50 + "\ud83d"], 520)
    assert tokenizer.vocab_size == 520
    assert len(tokenizer.encode(" the")) == 1


def test_long_runs_and_long_texts_are_cut_as_k3_cuts_them():
    assert [len(piece) for piece in cut("a " + "x" * 60_000 + " b")] == [25_002, 25_000, 10_002]
    assert [len(piece) for piece in cut("x" * 25_000 + " b")] == [25_002]
    assert [len(piece) for piece in cut("ab " * 150_000)] == [400_000, 50_000]


@pytest.mark.parametrize(
    ("contents", "message"), [("IQ== 0\nnonsense\n", "line 2"), ("IQ== 0\n", "incomplete")]
)
def test_a_broken_file_is_explained(tmp_path, contents, message):
    (tmp_path / "ranks").write_text(contents)
    with pytest.raises(UserError, match=message):
        k3jax.load_tokenizer(tmp_path / "ranks")


@pytest.mark.parametrize(
    ("settings", "added", "message"),
    [
        ({"add_bos_token": True}, {}, "add_bos_token=True"),
        ({"tokenizer_class": "QWenTokenizer"}, {}, "tokenizer_class='QWenTokenizer'"),
        ({}, {"512": {"content": "<new>"}}, "the added token <new> at id 512"),
        ({}, {"300": {"content": "<new>", "lstrip": True}}, "lstrip for <new>"),
    ],
)
def test_a_setting_that_would_change_the_ids_is_refused(tmp_path, settings, added, message):
    files = byte_tokenizer().to_files()
    config = json.loads(files["tokenizer_config.json"]) | settings
    config["added_tokens_decoder"] |= added
    (tmp_path / "tokenizer").mkdir()
    for name, contents in (files | {"tokenizer_config.json": json.dumps(config).encode()}).items():
        (tmp_path / "tokenizer" / name).write_bytes(contents)
    with pytest.raises(UserError, match=message):
        k3jax.load_tokenizer(tmp_path)
    (tmp_path / "run.json").write_text("{}")  # A run that began with it must still open.
    assert k3jax.load_tokenizer(tmp_path).encode("Hi") == [72, 105]


def test_the_released_tokenizer_has_moonshots_special_ids(outside_data):
    tokenizer = k3jax.load_tokenizer(outside_data / "golden" / "released" / "tokenizer")
    assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.pad_id) == (163_840, 163_585, 163_839)
