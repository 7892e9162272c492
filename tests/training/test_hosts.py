"""Jobs of several real processes, which talk over loopback."""

import json
import shutil
import signal
import sys

import jax.numpy as jnp
import pytest

import k3jax
from benchmarks.serving.routers import free_port
from k3jax.cli.main import main
from tests.helpers import GOLDEN, assert_trees_close, bits, tensors_in
from tests.training.bucket import bucket
from tests.training.workspace import Workspace, finish, records, wait_until

pytestmark = pytest.mark.slow

STEPS = "--config.steps=24"
MESH = ("--config.mesh.expert=2", "--config.mesh.context=2", "--config.optimizer.offload=true")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("hosts"))


@pytest.fixture
def launch(workspace):
    """Starts two processes of two devices, by flags or as Slurm would. None outlives its test."""
    started = []

    def start(name, *options, slurm=False, second=(), **environment):
        address = f"127.0.0.1:{free_port()}"
        for rank in range(2):
            flags = [
                f"--coordinator_address={address}",
                "--num_processes=2",
                f"--process_id={rank}",
            ]
            variables = {"JAX_NUM_CPU_DEVICES": "2"}
            variables |= environment
            if slurm:
                flags, variables = (
                    [],
                    variables
                    | {
                        "SLURM_JOB_ID": "1",
                        "SLURM_STEP_NODELIST": "localhost",
                        "SLURM_NTASKS": "2",
                        "SLURM_PROCID": str(rank),
                        "SLURM_LOCALID": str(rank),
                        "JAX_COORDINATOR_PORT": address.partition(":")[2],
                        "JAX_COORDINATOR_BIND_ADDRESS": address,
                    },
                )
            own = second if rank else ()
            started.append(workspace.train(name, STEPS, *flags, *options, *own, **variables))
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.ci
def test_a_job_outlives_a_signal_and_a_death_and_ends_on_one_process_as_if_unbroken(
    workspace, launch
):
    run = workspace.path / "pair"
    first, second = launch("pair", *MESH, "--config.checkpoint.every=0", slurm=True)
    wait_until(lambda: len(records(run)) >= 3, first)
    second.terminate()
    output = finish(first, 143)
    assert "Step" not in finish(second, 143)
    assert "4 x cpu, in 2 process(es), as expert=2, context=2" in output
    stopped = len(records(run))
    assert [path.name for path in (run / "checkpoints").iterdir()] == [str(stopped)]

    first, second = launch("pair", *MESH)
    wait_until(lambda: len(records(run)) >= stopped + 6, first)
    second.kill()
    assert second.wait() == -signal.SIGKILL
    output, _ = first.communicate(timeout=200)
    assert first.returncode not in (0, 143), output
    assert f"Resuming from step {stopped}." in output
    assert len(records(run)) < 24

    finish(workspace.train("pair", STEPS))
    finish(workspace.train("alone", STEPS))
    alone = workspace.path / "alone"
    assert_trees_close(records(run), records(alone), 1e-3)
    assert_trees_close(k3jax.load(run, jnp.float32), k3jax.load(alone, jnp.float32), 1e-2)


@pytest.mark.parametrize(
    ("options", "second", "message"),
    [
        (["--config.data.train=nowhere.txt"], [], "No file matches"),
        pytest.param([], ["--workdir=elsewhere"], "a disk that all share", marks=pytest.mark.ci),
        ([], ["--config=missing.py"], "neither a file nor a preset"),
        ([], ["--config.seed=1"], "The processes differ"),
    ],
)
def test_one_processs_bad_input_ends_all_in_a_sentence(workspace, launch, options, second, message):
    shutil.rmtree(workspace.path / "bad", ignore_errors=True)
    for process in launch("bad", *options, second=second):
        assert message in finish(process, 1).splitlines()[-1]


def test_a_run_in_a_bucket_resumes_from_its_last_whole_checkpoint_and_loads(workspace, launch):
    run = "gs://bucket/run"
    with bucket() as (objects, environment):
        for process in launch(run, "--config.mesh.fsdp=4", **environment):
            finish(process)
        before = objects["run/metrics.jsonl"][0].splitlines()
        del objects["run/checkpoints/24/commit_success.txt"]  # As if it had died while saving.
        program = (sys.executable, "-m", "k3jax")
        finish(
            workspace.start(
                *program, "train", f"--config={run}", "--config.mesh.fsdp=1", **environment
            )
        )
        output = finish(workspace.start(*program, "generate", run, "--prompt=Hark", **environment))
    assert "Hark" in output
    after = objects["run/metrics.jsonl"][0].splitlines()
    assert after[:20] == before[:20]
    assert [json.loads(line)["loss"] for line in after] == pytest.approx(
        [json.loads(line)["loss"] for line in before], rel=1e-4
    )
    log = objects["run/train.log"][0].decode()
    assert "in 2 process(es)" in log
    assert "Resuming from step 20." in log
    assert "run/checkpoints/24/commit_success.txt" in objects
    assert any(name.startswith("run/tensorboard/") for name in objects)


def test_a_process_that_freezes_ends_the_job_by_its_missing_heartbeat(workspace, launch):
    first, second = launch("frozen", "--config.steps=10000", "--config.checkpoint.every=0")
    wait_until(lambda: records(workspace.path / "frozen"), first)
    second.send_signal(signal.SIGSTOP)
    output, _ = first.communicate(timeout=300)
    assert first.returncode not in (0, 143)
    assert "heartbeat" in output or "The job has failed" in output


def test_data_that_one_process_cannot_read_ends_all_with_its_message(workspace, launch):
    main(["prepare", str(workspace.path / "train.jsonl"), f"--output={workspace.path}/store"])
    shutil.copytree(workspace.path / "store", workspace.path / "damaged")
    (workspace.path / "damaged" / "tokens" / "c" / "0").write_bytes(b"cut short")
    pair = launch("unread", "--config.data.train=store", second=["--config.data.train=damaged"])
    for process in pair:
        assert "cannot be used" in finish(process, 1).splitlines()[-1]


def test_two_processes_export_a_model_that_neither_holds_whole(workspace):
    address, source = f"127.0.0.1:{free_port()}", GOLDEN / "k3-mxfp4"
    command = (
        sys.executable,
        "-m",
        "k3jax",
        "export",
        source,
        "exported",
        "--mesh=fsdp=2,expert=2",
    )
    hosts = (f"--coordinator_address={address}", "--num_processes=2")
    variables = {"JAX_NUM_CPU_DEVICES": "2"}
    pair = [workspace.start(*command, *hosts, f"--process_id={i}", **variables) for i in range(2)]
    try:
        assert ["with MXFP4 experts" in finish(process) for process in pair] == [True, False]
    finally:
        for process in pair:
            process.kill()
    assert bits(tensors_in(workspace.path / "exported")) == bits(tensors_in(source))
