"""Validation of the components, groups and channels that a user selects."""

from collections.abc import Iterator, Set
from typing import Any

import numpy as np
import pandas as pd

from bnp_jax.core.validation import validate_count
from bnp_jax.data import Data
from bnp_jax.data.conversion import convert_to_pandas
from bnp_jax.data.keys import GroupKeys, read_group_mask
from bnp_jax.data.labels import format_value
from bnp_jax.infer.sampler import SIZEABLE_FRACTION
from bnp_jax.results.view import FitView

MAX_CELLS = 200_000_000  # of one result: 1.6 GB in float64


def select_components(fit: FitView, components: Any, max_count: int | None = None) -> np.ndarray:
    """Return `components`, one index or several, as an array.

    For None, return the sizeable components, or the ten largest if there are none; at most `max_count`.
    """
    shares = fit.posterior.shares
    if components is None:
        num_selected = (shares > SIZEABLE_FRACTION).sum() or 10
        return np.sort(np.argsort(-shares, kind="stable")[:num_selected][:max_count])
    indices = np.atleast_1d(components).tolist()
    for component in indices:
        validate_count("a component", component, 0, len(shares) - 1)
    if not indices or len(set(indices)) < len(indices):
        raise ValueError(f"components must list at least one, and each once; got {indices}")
    return np.array(indices)


def select_groups(data: Data, groups: Any, max_count: int | None = None) -> np.ndarray:
    """Return the indices of `groups`: one id, several, or a mask [G]. For None, the first `max_count`."""
    if groups is None:
        return np.arange(len(data))[:max_count]
    return _find_selection(data._keys, groups, data._group_type_name, data.num_items)


def select_channels(data: Any, channels: Any) -> np.ndarray:
    """Return the indices of `channels`: one column name or several. For None, the first column."""
    if channels is None:
        return np.arange(1)
    return _find_selection(GroupKeys(data.columns), channels, "column", 0)


def _find_selection(keys: GroupKeys, selection: Any, type_name: str, item_count: int) -> np.ndarray:
    """Return the indices in `keys.ids` of one label, several, or a mask. A split sequence gives all parts."""
    ids = keys.ids
    if getattr(selection, "ndim", None) == 0:
        selection = np.asarray(selection)[()]
    is_one_label = not pd.api.types.is_list_like(selection) or (
        isinstance(selection, tuple) and selection in ids
    )
    if is_one_label:
        selection = [selection]
    elif isinstance(selection, Iterator | Set):
        selection = list(selection)
    # Where the ids are booleans themselves, a list of booleans names them.
    mask = (
        None
        if ids.dtype.kind == "b" and isinstance(selection, list)
        else read_group_mask(selection, keys, type_name, item_count)
    )
    labels = pd.Index(convert_to_pandas(selection), tupleize_cols=False) if mask is None else ids[mask]
    if len(labels) == 0 or not labels.is_unique:
        raise ValueError(f"select at least one {type_name}, and each once")
    indices = ids.get_indexer(labels)
    is_unknown = indices < 0
    if keys.source_ids is not None and is_unknown.any():
        part_indices = np.flatnonzero(keys.source_ids.isin(labels[is_unknown]))
        indices = pd.unique(np.append(indices[~is_unknown], part_indices))
        is_unknown &= ~labels.isin(keys.source_ids)
    if is_unknown.any():
        raise ValueError(
            f"there is no {type_name} {format_value(labels[is_unknown.argmax()])}; "
            f"the first is {format_value(ids[0])}"
        )
    return indices


def compute_interval_quantiles(probability: float) -> list[float]:
    """Return the two quantile levels that bound a central interval of mass `probability`."""
    if not 0 < probability < 1:
        raise ValueError(f"probability must lie between 0 and 1, got {probability}")
    return [(1 - probability) / 2, (1 + probability) / 2]


def validate_result_size(description: str, num_cells: int, remedy: str) -> None:
    """Raise `ValueError` if a result of `num_cells` numbers exceeds `MAX_CELLS`, before it is allocated."""
    if num_cells > MAX_CELLS:
        raise ValueError(
            f"{description} would hold {num_cells:,} numbers, over the limit of {MAX_CELLS:,}: {remedy}"
        )
