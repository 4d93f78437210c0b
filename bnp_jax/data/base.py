"""The base class of the containers: concatenated items and the length of each group."""

from abc import ABC, abstractmethod
from dataclasses import FrozenInstanceError
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from bnp_jax.data.keys import GroupKeys, read_group_mask
from bnp_jax.data.labels import build_index, format_value, materialize_labels


def _set_read_only(array: np.ndarray) -> np.ndarray:
    array.setflags(write=False)
    return array


def _select_items(values: np.ndarray, lengths: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the concatenated items of `groups` from `values` [N, ...], whose groups have `lengths` [G]."""
    selected_lengths = lengths[groups]
    shifts = np.cumsum(lengths)[groups] - np.cumsum(selected_lengths)
    return values[np.repeat(shifts, selected_lengths) + np.arange(selected_lengths.sum())]


class Data(ABC):
    """N items in G groups. Immutable, and compared and hashed by identity.

    Attributes:
        values: every item in group order, [N] or [N, C].
        lengths: int64 [G], the number of items in each group. An empty group keeps its index.
        ids: the unique label of each group, [G].
        times: the time of each group, [G], or None.
        vocabulary: the words [V] that `values` are codes into, or None for numbers.
    """

    values: np.ndarray
    lengths: np.ndarray
    ids: pd.Index
    times: np.ndarray | None
    vocabulary: pd.Index | None
    _unknown_counts: np.ndarray  # [G]: per group, so that `num_unknown` is correct for a subset

    # The defaults below are the values for a saved file that lacks the field.
    _has_ids: bool = True  # this and the next two: see GroupKeys
    _row_labels: pd.Index | None = None
    _source_ids: pd.Index | None = None
    _has_fixed_width: bool = False  # the words are the unnamed columns of a matrix
    _raw_values: np.ndarray | None = None  # the items before a vocabulary dropped any, for `update`
    _raw_vocabulary: pd.Index | None = None  # the words that `_raw_values` index
    _order_bounds: np.ndarray | None = None  # [G, 3]: first time, last time, largest gap within a part
    _has_literal_times: bool = True  # no date codes are decoded, and a period of 5 years counts as 5

    _group_type_name: ClassVar[str]
    _item_type_name: ClassVar[str]

    @abstractmethod
    def like(self, reference: "Data") -> Self:
        """Return these data in the vocabulary and column order of `reference`, for scoring held-out data."""

    @property
    def num_groups(self) -> int:
        """The number of groups G, which is also `len(data)`."""
        return len(self.lengths)

    @property
    def num_items(self) -> int:
        """The number of items N, over all groups."""
        return len(self.values)

    @property
    def num_unknown(self) -> int:
        """The number of items that were dropped or set to missing because they are not in the vocabulary."""
        return int(self._unknown_counts.sum())

    @cached_property
    def offsets(self) -> np.ndarray:
        """int64 [G + 1]: group g is `values[offsets[g]:offsets[g + 1]]`."""
        return _set_read_only(np.concatenate([[0], np.cumsum(self.lengths)]))

    @cached_property
    def group_index(self) -> np.ndarray:
        """int32 [N]: the index of each item's group."""
        return _set_read_only(np.repeat(np.arange(self.num_groups, dtype=np.int32), self.lengths))

    def split(self, array: Any) -> list[np.ndarray]:
        """Split `array` [N, ...] into one array [lengths[g], ...] per group."""
        array = np.asanyarray(array)
        if array.shape[:1] != (self.num_items,):
            raise ValueError(f"expected {self.num_items:,} rows, one per item, but got shape {array.shape}")
        return np.split(array, self.offsets[1:-1])

    def locate(self, item: int, channel: int | None = None) -> str:
        """Return the location of `values[item]` in the input, for an error message. Indices are 0-based."""
        if not 0 <= item < self.num_items:
            raise IndexError(f"item {item} is out of range for {self.num_items:,} items")
        group = np.searchsorted(self.offsets, item, side="right") - 1
        return (
            f"{self._group_type_name} {format_value(self.ids[group])}, {self._item_type_name} "
            f"{item - self.offsets[group]}"
        )

    def take(self, indices: Any) -> Self:
        """Return the groups at `indices` (integers, a slice or a mask [G]), with their ids and times."""
        selection: Any = read_group_mask(indices, self._keys, self._group_type_name, self.num_items)
        if selection is None:
            selection = indices if isinstance(indices, slice) else np.atleast_1d(indices)
        if isinstance(selection, np.ndarray) and selection.size and selection.dtype.kind not in "biu":
            raise TypeError(
                f"take needs integer positions, a slice or a mask, got {format_value(selection.flat[0])}; "
                "to select by id, pass data.ids.isin(ids)"
            )
        is_empty = isinstance(selection, np.ndarray) and selection.size == 0
        groups = np.arange(self.num_groups)[slice(0) if is_empty else selection]
        if groups.ndim != 1 or groups.size == 0:
            raise ValueError(f"take needs a 1-D selection of at least one {self._group_type_name}")
        keys = self._keys.select_groups(groups)
        keys = keys._replace(ids=materialize_labels(build_index(keys.ids, "the selection")))
        fields = {
            name: None if (array := getattr(self, name)) is None else array[groups]
            for name in ("lengths", "times", "_unknown_counts", "_order_bounds")
        }
        if self._raw_values is not None:
            fields["_raw_values"] = _select_items(self._raw_values, self._raw_lengths, groups)
        return self._replace(
            values=_select_items(self.values, self.lengths, groups), **fields, **keys.get_fields()
        )

    @property
    def _keys(self) -> GroupKeys:
        return GroupKeys(self.ids, self._has_ids, self._row_labels, self._source_ids)

    @property
    def _raw_lengths(self) -> np.ndarray:
        """The length [G] of each group in `_raw_values`."""
        return self.lengths

    def _record_unknown(self, is_unknown: np.ndarray) -> dict[str, Any]:
        """Return the fields that change when the items in `is_unknown` [N] are dropped or set to missing."""
        fields = {
            "_unknown_counts": self._unknown_counts
            + np.bincount(self.group_index[is_unknown], minlength=len(self))
        }
        if is_unknown.any() and not self._unknown_counts.any() and self.vocabulary is not None:
            fields |= {"_raw_values": self.values, "_raw_vocabulary": self.vocabulary}
        return fields

    def _restore_unknown(self) -> Self:
        """Return these data as they were before a vocabulary dropped any item. Requires `_raw_values`."""
        return self._replace(
            values=self._raw_values,
            lengths=self._raw_lengths,
            vocabulary=self._raw_vocabulary,
            _unknown_counts=np.zeros_like(self._unknown_counts),
            _has_fixed_width=False,
            _raw_values=None,
            _raw_vocabulary=None,
        )

    @classmethod
    def _from_fields(cls, **fields: Any) -> Self:
        """Build an instance from validated arrays, without copying. No caller may retain them."""
        data = cls.__new__(cls)
        data.__setstate__(fields)
        return data

    def _replace(self, **changes: Any) -> Self:
        return self._from_fields(**(self.__getstate__() | changes))

    def __getstate__(self) -> dict[str, Any]:
        return {name: field for name, field in vars(self).items() if name not in ("offsets", "group_index")}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        # Construction and unpickling both call this, because pickle does not preserve the read-only flag.
        for name, field in fields.items():
            vars(self)[name] = _set_read_only(field) if isinstance(field, np.ndarray) else field

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"{type(self).__name__} is immutable: cannot set {name!r}")

    def __delattr__(self, name: str) -> None:
        raise FrozenInstanceError(f"{type(self).__name__} is immutable: cannot delete {name!r}")

    def __len__(self) -> int:
        return self.num_groups

    def __repr__(self) -> str:
        sizes = {
            self._group_type_name: self.num_groups,
            self._item_type_name: self.num_items,
            "channel": self.values.shape[1] if self.vocabulary is None else 0,
            "word": 0 if self.vocabulary is None else len(self.vocabulary),
            "time": 0 if self.times is None else len(pd.unique(self.times)),
            "unknown word": self.num_unknown,
        }
        parts = [f"{size:,} {type_name}{'s' * (size != 1)}" for type_name, size in sizes.items() if size]
        return f"{type(self).__name__}({', '.join(parts)})"
