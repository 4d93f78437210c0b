"""The public results of MNRM and TNRM fits."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpyro.infer import MCMC

import bnp_jax as bnp

pytestmark = pytest.mark.filterwarnings("ignore:up to .* slots are in use")

FAMILY = bnp.families.Categorical(concentration=0.1)
OLD_WORDS, NEW_WORDS = ["$5", "$10", "mint", "coin"], ["wire", "card", "chip", "app"]
# The old topic's share in each year. 2003 has no documents.
PLANTED_SHARES = {2000: 0.9, 2001: 0.8, 2002: 0.6, 2004: 0.4, 2005: 0.2, 2006: 0.1}
SHORT_RUN = {"num_warmup": 60, "num_samples": 40, "num_chains": 1, "progress_bar": False}


def generate_dated_corpus(seed, documents_per_year=40, shift=0, planted=PLANTED_SHARES, length=12):
    """Return a corpus of single-topic documents that is not sorted by date."""
    rng = np.random.default_rng(seed)
    documents, dates = [], []
    for year in rng.permutation(list(planted)):
        for index in range(documents_per_year):
            documents.append(
                rng.choice(
                    OLD_WORDS if index < planted[year] * documents_per_year else NEW_WORDS, length
                ).tolist()
            )
            dates.append(f"{year + shift}-{rng.integers(1, 13):02}-15")
    return bnp.Corpus.from_tokens(documents, times=dates)


def build_small_corpus(times=None):
    return bnp.Corpus.from_tokens([OLD_WORDS, NEW_WORDS], times=times)


def get_old_topic_mask(fit):
    """Return a mask [K] of the topics with more than half of their probability on `OLD_WORDS`."""
    return fit.components["probs"].sel(word=OLD_WORDS).sum("word").values > 0.5


@pytest.fixture(scope="module")
def fit():
    model = bnp.MNRM(FAMILY, max_components=16, period="year")
    return bnp.sample(model, generate_dated_corpus(0), **SHORT_RUN | {"num_warmup": 300, "num_samples": 500})


def test_weights_follow_the_planted_shares_by_date(fit):
    assert fit.weights.dims == ("time", "component")
    assert fit.weights.indexes["time"].tolist() == pd.date_range("2000", "2006", freq="YS").tolist()
    old_share = fit.weights[:, get_old_topic_mask(fit)].sum("component")
    for year, share in PLANTED_SHARES.items():
        assert old_share.sel(time=f"{year}-01-01").item() == pytest.approx(share, abs=0.15)


def test_shares_count_the_labels_of_each_period(fit):
    shares, narrow_shares = fit.shares(), fit.shares(probability=0.5)
    assert shares.columns.tolist() == ["time", "component", "mean", "lower", "upper"]
    assert shares["time"].dt.year.unique().tolist() == list(range(2000, 2007))
    np.testing.assert_allclose(shares.groupby("time")["mean"].sum(), 1, atol=1e-6)
    means = shares.pivot(index="time", columns="component", values="mean")
    old_share = means.loc[:, get_old_topic_mask(fit)].sum(axis=1).set_axis(means.index.year)
    np.testing.assert_allclose(old_share[list(PLANTED_SHARES)], list(PLANTED_SHARES.values()), atol=0.005)
    assert old_share[2003] == pytest.approx(0.5, abs=0.05)
    assert (shares["lower"] <= narrow_shares["lower"]).all()
    assert (narrow_shares["upper"] < shares["upper"]).all()


def test_intervals_widen_at_times_without_data(fit):
    shares = fit.shares(["2002-06-01", "2003-06-01", "2004-06-01", "2006-06-01", "2012-06-01"])
    width = (
        (shares["upper"] - shares["lower"])[shares["component"] == 0].groupby(shares["time"].dt.year).sum()
    )
    assert width[2003] > 1.2 * max(width[2002], width[2004])
    assert width[2012] > 1.5 * width[2006]


def test_forecasts_start_from_the_last_period_and_revert_to_the_mean(fit):
    shares = fit.shares(["2007-03-01", "2500-03-01"])
    assert shares["time"].unique().tolist() == [pd.Timestamp("2007"), pd.Timestamp("2500")]
    means = shares["mean"].to_numpy().reshape(2, -1)
    np.testing.assert_allclose(means.sum(1), 1, atol=1e-5)
    near_forecast, distant_forecast = means[:, get_old_topic_mask(fit)].sum(1)
    assert near_forecast < 0.35
    assert distant_forecast > near_forecast + 0.05


def test_score_uses_the_times(fit):
    def compute_score(**settings):
        return fit.score(generate_dated_corpus(1, 10, **settings))

    reversed_shares = {year: 1 - share for year, share in PLANTED_SHARES.items()}
    assert compute_score() == pytest.approx(np.log(1 / 4), abs=0.1)
    # The weights of a one-word document depend only on its date.
    assert compute_score(length=1) > compute_score(length=1, planted=reversed_shares) + 0.3
    assert compute_score(shift=7) == pytest.approx(np.log(1 / 4), abs=0.1)


def test_predict_at_fitted_and_new_times(fit):
    times = ["2000-05-01", "2006-05-01", "2007-05-01", "2007-05-01"]
    weights = fit.predict(bnp.Corpus.from_tokens([[], [], [], OLD_WORDS * 3], times=times))
    np.testing.assert_allclose(weights[:2], fit.weights[[0, -1]], atol=1e-6)
    assert fit.weights[-1, get_old_topic_mask(fit)].sum() < weights[2, get_old_topic_mask(fit)].sum() < 0.35
    assert weights[3, get_old_topic_mask(fit)].sum() > 0.9


def test_group_weights_follow_the_words(fit):
    is_old = [fit.data.vocabulary[words[0]] in OLD_WORDS for words in fit.data.split(fit.data.values)]
    np.testing.assert_allclose(
        fit.group_weights[:, get_old_topic_mask(fit)].sum("component"), is_old, atol=0.1
    )


def test_plot_shares_renders_dollar_signs_literally(fit):
    ax = fit.plot_shares(2, ax=Figure().subplots())
    ax.figure.draw_without_rendering()
    (label,) = [text for text in ax.get_legend().get_texts() if text.get_text().count("$") == 2]
    assert not label.get_parse_math()
    line = fit.plot_shares([1], ax=Figure().subplots()).lines[0]
    np.testing.assert_allclose(line.get_ydata(), fit.shares().query("component == 1")["mean"])


def test_idata_reports_the_truncated_mass(fit):
    posterior = fit.idata.posterior
    assert {"alpha", "mass", "sigma", "q_range", "q_scale"} <= set(posterior.data_vars)
    assert posterior["truncated_mass"].shape == (1, 500)
    assert 0 < posterior["truncated_mass"].mean() < 0.5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda fit: fit.shares(probability=1), ValueError, "probability"),
        (lambda fit: fit.shares([2003]), TypeError, "are dates"),
        (lambda fit: fit.shares(["2003-01-01", "01/02/2003"]), ValueError, "row 1"),
        (lambda fit: fit.shares([]), ValueError, "at least one"),
        (lambda fit: fit.plot_shares([16]), ValueError, "component"),
        (lambda fit: fit.plot_shares(0), ValueError, "components"),
        (lambda fit: fit.score(build_small_corpus()), ValueError, "needs times"),
    ],
)
def test_invalid_method_arguments_are_rejected(fit, call, error, message):
    with pytest.raises(error, match=message):
        call(fit)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (bnp.MNRM, {"sigma": 1.0}, "sigma"),
        (bnp.MNRM, {"period": "fortnight"}, "period"),
        (bnp.MNRM, {"period": "month"}, "needs dates"),
        (bnp.MNRM, {"group_sigma": 0.1}, "layer='ngg'"),
        (bnp.MNRM, {"layer": "flat", "alpha": 1.0}, "no alpha"),
        (bnp.MNRM, {"q": np.ones((2, 3))}, "2 times"),
        (bnp.MNRM, {"q": [[1.0, 0.0]]}, "at time 1"),
        (bnp.TNRM, {"q": 1.5}, "from 0 to 1"),
    ],
)
def test_invalid_model_arguments_are_rejected(model, settings, message):
    with pytest.raises(ValueError, match=message):
        bnp.sample(model(FAMILY, **settings), build_small_corpus([1, 2]), progress_bar=False)


@pytest.mark.long
@pytest.mark.parametrize("name", ["tngg", "hngg", "mngg", "hsngg", "htngg", "hmngg", "hmngp", "hdp"])
def test_recipe(name):
    settings = {"mngg": {"num_regions": 4}, "tngg": {"num_regions": 4}, "hsngg": {"num_times": 7}}.get(
        name, {}
    )
    if name in ("hsngg", "hmngg", "htngg", "hmngp"):
        settings["period"] = "year"
    fit = bnp.sample(
        getattr(bnp.recipes, name)(FAMILY, max_components=28, **settings),
        generate_dated_corpus(0, 5),
        **SHORT_RUN,
    )
    # One topic for all the words would score log(1 / 8) = -2.08, and the planted ones -1.39.
    assert -1.8 < fit.score(generate_dated_corpus(1, 5)) < -1.3
    np.testing.assert_allclose(fit.group_weights.sum("component"), 1, atol=1e-4)
    is_old = [fit.data.vocabulary[words[0]] in OLD_WORDS for words in fit.data.split(fit.data.values)]
    assert (
        np.abs(fit.group_weights[:, get_old_topic_mask(fit)].sum("component") - np.array(is_old)).mean()
        < 0.25
    )
    if name == "hsngg":
        with pytest.raises(ValueError, match="fitted times only"):
            fit.shares("2010-01-01")


@pytest.mark.long
def test_thinned_forecast_on_unbinned_dates():
    corpus = generate_dated_corpus(0, 5)
    fit = bnp.sample(bnp.TNRM(FAMILY, max_components=16), corpus, kernel="slice", **SHORT_RUN)
    assert fit.weights.indexes["time"].tolist() == sorted(set(pd.to_datetime(corpus.times)))
    shares = fit.shares(["2003-06-01", "2010-06-01"])
    np.testing.assert_allclose(shares.groupby("time")["mean"].sum(), [1, 1], atol=1e-5)
    assert -1.8 < fit.score(generate_dated_corpus(1, 5, shift=1)) < -1.3


@pytest.mark.long
def test_normal_family_with_a_mass_for_each_region():
    rng = np.random.default_rng(0)
    values = [rng.normal(np.where(np.arange(100) < num_high, 5, -5)) for num_high in (10, 50, 90)]
    groups = bnp.Groups(values, times=pd.period_range("2020Q1", periods=3, freq="Q"))
    model = bnp.MNRM(bnp.families.Normal(), 12, mass=dist.Gamma(np.ones(3), 1.0), layer="flat")
    fit = bnp.sample(model, groups, **SHORT_RUN | {"num_warmup": 200})
    assert fit.idata.posterior["mass"].sizes["region"] == 3
    is_high = fit.components["mean"].values[:, 0] > 0
    np.testing.assert_allclose(fit.weights[:, is_high].sum("component"), [0.1, 0.5, 0.9], atol=0.12)
    assert fit.score(groups) > -2.3
    ax = fit.plot_shares(times=pd.period_range("2020Q1", periods=5, freq="Q"), ax=Figure().subplots())
    assert len(ax.lines[0].get_xdata()) == 5


@pytest.mark.long
@pytest.mark.parametrize("kernel", [bnp.infer.Slice, bnp.infer.Marginal])
def test_under_numpyro_mcmc(kernel):
    model = bnp.MNRM(FAMILY, max_components=16, period="year")
    mcmc = MCMC(kernel(model), num_warmup=100, num_samples=50, progress_bar=False)
    mcmc.run(jax.random.key(0), generate_dated_corpus(0, 5))
    samples = mcmc.get_samples()
    assert all(np.isfinite(values).all() for values in samples.values())
    assert 2 <= samples["num_components"].mean() < 10
    assert samples["mean_log_likelihood"].mean() > -1.8
