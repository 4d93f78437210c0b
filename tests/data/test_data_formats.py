"""Input as CSV readers, polars and gensim produce it."""

import io
from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from bnp_jax.data import Corpus, Groups, Sequences


@pytest.fixture(params=[pd.read_csv, pl.read_csv], ids=["pandas", "polars"])
def read_csv(request):
    return lambda text: request.param(io.StringIO(text))


def test_named_columns_are_selected_by_name(read_csv):
    frame = read_csv("site,day,x,y\nb,2020-01-02,1,2\na,2020-01-01,3,\nb,2020-01-01,5,6\n")
    assert_array_equal(Groups(frame, columns=["y", "x"]).values, [[2, 1], [np.nan, 3], [6, 5]])
    data = Sequences.from_frame(frame, "site", order="day")
    assert (data.ids.tolist(), data.columns.tolist()) == (["b", "a"], ["x", "y"])
    assert data.values[:, 0].tolist() == [5, 1, 3]
    corpus = Corpus.from_counts(read_csv("dog,cat\n3,0\n"), vocabulary=["cat", "dog"])
    assert corpus.counts().toarray().tolist() == [[0, 3]]


def test_polars_dtypes_are_converted():
    frame = pl.DataFrame(
        {
            "doc": [2, 0, 1],
            "text": ["b a", None, "a"],
            "level": pl.Series(["high", None, "low"], dtype=pl.Enum(["low", "mid", "high"])),
            "time": pl.Series(["2020-12-31 23:30"] * 3).str.to_datetime(time_zone="America/New_York"),
        }
    )
    corpus = Corpus.from_tokens(frame["text"].str.split(" "), ids=frame["doc"], times=frame["time"])
    assert (corpus.lengths.tolist(), corpus.times[0].year) == ([2, 0, 1], 2020)
    assert corpus.take(frame["doc"] == 2).ids.tolist() == [2]  # by position, as polars has no index
    levels = Groups(frame.lazy().select("level"))
    assert levels.vocabulary.tolist() == ["low", "mid", "high"]
    assert_array_equal(levels.values[:, 0], [2, np.nan, 0])
    assert Groups(pl.DataFrame(np.ones((3, 2))), columns=["x", "y"]).columns.tolist() == ["x", "y"]


@pytest.mark.parametrize("name", ["", "doc_id", "subjectID", "id", "index"])
@pytest.mark.parametrize("build", [Groups, Groups.from_frame, Sequences, Corpus.from_counts])
def test_a_column_of_ids_is_reported(read_csv, build, name):
    frame = read_csv(f"{name},x,y\n1,1,0\n2,1,2\n4,0,2\n")
    with pytest.raises(ValueError, match=f"column '{frame.columns[0]}'.*looks like"):
        build(frame)


def test_columns_that_only_resemble_ids_are_kept(read_csv):
    frame = read_csv("id,index,year\n0,1,2\n0,1,0\n1,5,1\n")
    assert Corpus.from_counts(frame).num_items == 11
    assert Groups(frame, columns=["id", "year"]).values.shape == (3, 2)
    with pytest.raises(ValueError, match="column 'year'"):
        Corpus.from_counts(read_csv("cat,year\n1,1999\n2,1999\n"))


@pytest.mark.parametrize("cell", ["?", '"1,039.5"', "12%", "<0.1", "-"])
@pytest.mark.parametrize("columns", [["x"], ["x", "y"]])
def test_the_invalid_cell_of_a_numeric_column_is_reported(read_csv, cell, columns):
    with pytest.raises(
        TypeError, match=f"row 2, column 'x': the text '{cell.strip(chr(34))}'".replace("?", r"\?")
    ):
        Groups(read_csv(f"x,y\n1.5,1\n2,1\n{cell},1\n4,1\n"), columns=columns)


def test_text_is_parsed_as_numbers_only_if_it_cannot_be_symbols():
    assert_array_equal(Groups(pd.Series(["1.5", " ", "2"])).values[:, 0], [1.5, np.nan, 2])
    assert Sequences("0110?1").vocabulary.tolist() == ["0", "1", "?"]
    assert Groups(pd.Series(["1", "2", "X"], dtype="category")).vocabulary.tolist() == ["1", "2", "X"]
    assert Groups(pd.Series(["02139", "10001"])).vocabulary.tolist() == ["02139", "10001"]
    with pytest.raises(TypeError, match=r"row 1, column 1.*'\?'"):
        Corpus.from_counts(pd.DataFrame({"a": [1, 1, 1], "b": ["1", "?", "2"]}))


def test_trailing_commas_add_no_channel(read_csv):
    frame = read_csv("x,y,,\n1,2,,\n3,4,,\n")
    for data in Groups(frame), Sequences.from_frame(frame):
        assert data.columns.tolist() == ["x", "y"]
    assert Corpus.from_counts(frame).vocabulary.tolist() == ["x", "y"]
    assert Groups.from_frame(read_csv("site,x\na,1\n,\n"), "site").values.tolist() == [[1]]


def test_spaces_and_case_do_not_change_columns_or_groups(read_csv):
    frame = read_csv("Site, x, Y\nNew York,1,\u22122\nNew\xa0York ,3,4\n")
    data = Groups.from_frame(frame, "site").like(Groups(np.ones((1, 2)), columns=["y", "x"]))
    assert (data.ids.tolist(), data.values.tolist()) == (["New York"], [[-2, 1], [4, 3]])
    assert Corpus.from_counts(read_csv("cat, dog\n1,2\n")).vocabulary.tolist() == ["cat", "dog"]


@pytest.mark.parametrize("build", [Groups, lambda frame: Groups.from_frame(frame, "x"), Corpus.from_counts])
@pytest.mark.parametrize(
    ("text", "message"),
    [("x;y\n1;2\n", "sep=';'"), ("x\ty\n1\t2\n", r"sep='\\t'"), ("Report,\nx,y\n1,2\n", "skiprows=")],
)
def test_a_misparsed_header_is_reported(read_csv, build, text, message):
    with pytest.raises(ValueError, match=message):
        build(read_csv(text))


def test_the_margins_of_a_count_matrix_are_rejected():
    counts = pd.crosstab(np.array(list("ppq")), np.array(list("abb")), margins=True)
    with pytest.raises(ValueError, match="last row of the counts, 'All', is the sum"):
        Corpus.from_counts(counts)
    with pytest.raises(ValueError, match="last column"):
        Corpus.from_counts(counts[:-1])
    assert Corpus.from_counts(pd.DataFrame({"a": [1], "b": 1, "total": 1})).num_items == 3


@pytest.mark.parametrize("container", [Groups, Sequences])
@pytest.mark.parametrize("width", [1, 3])
def test_a_list_of_rows_is_rejected_with_both_fixes(container, width):
    rows = np.arange(200.0 * width).reshape(200, width).tolist()
    with pytest.raises(ValueError, match=rf"200 \w+ of length {width}.*np.array\(rows\).*ids="):
        container(rows)
    assert (len(container(np.array(rows))), len(container(rows, ids=range(200)))) == (1, 200)


def test_a_list_of_repeating_strings_is_one_sequence_of_words():
    data = Sequences(["up", "down"] * 100)
    assert (data.lengths.tolist(), data.vocabulary.tolist()) == ([200], ["down", "up"])
    assert Sequences(["up", None, "down"]).lengths.tolist() == Groups(list("abc")).lengths.tolist() == [3]
    assert Sequences(["GATTACA", "TAG"]).lengths.tolist() == [7, 3]
    assert Sequences(["TAG"] * 3, ids=list("abc")).lengths.tolist() == [3, 3, 3]
    with pytest.raises(ValueError, match=r"ambiguous.*Sequences\(\[words\]\).*ids="):
        Sequences(["up", "down", "flat", "up"])


def test_an_empty_text_cell_is_an_empty_document():
    texts = pd.read_csv(io.StringIO("doc,text\n1,a b\n2,\n3,b\n"))["text"]
    assert Corpus.from_tokens(texts.str.split()).lengths.tolist() == [2, 0, 1]
    assert Corpus.from_tokens([["a"], None, "", pd.NA]).lengths.tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("build", [Corpus.from_tokens, Corpus.from_counts])
def test_bags_of_words_and_a_mapping_from_id_to_word(build):
    words, bags = {1: "cat", 0: "dog"}, [[(0, 2), (1, 1.0)], [], [(1, 3)]]
    for documents in bags, iter(bags), [Counter(dog=2, cat=1), {}, pd.Series({"cat": 3})]:
        corpus = build(documents, vocabulary=words)
        assert corpus.vocabulary.tolist() == ["dog", "cat"]
        assert corpus.counts().toarray().tolist() == [[2, 1], [0, 0], [0, 3]]
    with pytest.raises(ValueError, match=r"document 0 has the entry \(0, 0.5\).*TF-IDF"):
        build([[(0, 0.5)]])


def test_strings_that_differ_after_a_nul_stay_distinct():
    words = ["a\0b", "a\0c", "a"]
    assert Corpus.from_tokens([words]).values.tolist() == [1, 2, 0]
    assert Groups.from_frame(pd.DataFrame({"site": words, "x": 1}), "site").ids.tolist() == words


def test_the_categories_of_many_groups_are_merged_in_linear_time(monkeypatch):
    merged_sizes, union = [], pd.Index.union

    def record_union(first, second, **options):
        merged_sizes.append(len(first) + len(second))
        return union(first, second, **options)

    monkeypatch.setattr(pd.Index, "union", record_union)
    words = [[f"{group}b", f"{group}a"] for group in range(100)]
    assert Groups(list(map(pd.Categorical, words))).vocabulary.tolist() == sorted(np.ravel(words))
    assert sum(merged_sizes) <= 200


@pytest.mark.parametrize("row_count", [1, 2, 3])
def test_words_that_resemble_ids_are_kept_in_a_few_documents(row_count):
    words = ["a", "b", "c", "", "\n", "price index", "row", "user_id", "z"]
    counts = np.arange(1, row_count + 1)[:, None].repeat(len(words), axis=1)
    corpus = Corpus.from_counts(pd.DataFrame(counts, columns=words))
    assert (corpus.vocabulary.tolist(), corpus.num_items) == (words, counts.sum())


def test_signed_integers_as_text_are_symbols():
    assert Sequences([["+1", "-1", "+1"]]).vocabulary.tolist() == ["+1", "-1"]
