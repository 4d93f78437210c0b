"""Read dates from text, objects and numeric codes, at any year."""

import datetime
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

_ISO_DATE = re.compile(r"\d{4}([-/])\d\d?(?:\1\d\d?(?:[T ].*)?)?$")
_YEAR_MONTH = re.compile(r"(\d{4})[-/]\d\d?$")
_YEAR_LAST_DATE = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})((?:[T ].*)?)$")
_MONTH_NAME_DATE = re.compile(
    r"(?i)(?:\d\d?[-. ]+)?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-. ]+(?:\d\d?,? +)?\d{4}"
    r"(?:,? \d\d?:[\d:]+(?: ?[ap]m)?)?$"
)
_QUARTER = re.compile(r"(\d{4})[- ]?Q([1-4])$")
_UTC_OFFSET = re.compile(r"([T ][\d:.]+) ?(?:Z|[+-]\d\d(?::?\d\d)?)$")
# The fields that follow YYYYMM in a numeric code: NumPy unit, first value, last value.
_CODE_FIELDS = (("D", 1, 31), ("h", 0, 23), ("m", 0, 59), ("s", 0, 59))
MIN_YEAR, MAX_YEAR = 1500, 2200  # the range in which a number is interpreted as a year


def is_date_like(value: Any) -> bool:
    """Return whether `value` is a date object, or text in the form of a date."""
    if not isinstance(value, str):
        return isinstance(value, datetime.date | np.datetime64)
    if year_month := _YEAR_MONTH.match(value.strip()):  # codes such as "4711-1" have this form too
        return MIN_YEAR <= int(year_month[1]) <= MAX_YEAR
    return any(
        pattern.match(value.strip()) for pattern in (_ISO_DATE, _QUARTER, _YEAR_LAST_DATE, _MONTH_NAME_DATE)
    )


def parse_dates(values: Iterable[Any], *, use_local_time: bool) -> pd.DatetimeIndex:
    """Parse date objects or text as naive dates, with NaT for a value that is invalid or ambiguous.

    With `use_local_time` a UTC offset is discarded. Otherwise the time is converted to UTC.
    """
    dates, *alternatives = list_date_interpretations(values, use_local_time=use_local_time)
    return dates if all(map(dates.equals, alternatives)) else dates.where(dates == alternatives[0])


def list_date_interpretations(values: Iterable[Any], *, use_local_time: bool) -> list[pd.DatetimeIndex]:
    """Return the interpretations of `values` as dates: two if day-first and month-first fit every value."""
    values = list(values)
    texts = [value.strip() if isinstance(value, str) else "" for value in values]
    if all(map(_MONTH_NAME_DATE.match, texts)):
        return [pd.to_datetime(texts, format="mixed", errors="coerce")]
    if not all(map(_YEAR_LAST_DATE.match, texts)):
        return [_parse_iso_dates(values, use_local_time)]
    interpretations = [
        _parse_iso_dates([_YEAR_LAST_DATE.sub(template, text) for text in texts], use_local_time)
        for template in (r"\3-\2-\1\4", r"\3-\1-\2\4")
    ]
    return [dates for dates in interpretations if not dates.hasnans] or [
        max(interpretations, key=lambda dates: dates.notna().sum())
    ]


def _parse_iso_dates(values: list[Any], use_local_time: bool) -> pd.DatetimeIndex:
    normalized_values = [_normalize_date(value, use_local_time) for value in values]
    dates = pd.to_datetime(normalized_values, format="ISO8601", errors="coerce", utc=True).tz_localize(None)
    if not dates.hasnans:
        return dates
    # pandas 2 parses arrays in nanoseconds, which span 1677 to 2262. Scalars have no such limit.
    array = dates.as_unit("us").to_numpy(copy=True)
    for row in np.flatnonzero(dates.isna()):
        value = normalized_values[row]
        if value is None or (isinstance(value, str) and not (_ISO_DATE.match(value) or len(value) == 4)):
            break
        try:
            array[row] = pd.Timestamp(value).to_datetime64()
        except ValueError:
            break
    return pd.DatetimeIndex(array)


def _normalize_date(value: Any, use_local_time: bool) -> Any:
    if isinstance(value, str):
        text = _UTC_OFFSET.sub(r"\1", value.strip()) if use_local_time else value.strip()
        if quarter := _QUARTER.match(text):
            return f"{quarter[1]}-{3 * int(quarter[2]) - 2:02}"
        if len(text) == 6 and text.isdigit():
            return f"{text[:4]}-{text[4:]}"
        return text if text[:4].isdigit() else None  # pandas reads "now" and "today" in any format
    if isinstance(value, datetime.datetime) and use_local_time:
        return value.replace(tzinfo=None)
    return value if isinstance(value, datetime.date | np.datetime64) else None


def parse_date_codes(numbers: np.ndarray) -> pd.Index | None:
    """Parse `numbers` as months (YYYYMM) or dates (YYYYMMDD[hh[mm[ss]]]); None unless all are valid."""
    if not (np.all(numbers == np.floor(numbers)) and numbers.min() >= 1e5 and numbers.max() < 1e14):
        return None
    codes = numbers.astype(np.int64)
    field_count = (len(str(codes.max())) - 6) // 2
    years, months = np.divmod(codes // 100**field_count, 100)
    min_year = MIN_YEAR if field_count < 2 else 1900  # ten digits below that are Unix timestamps
    is_valid = (years >= min_year) & (years <= MAX_YEAR) & (months >= 1) & (months <= 12)
    ordinals = (years - 1970) * 12 + months - 1
    dates = ordinals.astype("datetime64[M]").astype("datetime64[s]")
    for field_number, (unit, min_value, max_value) in enumerate(_CODE_FIELDS[:field_count], start=1):
        field = codes // 100 ** (field_count - field_number) % 100
        is_valid &= (field >= min_value) & (field <= max_value)
        dates = dates + (field - min_value).astype(f"timedelta64[{unit}]")
    if not (is_valid & (dates.astype("datetime64[M]").astype(np.int64) == ordinals)).all():
        return None
    return pd.DatetimeIndex(dates) if field_count else pd.PeriodIndex.from_ordinals(ordinals, freq="M")


def get_start_dates(times: pd.Index) -> pd.DatetimeIndex:
    """The start of each period of a PeriodIndex, or a DatetimeIndex unchanged."""
    if not isinstance(times, pd.PeriodIndex):
        return times
    # `start_time` overflows before 1677 in pandas 2.
    return pd.DatetimeIndex(times.asfreq("us", "start").asi8.view("datetime64[us]"))
