"""The time of a collective, against the busiest link when every message is routed hop by hop."""

import collections
import itertools

import numpy as np
import pytest

from k3jax.costs.network import Network
from k3jax.parallel.mesh import lay_out, mesh_shape
from k3jax.planning.topology import absent_devices, chip_of

GB = 1e9


def network_of(topology, slices=1, **sizes):
    devices = absent_devices(topology, slices, on_paper=True)
    shape = mesh_shape(devices, sizes)
    grid = lay_out(devices, shape)
    return Network(chip_of(topology), grid, tuple(shape)), grid, list(shape)


def busiest_link(messages, sides, is_torus):
    """Each goes along x, then y, then z, by the shorter way. A tie is split between the two."""
    loads = collections.Counter()
    for source, target, size in messages:
        here = list(source)
        for i, side in enumerate(sides):
            ahead = (target[i] - here[i]) % side
            ways = [(1, ahead), (-1, side - ahead)]
            if not is_torus:
                ways = [ways[target[i] < here[i]]]
            ways = [way for way in ways if way[1] == min(hops for _, hops in ways)]
            for sign, hops in ways:
                for hop in range(hops):
                    start = (*here[:i], (here[i] + sign * hop) % side, *here[i + 1 :])
                    loads[start, i, sign] += size / len(ways)
            here[i] = target[i]
    return max(loads.values())


@pytest.mark.parametrize(
    ("topology", "expert", "is_torus", "link"),
    [
        ("v5p:4x4x8", 32, True, 100 * GB),
        ("v5p:4x4x4", 2, True, 100 * GB),
        ("v5p:2x4x4", 32, False, 100 * GB),
        ("v5p:2x4x4", 4, False, 100 * GB),
        ("tpu7x:4x4x4", 32, True, 100 * GB),
        ("v5e:4x8", 8, False, 50 * GB),
        ("v6e:16x16", 16, True, 100 * GB),
    ],
)
def test_an_all_to_all_takes_as_long_as_its_busiest_link(topology, expert, is_torus, link):
    network, grid, axes = network_of(topology, fsdp=-1, expert=expert)
    groups = np.moveaxis(grid, axes.index("expert"), -1).reshape(-1, expert)
    messages = [
        (a.coords, b.coords, GB / expert)
        for group in groups
        for a, b in itertools.permutations(group, 2)
    ]
    sides = list(map(int, topology.partition(":")[2].split("x")))
    seconds = network.transfer("all-to-all", ["expert"], GB).seconds
    assert seconds == pytest.approx(busiest_link(messages, sides, is_torus) / link)


def test_k3s_two_axes_use_different_links_and_a_gather_uses_all_of_its_own():
    network, *_ = network_of("v5p:8x8x16", fsdp=16, expert=64)
    ring, plane = (network.transfer("all-gather", [axis], GB) for axis in ("fsdp", "expert"))
    assert (ring.links, plane.links) == ({"z"}, {"x", "y"})
    assert ring.seconds == pytest.approx(15 / 16 / 200)
    assert plane.seconds == pytest.approx(63 / 64 / 400)
    assert network.transfer("all-reduce", ["fsdp"], GB).seconds == 2 * ring.seconds


def test_what_leaves_a_host_of_gpus_or_a_slice_goes_at_the_networks_rate():
    network, *_ = network_of("h100:16", data=1, fsdp=2, expert=8)
    assert network.transfer("all-to-all", ["expert"], GB) == (
        pytest.approx(7 / 8 / 450),
        {"NVLink"},
    )
    assert network.transfer("all-gather", ["fsdp"], GB) == (pytest.approx(1 / 2 / 50), {"network"})
    network, *_ = network_of("h100:16", data=1, expert=16)
    assert network.transfer("all-to-all", ["expert"], GB).seconds == pytest.approx(1 / 2 / 50)
    network, *_ = network_of("v5p:2x2x2", slices=2, fsdp=8)
    assert network.transfer("all-reduce", ["data"], GB) == (pytest.approx(1 / 6.25), {"network"})
