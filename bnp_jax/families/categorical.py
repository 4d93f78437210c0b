"""The categorical family for words and symbols: each component is a Dirichlet-distributed vector."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from bnp_jax.core import backend, draws
from bnp_jax.core.hyperparameters import (
    Hyperparameter,
    HyperparameterState,
    build_crp_log_ratio,
    validate_hyperparameter,
)
from bnp_jax.core.record import static_field
from bnp_jax.core.special import MIN_CONCENTRATION, compute_lgamma_difference
from bnp_jax.core.validation import validate_choice
from bnp_jax.core.xla_utils import materialize_array
from bnp_jax.data import Data
from bnp_jax.distributions import weights
from bnp_jax.distributions.tables import sample_crp_table_counts
from bnp_jax.families.base import Description, Family, LogLikelihood, validate_integers
from bnp_jax.families.conjugate import ConjugateEmission, Statistics, take_components
from bnp_jax.families.rows import Rows, compute_chunk_size, take_rows

MAX_SYMBOL = 10_000_000


class Categorical(Family):
    """Component k draws word w with probability `probs[k, w]`.

        probs[k] ~ Dirichlet(concentration * V * word_prior)

    Args:
        concentration: the mean pseudo-count of a word. Smaller values give sparser components.
        word_prior: "uniform", or "learned" under a flat Dirichlet so that common words are expected in
            every component. The default is "learned", or "uniform" if `concentration` is given.
    """

    concentration: Hyperparameter | None = None
    word_prior: Literal["learned", "uniform"] | None = static_field(default=None)

    def __post_init__(self) -> None:
        validate_hyperparameter("concentration", self.concentration)
        validate_choice("word_prior", self.word_prior, ("learned", "uniform", None))

    def priors(self) -> dict[str, Hyperparameter]:
        default = dist.LogNormal(np.log(0.1), 2.0)
        return {"concentration": default if self.concentration is None else self.concentration}

    def bind(self, data: Data) -> "CategoricalEmission":
        learns_word_prior = self.word_prior == "learned" or (
            self.word_prior is None and self.concentration is None
        )
        if data.vocabulary is not None:
            return CategoricalEmission(len(data.vocabulary), learns_word_prior)
        if data.values.shape[1] != 1:
            raise ValueError(f"Categorical needs one column of symbols, but got {data.values.shape[1]}")
        validate_integers("Categorical", data, MAX_SYMBOL)
        return CategoricalEmission(int(np.nanmax(data.values)) + 1, learns_word_prior)


def compute_pseudo_counts(hyperparameters: dict[str, Any], xp: Any = jnp) -> Any:
    """Return a component's Dirichlet parameter [V]. With `xp=np`, compute it on the host in float64."""
    word_prior = xp.exp(xp.asarray(hyperparameters["log_word_prior"], float))
    return xp.maximum(hyperparameters["concentration"] * len(word_prior) * word_prior, MIN_CONCENTRATION)


class CategoricalEmission(ConjugateEmission):
    """Components are log probabilities [K, V]."""

    num_words: int = static_field()
    learns_word_prior: bool = static_field()
    is_log_scale = True
    # Two anchor tokens are uninformative, so the clusters must separate from random initial differences.
    num_allocation_passes = 16

    def encode(self, values: Any) -> Any:
        return values.reshape(-1, 1).astype(np.int32)

    def rows(self, data: Data) -> Rows:
        if data.vocabulary is None:
            validate_integers("Categorical", data, self.num_words - 1)
        return Rows.from_data(data, np.nan_to_num(data.values).reshape(-1, 1).astype(np.int32))

    def shared(self) -> dict[str, Array]:
        return {"log_word_prior": jnp.full(self.num_words, -np.log(self.num_words), float)}

    def prior(self, values: dict[str, Array], size: int) -> Array:
        shared = self.shared()
        if self.learns_word_prior:
            log_prior = weights.sample_log_dirichlet_sites("word_prior", jnp.ones(self.num_words))
            shared["log_word_prior"] = numpyro.deterministic("log_word_prior", log_prior)
        return weights.sample_log_dirichlet_sites(
            "probs", jnp.tile(compute_pseudo_counts(values | shared), (size, 1))
        )

    def blank(self, size: int) -> Array:
        return jnp.tile(self.shared()["log_word_prior"], (size, 1))

    def log_likelihood(self, components: Array, rows: Rows) -> LogLikelihood:
        by_word = jnp.asarray(components).T
        return lambda index: (
            jnp.where(rows.observed(index), take_rows(by_word, take_rows(rows.values, index)[:, 0]), 0).T
        )

    def simulate(self, key: Array, components: Array, labels: Array, rows: Rows) -> Array:
        def sample_word(item: tuple[Array, Array]) -> Array:
            label, uniform = item
            return jnp.searchsorted(cumulative[label], uniform * cumulative[label, -1])

        cumulative = jnp.exp(components).cumsum(1)
        batch_size = compute_chunk_size(len(labels), self.num_words, 256)
        return jax.lax.map(
            sample_word, (labels, draws.sample_uniform(key, labels.shape)), batch_size=batch_size
        )[:, None]

    def compute_statistics(self, rows: Rows, index: Array, reference: Array) -> Statistics:
        """Return word counts [n, V] and their totals [n]. `add_statistics` avoids forming these arrays."""
        zeros = self.init_statistics(rows, index)
        return self.add_statistics(zeros, rows, index, jnp.arange(len(index)), reference)

    def init_statistics(self, rows: Rows, reference: Array) -> Statistics:
        return jnp.zeros((len(reference), self.num_words), jnp.int32), jnp.zeros(len(reference), jnp.int32)

    def add_statistics(
        self, statistics: Statistics, rows: Rows, index: Array, labels: Array, reference: Array
    ) -> Statistics:
        increments = rows.observed(index)[:, 0].astype(statistics[0].dtype)
        counts = statistics[0].at[labels, take_rows(rows.values, index)[:, 0]].add(increments, mode="drop")
        return counts, statistics[1].at[labels].add(increments, mode="drop")

    def sum_statistics(self, rows: Rows, labels: Array, reference: Array) -> Statistics:
        words = jnp.where(rows.observed(jnp.arange(len(labels))), rows.values, self.num_words)[:, 0]
        counts = backend.count_pairs(labels, words, len(reference), self.num_words)
        return counts, counts.sum(1, dtype=jnp.int32)

    def compute_posterior(
        self, hyperparameters: dict[str, Array], statistics: Statistics, reference: Array
    ) -> Array:
        """Return the Dirichlet parameters [K, V]."""
        return statistics[0] + compute_pseudo_counts(hyperparameters)

    def sample_posterior(self, key: Array, posterior: Array) -> Array:
        return draws.sample_log_dirichlet(key, posterior)

    def compute_point_estimate(self, posterior: Array) -> Array:
        return jnp.log(posterior / posterior.sum(1, keepdims=True))

    def build_predictor(
        self, hyperparameters: dict[str, Array], rows: Rows, reference: Array
    ) -> Callable[[Statistics, Array], Array]:
        prior = materialize_array(compute_pseudo_counts(hyperparameters))
        prior_total = prior.sum()

        def compute_log_predictive(statistics: Statistics, index: Array) -> Array:
            word = take_rows(rows.values, index)[:, 0]
            return rows.observed(index).T * jnp.log(
                (statistics[0][:, word] + prior[word]) / (statistics[1][:, None] + prior_total)
            )

        return compute_log_predictive

    def predict_selected(
        self,
        hyperparameters: dict[str, Array],
        rows: Rows,
        statistics: Statistics,
        reference: Array,
        slots: Array,
    ) -> Array:
        prior = materialize_array(compute_pseudo_counts(hyperparameters))
        words = jnp.asarray(rows.values)[:, 0]
        log_probs = materialize_array(
            jnp.log((statistics[0] + prior) / (statistics[1][:, None] + prior.sum()))
        )
        is_observed = rows.observed(jnp.arange(len(words)))[:, 0]
        return is_observed * take_rows(log_probs.ravel(), slots * self.num_words + words)

    def compute_log_marginal(
        self, hyperparameters: dict[str, Array], statistics: Statistics, reference: Array
    ) -> Array:
        return self._compute_log_predictive(hyperparameters, (0.0, 0.0), statistics)

    def compute_log_bayes_factor(
        self, hyperparameters: dict[str, Array], statistics: Statistics, reference: Array
    ) -> Array:
        # Scoring only the smaller component's words, marginally and given the larger's, avoids cancellation.
        smaller_index = jnp.argmin(statistics[1])
        conditioning = jax.tree.map(
            lambda total: jnp.stack([0 * total[0], total[1 - smaller_index]]), statistics
        )
        log_marginal, log_conditional = self._compute_log_predictive(
            hyperparameters, conditioning, take_components(statistics, smaller_index[None])
        )
        return log_marginal - log_conditional

    def _compute_log_predictive(
        self, hyperparameters: dict[str, Array], conditioning: Statistics, statistics: Statistics
    ) -> Array:
        prior = compute_pseudo_counts(hyperparameters)
        by_word = compute_lgamma_difference(prior + conditioning[0], 0.0, statistics[0].astype(float)).sum(1)
        return by_word - compute_lgamma_difference(
            prior.sum() + conditioning[1], 0.0, statistics[1].astype(float)
        )

    def update(
        self, key: Array, components: Array, hypers: HyperparameterState, rows: Rows, labels: Array
    ) -> tuple[Array, HyperparameterState]:
        keys, statistics = draws.split_key(key, 3), self.sum_statistics(rows, labels, components)
        table_counts = sample_crp_table_counts(
            keys[0], statistics[0], compute_pseudo_counts(hypers.values), len(labels)
        )
        hypers = self.update_prior(keys[1], hypers, table_counts.sum(0), statistics[1])
        return self.sample_posterior(
            keys[2], self.compute_posterior(hypers.values, statistics, components)
        ), hypers

    def update_prior(
        self, key: Array, hypers: HyperparameterState, word_table_counts: Array, component_sizes: Array
    ) -> HyperparameterState:
        """Update the concentration and word prior from `word_table_counts` [V] and `component_sizes` [K]."""
        keys = draws.split_key(key)
        compute_log_ratio = build_crp_log_ratio(word_table_counts.sum(), component_sizes)
        hypers = hypers.resample(
            keys[0],
            "concentration",
            lambda old, new: compute_log_ratio(old * self.num_words, new * self.num_words),
        )
        if self.learns_word_prior:
            hypers = hypers.set(
                "log_word_prior", draws.sample_log_dirichlet(keys[1], 1.0 + word_table_counts)
            )
        return hypers

    def coordinates(self, rows: Rows) -> None:
        return None

    def num_parameters(self, components: Array, sizes: np.ndarray) -> np.ndarray:
        return (np.exp(components) * sizes[:, None] > 1).sum(1)

    def describe(self, linear: Array) -> Description:
        return {"probs": (("word",), linear)}
