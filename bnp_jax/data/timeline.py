"""Map each group's time to an ordered grid of periods."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from bnp_jax.data.base import Data
from bnp_jax.data.conversion import convert_to_pandas
from bnp_jax.data.dates import get_start_dates, parse_date_codes, parse_dates
from bnp_jax.data.labels import format_value

Period: TypeAlias = str | float | None

MAX_TIMES = 10_000
_FREQUENCIES = {"day": "D", "week": "W", "month": "M", "quarter": "Q", "year": "Y", "decade": "10Y"}
_UNBINNED_PERIODS = ("distinct", "group", "all")
_MAX_YEAR = 9999


def validate_period(period: Any) -> None:
    """Raise unless `period` is None, a calendar unit, a pandas frequency, a width or an unbinned period."""
    is_width = _is_number(period) and 0 < float(period) < np.inf
    is_name = isinstance(period, str) and (
        period in _UNBINNED_PERIODS or _parse_frequency(period) is not None
    )
    if not (period is None or is_width or is_name):
        raise ValueError(
            f"period must be a positive width, a pandas period frequency such as '5Y' or '15min', or one of "
            f"{', '.join([*_FREQUENCIES, *_UNBINNED_PERIODS])}; got {period!r}"
        )


def _parse_frequency(period: str) -> Any:
    """Return the pandas offset that `period` names, or None."""
    try:
        frequency = pd.PeriodDtype(_FREQUENCIES.get(period, period)).freq
    except (AttributeError, TypeError, ValueError):
        return None
    return frequency if frequency.n > 0 else None


@dataclass(frozen=True, eq=False)
class Timeline:
    """The T periods of a data set. When times are binned, empty periods between them are included.

    Attributes:
        labels: [T], each period's time, or its start.
        ordinals: [T], increasing positions along the time axis.
        index: [G], each group's period.
        has_literal_times: see `Data`.
    """

    labels: pd.Index
    ordinals: np.ndarray
    index: np.ndarray
    period: Period
    has_literal_times: bool = False

    @classmethod
    def from_data(cls, data: Data, period: Period = None, max_periods: int = MAX_TIMES) -> "Timeline":
        """Build the periods of `data`: its distinct times, bins of `period`, or one if it has no times."""
        period = None if period == "distinct" else period
        if period == "group":
            return cls(
                data.ids, np.arange(len(data), dtype=float), np.arange(len(data), dtype=np.int32), period
            )
        if period == "all" or (data.times is None and period is None):
            return cls(pd.Index(["all"]), np.zeros(1), np.zeros(len(data), np.int32), "all")
        if data.times is None:
            raise ValueError(f"period={period!r} needs data with times")
        times = read_times(data.times)
        if not data._has_literal_times:
            times = _decode_numbers(times, period)
        time_ordinals, label_bins = _compute_ordinals(
            times, period, _get_period_grid(times, data._has_literal_times)
        )
        ordinals, first_indices = np.unique(time_ordinals, return_index=True)
        num_periods = len(ordinals) if label_bins is None else int(ordinals[-1] - ordinals[0]) + 1
        if num_periods > max_periods:
            raise ValueError(
                f"the times make {num_periods:,} periods, over the limit of {max_periods:,}: set a longer "
                "period"
            )
        if label_bins is not None:
            ordinals = ordinals[0] + np.arange(num_periods)
        labels = times[first_indices] if label_bins is None else label_bins(ordinals.astype(np.int64))
        index = np.searchsorted(ordinals, time_ordinals).astype(np.int32)
        return cls(labels, ordinals, index, period, data._has_literal_times)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def median_spacing(self) -> float:
        """The median distance between consecutive periods, in ordinals."""
        return float(np.median(np.diff(self.ordinals))) if len(self) > 1 else 1.0

    def locate_times(self, times: Any) -> tuple[pd.Index, np.ndarray]:
        """Return the label and the ordinal of the period of each of `times`, on the grid or off it."""
        if self.period in ("group", "all"):
            raise ValueError(f"this fit has no time axis, as its period is {self.period!r}")
        times = read_times(times)
        if not self.has_literal_times and (_is_date_index(self.labels) or self.period is not None):
            times = _decode_numbers(times, self.period)
        if isinstance(self.labels, pd.PeriodIndex) and _is_date_index(times):
            times = get_start_dates(times).to_period(self.labels.freq)
        elif _is_date_index(times) != _is_date_index(self.labels):
            raise TypeError(
                f"the fit's times are {'dates' if _is_date_index(self.labels) else 'numbers'}, but these are "
                "not"
            )
        elif isinstance(times, pd.PeriodIndex):
            times = get_start_dates(times)
        grid = _get_period_grid(self.labels, self.has_literal_times)
        time_ordinals, label_bins = _compute_ordinals(times, self.period, grid)
        return times if label_bins is None else label_bins(time_ordinals.astype(np.int64)), time_ordinals


def read_times(times: Any) -> pd.Index:
    """Parse `times` as numbers, dates or pandas periods. Text such as 01/02/2003 may be ambiguous."""
    times = convert_to_pandas(times)
    # NumPy would convert a list of numbers and text to text, so the invalid entry could not be reported.
    values = np.atleast_1d(np.asarray(times, object if isinstance(times, list | tuple) else None))
    if values.ndim != 1 or len(values) == 0:
        raise ValueError(f"times must be a 1-D sequence of at least one time, but has shape {values.shape}")
    index = pd.Index(values).infer_objects()
    if pd.api.types.is_any_real_numeric_dtype(index):
        is_invalid = ~np.isfinite(index.to_numpy(float))
    elif _is_date_index(index):
        is_invalid = index.isna()
    elif isinstance(first_time := index[0], pd.Period):
        is_invalid = np.array([getattr(value, "freq", None) != first_time.freq for value in index])
    elif _is_number(first_time) and not all(map(_is_number, index)):
        is_invalid = np.array([not _is_number(value) for value in index])
    else:
        index = parse_dates(index, use_local_time=True)
        is_invalid = index.isna()
    if is_invalid.any():
        row = int(is_invalid.argmax())
        raise ValueError(
            f"the time in row {row}, {format_value(values[row])}, is missing or ambiguous: give all times as "
            "finite numbers, as dates, as periods of one length, or as text like 2003-02-01"
        )
    # Periods use the local calendar of each time.
    return index.tz_localize(None) if isinstance(index, pd.DatetimeIndex) else index


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_date_index(index: pd.Index) -> bool:
    return isinstance(index, pd.DatetimeIndex | pd.PeriodIndex)


def _decode_numbers(times: pd.Index, period: Period) -> pd.Index:
    """Decode numeric `times` such as 201203 as dates, unless `period` is a width. Validate years."""
    if _is_date_index(times) or _is_number(period):
        return times
    values = times.to_numpy(float)
    if (dates := parse_date_codes(values)) is not None:
        return dates
    if isinstance(period, str) and (is_too_large := np.abs(values) > _MAX_YEAR).any():
        row = int(is_too_large.argmax())
        raise ValueError(
            f"period={period!r} needs dates or years, but the time in row {row} is "
            f"{format_value(times[row])}, and the times are not all valid as YYYYMM or YYYYMMDD. Convert "
            "them with pd.to_datetime: unit='s' for Unix time, or unit='D', origin='1899-12-30' for "
            "spreadsheet serials. To bin the numbers as they are, pass a number as period"
        )
    return times


def _get_period_grid(times: pd.Index, has_literal_times: bool) -> tuple[int, int]:
    """Return the bin width and origin of a PeriodIndex, in its ordinals: "5Y" counts single years."""
    if not isinstance(times, pd.PeriodIndex) or has_literal_times:
        return 1, 0
    phases = times.asi8 % times.freq.n
    return times.freq.n, int(phases[0]) if (phases == phases[0]).all() else _get_calendar_origin(times.freq)


def _get_calendar_origin(frequency: Any) -> int:
    """Return the ordinal at which bins start: the year 0 for years, so that bins start at round years."""
    return -1970 if isinstance(frequency, pd.offsets.YearEnd) else 0


def _compute_ordinals(
    times: pd.Index, period: Any, period_grid: tuple[int, int]
) -> tuple[np.ndarray, Callable[[np.ndarray], pd.Index] | None]:
    """Return each time's ordinal and, if the ordinals count bins, the function that labels the bins."""
    frequency = _parse_frequency(period) if isinstance(period, str) else None
    if not _is_date_index(times):
        if period is None:
            return times.to_numpy(float), None
        if frequency is not None and not isinstance(frequency, pd.offsets.YearEnd):
            raise ValueError(f"period={period!r} needs dates, but the times are numbers")
        width = period if frequency is None else frequency.n
        # Rounding labels the fourth bin of width 0.1 as 0.3, not 0.30000000000000004.
        decimals = 9 - int(np.floor(np.log10(width)))
        bins = np.floor(times.to_numpy(float) / width + 1e-9)
        return bins, lambda ordinals: pd.Index(np.round(ordinals * width, max(decimals, 0)))
    if period is None and not isinstance(times, pd.PeriodIndex):
        return times.as_unit("us").asi8 / 86_400e6, None
    if period is None:
        width, origin = period_grid
    elif frequency is None:
        raise ValueError(f"dates need a calendar period ({', '.join(_FREQUENCIES)}), got {period!r}")
    else:
        times = get_start_dates(times).to_period(frequency)
        width, origin = frequency.n, _get_calendar_origin(frequency) % frequency.n

    def label_bins(ordinals: np.ndarray) -> pd.Index:
        periods = pd.PeriodIndex.from_ordinals(ordinals * width + origin, freq=times.freq)
        return periods if period is None else get_start_dates(periods)

    return ((times.asi8 - origin) // width).astype(float), label_bins
