"""Segments, durations, forecasts and replicates of sequences, on explicit draws."""

import csv
import datetime
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import bnp_jax as bnp
from bnp_jax.families.regression import RegressionParameters
from bnp_jax.infer.running.draw_storage import Parameters
from models import recordings
from tests import planted
from tests.results.handmade import build_cluster_fit, build_fit_from_draws, build_gaussians

NUM_STEPS, MAX_COMPONENTS = 200, 4
TWO_STATE_PATH = np.arange(NUM_STEPS) // 100


def build_parameters(components, stay_probability, max_components=MAX_COMPONENTS):
    weights = np.full((1, max_components), 1 / max_components)
    exit_probability = (1 - stay_probability) / (max_components - 1)
    rows = np.where(np.eye(max_components), stay_probability, exit_probability)
    return Parameters(components, weights, {}, np.vstack([rows, weights]))


def build_gaussian_fit(values, means, labels, stay_probability=0.95, ids=None, **options):
    """A fit whose 2 chains have a draw for each row of `means` [S, K] and of `labels` [S, N] or [N]."""
    max_components = len(means[0])
    data, model = bnp.Sequences(values, ids=ids), bnp.HDPHMM(bnp.families.Normal(), max_components, **options)
    emission, labels = model.family.bind(data), np.broadcast_to(labels, (len(means), data.num_items))
    chain = [
        (
            build_parameters(
                build_gaussians(emission, np.array(row)[:, None]), stay_probability, max_components
            ),
            path,
        )
        for row, path in zip(means, labels, strict=True)
    ]
    return build_fit_from_draws(model, data, [chain, chain])


def build_autoregressive_fit(values, slopes, noise, labels, stay_probability=0.98):
    """A fit in which state k has x[t] = slopes[k] * x[t - 1] + Normal(0, noise)."""
    data, model = bnp.Sequences(values), bnp.HDPHMM(bnp.families.AutoRegressive(), MAX_COMPONENTS)
    emission, slopes = model.family.bind(data), np.array(slopes)
    intercepts = emission.encode(slopes[:, None] * emission.decode(np.zeros((1, 1))))[:, 0]
    covariance = np.full((MAX_COMPONENTS, 1, 1), (noise / emission.encoding.scale[0]) ** 2)
    components = RegressionParameters(np.stack([intercepts, slopes], 1)[..., None], covariance)
    return build_fit_from_draws(
        model, data, [[(build_parameters(components, stay_probability), labels)] * 10]
    )


def simulate_autoregression(slopes, start=0.0, noise=1.0):
    values, rng = [start], np.random.default_rng(0)
    for slope in slopes[1:]:
        values.append(slope * values[-1] + noise * rng.normal())
    return np.array(values)


def test_segments_use_individual_draws_instead_of_their_mean():
    # A fifth of the draws assign part of the first half to slot 2 and move slot 0, whose mean becomes 7.8.
    values = 6.0 * TWO_STATE_PATH + np.random.default_rng(0).normal(size=NUM_STEPS)
    means = np.tile([0.0, 6, 3, -40], (20, 1))
    means[::5, 0], means[::5, 2] = 60, 0
    labels = np.tile(TWO_STATE_PATH, (20, 1))
    labels[::5, :100] = np.where(np.arange(100) % 5 < 3, 0, 2)
    fit = build_gaussian_fit(values, means, labels)
    probabilities, path = fit.state_probabilities()[0].values, fit.best_path()[0]
    assert fit.segments()["length"].tolist() == [100, 100]
    assert probabilities[np.arange(NUM_STEPS), path].min() > 0.7


def test_decoding_and_forecasts_never_enter_an_empty_slot():
    values = 6.0 * TWO_STATE_PATH + np.random.default_rng(0).normal(size=NUM_STEPS)
    fit = build_gaussian_fit(values, [[0.0, 6, 0.1, 80]] * 10, TWO_STATE_PATH, stay_probability=0.7)
    new_data = bnp.Sequences([0.0, 0.2, 80, 0.1, -0.3])
    assert fit.state_probabilities(new_data)[0].values[:, 2:].max() == 0
    assert len(set(fit.best_path(new_data)[0])) == 1
    forecast, replicates = fit.forecast(20), fit.to_arviz(predictive=True).posterior_predictive["obs"]
    assert forecast["probabilities"].values[..., 2:].max() == 0
    for simulated in forecast["obs"], replicates:
        assert -5 < simulated.min() < simulated.max() < 11


def test_an_outlying_count_changes_no_state():
    rates, rng = np.array([3.0, 5.0]), np.random.default_rng(0)
    data, model = bnp.Sequences(rng.poisson(rates[TWO_STATE_PATH])), bnp.HDPHMM(bnp.families.Poisson(), 2)
    fit = build_fit_from_draws(
        model, data, [[(build_parameters(np.log(rates)[:, None], 0.999, 2), TWO_STATE_PATH)] * 2]
    )
    counts = np.full(21, 3.0)
    counts[10], counts[15] = 999_999, np.nan
    assert (fit.best_path(bnp.Sequences(counts))[0] == fit.best_path()[0][0]).all()
    counts[10] = 40  # high, but not a sentinel value
    assert fit.best_path(bnp.Sequences(counts))[0][10] == fit.best_path()[0][-1]


def test_replicates_of_a_mixture_never_come_from_an_empty_slot():
    assert build_cluster_fit().to_arviz(predictive=True).posterior_predictive["obs"].max() < 8 + 6


@pytest.mark.parametrize("stay_probability", [0.9, 0.999])
def test_simulations_with_an_explosive_state_stay_near_the_data_range(stay_probability):
    labels = (np.arange(NUM_STEPS) % 50 >= 44).astype(int)
    slopes = np.array([0.5, 1.3, 5.0, -9.0])
    values = simulate_autoregression(slopes[labels])
    fit = build_autoregressive_fit(values, slopes, 1.0, labels, stay_probability)
    data_range = np.ptp(values)
    replicates = fit.to_arviz(predictive=True).posterior_predictive["obs"].values
    for simulated in replicates, fit.forecast(NUM_STEPS)["obs"].values:
        assert (
            values.min() - 2 * data_range < simulated.min() < simulated.max() < values.max() + 2 * data_range
        )
        assert np.std(simulated) > 1


def test_a_forecast_extrapolates_sustained_exponential_growth():
    values = simulate_autoregression(np.full(NUM_STEPS, 1.03), start=100.0)
    fit = build_autoregressive_fit(values, [1.03] * MAX_COMPONENTS, 1.0, TWO_STATE_PATH)
    last_step = fit.forecast(100)["obs"].sel(step=100)
    assert float(last_step.median()) == pytest.approx(values[-1] * 1.03**100, rel=1e-3)


def test_a_forecast_has_the_variance_of_a_random_walk():
    values = simulate_autoregression(np.ones(NUM_STEPS))
    fit = build_autoregressive_fit(values, [1.0] * MAX_COMPONENTS, 1.0, TWO_STATE_PATH)
    last_step = fit.forecast(NUM_STEPS, num_draws=1000)["obs"].sel(step=NUM_STEPS)
    assert float(last_step.std()) == pytest.approx(NUM_STEPS**0.5, rel=4 / np.sqrt(2 * 1000))


@pytest.mark.parametrize(("steps", "num_draws"), [(1, 200_000_000), (100_000_000, 1), (20_000, 20_000)])
def test_a_forecast_too_large_for_memory_is_rejected(steps, num_draws):
    with pytest.raises(ValueError, match="the forecast would hold"):
        build_cluster_fit(ordered=True).forecast(steps, num_draws=num_draws)


def build_periodic_fit(duration, stay_probability, **options):
    labels = np.arange(1000) // duration % 2
    values = 10.0 * labels + np.random.default_rng(0).normal(size=1000)
    return build_gaussian_fit(values, [[0.0, 10]] * 100, labels, stay_probability, **options)


def test_durations_match_the_segments_under_a_conflicting_prior():
    fit = build_periodic_fit(10, 1 - 1e-5, kappa=1e8)
    assert fit.segments()["length"].median() == 10
    np.testing.assert_allclose(fit.durations, 10, rtol=0.05)


def test_duration_intervals_have_nominal_coverage_on_short_sequences():
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(50):
        labels = planted.sample_path(rng, 1000, 2, 25)
        fit = build_gaussian_fit(np.split(10.0 * labels, 100), [[0.0, 10]], labels)
        intervals = fit.intervals("durations")
        is_covered.extend(((intervals["lower"] < 25) & (intervals["upper"] > 25)).values)
    assert abs(np.mean(is_covered) - 0.9) < 3 * np.sqrt(0.9 * 0.1 / 100)


def test_the_centre_of_an_interval_of_durations_is_the_median_of_its_draws():
    fit = build_periodic_fit(720, 1 - 1e-12)
    intervals, draws = fit.intervals("durations"), fit.to_arviz().posterior["durations"]
    assert list(intervals) == ["median", "lower", "upper"]
    np.testing.assert_array_equal(intervals["median"], fit.durations)
    np.testing.assert_allclose((draws < intervals["median"]).mean(("chain", "draw")), 0.5, atol=0.15)
    # The first state has one exit, after 720 steps. The second has no exit in its 280 steps.
    expected = 1 / stats.beta.median([4 / 3, 1], [719, 279])
    np.testing.assert_allclose(intervals["median"], expected, rtol=0.3)


@pytest.mark.parametrize(
    ("duration", "stay_probability", "options", "finding"),
    [
        (8, 0.9, {"expected_duration": 400}, "expected_duration is 400, but the sampled visits last 8.1"),
        (250, 0.99, {"expected_duration": 5}, "expected_duration is 5, but"),
        (8, 1 - 1e-4, {"kappa": 1e8}, "imply visits of 10,000 steps, but the sampled visits last 8.1"),
        (20, 0.95, {"expected_duration": 25}, None),
        (250, 0.99, {"expected_duration": 800}, None),
        (20, 0.95, {"kappa": 0}, None),
    ],
)
def test_the_verdict_reports_a_duration_prior_that_conflicts_with_the_data(
    duration, stay_probability, options, finding
):
    diagnosis = build_periodic_fit(duration, stay_probability, **options).diagnosis
    assert ("duration_conflict" in diagnosis.problems) == (finding is not None)
    assert finding is None or finding in diagnosis.verdict


def test_the_legend_is_truncated_and_counts_omitted_states():
    labels = np.repeat(np.arange(40), 45 - np.arange(40))
    ax = build_gaussian_fit(10.0 * labels, [10.0 * np.arange(40)], labels).plot_segments()
    texts = [text.get_text() for text in ax.get_legend().get_texts()]
    assert texts[:-1] == [*map(str, range(13)), "27 more"]
    assert len({tuple(strip.get_facecolor()[0]) for strip in ax.collections}) == 40
    plt.close(ax.figure)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_leaving_out_sequences_skips_those_without_observed_steps():
    rng = np.random.default_rng(0)
    sequences = [rng.normal(size=20), np.zeros(0), np.full(5, np.nan), rng.normal(size=20)]
    fit = build_gaussian_fit(sequences, rng.normal(0, 0.1, (100, 2)), np.arange(45) // 30, ids=list("abcd"))
    idata = fit.to_arviz(log_likelihood=True, unit="sequence")
    assert idata.log_likelihood["sequence"].values.tolist() == ["a", "d"]
    result = az.loo(idata)
    elpd = result.elpd if hasattr(result, "elpd") else result.elpd_loo
    assert elpd == pytest.approx(np.nansum(stats.norm.logpdf(np.concatenate(sequences))), abs=1)


@pytest.mark.parametrize(
    "ids",
    [
        [Path("a/b"), Path("c")],
        [("a", 1), ("a", 2)],
        pd.period_range("2020", periods=2, freq="M"),
        pd.date_range("2020", periods=2, tz="Europe/Oslo"),
        [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)],
        pd.interval_range(0, 2),
    ],
    ids=["path", "tuple", "period", "zoned", "date", "interval"],
)
def test_any_ids_are_written_to_netcdf_as_text(ids, tmp_path):
    fit = build_gaussian_fit(np.split(6.0 * TWO_STATE_PATH, 2), [[0.0, 6]] * 2, TWO_STATE_PATH, ids=ids)
    fit.to_arviz("group_weights", log_likelihood=True, unit="sequence").to_netcdf(tmp_path / "draws.nc")
    with xr.open_datatree(tmp_path / "draws.nc") as tree:
        expected = list(map(str, ids))
        assert tree["posterior"]["group"].values.tolist() == expected
        assert tree["log_likelihood"]["sequence"].values.tolist() == expected
        assert tree["observed_data"]["item_group"].values[[0, -1]].tolist() == expected


def test_ids_in_a_csv_file_are_not_formulas(tmp_path):
    ids = ["=cmd|' /C calc'!A0", "+1", " @SUM(A1)", Path("-a"), "plain", -3]
    recordings.write_csv(pd.DataFrame({"sequence": ids, "length": -1}), tmp_path / "segments.csv")
    rows = list(csv.reader((tmp_path / "segments.csv").read_text().splitlines()))[1:]
    assert [row[0] for row in rows] == [*(f"'{sequence_id}" for sequence_id in ids[:4]), "plain", "-3"]
    assert {row[1] for row in rows} == {"-1"}
