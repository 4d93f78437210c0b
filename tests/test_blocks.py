"""`bnp_jax.blocks` in user-defined NumPyro models."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import Predictive, log_likelihood
from numpyro.infer.util import log_density
from scipy import special, stats

import bnp_jax as bnp
from bnp_jax import blocks
from tests.replicas import MAX_Z_SCORE

KEY = jax.random.key(0)
Q = np.array([[0.9, 0.5, 0.1], [0.2, 0.5, 1.0]])
MEANS = jnp.array([-1.0, 0.0, 3.0])
POSITIVE_PRIOR, UNIT_PRIOR = dist.Gamma(2.0, 1.0), dist.Beta(2.0, 4.0)


def build_normal(labels):
    return dist.Normal(MEANS[labels], 1.0)


def sample_all_blocks():
    concentration, sigma = numpyro.sample("a", POSITIVE_PRIOR), numpyro.sample("s", UNIT_PRIOR)
    smooth = blocks.mnrm("smooth", POSITIVE_PRIOR, sigma, bnp.Smooth(), 4, num_regions=2, times=[0, 1, 5])
    return {
        "sticks": blocks.stick_breaking("sticks", concentration, 4),
        "hdp": blocks.hdp("hdp", concentration, 1.0, 5, 4)[1],
        "chain": blocks.sticky_hdp("chain", 1.0, POSITIVE_PRIOR, concentration, 4)[1],
        "ngg": blocks.ngg("ngg", concentration, sigma, 4),
        "mnrm": smooth,
        "tnrm": blocks.tnrm("tnrm", [1.0, 2.0], UNIT_PRIOR, Q, 4),
        "layer": blocks.group_weights("layer", smooth, concentration, time=[0, 2], sigma=sigma),
    }


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.long)])
def test_blocks_work_under_plate_and_scope_and_twice(is_compiled):
    def model():
        with handlers.scope(prefix="one"):
            unplated = sample_all_blocks()
        with numpyro.plate("copies", 7):
            return unplated, sample_all_blocks()

    shapes = {"sticks": (4,), "hdp": (5, 4), "chain": (4, 4), "ngg": (4,), "mnrm": (3, 4), "tnrm": (3, 4)}
    shapes["layer"] = (2, 4)

    def trace_model(key):
        with handlers.trace() as sites, handlers.seed(rng_seed=key):
            unplated, plated = model()
        for name, site in sites.items():
            if site["type"] == "sample":
                assert site["fn"].batch_shape == (() if name.startswith("one/") else (7,)), name
        assert {name: weights.shape for name, weights in unplated.items()} == shapes
        return plated

    plated = jax.jit(trace_model)(KEY) if is_compiled else jax.eval_shape(trace_model, KEY)
    for name, shape in shapes.items():
        assert plated[name].shape == (7, *shape)
        if is_compiled:
            np.testing.assert_allclose(np.exp(plated[name]).sum(-1), 1, 1e-5)
            assert len(np.unique(plated[name].reshape(7, -1), axis=0)) == 7


def grouped_model(y=None):
    _, log_group_weights = blocks.hdp("w", POSITIVE_PRIOR, numpyro.sample("gamma", POSITIVE_PRIOR), 2, 3)
    blocks.mixture("y", log_group_weights, build_normal, group=np.array([0, 1, 1]), obs=y)


def test_condition_substitute_and_predictive():
    sticks = np.array([0.5, 1.0], np.float32)
    model = handlers.condition(handlers.substitute(grouped_model, {"w.sticks": sticks}), {"gamma": 2.0})
    draws = Predictive(model, num_samples=4000)(KEY)
    remaining_mass = np.exp(-np.cumsum([0, *sticks]) / 2)
    weights = remaining_mass - np.append(remaining_mass[1:], 0)
    np.testing.assert_allclose(np.exp(draws["w.log_weights"][0]), weights, 1e-5)
    assert (
        np.abs(stats.ttest_1samp(np.array(draws["y"]), float(weights @ MEANS)).statistic).max() < MAX_Z_SCORE
    )


def test_substituted_weights_replace_a_block_and_the_mixture_matches_scipy():
    weights, y = np.array([[0.2, 0.3, 0.5], [0.0, 0.0, 1.0]]), np.array([0.3, 2.0, 4.0])
    samples = {"gamma": np.ones(500), "w.alpha": np.ones(500)}
    samples["w.log_group_weights"] = np.tile(np.log(weights + 1e-30), (500, 1, 1))
    assert abs(Predictive(grouped_model, samples)(KEY)["y"][:, 1].mean() - 3) < MAX_Z_SCORE / np.sqrt(500)
    samples["w.log_weights"] = np.zeros((500, 3))
    expected = np.log((weights[[0, 1, 1]] * stats.norm.pdf(y[:, None], MEANS)).sum(1))
    np.testing.assert_allclose(log_likelihood(grouped_model, samples, y)["y"][0], expected, 1e-5)


def test_hmm_matches_enumeration_and_simulates_its_chain():
    rng = np.random.default_rng(0)
    initial_probs = rng.dirichlet(np.ones(3))
    transitions = rng.dirichlet(np.ones(3), 3)
    y = rng.normal(size=(2, 5))

    def model(y=None):
        with numpyro.plate("copies", 2):
            blocks.hmm("y", np.log(initial_probs), np.log(transitions), build_normal, lengths=[3, 2], obs=y)

    def compute_log_evidence(values):
        paths = np.array(list(itertools.product(range(3), repeat=len(values))))
        prior = initial_probs[paths[:, 0]] * transitions[paths[:, :-1], paths[:, 1:]].prod(1)
        return np.log(prior @ stats.norm.pdf(values, np.asarray(MEANS)[paths]).prod(1))

    expected = sum(compute_log_evidence(row[:3]) + compute_log_evidence(row[3:]) for row in y)
    np.testing.assert_allclose(log_density(model, (y,), {}, {})[0], expected, 1e-5)
    means = [initial_probs @ np.linalg.matrix_power(transitions, step) @ MEANS for step in (0, 1, 2, 0, 1)]
    draws = Predictive(model, num_samples=2000)(KEY)["y"].reshape(-1, 5)
    assert np.abs(stats.ttest_1samp(draws, np.array([means])).statistic).max() < MAX_Z_SCORE


def test_prior_moments_hold_down_to_small_concentrations():
    concentrations, num_draws = np.array([1e-4, 1e-2, 1.0, 30.0]), 200_000

    @jax.jit
    def sample_log_weights(key, concentration):
        with handlers.seed(rng_seed=key), numpyro.plate("draws", num_draws):
            return (
                blocks.stick_breaking("a", concentration, 3),
                blocks.ngg("b", concentration, 0.0, 3),
                blocks.group_weights("c", jnp.log(jnp.array([0.7, 0.2, 0.1])), concentration, 1)[:, 0],
            )

    def assert_mean(values, expected):
        assert abs(stats.ttest_1samp(values, expected).statistic) < MAX_Z_SCORE

    for concentration in concentrations:
        sticks, ngg, group = (np.asarray(x, float) for x in sample_log_weights(KEY, concentration))
        for log_weights in (sticks, ngg):
            assert_mean(np.exp(log_weights[:, 0]), 1 / (1 + concentration))
            assert_mean(np.exp(2 * log_weights[:, 0]), 2 / (1 + concentration) / (2 + concentration))
            assert_mean(special.logsumexp(log_weights[:, 1:], 1), -1 / concentration)
        assert_mean(np.exp(group[:, 1]), 0.2)
        assert_mean(np.exp(2 * group[:, 1]), 0.2 * (0.2 * concentration + 1) / (concentration + 1))
        assert_mean(group[:, 2], special.digamma(0.1 * concentration) - special.digamma(concentration))


def test_gradients_are_finite_with_underflowing_weights():
    def model():
        log_group_weights = blocks.group_weights("w", numpyro.param("shared"), 1.0, 1)
        blocks.mixture("y", log_group_weights[0], build_normal, obs=jnp.zeros(2))

    def compute_log_density(shared):
        return log_density(handlers.seed(model, 0), (), {}, {"shared": shared})[0]

    assert np.isfinite(jax.jit(jax.grad(compute_log_density))(jnp.array([0.0, -50.0, -200.0]))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: blocks.stick_breaking("w", -1.0, 3), "gamma must be positive"),
        (lambda: blocks.stick_breaking(1.0, 1.0, 3), "first argument is its name"),
        (lambda: blocks.hdp("w", None, 1.0, 2, 3), "no default for alpha"),
        (lambda: blocks.ngg("w", 1.0, 1.0, 3), "sigma must be"),
        (lambda: blocks.mnrm("w", 1.0, 0.1, bnp.Smooth(), 4), "pass num_regions and times"),
        (lambda: blocks.mnrm("w", 1.0, 0.1, Q, 4, times=[2, 1, 0]), "increasing"),
        (lambda: blocks.mnrm("w", [1.0] * 3, 0.1, Q, 4), "last axis is the region"),
        (lambda: blocks.tnrm("w", 1.0, 0.1, 2 * Q, 4), "q must lie from 0 to 1"),
        (
            lambda: blocks.mixture("y", np.zeros((2, 3)), build_normal, group=[0, 2]),
            "from 0 to 1, but contains 2",
        ),
        (lambda: blocks.mixture("y", np.zeros((2, 3)), build_normal, obs=np.zeros(5)), "must agree"),
        (lambda: blocks.mixture("y", np.zeros(3), dist.Normal(MEANS)), "function of the labels"),
        (lambda: blocks.hmm("y", np.zeros(3), np.zeros((3, 3)), build_normal), "needs lengths"),
    ],
)
def test_errors_name_the_invalid_argument(call, message):
    with pytest.raises((TypeError, ValueError), match=message), handlers.seed(rng_seed=0):
        call()
