"""The HDP's prior: draws of the shared weights beta for three gammas, and of a group's omega given each."""

import argparse
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

from bnp_jax.distributions import dish_sticks, expected_components, sticks, truncation_for

GAMMAS, ALPHAS, NUM_DRAWS, MAX_COMPONENTS, NUM_PLOTTED = (0.4, 1.2, 3.6), (0.4, 1.2, 3.6, 10.8), 3, 100, 25


def plot_prior_draws() -> Figure:
    """Plot one column per draw of beta. A larger alpha concentrates omega around beta."""
    figure = Figure(figsize=(13, 6.5), layout="constrained")
    keys = iter(jax.random.split(jax.random.key(0), len(GAMMAS) * NUM_DRAWS * (1 + len(ALPHAS))))
    for gamma, panel in zip(GAMMAS, figure.subfigures(1, len(GAMMAS)), strict=True):
        panel.suptitle(rf"$\gamma$ = {gamma}")
        axes = panel.subplots(1 + len(ALPHAS), NUM_DRAWS, sharex=True, sharey=True)
        for column in axes.T:
            log_beta = sticks(next(keys), gamma, MAX_COMPONENTS)
            rows = [log_beta, *(dish_sticks(next(keys), alpha, log_beta, 1)[0] for alpha in ALPHAS)]
            for ax, log_weights in zip(column, rows, strict=True):
                colour = "C1" if ax is column[0] else "C0"
                ax.bar(np.arange(1, NUM_PLOTTED + 1), np.exp(log_weights[:NUM_PLOTTED]), color=colour)
                ax.set(ylim=(0, 1), yticks=[0, 1], xticks=[1, 10, 20])
        axes[-1, NUM_DRAWS // 2].set_xlabel("Component")
        if gamma == GAMMAS[0]:
            names = [r"$\beta$", *(rf"$\omega$, $\alpha$ = {alpha}" for alpha in ALPHAS)]
            for ax, name in zip(axes[:, 0], names, strict=True):
                ax.set_ylabel(name)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="changes nothing: this script is quick")
    parser.add_argument("--output", type=Path, default=Path("output"), help="default: output")
    output_directory = parser.parse_args().output

    group_sizes = [100] * 10
    print(f"Expected num_components in 10 groups of 100, for alpha = {ALPHAS}:")
    for gamma in GAMMAS:
        counts = "".join(f"{expected_components(group_sizes, gamma, alpha):6.1f}" for alpha in ALPHAS)
        print(f"  gamma = {gamma}:{counts}   ({truncation_for(group_sizes, gamma)} slots are enough)")

    output_directory.mkdir(parents=True, exist_ok=True)
    plot_prior_draws().savefig(output_directory / "stick_breaking.png")
    print(f"Saved {output_directory / 'stick_breaking.png'}")


if __name__ == "__main__":
    main()
