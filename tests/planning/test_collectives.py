"""The reader of compiled programs, on programs whose traffic is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import topologies

import k3jax
from k3jax.planning.collectives import read_collectives
from pallas_kernels.scopes import part, repeated

ALL = ("fsdp", "expert", "context")
BLOCK = 64 * 1024 * 4


def program(x):
    def inner(_, x):
        wide = jnp.tanh(jax.lax.all_gather(x, "expert", tiled=True))
        return jnp.sin(wide[:64] * wide[64:])

    def outer(_, x):
        with part("moe"), repeated("moe", 5):
            x = jax.lax.fori_loop(0, 5, inner, x)
        return jnp.cos(jax.lax.all_to_all(x, "fsdp", 0, 0, tiled=True))

    with part("batch"), repeated("batch", 3):
        x = jax.lax.fori_loop(0, 3, outer, x)
    x = jnp.sin(jax.lax.ppermute(x, "context", [(0, 1)]))
    return jax.lax.psum(x, ("fsdp", "context"))


@pytest.mark.parametrize("topology", [None, "v5p:2x2x2", "v6e:2x4", "v5e:2x4", "tpu7x:2x2x1"])
def test_kinds_axes_sizes_and_repeats(topology):
    if topology:
        pytest.importorskip("libtpu", reason="the TPU compiler is not installed")
    devices = topologies.get_topology_desc(topology, "tpu").devices if topology else None
    mesh = k3jax.make_mesh(devices, fsdp=2, expert=2, context=2)
    x = jax.ShapeDtypeStruct((8 * 64, 1024), np.float32, sharding=jax.NamedSharding(mesh, P(ALL)))
    with jax.set_mesh(mesh):
        compiled = (
            jax.jit(jax.shard_map(program, out_specs=P(ALL), check_vma=False)).lower(x).compile()
        )
    found = read_collectives(compiled.as_text(), mesh.shape)
    assert sorted((c.kind, c.part, c.axes, c.times, c.bytes_sent) for c in found) == [
        ("all-gather", "moe", ("expert",), 15, 15 * BLOCK),
        ("all-reduce", "other", ("fsdp", "context"), 1, 1.5 * BLOCK),
        ("all-to-all", "batch", ("fsdp",), 3, 3 * BLOCK / 2),
        ("collective-permute", "other", ("context",), 1, BLOCK),
    ]


def test_what_crosses_between_slices_is_told_apart():
    pytest.importorskip("libtpu", reason="the TPU compiler is not installed")
    mesh = k3jax.make_mesh(
        topologies.get_topology_desc("v6e:2x2", "tpu", num_slices=2).devices, fsdp=4
    )
    rows = P(("data", "fsdp"))
    x = jax.ShapeDtypeStruct((8 * 64, 1024), np.float32, sharding=jax.NamedSharding(mesh, rows))

    def both(x):
        return jax.lax.all_gather(jnp.sin(jax.lax.psum(x, "data")), "fsdp", tiled=True)

    with jax.set_mesh(mesh):
        text = (
            jax.jit(jax.shard_map(both, out_specs=rows, check_vma=False))
            .lower(x)
            .compile()
            .as_text()
        )
    assert sorted(
        (c.kind, c.axes, c.bytes_sent) for c in read_collectives(text, mesh.shape, 2)
    ) == [
        ("all-gather", ("fsdp",), 3 * BLOCK),
        ("all-reduce", ("slices",), BLOCK),
    ]
