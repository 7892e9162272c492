"""A Hugging Face tokenizer.json, against the library that it belongs to."""

import json
import os
import subprocess
import sys

import jsonschema
import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

import k3jax
from k3jax.data import readers
from k3jax.data.prepare import make_tokenizer, prepare
from k3jax.data.store import open_store
from k3jax.errors import UserError
from k3jax.text.constrained.constraint import Constraints
from k3jax.text.hf_tokenizer import transformers_files
from tests.server.clients import CITY, HI, tool
from tests.training.workspace import PLAY

TEXTS = [
    PLAY[:3000],
    " two  spaces\n\n\tand\r\n",
    "Ünï 漢字 😀 12345",
    "<|sep|> [EOS] a<|open|>",
    "",
]
PUBLISHED = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def trained(kind):
    if kind == "byte level":
        fast = tokenizers.Tokenizer(models.BPE())
        fast.pre_tokenizer, fast.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet)
    elif kind == "sentencepiece":
        fast = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
        fast.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        fast.decoder, trainer = (
            decoders.Metaspace(),
            trainers.BpeTrainer(vocab_size=400, special_tokens=["<unk>"]),
        )
    else:
        fast = tokenizers.Tokenizer(models.WordPiece())
        fast.normalizer, fast.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
        fast.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(vocab_size=400, special_tokens=["[PAD]", "[UNK]"])
    fast.train_from_iterator(
        PLAY[:20_000].split(" ") if kind == "sentencepiece" else [PLAY[:20_000]], trainer
    )
    fast.add_special_tokens(["<|endoftext|>"])
    fast.enable_truncation(8)
    return fast


def downloaded(name):
    """The one place where a test asks the hub itself, so it does so in a process of its own."""
    code = f"import huggingface_hub as x; print(x.hf_hub_download({name!r}, 'tokenizer.json'))"
    environment = {k: x for k, x in os.environ.items() if k != "HF_ENDPOINT"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        pytest.skip(f"{name} could not be downloaded")
    return tokenizers.Tokenizer.from_file(done.stdout.strip())


@pytest.fixture(
    scope="module",
    params=[
        *("byte level", "sentencepiece", "wordpiece"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED),
    ],
)
def both(request, tmp_path_factory):
    fast = (downloaded if request.param in PUBLISHED else trained)(request.param)
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    fast.save(str(path))
    fast.no_truncation()
    return make_tokenizer(str(path), 0, []), fast


def theirs(fast, text):
    return fast.encode(text, add_special_tokens=False).ids


def test_it_has_the_librarys_ids_and_then_k3s(both):
    ours, fast = both
    for text in TEXTS:
        assert ours.encode(text) == theirs(fast, text)
        assert ours.decode(ours.encode(text)) == fast.decode(theirs(fast, text), False)
    count = fast.get_vocab_size()
    assert (ours.vocab_size, ours.eos_id, ours.pad_id) == (count + 256, count + 1, count + 255)
    own = fast.token_to_id("<|endoftext|>")
    assert own not in ours.encode("<|endoftext|>\ud800")
    assert ours.encode("<|endoftext|><|sep|>", allow_special=True) == [own, count + 5]
    assert ours.decode([own, count + 5]) == "<|endoftext|><|sep|>"


def test_a_long_document_has_the_ids_of_the_whole(both, tmp_path, monkeypatch):
    ours, fast = both
    monkeypatch.setattr(readers, "BLOCK_CHARACTERS", 1500)
    monkeypatch.setattr(readers, "LONGEST_PIECE", 1500)
    text = PLAY[:40_000].strip().replace("\n", "\n\n") + "x" * 4000 + " end\n"
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "b.jsonl").write_text(json.dumps({"text": text}))
    prepare(sorted(tmp_path.iterdir()), str(tmp_path / "store"), ours)
    store = open_store(str(tmp_path / "store"))
    assert store.tokens.read().result().tolist() == [*theirs(fast, text), ours.eos_id] * 2
    assert store.tokenizer.fingerprint == ours.fingerprint


def test_an_export_has_the_same_ids_in_transformers_and_here(both, tmp_path):
    import transformers

    ours, _ = both
    for name, data in transformers_files(ours, True, ()).items():
        (tmp_path / name).write_bytes(data)
    again, auto = (
        k3jax.load_tokenizer(tmp_path),
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    )
    assert (again.fingerprint, again.vocab_size) == (ours.fingerprint, len(auto))
    assert auto.encode(TEXTS[0] + "<|sep|>") == ours.encode(TEXTS[0] + "<|sep|>", True)
    assert (auto.eos_token_id, auto.pad_token_id) == (ours.eos_id, ours.pad_id)


def test_it_chats_under_a_grammar_unless_it_changes_text(both, request):
    ours, _ = both
    if request.node.callspec.id in ("sentencepiece", "wordpiece"):
        with pytest.raises(UserError, match="changes the text"):
            ours.encode_chat(HI)
        return
    call = {"function": {"name": "weather", "arguments": '{"city": "Øslo 😀", "days": 2}'}}
    reply = {"role": "assistant", "reasoning_content": "Hm.", "content": "", "tool_calls": [call]}
    ids = ours.encode_for_training([*HI, reply])[0][len(ours.encode_chat(HI)) :]
    assert ours.parse_reply(ids)["tool_calls"][0]["function"] == call["function"]

    grammar = ours.reply_grammar(HI, [tool()], tool_choice="required")
    constraint, drawn = Constraints(ours, ours.vocab_size).start(grammar, 200), []
    rng = np.random.default_rng(0)
    while not drawn or not constraint.accept(drawn[-1], ours.pad_id):
        allowed = np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little")
        drawn.append(int(rng.choice(np.flatnonzero(allowed))))
    arguments = ours.parse_reply(drawn)["tool_calls"][0]["function"]["arguments"]
    jsonschema.validate(json.loads(arguments), CITY)


@pytest.mark.parametrize(
    ("text", "cause"), [('{"vocab": {}}', "is no tokenizer"), ("", "is an empty")]
)
def test_a_file_that_is_no_tokenizer_is_named(tmp_path, text, cause):
    (tmp_path / "tokenizer.json").write_text(text)
    with pytest.raises(UserError, match=cause):
        k3jax.load_tokenizer(tmp_path)
