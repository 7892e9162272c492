"""When a process joins others, and which rows it then reads. Nothing here opens a connection."""

import socket

import jax
import numpy as np
import pytest

import k3jax
from k3jax.errors import UserError
from k3jax.parallel import launch
from k3jax.parallel.rows import from_own_rows, own_rows

SLURM = {"SLURM_STEP_NODELIST": "node[1-2]", "SLURM_NTASKS": "2"}
TPU, NETWORK_CARD = "0x0062", "0x0042"


@pytest.mark.parametrize(
    ("card", "environment", "cluster"),
    [
        (NETWORK_CARD, {}, None),
        (NETWORK_CARD, {"TPU_WORKER_HOSTNAMES": "a,b", "KUBERNETES_SERVICE_HOST": "a"}, None),
        (NETWORK_CARD, SLURM, "slurm"),
        (NETWORK_CARD, SLURM | {"SLURM_STEP_NUM_TASKS": "1"}, None),  # A shell in an allocation.
        (NETWORK_CARD, {"SLURM_NTASKS": "2"}, None),  # A batch script, before srun.
        (TPU, {}, "gcetpu"),
        (TPU, {"JAX_PLATFORMS": "cpu"}, None),
        (TPU, {"TPU_SKIP_MDS_QUERY": "1"}, None),
        (TPU, {"TPU_WORKER_HOSTNAMES": "localhost"}, None),  # A notebook.
        (TPU, {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_SKIP_MDS_QUERY": "1"}, "gketpu"),
        (TPU, {"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, "gketpu"),
        (TPU, {"TPU_PROCESS_ADDRESSES": "a:1,b:1", "JAX_PLATFORMS": "tpu,cpu"}, "gketpu"),
    ],
)
def test_a_cluster_is_known_by_its_hardware_and_environment(
    tmp_path, monkeypatch, card, environment, cluster
):
    (tmp_path / "card").mkdir()
    (tmp_path / "card" / "vendor").write_text("0x1ae0\n")
    (tmp_path / "card" / "device").write_text(f"{card}\n")
    monkeypatch.setattr(launch, "PCI_DEVICES", tmp_path)
    assert launch.detect_cluster(environment) == cluster


@pytest.fixture
def offline(monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError("It tried to reach another machine.")

    monkeypatch.setattr(jax.distributed, "initialize", refuse)
    monkeypatch.setattr(socket, "socket", refuse)


def test_a_plain_machine_stays_alone(offline):
    k3jax.connect_hosts()
    assert not jax.distributed.is_initialized()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("127.0.0.1:1", 2), "Give all of"),
        (("127.0.0.1", 2, 0), "must be HOST:PORT"),
        (("127.0.0.1:1", 2, 2), "below --num_processes=2"),
    ],
)
def test_bad_flags_are_refused_before_any_waiting(offline, arguments, message):
    with pytest.raises(UserError, match=message):
        k3jax.connect_hosts(*arguments)


def test_a_process_needs_only_the_rows_of_its_devices(monkeypatch):
    mesh = k3jax.make_mesh(fsdp=4, context=2)
    sharding = jax.NamedSharding(mesh, jax.P(None, "fsdp", "context"))
    layout = jax.ShapeDtypeStruct((2, 8, 6), np.int32, sharding=sharding)
    rows = np.arange(16 * 5, dtype=np.int32).reshape(16, 5)
    whole = from_own_rows({"ids": rows}, layout)["ids"]
    np.testing.assert_array_equal(whole, np.pad(rows, [(0, 0), (0, 1)]).reshape(2, 8, 6))

    mine = {
        device: sharding.devices_indices_map(layout.shape)[device]
        for device in mesh.devices.flat[2:4]
    }
    monkeypatch.setattr(jax.NamedSharding, "addressable_devices_indices_map", lambda *_: mine)
    assert own_rows(layout) == [2, 3, 10, 11]
