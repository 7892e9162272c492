"""Picks the attention kernel for the mesh's device."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.devices import Interpret, Kernel, Kernels, choose, lacks_triton, resolve
from pallas_kernels.recomputation import kept_from
from pallas_kernels.softmax_attention import gpu, hopper, reference, tpu, xla
from pallas_kernels.softmax_attention.ranges import Ranges, within_documents


def attention_kernels(
    key_size: int, value_size: int, dtype: Any, has_mask: bool = False
) -> Kernels:
    unsuited = drawback = None
    if key_size + value_size > gpu.MOST_CHANNELS:
        unsuited = f"the GPU kernel holds {gpu.MOST_CHANNELS} channels of a key and a value at most"
    if has_mask:
        unsuited = "only the kernel for an H100 or an H200 takes a mask"
    if jnp.dtype(dtype) != jnp.bfloat16:
        drawback = "in float32 the GPU kernel has no tensor cores to use"
    return {
        "tpu": Kernel(oldest_tpu=4),
        "hopper": Kernel(hopper.unsupported(key_size, value_size, jnp.dtype(dtype))),
        "gpu": Kernel(lacks_triton(), drawback, unsuited),
    }


def choose_attention(
    key_size: int, value_size: int, dtype: Any, has_mask: bool = False
) -> tuple[str, str | None]:
    """Returns the implementation that `causal_attention` picks, and why if it falls back."""
    return choose(attention_kernels(key_size, value_size, dtype, has_mask))


class Flash(NamedTuple):
    """The two passes of one implementation. xla.py describes their arguments."""

    implementation: str
    interpret: Interpret

    def forward(self, *arguments: Any) -> tuple[Array, Array, Array]:
        return self._run("forward", *arguments)

    def backward(self, *arguments: Any) -> tuple[Array, Array, Array]:
        return self._run("backward", *arguments)

    def _run(self, name: str, *arguments: Any) -> tuple[Array, Array, Array]:
        if self.implementation == "xla":
            return getattr(xla, name)(*arguments)
        module = {"tpu": tpu, "hopper": hopper, "gpu": gpu}[self.implementation]
        return getattr(module, name)(*arguments, interpret=self.interpret)


def mean_gradient(out: Array, d_out: Array) -> Array:
    """The gradients of a query's weights, averaged by those weights: [..., V] -> [...]."""
    return jnp.sum(out.astype(jnp.float32) * d_out, axis=-1)


def causal_attention(
    q: Array,
    k: Array,
    v: Array,
    segment_ids: Array | None = None,
    implementation: str | None = None,
    interpret: Interpret = False,
) -> tuple[Array, Array]:
    """Each token attends to its own document, up to itself.

    Args:
        q: [B, H, T, K], already scaled.
        k: [B, H, T, K].
        v: [B, H, T, V].
        segment_ids: [B, T]. Each id must mark one unbroken run of tokens.
        implementation: "reference", "xla", "tpu", "hopper" or "gpu". None picks by the device.
        interpret: Whether to run a kernel in the interpreter.

    Returns:
        The output [B, H, T, V], and each query's largest logit [B, H, T], which has no gradient.
    """
    if segment_ids is None:
        segment_ids = jnp.ones((len(q), q.shape[2]), jnp.int32)
    return ranged_attention(q, k, v, within_documents(segment_ids), implementation, interpret)


def ranged_attention(
    q: Array,
    k: Array,
    v: Array,
    ranges: Ranges,
    implementation: str | None = None,
    interpret: Interpret = False,
) -> tuple[Array, Array]:
    """The same where each query sees its own range of keys [B, H, S, K], which is not empty."""
    kernels = attention_kernels(q.shape[-1], v.shape[-1], q.dtype)
    implementation = resolve("causal_attention", kernels, implementation, interpret)
    if implementation == "reference":
        return reference.dense_attention(q, k, v, ranges.first, ranges.last)
    out, peak = _attend(Flash(implementation, interpret), q, k, v, ranges)
    return out, jax.lax.stop_gradient(peak)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(flash: Flash, q: Array, k: Array, v: Array, ranges: Ranges) -> tuple[Array, Array]:
    return flash.forward(q, k, v, ranges)[:2]


def _forward(flash: Flash, *arguments: Any) -> tuple[tuple[Array, Array], Any]:
    out, peak, log_total = flash.forward(*arguments)
    out, log_total = kept_from("attention", (out, log_total))
    return (out, peak), (arguments, out, log_total)


def _backward(flash: Flash, residuals: Any, cotangents: tuple[Array, Array]) -> tuple[Any, ...]:
    (arguments, out, log_total), d_out = residuals, cotangents[0]
    return *flash.backward(*arguments, log_total, mean_gradient(out, d_out), d_out), None


_attend.defvjp(_forward, _backward)
