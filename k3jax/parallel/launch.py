"""Starts `jax.distributed`, where the job has several processes."""

import os
from collections.abc import Mapping
from pathlib import Path

import jax

from k3jax.errors import UserError, require

HEARTBEAT_SECONDS = 60  # A process that is silent for this long ends the job on all the others.
PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = 0x1AE0  # Its network cards have this vendor id too.
_TPUS = (0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76, 0x7C, 0x83)


def _has_tpu() -> bool:
    ids = (
        [int((device / name).read_text(), 16) for name in ("vendor", "device")]
        for device in PCI_DEVICES.glob("*")
    )
    return any(vendor == _GOOGLE and device in _TPUS for vendor, device in ids)


def detect_cluster(environment: Mapping[str, str]) -> str | None:
    """JAX's name for the cluster that launched this process, or None on a plain machine.

    JAX's own detection asks a cloud metadata server wherever libtpu is installed. This asks nobody.
    """
    get = environment.get
    tasks = get("SLURM_STEP_NUM_TASKS") or get("SLURM_NTASKS") or "1"
    if get("SLURM_STEP_NODELIST") and int(tasks) > 1:
        return "slurm"
    if "tpu" not in (get("JAX_PLATFORMS") or "tpu") or not _has_tpu():
        return None
    workers = get("TPU_PROCESS_ADDRESSES") or get("TPU_WORKER_HOSTNAMES")
    if workers or get("TPU_PROCESS_ADDRESSES_PATH"):
        several = not workers or "," in workers or int(get("MEGASCALE_NUM_SLICES") or 1) > 1
        return "gketpu" if several else None
    return None if get("TPU_SKIP_MDS_QUERY") else "gcetpu"


def connect_hosts(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
) -> None:
    """Joins this process to the others of its job. Call it before anything uses a device.

    Cloud TPU VMs, TPUs on GKE and Slurm need no arguments, and on a plain machine it then does
    nothing. Elsewhere, give all three.

    Args:
        coordinator_address: HOST:PORT of process 0, which listens there.
        num_processes: How many there are.
        process_id: This one's number, from 0.
    """
    given = (coordinator_address, num_processes, process_id)
    cluster = detect_cluster(os.environ) if given == (None, None, None) else "deactivate"
    if cluster is None or jax.distributed.is_initialized():
        return
    only_here = False
    if cluster == "deactivate":
        if coordinator_address is None or num_processes is None or process_id is None:
            raise UserError("Give all of --coordinator_address, --num_processes and --process_id.")
        host, _, port = coordinator_address.rpartition(":")
        require(
            host and port.isdecimal() and 0 < int(port) < 2**16,
            f"--coordinator_address must be HOST:PORT, not {coordinator_address}.",
        )
        require(
            0 <= process_id < num_processes,
            f"--process_id must be at least 0 and below --num_processes={num_processes}, not "
            f"{process_id}.",
        )
        only_here = host in ("localhost", "127.0.0.1", "[::1]")
    # That service would take SIGTERM for itself, on which the trainer saves and exits.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        *given,
        cluster_detection_method=cluster,
        coordinator_bind_address=coordinator_address if only_here else None,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
    )
