"""The tests run on eight simulated CPU devices, and compile for TPUs that are not there."""

import atexit
import gc
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from k3jax.agents.mcp_servers import McpServers
from k3jax.agents.sandboxes.local import LocalBackend
from k3jax.planning.topology import OFFLINE
from tests.training.bucket import clients_of

# Before JAX loads. Without TPU_SKIP_MDS_QUERY, libtpu asks a cloud metadata server who it is.
os.environ.update(OFFLINE)
# No test can reach a real bucket, or ask for credentials, by mistake. Nothing listens on port 0.
os.environ.update(clients_of("127.0.0.1:0"))
os.environ.update(HF_ENDPOINT="http://127.0.0.1:0", HF_HUB_DISABLE_IMPLICIT_TOKEN="1")

# Nor does one write compiled programs to the user's home.
os.environ.update(XDG_CACHE_HOME=tempfile.mkdtemp())

# Nearly all the tests' time is compiling, so their processes share programs, and keep them for the
# next run.
os.environ.update(
    JAX_COMPILATION_CACHE_DIR=str(Path(__file__).parent.parent / ".tools" / "compiled"),
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
)

# The tests start many processes, and with no bytecode each takes three times as long to import.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import jax

jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(50_000, 20, 100)  # Tracing makes many objects, and few of them are garbage.
atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Compiled programs hold memory mappings, and Linux allows a process only 65,530."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 20_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True, scope="session")
def one_device_unless_a_run_asks_for_a_mesh():
    """Eight replicas on two cores would do the optimiser's work eight times."""
    from k3jax.parallel.mesh import MeshConfig, make_mesh

    def chosen(**sizes):
        return make_mesh(
            jax.devices()[:1] if MeshConfig(**sizes) == MeshConfig() else None, **sizes
        )

    with pytest.MonkeyPatch.context() as patch:
        for module in ("k3jax.training.setup", "k3jax.rl.run"):
            patch.setattr(f"{module}.make_mesh", chosen)
        yield


@pytest.fixture
def outside_data():
    """Files that belong to others, and so are not in the repository."""
    if not os.environ.get("K3JAX_TEST_DATA"):
        pytest.skip("K3JAX_TEST_DATA is not set; see docs/contributing.md")
    return Path(os.environ["K3JAX_TEST_DATA"])


@pytest.fixture(scope="module")
def backend():
    """Real sandboxes."""
    if sys.platform != "linux":
        pytest.skip("bubblewrap needs Linux")
    backend = LocalBackend()
    yield backend
    backend.close()


@pytest.fixture
def mcp(tmp_path):
    entry = {"command": sys.executable, "args": [f"{Path(__file__).parent}/agents/mcp_server.py"]}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"sums": entry}}))
    with McpServers(tmp_path / "mcp.json") as servers:
        yield servers
