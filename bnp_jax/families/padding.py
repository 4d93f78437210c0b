"""Padding new data to one of a few sizes, so that inputs of any size share compiled programs."""

from typing import Any

import numpy as np

from bnp_jax.families.rows import Rows

# Up to this size, compiling takes longer than processing the padding.
_MAX_COARSE_SIZE = 1 << 16


def compute_padded_size(size: int, min_size: int = 1024) -> int:
    """Round max(`size`, `min_size`) up: to a power of 4 up to 65,536, then to 2 or 3 times a power of 2."""
    size = max(int(size), min_size)
    num_bits = (size - 1).bit_length()
    if size <= _MAX_COARSE_SIZE:
        return 1 << (num_bits + num_bits % 2)
    step = 1 << (num_bits - 2)
    return -(-size // step) * step


def pad_array(array: Any, size: int, fill_value: Any = None) -> np.ndarray:
    """Extend `array` [n, ...] to [size, ...] with `fill_value`, or by default with its last row."""
    array = np.asarray(array)
    padded = np.zeros((size, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    if fill_value is not None or len(array):
        padded[len(array) :] = array[-1] if fill_value is None else fill_value
    return padded


def pad_rows(rows: Rows) -> Rows:
    """Append at least one padding item to the N items of `rows`. Results from index N on are meaningless.

    A padding item copies the last item, at position 0: a separate sequence, on which no item depends.
    """
    size = compute_padded_size(len(rows.values) + 1)
    rows = rows._replace(values=pad_array(rows.values, size), position=pad_array(rows.position, size, 0))
    if rows.incomplete_indices is None:
        return rows
    return rows._replace(
        patterns=pad_array(rows.patterns, max(1 << (len(rows.patterns) - 1).bit_length(), 8)),
        pattern_index=pad_array(rows.pattern_index, size),
        incomplete_indices=pad_array(
            rows.incomplete_indices, compute_padded_size(len(rows.incomplete_indices), 256), size - 1
        ),
    )
