"""The normal family for real vectors: each component is a Gaussian with a conjugate prior."""

from typing import Literal

from bnp_jax.core.record import static_field
from bnp_jax.core.validation import validate_choice
from bnp_jax.data import Data
from bnp_jax.families.base import Emission
from bnp_jax.families.diagonal import DiagonalEmission
from bnp_jax.families.regression import RegressionEmission
from bnp_jax.families.scaling import GaussianFamily


class Normal(GaussianFamily):
    """Component k draws Normal(`mean[k]`, `covariance[k]`), under a normal-inverse-Wishart prior.

    By default the prior is learned, so that components share a covariance as far as the data support it.

    Args:
        covariance: "full", or "diagonal" for independent channels, reported as `variance`.
        spread, loc, scale: see `GaussianFamily`.
    """

    covariance: Literal["full", "diagonal"] = static_field(default="full")

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice("covariance", self.covariance, ("full", "diagonal"))

    def bind(self, data: Data) -> Emission:
        if self.covariance == "diagonal":
            return DiagonalEmission(*self._build_emission_fields(data, is_diagonal=True))
        return RegressionEmission(*self._build_emission_fields(data, is_diagonal=False), lags=0)
