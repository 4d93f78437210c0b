"""The memory estimate of `svi`, which is validated before the state is allocated."""

from typing import Any

from bnp_jax.infer.running.memory import OVERHEAD_BYTES, MemoryEstimate, count_bytes, validate_memory
from bnp_jax.infer.running.placement import partition_devices
from bnp_jax.infer.running.record import Settings
from bnp_jax.infer.variational.step import StepInfo, VariationalProblem, VariationalState

# Per batch item and slot: the likelihood, the local posterior, and the terms of the merge gain.
_BYTES_PER_BATCH_CELL = 32


def validate_svi_memory(
    problem: VariationalProblem,
    settings: Settings,
    output_shapes: tuple[VariationalState, StepInfo],
    num_queued_steps: int,
    compiled_step: Any = None,
) -> None:
    """Raise MemoryError if `problem` will not fit. With `compiled_step`, use XLA's scratch size."""
    state, info = output_shapes
    max_components = problem.weights_model.max_components
    batch_size = problem.batches.index.shape[1]
    scratch_bytes = count_bytes(state) + _BYTES_PER_BATCH_CELL * batch_size * max_components
    if compiled_step is not None and (analysis := compiled_step.memory_analysis()):
        scratch_bytes = analysis.temp_size_in_bytes
    problem_bytes, num_items = count_bytes(problem), len(problem.initial_labels)
    device_bytes = (
        problem_bytes + 2 * count_bytes(state) + scratch_bytes + num_queued_steps * count_bytes(info)
    )
    # A draw is stored as the step returned it, and again with float64 weights and transitions.
    parameters = info.parameters
    draw_bytes = count_bytes(parameters) + 2 * count_bytes((parameters.weights, parameters.transitions))
    num_passes = -(-settings.num_samples // problem.batches.num_batches)
    label_bytes = 3 * num_passes * problem.max_label_sets * num_items * info.labels.dtype.itemsize
    host_bytes = (
        OVERHEAD_BYTES
        + 3 * problem_bytes
        + settings.num_samples * draw_bytes
        + label_bytes
        + 4 * settings.num_warmup
    )
    advice = (
        f"lower max_components from {max_components}, num_samples from {settings.num_samples:,} or "
        f"batch_size from {batch_size:,}, or fit fewer than {num_items:,} items"
    )
    validate_memory(MemoryEstimate(device_bytes, host_bytes), partition_devices(None, 1), advice)
