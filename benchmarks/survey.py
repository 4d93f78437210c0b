"""The time of every part of the library, on generated data of typical and extreme shapes.

kernels: every model, family and kernel, through bnp.sample and through numpyro.infer.MCMC.
stages: a default fit, and everything around it.
cold: from starting Python to a printed fit of 300 points.
"""

from itertools import product

from benchmarks.harness import Benchmark, build_parser, format_table, parse_positive_int
from benchmarks.shapes import Shape

FAMILIES = ["Categorical", "Normal", "Poisson"]
KERNELS = [
    *product(["HDP", "MNRM", "TNRM"], FAMILIES, ["gibbs", "slice", "marginal"]),
    *product(["HDPHMM"], [*FAMILIES, "AutoRegressive"], ["gibbs", "slice"]),
]
MODELS = ["HDP", "MNRM", "TNRM", "HDPHMM"]
SHAPES = {
    "words": Shape("HDP", "Categorical", 500, 100, 5000),
    "words-x10": Shape("HDP", "Categorical", 5000, 100, 5000),
    "ten-words": Shape("HDP", "Categorical", 20_000, 10, 5000),
    "books": Shape("HDP", "Categorical", 3, 100_000, 5000),
    "vocabulary": Shape("HDP", "Categorical", 1500, 200, 100_000),
    "dated": Shape("MNRM", "Categorical", 2000, 100, 5000),
    "points": Shape("HDP", "Normal", 20, 500, 4),
    "points-x10": Shape("HDP", "Normal", 200, 500, 4),
    "groups": Shape("HDP", "Normal", 10_000, 5, 4),
    "channels": Shape("HDP", "Normal", 10, 500, 100),
    "steps": Shape("HDPHMM", "Normal", 10, 1000, 4),
    "steps-x10": Shape("HDPHMM", "Normal", 100, 1000, 4),
}
STAGES = [
    "read",
    "fit",
    "start",
    "sweeps",
    "align",
    "summary",
    "predict",
    "score",
    "arviz",
    "plots",
    "save",
    "load",
]


def report_kernels(benchmark: Benchmark) -> str:
    rows = []
    for model, family, kernel in (case for case in KERNELS if case[0] in benchmark.args.models):
        width = 4 if family != "Categorical" else 50 if model == "HDPHMM" else 2000
        options = {"kernel": kernel, "sweeps": 20 if kernel == "marginal" else 60}
        row = [model, family, kernel]
        for task in "time_sample", "time_mcmc":
            small, large = (
                benchmark.run_task(
                    "survey", task, {}, shape=Shape(model, family, groups, 100, width), **options
                )
                or {}
                for groups in (10, 1000)
            )
            row += [large.get("start"), small.get("milliseconds"), large.get("milliseconds")]
        rows.append(row)
    columns = product(["sample:", "MCMC:"], ["start s", "small ms", "large ms"])
    return format_table(["Model", "Family", "Kernel", *map(" ".join, columns)], rows)


def report_stages(benchmark: Benchmark) -> str:
    rows, columns = [], [*STAGES, "sizeable", "peak_megabytes"]
    for name in benchmark.args.shapes:
        if result := benchmark.run_task(
            "survey", "time_stages", {}, shape=SHAPES[name], sweeps=benchmark.args.sweeps
        ):
            rows.append([name, *map(result.get, columns)])
    return format_table(["Data", *columns], rows)


def report_cold_start(benchmark: Benchmark) -> str:
    results = [benchmark.run_task("survey", "time_cold_start", {}) or {} for _ in range(5)]
    return format_table(
        ["import", "whole"], [[result.get("import"), result.get("whole")] for result in results]
    )


def main() -> None:
    parts = {"kernels": report_kernels, "stages": report_stages, "cold": report_cold_start}
    parser = build_parser(__doc__, ["survey"])
    for name, choices in ("parts", list(parts)), ("models", MODELS), ("shapes", list(SHAPES)):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices, help="default: all")
    parser.add_argument(
        "--sweeps", type=parse_positive_int, default=1000, help="in a fit's stages (default: 1,000)"
    )
    benchmark = Benchmark("survey", parser)
    sections = [parts[name](benchmark) for name in benchmark.args.parts]
    benchmark.write_report(sections, sections)


if __name__ == "__main__":
    main()
