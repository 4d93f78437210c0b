"""Checking chains with ArviZ, on a sticky HDP-HMM of the Nile's yearly flow as `statsmodels` ships it."""

import argparse
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
from statsmodels.datasets import nile

import bnp_jax as bnp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few sweeps")
    parser.add_argument("--output", type=Path, default=Path("output"), help="default: output")
    args = parser.parse_args()
    num_sweeps = 50 if args.quick else 2000

    flow = bnp.Sequences(nile.load_pandas().data[["volume"]])
    fit = bnp.sample(bnp.HDPHMM(bnp.families.Normal()), flow, num_warmup=num_sweeps, num_samples=num_sweeps)

    # The trace is invariant to permutations of the state labels, so chains can be compared.
    print(az.summary(fit.idata, round_to=3).to_string())
    r_hat, ess = az.rhat(fit.idata), az.ess(fit.idata)
    unconverged = [name for name in fit.trace if not (r_hat[name] < 1.01 and ess[name] > 400)]
    print(f"\nIn need of a longer run: {', '.join(unconverged) or 'nothing'}")

    az.plot_trace(fit.idata)
    plt.gcf().set_layout_engine("constrained")
    args.output.mkdir(parents=True, exist_ok=True)
    path = args.output / "trace.png"
    plt.savefig(path)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
