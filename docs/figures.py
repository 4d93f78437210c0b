"""Draws the manual's figures: each model fitted to generated data that suits it."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import bnp_jax as bnp

OUTPUT_DIRECTORY = Path(__file__).with_suffix("")
TOPICS = np.array(
    [
        text.split()
        for text in (
            "coin mint note bank",
            "card chip app wire",
            "mask jab virus ward",
            "goal team cup coach",
        )
    ]
)


def create_axes(num_axes: int) -> list:
    return list(plt.subplots(1, num_axes, figsize=(10, 3.4), layout="constrained", squeeze=False)[1][0])


def plot_hdp(rng: np.random.Generator) -> None:
    centres = np.array([[0, 0], [5, 1], [2, 5], [7, 6]])
    site_weights = {"north": [6, 3, 1, 0], "east": [1, 6, 0, 3], "south": [3, 0, 7, 0], "west": [3, 2, 2, 3]}
    sites = {
        name: rng.normal(centres.repeat(12 * np.array(weights), 0), 0.8)
        for name, weights in site_weights.items()
    }
    fit = bnp.sample(bnp.HDP(bnp.families.Normal()), bnp.Groups(sites, columns=["x", "y"]))
    axes = create_axes(2)
    fit.plot_density(ax=axes[0]).get_legend().remove()
    fit.plot_weights(ax=axes[1])


def plot_hdphmm(rng: np.random.Generator) -> None:
    paths = [
        rng.integers(4, size=40)[np.cumsum(rng.random(num_steps) < 1 / 30)] for num_steps in (400, 300, 350)
    ]
    data = bnp.Sequences([rng.normal(2.5 * path) for path in paths], ids=list("abc"))
    bnp.sample(bnp.HDPHMM(bnp.families.Normal()), data).plot_segments(ax=create_axes(1)[0])


def plot_dependent_fit(rng: np.random.Generator, model: type, masses: np.ndarray) -> None:
    """Fit `model` to a corpus generated from `masses` [year, topic], and plot its shares."""
    years = np.arange(len(masses)).repeat(60)
    counts = [rng.multinomial(40, rng.dirichlet(3 * row / row.sum())) for row in masses[years]]
    documents = [TOPICS[np.arange(4).repeat(row), rng.integers(4, size=40)] for row in counts]
    corpus = bnp.Corpus.from_tokens(documents, times=2010 + years)
    bnp.sample(model(bnp.families.Categorical(), 32), corpus).plot_shares(ax=create_axes(1)[0])


def plot_mnrm(rng: np.random.Generator) -> None:
    t = np.linspace(-1, 1, 14)
    plot_dependent_fit(
        rng, bnp.MNRM, np.exp(np.column_stack([-1.2 * t, 1.2 * t, 1 - 8 * (t - 0.3) ** 2, 0 * t - 0.5]))
    )


def plot_tnrm(rng: np.random.Generator) -> None:
    t = np.arange(14)
    plot_dependent_fit(
        rng, bnp.TNRM, np.column_stack([t < 8, 1.5 * (t > 3), 2 * (abs(t - 10) < 2), np.full(14, 0.6)])
    )


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for plot_figure in (plot_hdp, plot_hdphmm, plot_mnrm, plot_tnrm):
        plot_figure(np.random.default_rng(0))
        plt.savefig(
            OUTPUT_DIRECTORY / f"{plot_figure.__name__.removeprefix('plot_')}.png",
            dpi=90,
            metadata={"Software": None},
        )
