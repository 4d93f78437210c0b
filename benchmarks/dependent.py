"""The mixed and thinned models on dated corpora, in four parts.

perplexity: the paper's eight models and our defaults, train and test, over seeds.
mixing: effective sample sizes of the marginal and slice kernels, with the times collapsed to two halves.
cost: a sweep against the HDP's, and TNRM's against the number of times.
peer: the default MNRM beside tomotopy's dynamic topic model.
"""

from typing import Any, NamedTuple

import numpy as np

from benchmarks import datasets
from benchmarks.harness import Benchmark, Result, build_parser, format_table, parse_positive_int

MODELS = [
    "HDP",
    "HNGG",
    "TNGG",
    "MNGG",
    "HSNGG",
    "HTNGG",
    "HMNGG",
    "HMNGP",
    "MNRM",
    "TNRM",
    "MNRM, independent q",
]
OURS = "dependent"
_MAX_UNBINNED_YEARS, _TIME_COUNTS = 30, (29, 57, 115, 229)


class DatedCorpus(NamedTuple):
    name: str
    data: dict[str, datasets.Ragged]  # train, train_times, test, test_times
    num_words: int

    def get_training_data(self, max_tokens: float = np.inf) -> tuple[datasets.Ragged, np.ndarray]:
        """Return the first (shuffled) training documents, up to about `max_tokens`, and their times."""
        num_documents = (
            int(np.searchsorted(np.cumsum([len(words) for words in self.data["train"]]), max_tokens)) + 1
        )
        return self.data["train"][:num_documents], self.data["train_times"][0][:num_documents]


def load_dated_corpus(directory: Any, by_year: bool) -> DatedCorpus:
    """Load and split a corpus. Times are decades if it spans over 30 years and `by_year` is false."""
    (name, documents, num_words), years = datasets.load_corpus(directory), datasets.load_years(directory)
    times = years // 10 * 10 if np.ptp(years) > _MAX_UNBINNED_YEARS and not by_year else years
    train, test = datasets.split_train_test(documents)
    # The split is deterministic, so repeating it on each token's time splits the times in the same way.
    token_times = datasets.split_train_test(
        [np.full(len(words), time) for words, time in zip(documents, times, strict=True)]
    )
    train_times, test_times = ([np.array([words[0] for words in part])] for part in token_times)
    return DatedCorpus(
        name, {"train": train, "train_times": train_times, "test": test, "test_times": test_times}, num_words
    )


def report_perplexity(benchmark: Benchmark, corpus: DatedCorpus) -> str:
    args, rows = benchmark.args, []
    for model in args.models:
        settings = {"model": model, "slots": args.slots, "sweeps": args.sweeps, "seeds": args.seeds}
        if result := benchmark.run_task(
            OURS, "measure_perplexities", corpus.data, num_words=corpus.num_words, **settings
        ):
            train, test, milliseconds = (
                np.array([fit[key] for fit in result["fits"]]) for key in ("train", "test", "milliseconds")
            )
            summaries = [
                f"{x.mean():.0f}" + (f" ± {x.std(ddof=1):.0f}" if len(x) > 1 else "") for x in (train, test)
            ]
            rows.append([model, *summaries, float(milliseconds.min())])
    return format_table(["Model", "Train perplexity", "Test perplexity", "ms per sweep"], rows)


def report_mixing(benchmark: Benchmark, corpus: DatedCorpus) -> str:
    args, rows = benchmark.args, []
    documents, times = corpus.get_training_data(args.mixing_tokens)
    data = {"train": documents, "train_times": [(times > np.median(np.unique(times))).astype(int)]}
    for model in ("HMNGG", "HTNGG"):
        for kernel in ("marginal", "slice"):
            settings = {
                "model": model,
                "kernel": kernel,
                "slots": args.mixing_slots,
                "sweeps": args.mixing_sweeps,
            }
            if result := benchmark.run_task(
                OURS, "measure_mixing", data, num_words=corpus.num_words, **settings
            ):
                ess, seconds = list(result["ess"].values()), result["seconds"]
                summary = [float(f(ess)) for f in (np.mean, np.median, np.min)]
                rows.append(
                    [model, kernel, len(ess), *summary, seconds, summary[0] / seconds, summary[2] / seconds]
                )
    header = [
        "Model",
        "Kernel",
        "Statistics",
        "Mean ESS",
        "Median",
        "Minimum",
        "Seconds",
        "Mean / s",
        "Minimum / s",
    ]
    return format_table(header, rows)


def report_cost(benchmark: Benchmark, corpus: DatedCorpus) -> str:
    documents, times = corpus.get_training_data()
    settings = {"num_words": corpus.num_words, "slots": benchmark.args.slots, "sweeps": 14}
    models, rows = ["HDP", "HMNGG", "HTNGG", "MNRM"], []
    if result := benchmark.run_task(
        OURS, "measure_sweep_costs", {"train": documents, "train_times": [times]}, models=models, **settings
    ):
        (costs,) = result["milliseconds"]
        rows += [[model, len(set(times)), ms, ms / costs[0]] for model, ms in zip(models, costs, strict=True)]
    # A small corpus with synthetic times, so that the number of times dominates the cost.
    documents = [words[:10] for words in documents[:1000]]
    data = {
        "train": documents,
        "train_times": [np.arange(len(documents)) % num_times for num_times in _TIME_COUNTS],
    }
    if result := benchmark.run_task(OURS, "measure_sweep_costs", data, models=["TNRM"], **settings):
        rows += [
            ["TNRM, 10 tokens of 1,000 documents", n, ms, None]
            for n, (ms,) in zip(_TIME_COUNTS, result["milliseconds"], strict=True)
        ]
    return format_table(["Model", "Times", "ms per sweep", "Over the HDP's"], rows)


def report_peer(benchmark: Benchmark, corpus: DatedCorpus) -> str:
    settings, rows = {"num_words": corpus.num_words, "slots": benchmark.args.slots}, []
    jobs: list[tuple[str, Result]] = [
        (OURS, {"checkpoints": [10, 14, 24, 60]}),
        ("tomotopy-dtm", {"seconds": benchmark.args.peer_seconds}),
    ]
    for label, options in jobs:
        if result := benchmark.run_task(label, "measure_dated_curve", corpus.data, **settings, **options):
            for point in result["points"]:
                times = [point["seconds"], point["seconds"] + result["compile"]]
                rows.append(
                    ["MNRM" if label == OURS else label, point["sweeps"], *times, point["perplexity"]]
                )
    return format_table(["System", "Sweeps", "Run s", "With compilation", "Perplexity"], rows)


PARTS = {"perplexity": report_perplexity, "mixing": report_mixing, "cost": report_cost, "peer": report_peer}
QUICK = {
    "sweeps": 40,
    "seeds": 1,
    "slots": 64,
    "mixing_tokens": 3000,
    "mixing_sweeps": 200,
    "peer_seconds": 5,
}


def main() -> None:
    parser = build_parser(__doc__, [OURS, "tomotopy-dtm"])
    parser.add_argument(
        "directories",
        nargs="*",
        type=datasets.parse_corpus_directory,
        help="each also contains years.txt (default: State of the Union)",
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["perplexity", "mixing"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--by-year", action="store_true", help="never bin years into decades")
    parser.add_argument("--quick", action="store_true", help=f"change the defaults to {QUICK}")
    sizes = {"sweeps": 400, "seeds": 3, "slots": 128, "mixing_tokens": 10_000, "mixing_slots": 256}
    for name, default in (sizes | {"mixing_sweeps": 1000, "peer_seconds": 77}).items():
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=parse_positive_int,
            default=default,
            help=f"default: {default}",
        )
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK)
    benchmark, sections = Benchmark("dependent", parser), []
    for directory in benchmark.args.directories or [None]:
        corpus = load_dated_corpus(directory, benchmark.args.by_year)
        for part in benchmark.args.parts:
            sections += [f"{corpus.name}: {part}", PARTS[part](benchmark, corpus)]
    benchmark.write_report(sections, sections)


if __name__ == "__main__":
    main()
