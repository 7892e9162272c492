"""Puts a batch on the devices, with each process supplying only its own devices' rows."""

from typing import Any

import jax
import numpy as np
from jax import Array


def _row_numbers(layout: jax.ShapeDtypeStruct) -> np.ndarray:
    return np.arange(layout.size // layout.shape[-1]).reshape(layout.shape[:-1])


def own_rows(layout: jax.ShapeDtypeStruct) -> list[int]:
    """The rows of an array [..., T] that this process's devices hold a part of, in order."""
    rows = _row_numbers(layout)
    indices = layout.sharding.addressable_devices_indices_map(layout.shape).values()
    return np.unique([rows[index[:-1]] for index in indices]).tolist()


def from_own_rows(batch: dict[str, np.ndarray], layout: jax.ShapeDtypeStruct) -> dict[str, Array]:
    """The whole arrays, from this process's `own_rows` [N, T, ...], padded to their length."""
    place = np.searchsorted(own_rows(layout), _row_numbers(layout))

    def whole(rows: np.ndarray) -> Array:
        missing = layout.shape[-1] - rows.shape[1]
        padded = np.pad(rows, [(0, 0), (0, missing), *[(0, 0)] * (rows.ndim - 2)])

        def part(index: Any) -> np.ndarray:
            *leading, tokens = index[: layout.ndim]
            return padded[place[*leading], tokens]

        return jax.make_array_from_callback((*layout.shape, *rows.shape[2:]), layout.sharding, part)

    return {name: whole(rows) for name, rows in batch.items()}


def from_all_rows(batch: dict[str, np.ndarray], layout: jax.ShapeDtypeStruct) -> dict[str, Array]:
    """The same, from arrays that every process has whole."""
    return from_own_rows({name: rows[own_rows(layout)] for name, rows in batch.items()}, layout)
