"""A model that NumPyro and ArviZ can replay on a Gibbs kernel's draws, which contain only the trace."""

from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from bnp_jax.blocks.sites import get_substituted_value
from bnp_jax.data import Data
from bnp_jax.models import Model


class TraceModel:
    """A proxy for `model`. Given a draw of the trace, "obs" has the log likelihood that the sweep recorded.

    The trace has no weights or components, so `model` itself would draw them from the prior.
    """

    def __init__(self, model: Model) -> None:
        self.__wrapped__ = model

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __call__(self, data: Data, observed: bool = True) -> None:
        mean_log_likelihood = get_substituted_value("mean_log_likelihood") if observed else None
        if mean_log_likelihood is None:
            self.__wrapped__(data, observed)
        else:
            likelihood = _RecordedLikelihood(mean_log_likelihood * float(data.num_items), data.values.shape)
            numpyro.sample("obs", likelihood, obs=data.values)


class _RecordedLikelihood(dist.Distribution):
    support = dist.constraints.real
    pytree_data_fields = ("log_likelihood",)

    def __init__(self, log_likelihood: Array, event_shape: tuple[int, ...]) -> None:
        self.log_likelihood = log_likelihood
        super().__init__((), event_shape, validate_args=False)

    def log_prob(self, value: Array) -> Array:
        return jnp.asarray(self.log_likelihood)
