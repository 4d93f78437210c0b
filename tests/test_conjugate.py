"""Closed-form evidence against SciPy's, and in float32 at sizes where naive sums fail."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import gammaln

import bnp_jax as bnp
from tests import oracles

RNG = np.random.default_rng(0)
POINTS, COUNTS = RNG.normal(size=(9, 2)), RNG.poisson(3, (9, 2)).astype(float)
LABELS = np.array([0, 1, 1, 0, 0, 1, 0, 1, 1])
GAUSSIAN_OPTIONS = {"spread": 0.3, "loc": 0, "scale": 1}


@jax.jit
def evaluate_emission(emission, hyperparameters, rows, labels, reference):
    return emission.compute_log_bayes_factor(
        hyperparameters, emission.sum_statistics(rows, labels, reference), reference
    )


def compute_log_bayes_factor(family, data, labels, offset=0.2):
    emission = family.bind(data)
    hyperparameters = {name: jnp.float32(x) for name, x in family.priors().items()} | emission.shared()
    reference = jax.tree.map(lambda leaf: leaf + offset, emission.blank(2))
    return evaluate_emission(emission, hyperparameters, emission.rows(data), labels, reference)


def compute_autoregressive_evidence(steps):
    lagged, values = np.column_stack([np.ones(len(steps)), steps[:, :2]]), steps[:, 2:]
    row_covariance = np.eye(len(steps)) + lagged / (0.3 * np.array([1, 2, 2])) @ lagged.T
    return stats.matrix_t.pdf(values, steps[:, :2], row_covariance, 0.3 * np.eye(2), 3)


@pytest.mark.parametrize(
    ("family", "values", "evidence"),
    [
        (bnp.families.Normal(**GAUSSIAN_OPTIONS), POINTS, oracles.build_normal_evidence(0.3)),
        (
            bnp.families.Normal("diagonal", **GAUSSIAN_OPTIONS),
            POINTS,
            oracles.build_normal_evidence(0.3, True),
        ),
        (bnp.families.Poisson(1.5, mean=2.0), COUNTS, oracles.build_poisson_evidence(1.5, 2.0)),
        (bnp.families.Categorical(0.5), COUNTS[:, 0] % 3, oracles.build_categorical_evidence(0.5, 3)),
        (bnp.families.AutoRegressive(**GAUSSIAN_OPTIONS), POINTS, compute_autoregressive_evidence),
    ],
    ids=["normal", "diagonal", "poisson", "categorical", "autoregressive"],
)
def test_the_bayes_factor_of_a_split(family, values, evidence):
    actual, labels = compute_log_bayes_factor(family, bnp.Sequences(values), LABELS), LABELS
    if evidence is compute_autoregressive_evidence:
        values, labels = np.hstack([values[:-1], values[1:]]), LABELS[1:]
    expected = np.log(evidence(values[labels == 0]) * evidence(values[labels == 1]) / evidence(values))
    assert actual == pytest.approx(expected, abs=1e-3)


def test_the_bayes_factor_is_accurate_for_counts_in_the_millions():
    counts, labels = RNG.poisson(1e6, 2000).astype(float), np.arange(2000) % 2

    def compute_log_evidence(x):
        return gammaln(2 + x.sum()) - (2 + x.sum()) * np.log(2e-6 + len(x)) + 2 * np.log(2e-6)

    expected = (
        compute_log_evidence(counts[::2]) + compute_log_evidence(counts[1::2]) - compute_log_evidence(counts)
    )
    actual = compute_log_bayes_factor(
        bnp.families.Poisson(2.0, mean=1e6), bnp.Groups(counts), labels, offset=0.0
    )
    assert actual == pytest.approx(expected, abs=0.05)  # a naive float32 formula has an error above 1000
