"""Special functions that stay accurate in float32."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

# The lower bound on concentrations, so that their reciprocals and logs are finite.
MIN_CONCENTRATION = 1e-30


def _compute_stirling_tail(x: Array) -> Array:
    """Return the tail of Stirling's series for lgamma, accurate to 4e-8 for x >= 4."""
    inverse = 1 / x
    return inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 / 1260))


def compute_lgamma_difference(base: ArrayLike, old: ArrayLike, new: ArrayLike) -> Array:
    """Return lgamma(base + new) - lgamma(base + old), without subtracting two large numbers."""
    low = base + jnp.minimum(old, new)
    step = jnp.abs(jnp.subtract(new, old))
    start = low + 4.0  # large enough for Stirling's series
    end = start + step

    leading_terms = (start - 0.5) * jnp.log1p(step / start) + step * (jnp.log(end) - 1)
    a, b, c = step / (low + 1), step / (low + 2), step / (low + 3)
    correction = jnp.log1p(step / low) + jnp.log1p(a + (1 + a) * (b + (1 + b) * c))
    return jnp.sign(jnp.subtract(new, old)) * (
        leading_terms + _compute_stirling_tail(end) - _compute_stirling_tail(start) - correction
    )


def compute_log_rising_ratio(count: Array, old: Array, new: Array, base: Array | float = 0.0) -> Array:
    """Return log(x (x + 1) ... (x + count - 1)) at x = `base + new` minus its value at x = `base + old`."""
    return jnp.where(
        count > 0,
        compute_lgamma_difference(base + count, old, new) - compute_lgamma_difference(base, old, new),
        0,
    )


def compute_lgamma_remainder(x: Array) -> Array:
    """Return lgamma(x) - x log(x) + x, which is small even where its terms are large."""
    clipped = jnp.minimum(x, 4)
    shifted = jnp.where(x < 4, clipped + 4, x)
    correction = (
        shifted * jnp.log(shifted)
        - 4
        - (clipped + 1) * jnp.log(clipped)
        - jnp.log((clipped + 1) * (clipped + 2) * (clipped + 3))
    )
    return (
        0.5 * jnp.log(2 * jnp.pi / shifted)
        + _compute_stirling_tail(shifted)
        + jnp.where(x < 4, correction, 0)
    )


def compute_log1p_ratio(x: Array) -> Array:
    """Return log(1 + x) / x, smoothly extended to x = 0."""
    is_small = jnp.abs(x) < 1e-4
    safe_x = jnp.where(is_small, 1.0, x)
    return jnp.where(is_small, 1 - x / 2, jnp.log1p(safe_x) / safe_x)


def compute_expm1_ratio(x: Array) -> Array:
    """Return (exp(x) - 1) / x, smoothly extended to x = 0."""
    is_small = jnp.abs(x) < 1e-4
    safe_x = jnp.where(is_small, 1.0, x)
    return jnp.where(is_small, 1 + x / 2, jnp.expm1(safe_x) / safe_x)
