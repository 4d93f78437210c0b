"""The models as NumPyro models: their densities, simulations and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.util import log_density
from scipy import stats
from scipy.special import logsumexp

import bnp_jax as bnp
from bnp_jax.families import AutoRegressive, Categorical, Normal, Poisson
from tests.oracles import compute_path_posterior

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
IS_MISSING = np.array([[0, 0], [1, 0], [0, 0], [1, 1], [0, 1], [0, 0]], bool)
COMPLETE_VALUES = RNG.normal([100, -3], [10, 0.1], (6, 2))
REAL_VALUES = np.where(IS_MISSING, np.nan, COMPLETE_VALUES)
COUNTS = np.where(IS_MISSING, np.nan, RNG.poisson([2, 500], (6, 2)))
CASES = {
    "words": (Categorical(1.0, "learned"), np.array([[0], [2], [np.nan], [1], [2], [3]])),
    "counts": (Poisson(30.0), COUNTS),
    "full": (Normal(spread=0.5), REAL_VALUES),
    "diagonal": (Normal("diagonal", spread=0.5), REAL_VALUES),
}


def evaluate_at_prior_draw(model, data):
    """Return the log likelihood, component parameters by name and log weights of a jitted prior draw."""

    def trace_model(model):
        site = handlers.trace(handlers.seed(model, KEY)).get_trace(data)["obs"]
        return site["fn"].log_prob(site["value"]), site["fn"].components, site["fn"].log_weights

    log_prob, components, log_weights = jax.tree.map(
        lambda x: np.asarray(x, float), jax.jit(trace_model)(model)
    )
    emission = model.family.bind(data)
    parameters = {
        name: values for name, (_, values) in emission.describe(emission.to_linear(components)).items()
    }
    return log_prob, parameters, log_weights


def compute_scipy_log_likelihoods(parameters, values):
    """Return the log likelihoods [N, K] of the observed channels."""

    def compute_item_log_likelihood(x, k):
        is_observed, component = ~np.isnan(x), {name: array[k] for name, array in parameters.items()}
        if not is_observed.any():
            return 0.0
        if "probs" in component:
            return np.log(component["probs"][int(x[0])])
        if "rate" in component:
            return stats.poisson.logpmf(x[is_observed], component["rate"][is_observed]).sum()
        covariance = component["covariance"] if "covariance" in component else np.diag(component["variance"])
        return stats.multivariate_normal.logpdf(
            x[is_observed], component["mean"][is_observed], covariance[is_observed][:, is_observed]
        )

    return np.array([[compute_item_log_likelihood(x, k) for k in range(3)] for x in values])


def compute_forward_log_evidence(log_weights, step_log_likelihoods):
    message = log_weights[-1] + step_log_likelihoods[0]
    for step in step_log_likelihoods[1:]:
        message = np.logaddexp.reduce(message[:, None] + log_weights[:-1]) + step
    return logsumexp(message)


@pytest.mark.parametrize("case", CASES)
def test_mixture_likelihood_matches_scipy(case):
    family, values = CASES[case]
    data = bnp.Groups([values[:2], values[:0], values[2:]])
    log_prob, parameters, log_weights = evaluate_at_prior_draw(bnp.HDP(family, 3, alpha=5.0, gamma=2.0), data)
    expected = logsumexp(compute_scipy_log_likelihoods(parameters, values) + log_weights[data.group_index], 1)
    np.testing.assert_allclose(log_prob, expected, rtol=1e-4, atol=1e-4)


def test_autoregressive_likelihood_matches_scipy():
    data, is_start = bnp.Sequences([COMPLETE_VALUES[:1], COMPLETE_VALUES[1:]]), np.arange(6) < 2
    log_prob, parameters, log_weights = evaluate_at_prior_draw(
        bnp.HDPHMM(AutoRegressive(2, spread=0.5), 3), data
    )
    step_log_likelihoods = np.tile(
        stats.norm.logpdf(COMPLETE_VALUES, COMPLETE_VALUES.mean(0), COMPLETE_VALUES.std(0)).sum(1)[:, None], 3
    )
    for t in range(3, 6):
        mean = parameters["intercept"] + np.einsum(
            "klcd,ld->kc", parameters["coefficients"], COMPLETE_VALUES[[t - 1, t - 2]]
        )
        step_log_likelihoods[t] = compute_scipy_log_likelihoods(
            {"mean": mean, "covariance": parameters["covariance"]}, COMPLETE_VALUES[[t]]
        )[0]
    assert log_prob == pytest.approx(
        compute_path_posterior(log_weights, step_log_likelihoods, is_start)[2], rel=1e-4
    )


def build_ragged_case():
    parts = [np.random.default_rng(length).normal(size=(length, 6)) for length in (1, 7, 5000)]
    parts[1][:, 2] = np.nan
    return bnp.HDPHMM(Normal(spread=0.5), 3), bnp.Sequences(parts)


def test_ragged_sequences_add_up_and_an_absent_channel_is_integrated_out():
    model, data = build_ragged_case()
    parts = data.split(data.values)
    log_prob, parameters, log_weights = evaluate_at_prior_draw(model, data)
    complete_log_likelihoods = [
        stats.multivariate_normal.logpdf(parts[2], *pair) for pair in zip(*parameters.values(), strict=True)
    ]
    step_log_likelihoods = [
        compute_scipy_log_likelihoods(parameters, parts[0]),
        compute_scipy_log_likelihoods(parameters, parts[1]),
        np.transpose(complete_log_likelihoods),
    ]
    assert log_prob == pytest.approx(
        sum(compute_forward_log_evidence(log_weights, part) for part in step_log_likelihoods), rel=1e-5
    )


def compute_finite_gradients(model, data):
    def compute_gradients():
        trace = handlers.trace(handlers.seed(model, KEY)).get_trace(data)
        latent = {n: s["value"] for n, s in trace.items() if s["type"] == "sample" and not s["is_observed"]}
        return jax.grad(lambda values: log_density(model, (data,), {}, values)[0])(latent)

    gradients = jax.jit(compute_gradients)()
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())
    return gradients


@pytest.mark.long
def test_ragged_sequences_have_finite_gradients():
    assert compute_finite_gradients(*build_ragged_case())["location"].any()


@pytest.mark.long
def test_missing_autoregressive_values_are_latent_sites():
    gradients = compute_finite_gradients(
        bnp.HDPHMM(AutoRegressive(spread=0.5), 3), bnp.Sequences(REAL_VALUES)
    )
    assert np.count_nonzero(gradients["missing"]) == IS_MISSING.sum()


def test_layout_size_depends_only_on_the_total_sequence_length():
    def compute_layout_sizes(lengths):
        data = bnp.Sequences([np.arange(length, dtype=float) for length in lengths])
        assignment_sampler = bnp.infer.BlockedGibbs(bnp.HDPHMM(Normal())).get_sampler(data).assignment_sampler
        return np.prod(assignment_sampler.chunk_layout), sum(
            np.size(leaf) for leaf in jax.tree.leaves(assignment_sampler)
        )

    assert compute_layout_sizes([20_000] + [10] * 500) == compute_layout_sizes([25_000])


@pytest.mark.parametrize(
    ("model", "data", "mean"),
    [
        (bnp.HDP(Categorical(), 3), bnp.Corpus.from_tokens([[0, 0, 4], [], [0]]), 2.0),
        pytest.param(bnp.HDP(Poisson(mean=4.0), 3), bnp.Groups(COUNTS), 4.0, marks=pytest.mark.long),
        (bnp.HDPHMM(Normal("diagonal", loc=7.0, scale=0.1), 3), bnp.Sequences(REAL_VALUES), 7.0),
        pytest.param(
            bnp.HDPHMM(AutoRegressive(loc=7.0, scale=0.1), 3),
            bnp.Sequences(COMPLETE_VALUES[:2]),
            7.0,
            marks=pytest.mark.long,
        ),
    ],
    ids=["words", "counts", "diagonal", "dynamics"],
)
def test_predictive_simulates_data_of_the_same_shape(model, data, mean):
    simulated = np.asarray(Predictive(model, num_samples=1000)(KEY, data, observed=False)["obs"], float)
    assert simulated.shape == (1000, *data.values.shape)
    first_values = simulated.reshape(1000, -1)[:, 0]
    assert abs(first_values.mean() - mean) < 4.5 * first_values.std() / 1000**0.5


def test_a_list_of_locations_can_be_traced():
    family = Normal(loc=[100.0, -3.0])
    assert jax.jit(lambda family: family.bind(bnp.Groups(COMPLETE_VALUES)).encoding.loc)(family).tolist() == [
        100,
        -3,
    ]


def test_a_model_is_a_pytree_whose_values_are_traced():
    traces = []

    @jax.jit
    def read_hyperparameters(model):
        traces.append(model.max_components)
        return model.alpha * model.gamma.rate * jnp.ones(model.max_components)

    for alpha, max_components in (2.0, 3), (5.0, 3), (5.0, 4):
        model = bnp.HDP(Normal(), max_components, alpha=alpha, gamma=dist.Gamma(1.0, 0.5))
        np.testing.assert_array_equal(read_hyperparameters(model), np.full(max_components, alpha / 2))
    assert traces == [3, 4]
    with pytest.raises(AttributeError):
        model.alpha = 1.0


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("model", "container"), [(bnp.HDP, bnp.Groups), (bnp.HDPHMM, bnp.Sequences)])
def test_nuts_has_finite_gradients_and_accepts_proposals(model, container, case):
    family, values = CASES[case]
    mcmc = MCMC(NUTS(model(family, 3), max_tree_depth=5), num_warmup=60, num_samples=20, progress_bar=False)
    mcmc.run(KEY, container([values[:2], values[2:]]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(mcmc.last_state.z_grad))
    assert len(np.unique(mcmc.get_samples()["gamma"])) > 5
