"""The distribution of the data given weights and components, with the assignments marginalised."""

from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from bnp_jax.core import draws
from bnp_jax.data import Data
from bnp_jax.distributions import markov
from bnp_jax.families.base import Components, Emission, LogLikelihood
from bnp_jax.families.rows import Rows, map_items, take_rows


class Likelihood(dist.Distribution):
    """A distribution over arrays with the shape and the missing entries of `data.values`."""

    support = dist.constraints.real
    pytree_data_fields = ("emission", "components", "log_weights", "rows")
    pytree_aux_fields = ("data",)
    items_are_independent: bool

    def __init__(self, data: Data, emission: Emission, components: Components, log_weights: Array) -> None:
        self.data, self.emission, self.components, self.log_weights = data, emission, components, log_weights
        self.rows = emission.build_training_rows(data)
        num_batch_axes = int(self.items_are_independent)
        super().__init__(
            data.values.shape[:num_batch_axes], data.values.shape[num_batch_axes:], validate_args=False
        )

    @abstractmethod
    def sample_labels(self, key: Array) -> Array:
        """Sample labels [N] from the weights."""

    @abstractmethod
    def _log_prob(self, log_likelihood: LogLikelihood) -> Array: ...

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        def sample_values(key: Array) -> Array:
            keys = jax.random.split(key)
            values = self.emission.simulate(keys[0], self.components, self.sample_labels(keys[1]), self.rows)
            return self.emission.decode(values).reshape(self.shape())

        samples = jax.vmap(sample_values)(jax.random.split(key, int(np.prod(sample_shape))))
        return samples.reshape(self.shape(sample_shape))

    def log_prob(self, value: Any) -> Array:
        if value.ndim > len(self.shape()):
            return jax.vmap(self.log_prob)(value)
        is_observed = self.rows.observed(jnp.arange(self.data.num_items))
        # NumPy input is standardised before it is rounded to float32.
        filled_value = np.nan_to_num(value) if isinstance(value, np.ndarray) else jnp.nan_to_num(value)
        rows: Rows = self.rows._replace(
            values=jnp.where(is_observed, self.emission.encode(filled_value), self.rows.values)
        )
        return self._log_prob(self.emission.log_likelihood(self.components, rows))

    def add_sites(self, observed: bool) -> None:
        """Add the NumPyro site "obs", and "missing" for missing values that later items depend on."""
        if observed and self.emission.memory and self.rows.incomplete_indices is not None:
            missing_indices = np.nonzero(np.isnan(self.emission.encode(self.data.values)))
            missing = numpyro.sample(
                "missing", dist.Normal().expand([len(missing_indices[0])]).to_event().mask(False)
            )
            self.rows = self.rows._replace(
                values=jnp.asarray(self.rows.values).at[missing_indices].set(missing)
            )
        numpyro.sample("obs", self, obs=self.data.values if observed else None)


class MixtureLikelihood(Likelihood):
    """Each item draws its component from its group's row of `log_weights` [G, K]."""

    items_are_independent = True

    def _get_item_log_weights(self, index: Array) -> Array:
        return take_rows(self.log_weights, take_rows(self.data.group_index, index)).T

    def sample_labels(self, key: Array) -> Array:
        return self._map_items(
            lambda index: draws.sample_categorical(key, jnp.exp(self._get_item_log_weights(index)), index[0])
        )

    def _log_prob(self, log_likelihood: LogLikelihood) -> Array:
        return self._map_items(
            lambda index: jax.nn.logsumexp(self._get_item_log_weights(index) + log_likelihood(index), 0)
        )

    def _map_items(self, function: Any) -> Array:
        return map_items(function, self.data.num_items, self.log_weights.shape[1])


class MarkovLikelihood(Likelihood):
    """Each step draws its component from the previous component's row of `log_weights` [K + 1, K].

    First steps use the last row.
    """

    items_are_independent = False

    def sample_labels(self, key: Array) -> Array:
        return markov.sample_prior_path(key, self.log_weights, self.rows.position == 0)

    def _log_prob(self, log_likelihood: LogLikelihood) -> Array:
        step_log_likelihood = map_items(
            lambda index: log_likelihood(index).T, self.data.num_items, len(self.log_weights)
        )
        return markov.compute_log_evidence(self.log_weights, step_log_likelihood, self.rows.position == 0)
