import json
import os
import tracemalloc

import numpy as np
import pytest
import tensorstore as ts

from k3jax.data import readers, store, tokenizing
from k3jax.data.batches import Windows
from k3jax.data.prepare import prepare
from k3jax.data.store import open_store, write_store
from k3jax.errors import UserError
from k3jax.text.tokenizer import Tokenizer, byte_tokenizer

BYTES = byte_tokenizer()


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(store, "FILE_TOKENS", 2**14)


def test_documents_are_stored_in_order_each_with_an_eos(tmp_path, small_files):
    texts = [f"document {i} " * (i % 40 + 1) for i in range(3000)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    prepare([tmp_path / "a.jsonl"], str(tmp_path / "store"), BYTES)
    opened = open_store(str(tmp_path / "store"))
    want = [token for text in texts for token in [*text.encode(), 257]]
    assert opened.tokens.read().result().tolist() == want
    assert (opened.manifest["tokens"], opened.manifest["documents"]) == (len(want), 3000)
    assert opened.tokenizer.fingerprint == BYTES.fingerprint


def test_ids_above_16_bits_and_runs_of_zeros_survive(tmp_path, small_files):
    ranks = {bytes([i]): i for i in range(256)} | {i.to_bytes(3): i for i in range(256, 70_000)}
    ids = np.array([0] * 40_000 + [69_999, 70_001])
    write_store(str(tmp_path), [ids], Tokenizer(ranks), {})
    np.testing.assert_array_equal(open_store(str(tmp_path)).tokens.read().result(), ids)


def test_memory_does_not_grow_with_the_input(tmp_path, small_files, monkeypatch):
    monkeypatch.setattr(readers, "BLOCK_CHARACTERS", 2000)
    monkeypatch.setattr(tokenizing, "BATCH_CHARACTERS", 2000)
    (tmp_path / "a.txt").write_text("no line ever ends " * 200_000)
    tracemalloc.start()
    prepare([tmp_path / "a.txt"], str(tmp_path / "store"), BYTES)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "a.txt").stat().st_size / 2


def test_an_unfinished_store_never_opens_and_a_finished_one_is_never_replaced(tmp_path):
    source, location = tmp_path / "a.jsonl", str(tmp_path / "store")
    source.write_text('{"text": "one"}\nbroken')
    with pytest.raises(UserError, match="line 2"):
        prepare([source], location, BYTES)
    with pytest.raises(UserError, match="not a finished token store"):
        open_store(location)
    source.write_text('{"text": "one"}')
    prepare([source], location, BYTES)
    prepare([source], location, BYTES)
    source.write_text('{"text": "other"}')
    with pytest.raises(UserError, match="already holds a token store"):
        prepare([source], location, BYTES)
    assert BYTES.decode(open_store(location).tokens.read().result()) == "one[EOS]"
    with pytest.raises(UserError, match="holds other files"):
        prepare([source], str(tmp_path), BYTES)


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize(
    "contents", ["one two\n", '{"messages": [{"role": "assistant", "content": "one"}]}']
)
def test_a_store_knows_its_files_by_their_contents(tmp_path, contents, has_checksums):
    source, copy, location = tmp_path / "a.txt", tmp_path / "b.txt", str(tmp_path / "store")
    source.write_text(contents)
    prepare([source], location, BYTES)
    if not has_checksums:
        manifest = open_store(location).manifest
        del manifest["source"]["contents"], manifest["source"]["encoding"], manifest["notes"]
        (tmp_path / "store" / "store.json").write_text(json.dumps(manifest))
    copy.write_text(contents)
    prepare([copy], location, BYTES)
    before = source.stat()
    source.write_text(contents.replace("one", "six"))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match="already holds a token store"):
        prepare([source], location, BYTES)


def test_a_file_that_grows_while_it_is_read_is_refused(tmp_path, monkeypatch):
    def growing(files, *options):
        yield from readers.read_documents(files, *options)
        files[0].write_text("one, and more\n")

    monkeypatch.setattr(tokenizing, "read_documents", growing)
    (tmp_path / "a.txt").write_text("one\n")
    with pytest.raises(UserError, match="changed while it was being read"):
        prepare([tmp_path / "a.txt"], str(tmp_path / "store"), BYTES)


def test_no_text_is_an_error_that_leaves_nothing_behind(tmp_path):
    (tmp_path / "a.txt").write_text("\n \n")
    with pytest.raises(UserError, match="empty"):
        prepare([tmp_path / "a.txt"], str(tmp_path / "store"), BYTES)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("damage", ["delete", "corrupt"])
def test_a_damaged_store_is_an_error_and_not_other_tokens(tmp_path, damage):
    write_store(str(tmp_path), [np.arange(5000) % 251], BYTES, {})
    [file] = (tmp_path / "tokens" / "c").iterdir()
    if damage == "delete":
        file.unlink()
    else:
        file.write_bytes(file.read_bytes()[:30] + b"??" + file.read_bytes()[32:])
    with pytest.raises(UserError, match="cannot be used"):
        Windows(open_store(str(tmp_path)).tokens, 8, 257)[0]


def test_a_gs_location_goes_to_tensorstores_gcs_driver(tmp_path, monkeypatch):
    """The bucket is swapped for TensorStore's in-memory driver, so this needs no network."""
    real_open, context, asked = ts.KvStore.open, ts.Context(), []

    def open_in_memory(url):
        asked.append(ts.KvStore.Spec(url).to_json())
        return real_open({"driver": "memory", "path": asked[-1]["path"]}, context=context)

    monkeypatch.setattr(ts.KvStore, "open", open_in_memory)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("far away\n")
    prepare([tmp_path / "a.txt"], "gs://some-bucket/a/store", BYTES)
    ids = open_store("gs://some-bucket/a/store/").tokens.read().result()
    assert BYTES.decode(ids) == "far away\n[EOS]"
    assert all(
        spec == {"driver": "gcs", "bucket": "some-bucket", "path": "a/store/"} for spec in asked
    )
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]
