"""The estimates of a run as labelled arrays. The functions behind `Fit`'s methods read only this class."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bnp_jax.core.hyperparameters import is_learned
from bnp_jax.data import Data
from bnp_jax.data.timeline import Period
from bnp_jax.families.base import Emission
from bnp_jax.infer.running.record import Run
from bnp_jax.models import Model
from bnp_jax.results.averaging import Estimate
from bnp_jax.results.diagnosis import Diagnosis, diagnose_run
from bnp_jax.results.posterior import Posterior


@dataclass(frozen=True, eq=False, repr=False)
class FitView(ABC):
    """The base of `Fit`: an immutable, lazily computed view of a `run`."""

    run: Run

    @cached_property
    def posterior(self) -> Posterior:
        """The stored draws of every chain in this fit's numbering, and their means, as plain arrays."""
        return Posterior(self.run)

    @property
    def model(self) -> Model:
        """The model as given, or with its final `max_components` if the run increased that."""
        return self.run.model

    @property
    def data(self) -> Data:
        """The fitted data."""
        return self.run.data

    @property
    def emission(self) -> Emission:
        """The family, bound to the shape and scale of the data."""
        return self.run.emission

    @property
    def trace(self) -> dict[str, np.ndarray]:
        """Each label-invariant quantity by name, [chain, draw]."""
        return self.run.trace

    @property
    def seconds(self) -> dict[str, float]:
        """Wall time of "compile", from the call to the "first_sweep", and of all "sampling"."""
        return self.run.seconds

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """The results of the convergence checks: the table and the verdict that `print(fit)` shows."""
        return diagnose_run(self.run, self.posterior)

    @property
    def reported_chain(self) -> int:
        """The chain with the most typical number of components; ties go to the highest log likelihood."""
        return self.posterior.reported_chain

    @property
    def pooled_chains(self) -> list[int]:
        """The chains that estimates and intervals use: all of them."""
        return list(self.posterior.pooled_chains)

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """Each hyperparameter's fixed value, or its posterior mean."""
        return {
            name: np.asarray(
                self.trace[name][self.pooled_chains].mean((0, 1)) if is_learned(prior) else prior, float
            )[()]
            for name, prior in self.model.get_priors(self.data).items()
        }

    @cached_property
    def components(self) -> xr.Dataset:
        """The family's parameters in the data's units, and each component's `share` of the items.

        `recurrence` is how reliably the other chains find a component, from 0 to 1; NaN with one chain.
        """
        description = self.emission.describe(self.emission.to_linear(self._estimate.mean.components))
        variables = {
            name: self._build_array(values, "component", *dims)
            for name, (dims, values) in description.items()
        }
        for name, values in ("share", self.posterior.shares), ("recurrence", self.posterior.recurrence):
            variables[name] = self._build_array(values.copy(), "component")
        return xr.Dataset(variables)

    @property
    def weights(self) -> xr.DataArray:
        """The shared weights, (component): the expected weights of a new group."""
        return self._build_array(self._estimate.weights.copy(), "component").rename("weights")

    @cached_property
    def group_weights(self) -> xr.DataArray:
        """Each group's weights, (group, component). An empty group has the shared weights."""
        mean, counts = self._estimate.mean, self.posterior.group_counts
        counts = (
            counts + mean.hyperparameters["alpha"] * mean.weights
            if self._learns_group_weights
            else mean.weights
        )
        return self._build_group_weights(counts / counts.sum(1, keepdims=True), self.data)

    def labels(self) -> list[np.ndarray]:
        """Return one array per group: each item's majority component, or else that of a late draw."""
        return self.data.split(self.posterior.labels.copy())

    @abstractmethod
    def shares(
        self, times: Any = None, *, by: Any = None, period: Period = None, probability: float = 0.9
    ) -> pd.DataFrame:
        """Return each component's share of the items in each period, or in each set of groups."""

    @cached_property
    def _period_index(self) -> np.ndarray:
        """Each group's row index [G] in the shared weights."""
        return np.zeros(len(self.data), int)

    @property
    def _estimate(self) -> Estimate:
        return self.posterior.estimate

    @property
    def _learns_group_weights(self) -> bool:
        return "alpha" in self._estimate.mean.hyperparameters

    def _build_array(self, values: Any, *dims: str) -> xr.DataArray:
        columns = getattr(self.data, "columns", None)
        dim_labels = {"word": self.data.vocabulary, "channel": columns, "channel_2": columns}
        dim_labels["lag"] = np.arange(1, self.emission.memory + 1)
        coords = {
            dim: np.arange(size) if dim_labels.get(dim) is None else np.asarray(dim_labels[dim])
            for dim, size in zip(dims, np.shape(values), strict=True)
        }
        return xr.DataArray(values, coords, dims)

    def _build_group_weights(self, values: np.ndarray, data: Data) -> xr.DataArray:
        array = self._build_array(values, "group", "component").assign_coords(group=np.asarray(data.ids))
        array_with_times = array if data.times is None else array.assign_coords(time=("group", data.times))
        return array_with_times.rename("group_weights")


class SequenceView(FitView):
    """What the plots of a hidden Markov model read besides."""

    @property
    @abstractmethod
    def transitions(self) -> xr.DataArray:
        """The transition probabilities, (component, next_component)."""

    @abstractmethod
    def segments(self, new: Data | None = None) -> pd.DataFrame:
        """Return the runs of the best path."""
