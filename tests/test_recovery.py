"""Planted structure is recovered with the default priors, truncation and run length."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import bnp_jax as bnp
from tests import planted

pytestmark = pytest.mark.large
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 5))]


def sample_fit(model, data, seed=0, **options):
    return bnp.sample(model, data, seed=seed, num_chains=1, progress_bar=False, **options)


@pytest.mark.parametrize("seed", SEEDS)
def test_twenty_topics_are_recovered(seed):
    corpus, probs = planted.generate_topics(seed)
    components = sample_fit(bnp.HDP(bnp.families.Categorical()), corpus, seed).components
    recovered_probs = components["probs"].values[components["share"] > 0.005]
    assert len(recovered_probs) == 20
    distance = abs(recovered_probs[:, None] - probs).sum(2) / 2  # about 0.95 between unrelated topics
    assert distance[linear_sum_assignment(distance)].max() < 0.2


@pytest.mark.parametrize("seed", SEEDS)
def test_ten_states_are_recovered(seed):
    values, true_states = planted.generate_hmm_data(seed)
    fit = sample_fit(bnp.HDPHMM(bnp.families.Normal()), bnp.Sequences(values), seed)
    assert (fit.weights > 0.01).sum() == 10
    assert planted.compute_accuracy(fit.labels()[0], true_states) > 0.99


@pytest.mark.parametrize("num_steps", [10_000, pytest.param(100_000, marks=pytest.mark.long)])
@pytest.mark.parametrize("duration", [5, 50])
def test_durations_are_recovered(duration, num_steps):
    values, _ = planted.generate_hmm_data(0, num_steps, duration=duration)
    fit = sample_fit(bnp.HDPHMM(bnp.families.Normal()), bnp.Sequences(values))
    assert (fit.weights > 0.01).sum() == 10
    visits_per_step = float((fit.weights / fit.durations).sum())
    assert 1 / visits_per_step == pytest.approx(duration, rel=4 * (duration / num_steps) ** 0.5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("max_components", "init_components"),
    [(50, 1), (50, 10), (20, None), (150, None), (50, 50)],
)
def test_component_count_is_independent_of_truncation_and_initialisation(max_components, init_components):
    fit = sample_fit(
        bnp.HDP(bnp.families.Categorical(), max_components),
        planted.generate_disjoint_topics()[0],
        init_components=init_components,
    )
    assert np.count_nonzero(fit.components["share"] > 0.01) == 5


@pytest.mark.long
def test_transient_topic_is_recovered_and_intervals_cover_the_shares():
    is_covered = []
    for seed in range(5):
        corpus, true_shares = planted.generate_dated_topics(seed)
        fit = sample_fit(bnp.MNRM(bnp.families.Categorical(), 32), corpus, seed)
        assert (fit.components["share"] > 0.01).sum() == 5
        component_indices = fit.components["probs"].values[:5].reshape(5, 5, 20).sum(2).argmax(0)
        mean, lower, upper = (
            fit.shares()
            .pivot(index="time", columns="component", values=name)
            .to_numpy()[:, component_indices]
            for name in ("mean", "lower", "upper")
        )
        assert abs(mean[:, 0].argmax() - 6) <= 1
        assert ((mean[:, 0] > 0.01) == (true_shares[:, 0] > 0)).mean() > 0.9
        is_covered.append(((lower <= true_shares) & (true_shares <= upper))[true_shares > 0])
    # Errors in one topic's shares are correlated across years, so divide the sample size by 3.
    print(f"coverage {np.mean(is_covered):.3f}")
    assert np.mean(is_covered) == pytest.approx(0.9, abs=3 * (0.09 / (np.size(is_covered) / 3)) ** 0.5)
