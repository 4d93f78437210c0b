"""Contingency matrices of two label arrays, on the host."""

import numpy as np


def count_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Count the occurrences of each (row, column) pair in `rows` and `columns`, which broadcast."""
    cells = rows.astype(np.intp) * shape[1] + columns
    return np.bincount(cells.ravel(), minlength=shape[0] * shape[1]).reshape(shape)
