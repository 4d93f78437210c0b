"""Milliseconds per HMM sweep on planted data (4 channels, 10 states), with compilation excluded.

We and jax-moseq run a whole Gibbs sweep; jax-moseq is AR(1) in every case, at the faster of the precisions
that stay finite. dynamax runs only the likelihoods and the state draw, and hmmlearn only forward-backward
(it has no AR model). dynamax and jax-moseq pad ragged sequences to the longest.
"""

from typing import NamedTuple

import numpy as np

from benchmarks import datasets
from benchmarks.harness import Benchmark, Result, build_parser, format_table, get_system, parse_positive_int

PEERS = ("dynamax", "jax-moseq", "hmmlearn")


class Case(NamedTuple):
    shape: str
    family: str
    slots: int


CASES = {
    "long": Case("long", "normal", 32),
    "many": Case("many", "normal", 32),
    "ragged": Case("ragged", "normal", 32),
    "ar-long": Case("long", "ar", 32),
    "ar-many": Case("many", "ar", 32),
    "wide-long": Case("long", "normal", 128),
    "wide-many": Case("many", "normal", 128),
}


def compute_sequence_lengths(shape: str, num_steps: int) -> list[int]:
    if shape == "long":
        return [num_steps]
    relative_lengths = np.geomspace(1, 30, 100) if shape == "ragged" else np.ones(100)
    return np.rint(num_steps * relative_lengths / relative_lengths.sum()).clip(min=2).astype(int).tolist()


def _get_sort_key(run: Result) -> tuple[bool, float]:
    return not run["finite"], run["milliseconds"]


def time_system(benchmark: Benchmark, label: str, case: Case, train: datasets.Ragged) -> Result | None:
    """Return the fastest finite run of `case` by the system `label`."""
    system = get_system(label)
    if system == "hmmlearn" and case.family == "ar":
        return None
    settings = {"family": case.family, "slots": case.slots, "repeats": benchmark.args.repeats}
    runs = []
    for variant in [{"x64": False}, {"x64": True}] if system == "jax-moseq" else [{}]:
        if result := benchmark.run_task(label, "time_hmm_sweep", {"train": train}, **settings, **variant):
            runs.append({"finite": True} | result | variant)
    return min(runs, key=_get_sort_key, default=None)


def format_report(results: list[Result], our_labels: list[str], peer_labels: list[str]) -> str:
    rows = []
    for result in results:
        times = {label: run["milliseconds"] for label, run in result["runs"].items() if run["finite"]}
        fastest = min((times[label] for label in peer_labels if label in times), default=None)
        cells = [
            times.get(label, "not finite") if label in result["runs"] else None
            for label in our_labels + peer_labels
        ]
        ratios = [fastest / times[label] if fastest and label in times else None for label in our_labels]
        rows.append([result["sequences"], result["family"], result["slots"], *cells, *ratios])
    header = ["Sequences", "Family", "Slots", *(f"{label} ms" for label in our_labels + peer_labels)]
    return format_table([*header, *(f"Fastest peer / {label}" for label in our_labels)], rows)


def main() -> None:
    parser = build_parser(__doc__, ["ours", *PEERS])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    parser.add_argument(
        "--steps", type=parse_positive_int, default=100_000, help="in all sequences (default: 100000)"
    )
    parser.add_argument("--repeats", type=parse_positive_int, default=5, help="timings to take the median of")
    parser.add_argument("--rounds", type=parse_positive_int, default=2, help="default: 2")
    benchmark = Benchmark("hmm_sweeps", parser)
    our_labels, peer_labels = benchmark.get_labels("ours"), benchmark.get_labels(*PEERS)
    results = []
    for name in benchmark.args.cases:
        case = CASES[name]
        lengths = compute_sequence_lengths(case.shape, benchmark.args.steps)
        train = datasets.generate_sequences(lengths, ar_coefficient=0.7 if case.family == "ar" else 0.0)
        span = " to ".join(f"{length:,}" for length in sorted({min(lengths), max(lengths)}))
        runs: dict[str, Result] = {}
        # Interleave the systems and keep each one's fastest round, because a shared machine's speed varies.
        for label in (our_labels + peer_labels) * benchmark.args.rounds:
            if run := time_system(benchmark, label, case, train):
                runs[label] = min(runs.get(label, run), run, key=_get_sort_key)
        results.append(
            {"case": name, "sequences": f"{len(lengths)} x {span}", **case._asdict(), "runs": runs}
        )
    benchmark.write_report([format_report(results, our_labels, peer_labels)], results)


if __name__ == "__main__":
    main()
