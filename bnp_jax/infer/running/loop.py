"""The run loop: warm-up and sampling, from the start of a run or from where it stopped.

Every change to a chain happens at a fixed sweep. Wall time decides only when to show progress and when to
save, so a resumed run equals an uninterrupted one.
"""

import dataclasses
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from bnp_jax.core import targets
from bnp_jax.infer.builder import build_sampler
from bnp_jax.infer.kernels import BlockedGibbs, Marginal, Slice
from bnp_jax.infer.running import memory
from bnp_jax.infer.running.capacity import ensure_capacity
from bnp_jax.infer.running.draw_storage import Draw, Thinning
from bnp_jax.infer.running.executor import ChainExecutor, Trace, broadcast_from_root
from bnp_jax.infer.running.merging import merge_duplicates, reset_sweep_count
from bnp_jax.infer.running.placement import DeviceGroup, Devices, get_group_target, partition_devices
from bnp_jax.infer.running.progress import ProgressBar
from bnp_jax.infer.running.record import Run
from bnp_jax.infer.running.signals import SignalGuard, Termination
from bnp_jax.infer.sampler import Sampler, Snapshot, State
from bnp_jax.measures.truncated_nrm import TruncatedNRMState
from bnp_jax.models import TNRM

KERNELS = {kernel.name: kernel for kernel in (BlockedGibbs, Slice, Marginal)}
CHECKPOINT_SECONDS = 600.0
# Warm-up is divided into this many intervals, each of at least `_MIN_INTERVAL_SWEEPS` sweeps.
_NUM_WARMUP_INTERVALS, _MIN_INTERVAL_SWEEPS = 10, 20
# The initial fractions of warm-up in which an interval ends with a reset of the thinning indicators,
# an increase of `max_components`, and merges of duplicate components.
_RESET_FRACTION, _GROWTH_FRACTION, _MERGE_FRACTION = 0.5, 0.6, 0.7
# The initial fraction of warm-up in which the assignment sampler may use an approximate move.
_APPROXIMATE_FRACTION = 0.8


class InitialValues(NamedTuple):
    """Each chain's initial labels [N] and hyperparameters, which replace the default initialisation."""

    labels: list[np.ndarray]
    hyperparameters: list[dict[str, Any]]

    @classmethod
    def from_snapshots(cls, snapshots: list[Snapshot]) -> "InitialValues":
        """Return the labels and hyperparameters of `snapshots`."""
        labels = []
        for snapshot in snapshots:
            # In a new chain slot k has atom index k, so labelling by atom index preserves the regions.
            nodes = jax.tree.leaves(
                snapshot.weights, is_leaf=lambda node: isinstance(node, TruncatedNRMState)
            )
            atom_indices = [node.atom_index for node in nodes if isinstance(node, TruncatedNRMState)]
            slots = np.asarray(snapshot.assignments.labels)
            labels.append(np.asarray(atom_indices[0])[slots] if atom_indices else slots)
        return cls(labels, [snapshot.hyperparameters for snapshot in snapshots])

    @property
    def num_components(self) -> tuple[int, ...]:
        """Each chain's number of components."""
        return tuple(int(np.count_nonzero(np.bincount(labels))) for labels in self.labels)


class Checkpoint(NamedTuple):
    """A callback that saves the run every `interval_seconds`, on Ctrl-C or SIGTERM, and at the end."""

    save: Callable[[Run], None]
    interval_seconds: float


class LoopState(NamedTuple):
    """The state of the run loop. It is replaced in one assignment, so it is consistent on Ctrl-C."""

    run: Run  # its trace, draws and snapshots may be out of date
    executor: ChainExecutor
    states: list[State]
    sweep_count: int  # warm-up included
    draws: list[list[Draw]]


def run_chains(
    run: Run,
    *,
    initial_values: InitialValues | None = None,
    devices: Devices = None,
    checkpoint: Checkpoint | None = None,
    progress_bar: bool = True,
    use_default_warmup: bool = False,
) -> Run:
    """Return `run` after all the sweeps in its settings, or after those that finished before Ctrl-C.

    With `use_default_warmup`, `num_warmup` is the default of the assignment sampler selected for `devices`.
    """
    call_time, settings = time.perf_counter(), run.settings
    device_groups = partition_devices(devices, len(settings.init_components))
    if KERNELS[settings.kernel].is_sequential and get_group_target(device_groups[0]).platform != "cpu":
        device_groups = [(targets.get_host_device(),)]
    sampler = _build_device_sampler(run, device_groups)
    num_completed = run.num_warmup_completed + run.num_draws
    if use_default_warmup:
        settings = dataclasses.replace(settings, num_warmup=sampler.assignment_sampler.default_num_warmup)
        run = dataclasses.replace(run, settings=settings)
    total_sweeps = settings.num_warmup + settings.num_samples
    with ProgressBar(
        total=total_sweeps - num_completed, desc="compiling", unit="sweep", disable=not progress_bar
    ) as bar:
        compile_start, executor = time.perf_counter(), ChainExecutor(sampler, device_groups)
        if run.snapshots:
            states = executor.restore_states(_match_precision(run))
        else:
            keys = [_wrap_key([chain, settings.seed]) for chain in range(len(settings.init_components))]
            states = executor.init_states(keys, settings.init_components, *(initial_values or ()))
        compile_end = time.perf_counter()
        seconds = {
            "compile": compile_end - compile_start,
            "first_sweep": compile_end - call_time,
            "sampling": 0.0,
        }
        run = dataclasses.replace(run, seconds=seconds | run.seconds)
        bar.reset()
        run = _run_guarded(LoopState(run, executor, states, num_completed, run.draws), checkpoint, bar)
    if not run.num_draws:
        raise KeyboardInterrupt
    _emit_warnings(run)
    return run


def _run_guarded(loop: LoopState, checkpoint: Checkpoint | None, bar: ProgressBar) -> Run:
    """Run sweeps until the end or Ctrl-C, saving at each checkpoint and before a termination signal."""
    first_sweep, total_sweeps = loop.sweep_count, loop.run.settings.num_warmup + loop.run.settings.num_samples
    trace_chunks = [loop.run.trace] if loop.run.trace else []
    with SignalGuard(handles_termination=checkpoint is not None) as guard:
        while True:
            interruption: BaseException | None = None
            save_time = time.perf_counter() + (checkpoint.interval_seconds if checkpoint else np.inf)
            try:
                with guard.allow_interruption():
                    guard.raise_if_signalled()  # during the last save
                    for loop, traces in _run_sweeps(loop, trace_chunks):  # noqa: B020
                        bar.set_description("sampling" if trace_chunks else "warm-up", refresh=False)
                        bar.set_postfix(components=int(traces[0]["num_components"][-1]), refresh=False)
                        bar.update(loop.sweep_count - first_sweep - bar.n)
                        guard.raise_if_signalled()
                        if checkpoint and broadcast_from_root(time.perf_counter() >= save_time):
                            break
            except (KeyboardInterrupt, SystemExit, Termination) as error:
                if jax.process_count() > 1 and not isinstance(error, Termination):
                    raise  # the processes may have stopped at different sweeps
                interruption = error
            run = _record_run(loop, trace_chunks)
            trace_chunks = [run.trace] if run.trace else []  # without a chunk that was interrupted
            if checkpoint:
                checkpoint.save(run)
                broadcast_from_root(0)  # a barrier: no process may exit while process 0 writes
            if isinstance(interruption, SystemExit):
                raise interruption
            if isinstance(interruption, Termination):
                guard.deliver_termination()  # the run continues if the program's own handler returns
            if loop.sweep_count == total_sweeps or isinstance(interruption, KeyboardInterrupt):
                return run


def build_run_sampler(run: Run, num_shards: int = 1) -> Sampler:
    """Build the sampler for the run's model, data and kernel, with the data in `num_shards` shards."""
    return build_sampler(run.model, run.data, run.settings.kernel, run.settings.split_merge, num_shards)


def compute_snapshot_shapes(run: Run) -> Snapshot:
    """Return the shapes of one snapshot of `run`, with the dtypes of JAX's current precision."""
    return jax.eval_shape(
        lambda sampler: sampler.create_snapshot(
            sampler.init_state(jax.random.key(0, impl="threefry2x32"), 1)
        ),
        build_run_sampler(run),
    )


def cast_snapshot(snapshot: Snapshot, shapes: Snapshot) -> Snapshot:
    """Return `snapshot` with the dtypes of `shapes`."""
    return jax.tree.map(lambda leaf, shape: leaf.astype(shape.dtype), snapshot, shapes)


def _match_precision(run: Run) -> list[Snapshot]:
    """Return `run.snapshots`, cast if they were created under a different `jax.enable_x64`."""
    if run.snapshots[0].weights.log_weights.dtype == jax.dtypes.canonicalize_dtype(float):
        return run.snapshots
    shapes = compute_snapshot_shapes(run)
    return [cast_snapshot(snapshot, shapes) for snapshot in run.snapshots]


def _build_device_sampler(run: Run, device_groups: list[DeviceGroup]) -> Sampler:
    with targets.use_target(get_group_target(device_groups[0])):
        sampler = build_run_sampler(run, max(len(device_groups[0]), 1))
        memory.validate_sampler_memory(
            sampler, run.data.num_items, len(run.settings.init_components), device_groups
        )
    return sampler


def _wrap_key(key_data: Any) -> Array:
    return jax.random.wrap_key_data(jax.device_put(np.array(key_data, np.uint32)), impl="threefry2x32")


def _run_sweeps(loop: LoopState, trace_chunks: list[Trace]) -> Iterator[tuple[LoopState, list[Trace]]]:
    """Yield the loop state and traces after each chunk. Traces after warm-up are added to `trace_chunks`."""
    settings = loop.run.settings
    num_warmup = settings.num_warmup
    interval = max(settings.num_warmup // _NUM_WARMUP_INTERVALS, _MIN_INTERVAL_SWEEPS)
    resets_sweep_count = isinstance(loop.run.model, TNRM) and loop.run.model.period != "group"
    while loop.sweep_count < num_warmup:
        num_sweeps = min(interval - loop.sweep_count % interval, num_warmup - loop.sweep_count)
        may_approximate = (
            loop.sweep_count - loop.sweep_count % interval + interval <= _APPROXIMATE_FRACTION * num_warmup
        )
        for states, traces, chunk_sweeps in loop.executor.run_sweeps(
            loop.states, num_sweeps, "warm-up", may_approximate
        ):
            loop = loop._replace(states=states, sweep_count=loop.sweep_count + chunk_sweeps)
            if loop.sweep_count % interval == 0 and loop.sweep_count <= _MERGE_FRACTION * num_warmup:
                loop = loop._replace(states=merge_duplicates(loop.executor, loop.states))
            if (
                resets_sweep_count
                and loop.sweep_count % interval == 0
                and loop.sweep_count <= _RESET_FRACTION * num_warmup
            ):
                loop = loop._replace(states=loop.executor.map_compiled(reset_sweep_count, loop.states))
            if loop.sweep_count % interval == 0 and loop.sweep_count <= _GROWTH_FRACTION * num_warmup:
                loop = _increase_capacity(loop)
            yield loop, traces

    while (num_completed := loop.sweep_count - num_warmup) < settings.num_samples:
        stride = (
            Thinning.from_progress(loop.draws[0][0], num_completed + 1, settings.num_samples).stride
            if num_completed
            else 1
        )
        next_draw_index = num_completed + -num_completed % stride
        num_sweeps = min(next_draw_index + 1, settings.num_samples) - num_completed
        for states, traces, chunk_sweeps in loop.executor.run_sweeps(loop.states, num_sweeps, "sampling"):
            trace_chunks.append({name: np.stack([trace[name] for trace in traces]) for name in traces[0]})
            loop = loop._replace(states=states, sweep_count=loop.sweep_count + chunk_sweeps)
            if loop.sweep_count - num_warmup == next_draw_index + 1:
                loop = _store_draw(loop, next_draw_index)
            yield loop, traces


def _store_draw(loop: LoopState, trace_index: int) -> LoopState:
    """Store the current states as draw `trace_index`, and thin the earlier draws to bound memory."""
    if not loop.draws:
        return loop._replace(
            draws=[[draw] for draw in loop.executor.fetch_draws(loop.states, trace_index, True)]
        )
    thinning = Thinning.from_progress(loop.draws[0][0], trace_index + 1, loop.run.settings.num_samples)
    new_draws = loop.executor.fetch_draws(
        loop.states, trace_index, with_all_labels=trace_index % thinning.label_stride == 0
    )
    return loop._replace(
        draws=[
            thinning.thin_draws([*chain_draws, draw])
            for chain_draws, draw in zip(loop.draws, new_draws, strict=True)
        ]
    )


def _increase_capacity(loop: LoopState) -> LoopState:
    """Increase `max_components` if a chain has nearly filled it, within `max_capacity` and size limits."""
    run = loop.run
    if run.max_components >= (run.settings.max_capacity or 0):
        return loop
    component_counts = [np.count_nonzero(sizes) for sizes in loop.executor.fetch_sizes(loop.states)]
    model = ensure_capacity(run.model, run.data, int(max(component_counts)), run.settings.max_capacity)
    if model is run.model:
        return loop
    resized_run = dataclasses.replace(run, model=model, seconds=_get_timings(loop))
    try:
        sampler = _build_device_sampler(resized_run, loop.executor.device_groups)
    except (ValueError, MemoryError):  # the data is unchanged, so the new `max_components` is too large
        settings = dataclasses.replace(run.settings, max_capacity=run.max_components)
        return loop._replace(run=dataclasses.replace(run, settings=settings))
    snapshots = [loop.executor.fetch_snapshot(state) for state in loop.states]
    initial_values = InitialValues.from_snapshots(snapshots)
    keys = [_wrap_key(snapshot.key) for snapshot in snapshots]
    executor = ChainExecutor(sampler, loop.executor.device_groups)
    return loop._replace(
        run=resized_run,
        executor=executor,
        states=executor.init_states(keys, initial_values.num_components, *initial_values),
    )


def _get_timings(loop: LoopState) -> dict[str, float]:
    return loop.run.seconds | {"sampling": loop.run.seconds["sampling"] + loop.executor.seconds}


def _record_run(loop: LoopState, trace_chunks: list[Trace]) -> Run:
    num_warmup_completed = min(loop.sweep_count, loop.run.settings.num_warmup)
    num_completed = loop.sweep_count - num_warmup_completed
    trace = (
        {
            name: np.hstack([chunk[name] for chunk in trace_chunks])[:, :num_completed]
            for name in trace_chunks[0]
        }
        if num_completed
        else {}
    )
    snapshots = [loop.executor.fetch_snapshot(state) for state in loop.states]
    draws = [
        Thinning.from_progress(chain_draws[0], num_completed, loop.run.settings.num_samples).thin_draws(
            chain_draws
        )
        for chain_draws in loop.draws
    ]
    return dataclasses.replace(
        loop.run,
        trace=trace,
        draws=draws,
        snapshots=snapshots,
        num_warmup_completed=num_warmup_completed,
        seconds=_get_timings(loop),
    )


def _emit_warnings(run: Run) -> None:
    if run.num_draws < run.settings.num_samples:
        warnings.warn(
            f"interrupted: the fit holds {run.num_draws:,} of {run.settings.num_samples:,} draws per "
            "chain; call its extend method to continue sampling",
            stacklevel=4,
        )
    if run.is_truncated:
        warnings.warn(
            f"up to {run.trace['num_components'].max()} of the {run.max_components} slots are in use, "
            "so num_components is a lower bound: raise max_components to learn how many the data supports",
            stacklevel=4,
        )
