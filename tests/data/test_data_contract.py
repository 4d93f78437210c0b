"""Invariants common to `Corpus`, `Groups` and `Sequences`."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest

from bnp_jax.data import Corpus, Data, Groups, Sequences

ITEMS = {"a": ["x", "y"], "b": [], "c": ["z", "x", "x"]}


@pytest.fixture(params=[Corpus.from_tokens, Groups, Sequences])
def build(request):
    return request.param


def test_layout_keeps_the_empty_group(build):
    data = build(ITEMS)
    assert (len(data), data.num_groups, data.num_items) == (3, 3, 5)
    assert data.values.ravel().tolist() == [0, 1, 2, 0, 0]
    assert data.offsets.tolist() == [0, 2, 2, 5]
    assert data.group_index.tolist() == [0, 0, 2, 2, 2]
    assert (data.lengths.dtype, data.group_index.dtype) == (np.int64, np.int32)
    assert [part.tolist() for part in data.split(np.arange(5))] == [[0, 1], [], [2, 3, 4]]
    assert data.locate(2) in ("document 'c', token 0", "group 'c', row 0", "sequence 'c', step 0")
    with pytest.raises(ValueError, match="expected 5 rows"):
        data.split(np.arange(4))


def test_immutable_before_and_after_pickling(build):
    times = np.array([1, 2, 3])
    data = build(ITEMS, times=times)
    times[0] = 9
    for instance in (data, pickle.loads(pickle.dumps(data))):
        assert instance.times.tolist() == [1, 2, 3]
        arrays = instance.values, instance.lengths, instance.times, instance.offsets, instance.group_index
        assert not any(array.flags.writeable for array in arrays)
        with pytest.raises(AttributeError, match="immutable"):
            instance.times = None


def test_static_under_jit_and_hashed_by_identity(build):
    traced = []

    @jax.jit
    def count_items(data):
        traced.append(data)
        return data.num_items

    first, second = build(ITEMS), build(ITEMS)
    assert [count_items(first), count_items(first), count_items(second)] == [5, 5, 5]
    assert traced == [first, second]


@pytest.mark.parametrize("indices", [[1, 2], [-2, -1], slice(1, None), [False, True, True]])
def test_take_preserves_labels_and_unknown_counts(build, indices):
    data = build({"a": ["?", "x"], "b": [], "c": ["y", "?", "?"]}, vocabulary=["x", "y"], times=[1, 2, 3])
    subset = data.take(indices)
    assert type(subset) is type(data)
    assert (subset.ids.tolist(), subset.times.tolist()) == (["b", "c"], [2, 3])
    assert (data.num_unknown, subset.num_unknown) == (3, 2)
    assert subset.values.ravel()[0] == 1


def test_take_reorders_and_rejects_duplicate_or_empty_indices(build):
    data = build(ITEMS)
    assert data.take([2, 0]).values.ravel().tolist() == [2, 0, 0, 0, 1]
    with pytest.raises(ValueError, match="duplicate"):
        data.take([0, 0])
    with pytest.raises(ValueError, match="at least one"):
        data.take([])


def test_times_are_stored_unchanged(build):
    dates = pd.to_datetime(["2010-01-01", "2001-01-01", "2002-01-01"])
    assert (build(ITEMS, times=dates).times == dates).all()
    assert build(ITEMS, times={"c": 3, "a": 1, "b": 2}).times.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": [1, 2]}, "times has 2 entries"),
        ({"times": ["May", np.nan, "June"]}, r"missing.*row 1 .*'b'"),
        ({"times": pd.to_datetime(["2001", "2002", None])}, "missing.*row 2"),
        ({"times": np.ma.array([1, 2, 3], mask=[1, 0, 0])}, "missing.*row 0"),
        ({"ids": ["p", "q", "p"]}, "duplicate, 'p', at position 2"),
        ({"ids": ["p"]}, "ids has 1 entries"),
        ({"vocabulary": ["x", "x"]}, "vocabulary has a duplicate"),
        ({"vocabulary": ["other"]}, "no data"),
    ],
)
def test_invalid_labels_are_rejected(build, options, message):
    with pytest.raises(ValueError, match=message):
        build(ITEMS, **options)


@pytest.mark.parametrize("empty", [[], {}, [[], []]])
def test_empty_input_is_rejected(build, empty):
    with pytest.raises(ValueError, match="no data"):
        build(empty)


def test_types_and_repr():
    assert not issubclass(Sequences, Groups)
    assert repr(Corpus.from_tokens(ITEMS)) == "Corpus(3 documents, 5 tokens, 3 words)"
    assert repr(Sequences(np.ones((4, 2)))) == "Sequences(1 sequence, 4 steps, 2 channels)"
    with pytest.raises(TypeError, match="abstract"):
        Data()
