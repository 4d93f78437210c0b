"""Memory estimates, and the limits that they are compared with."""

import sys

import jax
import numpy as np
import pytest

import bnp_jax as bnp
from bnp_jax.infer.builder import build_sampler
from bnp_jax.infer.running import executor, memory, memory_limits
from bnp_jax.infer.sampler import Sampler
from bnp_jax.infer.variational import loop

GB = 10**9
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@needs_linux
@pytest.mark.parametrize(
    ("membership", "mount_root", "file_system", "limits"),
    [
        ("0::/", "/", "cgroup2", {"memory.max": 2000}),
        (
            "0::/job/step/task",
            "/",
            "cgroup2",
            {"job/memory.max": 2000, "job/step/memory.max": 3000, "job/step/task/memory.max": "max"},
        ),
        (
            "5:cpu:/other\n4:memory,hugetlb:/job/step",
            "/",
            "cgroup",
            {
                "job/memory.limit_in_bytes": 2000,
                "job/step/memory.limit_in_bytes": 2**63 - 4096,
                "other/memory.limit_in_bytes": 1000,
            },
        ),
        ("4:memory:/docker/abc/worker", "/docker/abc", "cgroup", {"worker/memory.limit_in_bytes": 2000}),
    ],
    ids=["v2", "v2 nested", "v1 nested", "v1 container"],
)
def test_the_lowest_cgroup_limit_is_read(membership, mount_root, file_system, limits, tmp_path, monkeypatch):
    for name, limit in limits.items():
        (tmp_path / "mount" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mount" / name).write_text(f"{limit}\n")
    (tmp_path / "status").write_text("Name:\tpython\n")
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / "mountinfo").write_text(
        "1 0 0:1 / / rw - ext4 /dev/root rw\n"
        f"2 1 0:2 {mount_root} {tmp_path / 'mount'} rw shared:9 - {file_system} cgroup rw,memory\n"
    )
    monkeypatch.setattr(memory_limits, "_PROC_DIRECTORY", tmp_path)
    assert memory_limits.read_host_limit() == (2000, "this process's cgroup")


@needs_linux
@pytest.mark.parametrize(("option", "name"), [("-v", "RLIMIT_AS"), ("-d", "RLIMIT_DATA")])
def test_a_run_exceeding_a_ulimit_is_rejected(option, name, monkeypatch):
    import resource

    def get_limits(resource_id):
        return (
            3 * GB if resource_id == getattr(resource, name) else resource.RLIM_INFINITY
        ), resource.RLIM_INFINITY

    monkeypatch.setattr(resource, "getrlimit", get_limits)
    monkeypatch.setattr(executor.ChainExecutor, "init_states", lambda *_: pytest.fail("compilation started"))
    corpus = bnp.Corpus.from_tokens([[0, 1], [99_999]], vocabulary=range(100_000))
    with pytest.raises(MemoryError, match=f"under ulimit {option}, has"):
        bnp.sample(bnp.HDP(bnp.families.Categorical(), 1024), corpus)


@pytest.mark.parametrize(
    ("model", "data", "num_samples"),
    [
        (
            bnp.HDP(bnp.families.Categorical(), 4096),
            bnp.Corpus.from_tokens([[0, 1], [499_999]], vocabulary=range(500_000)),
            1,
        ),
        (bnp.HDPHMM(bnp.families.Categorical(), 1024), bnp.Sequences([np.arange(100.0) % 3]), 10_000),
    ],
    ids=["state", "draws"],
)
def test_an_oversized_svi_run_is_rejected_before_compilation(model, data, num_samples, monkeypatch):
    monkeypatch.setattr(memory, "read_host_limit", lambda: memory.MemoryLimit(16 * GB, "this machine"))
    monkeypatch.setattr(loop, "_init_state", lambda *_: pytest.fail("allocation started"))
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_: pytest.fail("compilation started"))
    with pytest.raises(MemoryError, match=rf"16\.0 GB: lower max_components from {model.max_components}"):
        bnp.svi(model, data, num_samples=num_samples, progress_bar=False)


@pytest.mark.defaults
@pytest.mark.cpu_path
def test_the_markov_sweep_estimate_bounds_the_compiled_memory():
    data = bnp.Sequences([np.arange(100_000.0) % 3])
    sampler = build_sampler(bnp.HDPHMM(bnp.families.Poisson(), 2048), data, "gibbs", split_merge=False)
    state = jax.eval_shape(Sampler.init_state, sampler, jax.random.key(0), 3)
    memory_stats = jax.jit(Sampler.run_sweep).lower(sampler, state).compile().memory_analysis()
    actual = (
        memory_stats.argument_size_in_bytes
        + memory_stats.output_size_in_bytes
        + memory_stats.temp_size_in_bytes
    )
    assert actual <= memory.estimate_memory(sampler, data.num_items, 1, [()]).device <= 2 * actual
