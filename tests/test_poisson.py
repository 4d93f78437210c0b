"""The Poisson family's default prior, and its simulated counts."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import gammaln, logsumexp

import bnp_jax as bnp
from bnp_jax.families import poisson
from bnp_jax.io import read_run
from tests.replicas import MAX_Z_SCORE, compute_geweke_z_scores, get_max_abs_z_score
from tests.saved import variants


@pytest.mark.parametrize("rate", [0.5, 30.0, 4000.0, 4200.0, 1e6, 1e8, 1e9])
def test_simulated_counts_follow_the_poisson_distribution(rate):
    num_draws, emission = 100_000, bnp.families.Poisson().bind(bnp.Groups([1, 2]))
    log_rate = jnp.log(jnp.full((1, 1), rate))
    counts = np.asarray(
        emission.simulate(jax.random.key(0), log_rate, jnp.zeros(num_draws, int), None), float
    )
    distribution = stats.poisson(float(jnp.exp(log_rate)[0, 0]))
    assert (counts % 1 == 0).all()
    assert counts.var() / rate == pytest.approx(1, abs=MAX_Z_SCORE * np.sqrt((2 + 1 / rate) / num_draws))
    thresholds = np.floor(rate + np.sqrt(rate) * np.array([-0.5, 0, 1, 2]))
    np.testing.assert_allclose(
        (counts <= thresholds).mean(0),
        distribution.cdf(thresholds),
        atol=MAX_Z_SCORE * 0.5 / np.sqrt(num_draws),
    )


def compute_log_bayes_factor(counts, labels):
    emission = bnp.families.Poisson().bind(data := bnp.Groups(counts))
    reference = emission.blank(2)
    statistics = emission.sum_statistics(emission.rows(data), jnp.asarray(labels), reference)
    return float(emission.compute_log_bayes_factor({"shape": jnp.array(2.0)}, statistics, reference))


@pytest.fixture(scope="module")
def two_clusters():
    labels = np.arange(150) % 2
    return np.random.default_rng(0).poisson(np.array([[3.0] * 3, [9.0] * 3])[labels]).astype(float), labels


@pytest.mark.parametrize("constant", [0, 7, 2024, 1_000_000])
def test_a_constant_column_preserves_the_bayes_factor(two_clusters, constant):
    counts, labels = two_clusters
    extended = np.column_stack([counts, np.full(len(counts), constant)])
    expected = compute_log_bayes_factor(counts, labels)
    assert compute_log_bayes_factor(extended, labels) == pytest.approx(expected, abs=0.2)


@pytest.mark.parametrize("sentinel", [999, 999_999, 999_999_999])
def test_a_sentinel_row_preserves_the_bayes_factor_of_the_other_rows(two_clusters, sentinel):
    counts, labels = two_clusters
    extended, expected = np.vstack([counts, np.full(3, sentinel)]), compute_log_bayes_factor(counts, labels)
    assert compute_log_bayes_factor(extended, np.append(labels, 2)) == pytest.approx(expected, abs=0.2)


def test_the_evidence_of_outliers_is_that_of_a_gamma_mixture():
    counts, labels = np.array([2.0, 3, 4, 3, 5, 400, 440]), np.array([2, 2, 2, 2, 2, 0, 1])

    def compute_log_evidence(x):
        shape, rate = np.array([2, 0.25]), np.array([2 / 3.4, 0.25 / 420])
        log_terms = gammaln(shape + x.sum()) - gammaln(shape) + shape * np.log(rate)
        return logsumexp(log_terms - (shape + x.sum()) * np.log(rate + len(x)), b=[0.99, 0.01])

    first, second, merged = map(compute_log_evidence, (counts[5:6], counts[6:], counts[5:]))
    assert compute_log_bayes_factor(counts[:, None], labels) == pytest.approx(
        first + second - merged, abs=0.01
    )


class FixedAdaptivePoisson(bnp.families.Poisson):
    """The default prior's form, at values that do not depend on the data."""

    def bind(self, data):
        return poisson.PoissonEmission(np.array([2.0, 3.0]), np.array([1.0, 5.0]), np.array([8.0, 0.0]))


@pytest.mark.exact
def test_the_adaptive_prior_passes_gewekes_test(monkeypatch):
    monkeypatch.setattr(poisson, "_OUTLIER_PROBABILITY", 0.4)
    model = bnp.HDP(FixedAdaptivePoisson(dist.Gamma(4.0, 2.0)), 5, gamma=1.5)
    data = bnp.Groups(np.ones((9, 2)))
    z_scores = compute_geweke_z_scores(model, data, bnp.infer.BlockedGibbs(model).get_sampler(data))
    assert "shape" in z_scores
    assert get_max_abs_z_score(z_scores) < MAX_Z_SCORE, z_scores


def test_a_format_1_file_keeps_the_plain_gamma_prior():
    family = read_run(Path(variants.__file__).with_name("hdp_poisson_warmup.v1.nc"), None).model.family
    emission = family.bind(bnp.Groups(np.array([[1, 7], [2, 7], [999, 7]])))
    assert (emission.mean.tolist(), emission.shape_factor.tolist()) == ([334, 7], [1, 1])
    assert emission.outlier_mean is None
