"""Regimes of the United States economy from 1959 to 2009, by a sticky Gaussian HDP-HMM.

The quarterly series are from the Federal Reserve Bank of St. Louis and the Bureau of Labor Statistics,
as `statsmodels` ships them.
"""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from statsmodels.datasets import macrodata

import bnp_jax as bnp


def load_series() -> pd.DataFrame:
    """Return two channels, indexed by fractional year."""
    raw = macrodata.load_pandas().data
    raw.index = raw["year"] + (raw["quarter"] - 1) / 4
    channels = {
        "GDP growth (% a year)": 400 * raw["realgdp"].pct_change(),
        "Unemployment change (points)": raw["unemp"].diff(),
    }
    return pd.DataFrame(channels).iloc[1:]


def plot_regimes(series: pd.DataFrame, segments: pd.DataFrame) -> Figure:
    """Plot each channel of `series` over the `segments` of the best path."""
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    axes, spans = figure.subplots(series.shape[1], sharex=True), {}
    for ax, name in zip(axes, series, strict=True):
        for segment in segments.itertuples():
            edges = series.index[segment.start] - 1 / 8, series.index[segment.stop - 1] + 1 / 8
            spans[segment.component] = ax.axvspan(
                *edges, color=f"C{segment.component}", alpha=0.35, linewidth=0
            )
        ax.plot(series[name], color="black", linewidth=1)
        ax.set_ylabel(name, fontsize=9)
        ax.margins(x=0)
    states = sorted(spans)
    figure.legend([spans[state] for state in states], states, title="State", loc="outside right center")
    figure.suptitle("The United States economy, segmented by a sticky HDP-HMM")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few sweeps")
    parser.add_argument("--output", type=Path, default=Path("output"), help="default: output")
    args = parser.parse_args()
    num_sweeps = 50 if args.quick else 1000

    series = load_series()
    # 202 steps barely identify the hyperparameters, so fix them to favour few regimes that last years.
    model = bnp.HDPHMM(bnp.families.Normal(), gamma=0.5, alpha=5.0, kappa=100.0)
    fit = bnp.sample(model, bnp.Sequences(series), num_warmup=num_sweeps, num_samples=num_sweeps)

    states = fit.components["mean"].to_pandas().assign(share=fit.weights, quarters=fit.durations)
    print(f"{fit}\n\n{states[states['share'] > 0.01].round(2).to_string()}")

    args.output.mkdir(parents=True, exist_ok=True)
    path = args.output / "economy.png"
    plot_regimes(series, fit.segments()).savefig(path)
    print(f"\nSaved {path}")


if __name__ == "__main__":
    main()
