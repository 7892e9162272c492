"""Two writers of one store. The bucket is TensorStore's in-memory driver."""

import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorstore as ts

from k3jax.data import store
from k3jax.data.claim import Claim
from k3jax.data.store import delete_store, open_store, write_store
from k3jax.errors import UserError
from k3jax.text.tokenizer import byte_tokenizer
from tests.helpers import ROOT
from tests.training.bucket import Handler, bucket

BYTES, BLOCK = byte_tokenizer(), 2**13


@pytest.fixture(params=["disk", "bucket"])
def location(request, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "FILE_TOKENS", BLOCK)
    if request.param == "disk":
        return str(tmp_path / "store")
    folder = ts.KvStore.open({"driver": "memory", "path": "store/"}).result()
    monkeypatch.setattr(store, "_folder", lambda _: folder)
    return "gs://bucket/store"


def write(location, token, midway=lambda: None):
    def blocks():
        yield np.full(BLOCK, token)
        midway()
        yield np.full(BLOCK, token)

    write_store(location, blocks(), BYTES, {})


def holds(location, token):
    return open_store(location).tokens.read().result().tolist() == [token] * 2 * BLOCK


def test_a_second_writer_is_refused_while_the_first_writes_and_after(location):
    def second():
        with pytest.raises(UserError, match="Another process"):
            write(location, 2)

    write(location, 1, second)
    second()
    assert holds(location, 1)


def test_a_writer_that_was_interrupted_leaves_the_store_to_the_next(location):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(location, 1, interrupt)
    write(location, 2)
    assert holds(location, 2)


def test_a_killed_writers_claim_lasts_only_in_a_bucket(location):
    unfinished = {"format_version": 1, "complete": False, "source": {}}
    Claim(store._folder(location), location, unfinished).take()
    if location.startswith("gs://"):
        with pytest.raises(UserError, match=f"process {os.getpid()} .* killed, delete the folder"):
            write(location, 2)
        delete_store(location)
    write(location, 2)
    assert holds(location, 2)


@pytest.mark.parametrize("location", ["bucket"], indirect=True)
def test_a_writer_whose_store_was_taken_over_writes_no_more(location):
    def take_over():
        delete_store(location)
        write(location, 2)

    with pytest.raises(UserError, match="Another process"):
        write(location, 1, take_over)
    assert holds(location, 2)


@pytest.mark.parametrize("location", ["bucket"], indirect=True)
def test_of_two_that_both_found_no_store_one_is_refused(location, monkeypatch):
    swap = Claim._swap

    def late(self, *arguments):
        monkeypatch.setattr(Claim, "_swap", swap)
        write(location, 2)
        swap(self, *arguments)

    monkeypatch.setattr(Claim, "_swap", late)
    with pytest.raises(UserError, match="Another process"):
        write(location, 1)
    assert holds(location, 2)


PREPARE_EACH = """
import sys
from k3jax.cli.main import main
for line in sys.stdin:
    print("status", main(["prepare", *line.split()]), flush=True)
"""


def test_whichever_request_a_bucket_refuses_no_store_is_lost_or_wrong(tmp_path, monkeypatch):
    """TensorStore reads the bucket's address only once, so it runs in a process of its own."""

    def failing(self):
        if next(requests) != refused:
            return Handler.handle_any(self)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return self.send_error(403)

    def prepare(name):
        print(tmp_path / name, "--output=gs://bucket/store", file=process.stdin, flush=True)
        return int(next(x for x in process.stdout if x.startswith("status")).split()[1])

    def manifest():
        return json.loads(objects.get("store/store.json", [b"{}"])[0])

    for method in ("GET", "POST", "DELETE"):
        monkeypatch.setattr(Handler, f"do_{method}", failing)
    for name in "ab":
        (tmp_path / name).write_text(name)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    with (
        bucket() as (objects, environment),
        subprocess.Popen(
            [sys.executable, "-c", PREPARE_EACH], env=os.environ | environment, **pipes
        ) as process,
    ):
        requests, refused = itertools.count(), -1
        assert prepare("a") == 0
        count, whole, digest = next(requests), dict(objects), manifest()["sha256"]
        for refused in range(count):  # noqa: B007
            objects.clear()
            requests = itertools.count()
            assert prepare("a") == 1
            if manifest().get("complete"):
                assert objects.keys() == whole.keys() and manifest()["sha256"] == digest
            assert prepare("a") == 0
        whole, requests, refused = dict(objects), itertools.count(), 0
        assert prepare("b") == 1 and objects == whole
