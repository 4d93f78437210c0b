"""End-to-end fits under the default priors: curves, thinning, and the coverage of intervals."""

import numpy as np
import pandas as pd
import pytest

import bnp_jax as bnp
from benchmarks import coverage

pytestmark = pytest.mark.large
SETTINGS = {"num_chains": 2, "num_warmup": 300, "num_samples": 200}


@pytest.fixture(scope="module", params=list(coverage.MODELS))
def fits(request):
    """Fits of one model to spikes and to smooth curves, which share a compiled sweep."""
    data_sets = [coverage.generate_topics(0, "spikes"), coverage.generate_topics(1, "smooth", 6)]
    return [
        (coverage.fit_model(request.param, data_set.data, **SETTINGS), data_set) for data_set in data_sets
    ]


def test_intervals_cover_the_planted_shares_and_differences(fits):
    results = [coverage.evaluate_intervals(*fit_and_data_set) for fit_and_data_set in fits]
    for method in results[0]:
        is_covered = np.concatenate([result[method].ravel() for result in results])
        assert is_covered.mean() == pytest.approx(0.9, abs=3 * (0.09 / is_covered.size) ** 0.5), method


def test_shares_agree_with_a_count_of_the_labels(fits):
    for fit, _ in fits:
        times = np.asarray(fit.data.times)[fit.data.group_index]
        shares, draws = fit.shares().pivot(index="time", columns="component"), fit.posterior.pooled[::10]
        labels = np.concatenate([draw.labels for draw in draws])
        label_shares = pd.crosstab(np.tile(times, len(draws)), labels, normalize="index")
        np.testing.assert_allclose(shares["mean"][label_shares.columns], label_shares, atol=0.03)
        # If chains disagree on a topic, the interval must still include the share of the majority labels.
        majority_shares = pd.crosstab(times, np.concatenate(fit.labels()), normalize="index")
        assert (shares["lower"][majority_shares.columns].to_numpy() <= majority_shares.to_numpy()).all()
        assert (majority_shares.to_numpy() <= shares["upper"][majority_shares.columns].to_numpy()).all()


@pytest.mark.parametrize("fits", ["TNRM"], indirect=True)
def test_a_thinned_measure_thins_every_topic(fits):
    fit, _ = fits[1]
    draws = fit.posterior.pooled
    num_remainder_items = np.mean([draw.sizes[draw.parameters.atoms.is_remainder].sum() for draw in draws])
    assert num_remainder_items < 0.02 * fit.data.num_items
    assert fit.trace["truncated_mass"].mean() < 0.02


def test_monthly_batches_of_timestamps_recover_the_planted_curve():
    rng, months = np.random.default_rng(0), pd.date_range("2024-01-01", periods=12, freq="MS")
    planted_shares = np.linspace(0.14, 0.9, 12).round(2)
    topics = (np.arange(100) < 100 * planted_shares[:, None]).ravel()
    timestamps = months.repeat(100) + pd.to_timedelta(np.tile(np.arange(100), 12), "s")
    counts = rng.multinomial(20, np.kron(np.eye(2), np.full(10, 0.1))[topics.astype(int)])
    fit = coverage.fit_model("MNRM", bnp.Corpus.from_counts(counts, times=timestamps), **SETTINGS)
    rising_topic = int(fit.components["probs"][:2, 10:].sum("word").argmax("component"))
    next_days = months + pd.Timedelta(days=1)
    for times in None, timestamps[50::100], next_days:
        shares = fit.shares(times).query("component == @rising_topic")
        np.testing.assert_allclose(shares["mean"], planted_shares, atol=0.02)
    # An empty document gets the model's weights, whose standard error is up to 0.05.
    new_corpus = bnp.Corpus.from_counts(
        counts[:13] * (np.arange(13) == 12)[:, None], times=[*next_days, months[0]]
    )
    np.testing.assert_allclose(fit.predict(new_corpus)[:12, rising_topic], planted_shares, atol=0.1)
