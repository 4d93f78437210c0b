"""NUTS alone on the models: few divergences, and the same posterior as the Gibbs kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import handlers
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

import bnp_jax as bnp
from tests.replicas import MAX_Z_SCORE

pytestmark = pytest.mark.long

MEANS = np.array([-3.0, 0.0, 4.0])


def generate_groups(num_groups, group_size, **options):
    rng = np.random.default_rng(0)
    values = [
        rng.normal(rng.choice(MEANS, group_size, p=shares), 0.7)
        for shares in rng.dirichlet([2, 2, 2], num_groups)
    ]
    return bnp.Groups(values, **options)


def generate_sequence():
    return bnp.Sequences([np.random.default_rng(0).normal(np.repeat(MEANS[[0, 1, 0, 2, 1]], 8), 0.7)])


CASES = {
    "hdp": (bnp.HDP(bnp.families.Normal(), 20), generate_groups(5, 60), 3),
    "hmm": (bnp.HDPHMM(bnp.families.Normal(), 5), generate_sequence(), 2),
    "mnrm": (bnp.MNRM(bnp.families.Normal(), 6, num_regions=2), generate_groups(3, 20, times=[1, 2, 3]), 2),
}


def compare_nuts_with_gibbs(model, data, num_chains, num_draws=500):
    """Return each chain's divergence rate, and z-scores of the differences in label-invariant means."""
    emission = model.family.bind(data)
    rows, learned = emission.rows(data), {"alpha", "gamma", "kappa", "mass", "sigma", "spread", "q_scale"}

    def compute_quantities(values, log_weights, components):
        log_likelihoods = emission.log_likelihood(components, rows)(jnp.arange(data.num_items))
        log_weights = jnp.atleast_2d(log_weights)[0]
        quantities = {name: jnp.log(values[name]) for name in learned & values.keys()}
        quantities["squared weights"] = jnp.exp(2 * log_weights).sum()
        quantities["new group's score"] = jax.nn.logsumexp(log_weights[:, None] + log_likelihoods, 0).mean()
        return quantities

    def replay_draw(values):
        sites = handlers.trace(handlers.substitute(model, values)).get_trace(data)
        return compute_quantities(values, values["log_weights"], sites["obs"]["fn"].components)

    def map_over_draws(function, *arguments):
        return jax.device_get(jax.jit(jax.vmap(jax.vmap(function)))(*arguments))

    options = {"num_chains": num_chains, "chain_method": "sequential", "progress_bar": False}
    nuts = MCMC(NUTS(model), num_warmup=num_draws, num_samples=num_draws, **options)
    nuts.run(jax.random.key(0), data)
    gibbs = MCMC(bnp.infer.BlockedGibbs(model), num_warmup=1000, num_samples=20_000, thinning=10, **options)
    gibbs.run(jax.random.key(0), data, extra_fields=("weights.log_weights", "assignments.components"))
    extra_fields = gibbs.get_extra_fields(True)
    results = (
        map_over_draws(replay_draw, nuts.get_samples(True)),
        map_over_draws(
            compute_quantities,
            gibbs.get_samples(True),
            extra_fields["weights.log_weights"],
            extra_fields["assignments.components"],
        ),
    )
    z_scores = {}
    for name in results[0]:
        # The effective sample size is at least `num_chains`, even if the chains disagree.
        variance = sum(x[name].var() / max(effective_sample_size(x[name]), num_chains) for x in results)
        z_scores[name] = (results[0][name].mean() - results[1][name].mean()) / variance**0.5
        print(
            f"{name}: {results[0][name].mean():.3f} vs {results[1][name].mean():.3f} +- {variance**0.5:.3f}"
        )
    return np.mean(nuts.get_extra_fields(True)["diverging"], 1), z_scores


@pytest.mark.parametrize("name", CASES)
def test_nuts_agrees_with_gibbs(name):
    divergence_rates, z_scores = compare_nuts_with_gibbs(*CASES[name])
    print(f"divergences: {divergence_rates}")
    assert max(map(abs, z_scores.values())) < MAX_Z_SCORE, z_scores
    assert name != "hdp" or divergence_rates.max() < 0.01
