"""Stack per-group arrays and frames into one `RawData` with common columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bnp_jax.data.cells import convert_to_array
from bnp_jax.data.conversion import convert_to_pandas
from bnp_jax.data.headers import (
    drop_padding_columns,
    find_column_name,
    strip_header,
    validate_channels,
    validate_header,
)
from bnp_jax.data.labels import (
    build_index,
    format_value,
    is_default,
    is_generated,
    is_permutation,
    materialize_labels,
)
from bnp_jax.data.limits import validate_size
from bnp_jax.data.matching import match_columns
from bnp_jax.data.ordering import StepTimes, drop_undated_rows, sort_by_dates


class RawData(NamedTuple):
    """Rows whose cells are not yet validated."""

    channels: list[np.ndarray]  # C arrays [N], separate so that each keeps its dtype
    columns: pd.Index
    categories: pd.Index | None  # of a single categorical channel
    step_times: StepTimes | None = None
    has_characters: bool = False  # the cells are the characters of strings, so digits are symbols


def select_columns(frame: pd.DataFrame, names: pd.Index, location: str) -> pd.DataFrame:
    """Return the columns `names` of `frame`, in that order and under those names."""
    labels = [find_column_name(frame.columns, name) for name in names]
    for label in labels:
        if label not in frame.columns:
            validate_header(frame, location)
            raise ValueError(
                f"{location} has no column {format_value(label)}; its columns are {frame.columns.tolist()}"
            )
    if labels == names.tolist():
        return frame[names]
    return frame[labels].rename(columns=dict(zip(labels, names, strict=True)))


def read_column_names(columns: Any) -> pd.Index | None:
    """Validate a `columns` argument (None, one name or several), and return it as an Index or None."""
    if columns is None:
        return None
    return materialize_labels(
        build_index(columns if pd.api.types.is_list_like(columns) else [columns], "columns")
    )


def read_raw_data(group: Any, location: str) -> RawData:
    """Read the channels of one group. `location` names the group in errors."""
    if isinstance(group, pd.DataFrame):
        validate_size(location, num_items=len(group))
        names = materialize_labels(build_index(group.columns, f"the header of {location}"))
        categories = _get_categories(group.iloc[:, 0]) if len(names) == 1 else None
        return RawData([np.asarray(column) for _, column in group.items()], names, categories)
    is_array = pd.api.types.is_list_like(group, allow_sets=False) and not isinstance(group, Mapping)
    if not (is_array or isinstance(group, str)):
        raise TypeError(
            f"{location} must be an array, a list, a DataFrame or a str, not {type(group).__name__}"
        )
    cells = convert_to_array(group if hasattr(group, "__array__") else list(group))
    if cells.ndim > 2:
        raise ValueError(
            f"{location} has shape {cells.shape}, but must be [rows] or [rows, channels]; "
            "to make a group of each slice, pass list(array)"
        )
    channels = [cells] if cells.ndim == 1 else list(cells.T)
    return RawData(
        channels, pd.RangeIndex(len(channels)), _get_categories(group), None, isinstance(group, str)
    )


def stack_groups(
    groups: list[Any], ids: pd.Index, columns: Any, group_type_name: str, *, is_ordered: bool
) -> tuple[RawData, np.ndarray]:
    """Return the concatenated `groups` and their lengths [G]. If `is_ordered`, sort dated rows by time."""
    columns = read_column_names(columns)
    locations = [f"{group_type_name} {format_value(label)}" for label in ids]
    raw_groups = [
        _read_group(group, columns, location, is_ordered)
        for group, location in zip(groups, locations, strict=True)
    ]
    lengths = np.array(
        [len(raw_data.channels[0]) if raw_data.channels else 0 for raw_data in raw_groups], dtype=np.int64
    )
    validate_size("data", num_items=lengths.sum())
    # Empty groups do not determine the columns, so that [] can be combined with arrays of any width.
    nonempty_groups = [(raw_groups[g], locations[g]) for g in np.flatnonzero(lengths)]
    if not nonempty_groups:
        raise ValueError(f"no data: every {group_type_name} is empty")
    raw_groups = [raw_data for raw_data, _ in nonempty_groups]
    if columns is None:
        # Prefer names to labels that are only 0 to C - 1, and those to an array's lack of labels.
        headers = (raw_data.columns for raw_data in raw_groups)
        columns = min(headers, key=lambda names: (is_generated(names), is_permutation(names)))
    chunks = [
        [raw_data.channels[c] for c in match_columns(raw_data.columns, columns, location)]
        for raw_data, location in nonempty_groups
    ]
    channels = [_concatenate_cells(channel) for channel in zip(*chunks, strict=True)]
    categories = _merge_categories([raw_data.categories for raw_data in raw_groups])
    has_characters = any(raw_data.has_characters for raw_data in raw_groups)
    return RawData(channels, columns, categories, _join_step_times(raw_groups), has_characters), lengths


def _read_group(group: Any, columns: pd.Index | None, location: str, is_ordered: bool) -> RawData:
    """Read one group. `columns` selects from a frame, unless it names the frame's unnamed columns."""
    group, step_times = convert_to_pandas(group), None
    if not isinstance(group, pd.DataFrame | pd.Series):
        return read_raw_data(group, location)
    if isinstance(group, pd.DataFrame):
        group = strip_header(group)
        if columns is None:
            validate_header(group, location)
        group = drop_undated_rows(group) if is_ordered else group
    if is_ordered and len(group):
        frame = group.to_frame() if isinstance(group, pd.Series) else group
        rows, step_times, date_columns = sort_by_dates(
            frame, np.zeros(len(frame), int), None, columns, location
        )
        if step_times is not None:
            group = group.iloc[rows].drop(columns=date_columns)
    if isinstance(group, pd.DataFrame) and columns is None:
        group = drop_padding_columns(group)
        validate_channels(group, location)
    elif isinstance(group, pd.DataFrame) and columns is not None:
        is_renamed = is_default(group.columns) and not columns.isin(group.columns).all()
        if not is_renamed:
            group = select_columns(group, columns, location)
        raw_data = read_raw_data(group, location)._replace(step_times=step_times)
        return raw_data._replace(columns=pd.RangeIndex(group.shape[1])) if is_renamed else raw_data
    return read_raw_data(group, location)._replace(step_times=step_times)


def _join_step_times(raw_groups: list[RawData]) -> StepTimes | None:
    if all(raw_data.step_times is None for raw_data in raw_groups):
        return None
    chunks = [
        np.full(len(raw_data.channels[0]), np.nan)
        if raw_data.step_times is None
        else raw_data.step_times.values
        for raw_data in raw_groups
    ]
    return StepTimes(np.concatenate(chunks))


def _merge_categories(group_categories: list[pd.Index | None]) -> pd.Index | None:
    """Return the groups' categories if equal, else their sorted union; None unless all are categorical."""
    category_indexes = [categories for categories in group_categories if categories is not None]
    if len(category_indexes) < len(group_categories):
        return None
    if all(category_indexes[0].equals(categories) for categories in category_indexes):
        return category_indexes[0]
    return category_indexes[0].union(category_indexes[1].append(category_indexes[2:]).unique())


def _concatenate_cells(chunks: tuple[np.ndarray, ...]) -> np.ndarray:
    kinds = {chunk.dtype.kind for chunk in chunks}
    if len(kinds) == 1 or kinds <= set("biuf"):
        return np.concatenate(chunks)
    # NumPy would convert numbers to text, or dates to integers; as objects each cell keeps its type.
    return np.concatenate([np.fromiter(chunk, dtype=object, count=len(chunk)) for chunk in chunks])


def _get_categories(column: Any) -> pd.Index | None:
    dtype = getattr(column, "dtype", None)
    return dtype.categories if isinstance(dtype, pd.CategoricalDtype) else None
