"""Steps are sorted by time, and a long gap splits a sequence."""

import numpy as np
import pandas as pd
import pytest

from bnp_jax.data import Groups, Sequences
from bnp_jax.results.selection import select_groups

DAYS = pd.date_range("2020-01-01", periods=5)
HOURS = pd.date_range("2020-01-01", periods=30, freq="h").append(
    pd.date_range("2021-06-01", periods=20, freq="h")
)


@pytest.mark.parametrize(
    "dates",
    [
        DAYS,
        DAYS.tz_localize("Asia/Tokyo"),
        DAYS.to_period(),
        DAYS - DAYS[0],
        DAYS.astype(str),
        DAYS.date,
        DAYS.strftime("%d %b %Y"),
        DAYS.shift(10).strftime("%d/%m/%Y"),
        DAYS.shift(10).strftime("%m/%d/%Y"),
    ],
    ids=[
        "naive",
        "zoned",
        "periods",
        "durations",
        "text",
        "date objects",
        "month name",
        "day first",
        "month first",
    ],
)
def test_descending_dates_are_sorted(dates):
    frame = pd.DataFrame({"date": dates, "x": range(5)})[::-1]
    indexed = frame.set_index("date")
    for data in (
        Sequences(indexed),
        Sequences(indexed["x"]),
        Sequences({"a": indexed.iloc[[2, 0, 4, 1, 3]]}),
        Sequences(frame),
        Sequences(frame, columns="x"),
        Sequences.from_frame(frame),
        Sequences.from_frame(indexed),
        Sequences.from_frame(indexed, order="date"),
    ):
        assert data.values.tolist() == [[0], [1], [2], [3], [4]]
    assert Groups(indexed).values[0] == Sequences(frame["x"]).values[0] == 4


def test_tied_dates_follow_the_sort_direction_of_the_index():
    assert Sequences(pd.Series([3, 2, 1], DAYS[[1, 0, 0]])).values.ravel().tolist() == [1, 2, 3]
    assert Sequences(pd.Series([1, 2, 3], DAYS[[0, 0, 1]])).values.ravel().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"x": range(4)}, DAYS[[0, 1, 0, 1]]), "out of order and repeat"),
        (pd.DataFrame({"x": range(3), "day": DAYS[[1, 0, 2]]}), "column 'day'.*out of order"),
        (pd.DataFrame({"x": [1, 2]}, ["03/01/2020", "02/01/2020"]), "time may run backwards"),
        (pd.DataFrame({"x": [1, 2]}, pd.Index([2001, 2000], name="year")), "'year'.*time may run backwards"),
        (
            pd.DataFrame({"x": [1, 2], "day": ["2020-01-01", "Total"]}),
            "'Total' at row 1, which is not a date",
        ),
        (
            pd.DataFrame({"x": [1, 2], "day": ["02/01/2020", "03/01/2020"]}),
            "'02/01/2020' at row 0.*ambiguous",
        ),
        (pd.Series([1, 2], [2001, 2000]), "the index.*time may run backwards"),
        (pd.DataFrame({"x": 1, "year": range(2000, 2005)}), "'year'.*looks like a time axis"),
    ],
)
def test_an_ambiguous_order_is_an_error(frame, message):
    with pytest.raises(ValueError, match=message):
        Sequences(frame)


def test_quarters_as_text_and_a_decreasing_year_column():
    assert Sequences(pd.Series([2, 1], ["2021Q1", "2020Q4"])).values.tolist() == [[1], [2]]
    with pytest.raises(ValueError, match=r"'year'.*time may run backwards"):
        Sequences(pd.DataFrame({"x": [1, 2], "year": [2001, 2000]}), columns="x")


@pytest.mark.parametrize("times", [HOURS, HOURS.astype(str), (HOURS - HOURS[0]).total_seconds() / 3600])
def test_a_gap_of_months_splits_an_hourly_sequence(times):
    frame = pd.DataFrame({"time": times, "x": range(50)}).sample(frac=1, random_state=0)
    data = Sequences.from_frame(frame, order="time")
    assert (data.lengths.tolist(), data.values.ravel().tolist()) == ([30, 20], list(range(50)))


@pytest.mark.parametrize(
    "times",
    [
        pd.bdate_range("2019-01-01", "2021-01-01").drop(pd.bdate_range("2019-12-24", "2020-01-02")),
        pd.date_range("2010", periods=60, freq="MS").strftime("%Y%m").astype(int),
        pd.date_range("2019-11-01", periods=400).strftime("%Y%m%d").astype(int),
        pd.date_range("2019-01-07", periods=150, freq="7D").strftime("%G%V").astype(int),
        pd.to_datetime(np.random.default_rng(0).exponential(60, 5000).cumsum(), unit="s"),
    ],
    ids=["business days", "YYYYMM", "YYYYMMDD", "YYYYWW", "Poisson arrivals"],
)
def test_ordinary_gaps_do_not_split_a_sequence(times):
    assert len(Sequences.from_frame(pd.DataFrame({"time": times, "x": 1}), order="time")) == 1


def test_the_parts_of_a_sequence_are_selected_by_its_id():
    recordings = {"a": pd.Series("up", HOURS[:5]), "empty": [], "b": pd.Series(["up"] * 49 + ["?"], HOURS)}
    data = Sequences(recordings, times=[1, 2, 3], vocabulary=["up"])
    assert data.ids.tolist() == ["a", "empty", "b (part 1)", "b (part 2)"]
    assert (data.lengths.tolist(), data.times.tolist()) == ([5, 0, 30, 20], [1, 2, 3, 3])
    assert (data.take(2).num_unknown, data.take(3).num_unknown) == (0, 1)
    mask = pd.Series({"b": True, "a": False, "empty": False})
    for selection in "b", mask, [False, False, True], [False, False, True, True], data.ids[2:]:
        assert select_groups(data, selection).tolist() == [2, 3]


@pytest.mark.parametrize(
    "labels",
    [
        pd.to_timedelta([3, 2, 1, 0], "D").rename("remaining"),
        pd.to_timedelta([3, 1, 4, 2], "D").rename("duration"),
        pd.Index(["4711-1", "4711-2", "3250-1", "3250-2"], name="trial"),
        pd.Index([12, 12, 1, 1], name="month"),
    ],
    ids=lambda labels: labels.name,
)
def test_an_unused_column_that_is_not_a_reversed_time_axis_keeps_the_row_order(labels):
    data = Sequences(pd.DataFrame({labels.name: labels, "x": range(4)}), columns="x")
    assert (data.lengths.tolist(), data.values.ravel().tolist()) == ([4], [0, 1, 2, 3])


def test_ordering_by_row_number_disables_splitting():
    frame = pd.DataFrame({"x": range(50)}, HOURS)
    assert Sequences.from_frame(frame.assign(step=range(len(frame))), order="step").lengths.tolist() == [50]
