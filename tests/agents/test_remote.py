"""The remote backend, through the real SDK, against a stand-in for the service."""

import json
import shutil
import socket
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from k3jax.agents.sandboxes.protocol import MIB, FileError, Limits, Result, SandboxError
from k3jax.agents.sandboxes.remote import LONGEST_COMMAND, WORKSPACE, RemoteBackend
from k3jax.errors import UserError
from tests.agents.e2b_server import KEY, running
from tests.agents.test_limits import holding

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")

# The process limit counts all that the user who runs the tests has running.
ROOMY = {"processes": 4096}
LIMITS = Limits(file_mib=1, **ROOMY)
EVERY_BYTE = bytes(range(256))


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.delenv("E2B_API_KEY", raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def service():
    with running() as service:
        yield service


@pytest.fixture
def backend(service):
    return RemoteBackend(service.url, api_key=KEY)


@pytest.fixture
def sandbox(backend):
    return backend.create({}, LIMITS)


def test_a_command_gives_its_exit_code_and_both_streams(sandbox):
    assert sandbox.run("pwd") == Result(0, f"{WORKSPACE}\n")
    assert sandbox.run("echo a; echo b >&2; echo 'c \"$d\"'; exit 3") == Result(3, 'a\nb\nc "$d"\n')
    assert sandbox.run(r"printf 'é\377'") == Result(0, "é\ufffd")


def test_stdin_takes_any_bytes_and_need_not_be_read(sandbox):
    assert sandbox.run("cat >copy", EVERY_BYTE * 1000) == Result(0, "")
    assert sandbox.read("copy") == EVERY_BYTE * 1000
    assert sandbox.run("ls /tmp", EVERY_BYTE * 1000) == Result(0, "")
    assert sandbox.run("cat") == Result(0, "")


def test_a_command_that_cannot_be_an_argument_fails_as_a_result(sandbox):
    for command in ("echo \0", "echo \ud800", "#" * (LONGEST_COMMAND + 1), "é" * 70_000):
        assert sandbox.run(command).exit_code == 126
    assert sandbox.run("echo ok #".ljust(LONGEST_COMMAND, "'")) == Result(0, "ok\n")


def test_nothing_outlives_its_command(sandbox):
    later = "bash -c 'sleep 5; touch leaked'"
    command = f"{later} & setsid env -i {later} >/dev/null 2>&1 & sleep 0.1; echo done"
    assert sandbox.run(command) == Result(0, "done\n")
    assert sandbox.run("ls") == Result(0, "")


def test_a_sandbox_survives_a_careless_command(sandbox):
    assert sandbox.run("kill 0").exit_code != 0
    assert sandbox.run('rm -r "$PWD"').exit_code == 0
    assert sandbox.run("pwd") == Result(0, f"{WORKSPACE}\n")


def test_time_is_limited_and_earlier_output_is_kept(backend):
    sandbox = backend.create({}, Limits(seconds=1, **ROOMY))
    assert sandbox.run("trap '' TERM; echo a; sleep 100") == Result(137, "a\n", timed_out=True)


def test_a_command_cannot_pass_for_timed_out(sandbox):
    for command in ("exit 124", "echo 'timeout: ' >&2; kill -KILL $$", "timeout -v 0.01 sleep 9"):
        result = sandbox.run(command)
        assert result.exit_code != 0 and not result.timed_out


def test_output_is_limited_and_the_command_runs_on(backend):
    sandbox = backend.create({}, Limits(output_bytes=6, **ROOMY))
    assert sandbox.run("printf abc; printf def >&2") == Result(0, "abcdef")
    assert sandbox.run("printf abc; printf defg >&2") == Result(0, "abcdef", truncated=True)
    assert sandbox.run("seq 100000") == Result(0, "1\n2\n3\n", truncated=True)


def test_memory_is_limited(backend):
    sandbox = backend.create({}, Limits(memory_mib=64, **ROOMY))
    assert sandbox.run("dd if=/dev/zero of=/dev/null count=1 bs=1M").exit_code == 0
    assert "memory exhausted" in sandbox.run("dd if=/dev/zero of=/dev/null count=1 bs=99M").output


def test_memory_is_limited_for_the_sum_of_the_processes(backend):
    sandbox = backend.create({}, Limits(memory_mib=64, **ROOMY))
    assert sandbox.run(holding(1, 30, seconds=0.2)) == Result(0, "held\n")
    killed = sandbox.run(holding(4, 30))
    assert killed[::2] == (137, False) and "more than 64 MiB of memory" in killed.output


def test_disk_is_limited_for_the_sum_of_the_files_and_room_can_be_made(backend):
    sandbox = backend.create({"own": bytes(2 * MIB)}, Limits(file_mib=1, disk_mib=1, **ROOMY))
    assert sandbox.run("head -c 600K /dev/zero >a") == Result(0, "")
    killed = sandbox.run("cp a /tmp/b; sleep 20")
    assert killed[::2] == (137, False) and "limit on disk" in killed.output
    with pytest.raises(FileError):
        sandbox.fork().write("c", b"c")
    assert sandbox.run("rm /tmp/b").exit_code == sandbox.run("echo c >c").exit_code == 0


def test_file_size_is_limited(sandbox):
    assert sandbox.run("head -c 2M /dev/zero >big").exit_code != 0
    assert sandbox.read("big") == bytes(MIB)
    with pytest.raises(FileError, match="over 1 MiB"):
        sandbox.write("big", bytes(MIB + 1))


def test_the_process_limit_is_set(backend):
    """It does not bind root, so this only reads it."""
    assert 50 <= int(backend.create({}, Limits(processes=50)).run("ulimit -Hu").output) < 60


def test_files_keep_their_bytes_under_any_name(sandbox):
    for path, data in {"a/b c/'$(d)\n": EVERY_BYTE, "-n": b"", "-": b"dash"}.items():
        sandbox.write(path, data)
        assert sandbox.read(path) == data


def test_only_initial_scripts_are_executable(backend):
    sandbox = backend.create(
        {"bin/go": b"#!/bin/sh\necho hi", "notes": b"echo hi", "a/b/": b""}, LIMITS
    )
    assert sandbox.run("test -d a/b").exit_code == 0
    assert sandbox.run("bin/go") == Result(0, "hi\n")
    assert sandbox.run("./notes").exit_code == 126


def test_a_bad_path_is_a_file_error(sandbox):
    sandbox.run("mkdir folder; mkfifo fifo; ln -s /dev/zero endless; touch locked; chmod 0 locked")
    for path in ("folder", "fifo", "endless", "locked", "locked/under", "", "a\0"):
        with pytest.raises(FileError, match="Cannot read"):
            sandbox.read(path)
        with pytest.raises(FileError, match="Cannot write"):
            sandbox.write(path, b"data")
    with pytest.raises(FileError, match="No such file"):
        sandbox.read("missing")


def test_an_oversized_file_is_not_read(backend):
    snapshot = backend.create({"big": bytes(MIB + 1)}, Limits(**ROOMY)).snapshot()
    with pytest.raises(FileError, match="over 1 MiB"):
        backend.restore(snapshot, LIMITS).read("big")


def test_a_paused_sandbox_only_resumes(service, sandbox):
    sandbox.write("a", b"kept")
    sandbox.pause()
    uses = (lambda: sandbox.run("true"), lambda: sandbox.read("a"), lambda: sandbox.write("a", b""))
    for use in (*uses, sandbox.fork, sandbox.snapshot):
        with pytest.raises(SandboxError, match="resume it first"):
            use()
    assert [box.paused for box in service.boxes.values()] == [True]
    sandbox.resume()
    assert [box.paused for box in service.boxes.values()] == [False]
    assert sandbox.read("a") == b"kept"


def test_a_fork_shares_nothing_from_then_on(sandbox):
    sandbox.write("a", b"0")
    fork = sandbox.fork()
    sandbox.run("printf 1 >>a")
    fork.run("printf 2 >>a")
    assert sandbox.read("a") == b"01"
    sandbox.close()
    assert fork.read("a") == b"02"


def test_a_snapshot_outlasts_its_sandbox(backend, sandbox):
    sandbox.write("a", b"before")
    snapshot = sandbox.snapshot()
    sandbox.write("a", b"after")
    sandbox.close()
    restored = backend.restore(snapshot, Limits(output_bytes=3, **ROOMY))
    assert restored.run("cat a") == Result(0, "bef", truncated=True)


def test_a_sandbox_outlasts_its_lease(service, sandbox):
    sandbox.write("a", b"kept")
    service.expire()
    assert sandbox.read("a") == b"kept"


def test_sandboxes_ask_for_no_internet_and_a_lease_longer_than_a_command(service, backend):
    limits = Limits(seconds=5000, **ROOMY)
    backend.restore(backend.create({}, limits).snapshot(), limits)
    bodies = [json.loads(each.body) for each in service.requests if each.path == "/v2/sandboxes"]
    assert [body["allow_internet_access"] for body in bodies] == [False, False]
    assert all(body["timeout"] > limits.seconds for body in bodies)


def test_a_closed_sandbox_makes_no_more_requests(service, sandbox):
    sandbox.close()
    service.requests.clear()
    sandbox.close()
    for use in (sandbox.resume, lambda: sandbox.run("true")):
        with pytest.raises(SandboxError, match="closed"):
            use()
    assert not service.boxes and not service.requests


def test_closing_the_backend_frees_what_every_thread_made(service, backend):
    def work(_):
        sandbox = backend.create({}, LIMITS)
        backend.restore(sandbox.snapshot(), LIMITS)
        sandbox.fork().pause()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    assert (len(service.boxes), len(service.snapshots)) == (6, 2)
    backend.close()
    assert not service.boxes and not service.snapshots


def test_closing_the_backend_goes_on_past_a_failure_and_can_be_retried(service, backend, sandbox):
    (stuck,) = service.boxes
    sandbox.fork().snapshot()
    service.failures[f"/sandboxes/{stuck}"] = 500
    with pytest.raises(SandboxError, match="kill"):
        backend.close()
    assert list(service.boxes) == [stuck] and not service.snapshots
    service.failures.clear()
    backend.close()
    assert not service.boxes


def test_a_failed_creation_leaves_no_sandbox(service, backend):
    with pytest.raises(UserError, match="inside the workspace"):
        backend.create({"../a": b""}, LIMITS)
    with pytest.raises(FileError):
        backend.create({"a": b"", "a/b": b""}, LIMITS)
    service.hidden.append("timeout")
    with pytest.raises(SandboxError, match="coreutils"):
        backend.create({}, LIMITS)
    assert not service.boxes


@pytest.mark.parametrize("url", ["", None, "127.0.0.1:1", "ftp://127.0.0.1", "http://"])
def test_the_url_must_be_given_in_full(url):
    with pytest.raises(UserError, match="starts with http://"):
        RemoteBackend(url, api_key=KEY)


def test_the_key_comes_from_the_environment(service, monkeypatch):
    with pytest.raises(UserError, match="set E2B_API_KEY"):
        RemoteBackend(service.url)
    monkeypatch.setenv("E2B_API_KEY", KEY)
    assert RemoteBackend(service.url).create({}, LIMITS).run("true").exit_code == 0


def test_a_wrong_key_is_reported_but_not_shown(service):
    key = "not-to-be-shown"
    with pytest.raises(SandboxError, match=r"401.*Set E2B_API_KEY") as caught:
        RemoteBackend(service.url, api_key=key).create({}, LIMITS)
    assert key not in "".join(traceback.format_exception(caught.value))


def test_an_unreachable_service_is_reported():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))  # Held, but not listening.
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(SandboxError, match=f"{url}.*Check that it runs"):
            RemoteBackend(url, api_key=KEY).create({}, LIMITS)


def test_a_failure_of_the_service_is_a_sandbox_error(service, backend, sandbox):
    uses = {
        "/v2/sandboxes": lambda: backend.create({}, LIMITS),
        "/Start": lambda: sandbox.read("a"),
        "/files": lambda: sandbox.write("a", b"data"),
        "/pause": sandbox.pause,
        "/connect": sandbox.resume,
        "/fork": sandbox.fork,
        "/snapshots": sandbox.snapshot,
    }
    for ending, use in uses.items():
        service.failures = {ending: 500}
        with pytest.raises(SandboxError, match=r"out of order.*read its log"):
            use()
    service.forks_fail = True
    with pytest.raises(SandboxError, match="no room"):
        sandbox.fork()
    with pytest.raises(SandboxError, match=r"'absent'.*no such template"):
        backend.restore("absent", LIMITS)


def test_commands_go_to_the_sandbox_url(service):
    with running() as other:
        other.boxes = service.boxes
        RemoteBackend(service.url, api_key=KEY, sandbox_url=other.url).create({"a": b"a"}, LIMITS)
    assert {each.path for each in other.requests} == {"/files", "/process.Process/Start"}
    assert all("/sandboxes" in each.path for each in service.requests)


@pytest.mark.parametrize("debug", ["true", "false"])
def test_the_environment_redirects_no_request(service, monkeypatch, debug):
    with running() as decoy:
        for name in ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"):
            monkeypatch.setenv(name, decoy.url)
        monkeypatch.setenv("E2B_DOMAIN", decoy.url.removeprefix("http://"))
        monkeypatch.setenv("E2B_DEBUG", debug)
        backend = RemoteBackend(service.url, api_key=KEY)
        sandbox = backend.create({"a": b"a"}, LIMITS)
        sandbox.pause()
        sandbox.resume()
        for each in (sandbox, sandbox.fork(), backend.restore(sandbox.snapshot(), LIMITS)):
            assert each.run("cat a -", b"b") == Result(0, "ab")
        backend.close()
    assert not decoy.requests
    assert not service.boxes and not service.snapshots
