"""Documents as word ids."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from scipy import sparse

from bnp_jax.data.base import Data
from bnp_jax.data.conversion import convert_to_pandas
from bnp_jax.data.counts import read_counts
from bnp_jax.data.keys import GroupKeys, read_group_times, unpack_groups
from bnp_jax.data.labels import format_value, is_default
from bnp_jax.data.matching import match_words
from bnp_jax.data.readers import read_ldac, read_uci
from bnp_jax.data.text_files import Path
from bnp_jax.data.tokens import encode_tokens, flatten_tokens, is_bag_of_words
from bnp_jax.data.vocabulary_files import read_vocabulary, validate_word_order


@jax.tree_util.register_static
class Corpus(Data):
    """G documents with N tokens in total. `values` is int32 [N]: ids into `vocabulary` [V].

    Every constructor takes `times` [G] and `ids` [G], one for each document.
    """

    vocabulary: pd.Index

    _group_type_name = "document"
    _item_type_name = "token"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("build a Corpus with Corpus.from_counts, from_tokens, from_ldac or from_uci")

    @classmethod
    def from_counts(cls, matrix: Any, *, vocabulary: Any = None, times: Any = None, ids: Any = None) -> Self:
        """Build from integer counts [G, V]: sparse, dense, a DataFrame of ids by words, or bags of words.

        `vocabulary` names the columns of a matrix. The named columns of a DataFrame are matched to it.
        """
        if isinstance(matrix, Iterable) and not hasattr(matrix, "shape") and not isinstance(matrix, Mapping):
            matrix = list(matrix)
        is_collection = isinstance(matrix, list | Mapping | pd.Series) and not sparse.issparse(matrix)
        if is_collection and any(
            map(is_bag_of_words, matrix.values() if isinstance(matrix, Mapping) else matrix)
        ):
            return cls.from_tokens(matrix, vocabulary=vocabulary, times=times, ids=ids)
        if not hasattr(matrix, "columns"):
            validate_word_order(vocabulary)
        vocabulary = read_vocabulary(vocabulary)
        counts, keys, words = read_counts(matrix, ids, vocabulary)
        values = np.repeat(counts.indices.astype(np.int32), counts.data)
        corpus = cls._from_values(values, counts.sum(axis=1), words, times, keys)
        if vocabulary is None:
            return corpus._replace(_has_fixed_width=is_default(words))
        if words.equals(vocabulary):
            return corpus
        indices = match_words(words, vocabulary, is_source_fixed=is_default(words))
        if (indices < 0).all():
            raise ValueError(
                "vocabulary is matched by name, but has no column of the frame, such as "
                f"{format_value(words[0])}; to rename the columns by position, pass frame.to_numpy()"
            )
        corpus = corpus._recode_tokens(indices[corpus.values], vocabulary)
        return corpus._replace(values=corpus.values[np.lexsort((corpus.values, corpus.group_index))])

    @classmethod
    def from_tokens(
        cls, documents: Any, *, vocabulary: Any = None, times: Any = None, ids: Any = None
    ) -> Self:
        """Build from a list, dict, Series or generator of token lists, keeping the order of the tokens.

        Tokens are all strings or all integer word ids. A document may also be a bag of (word, count) pairs,
        or missing, which is empty. The vocabulary is sorted unless one is given;
        words that are not in a given one are dropped and counted in `num_unknown`.
        """
        if isinstance(convert_to_pandas(documents), pd.DataFrame):
            raise TypeError("pass the column of token lists, or use Corpus.from_counts for a frame of counts")
        documents, keys = unpack_groups(documents, ids)
        tokens, lengths = flatten_tokens(documents, keys.ids)
        corpus = cls._from_values(tokens, lengths, None, times, keys)
        if not isinstance(tokens[0], str):
            validate_word_order(vocabulary)
        vocabulary = read_vocabulary(vocabulary)
        codes, words = encode_tokens(tokens, vocabulary, corpus.locate)
        corpus = corpus._replace(values=codes.astype(np.int32), vocabulary=words)
        if vocabulary is not None and words is not vocabulary:
            corpus = corpus._recode_tokens(vocabulary.get_indexer(words)[corpus.values], vocabulary)
        if corpus.num_items == 0:
            raise ValueError(f"no data: none of the tokens, such as {tokens[0]!r}, is in the vocabulary")
        return corpus

    @classmethod
    def from_ldac(cls, path: Path, *, vocabulary: Any = None, times: Any = None, ids: Any = None) -> Self:
        """Read an LDA-C file, plain or compressed. `vocabulary` is a sequence or a file of words."""
        counts, words = read_ldac(path, vocabulary)
        return cls.from_counts(counts, vocabulary=words, times=times, ids=ids)

    @classmethod
    def from_uci(cls, path: Path, *, vocabulary: Any = None, times: Any = None, ids: Any = None) -> Self:
        """Read a UCI bag-of-words file, plain or compressed. `vocabulary` is as in `from_ldac`."""
        counts, words = read_uci(path, vocabulary)
        return cls.from_counts(counts, vocabulary=words, times=times, ids=ids)

    def counts(self) -> sparse.csr_array:
        """Return a new int64 matrix [G, V] with the count of each word in each document."""
        ones = np.ones(self.num_items, dtype=np.int64)
        shape = self.num_groups, len(self.vocabulary)
        return sparse.csr_array((ones, (self.group_index, self.values)), shape=shape)

    def like(self, reference: Data) -> Self:
        """Return this corpus in the vocabulary of `reference`. Unknown words are dropped and counted."""
        if reference.vocabulary is not None:
            indices = match_words(
                self.vocabulary,
                reference.vocabulary,
                is_source_fixed=self._has_fixed_width,
                is_target_fixed=reference._has_fixed_width,
            )
            corpus = self._recode_tokens(indices[self.values], reference.vocabulary)
            return corpus._replace(_has_fixed_width=reference._has_fixed_width)
        if is_default(self.vocabulary) and reference.values.shape[1] == 1:
            return self  # both have word ids without names
        raise ValueError(f"these data hold words, but the reference, {reference!r}, holds numbers")

    @classmethod
    def _from_values(
        cls, values: np.ndarray, lengths: np.ndarray, vocabulary: pd.Index | None, times: Any, keys: GroupKeys
    ) -> Self:
        if values.size == 0:
            raise ValueError("no data: every document is empty")
        return cls._from_fields(
            values=values,
            lengths=lengths,
            times=read_group_times(times, keys, cls._group_type_name, len(values)),
            vocabulary=vocabulary,
            _unknown_counts=np.zeros_like(lengths),
            _has_literal_times=False,
            **keys.get_fields(),
        )

    @property
    def _raw_lengths(self) -> np.ndarray:
        return self.lengths + self._unknown_counts

    def _recode_tokens(self, codes: np.ndarray, vocabulary: pd.Index) -> Self:
        """Replace the word ids with `codes` [N] into `vocabulary`, dropping the tokens whose code is -1."""
        fields = self._record_unknown(codes < 0)
        lengths = self._raw_lengths - fields["_unknown_counts"]
        return self._replace(
            values=codes[codes >= 0].astype(np.int32), lengths=lengths, vocabulary=vocabulary, **fields
        )
