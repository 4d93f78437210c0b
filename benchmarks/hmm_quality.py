"""Our HDP-HMM with default priors beside tuned peers, on four real data sets.

Each metric is the median over seeds. On mocap6 and alice a peer's whole scan is shown, so it can be judged at
its best; on well_log and earthquakes hmmlearn's number of states is chosen by BIC. A sampler's first
fit includes its compilation in the seconds.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import datasets
from benchmarks.harness import Benchmark, Result, build_parser, format_table, parse_positive_int
from benchmarks.metrics import compute_change_point_f1, compute_hamming_distance

KAPPAS = [1e0, 1e1, 1e2, 1e3, 1e4, 1e6]

# A data set's caption, and the metrics of its fits, grouped by system and setting.
Study = tuple[str, dict[str, list[Result]]]


def compare_systems(
    benchmark: Benchmark,
    data: dict[str, datasets.Ragged],
    compute_metrics: Callable[[Result], Result],
    options: dict[str, dict[str, Any]],
    by_bic: bool = False,
) -> dict[str, list[Result]]:
    """Fit each system in `options` and apply `compute_metrics` to every fit."""
    sweeps, seeds = benchmark.args.sweeps, benchmark.args.seeds
    run_lengths = {
        "ours": {"sweeps": sweeps, "seeds": seeds},
        "jax-moseq": {"sweeps": benchmark.args.peer_sweeps, "seeds": seeds},
        "hmmlearn": {"iterations": benchmark.args.peer_sweeps},
    }
    groups: dict[str, list[Result]] = {}
    for system, settings in options.items():
        for label in benchmark.get_labels(system):
            result = benchmark.run_task(label, "fit_hmms", data, **run_lengths[system], **settings)
            fits = result["fits"] if result else []
            if by_bic and system == "hmmlearn":
                fits = sorted(fits, key=lambda fit: fit["bic"])[:1]
            for fit in fits:
                num_states_used = len(np.unique(np.concatenate(fit["paths"])))
                row = {"States used": num_states_used, **compute_metrics(fit), "Seconds": fit["seconds"]}
                groups.setdefault(f"{label}, {fit['setting']}", []).append(row)
    return groups


def run_mocap6(benchmark: Benchmark, directory: Path) -> Study:
    train, actions = datasets.load_mocap6(directory)
    # The first step has no lagged value to regress on, so it is excluded from every system's score.
    true_labels = [labels[1:] for labels in actions]

    def compute_metrics(fit: Result) -> Result:
        paths = [path[-len(labels) :] for path, labels in zip(fit["paths"], true_labels, strict=True)]
        return {
            "Hamming distance": compute_hamming_distance(np.concatenate(true_labels), np.concatenate(paths))
        }

    options = {"ours": {"family": "ar", "slots": 32}, "jax-moseq": {"slots": 32, "kappas": KAPPAS}}
    caption = "AR(1); best path against the data set's 12 actions, after one-to-one matching"
    return caption, compare_systems(benchmark, {"train": train}, compute_metrics, options)


def run_alice(benchmark: Benchmark, directory: Path) -> Study:
    text = datasets.load_alice(directory)
    data = {"train": [text[:10_000]], "test": [text[10_000:14_000]]}
    options = {
        "ours": {"family": "categorical", "slots": 70},
        "hmmlearn": {"family": "categorical", "states": [10, 20, 30, 40, 50, 70], "restarts": 1},
    }
    groups = compare_systems(
        benchmark, data, lambda fit: {"Perplexity": float(np.exp(-fit["score"]))}, options
    )
    return "10,000 characters for training and the next 4,000 held out", groups


def run_well_log(benchmark: Benchmark, directory: Path) -> Study:
    readings, annotations = datasets.load_well_log(directory)
    data = {"train": [(readings - readings.mean()) / readings.std()]}

    def compute_metrics(fit: Result) -> Result:
        (path,) = fit["paths"]
        return {
            "Switches": int(np.count_nonzero(np.diff(path))),
            "F1": compute_change_point_f1(annotations, path),
        }

    options = {
        "ours": {"family": "normal", "slots": 32},
        "hmmlearn": {"family": "normal", "states": list(range(1, 11)), "restarts": 5},
    }
    caption = "every sixth reading, standardised; F1 against the public annotations, within 5 steps"
    return caption, compare_systems(benchmark, data, compute_metrics, options, by_bic=True)


def run_earthquakes(benchmark: Benchmark, directory: Path) -> Study:
    train, test = np.split(datasets.load_earthquakes(directory), [80])

    def compute_metrics(fit: Result) -> Result:
        path = np.array(fit["paths"][0])
        rates = sorted(train[path == state].mean() for state in np.unique(path))
        return {"Rates": ", ".join(f"{rate:.1f}" for rate in rates), "Log likelihood per year": fit["score"]}

    options = {
        "ours": {"family": "poisson", "slots": 32},
        "hmmlearn": {"family": "poisson", "states": list(range(1, 6)), "restarts": 10},
    }
    caption = f"80 years for training and {len(test)} held out; rates are mean counts along the best path"
    return caption, compare_systems(
        benchmark, {"train": [train], "test": [test]}, compute_metrics, options, by_bic=True
    )


STUDIES = {"mocap6": run_mocap6, "alice": run_alice, "well_log": run_well_log, "earthquakes": run_earthquakes}


def _format_summary(values: list[Any]) -> object:
    """Format the median of `values` over seeds, with their range if they differ."""
    if isinstance(values[0], str):
        return "; ".join(dict.fromkeys(values))
    median, low, high = (f"{value:.4g}" for value in np.percentile(values, [50, 0, 100]))
    return median if low == high else f"{median} ({low} to {high})"


def format_report(groups: dict[str, list[Result]]) -> str:
    columns = next((list(fits[0]) for fits in groups.values()), [])
    rows = [
        [name, *(_format_summary([fit[key] for fit in fits]) for key in columns)]
        for name, fits in groups.items()
    ]
    return format_table(["System", *columns], rows)


def main() -> None:
    parser = build_parser(__doc__, ["ours", "jax-moseq", "hmmlearn"])
    parser.add_argument("directory", type=Path, help=f"contains the directories {', '.join(STUDIES)}")
    parser.add_argument("--datasets", nargs="+", choices=STUDIES, default=list(STUDIES), help="default: all")
    parser.add_argument("--seeds", type=parse_positive_int, default=3, help="for the samplers (default: 3)")
    parser.add_argument(
        "--sweeps", type=parse_positive_int, default=1000, help="ours, half warm-up (default: 1000)"
    )
    parser.add_argument(
        "--peer-sweeps", type=parse_positive_int, default=200, help="or EM iterations (default: 200)"
    )
    benchmark = Benchmark("hmm_quality", parser)
    directories = {name: benchmark.args.directory / name for name in benchmark.args.datasets}
    if missing_directories := [
        str(directory) for directory in directories.values() if not directory.is_dir()
    ]:
        parser.error(f"no such directory: {', '.join(missing_directories)}")
    sections, results = [], {}
    for name, directory in directories.items():
        caption, results[name] = STUDIES[name](benchmark, directory)
        sections += [f"{name}: {caption}", format_report(results[name])]
    benchmark.write_report(sections, results)


if __name__ == "__main__":
    main()
