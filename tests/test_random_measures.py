"""The random measures against values computed by quadrature and against their defining formulas."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, special, stats

from bnp_jax.distributions import GeneralisedGamma, Mixed, Thinned

MASS, SIGMA = np.array([1.0, 0.5]), 0.5
MIXED = Mixed(MASS, SIGMA, np.array([[1.0, 0.2], [0.5, 2.0]]))
THINNED = Thinned(MASS, SIGMA, np.array([[0.9, 0.3], [0.4, 0.7]]))
JUMPS, U = np.array([0.01, 0.5, 3.0]), np.array([1.0, 2.0])
NUM_DRAWS, MAX_COMPONENTS = 2000, 200


@jax.jit(static_argnames="normalise")
def _sample_log_masses(measure, normalise):
    return jax.vmap(lambda key: measure.sample(key, MAX_COMPONENTS, normalise))(
        jax.random.split(jax.random.key(0), NUM_DRAWS)
    )


def sample_masses(measure, normalise=False):
    return np.exp(np.asarray(_sample_log_masses(measure, normalise), float))


def assert_mean(values, expected):
    standard_error = values.std() / np.sqrt(len(values))
    assert standard_error < 0.04 * expected
    assert values.mean() == pytest.approx(expected, abs=4 * standard_error)


def compute_laplace_exponent(x, sigma):
    return np.expm1(sigma * np.log1p(x)) / sigma if sigma else np.log1p(x)


def compute_levy_density(jump, sigma=SIGMA):
    return jump ** (-1 - sigma) * np.exp(-jump) / special.gamma(1 - sigma)


@pytest.mark.parametrize(
    ("mass", "sigma", "num_clusters", "tie_probability"),
    [(1.5, 0.0, 3.542624, 0.4), (1.0, 0.25, 4.06608, 0.35306), (1.0, 0.5, 5.58584, 0.22266)],
)
def test_clusters_among_ten_draws_and_ties(mass, sigma, num_clusters, tie_probability):
    weights = sample_masses(GeneralisedGamma(mass, sigma), normalise=True)
    # The remainder consists of many small atoms, so each draw from it is a singleton cluster.
    atoms, remainder = weights[:, :-1], weights[:, -1]
    assert_mean((1 - (1 - atoms) ** 10).sum(1) + 10 * remainder, num_clusters)
    assert_mean((atoms**2).sum(1), tie_probability)


@pytest.mark.parametrize(
    ("measure", "tie_probability", "laplace"), [(MIXED, 0.125459, 0.086848), (THINNED, 0.105302, 0.174995)]
)
def test_ties_across_times_and_the_laplace_functional(measure, tie_probability, laplace):
    masses = sample_masses(measure)
    totals = masses.sum(2)
    assert_mean((masses / totals[..., None])[..., :-2].prod(1).sum(1), tie_probability)
    assert_mean(np.exp(-totals @ U), laplace)
    assert np.exp(-jax.jit(type(measure).laplace_exponent)(measure, U)) == pytest.approx(laplace, abs=2e-6)


def test_thinned_exponent_in_double_precision():
    measure = Thinned(1.0, 0.5, [[0.2, 0.5, 0.9]])
    with jax.enable_x64(True):
        exponent = float(jax.jit(Thinned.laplace_exponent)(measure, np.array([1.0, 10.0, 100.0])))
    assert exponent == pytest.approx(16.98732927, abs=2e-8)


@pytest.mark.parametrize("sigma", [0.0, 0.5, 0.95])
@pytest.mark.parametrize("u", [0.01, 1e4])
def test_quadrature_matches_a_binomial_sum_over_a_thousand_times(sigma, u):
    num_retained = np.arange(1001)
    expected = (
        2 * stats.binom.pmf(num_retained, 1000, 0.3) @ compute_laplace_exponent(num_retained * u, sigma)
    )
    exponent = jax.jit(Thinned.laplace_exponent)(
        Thinned(2.0, sigma, np.full((1, 1000), 0.3)), np.full(1000, u)
    )
    assert exponent == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("sigma", [0.0, 0.5])
def test_generalised_gamma_formulas(sigma):
    measure = GeneralisedGamma(1.5, sigma)
    np.testing.assert_allclose(
        measure.intensity(JUMPS.tolist()), 1.5 * compute_levy_density(JUMPS, sigma), rtol=1e-5
    )
    expected = [
        integrate.quad(lambda w, u=u: -np.expm1(-u * w) * compute_levy_density(w, sigma), 0, 60)[0] for u in U
    ]
    np.testing.assert_allclose(measure.laplace_exponent(U.tolist()), 1.5 * np.array(expected), rtol=1e-5)


def compute_intensities(measure):
    return jax.jit(lambda measure: (measure.intensity(JUMPS), measure.posterior_intensity(JUMPS, U)))(measure)


def test_mixed_intensities():
    (marginal, posterior), q = compute_intensities(MIXED), MIXED.q[..., None]
    region_intensities = q**SIGMA * JUMPS ** (-1 - SIGMA) * np.exp(-JUMPS / q) / special.gamma(1 - SIGMA)
    np.testing.assert_allclose(marginal, np.tensordot(MASS, region_intensities, 1), rtol=1e-4)
    tilted = np.outer(MASS, compute_levy_density(JUMPS)) * np.exp(-np.outer(MIXED.q @ U, JUMPS))
    np.testing.assert_allclose(posterior, tilted, rtol=1e-4)


def test_thinned_intensities():
    (marginal, posterior), q = compute_intensities(THINNED), THINNED.q[..., None]
    np.testing.assert_allclose(marginal, np.outer(MASS @ THINNED.q, compute_levy_density(JUMPS)), rtol=1e-4)
    laplace_product = (1 - q + q * np.exp(-np.outer(U, JUMPS))).prod(1)
    np.testing.assert_allclose(
        posterior, np.outer(MASS, compute_levy_density(JUMPS)) * laplace_product, rtol=1e-4
    )


def test_thinned_equals_mixed_for_binary_q():
    mixed, thinned = (
        measure_class(MASS, SIGMA, np.array([[1.0, 0.0], [1.0, 1.0]])) for measure_class in (Mixed, Thinned)
    )
    np.testing.assert_allclose(compute_intensities(thinned), compute_intensities(mixed), rtol=1e-4)
    exponent = jax.jit(Thinned.laplace_exponent)(thinned, U)
    assert exponent == pytest.approx(MASS @ compute_laplace_exponent(mixed.q @ U, SIGMA), rel=1e-5)
    masses = sample_masses(thinned)
    assert masses[:, 1, ::2].max() < 1e-25
    assert_mean(np.exp(-masses.sum(2) @ U), np.exp(-jax.jit(Mixed.laplace_exponent)(mixed, U)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: GeneralisedGamma(0.0), ValueError, "mass"),
        (lambda: GeneralisedGamma(1.0, 1.0), ValueError, "sigma"),
        (lambda: GeneralisedGamma(dist.Gamma(1.0)), TypeError, "needs a value for mass"),
        (lambda: Mixed(1.0, 0.5, [1.0, 2.0]), ValueError, "region, time"),
        (lambda: Thinned(1.0, 0.5, [[0.5, 2.0]]), ValueError, r"q\[0, 1\]"),
        (lambda: MIXED.sample(jax.random.key(0), 1), ValueError, "2 regions"),
        (lambda: MIXED.laplace_exponent([1.0]), ValueError, "2 times"),
    ],
)
def test_invalid_arguments_are_rejected(call, error, message):
    with pytest.raises(error, match=message):
        call()
