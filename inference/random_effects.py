"""A regression with HDP random effects at 30 sites, by Gibbs with NUTS, and against a plain one by LOO.

Each row's intercept is one of a few shared values, which every site mixes in its own proportions.
"""

import argparse

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive

import bnp_jax as bnp

NUM_SITES, MAX_COMPONENTS = 30, 20
NEW_SITE = NUM_SITES  # an extra group with no rows, so its weights are those of an unobserved site


def sample_trend_and_noise(x):
    beta = numpyro.sample("beta", dist.Normal().expand([x.shape[1]]).to_event())
    return x @ beta, numpyro.sample("noise", dist.LogNormal(-0.7, 0.3))


def random_effects_model(x, site, y=None):
    trend, noise = sample_trend_and_noise(x)
    with numpyro.plate("component", MAX_COMPONENTS):
        effects = numpyro.sample("effects", dist.Normal(0.0, 3.0))
    alpha = numpyro.sample("alpha", dist.Gamma(2.0, 1.0))
    gamma = numpyro.sample("gamma", dist.Gamma(4.0, 2.0))
    _, site_log_weights = bnp.blocks.hdp("sites", alpha, gamma, NUM_SITES + 1, MAX_COMPONENTS)
    with numpyro.plate("row", len(x)):
        bnp.blocks.mixture(
            "y", site_log_weights, lambda k: dist.Normal(trend + effects[k], noise), group=site, obs=y
        )


def baseline_model(x, site, y=None):
    trend, noise = sample_trend_and_noise(x)
    intercept = numpyro.sample("intercept", dist.Normal(0.0, 3.0))
    spread = numpyro.sample("spread", dist.HalfNormal(3.0))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(trend + intercept, (noise**2 + spread**2) ** 0.5), obs=y)


def main(quick: bool = False) -> None:
    num_draws, keys = 100 if quick else 1000, iter(jax.random.split(jax.random.key(0), 4))
    site = np.repeat(np.arange(NUM_SITES), 20)
    x = np.random.default_rng(0).normal(size=(len(site), 2))
    true_values = {
        name: value[0]
        for name, value in Predictive(random_effects_model, num_samples=1)(next(keys), x, site).items()
    }

    runs = {"random effects": bnp.infer.GibbsWithNUTS(random_effects_model), "plain": NUTS(baseline_model)}
    for name, kernel in runs.items():
        options = {"num_chains": 2, "chain_method": "sequential", "progress_bar": False}
        runs[name] = MCMC(kernel, num_warmup=num_draws, num_samples=num_draws, **options)
        runs[name].run(next(keys), x, site, true_values["y"])
    fits = {name: az.from_numpyro(run, log_likelihood=True) for name, run in runs.items()}

    # Component labels differ between chains, so summarise only label-invariant sites.
    names = ["beta", "noise", "alpha", "gamma"]
    print(az.summary(fits["random effects"], var_names=[*names, "y_num_components"], round_to=2).to_string())
    print("Simulated from:", *(f"{name} {np.round(true_values[name].tolist(), 2)}" for name in names))
    print(f"Divergences: {int(fits['random effects'].sample_stats['diverging'].sum())}\n")

    predict = Predictive(random_effects_model, runs["random effects"].get_samples())
    predicted = predict(next(keys), np.zeros((2, 2)), np.array([0, NEW_SITE]))["y"]
    for label, values in zip(("site 0", "a new site"), predicted.T, strict=True):
        print(
            f"At x = 0, the 5%, 50% and 95% points for {label}: {np.percentile(values, [5, 50, 95]).round(1)}"
        )
    print(f"\nLeaving out one row at a time:\n{az.compare(fits).to_string()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few draws")
    main(parser.parse_args().quick)
