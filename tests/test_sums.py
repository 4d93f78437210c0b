"""Optimised likelihoods and statistics against reference implementations, for each code path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from scipy import stats

import bnp_jax as bnp
from bnp_jax.core import backend
from bnp_jax.core.linalg import cholesky, compute_squared_norms
from bnp_jax.families.conjugate import ConjugateEmission


@pytest.mark.parametrize(("num_channels", "width"), [(3, 7), (2, 201), (30, 31)])
def test_squared_norms_match_numpy(num_channels, width):
    rng = np.random.default_rng(0)
    transform = np.tril(rng.normal(size=(4, num_channels, width)), width - num_channels)
    features = rng.normal(size=(width, 9))
    expected = ((transform @ features) ** 2).sum(1)
    np.testing.assert_allclose(jax.jit(compute_squared_norms)(transform, features), expected, rtol=1e-4)


def test_cholesky_matches_the_jax_gradient_and_handles_a_singular_matrix():
    root = np.random.default_rng(0).normal(size=(2, 4, 6))
    actual, expected = (
        jax.jit(jax.grad(lambda x, f=f: jnp.sin(f(x @ x.mT)).sum()))(root)
        for f in (cholesky, jnp.linalg.cholesky)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    singular = root.mT @ root
    lower = cholesky(jnp.asarray(singular))
    np.testing.assert_allclose(lower @ lower.mT, singular, atol=1e-3)
    assert (np.diagonal(lower, 0, 1, 2) > 1e-4).all()


@pytest.mark.parametrize(
    "family", [bnp.families.Normal(), bnp.families.AutoRegressive()], ids=["full", "lag"]
)
def test_wide_statistics_equal_the_sums_over_single_items(family):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(900, 16))
    values[[5, 700]] = np.nan
    data = bnp.Sequences([values[:300], values[300:]])
    emission = family.bind(data)
    rows, reference = emission.rows(data), emission.blank(5)
    reference = reference._replace(
        coefficients=reference.coefficients + rng.normal(0, 0.1, reference.coefficients.shape)
    )
    # An empty slot, exactly one block, several blocks, and excluded items.
    labels = jnp.asarray(rng.permutation(np.repeat([1, 2, 4, 5], [256, 600, 1, 43])))

    def compute_both_statistics(rows):
        pair, index = jax.tree.map(lambda leaf: leaf[:2], reference), jnp.arange(900)
        add_arguments = emission.init_statistics(rows, pair), rows, index, labels % 3, pair
        return (
            (emission.sum_statistics(rows, labels, reference), emission.add_statistics(*add_arguments)),
            (
                ConjugateEmission.sum_statistics(emission, rows, labels, reference),
                ConjugateEmission.add_statistics(emission, *add_arguments),
            ),
        )

    optimised, expected = jax.jit(compute_both_statistics)(rows)
    mesh = Mesh(np.array(jax.devices()[:3]), (backend.SHARD_AXIS,))
    sharded = jax.jit(
        jax.shard_map(compute_both_statistics, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    )(rows)[0]
    for actual in optimised, sharded:
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-3), actual, expected)


@pytest.mark.parametrize("count", [0, 1, 7, 1000, 1_000_000])
def test_poisson_terms_are_accurate_near_and_far_from_the_count(count):
    values = np.full((1, 30), float(count))
    values[0, 13] = np.nan
    data = bnp.Groups(values)
    emission = bnp.families.Poisson().bind(data)
    ratios = np.array([0.5, 0.87, 0.88, 0.999, 1, 1.003, 1.12, 1.13, 3])
    log_rates = np.log(np.tile(ratios[:, None] * max(count, 1), 30)).astype(np.float32)
    actual = emission.log_likelihood(log_rates, emission.rows(data))(jnp.arange(1))[:, 0]
    expected = np.nansum(stats.poisson.logpmf(values, np.exp(log_rates.astype(float))), 1)
    np.testing.assert_allclose(actual, expected, rtol=3e-4)
