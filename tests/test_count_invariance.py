"""Poisson and Custom fits are unchanged by uninformative columns, a sentinel, and the order of the data.

A fit is compared by its co-clustering matrix, against the Monte Carlo error between two seeds.
"""

import functools

import numpy as np
import numpyro.distributions as dist
import pytest

import bnp_jax as bnp
from tests import planted

TRUE_LABELS = np.arange(150) % 3
COUNTS = np.random.default_rng(0).poisson(np.array([[2, 9], [9, 2], [12, 12]])[TRUE_LABELS]).astype(float)
defaults, long = pytest.mark.defaults, pytest.mark.long


class Laplace(bnp.families.Custom):
    num_channels: int = 2

    def parameters(self):
        shape = [self.num_channels]
        return {"loc": dist.Normal(7, 5).expand(shape), "scale": dist.LogNormal(0.5, 0.5).expand(shape)}

    def distribution(self, loc, scale):
        return dist.Laplace(loc, scale)


def compute_co_clustering(family_name, values, seed=0, is_reordered=False):
    """Return the co-clustering of a default fit to `values` (three groups of 50 rows), in row order."""
    rng, rows, ids = np.random.default_rng(1), np.arange(150).reshape(3, 50), ["a", "b", "c"]
    if family_name == "Custom":
        values = values + np.pad(rng.uniform(-0.5, 0.5, (150, 2)), ((0, 0), (0, values.shape[1] - 2)))
    if is_reordered:
        rows, ids, values = rng.permuted(rows, axis=1)[::-1], ["b", "c", "a"], values[:, ::-1]
    family = bnp.families.Poisson() if family_name == "Poisson" else Laplace(values.shape[1])
    fit = bnp.sample(bnp.HDP(family), bnp.Groups(list(values[rows]), ids=ids), seed=seed, progress_bar=False)
    return fit.co_clustering(rows.ravel().argsort()).values


@functools.cache
def compute_reference(family_name):
    """Return the co-clustering of `COUNTS`, and its mean absolute difference between two seeds."""
    first, second = (compute_co_clustering(family_name, COUNTS, seed) for seed in (1, 2))
    is_same_cluster = TRUE_LABELS[:, None] == TRUE_LABELS
    assert first[is_same_cluster].mean() > 4 * first[~is_same_cluster].mean()
    return first, np.abs(first - second).mean()


def assert_matches_reference(family_name, co_clustering):
    expected, monte_carlo_error = compute_reference(family_name)
    assert np.abs(co_clustering - expected).mean() < 2.5 * monte_carlo_error


@pytest.mark.parametrize(
    ("family_name", "constant", "num_columns"),
    [
        pytest.param("Poisson", 2024, 10, marks=defaults),
        pytest.param("Poisson", 7, 10, marks=long),
        pytest.param("Poisson", 0, 10, marks=long),
        pytest.param("Custom", 7, 1, marks=long),
    ],
)
def test_co_clustering_is_invariant_to_constant_columns(family_name, constant, num_columns):
    values = np.hstack([COUNTS, np.full((150, num_columns), constant)])
    assert_matches_reference(family_name, compute_co_clustering(family_name, values))


@pytest.mark.parametrize(
    "family_name", [pytest.param("Poisson", marks=defaults), pytest.param("Custom", marks=long)]
)
def test_co_clustering_is_invariant_to_row_column_and_id_order(family_name):
    assert_matches_reference(family_name, compute_co_clustering(family_name, COUNTS, is_reordered=True))


@long
@pytest.mark.parametrize("sentinel", [[999_999, 999_999], [5, 1e9]], ids=["row", "cell"])
def test_a_sentinel_is_a_singleton_and_preserves_the_other_clusters(sentinel):
    co_clustering = compute_co_clustering("Poisson", np.vstack([COUNTS[:-1], sentinel]))
    assert co_clustering[-1, :-1].max() == 0
    assert planted.compute_accuracy(co_clustering[:3, :-1].argmax(0), TRUE_LABELS[:-1]) > 0.93
