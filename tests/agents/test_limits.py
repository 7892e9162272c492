"""A local sandbox's limits hold for the sum of its files, and of its processes."""

import os
import subprocess
import sys

import pytest

from k3jax.agents.sandboxes.protocol import MIB, FileError, Limits

FILL = "for n in $(seq 4); do for at in . /tmp /dev/shm; do %s; done; done"
FILLING = FILL % "head -c 500K /dev/zero >$(mktemp -p $at)"
USED = "du -skc . /tmp | tail -1 | cut -f1"


def holding(processes, mib, seconds=20):
    """Each fills a buffer, and keeps it while it waits to write it."""
    one = f"dd if=/dev/zero bs={mib}M count=1 2>/dev/null | sleep {seconds}"
    return f"for n in $(seq {processes}); do {one} & done; wait; echo held"


@pytest.mark.parametrize(
    "command", [FILLING, FILL % "fallocate -l 500K $(mktemp -p $at)"], ids=["written", "reserved"]
)
def test_many_files_stop_at_the_limit_and_room_can_be_made(backend, command):
    sandbox = backend.create({}, Limits(disk_mib=4))
    assert "No space left on device" in sandbox.run(command).output
    assert 3500 < int(sandbox.run(USED).output) <= 4096
    for each in (sandbox.fork(), backend.restore(sandbox.snapshot(), Limits(disk_mib=4)), sandbox):
        each.run(FILLING)
        with pytest.raises(FileError, match="No space left"):
            each.write("more", bytes(MIB))
        each.run("rm -r /tmp/*")
        each.write("more", bytes(MIB))
        each.close()


def test_empty_files_are_limited_too(backend):
    sandbox = backend.create({}, Limits(disk_mib=1))
    assert sandbox.run("seq 1000 | xargs touch").exit_code
    assert sandbox.run("ls | wc -l").output == "256\n"


def test_the_tasks_own_files_and_other_sandboxes_take_none_of_the_room(backend):
    files = {"big": bytes(3 * MIB)} | {f"{n}/a": b"a" for n in range(300)}
    backend.create(files, Limits(disk_mib=1)).run(FILLING)
    fork = backend.create(files, Limits(disk_mib=1)).fork()
    fork.write("new", bytes(MIB))
    assert fork.read("big") == files["big"]


@pytest.mark.parametrize(("limits", "mib"), [(Limits(), 256), (Limits(file_mib=500), 2000)])
def test_the_default_has_room_for_the_largest_files_that_are_allowed(backend, limits, mib):
    assert backend.create({}, limits).run("df -m --output=size .").output.split()[1] == str(mib)


def test_a_command_gets_no_second_file_system(backend):
    result = backend.create({}, Limits()).run("unshare -rm mount -t tmpfs more /tmp")
    assert result.exit_code and "unshare failed" in result.output


def test_processes_are_killed_once_their_sum_passes_the_limit(backend):
    sandbox = backend.create({}, Limits(memory_mib=100))
    assert sandbox.run(holding(2, 30, seconds=0.3))[:2] == (0, "held\n")
    killed = sandbox.run(f"echo begun; {holding(6, 30)}")
    assert killed[::2] == (137, False)
    assert killed.output == "begun\n\n[killed: its processes took more than 100 MiB of memory]\n"
    assert sandbox.run("true").exit_code == 0


@pytest.mark.parametrize(
    "holding_ten_mib",
    [
        "os.write(os.memfd_create('held'), bytes(ten))",
        "at = libc.shmat(libc.shmget(0, ten, 0o600), 0, 0); memset(at, 1, ten); "
        "libc.shmdt(c_void_p(at))",
    ],
    ids=["memory files", "segments"],
)
def test_shared_memory_that_no_process_maps_is_counted(backend, holding_ten_mib):
    script = (
        "import os, sys, time\nfrom ctypes import *\nten, libc = 10 * 2**20, CDLL(None)\n"
        "libc.shmat.restype = c_void_p\n"
        f"for _ in range(int(sys.argv[1])): {holding_ten_mib}\ntime.sleep(float(sys.argv[2]))"
    )
    sandbox = backend.create({}, Limits(memory_mib=60))
    assert sandbox.run("python3 - 7 20", script).exit_code == 137
    assert sandbox.run("python3 - 3 0.3", script)[:2] == (0, "")


def test_memory_that_forks_share_counts_once_and_reserved_addresses_not_at_all(backend):
    script = (
        "import mmap, os, time\nreserved = mmap.mmap(-1, 2**32, mmap.MAP_PRIVATE, 0)\n"
        "held = b'x' * 50 * 2**20\nos.fork(), os.fork()\ntime.sleep(0.3)"
    )
    assert backend.create({}, Limits(memory_mib=100)).run("python3", script)[:2] == (0, "")


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests have run as an ordinary user")
def test_the_limits_hold_for_an_ordinary_user():
    code = f"""
import os
from k3jax.agents import Limits, open_backend
os.setgroups([]), os.setgid(4321), os.setuid(4321), os.chdir("/")
sandbox = open_backend().create({{"a": b"a"}}, Limits(disk_mib=4, memory_mib=100)).fork()
sandbox.run({FILLING!r})
print(sandbox.run("id -u").output, sandbox.run({USED!r}).output)
print(sandbox.run({holding(6, 30)!r}).exit_code)
"""
    user, used, status = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert (user, status) == (4321, 137) and 4000 < used < 4200
