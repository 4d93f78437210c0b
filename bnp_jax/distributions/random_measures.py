"""Random measures to sample and inspect. Shapes: R regions, T times, K atoms.

The mixed and thinned constructions are those of Chen, Rao, Buntine and Teh (2013), whose mass M is our
mass / sigma.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.nn import log_sigmoid
from jax.typing import ArrayLike

from bnp_jax.core.hyperparameters import is_learned, validate_hyperparameter, validate_sigma
from bnp_jax.core.record import Record
from bnp_jax.distributions import generalised_gamma as gg
from bnp_jax.distributions.multipliers import LOG_ABSENT, unconstrain_q, validate_q
from bnp_jax.distributions.thinning import QuadratureGrid, compute_log_laplace_factor


def compute_log_multipliers(
    field: Array, region: Array, pattern: Array | None, is_remainder: Any, is_anchor: Any = None
) -> Array:
    """Return the log multiplier [T, K] of each atom's jump at each time. `field` [R, T] is log q or logit q.

    `pattern` [T, K] indicates where a thinned atom is present. Every time needs positive mass, so either the
    one slot marked in `is_anchor` [K] is always present, or every remainder is multiplied by q itself.
    """
    atom_field = field[..., region, :].mT
    if pattern is None:
        return atom_field
    if is_anchor is not None:
        return jnp.where(is_anchor | (pattern > 0), 0.0, LOG_ABSENT)
    return jnp.where(is_remainder, log_sigmoid(atom_field), jnp.where(pattern, 0.0, LOG_ABSENT))


def sample_log_masses_sites(
    is_thinned: bool, mass: Array, sigma: Array, field: Array, max_components: int, has_anchor: bool = False
) -> Array:
    """Sample the unnormalised log weights [..., T, K] of a mixed or thinned measure, as NumPyro sites."""
    layout, pattern = gg.RegionLayout.from_sizes(max_components, field.shape[-2]), None
    log_jumps = numpyro.deterministic(
        "log_jumps",
        gg.sample_log_jumps_sites("jumps", mass * jnp.ones(field.shape[:-1]), sigma, max_components),
    )
    if is_thinned:
        pattern = numpyro.sample(
            "present", dist.Bernoulli(logits=field[..., layout.region, :].mT).to_event(2)
        )
    is_anchor = np.arange(max_components) == max_components - 1 if has_anchor else None
    return log_jumps[..., None, :] + compute_log_multipliers(
        field, jnp.asarray(layout.region), pattern, layout.is_remainder, is_anchor
    )


def _convert_fixed_values(measure: Record, *names: str) -> None:
    """Convert the fields `names` of `measure` from lists to arrays. Raise `TypeError` for None or a prior."""
    for name in names:
        value = vars(measure)[name]
        if value is None or is_learned(value):
            raise TypeError(f"a random measure needs a value for {name}: only a model can learn it")
        if isinstance(value, list | tuple):
            vars(measure)[name] = np.asarray(value)


class GeneralisedGamma(Record):
    """The generalised gamma completely random measure. Normalised it is the NGG; at sigma = 0, the DP."""

    mass: Any
    sigma: Any = 0.0

    def __post_init__(self) -> None:
        _convert_fixed_values(self, "mass", "sigma")
        validate_hyperparameter("mass", self.mass)
        validate_sigma("sigma", self.sigma)

    def intensity(self, jump: ArrayLike) -> Array:
        """Return the Levy intensity at `jump`."""
        return self.mass * jnp.exp(gg.compute_log_intensity(jnp.log(jnp.asarray(jump)), self.sigma))

    def laplace_exponent(self, u: ArrayLike) -> Array:
        """Return -log E exp(-u * total mass)."""
        return self.mass * gg.compute_laplace_exponent(jnp.log1p(jnp.asarray(u)), self.sigma)

    def sample(self, key: Array, size: int, normalise: bool = False) -> Array:
        """Sample log jumps [size] in size-biased order. The last is the remainder: the sum of later jumps."""
        return Mixed(jnp.atleast_1d(self.mass), self.sigma, jnp.ones((1, 1))).sample(key, size, normalise)[0]


class _DependentMeasure(Record, ABC):
    mass: Any  # one number, or [R]
    sigma: Any
    q: Any  # [R, T]
    is_thinned: ClassVar[bool]

    def __post_init__(self) -> None:
        _convert_fixed_values(self, "mass", "sigma", "q")
        if np.ndim(self.q) != 2:
            raise ValueError(f"q must be [region, time], but has shape {np.shape(self.q)}")
        validate_hyperparameter("mass", self.mass, shape=np.shape(self.q)[:1])
        validate_sigma("sigma", self.sigma)
        validate_q(self.q, self.is_thinned)

    @property
    def _masses(self) -> Array:
        return jnp.asarray(self.mass) * jnp.ones(len(self.q))

    @property
    def _field(self) -> Array:
        return unconstrain_q(self.q, self.is_thinned)

    def _convert_tilts(self, u: ArrayLike) -> Array:
        if np.shape(u) != np.shape(self.q)[1:]:
            raise ValueError(
                f"u needs one entry for each of {self.q.shape[1]} times, got shape {np.shape(u)}"
            )
        return jnp.asarray(u, float)

    def _compute_base_intensity(self, jump: Array) -> Array:
        """Return each region's Levy intensity [R, ...] at `jump` [...]."""
        return jnp.tensordot(
            self._masses, jnp.exp(gg.compute_log_intensity(jnp.log(jnp.asarray(jump)), self.sigma)), 0
        )

    def sample(self, key: Array, size: int, normalise: bool = False) -> Array:
        """Sample log masses [T, size]. Atom k is in region k % R; the last R atoms are the remainders."""
        if size < len(self.q):
            raise ValueError(f"size must be at least the {len(self.q)} regions, got {size}")
        sample_log_masses = numpyro.handlers.block(numpyro.handlers.seed(sample_log_masses_sites, key))
        log_masses = sample_log_masses(
            self.is_thinned, self._masses, jnp.asarray(self.sigma, float), self._field, size
        )
        return jax.nn.log_softmax(log_masses) if normalise else log_masses

    @abstractmethod
    def intensity(self, jump: ArrayLike) -> Array:
        """Return each time's marginal Levy intensity [T, ...] at `jump` [...]."""

    @abstractmethod
    def laplace_exponent(self, u: ArrayLike) -> Array:
        """Return -log E exp(-sum over t of u[t] * total mass at t), for `u` [T]."""

    @abstractmethod
    def posterior_intensity(self, jump: ArrayLike, u: ArrayLike) -> Array:
        """Return the intensity [R, ...] of each region's unoccupied atoms, given `u` [T]."""


class Mixed(_DependentMeasure):
    """Time t sums the regions' generalised gamma measures, region r weighted by `q[r, t]`."""

    is_thinned = False

    def intensity(self, jump: ArrayLike) -> Array:
        log_q = self._field.reshape(self._field.shape + (1,) * np.ndim(jump))
        return jnp.tensordot(
            self._masses,
            jnp.exp(gg.compute_log_intensity(jnp.log(jnp.asarray(jump)) - log_q, self.sigma) - log_q),
            1,
        )

    def laplace_exponent(self, u: ArrayLike) -> Array:
        return (
            self._masses
            * gg.compute_laplace_exponent(
                jnp.log1p((jnp.asarray(self.q) * self._convert_tilts(u)).sum(1)), self.sigma
            )
        ).sum()

    def posterior_intensity(self, jump: ArrayLike, u: ArrayLike) -> Array:
        tilt = (jnp.asarray(self.q) * self._convert_tilts(u)).sum(1)
        return self._compute_base_intensity(jnp.asarray(jump)) * jnp.exp(
            -jnp.tensordot(tilt, jnp.asarray(jump), 0)
        )


class Thinned(_DependentMeasure):
    """Time t keeps each atom of region r's generalised gamma measure with probability `q[r, t]`."""

    is_thinned = True

    def intensity(self, jump: ArrayLike) -> Array:
        return jnp.tensordot(
            jnp.asarray(self.q, float), self._compute_base_intensity(jnp.asarray(jump)), (0, 0)
        )

    def laplace_exponent(self, u: ArrayLike) -> Array:
        log_u = jnp.log(self._convert_tilts(u))
        grid = QuadratureGrid.from_log_tilts(log_u)
        return (
            self._masses
            * grid.integrate(-jnp.expm1(grid.compute_log_laplace_product(self._field, log_u)), self.sigma)
        ).sum()

    def posterior_intensity(self, jump: ArrayLike, u: ArrayLike) -> Array:
        logit = self._field.reshape(self._field.shape + (1,) * np.ndim(jump))
        log_laplace_product = compute_log_laplace_factor(
            logit, jnp.tensordot(self._convert_tilts(u), jnp.asarray(jump), 0)
        ).sum(1)
        return self._compute_base_intensity(jnp.asarray(jump)) * jnp.exp(log_laplace_product)
