"""The kernel launches and host waits of a sweep on a GPU, counted without one.

A host wait is a copy of a predicate to the host: one for a conditional, and one for each test of a loop whose
length is not known at compile time. Such a loop counts as many iterations as `_get_iterations` returns.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend.core import jaxprs_in_params

from bnp_jax.core import targets
from bnp_jax.infer.running import placement
from bnp_jax.infer.running.executor import _run_chunk
from bnp_jax.infer.sampler import Sampler

GPU_TARGET = targets.Target("gpu", is_tuned_for_gpu=True)
# NVIDIA's figures for the H100 SXM, under the field names of XLA's GpuDeviceInfoProto.
_H100_PROPERTIES = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "shared_memory_per_core": 228 << 10,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{major: 9}",
}
# Instructions of an optimised program that only name or forward other results.
_FREE_OPCODES = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
# Primitives that end a kernel, and the kernels that each takes. Elementwise work fuses into them.
_KERNELS_BY_PRIMITIVE = dict.fromkeys(["cumsum", "cummax", "cummin", "cumlogsumexp"], 5)
_KERNELS_BY_PRIMITIVE |= dict.fromkeys(["scatter", "scatter-add", "scatter-max", "scatter-min"], 2)
_KERNELS_BY_PRIMITIVE |= dict.fromkeys(["sort", "dot_general", "cholesky"], 2)
_KERNELS_BY_PRIMITIVE |= dict.fromkeys(["triangular_solve", "optimization_barrier", "argmax", "argmin"], 1)
_KERNELS_BY_PRIMITIVE |= {f"reduce_{name}": 1 for name in ("sum", "max", "min", "and", "or")}
_LAUNCH, _HOST_WAIT, _ = np.eye(3)
_COMPUTATION = r"(?ms)^(?:ENTRY )?%(\S+) \([^\n]*\{$(.*?)^\}"
_INSTRUCTION = r"(?m)^ +(?:ROOT )?%(\S+) = (.+?) ([\w-]+)\((.*)$"
_ARRAY = r"[a-z](\d*)\[([\d,]+)\]"


class SweepCost(NamedTuple):
    """The cost of one sweep of all chains, including the mean cost of split-merge at its highest rate."""

    launches: float
    host_waits: float
    written_bytes: float  # 0 if the program was not compiled
    largest_array: int  # the largest element count that one kernel writes; 0 likewise
    device_bytes: int  # arguments, results and scratch; 0 likewise


def compile_for_h100(sampler: Sampler, num_chains: int) -> Any:
    """Compile the program that `bnp.sample` would run on an H100. Needs JAX's CUDA plugin, but no GPU."""
    properties = " ".join(f"{name}: {value}" for name, value in _H100_PROPERTIES.items())
    description = f'platform_name: "CUDA" dnn_version_info {{major: 9}} gpu_device_info {{{properties}}}'
    (device,) = topologies.get_topology_desc(
        "h100", "cuda", target_config=description, topology="1x1x1"
    ).devices
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())
    program, arguments = _build_program(sampler, num_chains)
    args, kwargs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    return program.lower(*args, **kwargs).compile()


def count_compiled(sampler: Sampler, num_chains: int) -> SweepCost:
    """Count a sweep's cost in the output of XLA's GPU compiler."""
    compiled = compile_for_h100(sampler, num_chains)
    text, array_sizes = compiled.as_text(), [0]
    computations = dict(re.findall(_COMPUTATION, text))

    def count_computation(name: str, scope: str) -> np.ndarray:
        """Return the launches, host waits and bytes written of the computation `name`."""
        total = np.zeros(3)
        for result, shapes, opcode, operands in re.findall(_INSTRUCTION, computations[name]):
            callees = [callee for callee in re.findall(r"%([^\s,)}]+)", operands) if callee in computations]
            if opcode == "while":
                loop_scope = "".join(re.findall(r'op_name="([^"]*)"', operands))
                test, body = (count_computation(callee, loop_scope) for callee in callees)
                if trip_counts := re.findall(r'"known_trip_count":\{"n":"(\d+)"', operands):
                    total += int(trip_counts[0]) * body
                else:
                    total += _count_dynamic_loop(body, test, _get_iterations(sampler, loop_scope, scope))
            elif opcode in ("conditional", "call"):
                # The launches are those of the longer branch, and the bytes those of the first, exact one.
                branches = np.array([count_computation(callee, scope) for callee in callees])
                total += [
                    branches[:, 0].max(),
                    branches[:, 1].max() + (opcode == "conditional"),
                    branches[0, 2],
                ]
            elif opcode not in _FREE_OPCODES and not opcode.endswith("-done"):
                arrays = [
                    (int(bits or 8), np.prod(np.fromstring(dims, sep=",")))
                    for bits, dims in re.findall(_ARRAY, shapes)
                ]
                if opcode == "custom-call":  # its other results are a library's workspace
                    arrays = arrays[:1]
                array_sizes.extend(size for _, size in arrays)
                is_in_place = re.search("scatter|update.slice|start", result) is not None
                total += [1, 0, 0 if is_in_place else sum(bits / 8 * size for bits, size in arrays)]
        return total

    # The entry computation's only loop is over sweeps. The code outside it runs once per chunk.
    entry = computations[re.findall(r"(?m)^ENTRY %(\S+)", text)[0]]
    ((test, body),) = re.findall(r" while\(.*condition=%([^\s,]+), body=%([^\s,]+)", entry)
    counts = count_computation(body, "") + count_computation(test, "") + _HOST_WAIT
    memory_stats = compiled.memory_analysis()
    device_bytes = (
        memory_stats.argument_size_in_bytes
        + memory_stats.output_size_in_bytes
        + memory_stats.temp_size_in_bytes
    )
    return SweepCost(*counts, max(array_sizes), device_bytes)


def count_traced(sampler: Sampler, num_chains: int) -> SweepCost:
    """Count a sweep's cost in the traced program, without a GPU compiler. `launches` is an estimate."""

    def count_jaxpr(jaxpr: Any, scope: str) -> np.ndarray:
        total = np.zeros(3)
        for equation in jaxpr.eqns:
            name, params = equation.primitive.name, equation.params
            if name == "while":
                loop_scope = f"{scope}/{equation.source_info.name_stack}"
                body, test = (count_jaxpr(params[x].jaxpr, loop_scope) for x in ("body_jaxpr", "cond_jaxpr"))
                total += _count_dynamic_loop(body, test, _get_iterations(sampler, loop_scope, scope))
            elif name == "scan":  # each iteration also advances a counter and writes its results
                total += params["length"] * (
                    count_jaxpr(params["jaxpr"], scope) + 2 * _LAUNCH / params["unroll"]
                )
            elif name in _KERNELS_BY_PRIMITIVE:
                total += _KERNELS_BY_PRIMITIVE[name] * _LAUNCH
            elif inner_counts := [count_jaxpr(child, scope) for child in jaxprs_in_params(params)]:
                total += np.max(inner_counts, 0) + (name == "cond") * _HOST_WAIT
        return total

    program, (args, kwargs) = _build_program(sampler, num_chains)
    (sweep_loop,) = (
        child for child in program.trace(*args, **kwargs).jaxpr.eqns if child.primitive.name == "while"
    )
    return SweepCost(*count_jaxpr(sweep_loop.params["body_jaxpr"].jaxpr, "") + _HOST_WAIT, 0, 0)


def _build_program(sampler: Sampler, num_chains: int) -> tuple[Callable[..., Any], Any]:
    """Return the jitted chunk of sweeps, and the shapes of its positional and keyword arguments."""
    with targets.use_target(GPU_TARGET):
        state = jax.eval_shape(lambda sampler: sampler.init_state(jax.random.key(0), 1), sampler)
        arguments = (sampler, [(state, np.int32(1))] * num_chains), {"may_approximate": np.bool_(False)}
        return placement.compile_for_devices(_run_chunk, (), "both", True), jax.eval_shape(
            lambda x: x, arguments
        )


def _get_iterations(sampler: Sampler, scope: str, outer_scope: str) -> float:
    """Return the mean iteration count of the dynamic loop `scope`, nested in the loop `outer_scope`."""
    if "split_merge" in scope:
        return (
            1 if "split_merge" in outer_scope else float(sampler.move.compute_search_rate(sampler.move_rate))
        )
    return 2 if "refill" in scope else 1


def _count_dynamic_loop(body: np.ndarray, test: np.ndarray, iterations: float) -> np.ndarray:
    return iterations * body + (iterations + 1) * (test + _HOST_WAIT)
