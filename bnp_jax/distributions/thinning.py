"""Integrals over the atoms of a thinned process, by quadrature: linear in the number of times T.

With the times tilted by u [T], an atom of jump w in region r is unobserved with probability
P_r(w) = prod over t of (1 - q_rt + q_rt exp(-u_t w)), and the region's Laplace exponent is the integral of
1 - P_r against the Levy intensity. `logit` is logit(q), [R, T].
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_sigmoid, logsumexp, sigmoid, softplus
from jax.scipy.special import gammaln

from bnp_jax.distributions.markov import LOG_ZERO

_NUM_NODES = 192
_MIN_LOG_JUMP, _MAX_LOG_JUMP = -16.0, np.log(40.0) + 8  # margin for u to be scaled up by exp(8)


def compute_log_laplace_factor(logit: Array, exposure: Array) -> Array:
    """Return log(1 - q + q exp(-exposure)), accurate both near zero and for large negative results."""
    complement = sigmoid(logit) * -jnp.expm1(-exposure)
    log_sum = jnp.logaddexp(log_sigmoid(-logit), log_sigmoid(logit) - exposure)
    return jnp.where(complement < 0.5, jnp.log1p(-jnp.minimum(complement, 0.5)), log_sum)


class QuadratureGrid(NamedTuple):
    """Evenly spaced log jumps, extending down to where every integrand is linear in the jump."""

    log_jumps: Array

    @classmethod
    def from_log_tilts(cls, log_u: Array) -> "QuadratureGrid":
        return cls(jnp.linspace(_MIN_LOG_JUMP - softplus(logsumexp(log_u)), _MAX_LOG_JUMP, _NUM_NODES))

    def compute_exposure(self, log_u: Array) -> Array:
        """Return u * w at the nodes, [..., nodes], for `log_u` [...]."""
        return jnp.exp(jnp.minimum(log_u[..., None] + self.log_jumps, 50.0))

    def compute_log_laplace_product(self, logit: Array, log_u: Array) -> Array:
        """Return log P_r at the nodes, [R, nodes]."""
        return compute_log_laplace_factor(logit[..., None], self.compute_exposure(log_u)).sum(1)

    def integrate(self, integrand: Array, sigma: Array, shift: Array | float = 0.0) -> Array:
        """Integrate `integrand` [R, nodes] against the unit Levy intensity, with u scaled by exp(shift)."""
        step = (self.log_jumps[-1] - self.log_jumps[0]) / (_NUM_NODES - 1)
        log_jumps = self.log_jumps - jnp.asarray(shift)[..., None]
        terms = integrand * jnp.exp(-sigma * log_jumps - jnp.exp(log_jumps) - gammaln(1.0 - sigma))
        # Below the grid the trapezoid sum continues as a geometric series.
        return step * (terms.sum(-1) + terms[..., 0] / jnp.expm1(step * (1 - sigma)))


def compute_log_tail_mass(logit: Array, log_u: Array, log1p_time: Array, sigma: Array) -> Array:
    """Return the log mean mass [R, T] of the unobserved atoms present at each time, at unit region mass.

    Only atoms that arrive after `expm1(log1p_time)` count. Their jumps are rescaled to unit rate.
    """
    log_u = log_u - log1p_time
    grid = QuadratureGrid.from_log_tilts(log_u)
    log_is_present = log_sigmoid(logit[..., None] - grid.compute_exposure(log_u))
    log_integrand = grid.log_jumps + grid.compute_log_laplace_product(logit, log_u)[:, None] + log_is_present
    mass = grid.integrate(jnp.exp(log_integrand), sigma)
    return jnp.maximum(jnp.log(mass), LOG_ZERO) + (sigma - 1) * log1p_time
