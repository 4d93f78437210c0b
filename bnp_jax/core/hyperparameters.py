"""Positive hyperparameters: a number is fixed and a NumPyro distribution is a prior."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro.distributions import Distribution, biject_to

from bnp_jax.core.slice_sampling import sample_slice_step
from bnp_jax.core.special import compute_log_rising_ratio

Hyperparameter: TypeAlias = float | Array | Distribution
Hyperparameters: TypeAlias = dict[str, Array]
LogRatio: TypeAlias = Callable[[Array, Array], Array]

# Values outside this range are rejected, and priors are truncated to it, to stay within float32's range.
MIN_HYPERPARAMETER, MAX_HYPERPARAMETER = 1e-20, 1e12


def is_learned(value: Hyperparameter) -> bool:
    """Return whether `value` is a prior and not a fixed number."""
    return isinstance(value, Distribution)


def is_traced(value: Any) -> bool:
    """Return whether `value` contains a JAX tracer, which cannot be validated."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def validate_hyperparameter(
    name: str,
    value: Any,
    *,
    allow_zero: bool = False,
    upper_bound: float = np.inf,
    shape: tuple[int, ...] = (),
) -> None:
    """Raise unless `value` is None, positive numbers or a continuous prior on them, scalar or of `shape`."""
    if value is None or is_traced(value):
        return
    if is_learned(value):
        return _validate_prior(name, value, upper_bound, shape)
    if np.shape(value) not in ((), shape) or np.asarray(value).dtype.kind not in "iuf":
        expected = f"a number or an array of {shape[0]} numbers" if shape else "a number"
        raise TypeError(f"{name} must be {expected}, a NumPyro distribution or None, got {value!r}")
    if not all(
        (MIN_HYPERPARAMETER <= x <= MAX_HYPERPARAMETER and x < upper_bound) or (allow_zero and x == 0)
        for x in np.ravel(value)
    ):
        lower_text = "0 or positive" if allow_zero else "positive"
        upper_text = (
            f"below {upper_bound:g}" if upper_bound < MAX_HYPERPARAMETER else f"{MAX_HYPERPARAMETER:g}"
        )
        raise ValueError(
            f"{name} must be {lower_text} (from {MIN_HYPERPARAMETER:g} to {upper_text}), got {value}"
        )


def validate_sigma(name: str, value: Any) -> None:
    """Raise unless the stability index `value`, or the support of its prior, is in [0, 1)."""
    validate_hyperparameter(name, value, allow_zero=True, upper_bound=1.0)


def _validate_prior(name: str, prior: Distribution, upper_bound: float, shape: tuple[int, ...]) -> None:
    label = f"the {type(prior).__name__} prior on {name}"
    if prior.batch_shape not in ((), shape) or prior.event_shape:
        batch_text = f" or a batch of {shape[0]}" if shape else ""
        raise ValueError(f"{label} must be a scalar distribution{batch_text}, but has shape {prior.shape()}")
    support_min = getattr(prior.support, "lower_bound", -np.inf)
    support_max = getattr(prior.support, "upper_bound", np.inf)
    if prior.support.is_discrete or not np.all(support_min >= 0):
        raise ValueError(f"{label} must be continuous and allow only positive values, as Gamma does")
    if np.any(support_max > upper_bound):
        raise ValueError(f"{label} must allow no values above {upper_bound:g}, as Beta does")


def sample_hyperparameters(priors: dict[str, Any]) -> dict[str, Array]:
    """Return the hyperparameter values by name, with a NumPyro site for each one that has a prior."""
    return {
        name: numpyro.sample(name, prior.to_event()) if is_learned(prior) else jnp.asarray(prior, float)
        for name, prior in priors.items()
    }


def get_initial_value(prior: Any, default: float) -> Array:
    """Return `prior` if it is a fixed value, else `default` if inside its support, else an interior point."""
    if not is_learned(prior):
        return jnp.asarray(prior, float)
    transform = biject_to(prior.support)
    is_interior = jnp.abs(transform.inv(default)) < 10  # false for NaN, and on a bound
    return jnp.broadcast_to(jnp.where(is_interior, default, transform(0.0)), prior.shape()).astype(float)


class HyperparameterState(NamedTuple):
    """Current hyperparameter values and their priors."""

    priors: dict[str, Hyperparameter]
    values: dict[str, Array]
    is_frozen: Array | bool = False  # if true, the resample methods leave `values` unchanged

    def set(self, name: str, value: Array) -> "HyperparameterState":
        """Return a copy with the hyperparameter `name` set to `value`."""
        return self._replace(values=self.values | {name: value})

    def resample(
        self, key: Array, name: str, log_ratio: LogRatio, move: Callable[..., Array] = sample_slice_step
    ) -> "HyperparameterState":
        """Update the hyperparameter `name` with one `move`, by default slice sampling. No-op if it is fixed.

        `log_ratio(old, new)` is the log likelihood at `new` minus that at `old`, or terms that sum to it;
        for a vector, one term per entry. The difference can be accurate where the log likelihood itself is
        too large for float32.
        """
        if not is_learned(self.priors[name]):
            return self
        old = self.values[name]

        def compute_log_density(step: Array) -> Array:
            new, log_prior = self._compute_shifted_value(name, step)
            terms = log_ratio(old, new)
            return jnp.where(log_prior > -jnp.inf, log_prior + (terms if old.ndim else terms.sum()), -jnp.inf)

        return self._apply_step(name, move(key, compute_log_density, old.shape))

    def resample_along(
        self,
        key: Array,
        direction: dict[str, Any],
        log_ratio: Callable[[Hyperparameters, Hyperparameters], Array],
    ) -> "HyperparameterState":
        """Update several scalars jointly as in `resample`, each by `direction[name]` times a shared step."""
        learned_rates = {name: rate for name, rate in direction.items() if is_learned(self.priors[name])}

        def compute_log_density(step: Array) -> Array:
            shifted = {
                name: self._compute_shifted_value(name, rate * step) for name, rate in learned_rates.items()
            }
            new = self.values | {name: value for name, (value, _) in shifted.items()}
            log_prior = sum(log_prior for _, log_prior in shifted.values())
            return jnp.where(log_prior > -jnp.inf, log_prior + log_ratio(self.values, new), -jnp.inf)

        hypers, step = self, sample_slice_step(key, compute_log_density) if learned_rates else 0.0
        for name, rate in learned_rates.items():
            hypers = hypers._apply_step(name, rate * step)
        return hypers

    def _compute_shifted_value(self, name: str, step: Array) -> tuple[Array, Array]:
        """Return the value shifted by `step` in unconstrained space, and its log prior in that space."""
        prior: Any = self.priors[name]
        transform = biject_to(prior.support)
        unconstrained = transform.inv(self.values[name]) + step
        new = transform(unconstrained)
        is_valid = (
            (new >= MIN_HYPERPARAMETER) & (new <= MAX_HYPERPARAMETER) & jnp.isfinite(transform.inv(new))
        )
        return new, jnp.where(
            is_valid, prior.log_prob(new) + transform.log_abs_det_jacobian(unconstrained, new), -jnp.inf
        )

    def _apply_step(self, name: str, step: Array) -> "HyperparameterState":
        return self.set(
            name,
            jnp.where(
                self.is_frozen | (step == 0), self.values[name], self._compute_shifted_value(name, step)[0]
            ),
        )

    def resample_density(
        self, key: Array, name: str, log_likelihood: Callable[[dict[str, Array]], Array]
    ) -> "HyperparameterState":
        """Update `name` as in `resample`, where `log_likelihood(values)` returns terms of small magnitude."""
        terms = log_likelihood(self.values)
        return self.resample(key, name, lambda _, new: log_likelihood(self.values | {name: new}) - terms)


def build_crp_log_ratio(
    num_tables: Array, customer_counts: Array, multiplicities: Array | float = 1.0
) -> LogRatio:
    """Return the log likelihood ratio function for the concentration of Chinese restaurant processes.

    The restaurants have `customer_counts` [R] customers, each count occurring `multiplicities` times, and
    `num_tables` tables in total.
    """
    return lambda old, new: (
        num_tables * jnp.log1p((new - old) / old)
        - (multiplicities * compute_log_rising_ratio(customer_counts, old, new)).sum()
    )
