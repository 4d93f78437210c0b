"""Comparing models in ArviZ by leave-one-out density, and checking the better one against its replicates.

The data are two correlated Gaussians in six groups, so a full covariance should outscore a diagonal one.
"""

import argparse
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np

import bnp_jax as bnp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few sweeps")
    parser.add_argument("--output", type=Path, default=Path("output"), help="default: output")
    args = parser.parse_args()
    num_sweeps = 60 if args.quick else 1000

    rng = np.random.default_rng(0)
    is_second_cluster = rng.random((6, 50, 1)) < np.linspace(0.1, 0.9, 6)[:, None, None]
    data = bnp.Groups(
        list(rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], (6, 50)) + is_second_cluster * [6, 0])
    )

    exports = {}
    for covariance in ("full", "diagonal"):
        model = bnp.HDP(bnp.families.Normal(covariance=covariance))
        fit = bnp.sample(model, data, num_warmup=num_sweeps, num_samples=num_sweeps)
        print(fit, end="\n\n")
        exports[covariance] = fit.to_arviz(log_likelihood=True, predictive=True)

    comparison = az.compare(exports)
    print(f"Left out: {exports['full'].log_likelihood.attrs['unit']}\n{comparison.to_string()}")

    # ArviZ 1.0 renamed this plot.
    plot_ppc = az.plot_ppc if hasattr(az, "plot_ppc") else az.plot_ppc_dist
    plot_ppc(exports[comparison.index[0]], coords={"channel": [0]})
    args.output.mkdir(parents=True, exist_ok=True)
    path = args.output / "predictive_check.png"
    plt.savefig(path)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
