"""Tables with intervals, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import bnp_jax as bnp
from bnp_jax.infer.running.draw_storage import Parameters
from bnp_jax.results import quantities, selection
from tests.results.handmade import (
    IDS,
    WORDS,
    build_cluster_fit,
    build_fit_from_draws,
    build_gaussians,
    build_topic_fit,
    build_word_hyperparameters,
)


@pytest.fixture(scope="module")
def fit():
    return build_topic_fit(2, 200)


def assert_beta_interval(intervals, a, b, num_draws=400):
    """Assert that each bound's level under Beta(`a`, `b`) is within four standard errors of nominal."""
    assert_allclose(intervals["mean"], a / (a + b), rtol=1e-5)
    for bound, level in ("lower", 0.05), ("upper", 0.95):
        assert_allclose(
            stats.beta.cdf(intervals[bound], a, b), level, atol=4 * np.sqrt(0.05 * 0.95 / num_draws)
        )


def test_frequent_and_distinctive_words(fit):
    assert fit.top_words(2).values.tolist() == [["the", "$x^$"], ["the", "dog"]]
    assert fit.top_words(2, relevance=0.3, components=1).values.tolist() == [["dog", "cat"]]
    assert "unused" not in fit.top_words(99, relevance=0).values
    table = fit.word_table(3, components=0)
    assert table["word"].tolist() == WORDS[:3]
    counts = 78 * np.array([4, 3, 2]) + 0.1
    assert_beta_interval(table, counts, 780.8 - counts)
    assert_allclose(table["lift"], [1, 144 / 78, 144 / 78], rtol=1e-3)
    assert_beta_interval(fit.intervals("probs", 0).sel(component=0, word=WORDS[:3]), counts, 780.8 - counts)


def test_group_weights_and_top_documents(fit, monkeypatch):
    monkeypatch.setattr(quantities, "_BATCH_CELLS", 1000)
    counts = 10 * np.arange(1, 13) + 2 * 0.6
    assert_beta_interval(fit.intervals("group_weights").sel(component=0), counts, 122 - counts)
    table = fit.top_groups(2)
    assert table["group"].tolist() == [IDS[11], IDS[10], IDS[0], IDS[1]]
    counts = np.array([121.2, 111.2, 110.8, 100.8])
    assert_beta_interval(table, counts, 122 - counts)


def test_a_dated_group_uses_the_weights_of_its_period():
    intervals = (
        build_topic_fit(2, 200, dated=True).intervals("group_weights", 0, groups=[IDS[11], IDS[0]]).squeeze()
    )
    counts = np.array([120 + 2 * 0.9, 10 + 2 * 0.2])
    assert_beta_interval(intervals, counts, 122 - counts)
    assert intervals["time"].values.tolist() == [2002, 2000]


@pytest.mark.parametrize(
    "build",
    [
        build_topic_fit,
        lambda: build_topic_fit(dated=True),
        build_cluster_fit,
        lambda: build_cluster_fit(True),
    ],
)
def test_every_quantity_lies_in_its_interval(build):
    fit = build()
    for name in quantities.list_quantities(fit):
        intervals = fit.intervals(name, probability=0.999)
        assert intervals["component"].values.tolist() == list(range(fit.trace["num_sizeable"][0, 0]))
        estimate = intervals["median" if name == "durations" else "mean"]
        assert ((intervals["lower"] - 1e-6 <= estimate) & (estimate <= intervals["upper"] + 1e-6)).all(), name


def test_parameters_are_in_the_datas_units_and_ignore_draws_of_an_empty_slot():
    data, model = bnp.Groups([100.0, 101, 102, 300]), bnp.HDP(bnp.families.Normal(spread=0.1), 3)
    emission, weights = model.family.bind(data), np.array([[0.6, 0.3, 0.1]])

    def build_draw(mean, label):
        return Parameters(build_gaussians(emission, [[101], [mean], [0]]), weights, {}), [0, 0, 0, label]

    fit = build_fit_from_draws(
        model,
        data,
        [[build_draw(mean, 1) for mean in np.linspace(290, 310, 21)] + [build_draw(-5000, 0)] * 5],
    )
    assert_allclose(fit.intervals("mean", 1).to_dataframe(), [[300, 291, 309]], rtol=1e-5)
    assert fit.intervals("share", 1)["lower"].item() == 0


def test_compare_groups_accounts_for_between_group_variance(fit):
    proportions = np.arange(1, 13) / 12
    table = fit.compare_groups(IDS[8:])
    assert_allclose(table["difference"], [0.5, -0.5])
    # Independent tokens would give an interval a quarter as wide.
    welch = stats.ttest_ind(proportions[8:], proportions[:8], equal_var=False).confidence_interval(0.9)
    assert table["upper"][0] - table["lower"][0] == pytest.approx(welch.high - welch.low, rel=0.1)
    assert table["prob_greater"][0] > 0.99
    null_comparison = fit.compare_groups(np.arange(12) % 2 == 0, IDS[1::2])
    assert (null_comparison["lower"] < 0).all() & (null_comparison["upper"] > 0).all()
    reversed_mask = pd.Series(np.arange(12) >= 8, IDS)[::-1]
    pd.testing.assert_frame_equal(fit.compare_groups(reversed_mask), table)


def test_co_clustering_and_the_representative_partition():
    data, model = bnp.Corpus.from_tokens([list("aaa"), list("aaa")]), bnp.HDP(bnp.families.Categorical(), 4)
    parameters = Parameters(None, np.full((1, 4), 0.25), build_word_hyperparameters(1, alpha=1.0))
    label_draws = [[0, 0, 1, 1, 2, 2], [3, 3, 3, 3, 1, 1], [1, 1, 0, 0, 0, 0], [2, 2, 3, 3, 0, 0]]
    fit = build_fit_from_draws(model, data, [[(parameters, labels) for labels in label_draws]])
    assert_array_equal(fit.co_clustering([0, 2, 5]), [[1, 0.25, 0], [0.25, 1, 0.25], [0, 0.25, 1]])
    assert_array_equal(fit.co_clustering(pairs=[[0, 1], [1, 2]]), [1, 0.25])
    assert pd.factorize(np.concatenate(fit.partition()))[0].tolist() == label_draws[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.intervals("mean"), "one of 'weights'"),
        (lambda fit: fit.intervals("share", 6), "between 0 and 5"),
        (lambda fit: fit.intervals("share", []), "at least one"),
        (lambda fit: fit.intervals("share", probability=90), "probability"),
        (lambda fit: fit.top_words(relevance=2), "relevance"),
        (lambda fit: fit.compare_groups(["x"]), "no document 'x'"),
        (lambda fit: fit.compare_groups([True]), "one entry per document"),
        (lambda fit: fit.compare_groups(IDS[:2], IDS[1:]), "in both sets"),
        (lambda fit: fit.compare_groups(IDS[1:]), "second needs two documents"),
        (lambda fit: fit.co_clustering([-1]), "out of range"),
        (lambda fit: fit.co_clustering(pairs=[1, 2]), r"pairs \[n, 2\]"),
        (lambda fit: fit.co_clustering(np.zeros(20_000, int)), "over the limit"),
        (lambda _: build_topic_fit(dated=True, layer="ngg").intervals("group_weights"), "layer='ngg'"),
    ],
)
def test_invalid_arguments_are_rejected(fit, call, message):
    with pytest.raises(ValueError, match=message):
        call(fit)


def test_an_export_too_large_for_memory_is_rejected(fit, monkeypatch):
    monkeypatch.setattr(selection, "MAX_CELLS", 100_000)
    with pytest.raises(ValueError, match="lower num_draws"):
        fit.to_arviz(log_likelihood=True)
    assert fit.to_arviz(log_likelihood=True, num_draws=10).log_likelihood["obs"].shape == (2, 10, 1440)
