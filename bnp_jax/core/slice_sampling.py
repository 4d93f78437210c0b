"""Slice sampling (Neal 2003) of independent real numbers, with all proposals evaluated in parallel."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bnp_jax.core.draws import sample_uniform
from bnp_jax.core.targets import is_tuned_for_gpu
from bnp_jax.core.xla_utils import materialize_array

_WINDOW_WIDTH, _NUM_PROPOSALS = 8.0, 23


def sample_slice_step(
    key: Array, log_density: Callable[[Array], Array], shape: tuple[int, ...] = ()
) -> Array:
    """Sample steps [shape] from the current points with one slice-sampling transition.

    `log_density(steps)` is elementwise and may be unnormalised.
    """
    u = sample_uniform(key, (_NUM_PROPOSALS + 2, *shape))
    u = materialize_array(u) if is_tuned_for_gpu() else u
    indices = np.arange(_NUM_PROPOSALS + 1).reshape(-1, *[1] * len(shape))

    def shrink_window(window: tuple[Array, Array], u: Array) -> tuple[tuple[Array, Array], Array]:
        left, right = window
        step = left + u * (right - left)
        return (jnp.where(step < 0, step, left), jnp.where(step < 0, right, step)), step

    # Each proposal, given that all earlier ones are rejected, is independent of the density. A zero step
    # when all are rejected keeps the move reversible.
    window = -_WINDOW_WIDTH * u[-1], _WINDOW_WIDTH * (1 - u[-1])
    if is_tuned_for_gpu():  # one elementwise expression, as each iteration of a scan is a kernel launch
        steps = jnp.zeros((_NUM_PROPOSALS + 1, *shape))
        for index in range(_NUM_PROPOSALS):
            window, step = shrink_window(window, u[index])
            steps = jnp.where(indices == index, step, steps)
        steps = materialize_array(steps)
    else:
        steps = lax.scan(shrink_window, window, u[:-2])[1]
        steps = jnp.concatenate([steps, jnp.zeros_like(steps[:1])])
    log_densities = jax.vmap(log_density)(steps)
    first_accepted = jnp.where(
        log_densities - log_densities[-1] > jnp.log(u[-2]), indices, _NUM_PROPOSALS
    ).min(0)
    return jnp.take_along_axis(steps, first_accepted[None], 0)[0]


def sample_metropolis_step(
    key: Array, log_density: Callable[[Array], Array], shape: tuple[int, ...] = ()
) -> Array:
    """Sample steps as `sample_slice_step` does, but with one random-walk proposal of scale 0.005 to 2.

    Use it where `log_density` is expensive.
    """
    u = sample_uniform(key, (3, *shape))
    step = (2 * u[0] - 1) * 2 * jnp.exp(-6 * u[1])
    log_densities = jax.vmap(log_density)(jnp.stack([step, jnp.zeros_like(step)]))
    return jnp.where(log_densities[0] - log_densities[1] > jnp.log(u[2]), step, 0)
