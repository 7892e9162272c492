"""`k3jax plan`, with the real TPU compiler."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from k3jax.cli.main import main
from k3jax.errors import UserError
from k3jax.parallel.chips import CHIPS
from k3jax.planning.topology import OFFLINE
from k3jax.training.fitting import needed_bytes
from tests.helpers import tpu_devices

pytest.importorskip("libtpu", reason="the TPU compiler is not installed")

# Opens no socket from Python, and lets libtpu load only once it has been told to ask nobody.
GUARDED = """
import os, sys

def guard(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), arguments
    if event == "import" and arguments[0] in ("jax", "libtpu"):
        assert os.environ.get("TPU_SKIP_MDS_QUERY") and os.environ.get("JAX_PLATFORMS") == "cpu"

sys.addaudithook(guard)
from k3jax.cli.main import main
sys.exit(main())
"""


def plan(*options):
    """As on a machine where nothing has been set up for it."""
    environment = {name: value for name, value in os.environ.items() if name not in OFFLINE}
    command = [sys.executable, "-c", GUARDED, "plan", *options]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def test_a_model_that_cannot_fit_is_told_so_at_once_with_what_to_change():
    done = plan("--config=k3", "--topology=v5p:4x4x8", "--config.mesh.data=2")
    assert done.returncode == 1
    assert "2,779,484,476,000 parameters" in done.stdout
    weights = float(done.stdout.partition("  weights")[2].split()[0])
    assert weights == pytest.approx(2.7795e12 * 4 / 64 / 2**30, rel=0.01)
    for advice in ("does not fit", "Set mesh.data=1 and mesh.fsdp=2", "devices or more", "offload"):
        assert advice in done.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--config=k3 --topology=v5p-2048", "as in v5p:8x8x16"),
        ("--config=k3 --topology=v6e:4x4x4", "as in v5p:8x8x16"),
        ("--config=k3 --topology=v5p:3x3x3", "knows no slice"),
        ("--config=k3 --topology=v5p:2x2x2", "does not fit the 8 tpu"),
        ("--config=tiny --topology=v6e:2x2 --config.data.batch_size=6", "a multiple of 4"),
        ("--config=tiny --topology=v6e:2x4 --config.mesh.tensor=8", "kda_heads is 4"),
        ("--config=tiny --topology=v6e:2x2 --slices=0", "at least 1"),
    ],
)
def test_bad_input_is_explained(capsys, options, message):
    assert main(["plan", *options.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("key", ["config", "config.init_from", "config.data.train"])
def test_no_bucket_is_opened(capsys, monkeypatch, key):
    monkeypatch.setattr("tensorstore.KvStore.open", None)
    monkeypatch.setattr("etils.epath.Path", None)
    assert main(["plan", "--config=tiny", "--topology=v6e:2x2", f"--{key}=gs://bucket/x"]) == 1
    assert "opens no bucket" in capsys.readouterr().err


@pytest.mark.parametrize("chip", ["v5e", "v5p", "v6e", "tpu7x"])
def test_the_compiler_agrees_on_each_chips_memory_and_its_complaint_is_understood(chip):
    sharding = jax.NamedSharding(jax.sharding.Mesh(tpu_devices(chip)[:1], ("x",)), jax.P())

    def compile_holding(share):
        shape = (int(share * CHIPS[chip].hbm_bytes / 4 / 2**22), 1024, 1024)
        arrays = [jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)] * 4
        jax.jit(lambda arrays: sum(x[5] for x in arrays)).lower(arrays).compile()

    compile_holding(0.99)
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        compile_holding(1.1)
    assert needed_bytes(str(caught.value)) == pytest.approx(1.1 * CHIPS[chip].hbm_bytes, rel=0.02)


def test_any_other_complaint_is_not_taken_for_a_full_memory():
    with pytest.raises(UserError, match="refused this step"):
        needed_bytes("RESOURCE_EXHAUSTED: Used 20.0M of 16.0M vmem")


@pytest.mark.slow
@pytest.mark.ci
def test_a_shallow_model_with_every_axis_in_use_compiles_for_two_slices():
    settings = {
        "model.layers": "KM",
        "model.remat": "offload",
        "optimizer.offload": "true",
        "data.batch_size": 64,
        "accumulation_steps": 4,
        "data.sequence_length": 1024,
        **{f"mesh.{axis}": 2 for axis in ("data", "fsdp", "expert", "context", "tensor")},
    }
    overrides = (f"--config.{key}={value}" for key, value in settings.items())
    done = plan("--config=small", "--topology=v6e:4x4", "--slices=2", "--json", *overrides)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["kernels"] == "KDA tpu, MLA tpu, experts tpu"
    assert result["memory"]["weights"] == pytest.approx(4 * result["parameters"] / 16, rel=0.05)
    assert result["host_memory"] > 0
    assert min(result["least_seconds"].values()) > 0

    def sizes(part, kind, axis):
        found = (c for c in result["collectives"] if c["part"] in part and c["kind"] == kind)
        return {c["bytes"] for c in found if c["axes"] == [axis]}

    # Two rows, each with half of the 6 heads, and half of the 1,024 tokens.
    assert max(sizes(["kda"], "all-to-all", "context")) == 6 * 128 * 256 * 4
    # The compiler pads a token's 384 channels to 512.
    tokens, experts = 2 * 512 * 4 * 512 * 2, 16 * 384 * 256 * 2
    assert sizes(["moe", "borrow"], "ragged-all-to-all", "expert") == {tokens, experts}
    # The gradients cross between the slices once, and not for each micro-batch.
    between = sum(c["bytes_sent"] for c in result["collectives"] if c["axes"] == ["slices"])
    assert between == pytest.approx(result["memory"]["weights"], rel=0.1)


def test_a_chip_alone_tries_its_slices_in_order_and_says_why_each_fails(capsys):
    with pytest.raises(SystemExit):
        main(["plan", "--config=k3_lora", "--topology=v5e", "--config.mesh.tensor=2"])
    lines = capsys.readouterr().err.splitlines()[1:]
    shapes = ["2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16"]
    assert [line.split()[0] for line in lines] == [f"v5e:{shape}:" for shape in shapes]
    assert "does not fit" in lines[4] and "must be a multiple of 256" in lines[5]


@pytest.mark.slow
def test_k3_with_lora_needs_32_v5p_chips_with_its_experts_packed():
    result = json.loads(plan("--config=k3_lora", "--topology=v5p", "--json").stdout)
    assert (result["topology"], result["fits"]) == ("v5p:2x4x4", True)
    assert result["memory"]["weights"] == pytest.approx(1.56e12 / 32, rel=0.01)


def test_a_server_compiles_with_its_kernels_and_copies_neither_experts_nor_pool():
    model = ["layers=KMM", "packed_experts=true", "experts=2048", "vocab_size=1024"]
    flags = ["--slots=1", "--prefill_chunk=48", *(f"--config.model.{x}" for x in model)]
    done = plan("--config=small", "--serve", "--topology=v6e", "--json", *flags)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["topology"], result["kernels"]) == ("v6e:2x2", "KDA tpu, MLA tpu, experts tpu")
    assert (result["mesh"]["expert"], result["mesh"]["tensor"]) == (2, 2)
    memory = result["memory"]
    assert memory["working space"] < memory["weights"] / 8
    assert result["cache_tokens"] == pytest.approx(2**20, rel=0.01)  # All that one slot can use.
    # Two MLA layers, with a token's latent in whole registers of bfloat16, and none held twice.
    assert result["cache_tokens"] * 2 * 384 * 2 == 4 * memory["pool"]


def test_a_server_that_cannot_fit_is_told_so_at_once():
    done = plan("--config=k3", "--serve", "--topology=v5p:2x2x2")
    assert (
        done.returncode == 1 and "It does not fit" in done.stdout and "larger slice" in done.stdout
    )
