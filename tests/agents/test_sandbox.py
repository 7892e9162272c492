"""Real bubblewrap sandboxes."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from k3jax.agents.sandboxes.local import LocalBackend
from k3jax.agents.sandboxes.protocol import FileError, Limits, SandboxError
from tests.training.workspace import wait_until


@pytest.fixture
def sandbox(backend):
    return backend.create({"a/b.txt": b"one\n", "run.sh": b"#!/bin/sh\necho ran\n"}, Limits())


@pytest.fixture
def outside():
    """A file of the host's that every user may write, so that only the sandbox protects it."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o777)
        file = Path(folder, "private")
        file.write_text("the host's")
        file.chmod(0o666)
        yield file


def processes_with(word):
    def holds(path):
        try:
            return word.encode() in path.read_bytes()
        except OSError:
            return False

    return [path for path in Path("/proc").glob("[0-9]*/cmdline") if holds(path)]


def status_of(process):
    try:
        return (process / "status").read_text()
    except OSError:
        return ""


def is_our_child(process, parent=None):
    return f"\nPPid:\t{parent or os.getpid()}\n" in status_of(process)


def is_running(process):
    return "VmRSS" in status_of(process)


def test_commands_see_the_files_and_keep_their_changes(sandbox):
    assert sandbox.run("cat a/b.txt; ./run.sh; echo x >&2; exit 3")[:2] == (3, "one\nran\nx\n")
    sandbox.run("cat > c; echo kept > /tmp/d", stdin=b"\0\xff")
    assert sandbox.read("c") == b"\0\xff"
    assert sandbox.run("awk 1 /tmp/d; cat c").output == "kept\n\0\ufffd"


def test_a_command_has_its_streams_a_name_and_a_localhost(sandbox):
    command = "cat /dev/stdin >/dev/stderr; whoami; getent hosts localhost | cut -d' ' -f1"
    assert sandbox.run(command, b"in\n").output == "in\nagent\n127.0.0.1\n"


@pytest.mark.parametrize("path", ["new/deep/file", "-", "-n", "a b'c\"$(x)\n", "日本語", "a/../c"])
def test_any_name_is_written_and_read_back(sandbox, path):
    data = bytes(range(256)) * 1000
    sandbox.write(path, data)
    assert sandbox.read(path) == data


@pytest.mark.parametrize("path", ["a", "pipe", "loop", "/dev/zero", "a\0b", "", "a/b.txt/c"])
def test_what_is_no_plain_file_is_refused_without_hanging(sandbox, path):
    sandbox.run("mkfifo pipe; ln -s loop loop")
    with pytest.raises(FileError):
        sandbox.read(path)
    with pytest.raises(FileError):
        sandbox.write(path, b"x")


def test_no_link_or_path_leads_to_the_host(sandbox, outside):
    sandbox.run(f"ln -s {outside} file; ln -s {outside.parent} folder; ln -s / root")
    up = "../" * 20 + str(outside)
    for each in (sandbox, sandbox.fork()):
        for path in ("file", "folder/private", f"root{outside}", str(outside), up):
            with pytest.raises(FileError):
                each.read(path)
            with pytest.raises(FileError):
                each.write(path, b"the model's")
        assert "the host's" not in each.run(f"cat file folder/* {outside} 2>/dev/null").output
        each.close()
    assert [x.read_text() for x in outside.parent.iterdir()] == ["the host's"]


@pytest.mark.parametrize("name", ["../x", "/x", "a/../../x", ""])
def test_an_initial_file_cannot_lie_outside(backend, name):
    with pytest.raises(ValueError, match="inside the workspace"):
        backend.create({name: b""}, Limits())


def test_the_hosts_environment_processes_and_folders_are_out_of_sight(sandbox, monkeypatch):
    monkeypatch.setenv("A_SECRET", "swordfish")
    seen = sandbox.run("env; cat /proc/*/environ").output
    assert "PATH=" in seen and "swordfish" not in seen
    assert len(sandbox.run("ls -d /proc/[0-9]*").output.split()) <= 3
    assert not {"home", "root", "var"} & set(sandbox.run("ls /").output.split())
    for kind in ("ipc", "net", "pid", "uts", "user", "mnt"):
        own = f"/proc/self/ns/{kind}"
        assert sandbox.run(f"readlink {own}").output.strip() not in ("", os.readlink(own))
    for folder in ("/", "/usr", "/dev", "/etc"):
        assert sandbox.run(f"touch {folder}/x").exit_code


def test_a_server_on_the_host_cannot_be_reached(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        socket.create_connection(("127.0.0.1", port)).close()
        assert "refused" in sandbox.run(f"echo > /dev/tcp/127.0.0.1/{port}").output
    assert sandbox.run("tail -n +3 /proc/net/dev | cut -d: -f1").output.split()[0] == "lo"


def test_nothing_outlives_its_command_or_its_time(backend):
    sandbox = backend.create({}, Limits(seconds=2))
    word = f"86399.{os.getpid()}"
    assert sandbox.run(f"setsid sleep {word} & echo left")[:3] == (0, "left\n", False)
    late = sandbox.run(
        f"trap '' TERM; setsid sleep {word} & echo begun; exec >&- 2>&-; sleep {word}"
    )
    assert late.timed_out and late.exit_code and late.output == "begun\n"
    assert sandbox.run("sleep 0.3").exit_code == 0  # The kernel takes a moment to reap them.
    assert not processes_with(word)


def test_memory_is_limited_and_the_limit_cannot_be_raised(backend):
    command = "ulimit -d unlimited; python3 -c 'bytearray(300 * 2**20)'"
    assert backend.create({}, Limits(memory_mib=1000)).run(command).exit_code == 0
    assert "MemoryError" in backend.create({}, Limits(memory_mib=200)).run(command).output


def test_processes_are_limited(backend):
    script = (
        b"import os, time\ncount = 1\ntry:\n    while count < 40:\n"
        b"        if not os.fork():\n            time.sleep(20)\n        count += 1\n"
        b"except OSError:\n    print(count)\n"
    )
    assert 8 <= int(backend.create({}, Limits(processes=10)).run("python3", script).output) <= 10


def test_files_are_limited(backend):
    sandbox = backend.create({}, Limits(file_mib=1))
    assert sandbox.run("head -c 3M /dev/zero > big").exit_code
    assert len(sandbox.read("big")) == 2**20
    with pytest.raises(FileError, match="larger"):
        sandbox.write("big", bytes(2**20 + 1))


def test_output_is_limited_to_its_start_and_its_end(backend):
    sandbox = backend.create({}, Limits(output_bytes=100))
    result = sandbox.run("seq 1000000")
    assert result.truncated and len(result.output) < 140
    assert result.output.startswith("1\n2\n") and result.output.endswith("999999\n1000000\n")
    assert sandbox.run("printf %0100d 0") == (0, "0" * 100, False, False)


@pytest.mark.parametrize(
    "command", ["echo \0", "#" * 200_000, "if", "kill -9 0", "--help"], ids=range(5)
)
def test_a_bad_command_only_fails(sandbox, command):
    assert sandbox.run(command).exit_code
    assert sandbox.run("true").exit_code == 0


def test_a_paused_sandbox_runs_nothing_and_resumes_as_it_was(sandbox):
    sandbox.pause()
    with pytest.raises(SandboxError, match="paused"):
        sandbox.run("echo two > a/b.txt")
    sandbox.resume()
    assert sandbox.read("a/b.txt") == b"one\n"


def test_forks_and_snapshots_are_exact_and_apart(backend, sandbox):
    sandbox.run("mkdir locked; echo x > locked/x; chmod 0 locked; ln -s a/b.txt link; mkfifo pipe")
    listing = "stat -c '%N %a %F %Y' * a/*"
    before, fork, snapshot = sandbox.run(listing), sandbox.fork(), sandbox.snapshot()
    assert fork.run(listing) == before
    fork.write("link", b"fork\n")
    assert sandbox.read("a/b.txt") == b"one\n"
    sandbox.run("echo later >> a/b.txt")
    sandbox.close()
    for _ in range(2):
        restored = backend.restore(snapshot, Limits())
        assert restored.run("cat link; rm link").output == "one\n"
    assert fork.run("cat a/b.txt; chmod 700 locked; cat locked/x").output == "fork\nx\n"


def test_closing_frees_a_sandbox_however_it_was_left_and_then_the_backend():
    before = set(processes_with("cat"))
    backend = LocalBackend()
    (holder,) = (x.parent for x in set(processes_with("cat")) - before if is_our_child(x.parent))
    mounts = (holder / "mounts").read_text()
    sandbox = backend.create({}, Limits())
    sandbox.run("mkdir -p a/b; chmod 0 a/b a")
    sandbox.run("python3 -c \"import os\nfor _ in range(1100): os.mkdir('d'); os.chdir('d')\"")
    assert (holder / "mounts").read_text() != mounts
    sandbox.close()
    assert (holder / "mounts").read_text() == mounts
    left = backend.create({}, Limits())
    backend.close()
    assert not holder.exists()
    with pytest.raises(SandboxError, match="closed"):
        left.run("true")


def test_a_killed_process_leaves_no_command_and_no_files(outside):
    word = f"86398.{os.getpid()}"
    code = (
        "import os; from k3jax.agents import Limits, open_backend\n"
        "open_backend().create({'a': b'a'}, Limits(seconds=600)).run('sleep ' + os.environ['WORD'])"
    )
    variables = os.environ | {"TMPDIR": str(outside.parent), "WORD": word}
    with subprocess.Popen([sys.executable, "-c", code], env=variables) as process:
        wait_until(lambda: processes_with(f"sleep\0{word}"), process)
        started = [x.parent for x in processes_with("") if is_our_child(x.parent, process.pid)]
        process.kill()
    for _ in range(600):
        if not (left := processes_with(word) or [x for x in started if is_running(x)]):
            break
        time.sleep(0.1)
    assert len(started) == 2 and not left and list(outside.parent.iterdir()) == [outside]


def test_without_a_working_bubblewrap_nothing_runs(monkeypatch, outside):
    path = os.environ["PATH"]
    monkeypatch.setenv("PATH", str(outside.parent))
    with pytest.raises(SandboxError, match="apt-get install bubblewrap"):
        LocalBackend()
    broken = outside.with_name("bwrap")
    broken.write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1\n")
    broken.chmod(0o755)
    monkeypatch.setenv("PATH", f"{outside.parent}:{path}")
    with pytest.raises(SandboxError, match=r"No permissions.*user namespaces"):
        LocalBackend()
