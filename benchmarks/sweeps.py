"""Nanoseconds per token of a whole topic-model sweep, for our HDP beside tomotopy's LDA.

Both run the same number of sweeps from their own initial state on the whole corpus, excluding start-up
time. Our sweep includes the table counts and the hyperparameters. Memory is the whole process's peak.
The systems are interleaved and each one's fastest round is kept, because a shared machine's speed varies.
"""

from benchmarks import datasets
from benchmarks.harness import Benchmark, Result, build_parser, format_table, parse_positive_int

MAX_COMPONENTS = (128, 256)
PEER = "tomotopy-lda"


def measure_sweeps(
    benchmark: Benchmark, name: str, documents: datasets.Ragged, num_words: int
) -> list[Result]:
    jobs = [
        (label, {"slots": k}) for k in benchmark.args.slots for label in benchmark.get_labels("ours", PEER)
    ]
    jobs *= benchmark.args.rounds
    if benchmark.args.chains > 1:
        # Only this run's memory and start-up time are reported, so 10 sweeps are enough.
        multichain_options = {
            "slots": benchmark.args.slots[-1],
            "chains": benchmark.args.chains,
            "sweeps": 10,
        }
        jobs += [(label, multichain_options) for label in benchmark.get_labels("ours")]
    fastest: dict[tuple, Result] = {}
    for label, options in jobs:
        settings = {"num_words": num_words, "sweeps": benchmark.args.sweeps} | options
        if result := benchmark.run_task(label, "time_topic_sweeps", {"train": documents}, **settings):
            result |= {"corpus": name, "system": label, "chains": 1} | settings
            if result["chains"] == 1:
                result["ns_per_token"] = (
                    1e9 * result["sampling"] / result["sweeps"] / sum(map(len, documents))
                )
            case = label, *options.values()
            fastest[case] = min(fastest.get(case, result), result, key=lambda run: run["sampling"])
    return list(fastest.values())


def format_report(results: list[Result]) -> str:
    peer_costs = {
        (run["corpus"], run["slots"]): run["ns_per_token"] for run in results if run["system"] == PEER
    }
    rows = []
    for run in results:
        peer_cost, cost = peer_costs.get((run["corpus"], run["slots"])), run.get("ns_per_token")
        speed = [cost, peer_cost / cost if peer_cost and cost else None]
        overheads = [run.get("compile"), run["first_sweep"], run["peak_megabytes"]]
        rows.append([run["corpus"], run["slots"], run["system"], run["chains"], *speed, *overheads])
    header = ["Corpus", "Topics", "System", "Chains", "ns per token", "Speed / tomotopy's"]
    return format_table([*header, "Compile s", "First sweep s", "Peak MB"], rows)


def main() -> None:
    parser = build_parser(__doc__, ["ours", PEER])
    parser.add_argument(
        "directories",
        nargs="*",
        type=datasets.parse_corpus_directory,
        help="each contains docs.ldac.gz and vocab.txt (default: State of the Union passages)",
    )
    parser.add_argument(
        "--slots", type=parse_positive_int, nargs="+", default=MAX_COMPONENTS, help="default: 128 256"
    )
    parser.add_argument("--sweeps", type=parse_positive_int, default=60, help="default: 60")
    parser.add_argument("--rounds", type=parse_positive_int, default=3, help="default: 3")
    parser.add_argument(
        "--chains", type=parse_positive_int, default=4, help="for an extra run's memory; 1 skips it"
    )
    benchmark = Benchmark("sweeps", parser)
    directories = benchmark.args.directories or [None]
    results = [
        run
        for directory in directories
        for run in measure_sweeps(benchmark, *datasets.load_corpus(directory))
    ]
    benchmark.write_report(
        [f"{benchmark.args.sweeps} sweeps from the start", format_report(results)], results
    )


if __name__ == "__main__":
    main()
