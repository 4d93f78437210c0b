"""Validate the labels of data: ids, words and column names."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bnp_jax.data.conversion import convert_to_pandas
from bnp_jax.data.limits import validate_size


def format_value(value: Any) -> str:
    """Return the repr of a label or a cell, with a NumPy scalar converted to its Python type."""
    return repr(value.item() if isinstance(value, np.number | np.str_ | np.bool_) else value)


def is_default(labels: pd.Index) -> bool:
    """Return whether `labels` are 0, 1, 2, ... in that order, in any type of Index."""
    return labels.dtype.kind in "iu" and labels.equals(pd.RangeIndex(len(labels)))


def is_permutation(labels: pd.Index) -> bool:
    """Return whether `labels` are 0, 1, 2, ... in any order."""
    return labels.dtype.kind in "iu" and is_default(labels.sort_values())


def is_generated(labels: pd.Index) -> bool:
    """Return whether `labels` are the RangeIndex 0, 1, 2, ... that represents an axis without labels."""
    return isinstance(labels, pd.RangeIndex) and is_default(labels)


def is_numeric(labels: pd.Index) -> bool:
    """Return whether `labels` have a real numeric dtype."""
    return labels.dtype.kind in "iuf"


def materialize_labels(labels: pd.Index) -> pd.Index:
    """Return `labels` in an Index that is not a RangeIndex, so that `is_generated` is false.

    pandas 3 also returns a RangeIndex for a selection such as `frame[[0, 1]]`, whose labels are meaningful.
    """
    return pd.Index(labels.to_numpy(), name=labels.name) if isinstance(labels, pd.RangeIndex) else labels


def build_index(labels: Any, name: str, expected_length: int | None = None) -> pd.Index:
    """Copy `labels` into a unique Index without missing entries. None gives `RangeIndex(expected_length)`."""
    if labels is None:
        return pd.RangeIndex(expected_length)
    labels = convert_to_pandas(labels)
    if isinstance(labels, str | bytes | set | frozenset) or not isinstance(labels, Iterable):
        raise TypeError(f"{name} must be an ordered sequence of labels, not {type(labels).__name__}")
    if getattr(labels, "ndim", 1) != 1:
        raise ValueError(f"{name} must be 1-D, but has {labels.ndim} dimensions")  # type: ignore[attr-defined]
    index = pd.Index(labels, copy=True, tupleize_cols=False)
    if isinstance(index, pd.CategoricalIndex):
        index = pd.Index(np.asarray(index), name=index.name)
    if expected_length is not None and len(index) != expected_length:
        raise ValueError(f"{name} has {len(index):,} entries, but the data need {expected_length:,}")
    if index.hasnans:
        raise ValueError(f"{name} has a missing entry at position {index.isna().argmax()}")
    if not index.is_unique:
        position = index.duplicated().argmax()
        raise ValueError(
            f"{name} has a duplicate, {format_value(index[position])}, at position {position}; each must be "
            "unique"
        )
    return index


def build_vocabulary(words: Any, expected_length: int | None = None) -> pd.Index:
    """Build a vocabulary from words, or a mapping from word to id (scikit-learn) or id to word (gensim)."""
    if isinstance(words, pd.Series) and words.dtype.kind in "iu" and words.index.inferred_type == "string":
        build_index(words.index, "vocabulary")
        words = words.to_dict()
    if isinstance(words, Mapping):
        expected_ids = set(range(len(words)))
        if set(words.values()) == expected_ids:
            words = sorted(words, key=words.__getitem__)
        elif set(words.keys()) == expected_ids:
            words = [words[word_id] for word_id in range(len(words))]
        else:
            raise ValueError("a vocabulary given as a mapping must pair the words with the ids 0, 1, 2, ...")
    vocabulary = build_index(words, "vocabulary", expected_length)
    validate_size("vocabulary", num_words=len(vocabulary))
    return vocabulary


def factorize_values(values: Any) -> tuple[np.ndarray, pd.Index]:
    """Return the codes [N] of `values` [N], -1 where missing, and the distinct values by first appearance."""
    if values.dtype == object or isinstance(values.dtype, pd.StringDtype):
        # pandas hashes an array of strings as C strings, which end at a NUL. One None disables that.
        codes, distinct_values = pd.factorize(np.append(np.asarray(values, object), np.array([None])))
        return codes[:-1], pd.Index(distinct_values.tolist(), tupleize_cols=False)
    codes, distinct_values = pd.factorize(values)
    return codes, pd.Index(distinct_values)


def encode_words(words: np.ndarray) -> tuple[np.ndarray, pd.Index]:
    """Return the codes [N] of `words` [N], -1 where missing, and their sorted vocabulary [V]."""
    codes, distinct_values = factorize_values(words)
    try:
        vocabulary = build_vocabulary(sorted(distinct_values))
    except TypeError:  # categories may mix types
        vocabulary = build_vocabulary(distinct_values)
    return np.append(vocabulary.get_indexer(distinct_values), -1)[codes], vocabulary
