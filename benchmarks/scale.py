"""Time and memory against the size of the data, and the gain from a second core. Needs two cores."""

from benchmarks.harness import Benchmark, build_parser, format_table

MAX_COMPONENTS = {"HDP": 128, "HDPHMM": 32}
# Model, millions of items, sweeps, chains, devices, cores. The 17th sweep is past a split-merge attempt.
PARTS = {
    "tokens": [("HDP", size, 17, 1, 1, 1) for size in (1, 10, 50)],
    "steps": [("HDPHMM", size, 17, 1, 1, 1) for size in (1, 10)],
    "chains": [("HDP", 1, 100, 4, 1, cores) for cores in (1, 2)],
    "shards": [("HDP", 10, 17, 1, cores, cores) for cores in (1, 2)],
}
COLUMNS = {
    "nanoseconds": "ns per item",
    "first_sweep": "First sweep s",
    "peak_megabytes": "Peak MB",
    "expected_megabytes": "Estimate MB",
}


def main() -> None:
    parser = build_parser(__doc__, ["scale"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    parser.set_defaults(cores=2)
    benchmark = Benchmark("scale", parser)
    available_cores, rows = benchmark.cores, []
    for case in dict.fromkeys(case for part in benchmark.args.parts for case in PARTS[part]):
        model, millions, sweeps, chains, devices, cores = case
        benchmark.cores = available_cores[-cores:]
        options = {
            "items": millions * 10**6,
            "slots": MAX_COMPONENTS[model],
            "chains": chains,
            "devices": devices,
        }
        if result := benchmark.run_task(
            "scale", "measure_throughput", {}, model=model, sweeps=sweeps, **options
        ):
            rows.append([*case, *map(result.get, COLUMNS)])
    header = ["Model", "Million items", "Sweeps", "Chains", "Devices", "Cores", *COLUMNS.values()]
    benchmark.write_report([format_table(header, rows)], rows)


if __name__ == "__main__":
    main()
