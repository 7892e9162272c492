"""Checks that tokens, borrowed experts and their gradients arrive where they should."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P

from k3jax.checking.accuracy import KERNEL_LIMITS, Arrays, compare, with_repeat
from k3jax.checking.kernel_jobs import Size, noise
from k3jax.checking.report import Row
from k3jax.parallel.experts import AXIS, with_balanced_experts
from k3jax.parallel.mesh import make_mesh
from k3jax.parallel.ragged import by_xla, choose_exchange, known_fault

EXPERTS_A_DEVICE = 4


def check_exchange(size: Size) -> Row:
    """An expert here only scales each channel, so that no kernel's fault can be taken for this."""
    devices, (rows, width) = jax.local_device_count(), size.pick((64, 128), (4096, 1024))
    experts, rng = EXPERTS_A_DEVICE * devices, np.random.default_rng(0)
    popularity = 1 / np.arange(1, experts + 1)  # So skewed that the other devices must borrow.
    sizes = rng.multinomial(rows, popularity / popularity.sum(), devices).astype(np.int32)
    x, d_out = (noise(devices * rows, width, seed=seed) for seed in range(2))
    scales, factors = noise(experts, width), rng.random(len(x), np.float32)

    def scale(x: Array, factors: Array, weights: list[Array], sizes: Array) -> Array:
        own = jnp.repeat(weights[0].astype(jnp.float32), sizes, axis=0, total_repeat_length=len(x))
        return (x * own * factors[:, None]).astype(x.dtype)

    def local(x: Array, factors: Array, scales: Array, d_out: Array, sizes: Array) -> Arrays:
        out, pullback = jax.vjp(
            lambda x, scales: with_balanced_experts(scale, x, factors, [scales], sizes[0]),
            x,
            scales,
        )
        return Arrays([out], pullback(d_out))

    with jax.set_mesh(make_mesh(jax.local_devices(), expert=devices)):
        program = jax.jit(jax.shard_map(local, out_specs=P(AXIS), check_vma=False))
        arguments = jax.device_put((x, factors, scales, d_out, sizes), P(AXIS))
        runs = [jax.device_get(program(*arguments)) for _ in range(2)]
        route = "XLA's ragged all-to-all" if choose_exchange() is by_xla else "a ring"
        fault = known_fault(jax.sharding.get_abstract_mesh())

    expert = np.concatenate([np.repeat(np.arange(experts), own) for own in sizes])
    x, scales, d_out = (each.astype(np.float32) for each in (x, scales, d_out))
    d_out = d_out * factors[:, None]
    d_scales = np.stack(
        [np.sum(x * d_out, 0, where=(expert == e)[:, None]) for e in range(experts)]
    )
    want = Arrays([x * scales[expert] * factors[:, None]], [d_out * scales[expert], d_scales])
    row = with_repeat(compare(runs, want, KERNEL_LIMITS), runs[0], runs[1], must_repeat=False)
    return row | {"Note": f"{devices} devices, by {route}" + (f": {fault}" if fault else "")}
