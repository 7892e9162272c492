"""However a corpus is shared out, stopped and resumed, its store is that of one plain pass."""

import bz2
import gzip
import json
import os
import subprocess
import sys

import pytest

from k3jax.cli import prepare as command
from k3jax.cli.main import main
from k3jax.data import parts, synthetic_pictures, tokenizing
from k3jax.data.store import open_store, read_manifest
from tests.checkpoints.fake_hub import COMMIT
from tests.checkpoints.test_hub import served  # noqa: F401
from tests.helpers import ROOT
from tests.training.bucket import bucket
from tests.training.workspace import PLAY, finish, wait_until

SPEECHES = [json.dumps({"text": text}) for text in PLAY[:60_000].split("\n\n")]
PAIRS = [json.dumps({"prompt": "Go.", "chosen": "a" * n, "rejected": "b"}) for n in range(200)]


@pytest.fixture(autouse=True)
def small_parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(parts, "PART_BYTES", 20_000)
    monkeypatch.setattr(parts, "SEGMENT_BYTES", 10_000)
    monkeypatch.setattr(tokenizing, "BATCH_CHARACTERS", 1000)


def write_corpus(folder, lines, *flags):
    """Returns the manifest of a plain pass. Among the files are blank records, and an empty one."""
    (folder / "corpus").mkdir()
    for number in range(7):
        (folder / f"corpus/{number}.jsonl").write_text("\n".join([*lines[number::7], "null"]))
    (folder / "corpus/3a.jsonl").touch()
    assert main(["prepare", "corpus", "--output=plain", *flags]) == 0
    return contents("plain")


def contents(location):
    manifest = open_store(location).manifest
    return manifest | {"notes": sorted(manifest["notes"])}, sorted(os.listdir(location))


@pytest.mark.parametrize(
    ("lines", "flags"),
    [
        (lambda: SPEECHES, ["--processes=2"]),
        (lambda: PAIRS, ["--processes=1", "--preferences"]),
        (lambda: synthetic_pictures.json_lines().splitlines()[:140], ["--processes=2"]),
    ],
    ids=["documents", "preferences", "conversations with images"],
)
def test_the_jobs_of_an_array_make_the_store_of_a_single_job(
    tmp_path, monkeypatch, capsys, lines, flags
):
    want = write_corpus(tmp_path, lines(), *flags)
    monkeypatch.setattr(command, "SMALL_BYTES", 0)
    monkeypatch.setattr(parts, "PART_BYTES", 1)  # So that each worker reads parts of its own.
    assert main(["prepare", "corpus", "--output=alone", *flags]) == 0
    assert contents("alone") == want
    flags = [*flags, "--processes=1"]
    for index in (1, 0):
        assert main(["prepare", "corpus", "--output=shared", f"--part={index}/2", *flags]) == 0
        assert read_manifest("shared")["complete"] == (index == 0)
    assert "Part 1/2 is done" in capsys.readouterr().out and contents("shared") == want
    assert main(["prepare", "corpus", "--output=shared", "--part=1/2", *flags]) == 0
    assert main(["prepare", "corpus/0.jsonl", "--output=shared", "--part=1/2", *flags]) == 1
    assert contents("shared") == want


def test_one_file_shared_among_processes_and_with_odd_text_has_its_plain_ids(tmp_path, monkeypatch):
    texts = [
        *filter(str.strip, PLAY[:9000].split("\n\n")),
        "[EOS] <|open|>",
        "half \ud83d",
        " " * 60_000 + "x",
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    monkeypatch.setattr(command, "SMALL_BYTES", 0)
    flags = ["--processes=2", "--tokenizer=bpe", "--vocab_size=600"]
    assert main(["prepare", "a.jsonl", "--output=store", *flags]) == 0
    store = open_store("store")
    want = [x for text in texts for x in [*store.tokenizer.encode(text), store.tokenizer.eos_id]]
    assert store.tokens.read().result().tolist() == want


def test_after_a_stop_only_the_rest_is_tokenized_and_a_changed_file_anew(tmp_path, monkeypatch):
    def counted(*arguments):
        batches.append(arguments[-1])
        if len(batches) == stop_at:
            raise KeyboardInterrupt
        return encode(*arguments)

    want, batches, encode = write_corpus(tmp_path, SPEECHES), [], parts.encode_batch
    monkeypatch.setattr(parts, "encode_batch", counted)
    monkeypatch.setattr(command, "SMALL_BYTES", 0)
    for stop_at in (12, 35, 0):  # noqa: B007  `counted` reads it.
        main(["prepare", "corpus", "--output=stopped", "--processes=1"])
    assert contents("stopped") == want
    assert 0 < len(batches) - len({tuple(x) for x in batches}) <= 6  # A segment each time.

    batches, stop_at = [], 35
    main(["prepare", "corpus", "--output=changed", "--processes=1"])
    (tmp_path / "corpus/0.jsonl").write_text('{"text": "New."}')
    main(["prepare", "corpus", "--output=changed", "--processes=1"])
    ids = open_store("changed").tokens.read().result()
    assert bytes(ids[:4].tolist()) == b"New." and len(ids) < want[0]["tokens"]


def test_a_bad_record_in_a_worker_and_a_damaged_part_are_named(tmp_path, capsys):
    write_corpus(tmp_path, PAIRS, "--preferences")
    arguments = ["prepare", "corpus", "--output=out", "--preferences", "--processes=2"]
    assert main([*arguments, "--part=0/2"]) == 0
    segment = next(x for x in (tmp_path / "out/parts").glob("*/*") if x.name.isdigit())
    segment.write_bytes(segment.read_bytes().replace(b"a\0", b"c\0", 1))
    assert main([*arguments, "--part=1/2", "--processes=1"]) == 1
    assert f"{segment.name} is damaged" in capsys.readouterr().err
    (tmp_path / "corpus/0.jsonl").write_text(
        PAIRS[1] + '\n{"prompt": 1, "chosen": 2, "rejected": 3}'
    )
    assert main([*arguments, "--part=0/2"]) == 1
    assert "0.jsonl, line 2: " in capsys.readouterr().err


def test_a_data_set_on_the_hub_gives_the_tokens_of_a_local_copy(tmp_path, served, capsys):  # noqa: F811
    want, _ = write_corpus(tmp_path, SPEECHES, "--tokenizer=bpe", "--vocab_size=600")
    served.files.clear()
    served.files |= {f"data/{x.name}": x.read_bytes() for x in (tmp_path / "corpus").iterdir()}
    served.files |= {"README.md": b"A card.", "data/.cache/0.jsonl": b"{", "bad.json": b"{}\n{"}
    flags, root = (
        ["--processes=1", "--tokenizer=bpe", "--vocab_size=600"],
        "hf://datasets/owner/model",
    )
    for name, inputs in enumerate([[root], [f"{root}@main/data/0.jsonl", f"{root}/*/*.jsonl"]] * 2):
        assert main(["prepare", *inputs, f"--output={name % 2}", *flags]) == 0
        found = read_manifest(str(name % 2))
        assert found["sha256"] == want["sha256"] and "/tmp" not in str(found)
        assert f"{root}@{COMMIT}/data/0.jsonl, line " in str(found["notes"])
    assert "Left out 3 remote file(s)" in str(read_manifest("0")["notes"])
    errors = {
        f"{root}/data/1.jsonl --output=0": "already holds a token store",
        f"{root}/bad.json --output=bad": f"{root}@{COMMIT}/bad.json, line 2: this is not valid",
        f"{root}/dat --output=bad": "No data file matches",
        "hf://datasets/no/such --output=bad": "cannot be listed",
        "s3://a/b --output=bad": "must be local, start with gs://",
    }
    for line, message in errors.items():
        assert main(["prepare", *line.split(), "--processes=1"]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_jobs_that_run_at_once_in_a_bucket_outlast_a_kill(tmp_path):
    def start(index):
        line = [
            sys.executable,
            "-m",
            "k3jax",
            "prepare",
            "gs://bucket/raw",
            "--output=gs://bucket/store",
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        given = os.environ | variables | {"PYTHONPATH": str(ROOT)}
        return subprocess.Popen([*line, f"--part={index}/2", "--processes=2"], env=given, **pipes)

    want, _ = write_corpus(tmp_path, SPEECHES * 200)
    with bucket() as (objects, variables):
        objects |= {f"raw/{x.name}": (x.read_bytes(), "1") for x in (tmp_path / "corpus").iterdir()}
        objects["raw2/other.txt"] = (b"Not in that folder.", "1")
        killed = start(0)
        wait_until(lambda: any("/parts/" in name for name in list(objects)), killed)
        killed.kill()
        killed.communicate(timeout=20)  # Which waits for its workers too, since they have the pipe.
        for process in [start(0), start(1)]:
            finish(process)
        manifest = json.loads(objects["store/store.json"][0])
        assert manifest["sha256"] == want["sha256"] and not any("/parts/" in x for x in objects)


def test_the_last_job_fails_if_another_saw_other_files_and_names_it(tmp_path, capsys):
    write_corpus(tmp_path, SPEECHES)
    job = ["prepare", "corpus", "--output=shared", "--processes=1"]
    assert main([*job, "--part=0/2"]) == 0
    os.utime(tmp_path / "corpus/0.jsonl", (1, 1))
    assert main([*job, "--part=1/2"]) == 1
    assert "job(s) 0 of 2 saw other files" in capsys.readouterr().err
    assert main([*job, "--part=0/2"]) == 0
    assert read_manifest("shared")["sha256"] == read_manifest("plain")["sha256"]


def test_a_small_job_deletes_the_parts_of_an_abandoned_one(tmp_path):
    write_corpus(tmp_path, SPEECHES)
    assert main(["prepare", "corpus", "--output=shared", "--processes=1", "--part=0/2"]) == 0
    assert main(["prepare", "corpus", "--output=shared"]) == 0
    assert contents("shared") == contents("plain")


def test_remote_conversations_may_begin_with_a_file_of_null_records(tmp_path, served):  # noqa: F811
    served.files.clear()
    served.files |= {
        "0.jsonl": b"null\n",
        "1.json.gz": gzip.compress(b""),
        "2.json.bz2": bz2.compress(b'{"prompt": "Hi", "completion": "Ho"}'),
    }
    assert main(["prepare", "hf://datasets/owner/model", "--output=out", "--processes=1"]) == 0
    assert read_manifest("out")["conversations"] == 1
