"""The process that runs one task. It pins itself first, so that every thread pool inherits the cores."""

import importlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import sys
from pathlib import Path


def get_peak_megabytes() -> float:
    """Return this process's peak resident set size. `getrusage` would include the parent's peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def format_versions(package: str) -> str:
    """Format the versions of Python, `package` and, if it was imported, JAX."""
    versions = [f"Python {platform.python_version()}"]
    for name in [package, "jax"] if "jax" in sys.modules else [package]:
        name = "scikit-learn" if name == "sklearn" else name
        try:
            versions.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            versions.append(f"{name} from the source tree")
    return ", ".join(versions)


def main(directory: Path) -> None:
    job = json.loads((directory / "job.json").read_text())
    os.sched_setaffinity(0, job["cores"])
    if importlib.util.find_spec(job["package"]) is None:
        (directory / "result.json").write_text("null")
        return

    import numpy as np

    with np.load(directory / "data.npz") as arrays:
        data = {name: np.split(arrays[name], arrays[f"{name}_ends"][:-1]) for name in job["data"]}
    task = getattr(importlib.import_module(f"benchmarks.systems.{job['module']}"), job["task"])
    result = task(**data, **job["options"])
    result |= {"peak_megabytes": get_peak_megabytes(), "versions": format_versions(job["package"])}
    (directory / "result.json").write_text(json.dumps(result, default=lambda array: array.tolist()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
