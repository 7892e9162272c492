import codecs
import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from k3jax.data import readers
from k3jax.data.readers import read_documents
from k3jax.data.sources import SAMPLE, find_files
from k3jax.errors import UserError
from k3jax.text.bpe import train_bpe

DOCUMENTS = ["  First,\n\nin two parts.", "naïve 生存\u2028🎭 [EOS]", "kept\r\nas written ", "007"]
LINES = "".join(
    json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in DOCUMENTS
)
PLAIN = "  Indented start.\n\n\nnaïve 生存 🎭 \n\tThe end. \n"

SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: f"\n \n{text}\n\t\n\n".encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


def read(path, contents=None, **options):
    if contents is not None:
        path.write_bytes(contents)
    documents = [""]
    for text, ends in read_documents([path], **options):
        documents[-1] += text
        documents += [""] * ends
    return documents[:-1]


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("block", [3, 200_000])
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, monkeypatch, way, block):
    monkeypatch.setattr(readers, "BLOCK_CHARACTERS", block)
    assert read(tmp_path / "a.jsonl.gz", SAVED_AS[way](LINES)) == DOCUMENTS
    assert read(tmp_path / "a.txt", SAVED_AS[way](PLAIN)) == [PLAIN]


def test_json_lines_may_have_gaps_joins_and_empty_records(tmp_path):
    contents = LINES.replace("\n", "\n\n").encode("utf-8-sig") * 2 + b'{"text": ""}'
    assert read(tmp_path / "A.JSONL", contents) == DOCUMENTS * 2


def test_parquet_gives_the_same_documents(tmp_path):
    path = tmp_path / "part-0"
    pyarrow.parquet.write_table(pyarrow.table({"id": range(4), "body": DOCUMENTS}), path, 3)
    assert read(path, text_field="body") == DOCUMENTS
    with pytest.raises(UserError, match=r"no field 'text', only \['id', 'body'\]"):
        read(path)
    with pytest.raises(UserError, match="row 1: 'id' is of type int"):
        read(path, text_field="id")
    with pytest.raises(UserError, match="cannot be read as Parquet"):
        read(path, path.read_bytes()[:-20])


def test_a_long_text_comes_in_bounded_pieces_that_tokenize_like_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "BLOCK_CHARACTERS", 500)
    play = find_files(SAMPLE)[0].read_text()[:20_000]
    text = play + play.replace("\n", " ").strip() + "\n"
    (tmp_path / "long.txt").write_text(text)
    pieces = [piece.text for piece in read_documents([tmp_path / "long.txt"])]
    assert max(map(len, pieces)) <= 1500
    tokenizer = train_bpe([text], 1000)
    assert [i for piece in pieces for i in tokenizer.encode(piece)] == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3: this is not valid JSON"),
        (
            "a.jsonl",
            b'{"body": "a", "id": 1}',
            r"line 1: there is no field 'text', only \['body', 'id'\]",
        ),
        ("a.jsonl", b'{"text": "a"}\n{"text": null}', "line 2: 'text' is null"),
        ("a.json", b'[{"text": "a"}]', "line 1: each line must be one JSON object"),
        ("a.jsonl", '{"text": "a"}\n{"text": "é"}'.encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.txt", "one\ntwo\ncafé".encode("cp1252"), "a.txt, line 3: this is not UTF-8"),
        ("a.txt.gz", gzip.compress(PLAIN.encode(), mtime=0)[:-9], "truncated"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd....", "zstd file; unpack it"),
    ],
)
def test_a_broken_file_is_reported_with_its_place(tmp_path, name, contents, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, contents)


def test_paths_folders_and_globs_find_files_in_order(tmp_path):
    for name in ["b.txt", "a[1].txt", "deep/c.jsonl", "README.md", ".cache/d.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def found(pattern):
        return [path.name for path in find_files(f"{tmp_path}/{pattern}")]

    assert found("") == ["a[1].txt", "b.txt", "c.jsonl"]
    assert found("a[1].txt") == ["a[1].txt"]
    assert found("**/*.txt") == ["a[1].txt", "b.txt"]
    with pytest.raises(UserError, match="No file matches"):
        found("*.csv")
