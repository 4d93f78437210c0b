"""Convert a document-by-word matrix to validated sparse counts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bnp_jax.data.cells import convert_to_array, read_numbers
from bnp_jax.data.conversion import convert_to_pandas, get_row_labels
from bnp_jax.data.headers import (
    drop_empty_rows,
    drop_padding_columns,
    strip_header,
    validate_no_totals,
    validate_word_columns,
)
from bnp_jax.data.keys import GroupKeys, read_group_keys
from bnp_jax.data.labels import build_vocabulary, format_value, materialize_labels
from bnp_jax.data.limits import validate_size

_NON_NUMERIC_REASON = "counts must be numbers"


def read_counts(
    source: Any, ids: Any, vocabulary: pd.Index | None
) -> tuple[sparse.csr_array, GroupKeys, pd.Index]:
    """Return the canonical int64 matrix [G, V], its keys and its words [V]: frame columns or `vocabulary`."""
    matrix = convert_to_pandas(source)
    if isinstance(matrix, pd.DataFrame):
        matrix = drop_padding_columns(matrix)
        if vocabulary is None or not matrix.columns.isin(vocabulary).all():
            matrix = strip_header(matrix)
        if ids is None and matrix.index.to_flat_index().hasnans:
            matrix = drop_empty_rows(matrix)
        validate_word_columns(matrix, vocabulary)
        source = None if get_row_labels(source) is None else matrix
        vocabulary = materialize_labels(matrix.columns)
    elif not sparse.issparse(matrix):
        matrix = convert_to_array(matrix)
    else:
        source = None  # a dok_array is a dict, but its keys are not ids
    if matrix.ndim != 2:
        raise ValueError(f"counts must be a 2-D matrix of documents by words, but have shape {matrix.shape}")
    if 0 in matrix.shape:
        raise ValueError(f"no data: the counts have shape {matrix.shape}")
    validate_size("counts", num_groups=matrix.shape[0], num_words=matrix.shape[1])
    keys, row_order = read_group_keys(source, ids, matrix.shape[0])
    if row_order is not None:
        matrix = matrix.iloc[row_order]
    words = build_vocabulary(vocabulary, matrix.shape[1])

    def format_location(row: int, column: int) -> str:
        return (
            f"row {row}, column {column} (document {format_value(keys.ids[row])}, word "
            f"{format_value(words[column])})"
        )

    rows, columns, cells = _get_entries(matrix, format_location)
    # Repeated entries are summed in float64, which is exact at any allowed size; int8 or float32 is not.
    cells = read_numbers(
        cells, lambda index: format_location(rows[index], columns[index]), _NON_NUMERIC_REASON
    )
    invalid_indices = np.flatnonzero(~np.isfinite(cells) | (cells < 0) | (cells != np.floor(cells)))
    if invalid_indices.size:
        index = invalid_indices[np.lexsort((columns[invalid_indices], rows[invalid_indices]))[0]]
        raise ValueError(
            f"{format_location(rows[index], columns[index])}: the count {cells[index]} is "
            f"{_describe_invalid_count(cells[index])}"
        )
    validate_size("counts", num_items=cells.sum())
    counts = sparse.csr_array((cells, (rows, columns)), shape=matrix.shape).astype(np.int64)
    validate_no_totals(counts, keys.ids, words)
    return counts, keys, words


def _describe_invalid_count(count: float) -> str:
    if not np.isfinite(count):
        return "missing (NaN) or infinite; write 0 for a word that does not occur"
    return "negative" if count < 0 else "fractional; pass raw counts, not weights such as TF-IDF"


def _get_entries(
    matrix: Any, format_location: Callable[..., str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row indices, column indices and values of the cells of `matrix` that may be nonzero."""
    if sparse.issparse(matrix):
        entries = matrix.tocoo()
        return entries.row, entries.col, entries.data
    if isinstance(matrix, pd.DataFrame):
        if any(isinstance(dtype, pd.SparseDtype) for dtype in matrix.dtypes):
            return _get_sparse_frame_entries(matrix)
        matrix = matrix.to_numpy()
    if matrix.dtype.kind not in "biuf":
        numbers = [
            read_numbers(cells, partial(format_location, column=c), _NON_NUMERIC_REASON)
            for c, cells in enumerate(matrix.T)
        ]
        matrix = np.column_stack(numbers)
    rows, columns = np.nonzero(matrix)
    return rows, columns, matrix[rows, columns]


def _get_sparse_frame_entries(frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    # Column by column, because `frame.sparse.to_coo` rejects dense columns and mishandles other fill values.
    arrays = [
        column.array
        if isinstance(column.dtype, pd.SparseDtype) and column.dtype.fill_value == 0
        else pd.arrays.SparseArray(np.asarray(column), fill_value=0)
        for _, column in frame.items()
    ]
    rows = np.concatenate([array.sp_index.to_int_index().indices for array in arrays])
    columns = np.repeat(np.arange(len(arrays)), [array.npoints for array in arrays])
    return rows, columns, np.concatenate([array.sp_values for array in arrays])
