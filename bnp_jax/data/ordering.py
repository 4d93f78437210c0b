"""Sort the steps of sequences by time, and find the gaps that split a sequence into parts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bnp_jax.data.cells import parse_numeric_text
from bnp_jax.data.dates import (
    MAX_YEAR,
    MIN_YEAR,
    get_start_dates,
    is_date_like,
    list_date_interpretations,
    parse_date_codes,
    parse_dates,
)
from bnp_jax.data.headers import drop_empty_rows, has_time_name
from bnp_jax.data.labels import factorize_values, format_value, is_numeric

# A gap is a break if it exceeds this multiple of the 90th percentile of the gaps, which weekends do not.
# Numbers get a larger multiple, because codes such as YYYYMM, YYYYWW and hhmm jump by up to 89 in one step.
_DATE_BREAK_RATIO, _NUMBER_BREAK_RATIO, _GAP_QUANTILE = 10, 100, 0.9
_MIN_DAY_CODE = 10**7  # YYYYMMDD and longer codes have larger jumps, so they are decoded
_TimeIndex = pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex


class StepTimes(NamedTuple):
    """The time of each of N steps."""

    values: np.ndarray  # float64 [N], in seconds for dates; NaN where unknown
    break_ratio: float = _DATE_BREAK_RATIO


def sort_by_column(
    column: pd.Series, codes: np.ndarray, format_location: Callable[[int], str]
) -> tuple[np.ndarray, StepTimes, np.ndarray]:
    """Sort rows by sequence `codes` [N] and then by `column` [N].

    Returns:
        The row order [N], the times in that order, and the rows whose value repeats within their sequence.
    """
    name = format_value(column.name)
    if isinstance(column.dtype, pd.CategoricalDtype) and not column.dtype.ordered:
        column = column.astype(column.dtype.categories.dtype)
    inferred_type = pd.api.types.infer_dtype(column)
    if inferred_type in ("mixed", "mixed-integer"):
        raise TypeError(f"column {name} mixes types, so it gives no order; convert it to one type")
    keys = pd.Index(column).infer_objects()
    if inferred_type in ("string", "date", "datetime"):  # sorted as text, "10" would come before "9"
        keys = parse_dates(column, use_local_time=False)
        if keys.hasnans:
            if not is_date_like(column.iloc[0]):
                parse_numeric_text(
                    column.to_numpy(object), lambda row: f"column {name}, {format_location(row)}"
                )
            row = keys.isna().argmax()
            raise ValueError(
                f"column {name} holds text, {format_value(column.iloc[row])} at {format_location(row)}, "
                "whose order is ambiguous; convert it to numbers, dates or an ordered Categorical"
            )
    ranks = pd.factorize(keys, sort=True)[0]
    rows = np.lexsort((ranks, codes))
    return rows, _compute_step_times(keys[rows]), _find_repeated_rows(rows, ranks, codes)


def drop_undated_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop the empty rows of `frame` if it has a date column. Otherwise an empty row is a missing step."""
    nonempty_rows = drop_empty_rows(frame)
    return (
        nonempty_rows
        if 0 < len(nonempty_rows) < len(frame) and _list_date_columns(nonempty_rows, [])
        else frame
    )


def sort_by_dates(
    frame: pd.DataFrame, codes: np.ndarray, key: Any, channels: pd.Index | None, location: str
) -> tuple[np.ndarray, StepTimes | None, list[Any]]:
    """Sort rows by sequence `codes` [N] and then by the frame's dates: its index, or its only date column.

    The columns `key` and `channels` cannot be the dates. Without dates, rows keep their order.

    Returns:
        The row order [N], the times in that order or None, and the name of the date column, if any.
    """
    rows = np.argsort(codes, kind="stable")
    levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
    levels = [level for level in levels if key is None or level.name != key]
    columns = _list_date_columns(frame, [key, *([] if channels is None else channels)])
    if channels is not None:  # an unused column of durations need not be the time axis
        columns = [labels for labels in columns if labels.dtype.kind != "m" or has_time_name(labels.name)]
    index_dates, column_dates = (
        [_read_dates(labels) for labels in candidates if _has_dates(labels)]
        for candidates in (levels, columns)
    )
    # An invalid date is an error only in a column that would otherwise become a channel.
    if channels is not None:
        column_dates = [dates for dates in column_dates if not dates.hasnans]
    index_dates = [dates for dates in index_dates if not dates.hasnans]
    if len(index_dates or column_dates) != 1:
        unused_times = [
            pd.Index(frame.iloc[:, index])
            for index, name in enumerate(frame.columns)
            if has_time_name(name) and channels is not None and name not in channels
        ]
        for labels in (*levels, *columns, *unused_times):
            _validate_direction(labels[rows], codes[rows], location)
        return rows, None, []
    (dates,) = index_dates or column_dates
    description = (
        f"the index of {location}" if index_dates else f"column {format_value(dates.name)} of {location}"
    )
    if dates.hasnans:
        row = dates.isna().argmax()
        raise ValueError(
            f"{description} has {format_value(columns[0][row])} at row {row}, which is not a date or is "
            "ambiguous: drop that row, or convert the column with pd.to_datetime(format=)"
        )
    ranks = pd.factorize(dates, sort=True)[0]
    has_increase, has_decrease = _find_directions(ranks[rows], codes[rows])
    # Rows with equal dates keep their relative order, which is reversed if the newest come first.
    tie_breakers = np.where(has_decrease[codes], -1, 1) * np.arange(len(codes))
    rows = np.lexsort((tie_breakers, ranks, codes))
    is_unsorted = (has_increase & has_decrease)[codes]
    if (is_unsorted[_find_repeated_rows(rows, ranks, codes)] if index_dates else is_unsorted).any():
        raise ValueError(
            f"{description} has dates that are out of order{' and repeat' * bool(index_dates)}: name the "
            "columns with Sequences.from_frame(sequence=, order=), or drop the dates to keep the row order"
        )
    return rows, _compute_step_times(dates[rows]), [] if index_dates else [dates.name]


def find_breaks(times: StepTimes, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the steps after a break, and the largest non-break gap [G] (NaN if unknown)."""
    groups = np.repeat(np.arange(len(lengths)), lengths)
    gaps = np.where(np.diff(groups) == 0, np.diff(times.values), np.nan)
    positive_gaps = pd.Series(gaps[gaps > 0], groups[1:][gaps > 0])
    sequence_quantiles = positive_gaps.groupby(level=0).quantile(_GAP_QUANTILE, interpolation="lower")
    # The pooled quantile is a lower bound, as the quantile of a short, irregular sequence is unreliable.
    pooled_quantile = positive_gaps.quantile(_GAP_QUANTILE, interpolation="lower")
    max_gaps = times.break_ratio * np.fmax(
        sequence_quantiles.reindex(range(len(lengths))).to_numpy(), pooled_quantile
    )
    return np.flatnonzero(gaps > max_gaps[groups[1:]]) + 1, max_gaps


def build_part_ids(source_ids: pd.Index) -> pd.Index:
    """Return unique ids [G]: an id that occurs once is kept; the others become "id (part 1)" and so on."""
    if source_ids.is_unique:
        return source_ids
    codes = pd.Series(factorize_values(source_ids)[0])
    parts = zip(source_ids, codes.duplicated(keep=False), codes.groupby(codes).cumcount() + 1, strict=True)
    names = [
        f"{source_id} (part {number})" if is_split else source_id for source_id, is_split, number in parts
    ]
    return pd.Index(names, name=source_ids.name, tupleize_cols=False)


def _list_date_columns(frame: pd.DataFrame, reserved_columns: list[Any]) -> list[pd.Index]:
    columns = (
        pd.Index(frame.iloc[:, index])
        for index, (name, dtype) in enumerate(zip(frame.columns, frame.dtypes, strict=True))
        if dtype.kind not in "biufc" and name not in reserved_columns and frame.shape[1] > 1
    )
    return list(filter(_has_dates, columns))


def _has_dates(labels: pd.Index) -> bool:
    """Return whether `labels` are dates, periods or durations. The first may be a row of units."""
    return isinstance(labels, _TimeIndex) or any(map(is_date_like, labels[:2]))


def _read_dates(labels: pd.Index) -> pd.Index:
    return (
        labels
        if isinstance(labels, _TimeIndex)
        else parse_dates(labels, use_local_time=False).rename(labels.name)
    )


def _validate_direction(labels: pd.Index, codes: np.ndarray, location: str) -> None:
    """Raise if `labels` [N] may be times that run backwards, although they cannot give the order."""
    # An unnamed index holds row numbers, unless they are all years.
    if is_numeric(labels) and (
        labels.name is not None or MIN_YEAR <= labels.min() <= labels.max() <= MAX_YEAR
    ):
        is_month = str(labels.name).strip().lower() == "month" and labels.max() <= 12
        numbers = labels.to_numpy(float)
        interpretations = [np.unwrap(numbers, period=12) if is_month else numbers]  # January follows December
    elif _has_dates(labels):
        all_dates = (
            [labels]
            if isinstance(labels, _TimeIndex)
            else list_date_interpretations(labels, use_local_time=False)
        )
        interpretations = [
            np.where(dates.isna(), np.nan, _compute_step_times(dates).values) for dates in all_dates
        ]
    else:
        return
    directions = [_find_directions(interpretation, codes) for interpretation in interpretations]
    if any(has_decrease.any() and not has_increase.any() for has_increase, has_decrease in directions):
        raise ValueError(
            f"{'the index' if labels.name is None else format_value(labels.name)} of {location} decreases, "
            f"from {format_value(labels[0])}, so time may run backwards: convert it to dates or sort by it, "
            "or drop it to keep the row order"
        )


def _find_directions(keys: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whether `keys` [N] increase, and whether they decrease, anywhere in each sequence: [G], [G]."""
    differences, num_sequences = np.where(np.diff(codes) == 0, np.diff(keys), 0), codes.max() + 1
    return np.bincount(codes[1:][differences > 0], minlength=num_sequences) > 0, np.bincount(
        codes[1:][differences < 0], minlength=num_sequences
    ) > 0


def _find_repeated_rows(rows: np.ndarray, ranks: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return rows[1:][(np.diff(codes[rows]) == 0) & (np.diff(ranks[rows]) == 0)]


def _compute_step_times(keys: pd.Index) -> StepTimes:
    if is_numeric(keys):
        numbers = keys.to_numpy(float)
        if numbers.min() < _MIN_DAY_CODE or (keys := parse_date_codes(numbers)) is None:
            return StepTimes(numbers, _NUMBER_BREAK_RATIO)
    if isinstance(keys, _TimeIndex):
        return StepTimes(get_start_dates(keys).as_unit("us").asi8 / 1e6)
    return StepTimes(np.full(len(keys), np.nan))
