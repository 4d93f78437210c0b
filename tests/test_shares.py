"""Shares by period and by set, on fits built from fixed draws."""

import time

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import bnp_jax as bnp
from bnp_jax.infer.running.draw_storage import Parameters
from tests.results.handmade import (
    IDS,
    build_cluster_fit,
    build_fit_from_draws,
    build_gaussians,
    build_topic_fit,
    build_word_hyperparameters,
)

MAX_COMPONENTS = 12


def build_fit_from_labels(labels, times=None, ids=None, model=bnp.HDP):
    """Build a fit whose topic k is word k, with fixed `labels` for each document and equal weights."""
    corpus = bnp.Corpus.from_tokens([[f"w{k:02}" for k in row] for row in labels], times=times, ids=ids)
    model = model(bnp.families.Categorical(0.1), MAX_COMPONENTS)
    num_periods = 1 if isinstance(model, bnp.HDP) else len(model.build_timeline(corpus))
    weights = np.full((num_periods, MAX_COMPONENTS), 1 / MAX_COMPONENTS)
    parameters = Parameters(None, weights, build_word_hyperparameters(len(corpus.vocabulary), alpha=1.0))
    return build_fit_from_draws(model, corpus, [[(parameters, np.concatenate(labels))] * 2])


def get_component_index(fit, topic):
    return int(fit.components["probs"].sel(word=f"w{topic:02}").argmax("component"))


def get_curve(fit, topic, **options):
    frame = fit.shares(**options)
    return frame[frame["component"] == get_component_index(fit, topic)].reset_index(drop=True)


@pytest.mark.parametrize("model", [bnp.HDP, bnp.MNRM, bnp.TNRM])
def test_share_equals_the_token_fraction_of_the_period(model):
    labels = np.tile(np.arange(50) % 5, (400, 1))
    labels[-20:] = 5
    curve = get_curve(build_fit_from_labels(labels, np.arange(4).repeat(100), model=model), 5)
    assert_allclose(curve["mean"], [0, 0, 0, 0.2])
    assert_allclose(curve["lower"][:3], 0)
    # The 100 documents are the independent units, not the 5,000 tokens.
    assert_allclose(curve.loc[3, ["lower", "upper"]], stats.beta.ppf([0.05, 0.95], 20.5, 80.5), atol=0.01)


def test_shares_count_items_and_comparisons_count_groups():
    labels = [[0] * 90, [1] * 10, [0] * 10, [1] * 10]
    fit = build_fit_from_labels(labels)
    assert_allclose(get_curve(fit, 0, by=list("aabb"))["mean"], [0.9, 0.5])
    assert_allclose(fit.compare_groups([True, True, False, False])["difference"], 0)
    assert fit.shares()["time"].unique().tolist() == ["all"]


def test_labels_are_matched_by_id_and_may_be_missing():
    fit, by = build_topic_fit(), pd.Series(["early"] * 4 + [None] * 4 + ["late"] * 4, IDS)
    frame = fit.shares(by=by.to_numpy())
    assert frame.columns.tolist() == ["set", "component", "mean", "lower", "upper"]
    assert_allclose(
        frame.set_index(["component", "set"])["mean"][0][["early", "late"]], [2.5 / 12, 10.5 / 12]
    )
    for equivalent_by in by[::-1], by[::-1].to_dict():
        pd.testing.assert_frame_equal(fit.shares(by=equivalent_by), frame)


def test_any_fit_bins_its_times_by_a_period():
    dates = pd.to_datetime(["2020-01-05", "2020-06-01", "2022-03-01", "2022-04-01"])
    fit = build_fit_from_labels([[0, 0], [0, 1], [1, 1], [1, 1]], dates)
    curve = get_curve(fit, 0, period="year")
    assert curve["time"].dt.year.tolist() == [2020, 2022]
    assert_allclose(curve["mean"], [0.75, 0])
    assert_allclose(get_curve(fit, 0, times=["2020-12-31"], period="year")["mean"], 0.75)
    with pytest.raises(ValueError, match=r"no items at time .*2021"):
        fit.shares("2021-01-01", period="year")


def test_sequences_have_shares_of_their_steps():
    frame = build_cluster_fit(ordered=True).shares(by=list("aabb"))
    assert_allclose(frame["mean"], [0.5, 0.3, 0.2, 0] * 2)


def test_intervals_include_a_chain_that_lacks_the_component():
    fit = build_topic_fit(4, 10, relabel=lambda chain, labels: labels * (chain != 2))
    row = fit.shares().loc[1]
    assert row["mean"] == pytest.approx(0.75 * 66 / 144)
    assert row["lower"] == 0
    assert row["upper"] > 66 / 144


@pytest.mark.parametrize(("alpha", "num_groups"), [(0.5, 30), (5, 30), (1000, 30), (5, 4)])
def test_intervals_cover_the_population_share_for_any_between_group_variance(alpha, num_groups):
    rng, shares, num_sets = np.random.default_rng(0), np.array([0.4, 0.3, 0.15, 0.1, 0.05]), 150
    weights = rng.dirichlet(alpha * shares, num_sets * num_groups)
    labels = [rng.choice(5, rng.integers(10, 90), p=row) for row in weights]
    frame = build_fit_from_labels(labels).shares(by=np.arange(num_sets).repeat(num_groups))
    frame = frame.sort_values("component", kind="stable")
    order = np.argsort(-frame.groupby("component")["mean"].mean().to_numpy())[:5]
    lower, upper = (
        frame[bound].to_numpy().reshape(MAX_COMPONENTS, -1)[order].T for bound in ("lower", "upper")
    )
    # The standard error of 750 cases is 0.011.
    assert 0.85 < ((lower <= shares) & (shares <= upper)).mean() < 0.95


@pytest.mark.parametrize(("distance", "num_rows"), [(3.0, 5), (2.0, 1)])
def test_labels_drawn_under_a_pooled_prior_do_not_shrink_a_difference(distance, num_rows):
    rng, is_first = np.random.default_rng(1), np.arange(2000 // num_rows) % 2 == 0
    true_labels = rng.random((len(is_first), num_rows)) < np.where(is_first, 0.7, 0.3)[:, None]
    values = rng.normal(distance * true_labels)
    # Exact draws of the labels under Dirichlet(alpha / 2, alpha / 2) weights, by enumeration.
    alpha, configurations = 5.0, np.indices([2] * num_rows).reshape(num_rows, -1).T
    sums = configurations.sum(1)
    prior = stats.betabinom.pmf(sums, num_rows, alpha / 2, alpha / 2) / stats.binom.pmf(sums, num_rows, 0.5)
    cumulative = (prior * np.exp(distance * (values - distance / 2) @ configurations.T)).cumsum(1)
    data, model = bnp.Groups(list(values), ids=range(len(values))), bnp.HDP(bnp.families.Normal(), 2)
    components = build_gaussians(model.family.bind(data), [[0], [distance]])
    parameters = Parameters(components, np.full((1, 2), 0.5), {"alpha": alpha})
    thresholds = rng.random((100, len(values), 1)) * cumulative[:, -1:]
    draws = configurations[(cumulative < thresholds).sum(2)]
    fit = build_fit_from_draws(model, data, [[(parameters, labels.ravel()) for labels in draws]])

    expected = true_labels[is_first].mean() - true_labels[~is_first].mean()
    assert draws[:, is_first].mean() - draws[:, ~is_first].mean() < expected - 0.04
    row = fit.compare_groups(is_first).loc[int(fit.components["mean"].argmax("component")[0])]
    assert row["lower"] < 0.4 < row["upper"]
    # Label uncertainty gives a standard error of about 0.01 at distance 3, and 0.02 at distance 2.
    assert row["difference"] == pytest.approx(expected, abs=0.025 if distance == 3 else 0.05)


@pytest.mark.parametrize(
    "document_indices", [np.arange(20), np.arange(0, 500, 25)], ids=["one_set", "both_sets"]
)
def test_a_small_topic_concentrated_in_few_documents_is_compared(document_indices):
    labels = np.tile(np.arange(100) % 4, (500, 1))
    labels[document_indices, :10] = 4
    fit = build_fit_from_labels(labels)
    frame = fit.compare_groups(np.arange(500) < 250)
    assert frame.index.tolist() == [0, 1, 2, 3, 4]
    assert frame.loc[4, "first"] == pytest.approx(0.1 * (document_indices < 250).sum() / 250)


def test_plot_shares_selects_topics_by_variation_not_size():
    # 12% of the tokens shift between two large topics. Each of three small topics has 5% in one period.
    counts = np.array([[50, 45, 5, 0, 0], [56, 39, 0, 5, 0], [62, 33, 0, 0, 5]])
    labels = [np.arange(5).repeat(row) for row in counts.repeat(30, 0)]
    fit = build_fit_from_labels(labels, np.arange(3).repeat(30))
    ax = fit.plot_shares(3, ax=Figure().subplots())
    assert_allclose([max(line.get_ydata()) for line in ax.lines], [0.05] * 3)


@pytest.mark.parametrize(
    "template",
    [
        "/archive/recordings/" * 3 + "{}.txt",
        "/archive/recordings/" * 3 + "{}" + "/session/output" * 4,
        "{0:.1}" + "x" * 60 + "{0}",
    ],
)
def test_long_ids_have_distinct_labels(template):
    ids = [template.format(f"{index:02}") for index in range(20)]
    ax = build_fit_from_labels([[0, 1]] * 20, ids=ids).plot_weights(ax=Figure().subplots())
    labels = [text.get_text() for text in ax.get_yticklabels()]
    assert len(set(labels)) == 20
    assert max(map(len, labels)) <= 40


@pytest.mark.parametrize("model", [bnp.HDP, bnp.MNRM])
def test_a_million_times_are_rejected_before_computation(model):
    fit, start_time = build_fit_from_labels([[0, 1]] * 4, [0, 0, 1, 1], model=model), time.process_time()
    with pytest.raises(ValueError, match=r"1,000,000 times.*fewer times"):
        fit.shares(np.linspace(0, 1, 1_000_000))
    assert time.process_time() - start_time < 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"by": ["a", "b"]}, ValueError, "2 labels.* 12 documents"),
        ({"by": "party"}, TypeError, "one label for each document"),
        ({"by": [None] * 12}, ValueError, "missing"),
        ({"by": IDS, "times": [2000]}, ValueError, "by replaces the times"),
        ({"period": "year"}, ValueError, "needs data with times"),
    ],
)
def test_invalid_arguments_are_rejected(options, error, message):
    with pytest.raises(error, match=message):
        build_topic_fit().shares(**options)
