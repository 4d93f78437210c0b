"""Readers and containers on generated input. The examples are the same in every run."""

import bz2
import gzip
import lzma
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_array_equal

from bnp_jax.data import Corpus, Groups, Sequences
from bnp_jax.data.timeline import read_times

deterministic = settings(
    derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
WORD = st.text("abé$</_#\"'語0. ", min_size=1, max_size=4).map(str.strip).filter(len) | st.just("NaN")
COUNTS = arrays(int, array_shapes(min_dims=2, max_dims=2), elements=st.integers(0, 3)).filter(np.any)
COMPRESSORS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
STYLE = st.fixed_dictionaries(
    {
        "bom": st.sampled_from(["", "\ufeff"]),
        "separator": st.sampled_from([" ", "\t", "  "]),
        "newline": st.sampled_from(["\n", "\r\n", "\r", " \n", "\t\r\n"]),
        "num_final_newlines": st.integers(0, 3),
        "suffix": st.sampled_from(["", *COMPRESSORS]),
    }
)


def build_lines(kind, counts):
    if kind == "ldac":
        return [[np.count_nonzero(row), *(f"{w}:{row[w]}" for w in np.flatnonzero(row))] for row in counts]
    entries = [[g + 1, w + 1, counts[g, w]] for g, w in np.argwhere(counts)]
    return [[counts.shape[0]], [counts.shape[1]], [len(entries)], *entries[::-1]]


def write_lines(path, lines, bom="", separator=" ", newline="\n", num_final_newlines=1, suffix=""):
    content = (
        bom + newline.join(separator.join(map(str, line)) for line in lines) + newline * num_final_newlines
    ).encode()
    path = path.with_suffix(suffix)
    path.write_bytes(COMPRESSORS[suffix](content) if suffix else content)
    return path


@pytest.mark.parametrize("kind", ["ldac", "uci"])
@deterministic
@given(COUNTS, st.lists(WORD, min_size=6, max_size=6, unique=True), STYLE)
def test_any_style_of_file_loads_as_written(tmp_path, kind, counts, words, style):
    # A header is detected by an unused last word, and columns or quotes by the majority of the lines.
    counts = np.pad(counts, ((0, 0), (0, 6)), constant_values=1)
    words = [*words[: counts.shape[1] - 6], *"uvwxyz"]
    vocabulary = write_lines(tmp_path / "words", [[word] for word in words], **style)
    path = write_lines(tmp_path / "docs", build_lines(kind, counts), **style)
    corpus = getattr(Corpus, f"from_{kind}")(path, vocabulary=vocabulary)
    assert_array_equal(corpus.counts().toarray(), counts)
    assert corpus.vocabulary.tolist() == words


@pytest.mark.parametrize("kind", ["ldac", "uci"])
@deterministic
@given(COUNTS, st.integers(0, 99), st.sampled_from(["x", "-1", "1.5", "1,000", "٣", "9" * 30, "\0", "1:"]))
def test_a_corrupt_line_is_reported(tmp_path, kind, counts, index, invalid_field):
    lines = build_lines(kind, counts)
    lines[index % len(lines)][-1] = invalid_field
    with pytest.raises(ValueError, match=rf"docs, line {index % len(lines) + 1}:"):
        getattr(Corpus, f"from_{kind}")(write_lines(tmp_path / "docs", lines))


@pytest.mark.parametrize("kind", ["ldac", "uci"])
@deterministic
@given(st.binary(max_size=20) | st.text("012: \n", max_size=12).map(str.encode))
def test_any_bytes_load_or_raise_an_error_that_names_the_file(tmp_path, kind, content):
    path = tmp_path / "docs"
    path.write_bytes(content)
    try:
        outcome = repr(getattr(Corpus, f"from_{kind}")(path))
    except ValueError as error:
        outcome = str(error)
    assert re.match(rf"Corpus\(|{re.escape(str(path))}", outcome)


@deterministic
@given(st.lists(st.lists(WORD, max_size=5), min_size=1, max_size=5).filter(any), st.randoms())
def test_take_and_like_preserve_tokens(documents, random):
    corpus = Corpus.from_tokens(documents)
    order = random.sample(range(len(documents)), len(documents))
    known_words = random.sample(corpus.vocabulary.tolist(), max(len(corpus.vocabulary) - 1, 1))
    recoded = corpus.take(order).like(Corpus.from_tokens([known_words], vocabulary=known_words))
    assert [recoded.vocabulary[part].tolist() for part in recoded.split(recoded.values)] == [
        [word for word in documents[g] if word in known_words] for g in order
    ]
    assert recoded.num_items + recoded.num_unknown == corpus.num_items


@deterministic
@given(COUNTS, st.lists(st.sampled_from(["Int64", "UInt8", "Float64", object, "category"]), min_size=6))
def test_counts_in_any_column_type(counts, dtypes):
    frame = pd.DataFrame(counts, index=np.arange(len(counts))[::-1])
    corpus = Corpus.from_counts(frame.astype(dict(zip(frame.columns, dtypes, strict=False))))
    assert_array_equal(corpus.counts().toarray(), counts)
    assert corpus.ids.equals(frame.index)


ROW = st.tuples(st.sampled_from(["$a$", "<b>", "c/d"]), st.none() | st.integers(-3, 3), st.integers(0, 2))
NUMERIC_DTYPES = st.sampled_from(["Int64", "Float32", float, object, "category"])


@deterministic
@given(
    st.lists(ROW, min_size=1, max_size=12),
    st.sampled_from([object, "string", "category"]),
    NUMERIC_DTYPES,
    NUMERIC_DTYPES,
    st.randoms(),
)
def test_long_frames_in_any_column_type_and_index(rows, key_type, value_type, step_type, random):
    keys, values, index = zip(*rows, strict=True)
    steps = random.sample(range(len(rows)), len(rows))
    frame = pd.DataFrame({"key": keys, "x": pd.array(values, "Int64"), "y": steps, "step": steps}, index)
    frame = frame.astype({"key": key_type, "x": value_type, "step": step_type})
    matrix = np.array([values, steps], float).T
    groups = Groups.from_frame(frame, "key", ["x", "y"])
    sequences = Sequences.from_frame(frame, "key", order="step")
    for data in (groups, sequences):
        assert data.ids.tolist() == list(dict.fromkeys(keys))
        for key, part in zip(data.ids, data.split(data.values), strict=True):
            expected = matrix[np.array(keys) == key]
            assert_array_equal(part, expected if data is groups else expected[expected[:, 1].argsort()])


@deterministic
@given(st.lists(st.tuples(st.dates(), st.sampled_from(["", "Z", "+05:30", "-0800"])), min_size=1))
def test_text_dates_keep_their_local_day_in_any_mix_of_zones(dates_and_zones):
    days = [day.replace(year=1904 + day.year % 40 * 4) for day, _ in dates_and_zones]
    texts = [f"{day}T23:30:00{zone}" for day, (_, zone) in zip(days, dates_and_zones, strict=True)]
    assert read_times(texts).date.tolist() == days


LABELS = st.sampled_from([range(6), range(1, 7), range(100, 106), "abcdef"]).map(list)
PERMUTATION = st.permutations(range(6))
deterministic_short = settings(deterministic, max_examples=20)


@deterministic_short
@given(LABELS, LABELS, PERMUTATION, PERMUTATION, PERMUTATION)
def test_a_count_frame_is_unchanged_by_reordering_rows_columns_and_times(
    ids, words, rows, columns, time_rows
):
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 4, (6, 6)), ids, words)
    times, reference = pd.Series(range(2000, 2006), ids), Corpus.from_counts(frame)
    shuffled = frame.iloc[rows, columns]
    for corpus in (
        Corpus.from_counts(shuffled, vocabulary=words, times=times.iloc[time_rows]),
        Corpus.from_counts(shuffled, times=times.iloc[time_rows]).like(reference),
    ):
        restored = corpus.take(corpus.ids.get_indexer(ids))
        assert_array_equal(restored.counts().toarray(), frame)
        assert_array_equal(restored.times, times)
        assert set(corpus.take(times.iloc[time_rows] < 2002).ids) == set(ids[:2])


@deterministic_short
@given(LABELS, LABELS, st.permutations(range(24)), PERMUTATION, st.booleans())
def test_a_long_frame_is_unchanged_by_reordering_rows_and_columns(ids, names, rows, columns, use_polars):
    names = list(map(str, names)) if use_polars else names
    frame = pd.DataFrame(np.arange(144.0).reshape(24, 6), columns=names)
    keys = {"subject": np.repeat(ids, 4), "step": np.tile([0, 1, 2, 3], 6)}
    reference = Sequences.from_frame(frame.assign(**keys), "subject", order="step")
    shuffled = frame.iloc[:, columns].assign(**keys).iloc[rows]
    shuffled = pl.DataFrame(shuffled.to_dict("list")) if use_polars else shuffled
    data = Sequences.from_frame(shuffled, "subject", order="step").like(reference)
    assert_array_equal(data.take(data.ids.get_indexer(ids)).values, frame)
    is_selected = frame.assign(**keys).groupby("subject")[names[0]].first() >= 120
    assert data.take(is_selected).ids.tolist() == ids[-1:]


@deterministic_short
@given(LABELS, LABELS, PERMUTATION, PERMUTATION, PERMUTATION)
def test_a_dict_of_dated_frames_is_unchanged_by_reordering(ids, names, groups, rows, columns):
    values, dates = np.arange(216.0).reshape(6, 6, 6), pd.date_range("2020", periods=6)
    frames = {ids[g]: pd.DataFrame(values[g], dates, names).iloc[rows, np.roll(columns, g)] for g in groups}
    assert_array_equal(Sequences(frames, ids=ids, columns=names).values, values.reshape(36, 6))
