"""The autoregressive family: each component is a linear regression of a step on the previous steps."""

from bnp_jax.core.record import static_field
from bnp_jax.core.validation import validate_count
from bnp_jax.data import Data, Sequences
from bnp_jax.families.regression import RegressionEmission
from bnp_jax.families.scaling import GaussianFamily

MAX_LAGS = 100
_MAX_INITIAL_VARIANCE = 0.1  # the lags explain most of a channel's variance


class AutoRegressive(GaussianFamily):
    """Component k draws step t from

        Normal(intercept[k] + sum over l of coefficients[k, l] @ x[t - l], covariance[k])

    under a conjugate prior centred on a random walk. A sequence's first `lags` steps are
    Normal(loc, scale) in every state.

    Args:
        lags: the number of previous steps used as regressors.
        spread, loc, scale: see `GaussianFamily`.
    """

    lags: int = static_field(default=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_count("lags", self.lags, 1, MAX_LAGS)

    def _estimate_initial_variance(self, num_channels: int) -> float:
        return min(super()._estimate_initial_variance(num_channels), _MAX_INITIAL_VARIANCE)

    def bind(self, data: Data) -> RegressionEmission:
        if not isinstance(data, Sequences):
            raise TypeError(f"AutoRegressive needs the ordered steps of Sequences, got {type(data).__name__}")
        if data.lengths.max() <= self.lags:
            raise ValueError(
                f"lags={self.lags} needs a longer sequence; the longest has {data.lengths.max()}"
            )
        return RegressionEmission(*self._build_emission_fields(data, is_diagonal=False), lags=self.lags)
