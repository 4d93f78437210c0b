"""A fitted hidden Markov model: its states over time, their transitions and their durations."""

from functools import cached_property

import jax
import numpy as np
import pandas as pd
import xarray as xr

from bnp_jax.core.validation import validate_count
from bnp_jax.data import Data
from bnp_jax.infer.running.draw_storage import Parameters
from bnp_jax.results import decoding, plots, prediction, quantities, simulation
from bnp_jax.results.alignment import subsample_evenly
from bnp_jax.results.fit import Fit
from bnp_jax.results.selection import MAX_CELLS, validate_result_size
from bnp_jax.results.view import SequenceView

# Filtering costs N * K**2 operations a draw, so long data is decoded under fewer draws.
_MIN_DECODING_DRAWS, _MAX_DECODING_DRAWS, _DECODING_OPERATIONS = 8, 64, 1 << 29
_IMPUTATION_COST_FACTOR = 8


class SequenceFit(Fit, SequenceView):
    """A `Fit` whose components are states. Where `new` is optional, it defaults to the fitted sequences."""

    plot_segments = plots.plot_segments
    plot_transitions = plots.plot_transitions

    @property
    def weights(self) -> xr.DataArray:
        """Each state's share of all steps, (component)."""
        return super().weights

    @cached_property
    def group_weights(self) -> xr.DataArray:
        """Each state's share of each sequence's steps, (group, component)."""
        return self._normalise_counts(self.posterior.group_counts, self.data)

    @property
    def initial(self) -> xr.DataArray:
        """The distribution of the first state, (component): the model's shared weights."""
        return self._build_array(self._estimate.mean.weights[0].copy(), "component").rename("initial")

    @property
    def transitions(self) -> xr.DataArray:
        """The transition probabilities, (component, next_component)."""
        matrix = np.exp(self._estimate.mean.log_transitions[:-1])
        return self._build_array(matrix, "component", "next_component").rename("transitions")

    @property
    def durations(self) -> xr.DataArray:
        """The expected number of steps in a visit to each state, (component): a median over sampled paths."""
        return self._build_array(self._median_durations.copy(), "component").rename("durations")

    def state_probabilities(self, new: Data | None = None) -> list[xr.DataArray]:
        """Return one array (step, component) per sequence, averaged over posterior draws."""
        data = self._get_sequences(new)
        return [
            self._build_array(part, "step", "component")
            for part in data.split(self._compute_probabilities(data))
        ]

    def best_path(self, new: Data | None = None) -> list[np.ndarray]:
        """Return one array per sequence: each step's most probable state under `state_probabilities`."""
        data = self._get_sequences(new)
        return data.split(self._compute_probabilities(data).argmax(1).astype(np.int32))

    def segments(self, new: Data | None = None) -> pd.DataFrame:
        """Return the runs of the best path: sequence, start, stop (exclusive), length and component."""
        data = self._get_sequences(new)
        path, sequence = np.concatenate(self.best_path(new)), data.group_index
        first_steps = np.flatnonzero((np.diff(path, prepend=-1) != 0) | (np.diff(sequence, prepend=-1) != 0))
        start = first_steps - data.offsets[sequence[first_steps]]
        length = np.diff(first_steps, append=len(path))
        columns = {"start": start, "stop": start + length, "length": length, "component": path[first_steps]}
        return pd.DataFrame({"sequence": data.ids[sequence[first_steps]]} | columns)

    def predict(self, new: Data) -> xr.DataArray:
        """Return each state's expected share of each sequence of `new`, (group, component)."""
        data = self._get_sequences(new)
        counts = np.array([part.sum(0, float) for part in data.split(self._compute_probabilities(data))])
        return prediction.assign_item_counts(self._normalise_counts(counts, data), data)

    def score(self, new: Data, seed: int = 0) -> float:
        """Return the mean held-out log probability of a step of `new`, given the steps before it.

        Missing steps are not counted; nor, with lags, are steps with a gap in them or in their lags.
        The result is deterministic, so `seed` has no effect.
        """
        return decoding.compute_sequential_score(
            self.emission,
            [draw for _, draw in self._select_scoring_draws()],
            self._prepare_data(new, is_scored=True),
        )

    def forecast(
        self, steps: int, new: Data | None = None, *, num_draws: int = 200, seed: int = 0
    ) -> xr.Dataset:
        """Forecast the next `steps` steps of each sequence.

        Returns:
            `probabilities` (sequence, step, component) of the states, and simulated paths: `states`
            (draw, sequence, step) and `obs` (draw, sequence, step, channel). Step 1 is the first new one.
        """
        data = self._get_sequences(new)
        validate_count("num_draws", num_draws, 1, MAX_CELLS)
        validate_count("steps", steps, 1, MAX_CELLS)
        max_components, num_channels = len(self.weights), data.values.shape[1]
        path_cells = (self.emission.memory + int(steps)) * (num_channels + 1) + max_components
        num_cells = data.num_groups * (int(num_draws) * path_cells + int(steps) * max_components)
        validate_result_size("the forecast", num_cells, f"lower num_draws={num_draws:,} or steps={steps:,}")

        draws = subsample_evenly(self._decoding_parameters, num_draws)
        bounds = simulation.compute_forecast_bounds(self.emission, self.data, data, steps)
        keys, shape = jax.random.split(jax.random.key(seed), len(draws)), (-(-num_draws // len(draws)), steps)
        probabilities, states, values = np.zeros((data.num_groups, steps, max_components)), [], []
        for key, draw in zip(keys, draws, strict=True):
            forecast = simulation.sample_forecast(key, self.emission, draw, data, shape, bounds)
            probabilities += forecast.probabilities / len(draws)
            states.append(forecast.states)
            values.append(forecast.values)
        # Shuffled, so that dropping the excess paths, or taking the first few, favours no chain.
        path_indices = np.random.default_rng(seed).permutation(len(draws) * shape[0])[:num_draws]
        obs = np.concatenate(values)[path_indices]
        obs = obs if self.data.vocabulary is None else np.asarray(self.data.vocabulary)[obs]
        variables = {
            "probabilities": self._build_array(probabilities, "sequence", "step", "component"),
            "states": self._build_array(np.concatenate(states)[path_indices], "draw", "sequence", "step"),
            "obs": self._build_array(obs, "draw", "sequence", "step", "channel"),
        }
        return xr.Dataset(variables).assign_coords(
            sequence=np.asarray(data.ids), step=np.arange(1, steps + 1)
        )

    def _get_sequences(self, new: Data | None) -> Data:
        data = self.data if new is None else self._prepare_data(new)
        if data.num_items == 0:
            raise ValueError(f"no data: {data!r} has no steps")
        return data

    @cached_property
    def _median_durations(self) -> np.ndarray:
        return quantities.compute_quantiles(self, "durations", np.arange(len(self.weights)), [0.5])[0]

    @cached_property
    def _decoding_parameters(self) -> list[Parameters]:
        """The draws that decoding and forecasts average over, without their empty slots."""
        cost = self.data.num_items * len(self.weights) ** 2
        if self.emission.memory and np.isnan(self.data.values).any():
            cost *= _IMPUTATION_COST_FACTOR
        num_draws = int(np.clip(_DECODING_OPERATIONS // cost, _MIN_DECODING_DRAWS, _MAX_DECODING_DRAWS))
        return [
            decoding.restrict_to_occupied(draw) for draw in subsample_evenly(self.posterior.pooled, num_draws)
        ]

    def _compute_probabilities(self, data: Data) -> np.ndarray:
        return decoding.compute_state_probabilities(self.emission, self._decoding_parameters, data)

    def _normalise_counts(self, counts: np.ndarray, data: Data) -> xr.DataArray:
        counts = np.where(data.lengths[:, None] > 0, counts, self._estimate.weights)
        return self._build_group_weights(counts / counts.sum(1, keepdims=True), data)
