"""Where a checkpoint comes from, and how much of it is read."""

import os
import subprocess
import sys
import types

import jax
import pytest

import k3jax
from benchmarks.checkpoints import write_release
from benchmarks.loading import map_release
from k3jax.checkpoints import hf_reading
from k3jax.checkpoints.hf_names import places_of
from k3jax.checkpoints.hf_tensors import Tensors
from k3jax.checkpoints.shard_files import Files
from k3jax.model.accounting import abstract_model
from k3jax.model.trees import named_leaves, on_devices
from k3jax.training.presets import freeze
from tests.helpers import GOLDEN, assert_trees_close
from tests.training.bucket import bucket

PACKED = GOLDEN / "k3-mxfp4"


def test_all_of_k3_is_mapped_and_takes_the_releases_bytes(tmp_path):
    count, size = write_release(tmp_path, freeze("k3").model, hollow=True)
    assert (count, size) == (497_220, 1_560_860_324_864)  # As in the released index.
    assert abs(map_release(tmp_path) / size - 1) < 0.01


@pytest.mark.parametrize(
    ("name", "packed", "by_rows", "sizes"),
    [
        ("k3-mxfp4", True, True, {"fsdp": 2, "expert": 2, "context": 2}),
        ("k3-mxfp4", False, True, {"fsdp": 4, "tensor": 2}),
        ("k3-mxfp4", False, False, {"data": 2, "expert": 2, "tensor": 2}),
        ("kimi-linear", False, False, {"fsdp": 8}),
    ],
)
def test_every_layout_reads_the_same_weights(name, packed, by_rows, sizes, monkeypatch):
    whole = k3jax.load(GOLDEN / name, packed=packed)
    monkeypatch.setattr(hf_reading, "BLOCK_VALUES", 1000)
    with jax.set_mesh(k3jax.make_mesh(**sizes)):
        target = on_devices(abstract_model(whole.config, "bfloat16"))
        model = hf_reading.read_weights(Tensors(Files(GOLDEN / name)), target, by_rows)
    assert_trees_close(model, whole, 0)
    for got, want in zip(jax.tree.leaves(model), jax.tree.leaves(target), strict=True):
        assert got.dtype == want.dtype and got.sharding.is_equivalent_to(want.sharding, got.ndim)


def test_a_host_with_one_device_in_eight_reads_an_eighth_of_the_large_weights(monkeypatch):
    tensors, read = Tensors(Files(PACKED)), []
    config = k3jax.load(PACKED).config
    monkeypatch.setattr(Files, "read", lambda _, file, a, b: read.append(b - a) or bytes(b - a))
    with jax.set_mesh(k3jax.make_mesh(fsdp=4, expert=2)):
        target = on_devices(abstract_model(config, "bfloat16"))
    large = {k: x for k, x in named_leaves(target).items() if x.size >= 2048 and "taps" not in k}
    for path, leaf in large.items():
        place = places_of(target)[path]
        sharding = hf_reading._row_sharding(leaf, place)
        own = dict([*sharding.devices_indices_map(leaf.shape).items()][5:6])
        host = types.SimpleNamespace(
            shard_shape=sharding.shard_shape, addressable_devices_indices_map=lambda _, x=own: x
        )
        for block in hf_reading._blocks(place, hf_reading._own_buffers(leaf, host)):
            hf_reading._copy(tensors, *block)
    assert sum(read) == pytest.approx(
        sum(x.size * x.dtype.itemsize for x in large.values()) / 8, 0.02
    )


@pytest.mark.slow
def test_a_model_goes_to_a_bucket_and_comes_back(tmp_path):
    script = f"""
import k3jax
k3jax.save(k3jax.load({str(PACKED)!r}), "gs://bucket/model")
k3jax.save(k3jax.load("gs://bucket/model"), {str(tmp_path)!r})
"""
    with bucket() as (objects, environment):
        subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | environment)
    assert max(objects, key=lambda name: int(objects[name][1])) == "model/config.json"
    assert_trees_close(k3jax.load(tmp_path), k3jax.load(PACKED), 0)
