"""A run loses nothing to a failing bucket, a damaged file or a second writer."""

import json
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import k3jax
from k3jax.checkpoints import orbax_io
from k3jax.checkpoints.checksums import _both, checksums
from k3jax.errors import UserError
from k3jax.model.trees import on_devices
from tests.helpers import ROOT

VALUES = np.random.default_rng(0).normal(size=(8, 16, 24)).astype(np.float32)


def save(folder, *steps):
    trees = {"model": {"weight": jnp.asarray(VALUES)}}
    with orbax_io.Saver(folder, 2, trees) as saver:
        for step in steps:
            saver.save(step, trees)


def restore(folder, step, dtype="float32"):
    like = on_devices({"model": {"weight": jax.ShapeDtypeStruct(VALUES.shape, dtype)}})
    return orbax_io.restore(folder, step, like)["model"]["weight"]


def test_a_checksum_is_the_same_on_every_mesh_and_sees_any_one_change():
    want = checksums({"x": jnp.asarray(VALUES)})
    for layout in (jax.P("fsdp", "tensor"), jax.P(None, None, ("tensor", "fsdp"))):
        with jax.set_mesh(k3jax.make_mesh(fsdp=4, tensor=2)):
            assert checksums({"x": jax.device_put(VALUES, layout)}) == want
    rounded = checksums({"x": jnp.asarray(VALUES.astype(jnp.bfloat16))})
    assert rounded["x"] == [want["x"][1]] * 2
    changed = [VALUES[::-1], VALUES[:, ::-1], -VALUES]
    for bit in range(32):
        changed.append(VALUES.copy())
        changed[-1].view(np.uint32)[3, bit % 16, 5] ^= np.uint32(1 << bit)
    assert all(checksums({"x": jnp.asarray(x)})["x"][0] != want["x"][0] for x in changed)


def test_a_checksum_sends_only_its_sums_between_devices():
    with jax.set_mesh(k3jax.make_mesh(fsdp=8)):
        x = jax.ShapeDtypeStruct((4096, 4096), "float32", sharding=jax.P("fsdp"))
        compiled = _both.lower(x).compile()
    assert "all-gather" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes <= 3 * 4096 * 4096 * 4 // 8


@pytest.mark.parametrize("place", [0.1, 0.3, 0.5, 0.7, 0.9])
def test_one_flipped_bit_is_refused_and_the_earlier_checkpoint_named(tmp_path, place):
    save(tmp_path, 4, 8)
    largest = max((tmp_path / "8").rglob("d/*"), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[int(place * len(data))] ^= 4
    largest.write_bytes(data)
    with pytest.raises(UserError, match=f"damaged.*the one before, {tmp_path / '4'}"):
        restore(tmp_path, 8)
    np.testing.assert_array_equal(restore(tmp_path, 4), VALUES)
    np.testing.assert_array_equal(restore(tmp_path, 4, "bfloat16"), VALUES.astype(jnp.bfloat16))


def test_no_save_goes_below_the_latest_step(tmp_path):
    save(tmp_path, 6, 8)
    with pytest.raises(UserError, match="already has step 8"):
        save(tmp_path, 2, 4)
    assert orbax_io.whole_steps(tmp_path) == [6, 8]


def test_checkpoints_on_a_disk_that_is_not_mounted_are_not_taken_for_none(tmp_path):
    (tmp_path / "checkpoints").symlink_to(tmp_path / "unmounted")
    with pytest.raises(UserError, match="mount it"):
        orbax_io.latest_step(tmp_path / "checkpoints")


def test_a_saves_deadline_grows_with_its_size(tmp_path):
    like = jax.ShapeDtypeStruct((22, 10**12), "uint8")
    with orbax_io.Saver(tmp_path, 1, like) as saver:
        assert saver._checkpointer._manager._options.async_options.timeout_secs > 6 * 3600
    assert 6 * 3600 < orbax_io.deadline_seconds(22 * 10**12, processes=256) < 24 * 3600


def in_a_bucket(code):
    """Runs `code` where `objects` is the stand-in bucket's, and returns its standard error."""
    start = """
        import os, pytest, time
        from tests.training.bucket import bucket
        held = bucket()
        objects, environment = held.__enter__()
        os.environ.update(environment)
        from k3jax import locks
        from k3jax.checkpoints.run_folder import RunFolder
        from k3jax.errors import UserError
        from k3jax.files import as_path, new_folder
        locks.RENEW_SECONDS, locks.PATIENCE_SECONDS = 0.1, 2
        EVERY = range(10**4)
    """
    program = textwrap.dedent(start) + textwrap.dedent(code)
    options = {"cwd": ROOT, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-c", program], **options)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def test_a_buckets_failures_and_writers():
    said = in_a_bucket("""
        run = RunFolder("gs://bucket/run")
        assert not run.exists() and run.latest_step() is None
        (run.checkpoints / "8" / "commit_success.txt").write_bytes(b"")
        for status in (400, 403):  # Only "not found" means absent.
            objects.faults = dict.fromkeys(EVERY, status)
            path = run.checkpoints
            for look in (run.exists, run.latest_step, path.is_dir, path.is_file, path.exists):
                with pytest.raises((OSError, UserError)):
                    look()
        objects.faults = {}
        assert run.latest_step() == 8

        run = RunFolder("gs://bucket/other")
        with run.locked():
            with pytest.raises(UserError, match="Another trainer"):
                RunFolder("gs://bucket/other").locked().__enter__()
            run.log.write_text("so far")
            objects.faults = dict.fromkeys(EVERY, 400)
            assert not run.publish_logs()
            objects.faults = {}
        assert objects["other/train.log"][0] == b"so far" and "other/.lock" not in objects

        objects["other/.lock"] = (b"of a process that was killed", "999999")
        with pytest.raises(UserError, match="Another trainer"), run.locked():
            objects["other/.lock"] = (b"of one that took it over", "1000000")
            run.log.write_text("late")
        assert objects["other/train.log"][0] == b"so far"

        with new_folder("gs://bucket/export"), pytest.raises(UserError, match="Another process"):
            new_folder("gs://bucket/export").__enter__()
    """)
    assert "The logs could not be copied" in said


@pytest.mark.slow
@pytest.mark.parametrize("stride", [pytest.param(89, marks=pytest.mark.ci), 1])
def test_whichever_call_to_a_bucket_fails_a_run_goes_on_or_stops_whole(tmp_path, stride):
    seconds = 60_000 // stride
    command = [sys.executable, "-m", "tests.training.bucket_faults", tmp_path, str(stride)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=seconds)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-3000:]
    outcomes = json.loads(done.stdout.splitlines()[-1])
    assert outcomes["harm"] == [] and outcomes["stopped"] and outcomes["went on"]
