"""Small programs, whose time and memory can be worked out by hand."""

import jax
import jax.numpy as jnp
import pytest
from jax import P

from k3jax.costs.liveness import peak_bytes
from k3jax.costs.program import read_program
from k3jax.costs.tasks import group_into_tasks
from k3jax.costs.timing import overlapped_seconds, price, sum_parts
from k3jax.model.trees import abstract_array
from k3jax.planning.meshes import planned_mesh, planned_network
from k3jax.planning.topology import absent_devices, chip_of
from pallas_kernels import kda
from pallas_kernels.experts.api import grouped_matmul
from pallas_kernels.scopes import part, repeated

N = 4096
SQUARE, SQUARE_BYTES = (N, N), 2 * N * N
MATMUL_SECONDS, HBM_RATE = 2 * N**3 / 459e12, 2765e9


def tasks_of(function, *shapes, topology="v5p:4x4x4", dtype=jnp.bfloat16):
    devices = absent_devices(topology, on_paper=True)
    with planned_mesh(devices, {"fsdp": min(4, len(devices))}):
        local = jax.shard_map(function, out_specs=P(), check_vma=False)
        traced = jax.jit(local).trace(*(abstract_array(shape, dtype) for shape in shapes))
        program = group_into_tasks(read_program(traced))
        return program, price(program, planned_network(devices, chip_of(topology)))


def total(program, field):
    return sum(getattr(each, field) for each in sum_parts(*program))


def test_matmuls_count_by_their_loops_and_dead_ones_do_not():
    def function(x):
        x @ x.T
        with part("known"):
            x = jax.lax.fori_loop(0, 3, lambda _, x: x @ x, x)
        with part("labelled"), repeated("trips", 5, of=2):
            return jax.lax.while_loop(lambda x: x[0, 0] > 0, lambda x: x @ x, x)

    seconds = {each.name: each.seconds for each in sum_parts(*tasks_of(function, SQUARE))}
    assert seconds == pytest.approx({"known": 3 * MATMUL_SECONDS, "labelled": 2.5 * MATMUL_SECONDS})


@pytest.mark.parametrize(
    ("topology", "depth", "dtype", "factor"),
    [
        ("v5p:1x1x1", 128, jnp.bfloat16, 1),
        ("v5p:1x1x1", 192, jnp.bfloat16, 4 / 3),
        ("v6e:1x1", 128, jnp.bfloat16, 2),
        ("v5p:1x1x1", 128, jnp.float32, 6),
        ("h100:1", 192, jnp.bfloat16, 1),
    ],
)
def test_a_matmul_pays_for_its_padding_and_its_passes(topology, depth, dtype, factor):
    def function(x):
        return jnp.matmul(x, x.T, precision="highest")

    program = tasks_of(function, (N, depth), topology=topology, dtype=dtype)
    assert total(program, "flops") == 2 * N * N * depth
    assert total(program, "padded_flops") == pytest.approx(factor * 2 * N * N * depth)


def test_recomputation_is_told_apart():
    def function(x):
        return jax.grad(jax.checkpoint(lambda y: jnp.sin(y @ x).astype(jnp.float32).sum()))(x)

    program = tasks_of(function, SQUARE)
    assert (total(program, "flops"), total(program, "recomputed_flops")) == (4 * N**3, 2 * N**3)


# A TPU visits a tile of 512 rows twice where two groups meet. On a GPU, each group begins a new
# tile of 128 rows, and leaves half of its last one empty.
@pytest.mark.parametrize(
    ("topology", "wasted_rows", "passes"),
    [("v5p:1x1x1", 3 * 512, 1), ("a100:1", 4 * 64, 1), ("h100:1", 4 * 64, 2)],
)
def test_a_kernels_matmuls_are_counted(topology, wasted_rows, passes):
    def experts(x, weights):
        return grouped_matmul(x, weights, jnp.full(4, 4 * N))

    program = tasks_of(experts, (16 * N, 1024), (4, 1024, 512), topology=topology)
    assert total(program, "flops") == pytest.approx(2 * (16 * N + wasted_rows) * 1024 * 512)

    def attention(x):
        return kda(x, x, x, x, x[..., 0], x[0, 0, :, 0], x[0, 0])[0]

    program = tasks_of(attention, (1, N, 8, 128), topology=topology)
    # Chunks cost more than the recurrence. With so few heads, Hopper's kernels take two passes.
    assert 1 < total(program, "flops") / (passes * 2 * N * 8 * 3 * 128**2) < 5


def test_elementwise_ops_make_one_pass_and_a_slice_reads_only_itself():
    program = tasks_of(lambda x, y: jnp.tanh(x * y + x) * y, SQUARE, SQUARE)
    assert total(program, "seconds") == pytest.approx(3 * SQUARE_BYTES / HBM_RATE)
    program = tasks_of(lambda stack: stack.at[1].set(jnp.tanh(stack[0])), (8, *SQUARE))
    assert total(program, "bytes") == pytest.approx(2 * SQUARE_BYTES, rel=1e-3)
    assert peak_bytes(program[0]) == pytest.approx(8 * SQUARE_BYTES, rel=1e-3)


def test_a_transfer_hides_only_behind_work_that_it_does_not_wait_for():
    def gather(x):
        return jax.lax.all_gather(x, "fsdp", tiled=True)

    def free(x, y):
        return x @ x, gather(y)

    def chained(x, y):
        return gather((x @ x)[: N // 4])

    def held_back(x, y):
        x, y = jax.lax.optimization_barrier((x @ x, y))
        return x, gather(y)

    transfer = SQUARE_BYTES * 3 / 4 / 200e9
    for function, hidden in [(free, transfer), (chained, 0), (held_back, 0)]:
        program = tasks_of(function, SQUARE, (N // 4, N))
        serial = total(program, "seconds")
        assert serial == pytest.approx(MATMUL_SECONDS + transfer, rel=0.03)
        assert serial - overlapped_seconds(*program) == pytest.approx(hidden, abs=1e-9)


def test_transfers_on_the_same_links_take_turns():
    program = tasks_of(lambda x, y: [jax.lax.psum(z, "fsdp") for z in (x, y)], SQUARE, SQUARE)
    assert overlapped_seconds(*program) == pytest.approx(total(program, "seconds"))


def test_memory_holds_what_a_loop_saves_and_one_trips_own_values():
    def function(x):
        return jax.lax.scan(lambda x, _: (x @ x @ x, x), x, length=5)

    assert peak_bytes(tasks_of(function, SQUARE)[0]) == (1 + 5 + 2) * SQUARE_BYTES
