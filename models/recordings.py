"""From 40 ragged recordings with gaps to segments and a comparison of two sets, by a sticky HDP-HMM.

The recordings are generated from five states in 10 channels. The "treated" ones visit one state more often.
"""

import argparse
from numbers import Number
from pathlib import Path

import numpy as np
import pandas as pd

import bnp_jax as bnp

MEANS = np.random.default_rng(0).normal(0, 1.5, (5, 10))


def generate_recording(rng: np.random.Generator, num_steps: int, is_treated: bool) -> np.ndarray:
    """Generate segments of about 25 steps, with 10 steps missing in all channels and 20 in one channel."""
    segment_index = np.cumsum(rng.random(num_steps) < 1 / 25)
    states = rng.choice(5, num_steps + 1, p=[0.4, 0.15, 0.15, 0.15, 0.15] if is_treated else None)[
        segment_index
    ]
    values = MEANS[states] + rng.normal(size=(num_steps, 10))
    gap_start, dropout_start = rng.integers(0, num_steps - 20, 2)
    values[gap_start : gap_start + 10] = np.nan
    values[dropout_start : dropout_start + 20, rng.integers(10)] = np.nan
    return values


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table` with an apostrophe before any text that a spreadsheet would evaluate as a formula."""

    def escape_formula(cell: object) -> object:
        is_formula = not isinstance(cell, Number) and str(cell).lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    table.map(escape_formula).to_csv(path, index=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="short recordings and a few sweeps")
    parser.add_argument("--output", type=Path, default=Path("output"), help="default: output")
    args = parser.parse_args()
    num_sweeps, min_length = (50, 40) if args.quick else (500, 500)
    args.output.mkdir(parents=True, exist_ok=True)

    rng = np.random.default_rng(1)
    treated, control = ([f"{kind} {n}" for n in range(20)] for kind in ("treated", "control"))
    recordings = {
        name: generate_recording(rng, rng.integers(min_length, 3 * min_length), name in treated)
        for name in treated + control
    }
    model = bnp.HDPHMM(bnp.families.Normal(covariance="diagonal"))
    fit = bnp.sample(model, bnp.Sequences(recordings), num_warmup=num_sweeps, num_samples=num_sweeps)
    print(fit)
    print(f"\nSteps in a visit:\n{fit.intervals('durations').to_dataframe().round(1)}")

    write_csv(fit.segments(), args.output / "segments.csv")
    print(f"\nWrote {args.output / 'segments.csv'}")
    fit.plot_segments(sequences=treated[:4] + control[:4]).figure.savefig(args.output / "recordings.png")
    print(f"Saved {args.output / 'recordings.png'}")

    print(f"\nTreated (first) against control (second):\n{fit.compare_groups(treated, control).round(3)}")

    new_data = bnp.Sequences({"new": generate_recording(rng, 200, is_treated=True)})
    print(f"\nA new recording, {fit.score(new_data):.2f} nats a step:\n{fit.segments(new_data)}")


if __name__ == "__main__":
    main()
