"""Estimating the memory of a run from shapes alone, to reject an oversized run before compilation."""

from typing import Any, NamedTuple

import jax
import numpy as np

from bnp_jax.assignments.markov import MarkovSampler
from bnp_jax.infer.running.draw_storage import estimate_stored_bytes
from bnp_jax.infer.running.memory_limits import MemoryLimit, read_host_limit
from bnp_jax.infer.running.placement import DeviceGroup
from bnp_jax.infer.sampler import Sampler

# Python, JAX and the compiler, which needs more for the filters of a Markov model.
OVERHEAD_BYTES, _MARKOV_OVERHEAD_BYTES = 950_000_000, 1_400_000_000


class MemoryEstimate(NamedTuple):
    """Peak bytes."""

    device: int  # on each device
    host: int  # for the data, its layout and the stored draws


def estimate_memory(
    sampler: Sampler, num_items: int, num_chains: int, device_groups: list[DeviceGroup]
) -> MemoryEstimate:
    """Return an upper bound on the memory of `num_chains` chains of `sampler`, including saving the fit."""
    assignment_sampler, num_shards = sampler.assignment_sampler, max(len(device_groups[0]), 1)
    layout_bytes = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(assignment_sampler))
    state_bytes, scratch_bytes = assignment_sampler.estimate_memory_bytes(num_shards)
    weight_bytes = count_bytes(jax.eval_shape(sampler.measure.init_weights))
    if sampler.move_rate is not None:
        scratch_bytes += (
            28 * num_items + 12 * assignment_sampler.max_components * assignment_sampler.num_sources
        )
    # The old state is live until the new one is complete, and a trial merge in warm-up holds two more.
    num_states = 2 if assignment_sampler.is_collapsed else 4
    # `estimate_memory_bytes` assumes 4 bytes per number.
    word_ratio = jax.dtypes.canonicalize_dtype(float).itemsize // 4
    chain_bytes = word_ratio * (
        num_states * state_bytes + scratch_bytes + sampler.measure.estimate_scratch_bytes()
    )
    chain_bytes += 32 * weight_bytes
    # Saving copies the draws twice: into stacked arrays, and into the file's buffer.
    draw_bytes = 3 * _estimate_draw_bytes(sampler, num_items, weight_bytes)
    overhead_bytes = (
        _MARKOV_OVERHEAD_BYTES if isinstance(assignment_sampler, MarkovSampler) else OVERHEAD_BYTES
    )
    return MemoryEstimate(
        layout_bytes + num_chains // len(device_groups) * chain_bytes,
        overhead_bytes + 3 * layout_bytes + num_chains * draw_bytes,
    )


def _estimate_draw_bytes(sampler: Sampler, num_items: int, weight_bytes: int) -> int:
    """Return the bytes of one chain's stored draws, whose weights and transitions are float64."""
    assignment_sampler, max_components = sampler.assignment_sampler, sampler.assignment_sampler.max_components
    shapes = jax.eval_shape(
        lambda emission: (
            emission.shared(),
            None if assignment_sampler.is_collapsed else emission.blank(max_components),
        ),
        assignment_sampler.emission,
    )
    parameter_bytes = (
        count_bytes(shapes)
        + 2 * weight_bytes
        + isinstance(assignment_sampler, MarkovSampler) * 8 * max_components * (max_components + 1)
    )
    return estimate_stored_bytes(parameter_bytes, num_items, max_components)


def compute_cpu_bytes(required: MemoryEstimate, device_groups: list[DeviceGroup]) -> int:
    """Return this process's total bytes when the devices are CPU cores, which use host memory."""
    num_local_devices = sum(
        device.process_index == jax.process_index() for group in device_groups for device in group
    )
    return required.host + max(num_local_devices, 1) * required.device


def validate_sampler_memory(
    sampler: Sampler, num_items: int, num_chains: int, device_groups: list[DeviceGroup]
) -> None:
    """Raise MemoryError if `num_chains` chains of `sampler` would exceed a memory limit."""
    advice = f"lower max_components from {sampler.assignment_sampler.max_components}"
    advice += f" or num_chains from {num_chains}" * (num_chains > 1)
    advice += f", fit fewer than {num_items:,} items, or give more devices"
    validate_memory(estimate_memory(sampler, num_items, num_chains, device_groups), device_groups, advice)


def validate_memory(required: MemoryEstimate, device_groups: list[DeviceGroup], advice: str) -> None:
    """Raise MemoryError, ending in `advice`, if `required` exceeds the host's limit or a device's."""
    local_devices = [
        d for d in device_groups[0] if d.process_index == jax.process_index()
    ] or jax.local_devices()
    if device_bytes := (local_devices[0].memory_stats() or {}).get("bytes_limit"):
        requirements = [
            (required.host, read_host_limit()),
            (required.device, MemoryLimit(device_bytes, "each device")),
        ]
    else:
        requirements = [(compute_cpu_bytes(required, device_groups), read_host_limit())]
    for required_bytes, limit in requirements:
        if required_bytes > limit.num_bytes:
            raise MemoryError(
                f"this run needs about {required_bytes / 1e9:,.1f} GB, but {limit.source} has "
                f"{limit.num_bytes / 1e9:,.1f} GB: {advice}"
            )


def count_bytes(tree: Any) -> int:
    """Return the total bytes of the arrays or shapes in `tree`, excluding Python scalars."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
