"""Append data to a data set: new groups, and new items of existing groups."""

import numbers

import numpy as np
import pandas as pd

from bnp_jax.data.base import Data
from bnp_jax.data.corpus import Corpus
from bnp_jax.data.keys import GroupKeys
from bnp_jax.data.labels import (
    build_index,
    build_vocabulary,
    format_value,
    is_default,
    is_generated,
    is_numeric,
    is_permutation,
)
from bnp_jax.data.limits import validate_size
from bnp_jax.data.observations import Observations, Sequences
from bnp_jax.data.ordering import build_part_ids

# A new group that starts with all of its fitted items is an error if they change value at least this often.
_MIN_REPEATED_ITEMS = 20


def join_data(fitted: Data, new_data: Data) -> tuple[Data, np.ndarray]:
    """Join `new_data` to `fitted`. A group with a fitted id continues that group; the others are appended.

    Returns:
        The joined data, and the index [N] of each of its items in `fitted` followed by `new_data`.
    """
    if type(new_data) is not type(fitted):
        raise TypeError(f"more data must be a {type(fitted).__name__} too, got {type(new_data).__name__}")
    if (fitted.times is None) != (new_data.times is None):
        raise ValueError("either both the fitted data and the new data have times, or neither does")
    validate_size(
        "the joined data",
        num_items=fitted.num_items + new_data.num_items,
        num_groups=len(fitted) + len(new_data),
    )
    fitted, new_data = _merge_vocabularies(fitted, new_data)
    new_ids = _resolve_ids(fitted, new_data)
    target_groups = _find_continued_groups(fitted, new_data, new_ids)
    is_new = target_groups < 0
    target_groups[is_new] = len(fitted) + np.arange(is_new.sum())
    groups = np.append(np.arange(len(fitted)), target_groups)
    item_order = np.argsort(np.append(fitted.group_index, target_groups[new_data.group_index]), kind="stable")

    source_ids = _get_source_ids(fitted).append(new_ids[is_new]) if is_new.any() else _get_source_ids(fitted)
    ids = build_index(build_part_ids(source_ids), "the fitted and the new ids together").rename(
        fitted.ids.name
    )
    keys = GroupKeys(
        ids, fitted._has_ids or new_data._has_ids, None, None if source_ids.is_unique else source_ids
    )
    times = fitted.times
    if times is not None and new_data.times is not None and is_new.any():
        times = np.array(pd.concat([pd.Series(times), pd.Series(new_data.times[is_new])]))
    group_counts = {
        name: np.bincount(groups, np.append(getattr(fitted, name), getattr(new_data, name))).astype(np.int64)
        for name in ("lengths", "_unknown_counts")
    }
    joined = fitted._replace(
        values=np.concatenate([fitted.values, new_data.values])[item_order],
        times=times,
        _raw_values=None,
        _order_bounds=_join_order_bounds(fitted, new_data, target_groups),
        **group_counts,
        **keys.get_fields(),
    )
    return joined, item_order


def _merge_vocabularies(fitted: Data, new_data: Data) -> tuple[Data, Data]:
    """Return both data sets in one vocabulary, which is that of `fitted` followed by the new words."""
    vocabulary = fitted.vocabulary
    if vocabulary is None:
        return fitted, new_data.like(fitted)
    if isinstance(new_data, Observations):
        new_data._validate_not_characters(vocabulary)
    if new_data.vocabulary is None:
        new_data = new_data._recode_channel(vocabulary, strict=True)  # type: ignore[attr-defined]
    assert new_data.vocabulary is not None
    new_words = new_data.vocabulary
    if new_data._raw_values is not None and new_words.isin(vocabulary).all():
        # `new_data` was restricted to the fitted words. Drop only the words that `fitted` also dropped.
        new_data = new_data._restore_unknown()
        new_words = _get_used_words(new_data)
        if fitted._raw_vocabulary is not None:
            new_words = new_words[~new_words.isin(fitted._raw_vocabulary)]
    if is_default(vocabulary) and (is_default(new_words) or not is_numeric(new_words)):
        vocabulary = pd.RangeIndex(max(len(vocabulary), len(new_words) * is_numeric(new_words)))
    elif is_numeric(vocabulary) == is_numeric(new_words) and not new_data._has_fixed_width:
        new_words = _get_used_words(new_data) if is_default(new_words) else new_words
        if len(new_words := new_words[~new_words.isin(vocabulary)]):
            vocabulary = build_vocabulary(vocabulary.append(new_words))
    elif is_numeric(new_words) and len(new_words) > len(vocabulary):
        raise ValueError("the new data has more word ids than the fit has words: give it a vocabulary")
    elif not new_data._has_fixed_width and not is_permutation(new_words):
        raise ValueError(
            f"the fitted words, such as {format_value(vocabulary[0])}, and the new words, such as "
            f"{format_value(new_words[0])}, have different types; convert one to the type of the other"
        )
    fitted = fitted._replace(vocabulary=vocabulary)
    return fitted, new_data.like(fitted)


def _get_used_words(data: Data) -> pd.Index:
    assert data.vocabulary is not None
    return data.vocabulary[np.unique(data.values[~np.isnan(data.values)]).astype(np.int64)]


def _get_source_ids(data: Data) -> pd.Index:
    return data.ids if data._source_ids is None else data._source_ids


def _resolve_ids(fitted: Data, new_data: Data) -> pd.Index:
    """Return the source ids [G] of `new_data`. Positional ids continue from the largest fitted integer id."""
    fitted_ids, ids = _get_source_ids(fitted).unique(), _get_source_ids(new_data)
    has_row_numbers = is_generated(ids) and (isinstance(new_data, Corpus) or new_data._row_labels is not None)
    if new_data._has_ids and not has_row_numbers:
        return ids
    if isinstance(new_data, Sequences) and ids.unique().equals(fitted_ids):
        if len(fitted_ids) == 1:
            return ids
        raise ValueError(
            f"the {len(fitted_ids):,} new sequences have no ids, so they could either continue the "
            f"{len(fitted_ids):,} fitted ones or be additional: pass ids=list(range({len(fitted_ids)})) to "
            "continue them, or other ids to add them"
        )
    # A selection of rows, or the result of `take`, keeps its labels if none is a fitted id.
    is_selection = new_data._has_ids or (new_data._source_ids is None and not is_generated(ids))
    if is_selection and not ids.isin(fitted_ids).any():
        return ids
    largest_id = max((label for label in fitted_ids if isinstance(label, numbers.Integral)), default=-1)
    return pd.Index(pd.factorize(ids)[0] + int(largest_id) + 1)


def _find_continued_groups(fitted: Data, new_data: Data, new_ids: pd.Index) -> np.ndarray:
    """Return the index [G] of the fitted group that each group of `new_data` continues, or -1."""
    fitted_ids = _get_source_ids(fitted)
    last_parts = np.flatnonzero(~fitted_ids.duplicated(keep="last"))
    matches = fitted_ids[last_parts].get_indexer(new_ids)
    target_groups = np.where((matches >= 0) & ~new_ids.duplicated(), last_parts[matches], -1)
    for group in np.flatnonzero(target_groups >= 0).tolist():
        target_group, name = target_groups[group], f"{fitted._group_type_name} {format_value(new_ids[group])}"
        if isinstance(fitted, Corpus):
            raise ValueError(
                f"{name} is already in the fitted data: drop it, or give it another id with ids="
            )
        if _starts_with_fitted_items(fitted, target_group, new_data, group):
            raise ValueError(f"the new {name} starts with all of its fitted items: pass only the new ones")
        if fitted._order_bounds is not None and new_data._order_bounds is not None:
            start, end, max_gap = fitted._order_bounds[target_group]
            gap = new_data._order_bounds[group, 0] - end
            is_constant = start == end and fitted.lengths[target_group] > 1  # such as a date of birth
            if gap < 0 or (gap == 0 and not is_constant):
                raise ValueError(
                    f"the new steps of {name} do not start after its last fitted step: pass only later "
                    "steps, or give a separate sequence another id"
                )
            target_groups[group] = -1 if gap > max_gap else target_group
        has_times = (
            fitted.times is not None and new_data.times is not None and not isinstance(fitted, Sequences)
        )
        if has_times and fitted.times[target_group] != new_data.times[group]:  # type: ignore[index]
            raise ValueError(f"{name} has another time in the fitted data: give the new rows another id")
    return target_groups


def _starts_with_fitted_items(fitted: Data, target_group: int, new_data: Data, group: int) -> bool:
    old_values = fitted.values[fitted.offsets[target_group] : fitted.offsets[target_group + 1]]
    new_values = new_data.values[new_data.offsets[group] : new_data.offsets[group + 1]][: len(old_values)]
    change_count = (np.nan_to_num(np.diff(old_values, axis=0)) != 0).any(1).sum()
    return change_count >= _MIN_REPEATED_ITEMS and np.array_equal(old_values, new_values, equal_nan=True)


def _join_order_bounds(fitted: Data, new_data: Data, target_groups: np.ndarray) -> np.ndarray | None:
    if fitted._order_bounds is None and new_data._order_bounds is None:
        return None
    bounds = np.full((max(len(fitted), target_groups.max() + 1), 3), np.nan)
    if fitted._order_bounds is not None:
        bounds[: len(fitted)] = fitted._order_bounds
    new_bounds = (
        np.full((len(new_data), 3), np.nan) if new_data._order_bounds is None else new_data._order_bounds
    )
    bounds[target_groups] = np.where(np.isnan(bounds[target_groups]), new_bounds, bounds[target_groups])
    has_steps = new_data.lengths > 0
    bounds[target_groups[has_steps], 1] = new_bounds[has_steps, 1]
    return bounds
