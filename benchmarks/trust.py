"""Whether the component count depends on the initial state: on planted data, and by R-hat on real data.

--folder contains penguins/penguins.csv, mocap6/ and icml/. All fits use default settings, in this process.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import bnp_jax as bnp
from benchmarks import datasets
from benchmarks.harness import format_table, parse_positive_int
from tests import planted

INIT_COMPONENTS = (1, 10, 50)
NORMAL, CATEGORICAL = bnp.families.Normal(), bnp.families.Categorical()


def generate_dated_corpus(seed: int, num_components: int) -> bnp.Corpus:
    counts = planted.generate_topics(
        seed, num_components, num_words=500, num_documents=20 * num_components, document_length=60
    )[0].counts()
    return bnp.Corpus.from_counts(counts, times=np.arange(counts.shape[0]) % 6)


PLANTED = {
    "HDP of points": (bnp.HDP(NORMAL), planted.generate_clusters),
    "HDP of words": (bnp.HDP(CATEGORICAL), generate_dated_corpus),
    "HDPHMM": (
        bnp.HDPHMM(NORMAL),
        lambda seed, k: bnp.Sequences(planted.generate_hmm_data(seed, 500 * k, k)[0]),
    ),
    "MNRM of words": (bnp.MNRM(CATEGORICAL), generate_dated_corpus),
    "TNRM of words": (bnp.TNRM(CATEGORICAL), generate_dated_corpus),
}


def measure_planted_case(name: str, num_components: int, num_seeds: int) -> list[object]:
    """Count the chains whose median `num_sizeable` over the last 100 draws equals `num_components`."""
    model, generate_data = PLANTED[name]
    fits = (
        bnp.sample(
            model,
            generate_data(seed, num_components),
            seed=seed,
            num_chains=3,
            init_components=INIT_COMPONENTS,
            progress_bar=False,
        )
        for seed in range(num_seeds)
    )
    median_counts = np.array([np.median(fit.trace["num_sizeable"][:, -100:], 1) for fit in fits])
    misses = [
        f"{median_counts[seed, i]:g} from {INIT_COMPONENTS[i]}"
        for seed, i in np.argwhere(median_counts != num_components)
    ]
    return [
        name,
        num_components,
        f"{(median_counts == num_components).sum()} of {median_counts.size}",
        ", ".join(misses),
    ]


def load_real_case(name: str, directory: Path) -> tuple[bnp.models.Model, bnp.data.Data]:
    if name == "penguins":
        frame = pd.read_csv(directory / "penguins.csv")
        columns = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]
        return bnp.HDP(NORMAL), bnp.Groups.from_frame(frame, "island", columns)
    if name == "mocap6":
        return bnp.HDPHMM(bnp.families.AutoRegressive()), bnp.Sequences(datasets.load_mocap6(directory)[0])
    return bnp.HDP(CATEGORICAL), bnp.Corpus.from_ldac(
        directory / "docs.ldac.gz", vocabulary=directory / "vocab.txt"
    )


def measure_real_case(name: str, directory: Path, split_merge: bool) -> list[object]:
    fit = bnp.sample(*load_real_case(name, directory / name), split_merge=split_merge, progress_bar=False)
    rows = fit.diagnosis.table.loc[["num_components", "num_sizeable", "mean_log_likelihood"]]
    cells = [f"{row.r_hat:.2f}, {row.ess / fit.seconds['sampling']:.3g}" for row in rows.itertuples()]
    counts = f"{rows['mean'].iloc[0]:.1f}, {rows['mean'].iloc[1]:.1f}"
    verdict = ", ".join(fit.diagnosis.problems) or "ok"
    return [name, "on" if split_merge else "off", counts, *cells, fit.seconds["sampling"], verdict]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--planted", nargs="*", choices=PLANTED, default=list(PLANTED), help="default: all")
    parser.add_argument(
        "--seeds", type=parse_positive_int, default=7, help="each gives three runs (default: 7)"
    )
    parser.add_argument(
        "--folder", type=Path, help="directory of real data; if omitted, that part is skipped"
    )
    parser.add_argument("--real", nargs="+", default=["penguins", "mocap6", "icml"], help="default: all")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # the verdict already reports truncation

    for name in args.planted:
        rows = [measure_planted_case(name, num_components, args.seeds) for num_components in (5, 20)]
        print(format_table(["Model", "Components", "Right", "Misses"], rows), end="\n\n", flush=True)
    for name in args.real if args.folder else ():
        rows = [measure_real_case(name, args.folder, split_merge) for split_merge in (True, False)]
        quantities = [f"{quantity}: R-hat, ESS/s" for quantity in ("Occupied", "Sizeable", "Log likelihood")]
        header = ["Data", "Moves", "Occupied, sizeable", *quantities, "Seconds", "Verdict"]
        print(format_table(header, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
