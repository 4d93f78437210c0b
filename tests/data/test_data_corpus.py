import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from bnp_jax.data import Corpus, Groups

COUNTS = np.array([[2, 0, 1], [0, 0, 0], [0, 3, 0]])
CONVERTERS = [
    np.array,
    np.ndarray.tolist,
    np.ma.array,
    pd.DataFrame,
    sparse.csr_matrix,
    sparse.csc_array,
    sparse.coo_array,
    sparse.dok_array,
    sparse.lil_array,
    sparse.dia_array,
    lambda counts: pd.DataFrame(counts).convert_dtypes(),
    lambda counts: pd.DataFrame(counts).astype(pd.SparseDtype(float, 0)),
    lambda counts: pd.DataFrame(counts).astype({1: pd.SparseDtype(float)}),
]


@pytest.mark.parametrize("convert", CONVERTERS)
def test_every_matrix_format_gives_the_same_corpus(convert):
    corpus = Corpus.from_counts(convert(COUNTS))
    assert corpus.values.tolist() == [0, 0, 2, 1, 1, 1]
    assert (corpus.values.dtype, corpus.lengths.dtype) == (np.int32, np.int64)
    assert isinstance(corpus.counts(), sparse.csr_array)
    np.testing.assert_array_equal(corpus.counts().toarray(), COUNTS)


@pytest.mark.parametrize("convert", CONVERTERS)
@pytest.mark.parametrize(("count", "cause"), [(-1, "negative"), (0.3, "TF-IDF"), (np.nan, "NaN")])
def test_the_first_invalid_cell_is_reported(convert, count, cause):
    counts = COUNTS.astype(float)
    counts[0, 1] = counts[2, 0] = count
    with pytest.raises(ValueError, match=f"row 0, column 1 .*{cause}"):
        Corpus.from_counts(convert(counts))


def test_ids_and_vocabulary_are_read_from_a_frame():
    frame = pd.DataFrame(COUNTS, index=list("pqr"), columns=list("cab"))
    corpus = Corpus.from_counts(frame)
    assert (corpus.ids.tolist(), corpus.vocabulary.tolist()) == (list("pqr"), list("cab"))
    with pytest.raises(TypeError, match=r"word 'title'.*text"):
        Corpus.from_counts(frame.assign(title="t"))


def test_a_vocabulary_mapping_is_read_by_id():
    assert Corpus.from_counts(COUNTS, vocabulary={"b": 2, "c": 0, "a": 1}).vocabulary.tolist() == list("cab")


def test_repeated_entries_add_without_overflow_or_mutation():
    matrix = sparse.csr_array((np.int8([100, 1, 100]), [1, 0, 1], [0, 3]), shape=(1, 2))
    assert Corpus.from_counts(matrix).counts().toarray().tolist() == [[1, 200]]
    assert (matrix.data.tolist(), matrix.indices.tolist()) == ([100, 1, 100], [1, 0, 1])


def test_a_count_of_twenty_million_is_exact():
    assert Corpus.from_counts([[20_000_001, 1]]).counts().toarray().tolist() == [[20_000_001, 1]]


def test_a_large_sparse_matrix_is_not_densified():
    matrix = sparse.coo_array(([1], ([5], [7])), shape=(1_000_000, 10_000_000))
    assert Corpus.from_counts(matrix).counts()[5, 7] == 1


@pytest.mark.parametrize(
    "matrix", [[[2**62, 2**62]], sparse.coo_array((10**9, 2)), sparse.coo_array((2, 10**9))]
)
def test_size_limits_are_enforced(matrix):
    with pytest.raises(ValueError, match="exceeds the limit"):
        Corpus.from_counts(matrix)


@pytest.mark.parametrize(
    "convert", [list, iter, pd.Series, lambda docs: dict(enumerate(map(np.array, docs)))]
)
def test_tokens_keep_their_order_and_the_vocabulary_is_sorted(convert):
    corpus = Corpus.from_tokens(convert([["pear", "fig", "pear"], [], ["apple"]]))
    assert corpus.vocabulary.tolist() == ["apple", "fig", "pear"]
    assert (corpus.values.tolist(), corpus.lengths.tolist()) == ([2, 1, 2, 0], [3, 0, 1])


def test_integer_tokens_are_ids():
    corpus = Corpus.from_tokens([[4, 0], np.array([2])])
    assert (corpus.values.tolist(), len(corpus.vocabulary)) == ([4, 0, 2], 5)


@pytest.mark.parametrize(
    ("documents", "vocabulary", "error", "message"),
    [
        (["some text"], None, TypeError, "document 0 .*tokenise"),
        ([["a"], 1.5], None, TypeError, "document 1"),
        ([["a", None]], None, TypeError, "token 1 is None"),
        ([[1, 2.5]], None, TypeError, "token 1 is 2.5"),
        ([[0], [1, -1]], None, ValueError, "document 1, token 1.*negative"),
        ([[0, 2]], ["a", "b"], ValueError, "token 1.*out of range"),
        ([[10**30]], None, ValueError, "exceeds the limit"),
    ],
)
def test_invalid_tokens_are_rejected(documents, vocabulary, error, message):
    with pytest.raises(error, match=message):
        Corpus.from_tokens(documents, vocabulary=vocabulary)


def test_like_matches_words_and_keeps_emptied_documents():
    new_corpus = Corpus.from_tokens({"p": ["z"], "q": ["c", "z", "b"]})
    for reference in (Corpus.from_tokens([["b", "c", "d"]]), Groups("bcd")):
        held_out = new_corpus.like(reference)
        assert (held_out.values.tolist(), held_out.lengths.tolist()) == ([1, 0], [0, 2])
        assert held_out.num_unknown == held_out.like(reference).num_unknown == 2
    with pytest.raises(ValueError, match="holds numbers"):
        new_corpus.like(Groups([1.5]))
