"""A sticky HDP-HMM with Student-t steps, whose outliers need no states of their own, by Gibbs with NUTS."""

import argparse

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import print_summary
from numpyro.infer import MCMC, Predictive

import bnp_jax as bnp

MAX_COMPONENTS = 12


def model(y):
    degrees_of_freedom = numpyro.sample("tails", dist.Gamma(2.0, 0.2))
    noise = numpyro.sample("noise", dist.LogNormal())
    with numpyro.plate("state", MAX_COMPONENTS):
        levels = numpyro.sample("levels", dist.Normal(0.0, 5.0))
    log_initial, log_transitions = bnp.blocks.sticky_hdp(
        "chain",
        alpha=dist.Gamma(2.0, 1.0),
        gamma=dist.Gamma(1.0, 1.0),
        kappa=dist.LogNormal(3.0, 1.0),
        size=MAX_COMPONENTS,
    )
    bnp.blocks.hmm(
        "y",
        log_initial,
        log_transitions,
        lambda k: dist.StudentT(degrees_of_freedom, levels[k], noise),
        obs=y,
    )


def main(quick: bool = False) -> None:
    rng, num_draws = np.random.default_rng(0), 200 if quick else 1000
    true_levels = np.repeat([-3.0, 0.0, 3.0, 0.0, -3.0, 3.0, -3.0, 0.0], 50)
    y = true_levels + 0.6 * rng.standard_t(3, len(true_levels))

    kernel = bnp.infer.GibbsWithNUTS(model, keep_labels=True)
    mcmc = MCMC(kernel, num_warmup=num_draws, num_samples=num_draws, progress_bar=False)
    mcmc.run(jax.random.key(0), y)
    samples = mcmc.get_samples()
    print("Simulated with 3 states, tails 3 and noise 0.6.")
    names = ("tails", "noise", "chain.kappa", "y_num_components")
    print_summary({name: samples[name] for name in names}, group_by_chain=False)

    # The level at each step is invariant to permutations of the state labels.
    fitted_levels = np.take_along_axis(
        np.asarray(samples["levels"]), np.asarray(samples["y_labels"]), 1
    ).mean(0)
    print(f"Mean error in the level: {np.abs(fitted_levels - true_levels).mean():.2f}")
    padded = np.append(y, np.full(10, np.nan))
    forecast = Predictive(model, samples)(jax.random.key(1), padded)["y"][:, -1]
    print(f"Ten steps after a level of 0, the quartiles are {np.percentile(forecast, [25, 50, 75]).round(1)}")
    print(f"Divergences: {mcmc.get_extra_fields()['diverging'].sum()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few draws")
    main(parser.parse_args().quick)
