"""Held-out perplexity against time, for our HDP beside tomotopy and gensim.

Every system trains on the same 90% of the documents and is scored by the same code on the rest. Loading and
scoring are never timed. Our points are whole `bnp.sample` calls, half warm-up, and use posterior means;
tomotopy's are the successive states of one chain; gensim's sweeps are passes over the corpus. The
points of svi are whole `bnp.svi` calls, and its sweeps are steps on one batch.
"""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import datasets
from benchmarks.harness import Benchmark, Result, build_parser, format_table, get_system, parse_positive_int

MAX_COMPONENTS = (128, 256)
CHECKPOINTS = (6, 10, 16, 24, 32, 44, 60, 80, 110, 150, 210)
GENSIM_PASSES = [1, 3]
SVI_MAX_COMPONENTS, SVI_STEPS, SVI_GAIN = (64, 128), [30, 40, 60, 100, 200, 500], 0.25


def measure_curves(benchmark: Benchmark, data: dict[str, datasets.Ragged], num_words: int) -> list[Result]:
    max_sweeps = benchmark.args.sweeps
    sweeps = [*(count for count in CHECKPOINTS if count < max_sweeps), max_sweeps]
    jobs = [
        (label, {"slots": k})
        for label in benchmark.get_labels("ours", "tomotopy-lda")
        for k in MAX_COMPONENTS
    ]
    jobs += [
        (label, {"slots": k, "checkpoints": SVI_STEPS})
        for label in benchmark.get_labels("svi")
        for k in SVI_MAX_COMPONENTS
    ]
    jobs += [(label, {}) for label in benchmark.get_labels("tomotopy-hdp")]
    jobs += [(label, {"checkpoints": GENSIM_PASSES}) for label in benchmark.get_labels("gensim")]
    curves = []
    for label, options in jobs:
        settings = {"num_words": num_words, "checkpoints": sweeps} | options
        task = "measure_svi_curve" if get_system(label) == "svi" else "measure_topic_curve"
        if result := benchmark.run_task(label, task, data, **settings):
            name = f"{label}, {options['slots']}" if "slots" in options else label
            curves.append({"name": name, "system": get_system(label), **result})
    return curves


def format_final_table(curves: list[Result]) -> str:
    rows = []
    for curve in curves:
        last_point, compile_seconds = curve["points"][-1], curve["compile"]
        times = [compile_seconds or None, last_point["seconds"], compile_seconds + last_point["seconds"]]
        rows.append(
            [curve["name"], last_point["topics"], last_point["sweeps"], *times, last_point["perplexity"]]
        )
    return format_table(["System", "Topics", "Sweeps", "Compile s", "Run s", "Total s", "Perplexity"], rows)


def format_time_to_target_table(curves: list[Result]) -> str:
    """Tabulate our shortest call that reaches a target set by a peer's last point, without interpolation."""
    last_points = {curve["name"]: curve["points"][-1] for curve in curves}
    rows = []
    comparisons = [
        ("tomotopy-hdp", 0.0, "ours", True),
        (f"tomotopy-lda, {MAX_COMPONENTS[-1]}", 0.0, "ours", False),
        ("gensim", SVI_GAIN, "svi", True),
    ]
    for peer, gain, system, includes_compile in comparisons:
        for curve in curves:
            if peer not in last_points or curve["system"] != system:
                continue
            peer_point = last_points[peer]
            target = (1 - gain) * peer_point["perplexity"]
            row = [peer, peer_point["perplexity"], peer_point["seconds"], target, curve["name"]]
            row.append("included" if includes_compile else "excluded")
            times = [point["seconds"] for point in curve["points"] if point["perplexity"] <= target]
            if times:
                seconds = times[0] + includes_compile * curve["compile"]
                rows.append([*row, seconds, seconds / peer_point["seconds"]])
            else:
                rows.append([*row, "not reached", None])
    return format_table(
        ["Peer", "Its perplexity", "Its s", "Goal", "System", "Compile", "Our s", "Ours / its"], rows
    )


def plot_curves(curves: list[Result], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for curve in curves:
        seconds, scores = ([point[key] for point in curve["points"]] for key in ("seconds", "perplexity"))
        (line,) = axes.plot(seconds, scores, "o-", markersize=3, label=curve["name"])
        if curve["compile"]:
            totals = [curve["compile"] + value for value in seconds]
            axes.plot(
                totals, scores, "--", color=line.get_color(), label=f"{curve['name']}, with compilation"
            )
    axes.set(xscale="log", xlabel="seconds", ylabel="held-out perplexity (lower is better)", title=title)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = build_parser(__doc__, ["ours", "svi", "tomotopy-hdp", "tomotopy-lda", "gensim"])
    parser.add_argument(
        "directory",
        nargs="?",
        type=datasets.parse_corpus_directory,
        help="contains docs.ldac.gz and vocab.txt (default: State of the Union passages)",
    )
    parser.add_argument(
        "--sweeps", type=parse_positive_int, default=300, help="the longest run (default: 300)"
    )
    benchmark = Benchmark("topics", parser)
    name, documents, num_words = datasets.load_corpus(benchmark.args.directory)
    if len(documents) < 10:
        parser.error(f"holding out a tenth needs at least 10 documents, and {name} has {len(documents)}")
    benchmark.name = f"topics_{name}"
    train, test = datasets.split_train_test(documents)
    curves = measure_curves(benchmark, {"train": train, "test": test}, num_words)
    title = f"{name}: {len(train):,} training documents, {sum(map(len, train)):,} tokens, {num_words:,} words"
    if curves:
        plot_curves(curves, title, benchmark.get_output_path(".png"))
    benchmark.write_report([title, format_final_table(curves), format_time_to_target_table(curves)], curves)


if __name__ == "__main__":
    main()
