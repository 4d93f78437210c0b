"""Match words and columns by label, and by position only where one side has no labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bnp_jax.data.headers import find_column_name
from bnp_jax.data.labels import build_index, is_default, is_generated, is_numeric, is_permutation


def match_words(
    source: pd.Index, target: pd.Index, *, is_source_fixed: bool = False, is_target_fixed: bool = False
) -> np.ndarray:
    """Return the index [V] in `target` of each word of `source`, or -1 if it is not in `target`.

    A vocabulary is fixed if it is the unnamed columns of a matrix. Other numbered vocabularies hold word ids,
    and end at the largest id that occurs, so their sizes may differ.
    """
    indices = _find_indices(target, source)
    has_overlap, is_target_default = bool((indices >= 0).any()), is_default(target)
    needs_equal_sizes = (
        is_target_fixed or not is_target_default
        if is_source_fixed
        else is_target_default and not is_numeric(source)
    )
    if needs_equal_sizes and len(source) != len(target):
        raise ValueError(
            f"the data have {len(source):,} {'unnamed columns' if is_source_fixed else 'named words'}, but "
            f"the vocabulary to match has {len(target):,} {'unnamed ' * is_target_default}words, so they "
            "cannot be matched by position; name the words on both sides with vocabulary="
        )
    if needs_equal_sizes and (is_generated(source) or not has_overlap):
        return np.arange(len(source))
    if not is_numeric(target) and is_permutation(source):
        return np.where(source < len(target), source, -1)  # word ids into a vocabulary of text
    return indices


def match_columns(source: pd.Index, target: pd.Index, location: str) -> np.ndarray:
    """Return the index [C] in `source` of each column of `target`. `location` names `source` in errors."""
    indices = _find_indices(source, target)
    if (indices < 0).any():
        names = pd.Index([find_column_name(source, name) for name in target], tupleize_cols=False)
        indices = _find_indices(source, names) if names.is_unique else indices
    if len(source) == len(target) and (indices >= 0).all() and not is_generated(source):
        return indices
    is_unnamed = (is_default(source) or is_default(target)) and (indices < 0).all()
    if not (is_unnamed or is_generated(source) or is_generated(target)):
        raise ValueError(f"{location} has the columns {source.tolist()}, but {target.tolist()} are expected")
    if len(source) != len(target):
        raise ValueError(f"{location} has {len(source)} channels, but {len(target)} are expected")
    return np.arange(len(source))


def _find_indices(index: pd.Index, labels: pd.Index) -> np.ndarray:
    """Return the position of each of `labels` in `index`, or -1. The integer 1 matches a CSV header's "1"."""
    for integer_labels, text_labels in (index, labels), (labels, index):
        if (
            integer_labels.dtype.kind in "iu"
            and text_labels.inferred_type == "string"
            and all(map(str.isdigit, text_labels))
        ):
            return index.astype(str).get_indexer(labels.astype(str))
    return index.get_indexer(labels)


def align_to_columns(values: Any, columns: pd.Index, name: str) -> Any:
    """Return a Series or mapping as an array [C] in the order of `columns`; other objects unchanged."""
    if not isinstance(values, pd.Series | Mapping):
        return values
    series = pd.Series(values)
    return series.to_numpy()[match_columns(build_index(series.index, name), columns, name)]
