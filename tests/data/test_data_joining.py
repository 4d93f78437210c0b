"""How `update` joins the ids, times and words of new data."""

import numpy as np
import pandas as pd
import pytest

from bnp_jax.data import Corpus, Groups, Sequences
from bnp_jax.data.joining import join_data

MONTHS = pd.date_range("2000-01-01", periods=60, freq="MS")


def list_contents(data):
    values = data.values.ravel()
    items = values if data.vocabulary is None else data.vocabulary[values.astype(int)]
    return {group_id: part.tolist() for group_id, part in zip(data.ids, data.split(items), strict=True)}


def join_contents(fitted, new_data):
    return list_contents(join_data(fitted, new_data)[0])


@pytest.mark.parametrize("container", [Groups, Sequences])
def test_a_fitted_id_continues_its_group(container):
    joined, item_order = join_data(container({"a": [1], "b": [2]}), container({"c": [3], "a": [4, 5]}))
    assert list_contents(joined) == {"a": [1, 4, 5], "b": [2], "c": [3]}
    assert item_order.tolist() == [0, 3, 4, 1, 2]
    frame = pd.DataFrame({"subject": [0, 1], "x": [1, 2]})
    data = container.from_frame(frame, "subject")
    assert join_contents(data, data.take([0])) == {0: [1, 1], 1: [2]}


def test_sequences_without_ids():
    assert join_contents(Sequences([1, 2]), Sequences([3])) == {0: [1, 2, 3]}
    pair = Sequences([[1], [2]])
    assert join_contents(pair, Sequences([3])) == {0: [1], 1: [2], 2: [3]}
    assert join_contents(pair, Sequences([[3], [4]], ids=pair.ids)) == {0: [1, 3], 1: [2, 4]}
    with pytest.raises(ValueError, match=r"could either continue.*ids=list\(range\(2\)\)"):
        join_data(pair, pair)


def test_groups_without_ids_are_added():
    assert join_contents(Groups([1, 2]), Groups([3])) == {0: [1, 2], 1: [3]}
    joined = join_data(Groups({"a": [1]}), Groups([2]))[0]
    assert join_contents(joined, Groups([3])) == {"a": [1], 0: [2], 1: [3]}


def test_a_selection_of_rows_keeps_its_labels():
    tokens = pd.Series([["a"], ["b"], ["c"], ["d"]])
    late, early = Corpus.from_tokens(tokens[tokens.index >= 2]), Corpus.from_tokens(tokens[tokens.index < 2])
    assert join_contents(late, early) == {2: ["c"], 3: ["d"], 0: ["a"], 1: ["b"]}
    assert list(join_contents(early, Corpus.from_tokens(pd.Series([["e"]])))) == [0, 1, 2]  # row numbers
    assert list(join_contents(late, Corpus.from_tokens([["e"]]))) == [2, 3, 4]
    with pytest.raises(ValueError, match="document 2 is already in the fitted data"):
        join_data(late, late)


def test_dated_steps_continue_unless_they_overlap_or_follow_a_gap():
    series = pd.Series(np.arange(60), MONTHS)
    fitted = join_data(Sequences({"a": series[:10]}), Sequences({"a": series[10:11]}))[0]
    assert join_contents(fitted, Sequences({"a": series[11:12]})) == {"a": list(range(12))}
    split = join_data(fitted, Sequences({"a": series[50:51]}))[0]
    expected = {"a (part 1)": list(range(11)), "a (part 2)": [50, 51]}
    assert join_contents(split, Sequences({"a": series[51:52]})) == expected
    with pytest.raises(ValueError, match="do not start after its last fitted step"):
        join_data(fitted, Sequences({"a": series[10:12]}))


def test_conflicting_groups_are_rejected():
    with pytest.raises(ValueError, match="starts with all of its fitted items"):
        join_data(Sequences(np.arange(30)), Sequences(np.arange(31)))
    with pytest.raises(ValueError, match="group 'a' has another time"):
        join_data(Groups({"a": [1]}, times=[2000]), Groups({"a": [2]}, times=[2001]))


@pytest.mark.parametrize("build", [Corpus.from_tokens, Groups])
def test_new_words_are_kept_although_the_old_vocabulary_dropped_them(build):
    fitted = build([["cat", "dog"]])
    documents = [["skipped"], ["sun", "cat", "rain"]]
    for new_data in build(documents, vocabulary=fitted.vocabulary), build(documents).like(fitted):
        joined = join_data(fitted, new_data.take([1]))[0]
        assert (list_contents(joined)[1], joined.num_unknown) == (["sun", "cat", "rain"], 0)
        assert joined.vocabulary.tolist() == ["cat", "dog", "rain", "sun"]


def test_words_that_the_fitted_vocabulary_excluded_stay_excluded():
    joined = Corpus.from_tokens([["the", "cat"]], vocabulary=["cat"])
    for word in "sun", "rain":
        new_data = Corpus.from_counts(pd.DataFrame({"the": [1], "cat": 1, word: 1}), vocabulary=["cat"])
        joined = join_data(joined, new_data)[0]
    assert list_contents(joined) == {0: ["cat"], 1: ["cat", "sun"], 2: ["cat", "rain"]}


@pytest.mark.parametrize("build", [Corpus.from_tokens, Groups])
def test_integer_words_are_joined_by_value(build):
    joined = join_data(build([[10, 20]], vocabulary=[10, 20]), build([[20, 3]]))[0]
    assert (list_contents(joined)[1], joined.vocabulary.tolist()) == ([20, 3], [10, 20, 3])


def test_unnamed_columns_may_grow_but_not_shrink():
    fitted = Corpus.from_counts([[1, 0, 1]])
    assert join_contents(fitted, Corpus.from_counts([[0, 0, 0, 1]])) == {0: [0, 2], 1: [3]}
    with pytest.raises(ValueError, match="2 unnamed columns"):
        join_data(fitted, Corpus.from_counts([[1, 1]]))


def test_week_codes_that_are_also_valid_months_continue_a_sequence():
    weeks = pd.date_range("2018-01-01", periods=120, freq="7D").strftime("%G%V").astype(int)
    frame = pd.DataFrame({"week": weeks, "x": range(120)})
    fitted, january, spring = (
        Sequences.from_frame(rows, order="week") for rows in (frame[:104], frame[104:108], frame[108:])
    )
    assert join_contents(join_data(fitted, january)[0], spring) == {0: list(range(120))}


def test_a_constant_date_column_does_not_prevent_continuing():
    frame = pd.DataFrame({"subject": "a", "born": MONTHS[0], "x": range(4)})
    fitted, new_data = (Sequences.from_frame(rows, "subject", "x") for rows in (frame[:3], frame[3:]))
    assert join_contents(fitted, new_data) == {"a": [0, 1, 2, 3]}


def test_a_fitted_word_is_not_added_as_characters():
    fitted = Sequences(["up", "down"] * 5)
    with pytest.raises(ValueError, match=r"'up' was read as characters.*Sequences\(\[words\]\)"):
        join_data(fitted, Sequences(["up"]))
    with pytest.raises(ValueError, match="'down' was read as characters"):
        Sequences(["down", "up"]).like(fitted)
    assert join_contents(fitted, Sequences([["up"]]))[0][-2:] == ["down", "up"]
    assert join_contents(Sequences("ab"), Sequences("bc")) == {0: list("abbc")}
