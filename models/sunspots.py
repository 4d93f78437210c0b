"""Yearly sunspot numbers, by an autoregressive HDP-HMM that is scored on later years and forecasts them.

The series is the one that `statsmodels` ships, from 1700 to 2008.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from statsmodels.datasets import sunspots

import bnp_jax as bnp

NUM_HELD_OUT = 30


def plot_forecast(series: pd.Series, path: np.ndarray, forecasts: np.ndarray) -> Figure:
    """Plot the training years by state, and `forecasts` [draw, year] over the held-out years."""
    figure = Figure(figsize=(12, 4), layout="constrained")
    ax = figure.subplots()
    ax.plot(series, color="black", linewidth=0.7, label="Observed")
    for state, years in series.iloc[: len(path)].groupby(path):
        ax.plot(years, ".", color=f"C{state}", label=f"State {state}")
    low, median, high = np.quantile(forecasts, [0.05, 0.5, 0.95], axis=0)
    forecast_years = series.index[len(path) :]
    ax.fill_between(forecast_years, low, high, color="grey", alpha=0.3, linewidth=0, label="90% forecast")
    ax.plot(forecast_years, median, "--", color="dimgrey", label="Median forecast")
    ax.set(title="Sunspots under an autoregressive HDP-HMM", ylabel="Square root of the sunspot number")
    figure.legend(loc="outside right center")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few sweeps")
    parser.add_argument("--output", type=Path, default=Path("output"), help="default: output")
    args = parser.parse_args()
    num_sweeps = 50 if args.quick else 1000

    series = np.sqrt(sunspots.load_pandas().data.set_index("YEAR")["SUNACTIVITY"])
    train, test = (bnp.Sequences([part]) for part in np.split(series.to_numpy(), [-NUM_HELD_OUT]))
    model = bnp.HDPHMM(bnp.families.AutoRegressive(lags=2), gamma=0.5)
    fit = bnp.sample(model, train, num_warmup=num_sweeps, num_samples=num_sweeps)

    coefficients = fit.components["coefficients"].squeeze(["channel", "channel_2"]).to_pandas()
    states = coefficients.assign(share=fit.weights, years=fit.durations)
    print(f"{fit}\n\nCoefficients:\n{states[states['share'] > 0.01].round(2)}")
    print(f"\nHeld-out log probability per year: {fit.score(test):.3f}")

    forecasts = fit.forecast(NUM_HELD_OUT, num_draws=1000)["obs"].squeeze().to_numpy()
    args.output.mkdir(parents=True, exist_ok=True)
    path = args.output / "sunspots.png"
    plot_forecast(series, fit.best_path()[0], forecasts).savefig(path)
    print(f"\nSaved {path}")


if __name__ == "__main__":
    main()
