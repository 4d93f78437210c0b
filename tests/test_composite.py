"""Gibbs updates of the blocks, alternating with NUTS on user-defined parameters."""

import importlib
import re

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, DiscreteGibbs, Gibbs, Predictive, log_likelihood
from scipy import special, stats

import bnp_jax as bnp
from bnp_jax import blocks
from bnp_jax.infer import Assignments, GibbsWithNUTS
from bnp_jax.infer.composition import embedding
from tests.replicas import MAX_Z_SCORE

KEY, MAX_COMPONENTS = jax.random.key(0), 6
X, SITE = np.random.default_rng(0).normal(size=60), np.arange(60) % 3
POSITIVE_PRIOR = dist.Gamma(3.0, 2.0)


def sample_atoms(name="effects", size=MAX_COMPONENTS):
    return numpyro.sample(name, dist.Normal(0.0, 3.0).expand([size]).to_event())


def sample_regression_component():
    """Sample the regression parameters and return the `component` function."""
    beta, noise = numpyro.sample("beta", dist.Normal()), numpyro.sample("noise", dist.LogNormal(-0.7, 0.3))
    effects = sample_atoms()
    return lambda k: dist.Normal(beta * X + effects[k], noise)


def regression_model(y=None):
    _, log_site_weights = blocks.hdp(
        "w", POSITIVE_PRIOR, numpyro.sample("gamma", POSITIVE_PRIOR), 4, MAX_COMPONENTS
    )
    component = sample_regression_component()
    with numpyro.plate("row", len(X)):
        blocks.mixture("y", log_site_weights, component, group=SITE, obs=y)


@pytest.fixture(scope="module")
def mcmc_run():
    y = 0.7 * X + np.array([-3.0, 3.0, 3.0])[SITE] + 0.4 * np.random.default_rng(1).normal(size=len(X))
    mcmc = MCMC(GibbsWithNUTS(regression_model), num_warmup=300, num_samples=400, progress_bar=False)
    mcmc.run(KEY, y)
    return mcmc, y


def test_arviz_receives_divergences_and_the_label_marginalised_likelihood(mcmc_run):
    mcmc, y = mcmc_run
    samples, idata = jax.device_get(mcmc.get_samples()), az.from_numpyro(mcmc, log_likelihood=True)
    assert abs(samples["beta"].mean() - 0.7) < 3 * samples["beta"].std() < 0.3
    assert "y_labels" not in samples
    assert np.median(samples["y_num_components"]) <= 4
    assert idata.sample_stats["diverging"].shape == (1, 400)
    means = samples["beta"][:, None, None] * X[:, None] + samples["effects"][:, None]
    terms = stats.norm.logpdf(y[:, None], means, samples["noise"][:, None, None])
    expected = special.logsumexp(terms + samples["w.log_group_weights"][:, SITE], -1)
    np.testing.assert_allclose(idata.log_likelihood["y"][0], expected, atol=1e-3)
    assert np.isfinite(az.loo(idata, pointwise=True).pareto_k).all()


def test_the_original_model_predicts_from_the_draws(mcmc_run):
    mcmc, y = mcmc_run
    predicted = Predictive(regression_model, mcmc.get_samples())(KEY)["y"]
    assert np.abs(np.median(predicted, 0) - y).mean() < 0.5


def build_normal_component(effects):
    return lambda k: dist.Normal(effects[k], 1.0)


def mixture_model(gamma=1.0, weights=lambda w: w, component=lambda w: build_normal_component(sample_atoms())):
    w = blocks.stick_breaking("w", gamma, MAX_COMPONENTS)
    blocks.mixture("y", weights(w), component(w), obs=X)
    return w


def shared_concentration_model():
    alpha = numpyro.sample("alpha", POSITIVE_PRIOR)
    blocks.mixture(
        "y",
        blocks.hdp("w", alpha, alpha, 3, MAX_COMPONENTS)[1],
        build_normal_component(sample_atoms()),
        group=SITE,
        obs=X,
    )


def concentration_dependent_model():
    gamma = numpyro.sample("gamma", POSITIVE_PRIOR)
    numpyro.sample("other", dist.Normal(0.0, gamma))
    mixture_model(gamma)


def run_model_with_handler(handler):
    w, effects = blocks.stick_breaking("w", 1.0, MAX_COMPONENTS), sample_atoms()
    with handler:
        blocks.mixture("y", w, build_normal_component(effects), obs=X)


def plated_model():
    effects = sample_atoms()
    with numpyro.plate("copies", len(X)):
        mixture_model(component=lambda _: build_normal_component(effects))


def build_model_with_atom_prior(prior):
    return lambda: mixture_model(component=lambda _: build_normal_component(numpyro.sample("effects", prior)))


def sampled_q_model():
    w = blocks.mnrm(
        "w", 1.0, 0.1, numpyro.sample("q", POSITIVE_PRIOR.expand([2, 3]).to_event()), MAX_COMPONENTS
    )
    blocks.mixture("y", w, build_normal_component(sample_atoms()), group=SITE, obs=X)


UNSUPPORTED_MODELS = {
    "'other' depends on 'gamma'": concentration_dependent_model,
    "'other' depends on 'w.log_weights'": lambda: numpyro.sample(
        "other", dist.Normal(mixture_model()[0]), obs=0.0
    ),
    "'y' depends on 'w.log_weights'": lambda: mixture_model(
        component=lambda w: build_normal_component(sample_atoms() + w)
    ),
    "'w.log_weights' has an argument computed from 'g'": lambda: mixture_model(
        2 * numpyro.sample("g", POSITIVE_PRIOR)
    ),
    "'w.log_weights' has an argument computed from 'q'": sampled_q_model,
    "'alpha' is used more than once": shared_concentration_model,
    "'y' must be given a suitable block's weights": lambda: mixture_model(weights=lambda w: w[::-1]),
    "'y' is scaled": lambda: run_model_with_handler(handlers.scale(scale=0.5)),
    "'y' is masked": lambda: run_model_with_handler(handlers.mask(mask=X > 0)),
    "'w.log_weights' lies in a plate": plated_model,
    "'w.sticks' is conditioned on": handlers.condition(
        mixture_model, {"w.sticks": np.ones(MAX_COMPONENTS - 1)}
    ),
    "'v.log_weights' leads to no": lambda: (mixture_model(), blocks.stick_breaking("v", 1.0, 3)),
    "'effects' has a log density that changes when the 6 component indices": build_model_with_atom_prior(
        dist.Normal(np.arange(6.0)).to_event()
    ),
    "'effects' has a log density that changes when the 6": build_model_with_atom_prior(
        dist.ImproperUniform(dist.constraints.ordered_vector, (), (6,))
    ),
    "'y' has a log density that changes when the 6 component indices": lambda: mixture_model(
        component=lambda _: build_normal_component(sample_atoms().cumsum())
    ),
    "no blocks.mixture": sample_atoms,
}


def validate_model(model):
    Assignments(model)._validate_model((), {})


@pytest.mark.parametrize("message", UNSUPPORTED_MODELS)
def test_an_unsupported_model_is_rejected(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        validate_model(UNSUPPORTED_MODELS[message])


def test_hierarchical_atoms_and_other_sites_of_their_length_are_accepted():
    def sample_component(_):
        scales = numpyro.sample("scales", POSITIVE_PRIOR.expand([MAX_COMPONENTS]).to_event())
        effects = numpyro.sample("effects", dist.Normal(0.0, scales).to_event())
        slopes = sample_atoms("slopes")
        return lambda k: dist.Normal(effects[k] + slopes[SITE], 1.0).mask(X > 0)

    validate_model(
        lambda: mixture_model(
            numpyro.sample("gamma", dist.Exponential(numpyro.sample("rate", POSITIVE_PRIOR))),
            component=sample_component,
        )
    )


def hmm_model(y=None):
    log_initial, log_transitions = blocks.sticky_hdp(
        "w", POSITIVE_PRIOR, POSITIVE_PRIOR, dist.Gamma(2.0, 0.5), MAX_COMPONENTS
    )
    blocks.hmm("y", log_initial, log_transitions, sample_regression_component(), lengths=[40, 20], obs=y)


def thinned_model(y=None):
    log_time_weights = blocks.tnrm(
        "w", POSITIVE_PRIOR, dist.Beta(2.0, 6.0), bnp.Smooth(), MAX_COMPONENTS, num_regions=2, times=[0, 2]
    )
    log_site_weights = blocks.group_weights("w", log_time_weights, POSITIVE_PRIOR, time=[0, 1, 1])
    blocks.mixture("y", log_site_weights, sample_regression_component(), group=SITE, obs=y)


def two_mixture_model(y=None):
    """A model with latent offsets from an NGG mixture and residuals from an MNRM mixture."""
    centres, w = sample_atoms("centres", 4), blocks.ngg("v", POSITIVE_PRIOR, 0.2, 4)
    with numpyro.plate("site", 3):
        offsets = blocks.mixture("offsets", w, lambda k: dist.Normal(centres[k] / 10, 0.2))
    log_time_weights = blocks.mnrm(
        "w", POSITIVE_PRIOR.expand([2]), 0.1, POSITIVE_PRIOR, MAX_COMPONENTS, num_regions=2, times=range(3)
    )
    component = sample_regression_component()
    blocks.mixture(
        "y",
        log_time_weights,
        lambda k: dist.Normal(component(k).loc + offsets[SITE], component(k).scale),
        group=SITE,
        obs=y,
    )


def compute_calibration_z_scores(model, num_replicas=300, num_warmup=150, num_draws=19, thinning=15):
    """Return, by quantity, z-scores of two moments of the true value's rank among posterior draws."""
    prior_draws = Predictive(model, num_samples=num_replicas)(KEY)
    kernel = GibbsWithNUTS(model)
    kernel.init(KEY, num_warmup, None, (prior_draws["y"][0],), {})

    def compute_quantities(values, y):
        quantities = {name: x.ravel()[0] for name, x in values.items() if name in site_names}
        quantities["log likelihood"] = log_likelihood(model, values, y, batch_ndims=0)["y"].sum()
        for name in values.keys() & {"w.log_weights", "w.log_group_weights", "w.log_transitions"}:
            quantities[f"{name}, squares"] = jnp.exp(2 * values[name]).sum()
            quantities[f"{name}, mean effect"] = (jnp.exp(values[name]) @ values["effects"] ** 2).mean()
        return quantities

    def compute_ranks(item):
        key, prior_draw = item
        y = prior_draw.pop("y")

        def run_step(state, _):
            state = kernel.sample(state, (y,), {})
            return state, compute_quantities(kernel.postprocess_fn((y,), {})(state.z), y)

        draws = jax.lax.scan(
            run_step, kernel.init(key, num_warmup, None, (y,), {}), length=num_warmup + num_draws * thinning
        )[1]
        return jax.tree.map(
            lambda x, true_value: (x[num_warmup + thinning - 1 :: thinning] < true_value).sum(),
            draws,
            compute_quantities(prior_draw, y),
        )

    site_names = {"beta", "noise", "gamma", "offsets", "v.mass"}
    site_names |= {f"w.{name}" for name in ("alpha", "gamma", "kappa", "mass", "sigma", "q_range", "q_scale")}
    ranks_by_name = jax.jit(lambda items: jax.lax.map(compute_ranks, items))(
        (jax.random.split(KEY, num_replicas), prior_draws)
    )
    uniform, z_scores = np.arange(num_draws + 1) - num_draws / 2, {}
    for name, rank in ranks_by_name.items():
        for power in 1, 2:
            excess = ((np.asarray(rank) - num_draws / 2) ** power).mean() - (uniform**power).mean()
            z_scores[name, power] = round(float(excess / (uniform**power).std() * np.sqrt(num_replicas)), 2)
    print(z_scores)
    return z_scores


@pytest.mark.long
@pytest.mark.parametrize("model", [regression_model, hmm_model, thinned_model, two_mixture_model])
def test_calibration(model):
    z_scores = compute_calibration_z_scores(model)
    assert max(map(abs, z_scores.values())) < MAX_Z_SCORE, z_scores


@pytest.mark.long
def test_calibration_fails_if_the_likelihood_is_tempered(monkeypatch):
    original = embedding.BlockSites.compute_log_likelihoods
    monkeypatch.setattr(
        embedding.BlockSites, "compute_log_likelihoods", lambda self, trace: 0.7 * original(self, trace)
    )
    assert max(map(abs, compute_calibration_z_scores(regression_model).values())) > 1.5 * MAX_Z_SCORE


@pytest.mark.long
def test_assignments_compose_with_other_kernels_under_vmapped_chains():
    def model(y):
        sign, effects = 2 * numpyro.sample("positive", dist.Bernoulli(0.5)) - 1, sample_atoms()
        w = blocks.stick_breaking("w", 1.0, MAX_COMPONENTS)
        blocks.mixture("y", w, lambda k: dist.Normal(sign * X + effects[k], 1.0), obs=y)

    y, block = X + 8 * (SITE == 0) + np.random.default_rng(1).normal(size=len(X)), Assignments(model)
    kernel = Gibbs(
        [(NUTS(block.model), None), (DiscreteGibbs(block.model), ["positive"]), (block, block.sites)]
    )
    mcmc = MCMC(
        kernel, num_warmup=200, num_samples=200, num_chains=2, chain_method=jax.vmap, progress_bar=False
    )
    mcmc.run(KEY, y)
    samples = mcmc.get_samples()
    assert samples["positive"].mean() > 0.95
    assert (samples["y_labels"][:, 0] != samples["y_labels"][:, 1]).all()
    marginal_log_likelihood = log_likelihood(model, samples, y)["y"]
    np.testing.assert_allclose(
        log_likelihood(mcmc.sampler.model, samples, y)["y"], marginal_log_likelihood, atol=1e-5
    )


@pytest.mark.long
def test_divergences_are_reported():
    kernel = GibbsWithNUTS(regression_model, step_size=50.0, adapt_step_size=False)
    mcmc = MCMC(kernel, num_warmup=0, num_samples=20, progress_bar=False)
    mcmc.run(KEY, X)
    assert az.from_numpyro(mcmc, log_likelihood=False).sample_stats["diverging"].mean() > 0.5


@pytest.mark.long
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("random_effects", r"a new site.*\nrandom effects +0 "),
        ("student_hmm", r"Mean error in the level: 0\.0"),
        ("mnrm_weights", r"2016: 0\.[01].*2023: 0\.[78]"),
    ],
)
def test_script(script, expected, capsys):
    importlib.import_module(f"inference.{script}").main(quick=True)
    assert re.search(expected, capsys.readouterr().out, re.DOTALL)
