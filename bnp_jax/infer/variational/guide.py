"""A mean-field Normal guide over a NumPyro model's sites, as one unconstrained vector.

NumPyro's `AutoNormal` is the same family, but stores two arrays for every site and initialises them op by op.
One vector compiles several times faster.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array
from numpyro import handlers
from numpyro.distributions import biject_to

from bnp_jax.core import draws

T = TypeVar("T")
_INITIAL_SCALE, _NUM_PRIOR_DRAWS = 0.05, 15


class InitialGuide(NamedTuple):
    """The initial parameters and the optimizer settings of the D unconstrained coordinates."""

    guide: Array  # [2, D], the mean and the log standard deviation
    update_scale: Array  # [2, D], multiplies the optimizer's updates
    is_hyperparameter: Array  # [D], true for the sites that are frozen in the first steps


def _evaluate_model(
    model: Callable[[], T], get_unconstrained: Callable[[dict[str, Any], Any], Array]
) -> tuple[T, Array]:
    """Return the result and log density of `model`, with sites at `get_unconstrained(site, transform)`."""
    log_jacobians = []

    def substitute_site(site: dict[str, Any]) -> Array | None:
        if site["type"] != "sample" or site["value"] is not None:
            return None
        if site["fn"].support.is_discrete:
            raise ValueError(f"svi needs continuous sites, but {site['name']!r} is discrete: use sample")
        transform = biject_to(site["fn"].support)
        unconstrained = get_unconstrained(site, transform)
        constrained = transform(unconstrained)
        log_jacobians.append(transform.log_abs_det_jacobian(unconstrained, constrained).sum())
        return constrained

    with handlers.trace() as sites, handlers.substitute(substitute_fn=substitute_site):
        result = model()
    terms = [site["fn"].log_prob(site["value"]).sum() for site in sites.values() if site["type"] == "sample"]
    return result, sum(terms + log_jacobians, jnp.zeros(()))


def init_guide(
    key: Array,
    model: Callable[[], Any],
    initial_values: dict[str, Any],
    hyperparameter_names: Collection[str],
) -> InitialGuide:
    """Return a narrow guide at `initial_values`. Other sites take their mean and scale from their prior."""
    site_columns = [jnp.zeros((3, 0))]

    def init_site(site: dict[str, Any], transform: Any) -> Array:
        name, prior, scale = site["name"], site["fn"], 1.0
        if name in initial_values:
            unconstrained = transform.inv(jnp.broadcast_to(initial_values[name], prior.shape()).astype(float))
        else:
            samples = transform.inv(
                prior.sample(draws.fold_in_key(key, len(site_columns)), (_NUM_PRIOR_DRAWS,))
            )
            unconstrained = jnp.median(samples, 0)
            scale = jnp.median(jnp.abs(samples - unconstrained), 0)  # type: ignore[assignment]
        site_columns.append(
            jnp.stack(
                jnp.broadcast_arrays(unconstrained, scale, float(name in hyperparameter_names))
            ).reshape(3, -1)
        )
        return unconstrained

    _evaluate_model(model, init_site)
    mean, scale, is_hyperparameter = jnp.concatenate(site_columns, 1)
    guide = jnp.stack([mean, jnp.log(_INITIAL_SCALE * scale)])
    return InitialGuide(guide, jnp.stack([scale, jnp.ones_like(scale)]), is_hyperparameter > 0)


def sample_guide(key: Array, model: Callable[[], T], guide: Array) -> tuple[T, Array]:
    """Sample `guide` [2, D]. Return the result of `model` and log(prior / guide) at that sample."""
    noise, offset = draws.sample_normal(key, guide.shape[1:]), 0
    point = guide[0] + jnp.exp(guide[1]) * noise

    def read_site(site: dict[str, Any], transform: Any) -> Array:
        nonlocal offset
        shape = transform.inverse_shape(site["fn"].shape())
        offset += math.prod(shape)
        return point[offset - math.prod(shape) : offset].reshape(shape)

    result, log_prior = _evaluate_model(model, read_site)
    return result, log_prior + (guide[1] + noise**2 / 2 + math.log(2 * math.pi) / 2).sum()
