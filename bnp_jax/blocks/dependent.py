"""Normalized generalised gamma measures: single, mixed and thinned. Shapes: R regions, T times, K slots."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bnp_jax.blocks.dirichlet import MAX_COMPONENTS
from bnp_jax.blocks.sites import BlockCall, register_output, resolve_hyperparameter, scope_sites
from bnp_jax.core.hyperparameters import is_learned
from bnp_jax.core.validation import validate_count
from bnp_jax.distributions.generalised_gamma import sample_log_jumps_sites
from bnp_jax.distributions.multipliers import (
    FieldPrior,
    FixedFieldPrior,
    Smooth,
    build_field_prior,
    validate_q,
)
from bnp_jax.distributions.random_measures import sample_log_masses_sites


def ngg(name: str, mass: Any, sigma: Any, size: int) -> Array:
    """Sample log weights [K] of a normalized generalised gamma process. The last slot is the remainder."""
    validate_count("size", size, 1, MAX_COMPONENTS)

    def sample_output() -> Array:
        masses = jnp.asarray(hyperparameters["mass"])[..., None]
        return jax.nn.log_softmax(
            sample_log_jumps_sites("jumps", masses, jnp.asarray(hyperparameters["sigma"]), size)
        )

    with scope_sites(name):
        hyperparameters = {"mass": resolve_hyperparameter("mass", mass), "sigma": _resolve_sigma(sigma)}
        return register_output(
            "log_weights",
            BlockCall("measure", hyperparameters, (), FixedFieldPrior(False, (1, 1), 1.0)),
            (size,),
            sample_output,
        )


def mnrm(
    name: str, mass: Any, sigma: Any, q: Any, size: int, *, num_regions: int | None = None, times: Any = None
) -> Array:
    """Sample log weights [T, K] of a mixed measure: time t multiplies the jumps of region r by `q[r, t]`.

    `q` is an [R, T] array. With `num_regions` and increasing `times` [T] it may instead be a number, a scalar
    prior or `Smooth()`, whose range is in the units of `times`. The last axis of `mass` is the region.
    """
    return _sample_dependent_measure(False, name, mass, sigma, q, size, num_regions, times)


def tnrm(
    name: str, mass: Any, sigma: Any, q: Any, size: int, *, num_regions: int | None = None, times: Any = None
) -> Array:
    """Sample log weights [T, K] of a thinned measure: time t retains an atom with probability `q[r, t]`.

    The arguments are as in `mnrm`. The site "present" is discrete.
    """
    return _sample_dependent_measure(True, name, mass, sigma, q, size, num_regions, times)


def _resolve_sigma(sigma: Any) -> Any:
    return resolve_hyperparameter("sigma", sigma, allow_zero=True, upper_bound=1.0)


def _sample_dependent_measure(
    is_thinned: bool, name: str, mass: Any, sigma: Any, q: Any, size: int, num_regions: Any, times: Any
) -> Array:
    if q is None:
        raise TypeError("a block has no default for q: pass an array, a prior or Smooth()")
    if not isinstance(q, jax.Array):
        validate_q(q, is_thinned)
    if not (is_learned(q) or isinstance(q, Smooth)) and np.ndim(q) >= 2:
        num_regions = np.shape(q)[-2] if num_regions is None else num_regions
        times = np.arange(np.shape(q)[-1]) if times is None else times
    if num_regions is None or times is None:
        raise TypeError("pass num_regions and times, unless q is a [region, time] array")
    validate_count("size", size, 1, MAX_COMPONENTS)
    validate_count("num_regions", num_regions, 1, size)
    times = np.asarray(times, float)
    if times.ndim != 1 or not len(times) or not (np.diff(times) > 0).all():
        raise ValueError(f"times must list each time once, in increasing order, got {times}")

    with scope_sites(name):
        hyperparameters = {
            "mass": resolve_hyperparameter("mass", mass, (num_regions,)),
            "sigma": _resolve_sigma(sigma),
        }
        if is_learned(mass) and not mass.batch_shape and hyperparameters["mass"].ndim:
            hyperparameters["mass"] = hyperparameters["mass"][..., None]  # its axes are plate axes
        if np.shape(hyperparameters["mass"])[-1:] not in ((), (1,), (num_regions,)):
            raise ValueError(
                f"mass has shape {np.shape(hyperparameters['mass'])}, but its last axis is the region"
            )
        if isinstance(q, Smooth):
            hyperparameters |= {
                key: resolve_hyperparameter(key, prior) for key, prior in q.get_priors().items()
            }
        return sample_random_measure(
            build_field_prior(q, is_thinned, num_regions, times - times[0]), hyperparameters, size
        )


def sample_random_measure(prior: FieldPrior, hyperparameters: dict[Any, Any], max_components: int) -> Array:
    """Sample log weights [T, K], given the `prior` on q and the `hyperparameters` of the jumps and of q."""
    arrays = {name: jnp.asarray(value, float) for name, value in hyperparameters.items()}
    field = register_output(
        "q_field", BlockCall("field", {}), prior.shape, lambda: prior.sample_sites(arrays)
    )

    def sample_output() -> Array:
        log_masses = sample_log_masses_sites(
            prior.is_thinned, arrays["mass"], arrays["sigma"], field, max_components, prior.has_anchor
        )
        return jax.nn.log_softmax(log_masses)

    return register_output(
        "log_weights",
        BlockCall("measure", hyperparameters, (field,), prior),
        (prior.shape[1], max_components),
        sample_output,
    )
