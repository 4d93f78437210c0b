"""Running chains in lockstep: one thread each on a CPU, vmapped together on an accelerator."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils

from bnp_jax.core import backend
from bnp_jax.infer.running.draw_storage import Draw, Parameters, get_label_dtype, subsample_labels
from bnp_jax.infer.running.placement import (
    DeviceGroup,
    Returns,
    compile_for_devices,
    get_group_target,
    shard_sampler,
)
from bnp_jax.infer.running.threads import count_cores, map_in_threads
from bnp_jax.infer.sampler import Sampler, Snapshot, State

Trace = dict[str, np.ndarray]

# The sweep limit and target duration of one compiled call. Progress and Ctrl-C are handled between calls.
_CHUNK_SWEEPS, _CHUNK_SECONDS = 64, 2.0


def _run_chunk(
    sampler: Sampler, state: State, num_sweeps: Array, may_approximate: Array | None = None
) -> tuple[State, dict[str, Array]]:
    """Run `num_sweeps` sweeps, stopping after a non-finite one, and return the state and the trace.

    `num_sweeps` is traced, so all values up to `_CHUNK_SWEEPS` share one compiled program.
    """

    def should_continue(carry: tuple[Array, State, Any]) -> Array:
        is_non_finite = ~jnp.isfinite(jnp.hstack(list(carry[1].z.values()))).all()
        return (carry[0] < backend.reduce_max_over_chains(num_sweeps)) & ~backend.reduce_max_over_chains(
            is_non_finite
        )

    def run_sweep(carry: tuple[Array, State, Any]) -> tuple[Array, State, Any]:
        sweep_index, state, trace = carry
        state = sampler.run_sweep(state, may_approximate)
        return (
            sweep_index + 1,
            state,
            jax.tree.map(lambda values, value: values.at[sweep_index].set(value), trace, state.z),
        )

    trace = jax.tree.map(lambda value: jnp.zeros((_CHUNK_SWEEPS, *value.shape), value.dtype), state.z)
    return lax.while_loop(should_continue, run_sweep, (jnp.int32(0), state, trace))[1:]


class _ExportedState(NamedTuple):
    """One chain's state prepared for the host. Labels have the narrowest dtype."""

    snapshot: Snapshot  # with the chain's own labels
    labels: Array  # [N], the labels that a draw reports
    label_subsample: Array  # `subsample_labels(labels)`
    sizes: Array  # [K], the item count of each slot


def _export_state(sampler: Sampler, state: State) -> _ExportedState:
    snapshot, assignment_sampler = sampler.create_snapshot(state), sampler.assignment_sampler
    labels = snapshot.assignments.labels.astype(get_label_dtype(assignment_sampler.max_components))
    snapshot = snapshot._replace(assignments=snapshot.assignments._replace(labels=labels))
    reported_labels = assignment_sampler.propagate_labels(labels)
    return _ExportedState(
        snapshot,
        reported_labels,
        subsample_labels(reported_labels),
        assignment_sampler.count_slot_items(state.assignments),
    )


class ChainExecutor:
    """Runs compiled functions on a list of chain states.

    Chain i runs on `device_groups[i % len(device_groups)]`. `seconds` is the wall time spent in sweeps.
    """

    def __init__(self, sampler: Sampler, device_groups: Sequence[DeviceGroup] = ((),)) -> None:
        self.sampler, self.device_groups = sampler, list(device_groups)
        self.seconds = 0.0
        self._device_samplers = {group: shard_sampler(sampler, group) for group in device_groups}
        self._is_vectorised = get_group_target(self.device_groups[0]).is_tuned_for_gpu
        self._chunk_sweeps = 1
        self._compiled_functions: set[Callable[..., Any]] = set()

    def map_in_threads(self, function: Callable[..., Any], *per_chain: Iterable[Any]) -> list[Any]:
        """Call `function` for every chain, in threads: XLA and NumPy release the GIL."""
        arguments, num_cores = list(zip(*per_chain, strict=True)), count_cores()
        # Oversubscribing keeps cores busy when they do not divide the chains.
        max_threads = max(num_cores * (4 if len(arguments) % num_cores else 1), len(self.device_groups))
        return map_in_threads(function, arguments, max_threads)

    def map_compiled(
        self, function: Callable[..., Any], *per_chain: Any, returns: Returns = "state", **shared: Any
    ) -> list[Any]:
        """Return the compiled `function(sampler, *arguments, **shared)` for every chain's `arguments`."""
        chain_arguments, num_groups = list(zip(*per_chain, strict=True)), len(self.device_groups)
        programs = {
            group: compile_for_devices(function, group, returns, self._is_vectorised)
            for group in self.device_groups
        }

        def run_on_group(group: DeviceGroup, group_arguments: list[tuple[Any, ...]]) -> list[Any]:
            compiled = partial(programs[group], self._device_samplers[group], **shared)
            if self._is_vectorised:
                return jax.block_until_ready(compiled(group_arguments))
            return [jax.block_until_ready(compiled(*arguments)) for arguments in group_arguments]

        if num_groups > 1:
            group_results = self.map_in_threads(
                run_on_group,
                self.device_groups,
                [chain_arguments[offset::num_groups] for offset in range(num_groups)],
            )
            return [group_results[i % num_groups][i // num_groups] for i in range(len(chain_arguments))]
        (group,) = self.device_groups
        if self._is_vectorised or len(group) > 1:
            return run_on_group(group, chain_arguments)
        # One CPU device, with one thread per chain.
        if function not in self._compiled_functions:  # otherwise every thread would compile the same program
            programs[group].lower(self._device_samplers[group], *chain_arguments[0], **shared).compile()
            self._compiled_functions.add(function)
        return self.map_in_threads(lambda arguments: run_on_group(group, [arguments])[0], chain_arguments)

    def init_states(
        self,
        keys: Sequence[Array],
        num_components: Sequence[int],
        labels: Sequence[np.ndarray] | None = None,
        hyperparameters: Sequence[dict[str, Any]] | None = None,
    ) -> list[State]:
        """Initialise each chain with `Sampler.init_state`, and compile the sweep."""
        defaults = [None] * len(keys)
        counts = np.array(num_components, np.int32)
        return self._compile_sweep(
            self.map_compiled(
                Sampler.init_state, keys, counts, labels or defaults, hyperparameters or defaults
            )
        )

    def restore_states(self, snapshots: Sequence[Snapshot]) -> list[State]:
        """Restore each chain's exact state from `snapshots`, and compile the sweep."""
        return self._compile_sweep(self.map_compiled(Sampler.restore_state, snapshots))

    def _compile_sweep(self, states: list[State]) -> list[State]:
        return [state for state, _ in self._call_run_chunk(states, [0] * len(states), may_approximate=False)]

    def _call_run_chunk(
        self, states: list[State], num_sweeps: Sequence[int], may_approximate: bool
    ) -> list[Any]:
        flag = np.bool_(may_approximate)
        return self.map_compiled(
            _run_chunk, states, np.array(num_sweeps, np.int32), returns="both", may_approximate=flag
        )

    def _call_export(self, state: State) -> _ExportedState:
        group = next(group for group in self.device_groups if set(group) <= state.sweep_count.devices())
        return compile_for_devices(_export_state, group, "shared", False)(self._device_samplers[group], state)

    def fetch_snapshot(self, state: State) -> Snapshot:
        """Copy one chain's `state` to the host."""
        snapshot = jax.device_get(self._call_export(state).snapshot)
        return snapshot._replace(
            assignments=snapshot.assignments._replace(labels=snapshot.assignments.labels.astype(np.int32))
        )

    def fetch_sizes(self, states: list[State]) -> list[np.ndarray]:
        """Return each chain's item count per slot [K], without copying its labels to the host."""
        return jax.device_get([self._call_export(state).sizes for state in states])

    def fetch_draws(self, states: list[State], trace_index: int, with_all_labels: bool) -> list[Draw]:
        """Return each chain's state as draw `trace_index`. Only its fields are copied, in one transfer."""
        on_device = [
            (
                Parameters.from_snapshot(self.sampler, export.snapshot),
                export.sizes,
                export.labels if with_all_labels else export.label_subsample,
            )
            for export in map(self._call_export, states)
        ]
        return [
            Draw(trace_index, parameters.exponentiate_weights(), sizes.astype(int), labels)
            for parameters, sizes, labels in jax.device_get(on_device)
        ]

    def run_chunk(
        self, states: list[State], num_sweeps: Sequence[int], phase: str, may_approximate: bool = False
    ) -> tuple[list[State], list[Trace]]:
        """Run `num_sweeps[i]` sweeps of chain i, at most `_CHUNK_SWEEPS`. Vmapped chains all run the maximum.

        Args:
            phase: the phase of the run, for the error message.
            may_approximate: as in `Sampler.run_sweep`.
        """
        start_time = time.perf_counter()
        results = self._call_run_chunk(states, num_sweeps, may_approximate)
        self.seconds += time.perf_counter() - start_time
        traces = [
            {
                name: values[: max(num_sweeps) if self._is_vectorised else count]
                for name, values in trace.items()
            }
            for trace, count in zip(jax.device_get([trace for _, trace in results]), num_sweeps, strict=True)
        ]
        for chain, ((state, _), trace) in enumerate(zip(results, traces, strict=True)):
            if non_finite_names := [name for name, values in trace.items() if not np.isfinite(values).all()]:
                last_values = {name: value.tolist() for name, value in state.z.items()}
                raise FloatingPointError(
                    f"{' and '.join(non_finite_names)} became non-finite in chain {chain} at sweep "
                    f"{state.sweep_count} ({phase}), where the trace read {last_values}"
                )
        return [state for state, _ in results], traces

    def run_sweeps(
        self, states: list[State], num_sweeps: int, phase: str, may_approximate: bool = False
    ) -> Iterator[tuple[list[State], list[Trace], int]]:
        """Run `num_sweeps` sweeps of every chain, yielding the states, traces and length of each chunk."""
        while num_sweeps:
            chunk_sweeps, previous_seconds = min(num_sweeps, self._chunk_sweeps), self.seconds
            states, traces = self.run_chunk(states, [chunk_sweeps] * len(states), phase, may_approximate)
            self._chunk_sweeps = broadcast_from_root(
                np.clip(_CHUNK_SECONDS * chunk_sweeps / (self.seconds - previous_seconds), 1, _CHUNK_SWEEPS)
            )
            num_sweeps -= chunk_sweeps
            yield states, traces, chunk_sweeps


def broadcast_from_root(value: int) -> int:
    """Return the `value` of process 0, so that all processes agree on decisions based on wall time."""
    return int(multihost_utils.broadcast_one_to_all(np.int32(value)) if jax.process_count() > 1 else value)
