"""A fitted mixed or thinned measure: each component's share over time."""

from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

from bnp_jax.data import Data
from bnp_jax.data.timeline import Period, Timeline
from bnp_jax.distributions.multipliers import FieldPrior, OrnsteinUhlenbeck, find_neighbours
from bnp_jax.families.rows import Rows
from bnp_jax.infer.running.draw_storage import Parameters
from bnp_jax.models import DependentModel
from bnp_jax.results import heldout_weights, prediction
from bnp_jax.results.averaging import Estimate
from bnp_jax.results.fit import Fit
from bnp_jax.results.interpolation import interpolate_shares
from bnp_jax.results.selection import compute_interval_quantiles
from bnp_jax.results.set_shares import SetShares, estimate_set_shares
from bnp_jax.results.shares import build_share_table, compute_shares, validate_num_times


class DependentFit(Fit):
    """A `Fit` whose shared weights change with time."""

    model: DependentModel

    @cached_property
    def timeline(self) -> Timeline:
        """The fitted periods, and the period of each group."""
        return self.model.build_timeline(self.data)

    @property
    def weights(self) -> xr.DataArray:
        """The model's weights of each period, (time, component). `shares` describes the period's items."""
        weights = self._build_array(self._estimate.mean.weights.copy(), "time", "component")
        return weights.assign_coords(time=self.timeline.labels.rename("time")).rename("weights")

    @cached_property
    def group_weights(self) -> xr.DataArray:
        """Each group's weights, (group, component). An empty group has its period's weights."""
        estimate, layer = self._estimate, self.model.layer
        if layer == "ngg":
            return self.predict(self.data)
        counts = estimate.mean.weights[self.timeline.index]
        if layer == "dp":
            counts = self.posterior.group_counts + estimate.mean.hyperparameters["alpha"] * counts
        return self._build_group_weights(counts / counts.sum(1, keepdims=True), self.data)

    def shares(
        self, times: Any = None, *, by: Any = None, period: Period = None, probability: float = 0.9
    ) -> pd.DataFrame:
        """Return each component's share of the items in each period.

        As `Fit.shares`, with columns time, component, mean, lower and upper. Without `by` or `period` the
        periods are the model's, and `times` may be any times: those with no items are interpolated or
        forecast.
        """
        if by is not None or period is not None:
            return compute_shares(self, times, by=by, period=period, probability=probability)
        timeline, levels = self.timeline, compute_interval_quantiles(probability)
        validate_num_times(times, self.run.max_components)
        labels, ordinals = (
            (timeline.labels, timeline.ordinals) if times is None else timeline.locate_times(times)
        )
        estimate, periods = self._period_shares, np.unique(timeline.index[self.data.lengths > 0])
        parameters, grid = [draw.parameters for draw in estimate.draws], timeline.ordinals[periods]

        def sample_rows(rng: np.random.Generator, rows: np.ndarray, draws: np.ndarray) -> Any:
            nearest = np.minimum(np.searchsorted(grid, ordinals[rows]), len(grid) - 1)
            draw_shares = estimate.shares[:, periods[nearest]]
            samples = estimate.sample_population(rng, periods[nearest], draws)
            if (is_empty := grid[nearest] != ordinals[rows]).any():
                neighbours = find_neighbours(grid, ordinals[rows][is_empty], timeline.median_spacing)
                weights = self._sample_weights_at(parameters, ordinals[rows][is_empty])
                draw_shares[:, is_empty], samples[:, is_empty] = interpolate_shares(
                    rng, estimate, periods, neighbours, weights, draws
                )
            return draw_shares, samples

        return build_share_table(labels.rename("time"), estimate, sample_rows, levels)

    @cached_property
    def _period_shares(self) -> SetShares:
        return estimate_set_shares(self, self.timeline.index, len(self.timeline), self.data.lengths)

    @cached_property
    def _period_index(self) -> np.ndarray:
        return self.timeline.index

    @cached_property
    def _field_prior(self) -> FieldPrior:
        return self.model.build_field_prior(self.data)

    def _find_periods(self, ordinals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first fitted period at or after each ordinal, else the last, and whether they match."""
        index = np.minimum(np.searchsorted(self.timeline.ordinals, ordinals), len(self.timeline) - 1)
        return index, self.timeline.ordinals[index] == ordinals

    def _sample_weights_at(self, draws: list[Parameters], ordinals: np.ndarray) -> np.ndarray:
        """Return the weights [draws, times, K] at `ordinals`, sampled for those that were not fitted."""
        index, is_fitted = self._find_periods(ordinals)
        weights = np.array([draw.weights[index] for draw in draws])
        if not is_fitted.all():
            neighbours = find_neighbours(
                self.timeline.ordinals, ordinals[~is_fitted], self.timeline.median_spacing
            )
            for draw_index, draw in enumerate(draws):
                key = jax.random.key(draw_index)
                weights[draw_index, ~is_fitted] = heldout_weights.sample_weights_off_grid(
                    key, self._field_prior, draw.atoms, draw.hyperparameters, neighbours
                )
        return weights

    def _compute_base_weights(self, estimate: Estimate, parameters: Parameters, data: Data) -> np.ndarray:
        """Return the shared weights [G, K] at each group's time."""
        if data is self.data:
            return parameters.weights[self.timeline.index]
        if self.timeline.period == "all":
            return parameters.weights[np.zeros(len(data), int)]
        if data.times is None:
            raise ValueError("the fit's weights depend on time, so new data needs times")
        ordinals, inverse = np.unique(self.timeline.locate_times(data.times)[1], return_inverse=True)
        index, is_fitted = self._find_periods(ordinals)
        weights = parameters.weights[index]
        if not is_fitted.all():
            weights[~is_fitted] = self._sample_weights_at(estimate.draws, ordinals[~is_fitted]).mean(0)
        return weights[inverse]

    def _infer_weights(
        self,
        estimate: Estimate,
        parameters: Parameters,
        data: Data,
        rows: Rows,
        conditioning_items: np.ndarray,
    ) -> np.ndarray:
        key, hyperparameters = jax.random.key(0), parameters.hyperparameters
        if self.model.period == "group" and (data is not self.data or self.model.layer == "flat"):
            if (
                self.model.layer != "flat"
                or isinstance(self._field_prior, OrnsteinUhlenbeck)
                or np.ndim(self.model.q) == 2
            ):
                raise ValueError(
                    "with period='group', new groups require layer='flat' and a q that has the same prior "
                    "or value at all times"
                )

            def infer_as_new_times(log_likelihood: Any, groups: np.ndarray, base_weights: np.ndarray) -> Any:
                prior = self._field_prior.replace(shape=(self._field_prior.shape[0], len(base_weights)))
                return heldout_weights.infer_new_time_weights(
                    key, log_likelihood, groups, prior, parameters.atoms, hyperparameters
                )

            base_weights = np.tile(estimate.weights, (len(data), 1))
            return prediction.infer_weights_in_batches(
                infer_as_new_times,
                self.emission,
                parameters.components,
                data,
                rows,
                conditioning_items,
                base_weights,
            )

        base_weights = self._compute_base_weights(estimate, parameters, data)
        if self.model.layer == "flat":
            return base_weights
        if self.model.layer == "dp":
            return prediction.infer_dirichlet_weights(
                self.emission, parameters, data, rows, conditioning_items, base_weights
            )

        def infer_with_ngg_layer(log_likelihood: Any, groups: np.ndarray, base_weights: np.ndarray) -> Any:
            return heldout_weights.infer_ngg_weights(
                key, log_likelihood, groups, base_weights, hyperparameters, max_length=int(data.lengths.max())
            )

        return prediction.infer_weights_in_batches(
            infer_with_ngg_layer,
            self.emission,
            parameters.components,
            data,
            rows,
            conditioning_items,
            base_weights,
        )

    @property
    def _learns_group_weights(self) -> bool:
        return self.model.layer != "flat" or self.model.period == "group"
