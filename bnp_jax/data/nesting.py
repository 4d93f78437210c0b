"""Decide whether the input of Groups or Sequences is one group or a collection of groups."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy, SeriesGroupBy

from bnp_jax.data.conversion import convert_to_pandas
from bnp_jax.data.keys import GroupKeys, unpack_groups

# Repeating strings are words if at most this fraction is distinct and none exceeds this length.
_MAX_DISTINCT_SHARE, _MAX_WORD_LENGTH = 2 / 3, 30
# Lists of equal length may be the rows of a matrix, given at most this width and this many rows per column.
_MAX_ROW_WIDTH, _MIN_ROWS_PER_COLUMN = 32, 10


def list_groups(source: Any, ids: Any, times: Any, container_name: str) -> tuple[list[Any], GroupKeys]:
    """Return the groups of `source` and their keys. `ids` or `times` imply one list entry per group."""
    if isinstance(source, DataFrameGroupBy | SeriesGroupBy):
        raise TypeError(
            f"pass the frame and the name of its group column to {container_name}.from_frame, not a groupby"
        )
    arrays = convert_to_pandas(source)
    if (
        isinstance(arrays, pd.Series)
        and arrays.dtype == object
        and any(map(pd.api.types.is_list_like, arrays))
    ):
        return unpack_groups(source, ids)
    if isinstance(arrays, str) or hasattr(arrays, "__array__"):
        return unpack_groups([arrays], ids)
    if isinstance(arrays, Mapping) or not pd.api.types.is_list_like(arrays, allow_sets=False):
        return unpack_groups(arrays, ids)
    members = list(arrays)
    labels = ids if times is None else times
    is_labelled = labels is not None and not (hasattr(labels, "__len__") and len(labels) == 1 < len(members))
    if not any(pd.api.types.is_list_like(member) for member in members):
        strings = [member for member in members if isinstance(member, str)]
        is_one_group = len(strings) < len(members) or (
            not is_labelled and _is_word_list(strings, container_name)
        )
        return unpack_groups([members] if members and is_one_group else members, ids)
    if not is_labelled:
        _validate_not_rows(members, container_name)
    return unpack_groups(members, ids)


def _is_word_list(strings: list[str], container_name: str) -> bool:
    """Return whether `strings` are the words of one group, rather than groups of characters."""
    distinct_strings = set(strings)
    max_length = max(map(len, distinct_strings), default=0)
    if max_length == 1:
        return True
    if len(distinct_strings) == len(strings) or max_length > _MAX_WORD_LENGTH:
        return False
    if len(distinct_strings) <= _MAX_DISTINCT_SHARE * len(strings):
        return True
    raise ValueError(
        f"a list of {len(strings):,} strings such as {strings[0]!r} is ambiguous: write "
        f"{container_name}([words]) to read each string as a word, or pass ids= to read it as characters"
    )


def _validate_not_rows(members: list[Any], container_name: str) -> None:
    """Raise if `members` look like the rows of one matrix, as from `array.tolist()`."""
    if not all(isinstance(member, list | tuple | np.ndarray) for member in members):
        return
    first_member = members[0]
    if getattr(first_member, "ndim", 1) == 0 or len(first_member) == 0 or np.ndim(first_member[0]) > 0:
        return
    width = len(first_member)
    if width == 1:
        min_row_count = 3 if container_name == "Sequences" else _MIN_ROWS_PER_COLUMN
    elif (
        width <= _MAX_ROW_WIDTH
        and not isinstance(first_member, np.ndarray)
        and isinstance(first_member[0], numbers.Real)
    ):
        min_row_count = _MIN_ROWS_PER_COLUMN * width
    else:
        return
    if len(members) >= min_row_count and all(len(member) == width for member in members):
        plural_name = container_name.lower()
        raise ValueError(
            f"the input would make {len(members):,} {plural_name} of length {width}. If the entries are the "
            f"rows of one matrix, pass {container_name}(np.array(rows)); if they are separate {plural_name}, "
            "pass ids="
        )
