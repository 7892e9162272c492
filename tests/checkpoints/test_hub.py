"""Models from a stand-in hub, which fails in every way that a real one does."""

import os
import shutil
import subprocess
import sys
import time
import types

import huggingface_hub.constants
import huggingface_hub.file_download
import huggingface_hub.utils._http
import pytest

import k3jax
from benchmarks.serving.routers import free_port
from k3jax import hub
from k3jax.checkpoints.hf_identity import content_id
from k3jax.checkpoints.shard_files import Files
from k3jax.errors import UserError
from k3jax.text.tokenizer import byte_tokenizer
from tests.checkpoints.fake_hub import COMMIT, fake_hub
from tests.helpers import GOLDEN, ROOT, assert_trees_close

PACKED = GOLDEN / "k3-mxfp4"
SHARD = "model-00001-of-000002.safetensors"
NO_WAITING = types.SimpleNamespace(**vars(time) | {"sleep": lambda _: None})


@pytest.fixture
def served(tmp_path, monkeypatch):
    with fake_hub(PACKED) as server:
        server.files |= byte_tokenizer().to_files() | {"modeling_kimi_k3.py": b"raise SystemExit"}
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.utils._http, "time", NO_WAITING)
        monkeypatch.setattr(huggingface_hub.file_download, "time", NO_WAITING)
        monkeypatch.setattr(hub, "time", NO_WAITING)
        monkeypatch.chdir(tmp_path)
        hub._snapshot.cache_clear()
        yield server
        hub._snapshot.cache_clear()


def test_a_hub_model_is_announced_and_downloaded_once(served, caplog):
    assert_trees_close(k3jax.load("owner/model"), k3jax.load(PACKED), 0)
    assert "Downloading 1.4 MB of owner/model, in 2 file(s)." in caplog.text
    assert "expected.safetensors" not in dict(served.sent)
    served.sent.clear(), caplog.clear(), hub._snapshot.cache_clear()
    k3jax.load("hf://owner/model@main")
    assert k3jax.load_tokenizer("owner/model").vocab_size == 512
    assert not served.sent and "Downloading" not in caplog.text


def test_a_broken_hub_model_is_refused_before_its_weights_are_fetched(served, tmp_path):
    last = "model-00002-of-000002.safetensors"
    served.files[last] = served.files[last][:-1]
    with pytest.raises(UserError, match=f"owner/model/{last} is truncated"):
        k3jax.load("owner/model")
    del served.files[last]
    with pytest.raises(UserError, match=f"{last} is missing"):
        k3jax.load("owner/model")
    assert sum(size for name, size in served.sent if name.endswith(".safetensors")) < 100_000
    with pytest.raises(UserError, match="no folder owner/other, and the hub gave no such model"):
        k3jax.load("owner/other")
    (tmp_path / "owner").mkdir()  # Now it reads as a mistyped path, and the hub is not asked.
    with pytest.raises(UserError, match="There is no folder owner/model; give"):
        k3jax.load("owner/model")


def forget(served):
    """As on a new machine."""
    shutil.rmtree(huggingface_hub.constants.HF_HUB_CACHE, ignore_errors=True)
    hub._snapshot.cache_clear()
    served.requests.clear()


def fail(served, request, fault, times):
    served.fault = lambda x: fault if x == request and served.requests.count(x) < times else None


MORE_FAULTS = [(503, 1), ("drop", 1), ("cut", 1), (403, 99)]


@pytest.mark.parametrize(
    ("fault", "times"),
    [(429, 1), (502, 99), *(pytest.param(*x, marks=pytest.mark.slow) for x in MORE_FAULTS)],
)
def test_whichever_request_fails_a_load_is_right_or_stops_with_the_cause(served, fault, times):
    want = k3jax.load("owner/model")
    assert {"tiktoken.model", "modeling_kimi_k3.py"} < want.origin.files.keys()
    for request in dict.fromkeys(served.requests):
        forget(served)
        fail(served, request, fault, times)
        if times > 1:
            with pytest.raises(UserError, match=r"owner/model.*check the name, the network"):
                k3jax.load("owner/model")
            continue
        got = k3jax.load("owner/model")
        assert request in served.requests and got.origin == want.origin
        assert_trees_close(got, want, 0)


@pytest.mark.parametrize("fault", ["stall", "cut"])
def test_a_body_that_stops_is_asked_for_again_but_not_for_ever(served, fault, monkeypatch):
    files, asked = Files("owner/model"), served.requests.copy()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.2)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    forget(served)
    fail(served, asked[0], fault, 1)
    assert hub._look_up("owner/model", "main")[0] == COMMIT
    request = ("GET", f"/owner/model/resolve/{COMMIT}/{SHARD}", "bytes=100-899")
    fail(served, request, fault, 2)
    assert files.read(SHARD, 100, 900) == served.files[SHARD][100:900]
    fail(served, request, fault, 99)
    with pytest.raises(UserError, match=f"{SHARD} of owner/model cannot be fetched"):
        files.read(SHARD, 100, 900)


def test_a_mirror_that_knows_no_ranges_gives_the_same_bytes(served):
    served.knows_ranges = False
    assert Files("owner/model").read(SHARD, 70_000, 200_000) == served.files[SHARD][70_000:200_000]


def test_the_cache_stands_in_for_the_hub_only_if_it_is_whole(served, caplog, monkeypatch):
    def with_the_hub_down():
        hub._snapshot.cache_clear()
        served.fault = lambda _: 503
        return k3jax.load_tokenizer("owner/model")

    with pytest.raises(UserError, match=r"the hub gave no answer \(.*503"):
        with_the_hub_down()
    served.fault = lambda _: None
    huggingface_hub.hf_hub_download("owner/model", "config.json")  # As AutoConfig would.
    with pytest.raises(UserError, match="the cache may have only a part of it"):
        with_the_hub_down()
    forget(served)
    served.fault = lambda _: None
    want = k3jax.load("owner/model")
    assert with_the_hub_down().vocab_size == 512 and f"commit {COMMIT} comes from" in caplog.text
    served.requests.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert with_the_hub_down().vocab_size == 512
    assert_trees_close(k3jax.load("owner/model"), want, 0)
    assert not served.requests


def test_a_hub_models_identity_is_its_commit(served):
    served.commits["1" * 40] = served.files
    assert content_id("owner/model") == "1" * 40
    assert content_id(f"owner/model@{COMMIT}") == COMMIT


HOST = """
import sys
import jax
from k3jax import hub
address, number = sys.argv[1], int(sys.argv[2])
if number == 1:
    hub.small_files("owner/model@early")
    print("ready", flush=True)
jax.distributed.initialize(
    address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
for source in ("owner/model", "owner/model@early"):
    input()
    try:
        print((hub.small_files(source) / "LICENSE").read_text(), flush=True)
    except ValueError as error:
        print(error, flush=True)
"""


@pytest.mark.slow
@pytest.mark.ci
def test_all_hosts_take_one_commit_though_a_push_comes_between_them(served, tmp_path):
    address = f"127.0.0.1:{free_port()}"

    def start(number):
        own = {"HF_ENDPOINT": served.url, "HF_HUB_CACHE": str(tmp_path / str(number))}
        own["PYTHONPATH"] = str(ROOT)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", HOST, address, str(number)]
        return subprocess.Popen(command, env=os.environ | own, **pipes)

    def look_up(host):
        print(file=host.stdin, flush=True)
        return host.stdout.readline().strip()

    def push(digit):
        served.commits[digit * 40] = served.files | {"LICENSE": f"Version {digit}".encode()}

    push("1")
    with start(0) as first, start(1) as second:
        try:
            assert second.stdout.readline() == "ready\n"
            push("2")
            assert look_up(first) == "Version 2"  # Alone, while the other waits.
            push("3")
            assert look_up(second) == "Version 2"
            assert look_up(first) == "Version 3"
            assert f"is commit {'1' * 40} here, but {'3' * 40} on another" in look_up(second)
        finally:
            first.kill(), second.kill()
