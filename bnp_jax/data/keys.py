"""The labels that identify groups, and the alignment of per-group values (times, masks) to them."""

from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bnp_jax.data.conversion import convert_to_pandas, get_row_labels
from bnp_jax.data.labels import (
    build_index,
    factorize_values,
    format_value,
    is_default,
    is_generated,
    is_numeric,
)
from bnp_jax.data.limits import validate_size


class GroupKeys(NamedTuple):
    """The labels of G groups.

    Attributes:
        ids: the unique id of each group, [G].
        has_ids: False if the input had no labels, so that `ids` only number the groups.
        row_labels: the index [G] of the pandas input, which the other columns of its frame share; or None.
        source_ids: the id [G] of the sequence that each group is a part of; None if no sequence is split.
    """

    ids: pd.Index
    has_ids: bool = True
    row_labels: pd.Index | None = None
    source_ids: pd.Index | None = None

    def select_groups(self, indices: np.ndarray) -> "GroupKeys":
        """Return the keys of the groups at `indices`."""
        row_labels, source_ids = (
            None if labels is None else labels[indices] for labels in (self.row_labels, self.source_ids)
        )
        return GroupKeys(self.ids[indices], self.has_ids, row_labels, source_ids)

    def get_fields(self) -> dict[str, Any]:
        """Return the keys as fields of `Data`."""
        return {name if name == "ids" else f"_{name}": value for name, value in self._asdict().items()}


def read_group_keys(source: Any, ids: Any, group_count: int) -> tuple[GroupKeys, np.ndarray | None]:
    """Return the keys of the groups of `source`: `ids` if given, or else its mapping keys or index.

    Returns:
        The keys, and the index [G] in `source` of each group if `ids` reorders its labels, else None.
    """
    row_labels = get_row_labels(source)
    labels = build_index(source.keys(), "ids") if isinstance(source, Mapping) else row_labels
    if ids is None:
        if labels is not None and (is_repeated := labels.duplicated()).any():
            row = is_repeated.argmax()
            raise ValueError(
                f"the index has a duplicate, {format_value(labels[row])}, at row {row}, so it cannot give "
                "the ids: pass ids=, or use .reset_index(drop=True)"
            )
        return GroupKeys(build_index(labels, "ids", group_count), labels is not None, row_labels), None
    id_row_labels, ids = get_row_labels(ids), build_index(ids, "ids", group_count)
    if row_labels is not None and id_row_labels is not None:
        indices = _find_labels(id_row_labels, row_labels)
        return GroupKeys(ids if indices is None else build_index(ids[indices], "ids"), True, row_labels), None
    # An integer index may be row numbers that equal the ids by coincidence.
    is_labelled = labels is not None and (row_labels is None or not is_numeric(labels))
    if is_labelled and (order := _find_labels(labels, ids)) is not None:
        return GroupKeys(ids, True, None if row_labels is None else row_labels[order]), order
    return GroupKeys(ids, True, id_row_labels if row_labels is None else row_labels), None


def unpack_groups(groups: Any, ids: Any) -> tuple[list[Any], GroupKeys]:
    """List the members of a collection, with their keys."""
    collection = convert_to_pandas(groups)
    if isinstance(collection, set | frozenset) or not isinstance(collection, Iterable):
        raise TypeError(f"expected a list or dict of groups, not {type(groups).__name__}")
    members = list(collection.values() if isinstance(collection, Mapping) else collection)
    if not members:
        raise ValueError("no data: the collection is empty")
    validate_size("data", num_groups=len(members))
    keys, order = read_group_keys(groups, ids, len(members))
    return members if order is None else [members[index] for index in order], keys


def align_to_groups(values: Any, keys: GroupKeys, name: str, item_count: int) -> Any:
    """Return per-group `values` in the order of `keys.ids`. Only a Series or mapping is reordered, by label.

    `name` is the parameter, for errors. `item_count` is N: a Series of that length may be a per-item column.
    """
    if isinstance(values, Mapping):  # its keys can only be ids
        values = pd.Series(list(values.values()), build_index(values.keys(), name).rename("id"))
        keys = keys._replace(has_ids=True, row_labels=None)
    index, values = get_row_labels(values), convert_to_pandas(values)
    if not isinstance(values, list | tuple) and getattr(values, "ndim", 0) != 1:
        return values
    if keys.source_ids is not None and (
        len(values) != len(keys.ids) if index is None else not keys.ids.isin(index).all()
    ):
        codes, source_ids = factorize_values(keys.source_ids)
        source_keys = keys.select_groups(np.unique(codes, return_index=True)[1])
        source_keys = source_keys._replace(ids=source_ids.rename(keys.ids.name), source_ids=None)
        values = align_to_groups(values, source_keys, name, item_count)
        return np.asarray(values)[codes] if len(values) == len(source_ids) else values
    if index is None or index.equals(keys.ids):
        return values
    return values.iloc[_match_index(values, index, keys, name, item_count)]


def _match_index(
    values: pd.Series, index: pd.Index, keys: GroupKeys, name: str, item_count: int
) -> np.ndarray:
    """Return the position [G] in `values` of each group's entry."""
    ids, row_labels = keys.ids, keys.row_labels
    by_id, by_position = _find_labels(index, ids), np.arange(len(index))
    has_group_length, may_be_row_numbers = len(index) == len(ids), index.name is None and is_numeric(index)

    def resolve_ambiguity(alternative: np.ndarray) -> np.ndarray:
        if by_id is None or np.array_equal(values.iloc[by_id], values.iloc[alternative]):
            return alternative
        raise ValueError(
            f"{name} is a Series whose index could be either the ids or row numbers, and the two "
            "interpretations differ: pass .to_dict() to match by id, or .to_numpy() to match by position"
        )

    if row_labels is not None and index.name == row_labels.name:
        if index.equals(row_labels):
            return by_position
        if (by_row_label := _find_labels(index, row_labels)) is not None:
            return resolve_ambiguity(by_row_label)
    if not keys.has_ids and has_group_length and (may_be_row_numbers or by_id is None):
        return resolve_ambiguity(by_position)
    if may_be_row_numbers and not has_group_length and (is_default(index) or len(index) == item_count):
        raise ValueError(
            f"{name} has {len(index):,} entries, but the data need {len(ids):,}, one for each id; "
            "to match by id, pass .to_dict()"
        )
    if by_id is not None:
        return by_id
    is_missing = ~ids.isin(index)
    if may_be_row_numbers and has_group_length and (is_default(index) or is_missing.all()):
        return by_position
    if not is_missing.any():
        duplicate = format_value(index[index.duplicated().argmax()])
        raise ValueError(f"{name} is matched by id, but its index has a duplicate, {duplicate}")
    raise ValueError(
        f"{name} is matched by id, but is missing {is_missing.sum():,} of the {len(ids):,} ids, such as "
        f"{format_value(ids[is_missing.argmax()])}; its labels start with {index[:3].tolist()}. "
        "To match by position, pass an array"
    )


def _find_labels(index: pd.Index, labels: pd.Index) -> np.ndarray | None:
    """Return the positions of `labels` in `index`, or None unless `index` is unique and contains them all."""
    if not index.is_unique:
        return None
    positions = index.get_indexer(labels)
    return positions if (positions >= 0).all() else None


def read_group_times(times: Any, keys: GroupKeys, group_type_name: str, item_count: int) -> np.ndarray | None:
    """Copy one time per group into an array [G]."""
    if times is None:
        return None
    # A column of the frame that `ids` came from has a default index, which may equal the ids by coincidence.
    has_default_index = (
        isinstance(times, pd.Series) and times.index.name is None and is_generated(times.index)
    )
    times = align_to_groups(
        times, keys._replace(has_ids=False) if has_default_index else keys, "times", item_count
    )
    if not pd.api.types.is_list_like(times) or isinstance(times, Set) or getattr(times, "ndim", 1) != 1:
        raise TypeError(f"times must be a 1-D sequence with one entry per {group_type_name}")
    # pandas detects missing values that NumPy does not, such as a NaN among strings or a masked entry.
    series = pd.Series(times)
    if len(series) != len(keys.ids):
        raise ValueError(f"times has {len(series):,} entries, but the data need {len(keys.ids):,}")
    is_invalid = series.isna().to_numpy()
    if series.dtype.kind == "f":
        is_invalid = is_invalid | np.isinf(series.to_numpy(float, na_value=np.nan))
    if is_invalid.any():
        row = is_invalid.argmax()
        raise ValueError(
            f"times is missing or infinite at row {row} ({group_type_name} {format_value(keys.ids[row])})"
        )
    return np.array(times if isinstance(times, np.ndarray) else series)


def read_group_mask(
    selection: Any, keys: GroupKeys, group_type_name: str, item_count: int
) -> np.ndarray | None:
    """Return `selection` as a boolean mask [G] in the order of `keys.ids`, or None if it is not a mask.

    Zeros and ones are a mask if they cannot be a list of distinct groups: they repeat, or have labels.
    """
    entries = convert_to_pandas(selection)
    if not pd.api.types.is_list_like(entries, allow_sets=False) or getattr(entries, "ndim", 1) != 1:
        return None
    entries = pd.Series(list(entries.values()) if isinstance(entries, Mapping) else entries)
    present_entries = entries.dropna().astype(object)
    inferred_type = pd.api.types.infer_dtype(present_entries)
    if inferred_type in ("integer", "floating"):
        index = get_row_labels(selection)
        is_labelled = isinstance(selection, Mapping) or (index is not None and index.name is not None)
        is_list = len(entries) <= 2 and not is_labelled
        if is_list or not present_entries.isin([0, 1]).all():
            return None
    elif inferred_type != "boolean":
        return None
    mask = pd.Series(align_to_groups(selection, keys, "the mask", item_count))
    if len(mask) != len(keys.ids):
        raise ValueError(
            f"a mask needs one entry per {group_type_name}, {len(keys.ids):,}, but has {len(mask):,}"
        )
    if mask.hasnans:
        raise ValueError(
            f"the mask is missing for {group_type_name} {format_value(keys.ids[mask.isna().argmax()])}"
        )
    return mask.to_numpy(bool)
