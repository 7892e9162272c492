import bz2
import codecs
import gzip
import io
import json
import lzma
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from k3jax.data import readers, records
from k3jax.data.readers import read_documents
from k3jax.data.sources import SAMPLE, find_files
from k3jax.data.tally import Tally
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
    "utf-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: f"\n \n{text}\n\t\n\n".encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "gzip joined": lambda text: b"".join(gzip.compress(x.encode()) for x in (text[:9], text[9:])),
    "zstd": lambda text: zstd(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode("utf-8-sig"), 1),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
}
IDS = np.random.default_rng(0).integers(0, 50_257, 3000).astype(np.uint16)


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def tar():
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return packed.getvalue()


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


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32-be"])
def test_a_named_encoding_is_used_unless_the_file_has_a_mark(tmp_path, encoding):
    text = "“Café” – 5 €\n"  # noqa: RUF001
    line = json.dumps({"text": text}, ensure_ascii=False)
    for saved_as in (encoding, "utf-8-sig", "utf-16"):
        assert read(tmp_path / "a.txt", text.encode(saved_as), encoding=encoding) == [text]
        assert read(tmp_path / "a.jsonl", line.encode(saved_as), encoding=encoding) == [text]


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("ansi", "no text encoding 'ansi'"), ("hex", "no text encoding"), ("utf-16", "utf-16-le")],
)
def test_an_encoding_that_cannot_be_used_is_refused(tmp_path, encoding, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / "a.txt", "text".encode("utf-16-le"), encoding=encoding)


@pytest.mark.parametrize("name", ["part.jsonl.00", "xaa", "a.txt", "a.json", "a.jsonl.bak"])
def test_json_is_known_by_its_contents_in_any_layout(tmp_path, name):
    objects = [{"text": text} for text in DOCUMENTS]
    indented = "\n".join(json.dumps(x, indent=2) for x in objects)
    for contents in (LINES, json.dumps(objects), json.dumps(objects, indent=2), indented):
        assert read(tmp_path / name, contents.encode()) == DOCUMENTS


def test_prose_that_looks_a_little_like_json_stays_text(tmp_path):
    for text in ["[Enter HAMLET]\n", "{name} is a field\n", '{"title": "A"}\nIt begins.\n']:
        assert read(tmp_path / "a.md", text.encode()) == [text]


def test_pzstds_output_is_read(tmp_path):
    skippable_frame = b"\x50\x2a\x4d\x18\x04\0\0\0...."
    assert read(tmp_path / "a.jsonl.zst", skippable_frame + zstd(LINES.encode())) == DOCUMENTS


def test_blank_records_and_files_are_counted_and_so_are_tables_read_as_text(tmp_path):
    tally = Tally()
    read(tmp_path / "a.jsonl", b'{"text": "a"}\n' + b'{"text": " "}\n' * 12, tally=tally)
    read(tmp_path / "b.txt", b"\n", tally=tally)
    read(tmp_path / "c.csv", b"id,text\n1,a\n", tally=tally)
    blank, empty, table = tally.lines()
    assert blank.startswith(f"Left out 12 blank record(s): {tmp_path}/a.jsonl, line 2; ")
    assert blank.endswith("line 4; and 9 more")
    assert empty == f"Left out 1 file(s) with no text: {tmp_path}/b.txt"
    assert "as plain text" in table and table.endswith("c.csv")


def test_a_long_record_comes_in_pieces_that_tokenize_like_the_whole(tmp_path):
    text = find_files(SAMPLE)[0].read_text() * 7
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": text}))
    pieces, tokenizer = list(read_documents([tmp_path / "a.jsonl"])), train_bpe([text[:9999]], 900)
    assert [ends for _, ends in pieces] == [False, False, True]
    assert [i for piece in pieces for i in tokenizer.encode(piece.text)] == tokenizer.encode(text)


def test_a_record_past_the_limit_is_refused_with_its_line(tmp_path, monkeypatch):
    line = json.dumps({"text": "a" * 50})
    monkeypatch.setattr(records, "LONGEST_RECORD", len(line))
    assert len(read(tmp_path / "a.jsonl", f"{line}\n{line}".encode())) == 2
    with pytest.raises(UserError, match="line 2: a record may have 62 characters at most"):
        read(tmp_path / "a.jsonl", f"{line}\n {line}\n".encode())
    with pytest.raises(UserError, match=r"line 2: a record may have"):
        read(tmp_path / "a.jsonl", f"{line}\n{' ' * 70}{line}\n".encode())
    with pytest.raises(UserError, match="62 characters at most; make it JSON Lines"):
        read(tmp_path / "a.json", f"[\n{line}\n]".encode())


def test_large_parquet_rows_are_read_a_few_at_a_time(tmp_path):
    rows = pyarrow.table({"text": ["word " * 20_000] * 300})
    size = rows.nbytes
    pyarrow.parquet.write_table(rows, tmp_path / "a.parquet")
    del rows
    before = pyarrow.total_allocated_bytes()
    held = [pyarrow.total_allocated_bytes() for _ in read_documents([tmp_path / "a.parquet"])]
    assert len(held) == 300 and max(held) - before < size / 4


def test_conversations_in_parquet_are_not_passed_over_for_their_text(tmp_path):
    table = pyarrow.table({"text": ["Hi"], "messages": [[{"role": "user", "content": "Hi"}]]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(UserError, match="row 1: this is a conversation"):
        read(tmp_path / "a.parquet")


def test_null_and_empty_records_are_counted(tmp_path):
    lines = ["null", '{"text": null, "id": 1}', "{}", '{"text": "a"}', '{"text": " "}']
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    pyarrow.parquet.write_table(pyarrow.table({"text": [None, "b", ""]}), tmp_path / "b.parquet")
    pieces = read_documents(sorted(tmp_path.iterdir()), tally=(tally := Tally()))
    assert [piece.text for piece in pieces] == ["a", "b"]
    assert tally.lines()[0].startswith(f"Left out 6 blank record(s): {tmp_path}/a.jsonl, line 1;")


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
        ("a.jsonl", b'{"text": "a"}\n{"text": 1}', "line 2: 'text' is of type int"),
        ("a.json", b'[{"text": "a"}, "b"]', "line 1, item 2: each record must be one JSON object"),
        ("a.json", b'[\n{"text": "a"},\n{"text" "b"}]', "line 3: this is not valid JSON .* 9"),
        ("a.jsonl", b'{"text": "a"\n{"text": "b"}', "line 1: this is not valid JSON"),
        ("a.jsonl.01", b'the rest"}\n{"text": "a"}', "line 1: this is not valid JSON"),
        ("xaa", b'{"body": "a"}', "no field 'text'"),
        ("a.jsonl", b'{"text": "a"}\n{"id": %s}' % (b"9" * 5000), "line 2: a number has over"),
        ("a.jsonl", b'{"text": "a"}\n' + b"[" * 200_000, "line 2: this JSON is nested too"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "a", "messages": [{}]}', "line 2: .* among doc"),
        ("ids.bin", IDS.tobytes(), "ids.bin is binary data, such as .* token ids"),
        ("ids.bin", (IDS % 128).tobytes(), "is binary data"),
        ("ids.bin", (IDS | 0x0101).tobytes(), "is binary data"),
        ("a.tar.gz", tar(), "is binary data, such as an archive"),
        ("a.txt", PLAIN.encode("utf-16-le"), "UTF-16 or UTF-32 with no byte .* data.encoding"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is a PNG image, not text"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "was not downloaded"),
        ("a.txt", b"text\n" * 3000 + b"\0", "line 3001: a zero byte"),
        ("a.jsonl", '{"text": "a"}\n{"text": "é"}'.encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.txt", "one\ntwo\ncafé".encode("cp1252"), "a.txt, line 3: this is not UTF-8"),
        ("a.txt.gz", gzip.compress(PLAIN.encode(), mtime=0)[:-9], "truncated"),
        ("a.jsonl.zst", zstd(LINES.encode())[:-9], "truncated"),
        ("a.jsonl.bz2", bz2.compress(LINES.encode())[:-9], "truncated"),
        ("a.jsonl.xz", lzma.compress(LINES.encode(), preset=0)[:-9], "truncated"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_broken_file_is_reported_with_its_place(tmp_path, name, contents, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, contents)
