"""Categorical draws over K = R * L slots, as R runs of L lanes, that never store an items x slots array.

XLA fuses a pass into one kernel only if it contains no large reduction, hence the unrolled sums.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from bnp_jax.core.draws import select_weighted
from bnp_jax.core.xla_utils import materialize_array


def gather_run(matrix: Array, rows: Array, run: int) -> Array:
    """Return the float32 entries [n, L] of `matrix` [..., R, L] at `rows` [n] and the index `run`."""
    entries = matrix.at[rows, run].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return entries.astype(jnp.float32)


def sample_by_lanes(weights: Sequence[Array], run_uniforms: Array, lane_uniforms: Array) -> Array:
    """Sample slots [n] in proportion to R float32 arrays of `weights` [n, L]. Both uniforms are [n]."""
    num_runs, num_lanes = len(weights), weights[0].shape[1]
    # Every lane first selects one of its runs, in a single pass over the weights.
    run, total = select_weighted(weights, [jnp.int32(run) for run in range(num_runs)], run_uniforms[:, None])

    # The run is stored in the lowest bits of the lane's total, so that the pass has one output.
    mask = (1 << (num_runs - 1).bit_length()) - 1
    packed = materialize_array((lax.bitcast_convert_type(total, jnp.int32) & ~mask) | run)
    columns = [packed[:, lane] for lane in range(num_lanes)]
    totals = [lax.bitcast_convert_type(column & ~mask, jnp.float32) for column in columns]
    slots = [(column & mask) * num_lanes + lane for lane, column in enumerate(columns)]
    return materialize_array(select_weighted(totals, slots, lane_uniforms)[0])
