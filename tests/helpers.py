"""What several test files use."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from safetensors.numpy import load_file

import k3jax
from k3jax.checking.whole_model import seeded_model
from k3jax.checkpoints.hf_names import place_of
from k3jax.model.trees import named_leaves
from pallas_kernels.hopper import lacks_interpreter

ROOT = Path(__file__).parent.parent
GOLDEN = ROOT / "tests" / "golden"
TOPOLOGIES = {"v5e": "v5e:2x2", "v5p": "v5p:2x2x1", "v6e": "v6e:2x2", "tpu7x": "tpu7x:2x2x1"}
OLD_TOPOLOGIES = {"v3": "v3:2x2", "v4": "v4:2x2x1"}  # Too little VMEM for our kernels.
TOY = {
    "vocab_size": 64,
    "width": 32,
    "layers": "KMK",
    "kda_heads": 2,
    "kda_head_size": 16,
    "mla_heads": 2,
    "query_rank": 16,
    "kv_rank": 16,
    "key_size": 8,
    "shared_key_size": 4,
    "value_size": 8,
    "dense_hidden": 48,
    "experts": 4,
    "expert_hidden": 24,
    "expert_width": 16,
}
needs_mosaic_interpreter = pytest.mark.skipif(
    bool(lacks_interpreter()), reason=lacks_interpreter() or ""
)


def tpu_devices(chip):
    """Devices that can be compiled for, but not run on."""
    pytest.importorskip("libtpu", reason="the TPU compiler is not installed")
    return topologies.get_topology_desc((TOPOLOGIES | OLD_TOPOLOGIES)[chip], "tpu").devices


@functools.cache
def golden(name):
    """A float32 model, and what Moonshot's code computes with it."""
    model = k3jax.load(GOLDEN / name, jnp.float32, packed=False)
    return model, load_file(GOLDEN / name / "expected.safetensors")


def as_weight(place, tensor):
    if place.part:
        size, stride, offset = place.part
        tensor = tensor.reshape(-1, stride, tensor.shape[-1])[:, offset : offset + size]
    return tensor.reshape(place.shape[::-1]).T if place.transposed else tensor.reshape(place.shape)


def assert_golden_gradients(grads, expected, prefix="grad."):
    """Every stored gradient under this prefix is compared with the model's. Returns the others."""
    wanted = {
        key.removeprefix(prefix).removeprefix("language_model."): x
        for key, x in expected.items()
        if key.startswith(prefix)
    }
    compared, others = set(), {}
    for path, grad in named_leaves(jax.device_get(grads)).items():
        place = place_of(path, grad.shape, grads.config)
        for index, tensor in np.ndenumerate(place.names):
            if tensor in wanted:
                assert relative_error(grad[index], as_weight(place, wanted[tensor])) <= 2e-3, tensor
                compared.add(tensor)
            else:
                others[tensor] = grad[index]
    assert compared == set(wanted) != set()
    return others


def tensors_in(folder):
    """As the safetensors library reads them."""
    files = folder.glob("model*.safetensors")
    return {name: x for file in files for name, x in load_file(file).items()}


def bits(tensors):
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in tensors.items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def toy_model(**changes):
    return seeded_model(k3jax.ModelConfig(**TOY | changes))


def toy_batch(rows=8, length=24, vocabulary=64, seed=0):
    """Packed rows, with more padding in each than in the last."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(vocabulary, size=(rows, length + 1), dtype=np.int32)
    real = np.arange(length) < length - np.arange(rows)[:, None]
    segments = (1 + np.cumsum(rng.random((rows, length)) < 0.1, axis=1)) * real
    return {
        "tokens": ids[:, :-1],
        "targets": ids[:, 1:],
        "segment_ids": segments.astype(np.int32),
        "weights": real.astype(np.float32),
    }


def relative_error(got, want):
    """The largest difference, over the largest wanted value. NaN if either has one."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    return np.abs(got - want).max() / max(np.abs(want).max(), 1e-300)


def l2_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-300)


def assert_trees_close(got, want, tolerance, error=relative_error):
    got, want = named_leaves(got), named_leaves(want)
    assert got.keys() == want.keys()
    errors = {name: error(got[name], want[name]) for name in want}
    failures = {name: value for name, value in errors.items() if not value <= tolerance}
    assert not failures, failures


def ragged_reference(operands, outputs, route):
    """What `jax.lax.ragged_all_to_all` promises, with its demands checked. Devices come first."""
    count, results = len(operands), np.array(outputs)
    starts, sizes, targets, expected = (np.asarray(x).reshape(count, count, -1) for x in route)
    assert (sizes == expected.swapaxes(0, 1)).all()
    assert min(starts.min(), sizes.min(), targets.min()) >= 0
    assert (starts + sizes).max() <= operands.shape[1]
    assert (targets + sizes).max() <= results.shape[1]
    written = np.zeros(results.shape[:2], int)
    for at in map(tuple, np.argwhere(sizes)):
        rows = (at[1], slice(targets[at], targets[at] + sizes[at]))
        results[rows] = operands[at[0], starts[at] : starts[at] + sizes[at]]
        written[rows] += 1
    assert written.max() <= 1
    return results
