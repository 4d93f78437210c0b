"""The interface of a family. Models and kernels use families only through `Family` and `Emission`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import jax
import numpy as np
from jax import Array

from bnp_jax.core.hyperparameters import Hyperparameter, HyperparameterState
from bnp_jax.core.record import Record
from bnp_jax.core.special import MIN_CONCENTRATION
from bnp_jax.data import Corpus, Data
from bnp_jax.families.rows import Rows

# A pytree of parameters, each with one row per component.
Components: TypeAlias = Any
# Maps item indices [n] to their log likelihood under every component, [K, n].
LogLikelihood: TypeAlias = Callable[[Array], Array]
# Variables by name, as (dimensions after "component", values).
Description: TypeAlias = dict[str, tuple[tuple[str, ...], Any]]


class Emission(Record, ABC):
    """A family bound to the shape and scale of one data set."""

    is_log_scale: ClassVar[bool] = False  # whether components are one array of logarithms

    def encode(self, values: Any) -> Any:
        """Convert `values` [N, C] from the data's units to the scale of `rows.values`."""
        return values

    def decode(self, values: Any) -> Any:
        """Convert encoded `values` to the data's units: the inverse of `encode`."""
        return values

    def rows(self, data: Data) -> Rows:
        """Validate that this emission supports `data`, and return it encoded as `Rows`."""
        return Rows.from_data(data, np.nan_to_num(self.encode(data.values)))

    def build_training_rows(self, data: Data) -> Rows:
        """Return `rows(data)` for inference, with any corrections for tied values and duplicate rows."""
        return self.rows(data)

    def compute_log_outlier_density(self, rows: Rows) -> np.ndarray:
        """Return the log density [N] below which a component is uninformative about a new item's label."""
        return np.full(len(rows.position), -np.inf)

    def check_size(self, rows: Rows, size: int) -> None:
        """Raise `ValueError` if `size` components would not fit in memory together with `rows`."""

    @abstractmethod
    def prior(self, values: dict[str, Array], size: int) -> Components:
        """Sample `size` components from NumPyro sites, given the hyperparameter `values`."""

    @abstractmethod
    def blank(self, size: int) -> Components:
        """Return `size` arbitrary valid components, to initialise a chain."""

    def shared(self) -> dict[str, Array]:
        """Return the initial values of parameters that components share, stored with the hyperparameters."""
        return {}

    @abstractmethod
    def log_likelihood(self, components: Components, rows: Rows) -> LogLikelihood:
        """Return a function from item indices [n] to their log densities [K, n] under `components`.

        Densities are in the data's units, with missing channels integrated out.
        """

    @abstractmethod
    def simulate(self, key: Array, components: Components, labels: Array, rows: Rows) -> Array:
        """Sample encoded values [N, C] from the components that `labels` [N] index."""

    @abstractmethod
    def update(
        self, key: Array, components: Components, hypers: HyperparameterState, rows: Rows, labels: Array
    ) -> tuple[Components, HyperparameterState]:
        """Apply a Gibbs update to `components` and `hypers`. Items with label K are excluded."""

    def impute(self, key: Array, components: Components, rows: Rows, labels: Array) -> Array:
        """Return `rows.values` after a Gibbs update of the missing entries, if the emission reads them."""
        return rows.values

    @property
    def memory(self) -> int:
        """The number of previous items on which an item's likelihood depends."""
        return 0

    def coordinates(self, rows: Rows) -> Array | None:
        """Return features [N, a multiple of C] for the initial clustering, or None for random labels."""
        return rows.values

    def num_parameters(self, components: Components, sizes: np.ndarray) -> np.ndarray:
        """Return each component's effective number of parameters [K], given its item count `sizes` [K]."""
        return np.full(len(sizes), sum(leaf[0].size for leaf in jax.tree.leaves(components)))

    def to_linear(self, components: Components) -> Components:
        """Convert `components` to a scale on which the average over draws is the posterior mean."""
        return np.exp(components) if self.is_log_scale else components

    def from_linear(self, linear: Components) -> Components:
        """Convert `linear` to components: the inverse of `to_linear`."""
        return np.log(np.maximum(linear, MIN_CONCENTRATION)) if self.is_log_scale else linear

    @abstractmethod
    def describe(self, linear: Components) -> Description:
        """Return the parameters in `linear` by name, in the data's units."""


class Family(Record, ABC):
    """The specification of a component distribution, independent of any data set."""

    @abstractmethod
    def priors(self) -> dict[str, Hyperparameter]:
        """Return the fixed value or prior of each hyperparameter, by name."""

    @abstractmethod
    def bind(self, data: Data) -> Emission:
        """Return the emission for `data`, with priors scaled to it."""


def validate_numeric(family_name: str, data: Data) -> None:
    """Raise `TypeError` if `data` contains words or symbols instead of numbers."""
    if data.vocabulary is not None:
        reason = "a Corpus contains words" if isinstance(data, Corpus) else "data contains symbols"
        raise TypeError(f"{family_name} needs numeric data, but {reason}: use families.Categorical()")


def validate_values(family_name: str, data: Data, is_invalid: np.ndarray, expected: str) -> None:
    """Raise `ValueError` for the first value of `data` at which `is_invalid` [N, C] is true."""
    if is_invalid.any():
        item, channel = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        location = data.locate(int(item), int(channel))
        raise ValueError(f"{family_name} needs {expected}, but {location} is {data.values[item, channel]:g}")


def validate_integers(family_name: str, data: Data, max_value: int) -> None:
    """Raise `ValueError` unless every observed value of `data` is an integer from 0 to `max_value`."""
    values = data.values
    validate_values(
        family_name,
        data,
        (values < 0) | (values > max_value) | (values % 1 > 0),
        f"integers from 0 to {max_value:,}",
    )


def compute_channel_means(values: np.ndarray) -> np.ndarray:
    """Return the means [C] of the observed `values` [N, C]; 0 for a channel with none."""
    return np.nansum(values, 0) / np.maximum((~np.isnan(values)).sum(0), 1)
