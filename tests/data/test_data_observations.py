import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from bnp_jax.data import Corpus, Groups, Sequences

FRAME = pd.DataFrame(
    {"who": ["b", "a", "b"], "step": [2, 1, 1], "year": [2001, 2002, 2001], "x": [1, None, 3]},
    index=[7, 7, 0],
)


@pytest.mark.parametrize(
    "values",
    [
        [1, None, 3],
        np.float32([1, nan, 3]),
        jnp.array([1, nan, 3]),
        np.ma.array([1, 2, 3], mask=[0, 1, 0]),
        pd.Series([1, None, 3], dtype="Int64"),
        pd.DataFrame({"x": [1, pd.NA, 3]}),
    ],
)
def test_one_group_with_a_missing_value(values):
    for data in (Groups(values), Sequences([values])):
        assert_array_equal(data.values, np.array([[1], [nan], [3]]), strict=True)
        assert (len(data), data.vocabulary) == (1, None)


def test_input_is_copied():
    array = np.ones((2, 2))
    data = Groups([array, []])
    array[0, 0] = 5
    assert (data.values.sum(), data.lengths.tolist()) == (4, [2, 0])


def test_columns_match_by_name():
    frame = pd.DataFrame({"x": [1], "y": [2]})
    assert Groups([frame, frame[["y", "x"]]]).values.tolist() == [[1, 2], [1, 2]]
    assert Groups(frame, columns="y").values.tolist() == [[2]]
    assert Groups(frame[["y", "x"]]).like(Sequences(frame)).values.tolist() == [[1, 2]]
    with pytest.raises(ValueError, match=r"\['x', 'z'\], but \['x', 'y'\]"):
        Groups(np.ones((1, 2)), columns=["x", "z"]).like(Groups(frame))


@pytest.mark.parametrize(
    ("symbols", "vocabulary", "codes"),
    [
        ("bab", ["a", "b"], [1, 0, 1]),
        (["ba", "c"], ["a", "b", "c"], [1, 0, 2]),
        ([["up", nan, "down"], [None]], ["down", "up"], [1, nan, 0, nan]),
        (pd.Series(["up", None], dtype="string"), ["up"], [0, nan]),
        (pd.Categorical(["lo", None], ["mid", "lo"]), ["mid", "lo"], [1, nan]),
        (pd.DataFrame({"x": pd.Categorical([6, None, 2])}), [2, 6], [1, nan, 0]),
        ([pd.Categorical(["b"]), pd.Categorical(["a"])], ["a", "b"], [1, 0]),
        ([pd.Categorical([6]), pd.Categorical([2])], [2, 6], [1, 0]),
    ],
)
def test_symbols_are_encoded(symbols, vocabulary, codes):
    data = Sequences(symbols)
    assert (data.vocabulary.tolist(), data.num_unknown) == (vocabulary, 0)
    assert_array_equal(data.values[:, 0], codes)


def test_unknown_symbols_become_missing():
    data = Groups([["c", None, "z"]]).like(Corpus.from_tokens([["a", "c"]]))
    assert_array_equal(data.values[:, 0], [1, nan, nan])
    assert data.num_unknown == 1
    with pytest.raises(ValueError, match="holds numbers"):
        data.like(Groups([1.0]))


def test_numbers_with_a_vocabulary():
    assert Groups([1, 0], vocabulary=["a", "b"]).values.tolist() == [[1], [0]]
    assert Groups([6, 1], vocabulary=[1, 6]).values.tolist() == [[1], [0]]
    assert Groups([1, 2]).like(Groups("ab")).num_unknown == 1
    with pytest.raises(ValueError, match=r"row 1: 2\.0 is not the id"):
        Groups([1, 2], vocabulary=["a", "b"])


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ({"a": pd.DataFrame({"x": [1, np.inf]})}, ValueError, "group 'a', row 1, column 'x'.*infinite"),
        ([np.ones((2, 2)), np.ones((2, 3))], ValueError, "group 1 has 3 channels"),
        ([[[1, 2], [3]]], ValueError, "ragged"),
        (np.ones((2, 2, 2)), ValueError, r"list\(array\)"),
        ([nan, nan], ValueError, "no data"),
        ([[1.0], np.array([1j])], TypeError, "group 1, row 0.*real number"),
        (np.array(["2001"], dtype="datetime64[ns]"), TypeError, "datetime64"),
        ([[1.0], np.array([1], dtype="timedelta64[ns]")], TypeError, "group 1, row 0"),
        ([[1, "n/a"]], TypeError, "row 1.*'n/a'"),
        ([[1], None], TypeError, "group 1"),
        (FRAME, TypeError, "column 'who'.*text"),
    ],
)
def test_invalid_arrays_are_rejected(arrays, error, message):
    with pytest.raises(error, match=message):
        Groups(arrays)


@pytest.mark.parametrize(
    "frame", [FRAME, FRAME.convert_dtypes(), FRAME.astype(object), FRAME.astype("category")]
)
def test_long_frames(frame):
    groups = Groups.from_frame(frame, "who", time="year")
    assert (groups.ids.tolist(), groups.times.tolist()) == (["b", "a"], [2001, 2002])
    assert groups.columns.tolist() == ["step", "x"]
    assert_array_equal(groups.values, [[2, 1], [1, 3], [1, nan]])
    assert_array_equal(Sequences.from_frame(frame, "who", order="step").values[:, 1], [3, 1, nan])


def test_unused_categories_are_empty_groups():
    frame = FRAME.astype({"who": pd.CategoricalDtype(["z", "a", "b"])})
    groups = Groups.from_frame(frame, "who", "x")
    assert (groups.ids.tolist(), groups.lengths.tolist()) == (["b", "a", "z"], [2, 1, 0])
    with pytest.raises(ValueError, match="group 'z' has no rows"):
        Groups.from_frame(frame, "who", time="year")


@pytest.mark.parametrize(
    ("container", "options", "message"),
    [
        (Groups, {"group": "whom"}, "no column 'whom'"),
        (Groups, {"group": "x"}, "column 'x' is missing at row 1"),
        (Groups, {"group": "who", "time": "step"}, "constant within group 'b'.*row 2"),
        (Sequences, {"sequence": "who", "order": "x"}, "missing at row 1"),
        (Sequences, {"sequence": "who", "order": "year"}, "repeated value 2001 in sequence 'b'"),
    ],
)
def test_invalid_frames_are_rejected(container, options, message):
    with pytest.raises(ValueError, match=message):
        container.from_frame(FRAME, **options)
