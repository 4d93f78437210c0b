"""The host memory limit of this process: the minimum of physical memory, cgroup limits and ulimits."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from bnp_jax.infer.running.threads import count_cores

_PROC_DIRECTORY = Path("/proc/self")
_CGROUP_LIMIT_FILES = {"cgroup2": "memory.max", "cgroup": "memory.limit_in_bytes"}
# Address space that a run will reserve without using it. Each thread has a stack and a malloc arena.
_RESERVED_BYTES, _RESERVED_BYTES_PER_CORE = 350_000_000, 75_000_000


class MemoryLimit(NamedTuple):
    num_bytes: float
    source: str  # the origin of the limit, for an error message


def read_host_limit() -> MemoryLimit:
    """Return the lowest limit on this process's resident memory, or infinity if none can be read."""
    if sys.platform == "win32":
        return MemoryLimit(math.inf, "this machine")
    limits = [MemoryLimit(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), "this machine")]
    if (_PROC_DIRECTORY / "status").exists():
        limits += [*_read_cgroup_limits(), *_read_resource_limits()]
    return min(limits)


def _read_cgroup_limits() -> Iterator[MemoryLimit]:
    """Yield the limits of this process's cgroup and of each visible ancestor, for cgroup v1 or v2."""
    memberships = [line.split(":", 2) for line in _read_lines(_PROC_DIRECTORY / "cgroup")]
    cgroup_paths = {name: path for _, names, path in memberships for name in names.split(",")}
    for line in _read_lines(_PROC_DIRECTORY / "mountinfo"):
        fields = line.split()
        mount_root, mount_point, file_system = fields[3], Path(fields[4]), fields[fields.index("-") + 1]
        controller = "" if file_system == "cgroup2" else "memory"
        if file_system not in _CGROUP_LIMIT_FILES or controller not in cgroup_paths:
            continue
        # A container may mount only its own cgroup, while /proc gives the path on the host.
        path = PurePosixPath(cgroup_paths[controller])
        path = path.relative_to(mount_root) if path.is_relative_to(mount_root) else PurePosixPath()
        for directory in (path, *path.parents):
            for limit in _read_lines(mount_point / directory / _CGROUP_LIMIT_FILES[file_system]):
                if limit.isdigit():
                    yield MemoryLimit(int(limit), "this process's cgroup")


def _read_resource_limits() -> Iterator[MemoryLimit]:
    """Yield `ulimit -v` and `ulimit -d`, minus the address space that is reserved but not resident."""
    import resource

    status = dict(line.split(":", 1) for line in _read_lines(_PROC_DIRECTORY / "status"))
    sizes = {name: 1024 * int(text.split()[0]) for name, text in status.items() if name.startswith("Vm")}
    for option, kind, counter in ("-v", resource.RLIMIT_AS, "VmSize"), ("-d", resource.RLIMIT_DATA, "VmData"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            unused_bytes = max(sizes.get(counter, 0) - sizes.get("VmRSS", 0), 0)
            unused_bytes += _RESERVED_BYTES + _RESERVED_BYTES_PER_CORE * count_cores()
            yield MemoryLimit(max(limit - unused_bytes, 0), f"this process, under ulimit {option},")


def _read_lines(path: Path) -> list[str]:
    """Return the lines of `path`, or [] if it is missing or unreadable, as most cgroup files are."""
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []
