"""The result of sampling: estimates, tables, plots and predictions."""

import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from bnp_jax.data import Data
from bnp_jax.families.padding import pad_rows
from bnp_jax.families.rows import Rows
from bnp_jax.infer.running.draw_storage import Parameters
from bnp_jax.results import export, groups, partitions, plots, prediction, quantities, report, words
from bnp_jax.results.alignment import subsample_evenly
from bnp_jax.results.averaging import Estimate
from bnp_jax.results.continuation import ContinuableFit
from bnp_jax.results.shares import compute_shares
from bnp_jax.results.topic_draws import TopicDraw, restrict_vocabulary

_SCORING_DRAWS, _PREDICTION_DRAWS = 32, 16


class Fit(ContinuableFit):
    """A fitted model: a lazy, deterministic view of a `run`.

    Components are matched across draws and chains, and have one numbering everywhere, largest first.
    Estimates and intervals pool all the chains.
    """

    intervals = quantities.compute_intervals
    top_words = words.compute_top_words
    word_table = words.build_word_table
    top_groups = groups.compute_top_groups
    compare_groups = groups.compare_groups
    shares = compute_shares
    co_clustering = partitions.compute_co_clustering
    partition = partitions.select_partition
    to_arviz = export.export_to_arviz
    to_pyldavis = words.export_to_pyldavis
    plot_count = plots.plot_count
    plot_topics = plots.plot_topics
    plot_weights = plots.plot_weights
    plot_shares = plots.plot_shares
    plot_density = plots.plot_density

    @cached_property
    def idata(self) -> Any:
        """The trace in ArviZ's container: `InferenceData` before ArviZ 1.0, a `DataTree` since."""
        return export.export_trace_to_arviz(self)

    def predict(self, new: Data) -> xr.DataArray:
        """Return the weights (group, component) of the groups of `new`, averaged over posterior draws.

        If the model has no group-level weights, these are the expected shares of each group's items.
        The coordinate `num_known` counts the observed items of each row; at 0 the row is the prior mean.
        Words outside the vocabulary are dropped with a warning, and counted in `attrs["num_unknown"]`.
        """
        new = self._prepare_data(new)
        rows, predictors = self._build_prediction_inputs(new)
        conditioning_items = prediction.find_observed_items(new)

        def predict_weights(estimate: Estimate, parameters: Parameters) -> np.ndarray:
            weights = self._infer_weights(estimate, parameters, new, rows, conditioning_items)
            if self._learns_group_weights:
                return weights
            return prediction.compute_item_shares(
                self.emission, parameters.components, new, rows, conditioning_items, weights
            )

        total = np.asarray(sum(predict_weights(*predictor) for predictor in predictors))
        weights = prediction.assign_item_counts(
            self._build_group_weights(total / total.sum(1, keepdims=True), new), new
        )
        if (is_empty := weights["num_known"].values == 0).any():
            # Their mean over all the draws is known, and has no Monte Carlo error from the few used here.
            prior_means = self._infer_weights(
                self._estimate, self._estimate.mean, new, rows, conditioning_items[:0]
            )
            weights.values[is_empty] = prior_means[is_empty]
        return weights

    def score(self, new: Data, seed: int = 0) -> float:
        """Return the mean held-out log probability of an item of `new`. Perplexity is `exp(-score)`.

        Each group is split in half at random under `seed`: its weights are inferred from one half, and the
        other is scored. Words outside the vocabulary are dropped, with a warning that counts them.
        """
        new = self._prepare_data(new, is_scored=True)
        rows, items = pad_rows(self.emission.rows(new)), prediction.find_observed_items(new)
        conditioning_items, scored_items = (
            prediction.split_heldout_items(new, seed) if self._learns_group_weights else (items[:0], items)
        )
        mixtures = (
            (parameters.components, self._infer_weights(estimate, parameters, new, rows, conditioning_items))
            for estimate, parameters in self._select_scoring_draws()
        )
        return prediction.compute_mixture_score(self.emission, mixtures, new, rows, scored_items)

    __repr__ = report.format_text
    _repr_html_ = report.format_html

    def _infer_weights(
        self,
        estimate: Estimate,
        parameters: Parameters,
        data: Data,
        rows: Rows,
        conditioning_items: np.ndarray,
    ) -> np.ndarray:
        """Return each group's weights [G, K] under `parameters`, given its items in `conditioning_items`."""
        base_weights = np.tile(parameters.weights, (data.num_groups, 1))
        return (
            prediction.infer_dirichlet_weights(
                self.emission, parameters, data, rows, conditioning_items, base_weights
            )
            if self._learns_group_weights
            else base_weights
        )

    def _build_prediction_inputs(self, new: Data) -> tuple[Rows, Iterable[tuple[Estimate, Parameters]]]:
        """Return the padded rows of `new`, and single draws with their chains' estimates.

        A mean of draws is unsuitable: it treats a topic that exists in a few draws as present in all.
        """
        rows, first_parameters = pad_rows(self.emission.rows(new)), self.posterior.pooled[0].parameters
        if first_parameters.components is not None:
            return rows, self.posterior.select_predictors(_PREDICTION_DRAWS)
        rows, words = restrict_vocabulary(rows, len(first_parameters.hyperparameters["log_word_prior"]))
        return rows, ((estimate, draw.compute_parameters(words)) for estimate, draw in self._topic_draws)

    @cached_property
    def _topic_draws(self) -> list[tuple[Estimate, TopicDraw]]:
        chains = zip(self.posterior.chain_estimates, self.posterior.draws, strict=True)
        pairs = [(estimate, draw) for estimate, draws in chains for draw in draws if draw.has_all_labels]
        return [
            (estimate, TopicDraw.from_draw(draw, self.data))
            for estimate, draw in subsample_evenly(pairs, _PREDICTION_DRAWS)
        ]

    def _select_scoring_draws(self) -> list[tuple[Estimate, Parameters]]:
        return self.posterior.select_predictors(_SCORING_DRAWS)

    def _prepare_data(self, new: Data, is_scored: bool = False) -> Data:
        self.model.validate_data(new)
        original, new = new, new if new is self.data else new.like(self.data)
        if is_scored and np.isnan(new.values).all():
            raise ValueError(
                f"nothing to score: {new!r} has no observed item, or none in the fit's vocabulary"
            )
        if num_dropped := new.num_unknown - original.num_unknown:
            warnings.warn(
                f"{num_dropped:,} of the {original.num_items:,} new items are left out: "
                "the vocabulary lacks them",
                stacklevel=3,
            )
        return new
