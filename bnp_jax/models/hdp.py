"""The hierarchical Dirichlet process mixture (Teh, Jordan, Beal and Blei 2006)."""

from dataclasses import KW_ONLY

import numpyro

from bnp_jax.blocks import group_weights, stick_breaking
from bnp_jax.core.hyperparameters import Hyperparameter, sample_hyperparameters, validate_hyperparameter
from bnp_jax.data import Data
from bnp_jax.models.base import Model, get_concentration_prior
from bnp_jax.models.likelihood import MixtureLikelihood


class HDP(Model):
    """Groups share components, and each mixes them in its own proportions.

        weights          ~ StickBreaking(gamma), truncated at max_components
        group_weights[g] ~ Dirichlet(alpha * weights)
        item of group g  ~ sum over k of group_weights[g, k] * family(component k)

    One group is a plain Dirichlet process mixture: it uses `weights` directly, and has no alpha.

    Args:
        family: the distribution of an item given its component.
        max_components: the truncation.
        alpha: the concentration of the group weights around the shared weights.
        gamma: the concentration of the shared weights. Larger values give more components.
    """

    _: KW_ONLY
    alpha: Hyperparameter | None = None
    gamma: Hyperparameter | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_hyperparameter("alpha", self.alpha)
        validate_hyperparameter("gamma", self.gamma)

    def get_priors(self, data: Data) -> dict[str, Hyperparameter]:
        group_priors = {"alpha": get_concentration_prior(self.alpha)} if data.num_groups > 1 else {}
        # With one group the likelihood barely penalises many overlapping components, so use a sparser prior.
        gamma = get_concentration_prior(self.gamma, is_sparse=not group_priors)
        return group_priors | {"gamma": gamma} | self.family.priors()

    def __call__(self, data: Data, observed: bool = True) -> None:
        self.validate_data(data)
        emission, max_components = self.family.bind(data), self.get_max_components(data)
        hyperparameters = sample_hyperparameters(self.get_priors(data))

        log_weights = stick_breaking("", hyperparameters["gamma"], max_components)
        if "alpha" in hyperparameters:
            log_group_weights = group_weights("", log_weights, hyperparameters["alpha"], data.num_groups)
        else:
            log_group_weights = numpyro.deterministic("log_group_weights", log_weights[None])
        MixtureLikelihood(
            data, emission, emission.prior(hyperparameters, max_components), log_group_weights
        ).add_sites(observed)
