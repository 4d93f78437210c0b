"""The HDP hidden Markov model, plain (Teh et al. 2006) and sticky (Fox et al. 2011)."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bnp_jax.blocks import sticky_hdp
from bnp_jax.core.hyperparameters import (
    Hyperparameter,
    is_learned,
    sample_hyperparameters,
    validate_hyperparameter,
)
from bnp_jax.data import Data, Sequences
from bnp_jax.models.base import Model, get_concentration_prior
from bnp_jax.models.likelihood import MarkovLikelihood


class HDPHMM(Model):
    """Sequences move between shared states, and each state emits from one component.

        weights        ~ StickBreaking(gamma), truncated at max_components; also the initial distribution
        transitions[j] ~ Dirichlet(alpha * weights + kappa * (1 at j))

    Args:
        family: the distribution of a step given its state.
        max_components: the truncation.
        alpha: the concentration of each state's transition probabilities around the shared weights.
        gamma: the concentration of the shared weights. Larger values give more states.
        kappa: the extra weight on self-transitions. 0 is the non-sticky model.
        expected_duration: sets kappa's prior from the expected number of consecutive steps in a state.
            Kappa is still learned, with prior mean E[alpha] * (expected_duration - 1).
    """

    _: KW_ONLY
    alpha: Hyperparameter | None = None
    gamma: Hyperparameter | None = None
    kappa: Hyperparameter | None = None
    expected_duration: float | None = None
    data_types = (Sequences,)

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_hyperparameter("alpha", self.alpha)
        validate_hyperparameter("gamma", self.gamma)
        validate_hyperparameter("kappa", self.kappa, allow_zero=True)
        if self.expected_duration is None:
            return
        if self.kappa is not None:
            raise ValueError("give kappa or expected_duration, not both: each sets the stickiness")
        validate_hyperparameter("expected_duration", self.expected_duration)
        if is_learned(self.expected_duration) or not self.expected_duration > 1:
            raise ValueError(f"expected_duration must be a number above 1, got {self.expected_duration}")
        if not np.isfinite(self._get_mean_alpha()):
            raise ValueError(
                "expected_duration needs a prior on alpha with a finite mean: give kappa instead"
            )

    def _get_mean_alpha(self) -> Any:
        alpha: Any = get_concentration_prior(self.alpha)
        return alpha.mean if is_learned(alpha) else alpha

    def get_priors(self, data: Data) -> dict[str, Hyperparameter]:
        kappa = self.kappa
        if self.expected_duration is not None:
            kappa = dist.Gamma(2.0, 2.0 / (self._get_mean_alpha() * (self.expected_duration - 1)))
        return {
            "alpha": get_concentration_prior(self.alpha),
            # Few tables inform gamma in a chain, so its prior is the sparser one.
            "gamma": get_concentration_prior(self.gamma, is_sparse=True),
            "kappa": dist.LogNormal(np.log(30.0), 2.5) if kappa is None else kappa,
        } | self.family.priors()

    def __call__(self, data: Data, observed: bool = True) -> None:
        self.validate_data(data)
        emission, max_components = self.family.bind(data), self.get_max_components(data)
        hyperparameters = sample_hyperparameters(self.get_priors(data))

        log_weights, log_transitions = sticky_hdp(
            "", hyperparameters["alpha"], hyperparameters["gamma"], hyperparameters["kappa"], max_components
        )
        stacked_log_weights = jnp.vstack([log_transitions, log_weights])
        MarkovLikelihood(
            data, emission, emission.prior(hyperparameters, max_components), stacked_log_weights
        ).add_sites(observed)
