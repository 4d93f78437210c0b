"""Detect the parts of a CSV file's frame that are not measurements: ids, padding, totals and titles."""

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bnp_jax.data.labels import format_value

# The names that pandas and polars give a column whose header is blank.
_BLANK_NAME = re.compile(r"\s*|Unnamed: \d+(?:\.\d+)?|_duplicated_\d+")
_ID_NAME = re.compile(r"(?i:.+[_ .-](?:id|idx|index)|level_\d|rownames|docid|docno)|.*[a-z](?:Id|ID)")
_ID_WORDS = ("id", "index", "idx")
# In a count matrix these are also ordinary words, so the column's values are checked too.
_DOCUMENT_WORDS = (*_ID_WORDS, "doc", "document", "row")
_TIME_WORDS = ("year", "date", "time", "month", "timestamp", "datetime")
_TOTAL_NAMES = ("total", "totals", "grand total", "sum", "all")
# With fewer rows, counts are often distinct by chance, so only the leading and last columns can be ids.
_MIN_ROWS_FOR_EVIDENCE, _MAX_LEADING_COLUMNS = 10, 3


def normalize_text(label: Any) -> Any:
    """Return a text `label` in NFC form, stripped, with no-break spaces replaced; other labels unchanged."""
    return (
        unicodedata.normalize("NFC", label).replace("\xa0", " ").strip() if isinstance(label, str) else label
    )


def find_column_name(labels: pd.Index, name: Any) -> Any:
    """Return `name`, or if it is not in `labels`, the only label equal to it ignoring case and padding."""
    if not isinstance(name, str) or name in labels:
        return name
    key = normalize_text(name).casefold()
    matches = [
        label for label in labels if isinstance(label, str) and normalize_text(label).casefold() == key
    ]
    return matches[0] if len(matches) == 1 else name


def strip_header(frame: pd.DataFrame) -> pd.DataFrame:
    """Strip the column names of `frame` if all but the first have surrounding spaces, as after ", "."""
    names = frame.columns
    if not all(isinstance(name, str) and name != name.strip() for name in names[len(names) > 1 :]):
        return frame
    stripped = names.map(normalize_text)
    return frame.set_axis(stripped, axis=1) if stripped.is_unique else frame


def validate_header(frame: pd.DataFrame, location: str) -> None:
    """Raise if the column names show that the file was read with the wrong delimiter or header row."""
    names = [name for name in (*frame.index.names, *frame.columns) if isinstance(name, str)]
    if len(names) == 1 and (delimiter := re.search(r"[;\t|]", names[0])):
        raise ValueError(
            f"the header of {location} is the single name {names[0][:60]!r}: read the file with "
            f"sep={delimiter[0]!r}, and with decimal=',' if its numbers have decimal commas"
        )
    # In a count matrix, "" and "\n" are words. Below a title, the real header makes every column text.
    has_title = any(
        _has_blank_name(name) and (name.strip() or dtype.kind not in "iuf")
        for name, dtype in drop_padding_columns(frame).dtypes.iloc[1:].items()
    )
    if names and (has_title or names[0].startswith(("sep=", "```"))):
        raise ValueError(
            f"the header of {location} is {names[:4]}, which lacks column names: if the file starts with a "
            "title or has two header rows, read it with skiprows=; otherwise name or drop the unnamed columns"
        )


def drop_padding_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop the unnamed, empty columns of `frame`, which trailing delimiters produce."""
    is_padding = [
        _has_blank_name(name) and frame.iloc[:, index].isna().all()
        for index, name in enumerate(frame.columns)
    ]
    return frame.loc[:, ~np.array(is_padding)] if any(is_padding) else frame


def drop_empty_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows of `frame` in which every cell is missing, which spreadsheets append."""
    if frame.shape[1] == 0 or not frame.iloc[:, 0].hasnans:
        return frame
    return frame.dropna(how="all")


def validate_channels(frame: pd.DataFrame, location: str) -> None:
    """Raise if one of the channels, which were chosen by default, holds row numbers or ids."""
    for index, name in enumerate(frame.columns if frame.shape[1] > 1 else ()):
        if has_time_name(name) and _is_time_axis(frame.iloc[:, index]):
            raise ValueError(
                f"column {name!r} of {location} looks like a time axis, not a channel: pass it to from_frame "
                "as order= or time=, or list the channels with columns="
            )
        has_id_name = isinstance(name, str) and (
            name.strip().lower() in _ID_WORDS or _ID_NAME.fullmatch(name)
        )
        if _has_blank_name(name) or (has_id_name and _has_id_values(frame.iloc[:, index], name)):
            raise ValueError(
                f"column {format_value(name)} of {location} looks like row numbers or ids, not a channel: "
                "drop it, read it as the index (index_col=), or list the channels with columns="
            )


def validate_word_columns(frame: pd.DataFrame, vocabulary: pd.Index | None) -> None:
    """Raise if a column of a count matrix holds ids or times, unless `vocabulary` lists it as a word."""
    if vocabulary is None:
        validate_header(frame, "the counts")
    for index, name in enumerate(frame.columns):
        if not isinstance(name, str):
            continue
        word = name.strip().lower()
        has_id_name = _has_blank_name(name) or _ID_NAME.fullmatch(name)
        is_first_or_last = index in (0, frame.shape[1] - 1)
        if not (has_id_name or is_first_or_last or word in _DOCUMENT_WORDS or has_time_name(name)):
            continue
        values = np.asarray(frame.iloc[:, index])
        if values.dtype.kind not in "iuf" or (vocabulary is not None and name in vocabulary):
            continue
        is_interior = _MAX_LEADING_COLUMNS <= index < frame.shape[1] - 1
        has_evidence = len(values) >= _MIN_ROWS_FOR_EVIDENCE or not is_interior
        is_key = has_evidence and len(np.unique(values)) == len(values)
        if (
            (is_key and has_id_name)
            or (is_key and word in _DOCUMENT_WORDS and len(values) > 2)
            or (has_time_name(name) and values.min() >= 1000)
            or (len(values) >= _MIN_ROWS_FOR_EVIDENCE and (np.diff(values) == 1).all())
        ):
            raise ValueError(
                f"column {format_value(name)} looks like document ids or times, not the counts of a word: "
                "drop it, or pass it as ids= or times=. If it is a word, pass vocabulary=frame.columns"
            )


def validate_no_totals(counts: sparse.csr_array, ids: pd.Index, words: pd.Index) -> None:
    """Raise if the last row or column of `counts` [G, V] has a name like "total" and sums the others."""
    for axis_name, labels, matrix in ("row", ids, counts), ("column", words, counts.T):
        if len(labels) > 2 and str(labels[-1]).strip().lower() in _TOTAL_NAMES:
            last_counts = matrix[[len(labels) - 1]].sum(axis=0)
            if last_counts.any() and (matrix.sum(axis=0) == 2 * last_counts).all():
                raise ValueError(
                    f"the last {axis_name} of the counts, {format_value(labels[-1])}, is the sum of the "
                    "others: drop it"
                )


def has_time_name(name: object) -> bool:
    """Return whether the column name `name`, such as "year", denotes times."""
    return isinstance(name, str) and name.strip().lower() in _TIME_WORDS


def _is_time_axis(column: pd.Series) -> bool:
    values = column.dropna()
    is_monotonic = values.dtype.kind in "iuf" and (
        values.is_monotonic_increasing or values.is_monotonic_decreasing
    )
    return is_monotonic and len(values) > 4 and values.is_unique


def _has_blank_name(name: object) -> bool:
    return isinstance(name, str) and _BLANK_NAME.fullmatch(name) is not None


def _has_id_values(column: pd.Series, name: str) -> bool:
    """Return whether `column`, whose `name` denotes an id, also has values that could be ids."""
    values = np.asarray(column.dropna())
    if values.dtype.kind not in "iuf" or (values != np.floor(values)).any():
        return False
    # "Index" also names measurements, such as an air quality index.
    return not name.strip().lower().endswith("index") or (len(values) > 2 and len(set(values)) == len(values))
