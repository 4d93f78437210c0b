"""Convert tokenised documents to word ids."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Set
from itertools import chain, repeat
from typing import Any

import numpy as np
import pandas as pd

from bnp_jax.data.conversion import convert_to_pandas
from bnp_jax.data.labels import encode_words, format_value, is_default, is_numeric
from bnp_jax.data.limits import validate_size


def flatten_tokens(documents: list[Any], ids: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """Return all tokens as an object array [N], and the length of each document [G]."""
    token_lists = [
        _list_tokens(document, document_id) for document_id, document in zip(ids, documents, strict=True)
    ]
    lengths = np.array([len(tokens) for tokens in token_lists], dtype=np.int64)
    validate_size("documents", num_items=lengths.sum())
    return np.fromiter(chain.from_iterable(token_lists), dtype=object, count=lengths.sum()), lengths


def is_bag_of_words(document: Any) -> bool:
    """Return whether `document` maps words to counts, or is a list of (word, count) pairs as in gensim."""
    return (
        isinstance(document, Mapping)
        or _is_count_series(document)
        or (isinstance(document, list | tuple) and len(document) > 0 and _is_count_pair(document[0]))
    )


def _is_count_series(document: Any) -> bool:
    """Return whether `document` is a Series of counts indexed by word, as from `value_counts`."""
    return (
        isinstance(document, pd.Series)
        and document.dtype.kind in "iuf"
        and document.index.inferred_type == "string"
    )


def _is_count_pair(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[1], numbers.Real)


def _list_tokens(document: Any, document_id: Any) -> list[Any]:
    document = convert_to_pandas(document)
    if isinstance(document, Mapping) or _is_count_series(document):
        return _expand_counts(list(document.items()), document_id)
    if isinstance(document, str | bytes):
        if document.strip():
            raise TypeError(
                f"document {format_value(document_id)} is a string; tokenise it first, as in text.split()"
            )
        return []
    if not isinstance(document, Iterable) and pd.isna(document):
        return []  # `.str.split()` of an empty text cell
    if isinstance(document, Set) or not isinstance(document, Iterable):
        raise TypeError(
            f"document {format_value(document_id)} must be a list of tokens, not {type(document).__name__}"
        )
    tokens = document.tolist() if hasattr(document, "tolist") else list(document)
    return _expand_counts(tokens, document_id) if is_bag_of_words(tokens) else tokens


def _expand_counts(pairs: list[Any], document_id: Any) -> list[Any]:
    for pair in pairs:
        if not (_is_count_pair(pair) and pair[1] >= 0 and float(pair[1]).is_integer()):
            raise ValueError(
                f"document {format_value(document_id)} has the entry {pair!r}, but a bag of words needs "
                "(word, count) pairs with non-negative integer counts, not weights such as TF-IDF"
            )
    validate_size(f"document {format_value(document_id)}", num_items=sum(float(count) for _, count in pairs))
    return list(chain.from_iterable(repeat(word, int(count)) for word, count in pairs))


def encode_tokens(
    tokens: np.ndarray, vocabulary: pd.Index | None, format_location: Callable[[int], str]
) -> tuple[np.ndarray, pd.Index]:
    """Return the codes [N] of `tokens` [N], and the vocabulary that the codes index.

    Integers are word ids, unless `vocabulary` itself contains numbers. Other tokens are encoded into their
    sorted distinct values.
    """
    inferred_type = pd.api.types.infer_dtype(tokens, skipna=False)
    if inferred_type not in ("string", "empty", "integer"):
        expected_type = str if isinstance(tokens[0], str) else (int, np.integer)
        index = next(
            i for i, token in enumerate(tokens) if not isinstance(token, expected_type) or type(token) is bool
        )
        raise TypeError(
            f"{format_location(index)} is {format_value(tokens[index])}; tokens must be all strings or all "
            "integer ids"
        )
    if inferred_type != "integer" or (
        vocabulary is not None and is_numeric(vocabulary) and not is_default(vocabulary)
    ):
        return encode_words(tokens)
    return tokens, resolve_id_vocabulary(tokens, vocabulary, format_location)


def resolve_id_vocabulary(
    word_ids: np.ndarray, vocabulary: pd.Index | None, format_location: Callable[[int], str]
) -> pd.Index:
    """Validate `word_ids` [N] and return `vocabulary`, or if it is None, the range 0 to the largest id."""
    if word_ids.size and word_ids.min() < 0:
        index = int((word_ids < 0).argmax())
        raise ValueError(f"{format_location(index)}: the word id {word_ids[index]} is negative")
    num_words = int(word_ids.max(initial=-1)) + 1
    if vocabulary is None:
        if num_words:
            validate_size(format_location(int(word_ids.argmax())), num_words=num_words)
        return pd.RangeIndex(num_words)
    if num_words > len(vocabulary):
        index = int((word_ids >= len(vocabulary)).argmax())
        raise ValueError(
            f"{format_location(index)}: the word id {word_ids[index]} is out of range for "
            f"{len(vocabulary):,} words"
        )
    return vocabulary
