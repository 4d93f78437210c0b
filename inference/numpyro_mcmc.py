"""The Gibbs kernel under NumPyro's own MCMC driver, on a Dirichlet process mixture of iris petal lengths."""

import argparse

import jax
import numpyro.distributions as dist
from numpyro.infer import MCMC
from sklearn.datasets import load_iris

import bnp_jax as bnp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few sweeps")
    num_sweeps = 50 if parser.parse_args().quick else 2000

    petal_lengths = bnp.Groups(load_iris(as_frame=True).data[["petal length (cm)"]])
    model = bnp.HDP(bnp.families.Normal(), max_components=16, gamma=dist.LogNormal(0.0, 1.0))
    kernel = bnp.infer.BlockedGibbs(model)
    mcmc = MCMC(
        kernel, num_warmup=num_sweeps, num_samples=num_sweeps, num_chains=2, chain_method="vectorized"
    )
    mcmc.run(jax.random.key(0), petal_lengths)
    mcmc.print_summary()


if __name__ == "__main__":
    main()
