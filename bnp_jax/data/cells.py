"""Read the cells of an array or a column as numbers or as text."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from bnp_jax.data.labels import factorize_values, format_value

_NUMERIC_INFERRED_TYPES = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}
_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
# A number formatted for display: with separators, a currency, a percent sign, parentheses or a bound.
_FORMATTED_NUMBER = re.compile(r"[-+(<>~$€£¥'\s]*[.,]?\d[\d.,'\u2019\s]*(?:[eE][+-]?\d+)?[-%$€£¥)*\s]*")


def convert_to_array(cells: Any) -> np.ndarray:
    """Convert `cells` to an array of the same shape. Masked entries become NaN; no number becomes text."""
    if isinstance(cells, np.ma.MaskedArray):
        is_missing = np.ma.getmaskarray(cells)
        if cells.dtype.kind in "biufOUT":
            return np.where(
                is_missing, np.nan, cells.data.astype(float if cells.dtype.kind in "biuf" else object)
            )
    if isinstance(cells, list | tuple):
        # Without dtype=object, NumPy converts ["a", nan] to ["a", "nan"].
        return np.array([convert_to_array(c) if np.ma.isMaskedArray(c) else c for c in cells], dtype=object)
    return np.asarray(cells)


def read_cells(cells: np.ndarray, format_location: Callable[[int], str]) -> np.ndarray:
    """Return `cells` [n] as float64 with NaN where missing or, if they are all text, as objects.

    `format_location` maps an index to its location in an error message.
    """
    if cells.dtype.kind in "biuf" or cells.size == 0:
        return cells.astype(np.float64)
    if cells.dtype.kind not in "OUT":
        raise TypeError(
            f"{format_location(0)}: {cells.dtype} values are not supported; convert them to real numbers"
        )
    cells = cells.astype(object)
    present_indices = np.flatnonzero(~pd.isna(cells))
    inferred_type = pd.api.types.infer_dtype(cells[present_indices])
    if inferred_type == "string":
        return cells
    if inferred_type not in _NUMERIC_INFERRED_TYPES:
        _validate_numbers(cells, present_indices, format_location)
    numbers = np.full(len(cells), np.nan)
    numbers[present_indices] = cells[present_indices]
    return numbers


def _validate_numbers(
    cells: np.ndarray, present_indices: np.ndarray, format_location: Callable[[int], str]
) -> None:
    text_indices = [index for index in present_indices if isinstance(cells[index], str)]
    if text_indices:
        index = next(
            (index for index in text_indices if not _NUMBER.fullmatch(cells[index].strip())), text_indices[0]
        )
        raise TypeError(
            f"{format_location(index)}: the text {format_value(cells[index])} is mixed with values that are "
            "not text"
        )
    for index in present_indices:
        cell = cells[index]
        if np.ndim(cell) > 0:
            raise ValueError(
                f"{format_location(index)}: expected one value but found a sequence; are the rows ragged?"
            )
        if not isinstance(cell, int | Fraction | Decimal) and np.asarray(cell).dtype.kind not in "biuf":
            raise TypeError(
                f"{format_location(index)}: {format_value(cell)} is neither a real number nor text"
            )


def parse_numeric_text(cells: np.ndarray, format_location: Callable[[int], str]) -> np.ndarray | None:
    """Parse text `cells` [n] as float64, with NaN where missing or blank; None unless most are number-like.

    A CSV reader returns a whole column as text if one cell is not a number. The error names that cell.
    """
    codes, distinct_texts = factorize_values(cells)
    texts = [unicodedata.normalize("NFKC", text).replace("\u2212", "-").strip() for text in distinct_texts]
    counts = np.bincount(codes[codes >= 0], minlength=len(texts)) * np.array([text != "" for text in texts])
    is_number_like = np.array([_FORMATTED_NUMBER.fullmatch(text) is not None for text in texts], bool)
    if (
        counts.any()
        and 2 * counts[is_number_like].sum() <= counts.sum()
        and 2 * is_number_like.sum() <= len(texts)
    ):
        return None
    for code, text in enumerate(texts):
        if text and not _NUMBER.fullmatch(text):
            remedy = (
                "decimal=, thousands= or a converter" if is_number_like[code] else f"na_values=[{text!r}]"
            )
            raise TypeError(
                f"{format_location(int((codes == code).argmax()))}: the text {distinct_texts[code]!r} is not "
                "a plain number, but the column is numeric. Correct the cell, or read the file with "
                f"{remedy}; if the values are symbols, make the column categorical"
            )
    return np.array([*(float(text or "nan") for text in texts), np.nan])[codes]


def read_numbers(cells: np.ndarray, format_location: Callable[[int], str], reason: str) -> np.ndarray:
    """Return `cells` [n] as float64 with NaN where missing. Non-numeric text raises, citing `reason`."""
    values = read_cells(cells, format_location)
    if values.dtype != object:
        return values
    if (numbers := parse_numeric_text(values, format_location)) is not None:
        return numbers
    is_text = [isinstance(cell, str) and not _NUMBER.fullmatch(cell.strip() or "0") for cell in values]
    index = is_text.index(True)
    raise TypeError(f"{format_location(index)}: found the text {format_value(values[index])}, but {reason}")
