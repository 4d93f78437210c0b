"""Times that are not binned by a period: which are merged, and the precision of their distances."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bnp_jax as bnp
from bnp_jax.distributions.multipliers import find_neighbours
from tests.saved import make

FAMILY = bnp.families.Categorical()
MONTHS = pd.date_range("2024-01-01", periods=12, freq="MS")


def build_corpus(times, length=2):
    return bnp.Corpus.from_tokens([["a"] * length] * len(times), times=times)


def build_batches(spacing, batch_size=50):
    return MONTHS.repeat(batch_size) + pd.Timedelta(spacing) * np.tile(np.arange(batch_size), len(MONTHS))


@pytest.mark.parametrize(("spacing", "batch_size"), [("1s", 50), ("1h", 50), ("1min", 2), ("1s", 1000)])
def test_a_batch_of_timestamps_is_one_period(spacing, batch_size):
    times = build_batches(spacing, batch_size)
    timeline = bnp.MNRM(FAMILY).build_timeline(build_corpus(times, length=250))
    assert timeline.labels.tolist() == MONTHS.tolist()
    assert_array_equal(timeline.index, np.arange(12).repeat(batch_size))
    assert timeline.median_spacing == pytest.approx(31)
    assert_array_equal(timeline.locate_times(times)[1], timeline.ordinals[timeline.index])


def test_a_stream_of_short_documents_is_divided_into_equal_bins():
    times = np.random.default_rng(0).uniform(0, 1e9, 400)
    timeline = bnp.TNRM(FAMILY).build_timeline(build_corpus(times))
    assert_array_equal(timeline.index[times.argsort()], np.arange(10).repeat(40))
    assert_allclose(timeline.ordinals, np.sort(times).reshape(10, 40).mean(1))


@pytest.mark.parametrize(
    ("times", "length", "settings"),
    [
        (np.arange(100).repeat(3), 2, {}),
        (np.arange(100), 300, {}),
        (np.append(np.arange(100).repeat(5), -1e6), 2, {}),
        (build_batches("1s"), 2, {"period": "distinct"}),
        (build_batches("1s"), 2, {"q": dist.Gamma(1.0, 1.0)}),
    ],
    ids=["several_groups", "long_groups", "mistyped_date", "distinct", "independent_q"],
)
def test_other_times_stay_distinct(times, length, settings):
    timeline = bnp.MNRM(FAMILY, **settings).build_timeline(build_corpus(times, length))
    assert len(timeline) == len(np.unique(times))


def test_a_format_1_file_keeps_its_distinct_times():
    assert bnp.load(make.SAVED_DIRECTORY / "mnrm_marginal.v1.nc").model.period == "distinct"


def test_float32_resolves_a_second_after_a_year():
    model, corpus = bnp.MNRM(FAMILY, 8, period="distinct"), build_corpus(build_batches("1s", 3))
    prior, timeline = model.build_field_prior(corpus), model.build_timeline(corpus)
    hyperparameters, field = {"q_range": 1.0, "q_scale": 1.0}, np.zeros(prior.shape)
    # The conditional variance between two neighbours at a distance of one range is tanh(1).
    density = jax.jit(
        lambda prior: prior.build_conditional(hyperparameters, jax.numpy.asarray(field), 34)(1.0)
    )(prior)
    assert_allclose(density, -0.5 / np.tanh(1), rtol=1e-3)
    field[:, 34] = 100
    neighbours = find_neighbours(
        timeline.ordinals, timeline.ordinals[33:35].mean(keepdims=True), timeline.median_spacing
    )
    draws = jax.jit(
        lambda prior: prior.sample_off_grid(jax.random.key(0), hyperparameters, field, neighbours)
    )(prior)
    assert_allclose(draws, 100 / (2 * np.cosh(0.5)), atol=3)


@pytest.mark.parametrize("group_count", [1, 20])
@pytest.mark.parametrize(
    "times",
    [[1950, *range(2015, 2021)], [0, 1, 2, 3, 7, 14, 28, 365], [*range(1900, 1910), *range(2010, 2020)]],
    ids=["early_baseline", "late_follow_up", "two_decades"],
)
def test_a_long_gap_does_not_merge_adjacent_periods(times, group_count):
    timeline = bnp.MNRM(FAMILY).build_timeline(build_corpus(np.repeat(times, group_count)))
    assert timeline.labels.tolist() == times
