"""MNRM weights in a user-defined model: claim rates whose mix varies over the years, given each exposure."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC

import bnp_jax as bnp

YEARS, MAX_COMPONENTS = np.arange(2016, 2024), 12


def model(year, exposure, claims):
    with numpyro.plate("component", MAX_COMPONENTS):
        rates = numpyro.sample("rates", dist.LogNormal(0.5, 1.5))
    year_log_weights = bnp.blocks.mnrm(
        "years",
        mass=dist.Gamma(1.0, 2.0),
        sigma=0.1,
        q=bnp.Smooth(),
        size=MAX_COMPONENTS,
        num_regions=3,
        times=YEARS,
    )
    numpyro.deterministic("high_share", jnp.exp(year_log_weights) @ (rates > 2))
    bnp.blocks.mixture(
        "claims", year_log_weights, lambda k: dist.Poisson(exposure * rates[k]), group=year, obs=claims
    )


def main(quick: bool = False) -> None:
    rng, num_draws = np.random.default_rng(0), 200 if quick else 1000
    year, share = np.repeat(np.arange(len(YEARS)), 100), np.linspace(0.1, 0.8, len(YEARS))
    exposure = rng.uniform(1, 4, len(year))
    claims = rng.poisson(exposure * np.where(rng.random(len(year)) < share[year], 6.0, 0.5))

    mcmc = MCMC(
        bnp.infer.GibbsWithNUTS(model), num_warmup=num_draws, num_samples=num_draws, progress_bar=False
    )
    mcmc.run(jax.random.key(0), year, exposure, claims)
    samples = mcmc.get_samples()
    print(f"Mean num_components: {samples['claims_num_components'].mean():.1f}")
    print("Share of rates above 2, with a 90% interval:")
    quantiles = np.percentile(samples["high_share"], [5, 50, 95], axis=0).T
    for label, true_share, (low, median, high) in zip(YEARS, share, quantiles, strict=True):
        print(f"  {label}: {median:.2f} ({low:.2f} to {high:.2f}), simulated from {true_share:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few draws")
    main(parser.parse_args().quick)
