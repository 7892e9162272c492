import gzip
import json
import os

import pyarrow
import pytest

from k3jax.data.readers import read_documents
from k3jax.data.sources import SAMPLE, find_files
from k3jax.data.tally import Tally
from k3jax.errors import UserError

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
CHAT = json.dumps({"messages": [{"role": "assistant", "content": "Hi"}]})


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)


def found(folder, pattern=""):
    """The files that are read, and those that are named as left out."""
    files = find_files(f"{folder}/{pattern}", tally=(tally := Tally()))
    named = [x for line in tally.lines() for x in line.partition(": ")[2].split("; ")]
    return [sorted(os.path.relpath(x, folder) for x in each) for each in (files, named)]


def test_all_the_text_of_a_folder_is_read_and_the_rest_is_named(tmp_path):
    corpus = tmp_path / "corpus"
    files = {
        "a.txt": "a\n",
        "b.md": "b\n",
        "c.py": "c\n",
        "d.json": '{"text": "d"}',
        "e.jsonl.zst": pyarrow.compress(b'{"text": "e"}', "zstd", asbytes=True),
        "f/LICENCE.gz": gzip.compress(b"f\n"),
    }
    others = {".git/HEAD": "ref", "logo.png": PNG, "info.json": '{"rows": 1}', "ids.bin": b"a\0b\0"}
    write(corpus, files | others)
    write(tmp_path, {"elsewhere/g.txt": "g\n"})
    links = {"g": "../elsewhere", "gone.txt": "nowhere", "f/up": "..", "latest.txt": "a.txt"}
    for name, target in (links | {"top": ".."}).items():
        (corpus / name).symlink_to(target)
    os.mkfifo(corpus / "pipe")
    texts = [piece.text.strip() for piece in read_documents(find_files(str(corpus)))]
    assert texts == list("abcdefg")
    left_out = ".git f/up gone.txt ids.bin info.json latest.txt logo.png pipe top"
    assert found(corpus)[1] == left_out.split()


def test_paths_and_globs_find_files_and_name_the_folders_that_they_pass_over(tmp_path):
    write(tmp_path, {"b.txt": "b", "a[1].txt": "a", "deep/c.txt": "c", "d.png": PNG})
    assert found(tmp_path, "a[1].txt") == [["a[1].txt"], []]
    assert found(tmp_path, "**/*.txt") == [["a[1].txt", "b.txt", "deep/c.txt"], []]
    assert found(tmp_path, "**") == [["a[1].txt", "b.txt", "deep/c.txt"], ["d.png"]]
    assert found(tmp_path, "*") == [["a[1].txt", "b.txt"], ["d.png", "deep"]]
    with pytest.raises(UserError, match="No file matches"):
        found(tmp_path, "*.csv")
    with pytest.raises(UserError, match=r"There is no data in .* not text.*d\.png"):
        found(tmp_path, "*.png")


def test_a_readme_among_conversations_is_named_and_not_read(tmp_path):
    write(tmp_path, {"README.md": "About", "train.jsonl": CHAT})
    assert found(tmp_path) == [["train.jsonl"], ["README.md"]]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("b.md", "café".encode("cp1252"), "not UTF-8"),
        ("b.txt", "text".encode("utf-16-le"), "no byte order mark"),
        ("b.jsonl.00", '{"body": "b"}', "no field 'text'"),
    ],
)
def test_data_that_cannot_be_read_stops_a_folder(tmp_path, name, contents, message):
    write(tmp_path, {"a.txt": "a", name: contents})
    with pytest.raises(UserError, match=message):
        list(read_documents(find_files(str(tmp_path))))


@pytest.mark.parametrize("pattern", ["", "**/*.txt", "*/*.txt"])
def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(tmp_path, monkeypatch, pattern):
    def guarded(real):  # Permissions would not stop root.
        def listing(path):
            if str(path).rstrip("/").endswith("locked"):
                raise PermissionError(path)
            return real(path)

        return listing

    write(tmp_path, {"open/a.txt": "a", "locked/b.txt": "b"})
    with monkeypatch.context() as patched, pytest.raises(PermissionError):
        patched.setattr(os, "scandir", guarded(os.scandir))
        patched.setattr(os, "listdir", guarded(os.listdir))
        found(tmp_path, pattern)


def test_the_sample_is_its_plays_alone():
    assert [path.suffix for path in find_files(SAMPLE)] == [".txt"] * 15
