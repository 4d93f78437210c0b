"""Random draws and special functions against closed forms. Tolerances are five standard errors."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.extend.random import threefry_2x32
from numpyro import handlers
from scipy import special, stats

from bnp_jax.core import draws, linalg
from bnp_jax.core.hyperparameters import HyperparameterState, get_initial_value
from bnp_jax.core.special import compute_lgamma_difference
from bnp_jax.core.threefry import hash_counters
from bnp_jax.distributions import tables, weights

KEY, NUM_DRAWS = jax.random.key(0), 20_000
CONCENTRATIONS = np.array([1e-6, 1e-4, 1e-2, 0.7, 30.0])


def assert_mean(samples, expected):
    samples = np.asarray(samples, float)
    assert np.isfinite(samples).all()
    np.testing.assert_array_less(
        abs(samples.mean(0) - expected), 5 * samples.std(0) / len(samples) ** 0.5 + 1e-9
    )


def wrap_site_sampler(function):
    return lambda key, values: handlers.seed(function, key)("x", values)


def test_threefry_matches_jax():
    key, first, second = np.split(
        np.random.default_rng(0).integers(2**32, size=202, dtype=np.uint32), [2, 102]
    )
    actual = jnp.concatenate(jax.jit(hash_counters)(key, first, second))
    np.testing.assert_array_equal(actual, threefry_2x32(key, np.append(first, second)))


def test_derived_keys_are_distinct_and_uncorrelated():
    def derive_child_keys(keys):
        return jax.vmap(lambda key: jax.vmap(draws.fold_in_key, (None, 0))(key, jnp.arange(40)))(keys).ravel()

    levels = [jax.vmap(jax.random.key)(jnp.arange(4))]
    for _ in range(3):
        levels.append(jax.jit(derive_child_keys)(levels[-1]))
    key_data = np.concatenate([jax.random.key_data(level) for level in levels])
    assert len(np.unique(key_data, axis=0)) == len(key_data)
    keys = jax.random.wrap_key_data(key_data[:250])
    streams = np.vstack(
        [jax.vmap(lambda key, s=s: draws.sample_uniform(key, (4096,), s))(keys) for s in range(2)]
    )
    z_scores = np.corrcoef(streams)[np.triu_indices(500, 1)] * 64
    assert abs(z_scores).max() < 5.5
    assert z_scores.std() == pytest.approx(1, abs=0.01)
    assert stats.kstest(streams[:25].ravel(), "uniform").pvalue > 1e-4


@pytest.mark.parametrize(
    "sample",
    [draws.sample_log_gamma, wrap_site_sampler(weights.sample_log_gamma_sites)],
    ids=["kernel", "model"],
)
def test_log_gamma_has_the_digamma_mean(sample):
    log_samples = jax.jit(sample)(KEY, jnp.tile(CONCENTRATIONS, (NUM_DRAWS, 1)))
    assert_mean(log_samples, special.digamma(CONCENTRATIONS))
    assert stats.kstest(np.exp(log_samples[:, 3]), stats.gamma(CONCENTRATIONS[3]).cdf).pvalue > 1e-4


@pytest.mark.parametrize(
    "sample",
    [draws.sample_log_dirichlet, wrap_site_sampler(weights.sample_log_dirichlet_sites)],
    ids=["kernel", "model"],
)
def test_log_dirichlet_has_the_digamma_mean(sample):
    log_samples = jax.jit(sample)(KEY, jnp.tile(CONCENTRATIONS[:, None], (NUM_DRAWS, 1, 3)))
    assert_mean(log_samples[..., 0], special.digamma(CONCENTRATIONS) - special.digamma(3 * CONCENTRATIONS))


def test_log_stick_weights_are_finite():
    def sample(key):
        return jax.vmap(lambda gamma: handlers.seed(weights.sample_stick_breaking_sites, key)("x", gamma, 4))(
            CONCENTRATIONS
        )

    log_samples = jax.jit(jax.vmap(sample))(jax.random.split(KEY, NUM_DRAWS))
    assert_mean(log_samples[..., -1], -3 / CONCENTRATIONS)
    assert_mean(
        log_samples[..., 1], special.digamma(1) - special.digamma(1 + CONCENTRATIONS) - 1 / CONCENTRATIONS
    )


def assert_categorical_counts(num_categories, num_rounds, num_columns):
    rng = np.random.default_rng(num_categories)
    masses = rng.uniform(0.1, 1, num_categories) * (rng.random(num_categories) < 0.6)
    masses[[0, -1]], masses[num_categories // 2] = 0, 1
    sample = jax.jit(
        lambda stream: draws.sample_categorical(KEY, jnp.tile(masses[:, None], num_columns), stream)
    )
    counts = sum(np.bincount(sample(stream), minlength=num_categories) for stream in range(num_rounds))
    assert len(counts) == num_categories
    assert not counts[masses == 0].any()
    expected = masses / masses.sum() * num_rounds * num_columns
    assert (abs(counts - expected) <= 5 * expected**0.5).all()


@pytest.mark.parametrize("num_categories", [1, 5, 48, 49, 130])
def test_categorical_follows_its_weights(num_categories):
    assert_categorical_counts(num_categories, 20, 10_000)


@pytest.mark.long
@pytest.mark.parametrize("num_categories", [5, 49])
def test_no_zero_weight_category_in_100_million_draws(num_categories):
    assert_categorical_counts(num_categories, 10_000, 10_000)


def test_extreme_uniforms_never_select_a_zero_weight():
    masses = [jnp.float32(mass) for mass in (0, 1e-9, 0.3, 0.7, 0)]
    selected, _ = draws.select_weighted(masses, list(range(5)), jnp.array([2.0**-24, 1 - 2.0**-24]))
    assert selected.tolist() == [2, 3]


def test_lgamma_difference_is_accurate_at_any_base():
    values = np.float32([1e-6, 0.01, 0.5, 1, 3.7, 200, 1e4]).astype(float)
    base, old, new = np.meshgrid([0, 1, 17, 1e3, 1e6, 1e9], values, values)
    expected = special.gammaln(base + new) - special.gammaln(base + old)
    np.testing.assert_allclose(
        jax.jit(compute_lgamma_difference)(base, old, new), expected, rtol=1e-5, atol=2e-5
    )


@pytest.mark.parametrize(
    ("prior", "reference"),
    [
        (lambda: dist.Gamma(2.0, 0.5), stats.gamma(2, scale=2)),
        (lambda: dist.LogNormal(0.0, 1.5), stats.lognorm(1.5)),
        (lambda: dist.Uniform(0.5, 3.0), stats.uniform(0.5, 2.5)),
        (lambda: dist.HalfCauchy(2.0), stats.halfcauchy(scale=2)),
        (lambda: dist.Beta(2.0, 3.0), stats.beta(2, 3)),
        (lambda: dist.Pareto(1.5, 2.0), stats.pareto(2, scale=1.5)),
        (lambda: dist.TruncatedNormal(1.0, 2.0, low=0.0), stats.truncnorm(-0.5, np.inf, 1, 2)),
    ],
    ids=["Gamma", "LogNormal", "Uniform", "HalfCauchy", "Beta", "Pareto", "TruncatedNormal"],
)
def test_slice_sampling_converges_to_the_posterior(prior, reference):
    """The likelihood is x ** 2 * exp(-x)."""

    def run_chain(key, prior):
        def run_step(step, x):
            state = HyperparameterState({"x": prior}, {"x": x})
            updated = state.resample(
                draws.fold_in_key(key, step), "x", lambda a, b: 2 * jnp.log(b / a) - b + a
            )
            return updated.values["x"]

        return jax.lax.fori_loop(0, 30, run_step, get_initial_value(prior, 20.0))

    final_values = jax.jit(jax.vmap(run_chain, (0, None)))(jax.random.split(KEY, 3000), prior())
    grid = reference.ppf(np.linspace(0, 1, 20_001)[1:-1])
    cumulative = np.cumsum(grid**2 * np.exp(-grid))
    assert stats.kstest(final_values, lambda x: np.interp(x, grid, cumulative / cumulative[-1])).pvalue > 1e-4


def test_cholesky_factors_singular_matrices():
    roots = np.random.default_rng(0).normal(size=(200, 6, 2)) * np.logspace(-4, 4, 6)[:, None]
    matrices = roots @ roots.mT
    lower = np.asarray(jax.jit(linalg.cholesky)(matrices), float)
    scale = np.diagonal(matrices, 0, 1, 2) ** 0.5
    assert (abs(lower @ lower.mT - matrices) < 1e-5 * scale[:, None] * scale[..., None]).all()
    assert (np.diagonal(lower, 0, 1, 2) > 0).all()


def test_table_counts_have_the_exact_mean():
    counts = np.array([[0, 1, 7], [40, 0, 3], [12, 5, 0]])
    weight, extra_weight = np.array([0.3, 1e-6, 4.0]), 2.0 * np.eye(3)[::-1]
    sample = jax.vmap(
        lambda key: tables.sample_crp_table_counts(key, jnp.asarray(counts), weight, 80, extra_weight)
    )
    table_counts = jax.jit(sample)(jax.random.split(KEY, NUM_DRAWS))
    mean = weight * (special.digamma(weight + extra_weight + counts) - special.digamma(weight + extra_weight))
    np.testing.assert_array_less(abs(table_counts.mean(0) - mean), 5 * (mean / NUM_DRAWS) ** 0.5 + 1e-9)
    assert ((table_counts > 0) == (counts > 0))[:, extra_weight == 0].all()
