"""Measures each KDA implementation in bfloat16 against the recurrence in float64, on the CPU.

python -m benchmarks.kda_accuracy [IMPLEMENTATION ...]
"""

import functools
import sys
from typing import Any

import jax
import numpy as np

from k3jax.checking.kda_job import KdaJob, with_gradients
from k3jax.checking.report import markdown_table

JOB = KdaJob(tokens=640, heads=2)
GATE_SHIFTS = {"Random": 0, "Slow decay": -7, "Strong decay": 6, "Repeated keys": -10}
COTANGENTS = (1e-6, 1.0, 1e4)


@functools.partial(jax.jit, static_argnums=0)
def _run(implementation: str, *arrays: Any) -> Any:
    def forward(segment_ids: Any, *inputs: Any) -> Any:
        return JOB.ours(inputs, segment_ids, implementation, interpret=True)

    return with_gradients(forward)(*arrays)


def _errors(implementation: str, case: str, scale: float) -> list[float]:
    ids, q, k, v, gate, beta, a_log, bias, cotangent = JOB.arrays()
    if case == "Repeated keys":
        k, beta = k[:, :1] + 0.01 * k, np.full(beta.shape, 0.99)  # The worst of those tried.
    tokens = [x.astype(JOB.dtype) for x in (q, k, v, gate + GATE_SHIFTS[case], beta)]
    arrays = [*tokens, a_log, 0 * bias, (scale * cotangent).astype(JOB.dtype)]
    got = jax.device_get(_run(implementation, ids, *arrays))
    with jax.enable_x64():
        want = jax.device_get(_run("reference", ids, *(x.astype(np.float64) for x in arrays)))
    pairs = zip(got[:6], want[:6], strict=True)
    return [float(np.linalg.norm(a.astype(np.float64) - b) / np.linalg.norm(b)) for a, b in pairs]


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)  # For the threads of Hopper's interpreter.
    rows = []
    for case in GATE_SHIFTS:
        rows.append({"Inputs": case})
        for name in sys.argv[1:] or ("xla", "tpu", "hopper", "gpu"):
            out, q, k, v, gate, beta = np.max([_errors(name, case, x) for x in COTANGENTS], axis=0)
            rows[-1][name] = " / ".join(f"{x:.2%}" for x in (out, max(q, k, v, beta), gate))
    print("Relative L2 error of the output / the worst of dq, dk, dv and dbeta / dgate\n")
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
