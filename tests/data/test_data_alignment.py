"""Series, masks, words and columns are matched by label."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from bnp_jax.data import Corpus, Groups, Sequences
from bnp_jax.data.matching import align_to_columns
from bnp_jax.results.selection import select_groups
from tests.results import handmade

VISITS = pd.DataFrame(
    {"subject": [2, 2, 0, 3, 1], "treated": [True, True, False, True, False], "x": range(5)}
)
POSTS = pd.DataFrame(
    {"tokens": [["a"], ["b"], ["c"], ["d"]], "year": [2000, 2001, 2002, 2003], "doc": [3, 0, 2, 1]}
)


@pytest.mark.parametrize("first_id", [0, 1, 100])
def test_a_groupby_result_is_matched_by_integer_id(first_id):
    visits = VISITS.assign(subject=VISITS["subject"] + first_id)
    data, by_subject = Groups.from_frame(visits, "subject", "x"), visits.groupby("subject")
    is_treated = by_subject["treated"].first()
    for mask in (
        is_treated,
        is_treated.astype(int),
        is_treated.rename_axis(None),
        is_treated.to_dict(),
        xr.DataArray(is_treated),
    ):
        assert (data.ids[select_groups(data, mask)] - first_id).tolist() == [2, 3]
        assert (data.take(mask).ids - first_id).tolist() == [2, 3]
    dated = Groups(data.split(data.values), ids=data.ids, times=by_subject["x"].first())
    assert dated.times.tolist() == [0, 2, 3, 4]


def test_compare_groups_aligns_a_reordered_series_by_id(monkeypatch):
    monkeypatch.setattr(handmade, "IDS", list(range(11, -1, -1)))
    fit, is_first = handmade.build_topic_fit(), pd.Series(np.arange(12) < 6)
    difference = fit.compare_groups(is_first)["difference"]
    assert difference.equals(fit.compare_groups(np.arange(12) >= 6)["difference"])
    assert difference[0] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ([2, 0, 3, 7], "missing 1 of the 4 ids, such as 1"),
        (pd.Index([2, 0, 3], name="subject"), "missing 1 of the 4 ids"),
        (["2", "0", "3", "1"], "missing 4 of the 4 ids"),
        (pd.Index([2, 2, 0, 3, 1], name="subject"), "duplicate, 2"),
        (range(5), "5 entries, but the data need 4"),
    ],
)
def test_a_partial_match_is_an_error(index, message):
    data, series = Groups.from_frame(VISITS, "subject", "x"), pd.Series(True, index)
    with pytest.raises(ValueError, match=message):
        data.take(series)
    with pytest.raises(ValueError, match=message):
        Groups(data.split(data.values), ids=data.ids, times=series.astype(int))


def test_a_times_mapping_may_contain_extra_ids():
    years = pd.Series({"c": 3, "a": 1, "b": 2})
    assert Groups({"b": [1], "a": [2]}, times=years).times.tolist() == [2, 1]
    assert Corpus.from_tokens(POSTS["tokens"][[3, 1]], times=POSTS["year"]).times.tolist() == [2003, 2001]
    with pytest.raises(ValueError, match="missing 2 of the 2 ids"):
        Groups([[1], [2]], times={"a": 1, "b": 2})


@pytest.mark.parametrize("rows", [[0, 1, 2, 3], [2, 0, 3, 1], [0, 2, 3]])
def test_columns_of_one_frame_stay_aligned_when_one_is_passed_as_ids(rows):
    posts = POSTS.iloc[rows]
    for documents in posts["tokens"], posts["tokens"].tolist():
        corpus = Corpus.from_tokens(documents, ids=posts["doc"], times=posts["year"])
        assert corpus.times.tolist() == posts["year"].tolist()
        assert corpus.take(posts["year"] == 2000).ids.tolist() == [3]
        assert corpus.take(posts.groupby("doc")["year"].first() == 2000).ids.tolist() == [3]


def test_data_without_ids_rejects_only_an_ambiguous_index():
    documents = [["a"], ["b"], ["c"]]
    assert Corpus.from_tokens(documents, times=pd.Series([5, 6, 7], [0, 4, 9])).times.tolist() == [5, 6, 7]
    permuted = pd.Series([5, 6, 7], [2, 0, 1])
    assert Corpus.from_tokens(documents, times=permuted.rename_axis("doc")).times.tolist() == [6, 7, 5]
    with pytest.raises(ValueError, match=r"either the ids or row numbers.*to_dict.*to_numpy"):
        Corpus.from_tokens(documents, times=permuted)


def test_ids_that_reorder_the_labels_select_by_label():
    assert Groups({"a": [1], "b": [2]}, ids=["b", "a"]).values.tolist() == [[2], [1]]
    frame = pd.DataFrame({"cat": [1, 2]}, ["a", "b"])
    assert Corpus.from_counts(frame, ids=["b", "a"]).lengths.tolist() == [2, 1]
    assert Corpus.from_tokens(POSTS["tokens"], ids=POSTS["doc"][::-1]).ids.tolist() == [3, 0, 2, 1]


@pytest.mark.parametrize(
    "mask", [[0, 1, 1, 0], np.array([0.0, 1, 1, 0]), pd.array([False, True, True, False])]
)
def test_zeros_and_ones_are_a_mask(mask):
    corpus = Corpus.from_tokens(POSTS["tokens"])
    assert select_groups(corpus, mask).tolist() == corpus.take(mask).ids.tolist() == [1, 2]
    assert select_groups(corpus, [1, 0]).tolist() == corpus.take([1, 0]).ids.tolist() == [1, 0]
    with pytest.raises(ValueError, match="mask is missing for document 1"):
        corpus.take(pd.array([True, None, True, False]))


def test_two_integers_are_positions_or_ids_and_not_a_mask():
    assert Groups({"a": [1], "b": [2]}).take([1, 0]).ids.tolist() == ["b", "a"]
    assert select_groups(Groups({"a": [1], 0: [2]}), 0).tolist() == [1]


def test_the_columns_of_a_count_frame_are_matched_to_the_vocabulary():
    frame = pd.DataFrame({"dog": [3, 0], "cat": [0, 1], "emu": [1, 1]})
    corpus = Corpus.from_counts(frame, vocabulary=["cat", "ant", "dog"])
    assert (corpus.counts().toarray().tolist(), corpus.num_unknown) == ([[0, 0, 3], [1, 0, 0]], 2)
    with pytest.raises(ValueError, match=r"matched by name.*to_numpy"):
        Corpus.from_counts(frame, vocabulary=["x", "y", "z"])


def test_integer_column_labels_are_matched_by_label():
    wide = pd.DataFrame([[1, 2]])
    for source, reference in (wide[[1, 0]], wide), (wide, wide[[1, 0]]):
        assert_array_equal(Groups(source).like(Groups(reference)).values, reference)
        assert_array_equal(
            Corpus.from_counts(source).like(Corpus.from_counts(reference)).counts().toarray(), reference
        )
    assert Groups([wide, wide[[1, 0]]]).values.tolist() == [[1, 2], [1, 2]]
    assert Groups(wide, columns=[1, 0]).values.tolist() == [[2, 1]]
    assert Groups(wide, columns=["x", "y"]).columns.tolist() == ["x", "y"]
    assert Groups(np.array([[1, 2]])).like(Groups(wide[[1, 0]])).values.tolist() == [[1, 2]]
    assert Corpus.from_counts(wide[[1, 0]], vocabulary=["a", "b"]).counts().toarray().tolist() == [[1, 2]]
    with pytest.raises(ValueError, match=r"columns \[0, 2\], but \[0, 1\]"):
        Groups(pd.DataFrame([[1, 2, 3]])[[0, 2]]).like(Groups(wide))


@pytest.mark.parametrize("build", [Corpus.from_tokens, Sequences])
def test_integer_tokens_are_matched_by_value(build):
    reference = Corpus.from_counts([[1, 1, 1, 1]], vocabulary=[1, 2, 3, 4])
    for data in build([[1, 2, 3]]).like(reference), build([[1, 2, 3]], vocabulary=[4, 3, 2, 1]):
        assert data.vocabulary[data.values.ravel().astype(int)].tolist() == [1, 2, 3]
    assert build([[1, 20]]).like(build([[10]], vocabulary=[10, 20])).num_unknown == 1


@pytest.mark.parametrize("vocabulary", [None, [f"w{index}" for index in range(30)]])
def test_unnamed_columns_need_the_width_of_the_reference(vocabulary):
    reference = Corpus.from_counts(np.ones((1, 30)), vocabulary=vocabulary)
    for counts in np.ones((1, 10)), np.ones((1, 40)), pd.DataFrame(np.ones((1, 10))):
        with pytest.raises(ValueError, match=r"0 unnamed columns, but.* 30 "):
            Corpus.from_counts(counts).like(reference)
    assert Corpus.from_counts(np.eye(30)[[7]]).like(reference).values.tolist() == [7]
    assert Corpus.from_tokens([[7]]).like(reference).values.tolist() == [7]


def test_words_are_not_matched_to_unnamed_columns_of_another_width():
    with pytest.raises(ValueError, match=r"2 named words, but.* 3 unnamed"):
        Corpus.from_tokens([["a", "b"]]).like(Corpus.from_counts([[1, 1, 1]]))


def test_integer_labels_match_their_text_in_a_csv_header():
    frame, reference = pd.DataFrame({"1": [2], "0": [1]}), np.ones((1, 2))
    assert Groups(frame).like(Groups(reference)).values.tolist() == [[1, 2]]
    assert Corpus.from_counts(frame).like(Corpus.from_counts(reference)).counts().toarray().tolist() == [
        [1, 2]
    ]


def test_a_permuted_vocabulary_series_is_rejected_for_word_ids():
    words = pd.Series(["dog", "cat"], [1, 0])
    for build in Corpus.from_counts, Corpus.from_tokens:
        with pytest.raises(ValueError, match="either the word ids or row numbers"):
            build([[1, 0]], vocabulary=words)
    assert Corpus.from_tokens([["cat"]], vocabulary=words).values.tolist() == [1]


def test_values_per_column_are_matched_by_name():
    columns = pd.Index(["x", "y"])
    assert align_to_columns(pd.Series({"y": 2, "x": 1}), columns, "loc").tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"loc has the columns \['y', 'z'\]"):
        align_to_columns({"y": 2, "z": 1}, columns, "loc")


def test_times_with_a_default_index_are_not_permuted_by_an_array_of_ids():
    documents, ids = POSTS["tokens"].tolist(), POSTS["doc"].to_numpy()
    with pytest.raises(ValueError, match="either the ids or row numbers"):
        Corpus.from_tokens(documents, ids=ids, times=POSTS["year"])
    assert Corpus.from_tokens(documents, ids=ids + 1, times=POSTS["year"]).times.tolist() == [
        2000,
        2001,
        2002,
        2003,
    ]
