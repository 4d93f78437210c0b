"""The NumPyro sites that a block adds to a trace.

By default its weights are a deterministic site, computed from sample sites that are parameterised for NUTS.
Under `run_delegated` they are one sample site that a Gibbs kernel updates, and so are a likelihood's labels.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.primitives import _PYRO_STACK

from bnp_jax.core.hyperparameters import is_learned, is_traced, validate_hyperparameter

_IS_DELEGATING = ContextVar("delegating", default=False)


class BlockCall(NamedTuple):
    """The arguments of a block. Arrays are not copied, so their sites can be found by object identity."""

    kind: str
    hyperparameters: dict[str, Any]
    inputs: tuple[Any, ...] = ()  # other blocks' outputs
    layout: Any = None  # groups' times, items' groups, sequence start mask, or the prior on q
    component: Any = None


class Delegated(dist.Distribution):
    """A placeholder for values that a Gibbs kernel samples. Its log density is 0."""

    support = dist.constraints.real
    pytree_aux_fields = ("call", "dtype")

    def __init__(
        self, call: BlockCall, shape: tuple[int, ...], batch_dims: int = 0, dtype: type = float
    ) -> None:
        self.call, self.dtype = call, dtype
        super().__init__(shape[:batch_dims], shape[batch_dims:], validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.zeros(self.shape(sample_shape), self.dtype)

    def log_prob(self, value: Array) -> Array:
        return jnp.zeros(self.batch_shape)


class DelegatedLabels(Delegated):
    support = dist.constraints.nonnegative_integer


def run_delegated(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run `model` with its blocks as `Delegated` sites, for a Gibbs kernel to update."""
    token = _IS_DELEGATING.set(True)
    try:
        return model(*args, **kwargs)
    finally:
        _IS_DELEGATING.reset(token)


def scope_sites(name: str) -> AbstractContextManager[Any]:
    """Return a context that prefixes site names with `name` and a dot, unless `name` is empty."""
    if not isinstance(name, str):
        raise TypeError(f"a block's first argument is its name, got {name!r}")
    return handlers.scope(prefix=name, divider=".") if name else nullcontext()


def resolve_hyperparameter(name: str, value: Any, shape: tuple[int, ...] = (), **limits: Any) -> Any:
    """Validate `value` and return it, or sample the site `name` from it if it is a prior."""
    if value is None:
        raise TypeError(f"a block has no default for {name}: pass a number, a sampled value or a prior")
    if is_learned(value):
        validate_hyperparameter(name, value, shape=shape, **limits)
        return numpyro.sample(name, value.to_event())
    if isinstance(value, jax.Array):  # not validated: a sampled value may be outside the limits
        return value
    validate_hyperparameter(name, value, shape=np.shape(value), **limits)
    return np.asarray(value, float)


def register_output(
    name: str, call: BlockCall, shape: tuple[int, ...], sample_output: Callable[[], Array]
) -> Array:
    """Add the site `name` of `shape` and return its value, which `sample_output` computes from its sites."""
    if _IS_DELEGATING.get():
        return numpyro.sample(name, Delegated(call, shape))
    substituted = get_substituted_value(name)
    if substituted is None:
        return numpyro.deterministic(name, sample_output())
    # A Gibbs kernel's draws contain the output but not its parent sites, which then need a PRNG key.
    with nullcontext() if _is_seeded() else handlers.seed(rng_seed=0):
        sample_output()
    return numpyro.deterministic(name, substituted)


def get_substituted_value(name: str) -> Array | None:
    """Return the value substituted for `name`, or None. `Predictive` does not set deterministic sites."""
    message = {"type": "param", "name": name, "value": None}
    for handler in reversed(_PYRO_STACK):
        if isinstance(handler, handlers.scope | handlers.substitute):
            handler.process_message(message)
    return message["value"]  # type: ignore[return-value]


def _is_seeded() -> bool:
    return any(isinstance(handler, handlers.seed) for handler in _PYRO_STACK)


def is_predicting() -> bool:
    """Return whether the model runs under `Predictive`, which seeds it and masks its log probabilities."""
    return not _IS_DELEGATING.get() and _is_seeded() and numpyro.get_mask() is False


def get_plates() -> list[numpyro.plate]:
    """Return the enclosing plates, outermost first."""
    return [handler for handler in _PYRO_STACK if isinstance(handler, numpyro.plate)]


def get_conditioned_labels(
    name: str, call: BlockCall, shape: tuple[int, ...], batch_dims: int
) -> Array | None:
    """Return the labels of likelihood `name` if a Gibbs kernel has fixed them, or None to sum them out."""
    if not _IS_DELEGATING.get():
        return None
    with handlers.trace() as sites:
        labels = numpyro.sample(f"{name}_labels", DelegatedLabels(call, shape, batch_dims, int))
    return labels if all(site["is_observed"] for site in sites.values()) else None


def validate_index(name: str, index: Any, limit: int) -> Any:
    """Return `index` as integers in [0, `limit`), or raise. JAX would silently clip out-of-range indices."""
    values = index if isinstance(index, jax.Array) else np.asarray(index)
    # A 0/1 indicator is often boolean or floating-point.
    is_integral_float = (
        values.dtype.kind == "f" and not is_traced(values) and (np.asarray(values) % 1 == 0).all()
    )
    if values.dtype.kind == "b" or is_integral_float:
        values = values.astype(int) if is_traced(values) else np.asarray(values, int)
    if values.dtype.kind not in "iu":
        raise TypeError(
            f"{name} must contain integers from 0, with no missing values, got dtype {values.dtype}. "
            "pandas.factorize converts labels to such integers"
        )
    if not is_traced(values):
        host_values = np.asarray(values)
        if (is_invalid := (host_values < 0) | (host_values >= limit)).any():
            raise ValueError(
                f"{name} must be from 0 to {limit - 1}, but contains {host_values[is_invalid][0]}"
            )
    return values
