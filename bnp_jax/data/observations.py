"""Rows of numbers or symbols: exchangeable in Groups, ordered in Sequences."""

import re
from functools import partial
from typing import Any, ClassVar, Self

import jax
import numpy as np
import pandas as pd

from bnp_jax.data.arrays import RawData, stack_groups
from bnp_jax.data.base import Data
from bnp_jax.data.cells import parse_numeric_text, read_cells, read_numbers
from bnp_jax.data.frames import read_frame
from bnp_jax.data.keys import GroupKeys, read_group_times
from bnp_jax.data.labels import (
    build_index,
    build_vocabulary,
    encode_words,
    format_value,
    is_default,
    is_numeric,
)
from bnp_jax.data.matching import match_columns, match_words
from bnp_jax.data.nesting import list_groups
from bnp_jax.data.ordering import StepTimes, build_part_ids, find_breaks
from bnp_jax.data.vocabulary_files import read_vocabulary

_INTEGER = re.compile(r"[+-]?[0-9]+")


class Observations(Data):
    """The base class of Groups and Sequences. `values` is float64 [N, C], with NaN where missing.

    A single channel may hold symbols; `values` are then their codes into `vocabulary`.

    Attributes:
        columns: the name of each channel, [C].
    """

    columns: pd.Index

    _is_ordered: ClassVar[bool]

    def __init__(
        self, arrays: Any, *, times: Any = None, ids: Any = None, columns: Any = None, vocabulary: Any = None
    ) -> None:
        """Build from a list or dict of arrays or DataFrames, each [rows] or [rows, C].

        A single array, DataFrame, str or flat list of numbers or words is one group. A str is read as its
        characters. `times` and `ids` are [G]. `columns` [C] names the channels of arrays, or selects those of
        frames. Symbols that are not in a given `vocabulary` become missing, and are counted in `num_unknown`.
        """
        groups, keys = list_groups(arrays, ids, times, type(self).__name__)
        raw_data, lengths = stack_groups(
            groups, keys.ids, columns, self._group_type_name, is_ordered=self._is_ordered
        )
        self.__setstate__(self._from_raw_data(raw_data, lengths, keys, times, vocabulary).__getstate__())

    def locate(self, item: int, channel: int | None = None) -> str:
        """Return the location of `values[item, channel]` in the input, for errors. Indices are 0-based."""
        location = super().locate(item)
        return location if channel is None else f"{location}, column {format_value(self.columns[channel])}"

    def like(self, reference: Data) -> Self:
        """Return these data in the columns and vocabulary of `reference`. Unknown symbols become missing."""
        columns = reference.columns if isinstance(reference, Observations) else pd.RangeIndex(1)
        order = match_columns(self.columns, columns, repr(self))
        is_unnamed = is_default(columns)
        data = self._replace(
            values=self.values[:, order], columns=self.columns[order] if is_unnamed else columns
        )
        if reference.vocabulary is not None:
            data._validate_not_characters(reference.vocabulary)
            return data._recode_channel(reference.vocabulary)
        if self.vocabulary is not None:
            raise ValueError(f"these data hold symbols, but the reference, {reference!r}, holds numbers")
        return data

    @classmethod
    def _from_raw_data(
        cls, raw_data: RawData, lengths: np.ndarray, keys: GroupKeys, times: Any, vocabulary: Any = None
    ) -> Self:
        # The layout is built first, so that the error for an invalid cell can include its location.
        layout = cls._from_fields(
            values=np.empty((lengths.sum(), 0)),
            lengths=lengths,
            times=read_group_times(times, keys, cls._group_type_name, lengths.sum()),
            columns=raw_data.columns,
            vocabulary=None,
            _unknown_counts=np.zeros_like(lengths),
            _has_literal_times=False,
            **keys.get_fields(),
        )
        data = layout._read_values(raw_data, vocabulary)
        if np.isnan(data.values).all():
            cause = "missing or not in the vocabulary" if data.num_unknown else "missing (NaN)"
            raise ValueError(f"no data: every value is {cause}")
        return data if raw_data.step_times is None else data._split_at_breaks(raw_data.step_times)

    def _validate_not_characters(self, vocabulary: pd.Index) -> None:
        """Raise if a group holds the characters of a word of `vocabulary`, as `Sequences(["up"])` does."""
        if self.vocabulary is None or self.vocabulary.isin(vocabulary).all():
            return
        if not all(isinstance(symbol, str) and len(symbol) == 1 for symbol in self.vocabulary):
            return
        characters = np.append(self.vocabulary, "")[np.nan_to_num(self.values[:, 0], nan=-1).astype(np.int64)]
        for text in map("".join, self.split(characters)):
            if len(text) > 1 and text in vocabulary:
                raise ValueError(
                    f"the string {text!r} was read as characters, but is a word of the vocabulary to match: "
                    f"write {type(self).__name__}([words]) to read each string as a word"
                )

    def _split_at_breaks(self, step_times: StepTimes) -> Self:
        """Split each sequence into parts at its long gaps, and record the time span of each part."""
        breaks, max_gaps = find_breaks(step_times, self.lengths)
        source_groups = np.sort(np.append(np.arange(len(self)), self.group_index[breaks]))
        offsets = np.sort(np.append(self.offsets, breaks))
        lengths = np.diff(offsets)
        bounds = np.full((len(source_groups), 3), np.nan)
        first_and_last = np.column_stack([offsets[:-1], offsets[1:] - 1])[lengths > 0]
        bounds[lengths > 0, :2], bounds[:, 2] = step_times.values[first_and_last], max_gaps[source_groups]
        if len(breaks) == 0:
            return self._replace(_order_bounds=bounds)
        keys = self._keys.select_groups(source_groups)
        keys = keys._replace(ids=build_index(build_part_ids(keys.ids), "ids"), source_ids=keys.ids)
        raw_values = self.values if self._raw_values is None else self._raw_values
        unknown_items = np.flatnonzero(np.isnan(self.values[:, 0]) & ~np.isnan(raw_values[:, 0]))
        return self._replace(
            lengths=lengths,
            times=None if self.times is None else self.times[source_groups],
            _unknown_counts=np.diff(np.searchsorted(unknown_items, offsets)),
            _order_bounds=bounds,
            **keys.get_fields(),
        )

    def _read_values(self, raw_data: RawData, vocabulary: Any) -> Self:
        if len(raw_data.channels) > 1:
            reason = "symbols need a single channel; choose the channels with columns="
            if vocabulary is not None:
                raise ValueError(
                    f"a vocabulary was given for {len(raw_data.channels)} channels, but {reason}"
                )
            location_formatters = [partial(self.locate, channel=c) for c in range(len(raw_data.channels))]
            numbers = [
                read_numbers(cells, formatter, reason)
                for cells, formatter in zip(raw_data.channels, location_formatters, strict=True)
            ]
            return self._replace_values(np.column_stack(numbers))
        cells, words = raw_data.channels[0], read_vocabulary(vocabulary)
        if raw_data.categories is None:
            format_location = partial(self.locate, channel=0)
            cells = read_cells(cells, format_location)
            if cells.dtype == object and words is None and not raw_data.has_characters:
                parsed = parse_numeric_text(cells, format_location)
                # Integers alone, such as postcodes or "+1" and "-1", remain symbols.
                if parsed is not None and not all(map(_INTEGER.fullmatch, pd.Series(cells).dropna())):
                    cells = parsed
            if cells.dtype != object:
                data = self._replace_values(cells[:, None])
                return data if words is None else data._recode_channel(words, strict=True)
        elif words is None:
            words = build_vocabulary(raw_data.categories)
        return self._encode_symbols(cells, words)

    def _encode_symbols(self, cells: np.ndarray, vocabulary: pd.Index | None) -> Self:
        """Store the symbols `cells` [N] as codes into `vocabulary`, by default the sorted symbols."""
        codes, words = encode_words(cells)
        data = self._replace_codes(codes, words, is_present=codes >= 0)
        if vocabulary is None:
            return data
        return data._replace_codes(
            np.append(vocabulary.get_indexer(words), -1)[codes], vocabulary, codes >= 0
        )

    def _replace_values(self, values: np.ndarray) -> Self:
        if (is_infinite := np.isinf(values)).any():
            location = self.locate(*np.argwhere(is_infinite)[0])
            raise ValueError(f"{location}: the value is infinite; use NaN for a missing value")
        return self._replace(values=values)

    def _replace_codes(self, codes: np.ndarray, vocabulary: pd.Index, is_present: np.ndarray) -> Self:
        """Store `codes` [N], where -1 is an unknown symbol if `is_present` [N], else a missing one."""
        return self._replace(
            values=np.where(codes < 0, np.nan, codes)[:, None],
            vocabulary=vocabulary,
            **self._record_unknown(is_present & (codes < 0)),
        )

    def _recode_channel(self, vocabulary: pd.Index, *, strict: bool = False) -> Self:
        """Recode the single channel into `vocabulary`.

        An id that is too large raises an error if `strict`, and otherwise is counted in `num_unknown`.
        """
        cells = self.values[:, 0]
        is_present = ~np.isnan(cells)
        codes = np.full(self.num_items, -1)
        if self.vocabulary is not None:
            codes[is_present] = match_words(self.vocabulary, vocabulary)[cells[is_present].astype(np.int64)]
        elif is_numeric(vocabulary) and not is_default(vocabulary):
            # The symbols are themselves numbers, such as dice faces.
            symbols = (
                cells if np.nansum(cells % 1) else pd.array(cells, "Int64").to_numpy(object, na_value=None)
            )
            return self._encode_symbols(symbols, vocabulary)
        else:
            is_known = cells < len(vocabulary)
            is_invalid = is_present & ((cells < 0) | (cells != np.floor(cells)) | (strict & ~is_known))
            if is_invalid.any():
                index = int(is_invalid.argmax())
                raise ValueError(
                    f"{self.locate(index)}: {cells[index]} is not the id of one of the {len(vocabulary):,} "
                    "words"
                )
            codes[is_known] = cells[is_known]
        return self._replace_codes(codes, vocabulary, is_present)


@jax.tree_util.register_static
class Groups(Observations):
    """G groups of exchangeable rows. `values` is float64 [N, C], with NaN where missing."""

    _group_type_name = "group"
    _item_type_name = "row"
    _is_ordered = False

    @classmethod
    def from_frame(cls, frame: Any, group: Any = None, columns: Any = None, *, time: Any = None) -> Self:
        """Build from a long pandas or polars frame, with groups in order of first appearance.

        Rows keep their order. `group` names the column of ids; without it the frame is one group. `time`
        names a column that is constant within each group. `columns` names the channels, by default all other
        columns.
        """
        return cls._from_raw_data(
            *read_frame(frame, group, columns, cls._group_type_name, is_ordered=False, time=time)
        )


@jax.tree_util.register_static
class Sequences(Observations):
    """G ragged sequences of ordered steps. `values` is float64 [N, C], with NaN where missing."""

    _group_type_name = "sequence"
    _item_type_name = "step"
    _is_ordered = True

    @classmethod
    def from_frame(cls, frame: Any, sequence: Any = None, columns: Any = None, *, order: Any = None) -> Self:
        """Build from a long pandas or polars frame, with sequences in order of first appearance.

        `sequence` names the column of ids; without it the frame is one sequence. `order` names the column
        that sorts the steps of each, by default the frame's dates; a long gap in it splits the sequence.
        `columns` names the channels, by default all other columns.
        """
        return cls._from_raw_data(
            *read_frame(frame, sequence, columns, cls._group_type_name, is_ordered=True, order=order)
        )
