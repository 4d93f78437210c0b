"""Arrange the rows of a long frame into groups."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bnp_jax.data.arrays import RawData, read_column_names, read_raw_data, select_columns
from bnp_jax.data.conversion import convert_to_pandas
from bnp_jax.data.headers import (
    drop_empty_rows,
    drop_padding_columns,
    find_column_name,
    normalize_text,
    strip_header,
    validate_channels,
    validate_header,
)
from bnp_jax.data.keys import GroupKeys
from bnp_jax.data.labels import build_index, factorize_values, format_value, materialize_labels
from bnp_jax.data.ordering import drop_undated_rows, sort_by_column, sort_by_dates


def read_frame(
    frame: Any,
    key: Any,
    columns: Any,
    group_type_name: str,
    *,
    is_ordered: bool,
    time: Any = None,
    order: Any = None,
) -> tuple[RawData, np.ndarray, GroupKeys, np.ndarray | None]:
    """Return the value columns with their rows in group order, and the lengths, keys and times [G]."""
    frame = convert_to_pandas(frame)
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"from_frame needs a pandas or polars DataFrame, not {type(frame).__name__}")
    frame = strip_header(frame)
    key, time, order = (find_column_name(frame.columns, name) for name in (key, time, order))
    names, key_names = read_column_names(columns), [name for name in (key, time, order) if name is not None]
    if names is None:
        validate_header(frame, "the frame")
    if key_names:  # without a key, an empty row is a missing item
        frame = drop_empty_rows(frame)
    elif is_ordered:
        frame = drop_undated_rows(frame)
    if len(frame) == 0:
        raise ValueError("no data: the frame has no rows")
    codes, ids = _compute_group_codes(frame, key)
    rows, step_times = np.argsort(codes, kind="stable"), None
    if order is not None:
        column = _get_key_column(frame, order)
        rows, step_times, repeated_rows = sort_by_column(column, codes, partial(_format_row, frame))
        if len(repeated_rows):
            row = repeated_rows[0]
            raise ValueError(
                f"column {format_value(order)} has the repeated value {format_value(column.iloc[row])} "
                f"in {group_type_name} {format_value(ids[codes[row]])}, at {_format_row(frame, row)}"
            )
    elif is_ordered:
        rows, step_times, date_columns = sort_by_dates(frame, codes, key, names, "the frame")
        key_names += date_columns
    times = None if time is None else _read_time_column(frame, time, codes, ids, group_type_name)
    if names is None:
        channels = drop_padding_columns(frame.drop(columns=key_names, errors="ignore"))
        validate_channels(channels, "the frame")
        names = channels.columns.unique()
    if len(names) == 0:
        raise ValueError("no data: the frame has no value columns")
    raw_data = read_raw_data(select_columns(frame, names, "the frame").iloc[rows], "the frame")
    lengths = np.bincount(codes, minlength=len(ids))
    return raw_data._replace(step_times=step_times), lengths, GroupKeys(ids, key is not None), times


def _get_key_column(frame: pd.DataFrame, name: Any) -> pd.Series:
    """Return the column or index level `name` of `frame`. It arranges the rows, so it must have no NaN."""
    if isinstance(name, list):
        raise TypeError(f"expected one column name, not {name}; combine the columns into one first")
    if isinstance(name, pd.Series | np.ndarray):
        raise TypeError(f"expected the name of a column, not a {type(name).__name__}")
    if name not in frame.columns and name in frame.index.names:
        selected = frame.index.get_level_values(name).to_frame(index=False)
    else:
        selected = select_columns(frame, pd.Index([name]), "the frame")
    if selected.shape[1] > 1:
        raise ValueError(f"the frame has {selected.shape[1]} columns named {format_value(name)}")
    column = selected.iloc[:, 0]
    if column.hasnans:
        raise ValueError(
            f"column {format_value(name)} is missing at {_format_row(frame, column.isna().argmax())}"
        )
    return column


def _format_row(frame: pd.DataFrame, row: int) -> str:
    return f"row {row} of the frame (index {format_value(frame.index[row])})"


def _compute_group_codes(frame: pd.DataFrame, key: Any) -> tuple[np.ndarray, pd.Index]:
    """Return each row's group index [N], and the ids [G] by first appearance, with unused categories last."""
    if key is None:
        return np.zeros(len(frame), dtype=np.int64), pd.RangeIndex(1)
    column = _get_key_column(frame, key)
    codes, distinct_ids = factorize_values(column)
    ids = build_index(distinct_ids, "ids")
    if ids.inferred_type == "string" and not isinstance(column.dtype, pd.CategoricalDtype):
        merged_codes, normalized_ids = factorize_values(ids.map(normalize_text))
        if len(normalized_ids) < len(ids):  # "a" and "a " are one group
            codes, ids = merged_codes[codes], normalized_ids
    if isinstance(column.dtype, pd.CategoricalDtype):
        ids = ids.append(column.dtype.categories.difference(ids, sort=False))
    return codes, materialize_labels(ids).rename(key)


def _read_time_column(
    frame: pd.DataFrame, time: Any, codes: np.ndarray, ids: pd.Index, group_type_name: str
) -> np.ndarray:
    column = _get_key_column(frame, time)
    _, first_rows = np.unique(codes, return_index=True)
    if len(first_rows) < len(ids):
        raise ValueError(
            f"{group_type_name} {format_value(ids[len(first_rows)])} has no rows, so its time is missing; "
            "drop it with .cat.remove_unused_categories()"
        )
    time_codes, _ = pd.factorize(column)
    if (is_changed := time_codes != time_codes[first_rows][codes]).any():
        row = is_changed.argmax()
        raise ValueError(
            f"column {format_value(time)} must be constant within {group_type_name} "
            f"{format_value(ids[codes[row]])}, but changes at {_format_row(frame, row)}"
        )
    return np.array(column.iloc[first_rows])
