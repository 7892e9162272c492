"""How one MLA layer's decoding step grows with the context, dense and sparse, at K3.1's sizes."""

import functools
import math
import re
import statistics
import time
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from k3jax.checking.report import markdown_table
from k3jax.parallel.sparse_stripes import attend_to_selected_entries
from k3jax.parallel.stripes import Pages, attend_to_pages
from pallas_kernels.sparse_attention.scores import IndexQueries

HEADS, RANK, WIDTH, INDEX_HEADS, INDEX_SIZE, TOP_K = 96, 512, 576, 32, 128, 2048
PAGE_SIZE, CONTEXTS = 256, (2**11, 2**13, 2**15, 2**17)


def dense(q: jax.Array, _: IndexQueries, pages: Pages) -> jax.Array:
    return attend_to_pages(q, pages, RANK)


def sparse(q: jax.Array, index: IndexQueries, pages: Pages) -> jax.Array:
    return attend_to_selected_entries(q, index, TOP_K, pages, RANK)


def inputs(width: int, context: int) -> tuple[Any, ...]:
    """The pool is as large as the longest context needs, so one program serves them all."""
    noise: Any = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    count = max(CONTEXTS) // PAGE_SIZE
    pool = noise((1, count, PAGE_SIZE, width)).view(np.uint32)
    pages = Pages(*map(jnp.asarray, (pool, 0, np.arange(count)[None], np.array([[context - 1]]))))
    index = IndexQueries(
        *map(jnp.asarray, (noise((1, 1, INDEX_HEADS, INDEX_SIZE)), noise((1, 1, INDEX_HEADS))))
    )
    return noise((1, 1, HEADS, WIDTH)) / 24, index, pages


def costs(function: Any, width: int, context: int) -> tuple[float, float]:
    """The compiled program's FLOPs, and the bytes that it reads from the pool.

    XLA counts a loop's body once. So here a block of its loops is the whole context.
    """
    pool = f"u32[1,{max(CONTEXTS) // PAGE_SIZE},{PAGE_SIZE},{width}]"
    with (
        mock.patch("k3jax.parallel.sparse_stripes.CPU_SCORED_TOKENS", context),
        mock.patch("pallas_kernels.paged_attention.xla._block_entries", lambda *_: context),
    ):
        program = jax.jit(lambda *x: function(*x)).lower(*inputs(width, context)).compile()
    text, read = program.as_text() or "", 0
    for computation in text.split("\n\n"):
        names = re.findall(rf"(%[\w.-]+) = {re.escape(pool)}", computation)
        for shape, source in re.findall(r"= u32\[([\d,]+)]\S* gather\((%[\w.-]+)", computation):
            read += 4 * math.prod(map(int, shape.split(","))) * (source in names)
    counts: Any = program.cost_analysis()
    return counts["flops"], read


def milliseconds(program: Any, arguments: tuple[Any, ...]) -> float:
    times = []
    for _ in range(16):
        start = time.perf_counter()
        program(*arguments).block_until_ready()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def main() -> None:
    kinds = {dense: WIDTH, sparse: INDEX_SIZE + WIDTH}
    programs, rows = {function: jax.jit(function) for function in kinds}, []
    for context in CONTEXTS:
        flops, sizes = zip(*(costs(*kind, context) for kind in kinds.items()), strict=True)
        times = [milliseconds(programs[x], inputs(width, context)) for x, width in kinds.items()]
        rows.append(
            {
                "Context": f"{context:,}",
                "MB read, dense / sparse": " / ".join(f"{x / 1e6:.1f}" for x in sizes),
                "GFLOP": " / ".join(f"{x / 1e9:.2f}" for x in flops),
                "ms": " / ".join(f"{x:.1f}" for x in times),
                "Speed-up": f"{times[0] / times[1]:.1f}",
            }
        )
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
