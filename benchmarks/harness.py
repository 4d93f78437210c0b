"""Shared benchmark code: the argument parser, one new CPU-pinned process per task, and the report."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Result = dict[str, Any]

ROOT = Path(__file__).resolve().parent.parent

# System name: its module under benchmarks/systems, and the package that module needs.
SYSTEMS = {
    "ours": ("ours", "bnp_jax"),
    "svi": ("ours", "bnp_jax"),
    "tomotopy-hdp": ("tomotopy_hdp", "tomotopy"),
    "tomotopy-lda": ("tomotopy_lda", "tomotopy"),
    "dependent": ("ours_dependent", "bnp_jax"),
    "survey": ("ours_survey", "bnp_jax"),
    "scale": ("ours_scale", "bnp_jax"),
    "tomotopy-dtm": ("tomotopy_dtm", "tomotopy"),
    "gensim": ("gensim", "gensim"),
    "dynamax": ("dynamax", "dynamax"),
    "jax-moseq": ("moseq", "jax_moseq"),
    "scikit-learn": ("sklearn", "sklearn"),
    "hmmlearn": ("hmmlearn", "hmmlearn"),
}


def parse_positive_int(text: str) -> int:
    """Parse a command-line argument as an integer of at least 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def build_parser(description: str | None, systems: Sequence[str]) -> argparse.ArgumentParser:
    """Return a parser with the options that every benchmark accepts."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--systems", nargs="+", choices=systems, default=systems, help="default: all")
    parser.add_argument(
        "--cores", type=parse_positive_int, default=1, help="cores for each system (default: 1)"
    )
    parser.add_argument(
        "--python",
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="run system NAME on another interpreter; SYSTEM-SUFFIX, such as ours-old, adds a second entry",
    )
    parser.add_argument("--output", type=Path, default=Path("output"), help="default: output")
    return parser


def get_system(label: str) -> str | None:
    """Return the system name of a `label` such as `ours` or `ours-old`, or None if there is none."""
    return next((name for name in SYSTEMS if f"{label}-".startswith(f"{name}-")), None)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format `header` and `rows` as a Markdown table. None is an empty cell."""
    return "\n".join(map(format_row, [header, ["---"] * len(header), *rows]))


def format_row(row: Sequence[object]) -> str:
    """Format `row` as one line of a Markdown table."""
    return f"| {' | '.join(map(_format_cell, row))} |"


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:#.3g}"
    return "" if value is None else str(value)


def _get_cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


class Benchmark:
    """One run of a benchmark: runs its tasks sequentially, then reports their results."""

    def __init__(self, name: str, parser: argparse.ArgumentParser) -> None:
        self.name = name
        self.args = parser.parse_args()
        if not hasattr(os, "sched_setaffinity"):
            parser.error("the benchmarks pin processes to cores, which needs Linux")
        available = sorted(os.sched_getaffinity(0))
        if self.args.cores > len(available):
            parser.error(f"--cores is {self.args.cores}, but only {len(available)} are available")
        self.cores = available[-self.args.cores :]
        self.interpreters = dict.fromkeys(self.args.systems, sys.executable)
        for entry in self.args.python:
            label, _, path = entry.partition("=")
            if get_system(label) is None or not Path(path).is_file():
                parser.error(f"--python {entry}: expected one of {', '.join(SYSTEMS)}, '=' and a file")
            if get_system(label) in self.args.systems:
                self.interpreters[label] = os.path.abspath(path)
        self.versions: dict[str, str] = {}
        self.missing_labels: set[str] = set()
        self.failures: list[str] = []

    def get_labels(self, *systems: str) -> list[str]:
        """Return the selected labels of `systems`, including those added by --python."""
        return [label for system in systems for label in self.interpreters if get_system(label) == system]

    def run_task(
        self, label: str, task: str, data: dict[str, list[np.ndarray]], **options: Any
    ) -> Result | None:
        """Run `task` in a worker. Return its result, or None if it failed or its package is not installed."""
        if label in self.missing_labels:
            return None
        title = " ".join([label, task, *(f"{key}={value}" for key, value in options.items())])
        print(title, file=sys.stderr, flush=True)
        module, package = SYSTEMS[get_system(label)]
        job = {"module": module, "package": package, "task": task, "cores": self.cores, "options": options}
        arrays = {name: np.concatenate(parts) for name, parts in data.items()}
        ends = {f"{name}_ends": np.cumsum([len(part) for part in parts]) for name, parts in data.items()}
        # A persistent compilation cache would exclude compilation from the timings.
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
        with tempfile.TemporaryDirectory() as directory:
            np.savez(Path(directory, "data.npz"), **arrays, **ends)
            Path(directory, "job.json").write_text(json.dumps(job | {"data": list(data)}))
            command = [self.interpreters[label], "-m", "benchmarks.worker", directory]
            process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
            if process.returncode:
                print(process.stderr, file=sys.stderr)
                self.failures.append(f"{title} (exit status {process.returncode})")
                return None
            result = json.loads(Path(directory, "result.json").read_text())
        if result is None:
            self.missing_labels.add(label)
        else:
            self.versions[label] = result.pop("versions")
        return result

    def get_output_path(self, suffix: str) -> Path:
        """Return the path of this benchmark's output file with extension `suffix`."""
        self.args.output.mkdir(parents=True, exist_ok=True)
        return self.args.output / f"{self.name}{suffix}"

    def write_report(self, sections: Sequence[str], results: object) -> None:
        """Print the report and save it with the raw `results`. Exit with an error if a task failed."""
        cpu = f"{_get_cpu_name()}, {len(self.cores)} core(s)"
        notes = [f"- CPU: {cpu}"]
        notes += [f"- {label}: {text}" for label, text in self.versions.items()]
        notes += [
            f"- {label}: NOT RUN, not installed (see --python)" for label in sorted(self.missing_labels)
        ]
        notes += [f"- FAILED: {failure}" for failure in self.failures]
        report = "\n\n".join([*sections, "\n".join(notes)])
        print(report)
        self.get_output_path(".md").write_text(report + "\n")
        record = {"cpu": cpu, "versions": self.versions, "failures": self.failures, "results": results}
        self.get_output_path(".json").write_text(json.dumps(record, indent=1))
        if self.failures:
            sys.exit(f"{len(self.failures)} task(s) failed")
