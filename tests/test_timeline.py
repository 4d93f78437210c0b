"""Conversion of `times` to a grid of periods."""

import datetime

import numpy as np
import pandas as pd
import pytest

import bnp_jax as bnp
from bnp_jax.data.timeline import Timeline, read_times, validate_period

DATES = ["2021-03-31", "2019-12-29", "2021-03-31", "2020-02-29"]


def build_timeline(times, period=None):
    return Timeline.from_data(bnp.Corpus.from_tokens([["a"]] * len(times), times=times), period)


def parse_timestamps(*texts):
    return [pd.Timestamp(text) for text in texts]


def test_distinct_numbers_in_any_order():
    timeline = build_timeline([7, -2.5, 7, 1, 2])
    assert timeline.labels.tolist() == timeline.ordinals.tolist() == [-2.5, 1, 2, 7]
    assert timeline.index.tolist() == [3, 0, 3, 1, 2]
    assert timeline.median_spacing == 3.5


@pytest.mark.parametrize(
    ("times", "period", "labels", "index"),
    [
        ([2003, 2000.9], "year", [2000, 2001, 2002, 2003], [3, 0]),
        ([1799, 1820, 1790], "decade", [1790, 1800, 1810, 1820], [0, 3, 0]),
        ([-1, 10, 9], 5, [-5, 0, 5, 10], [0, 3, 2]),
        ([0.3, 0.1], 0.1, [0.1, 0.2, 0.3], [2, 0]),
    ],
)
def test_binned_numbers_keep_their_gaps(times, period, labels, index):
    timeline = build_timeline(times, period)
    assert (timeline.labels.tolist(), timeline.index.tolist()) == (labels, index)


@pytest.mark.parametrize(
    "times",
    [
        DATES,
        np.array(DATES),
        np.array(DATES, "datetime64[D]"),
        pd.to_datetime(DATES),
        pd.Series(DATES, dtype="category"),
        [datetime.date.fromisoformat(text) for text in DATES],
        [f" {DATES[0]}", datetime.datetime(2019, 12, 29), "20210331", np.datetime64(DATES[3])],
    ],
)
def test_every_date_type_is_accepted(times):
    timeline = build_timeline(times)
    assert timeline.labels.tolist() == parse_timestamps("2019-12-29", "2020-02-29", "2021-03-31")
    assert timeline.index.tolist() == [2, 0, 2, 1]
    assert np.diff(timeline.ordinals).tolist() == [62, 396]


@pytest.mark.parametrize(
    ("period", "first", "last", "index"),
    [
        ("day", "2019-12-29", "2021-03-31", [458, 0, 458, 62]),
        ("week", "2019-12-23", "2021-03-29", [66, 0, 66, 9]),
        ("month", "2019-12-01", "2021-03-01", [15, 0, 15, 2]),
        ("quarter", "2019-10-01", "2021-01-01", [5, 0, 5, 1]),
        ("year", "2019-01-01", "2021-01-01", [2, 0, 2, 1]),
        ("decade", "2010-01-01", "2020-01-01", [1, 0, 1, 1]),
    ],
)
def test_calendar_bins(period, first, last, index):
    timeline = build_timeline(DATES, period)
    assert timeline.labels[[0, -1]].tolist() == parse_timestamps(first, last)
    assert (timeline.index.tolist(), len(timeline)) == (index, index[0] + 1)


def test_decades_before_1970():
    assert build_timeline(["1799-12-31", "1800-01-01"], "decade").labels.tolist() == parse_timestamps(
        "1790", "1800"
    )


def test_pandas_periods():
    quarters = pd.PeriodIndex(["2021Q1", "2020Q2"], freq="Q")
    timeline = build_timeline(quarters)
    assert timeline.labels.equals(pd.period_range("2020Q2", "2021Q1", freq="Q"))
    assert timeline.index.tolist() == [3, 0]
    assert build_timeline(quarters, "year").labels.tolist() == parse_timestamps("2020", "2021")
    labels, ordinals = timeline.locate_times(["2020-05-17", "2021-07-01"])
    assert labels.astype(str).tolist() == ["2020Q2", "2021Q3"]
    assert (ordinals - timeline.ordinals[0]).tolist() == [0, 5]


@pytest.mark.parametrize(
    "times",
    [
        pd.DatetimeIndex(["2020-12-31 23:30", "2021-01-01 00:30"], tz="America/New_York"),
        ["2020-12-31T23:30-05:00", "2021-01-01T00:30+09:00"],
    ],
)
def test_time_zones_keep_the_local_calendar(times):
    timeline = build_timeline(times, "year")
    assert (timeline.labels.tolist(), timeline.index.tolist()) == (parse_timestamps("2020", "2021"), [0, 1])


def test_one_period_or_one_for_each_group():
    corpus = bnp.Corpus.from_tokens({"b": ["x"], "a": ["x"]})
    assert Timeline.from_data(corpus).index.tolist() == build_timeline([1, 2], "all").index.tolist() == [0, 0]
    timeline = Timeline.from_data(corpus, "group")
    assert (timeline.labels.tolist(), timeline.index.tolist()) == (["b", "a"], [0, 1])
    with pytest.raises(ValueError, match="no time axis"):
        timeline.locate_times([1])
    with pytest.raises(ValueError, match="needs data with times"):
        Timeline.from_data(corpus, "year")


@pytest.mark.parametrize(
    "times",
    [
        *(
            ["2003-02-01", invalid]
            for invalid in ("01/02/2003", "2003-02-30", "May 2003", "today", "", None, 2003)
        ),
        *([1990, invalid] for invalid in (None, np.nan, np.inf, "1991", pd.Timestamp("1991"))),
        [pd.Period("2020Q1"), pd.Period("2020-05")],
        pd.to_datetime(["2020-01-01", None]),
    ],
    ids=str,
)
def test_an_ambiguous_or_missing_time_names_its_row(times):
    for read in (build_timeline, read_times):
        with pytest.raises(ValueError, match=r"row 1\b"):
            read(times)


@pytest.mark.parametrize(
    ("times", "period", "message"),
    [([1, 2], "week", "needs dates"), (DATES, 7, "calendar period"), ([0, 1e6], 1, "1,000,001 periods")],
)
def test_a_period_incompatible_with_the_times_is_rejected(times, period, message):
    with pytest.raises(ValueError, match=message):
        build_timeline(times, period)


@pytest.mark.parametrize("period", ["years", 0, -1.0, np.nan, np.inf, True, [1]])
def test_invalid_periods_are_rejected(period):
    with pytest.raises(ValueError, match="period must be"):
        validate_period(period)


def test_locate_times_on_and_off_the_grid():
    timeline = build_timeline(DATES, "year")
    labels, ordinals = timeline.locate_times(["2020-07-04", "2030-01-02", "2018-12-31"])
    assert labels.tolist() == parse_timestamps("2020", "2030", "2018")
    assert (ordinals - timeline.ordinals[0]).tolist() == [1, 11, -1]
    assert timeline.locate_times(pd.Period("2021Q3"))[1].tolist() == [timeline.ordinals[2]]
    assert build_timeline([1790, 1805], "decade").locate_times(2026)[0].tolist() == [2020]
    unbinned = build_timeline(DATES)
    assert (unbinned.locate_times(["2019-12-29", "2019-12-30T12:00"])[1] - unbinned.ordinals[0]).tolist() == [
        0,
        1.5,
    ]


def test_locate_times_rejects_a_mismatched_time_type():
    with pytest.raises(TypeError, match="are dates"):
        build_timeline(DATES).locate_times([2020])
    with pytest.raises(TypeError, match="are numbers"):
        build_timeline([1, 2]).locate_times(DATES)


@pytest.mark.parametrize(
    ("frequency", "start", "num_periods"),
    [("5Y", "2001", 4), ("15min", "2020-01-06", 672), ("2Q", "2020Q2", 5)],
)
def test_periods_of_several_units_count_once(frequency, start, num_periods):
    periods = pd.period_range(start, periods=num_periods, freq=frequency)
    timeline = build_timeline(periods.delete(1))
    assert timeline.labels.equals(periods)
    labels, ordinals = timeline.locate_times(periods[1:3].end_time)
    assert (labels.tolist(), (ordinals - timeline.ordinals[0]).tolist()) == (periods[1:3].tolist(), [1, 2])


def test_a_pandas_frequency_as_the_period():
    years = np.arange(2000, 2020)
    assert build_timeline(years, "5Y").labels.tolist() == [2000, 2005, 2010, 2015]
    assert (
        build_timeline([f"{year}-06-01" for year in years], "4Y").labels.year.tolist() == years[::4].tolist()
    )
    timeline = build_timeline(pd.date_range("2020-01-06", periods=2016, freq="5min"), "15min")
    assert (len(timeline), timeline.labels[1]) == (672, pd.Timestamp("2020-01-06 00:15"))
    assert (np.bincount(timeline.index) == 3).all()


@pytest.mark.parametrize(
    "times",
    [[201203, 201312, 201401], [20120315.0, 20131231.0, 20140101.0], ["201203", "201312", "201401"]],
)
def test_date_codes_are_read_as_dates(times):
    timeline = build_timeline(times, "year")
    assert timeline.labels.tolist() == parse_timestamps("2012", "2013", "2014")
    assert timeline.locate_times(times[1:])[1].tolist() == timeline.ordinals[1:].tolist()
    assert np.diff(build_timeline(times, "month").index).tolist() == [21, 1]


def test_date_codes_are_spaced_as_dates_unless_the_period_is_a_width():
    assert np.diff(build_timeline([201211, 201212, 201301]).ordinals).tolist() == [1, 1]
    assert build_timeline([201211, 201301], 100).labels.tolist() == [201200, 201300]


@pytest.mark.parametrize("times", [[40983, 41700], [1331769600, 1394841600], [201203, 201213], [20120230]])
def test_numbers_that_are_neither_years_nor_date_codes_are_rejected(times):
    with pytest.raises(ValueError, match=f"row 0 is {times[0]}.*spreadsheet serials"):
        build_timeline(times, "year")


def test_data_from_a_file_of_format_1_keeps_its_periods():
    for times, period, num_periods in (
        ([201203, 201414], "year", 212),
        (pd.period_range("2000", periods=4, freq="5Y"), None, 16),
    ):
        fields = bnp.Corpus.from_tokens([["a"]] * len(times), times=times).__getstate__()
        del fields["_has_literal_times"]
        timeline = Timeline.from_data(bnp.Corpus._from_fields(**fields), period)
        assert len(timeline) == num_periods
        assert timeline.locate_times(times)[1].tolist() == timeline.ordinals[timeline.index].tolist()


@pytest.mark.parametrize("times", [["1492-10-12", "1516-02-23T10:00"], [datetime.date(1492, 1, 1), "1516"]])
def test_dates_before_1677(times):
    assert build_timeline(times, "decade").labels.year.tolist() == [1490, 1500, 1510]
    assert build_timeline(times).labels.year.tolist() == [1492, 1516]
