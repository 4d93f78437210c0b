"""Mixed and thinned normalized random measures (Chen, Rao, Buntine and Teh 2013)."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal

import numpy as np
import numpyro
import numpyro.distributions as dist

from bnp_jax.blocks import group_weights
from bnp_jax.blocks.dependent import sample_random_measure
from bnp_jax.core.hyperparameters import (
    Hyperparameter,
    is_learned,
    sample_hyperparameters,
    validate_hyperparameter,
    validate_sigma,
)
from bnp_jax.core.record import static_field
from bnp_jax.core.validation import validate_choice, validate_count
from bnp_jax.data import Data
from bnp_jax.data.stamps import build_timeline
from bnp_jax.data.timeline import Period, Timeline, validate_period
from bnp_jax.distributions.multipliers import FieldPrior, Smooth, build_field_prior, validate_q
from bnp_jax.models.base import MAX_COMPONENTS, Model, get_concentration_prior
from bnp_jax.models.likelihood import MixtureLikelihood

# Mixed components need separate regions to vary separately over time. Thinned ones have their own thinning
# patterns, and concentrate in the few regions of high q, where with few slots they would use the remainders.
_SLOTS_PER_REGION, _THINNED_SLOTS_PER_REGION = 4, 16


class DependentModel(Model):
    """Weights that change with time, built from the generalised gamma measures of several regions.

    Args:
        family: the distribution of an item given its component.
        max_components: the truncation, over all regions together.
        num_regions: by default the rows of `q` or the length of `mass`, else a quarter of the slots, or
            for a `TNRM` with thinned remainders a sixteenth.
        mass: larger values give a region more components. One number or scalar prior is shared by all the
            regions; an array, or a prior with a batch shape, gives each its own.
        sigma: from 0, the Dirichlet process, to below 1. Larger values give more small components.
        q: a number or [region, time] array, a scalar prior for independent entries, or `Smooth()`.
        layer: the prior on a group's weights given its time's. "dp" is a Dirichlet process of
            concentration `alpha`, "ngg" an NGG of mass `alpha` and index `group_sigma`, and "flat" uses the
            time's weights directly.
        period: how `data.times` are binned. A width; "day", "week", "month", "quarter", "year", "decade" or
            a pandas frequency such as "5Y"; "distinct" to keep each distinct time; None for the same, but
            with time stamps merged under `Smooth()`; "group" to make each group its own time; "all" for one.
    """

    _: KW_ONLY
    num_regions: int | None = static_field(default=None)
    mass: Any = None
    sigma: Hyperparameter | None = None
    q: Any = None
    alpha: Hyperparameter | None = None
    group_sigma: Hyperparameter | None = None
    layer: Literal["dp", "ngg", "flat"] = static_field(default="dp")
    period: Period = static_field(default=None)
    is_thinned: ClassVar[bool]

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("mass", "q"):
            if isinstance(vars(self)[name], list | tuple):
                vars(self)[name] = np.asarray(vars(self)[name])
        if self.num_regions is not None:
            validate_count("num_regions", self.num_regions, 1, self.max_components or MAX_COMPONENTS)
        validate_q(self.q, self.is_thinned)
        validate_hyperparameter(
            "mass", self.mass, shape=(num_regions,) if (num_regions := self._infer_num_regions()) else ()
        )
        validate_sigma("sigma", self.sigma)
        validate_hyperparameter("alpha", self.alpha)
        validate_sigma("group_sigma", self.group_sigma)
        validate_choice("layer", self.layer, ("dp", "ngg", "flat"))
        validate_period(self.period)
        if self.group_sigma is not None and self.layer != "ngg":
            raise ValueError(f"group_sigma requires layer='ngg', got layer={self.layer!r}")
        if self.alpha is not None and self.layer == "flat":
            raise ValueError("layer='flat' has no alpha: omit alpha, or use layer='dp' or 'ngg'")

    def _infer_num_regions(self) -> int | None:
        """Return `num_regions`, or the number implied by the shape of `q` or `mass`, or None."""
        shapes = [x.shape() if is_learned(x) else np.shape(x) for x in (self.q, self.mass)]
        return self.num_regions or next((shape[0] for shape in shapes if shape), None)

    def build_timeline(self, data: Data) -> Timeline:
        """Return the periods that have their own weights, and each group's period."""
        is_smooth = isinstance(self._get_q(), Smooth)
        return build_timeline(data, self.period) if is_smooth else Timeline.from_data(data, self.period)

    def _get_q(self) -> Any:
        if self.q is not None:
            return self.q
        # Groups are unordered, so they get the independent priors of the paper.
        return (
            (dist.Beta(0.5, 0.5) if self.is_thinned else dist.Gamma(0.1, 0.1))
            if self.period == "group"
            else Smooth()
        )

    def build_field_prior(self, data: Data) -> FieldPrior:
        """Return the prior on q for the regions and the periods of `data`."""
        timeline, max_components = self.build_timeline(data), self.get_max_components(data)
        thins_remainders = isinstance(self, TNRM) and self.remainders == "thinned"
        slots_per_region = _THINNED_SLOTS_PER_REGION if thins_remainders else _SLOTS_PER_REGION
        num_regions = self._infer_num_regions() or max(max_components // slots_per_region, 1)
        if num_regions > max_components:
            raise ValueError(
                f"{num_regions} regions need at least as many slots: "
                f"raise max_components from {max_components}"
            )
        times = (timeline.ordinals - timeline.ordinals[0]) / timeline.median_spacing
        return build_field_prior(self._get_q(), self.is_thinned, num_regions, times, thins_remainders)

    def get_priors(self, data: Data) -> dict[str, Hyperparameter]:
        priors = {} if self.layer == "flat" else {"alpha": get_concentration_prior(self.alpha)}
        if self.layer == "ngg":
            priors["group_sigma"] = dist.Beta(1.0, 4.0) if self.group_sigma is None else self.group_sigma
        priors["mass"] = dist.Gamma(1.0, 0.1) if self.mass is None else self.mass
        priors["sigma"] = dist.Beta(1.0, 4.0) if self.sigma is None else self.sigma
        return (
            priors
            | (self._get_q().get_priors() if isinstance(self._get_q(), Smooth) else {})
            | self.family.priors()
        )

    def __call__(self, data: Data, observed: bool = True) -> None:
        self.validate_data(data)
        emission, max_components = self.family.bind(data), self.get_max_components(data)
        hyperparameters = sample_hyperparameters(self.get_priors(data))

        prior, time_index = self.build_field_prior(data), self.build_timeline(data).index
        measure_hyperparameters = {
            name: hyperparameters[name]
            for name in ("mass", "sigma", "q_range", "q_scale")
            if name in hyperparameters
        }
        log_weights = sample_random_measure(prior, measure_hyperparameters, max_components)
        if self.layer == "flat":
            log_group_weights = numpyro.deterministic("log_group_weights", log_weights[time_index])
        else:
            log_group_weights = group_weights(
                "",
                log_weights,
                hyperparameters["alpha"],
                time=time_index,
                sigma=hyperparameters.get("group_sigma"),
            )
        MixtureLikelihood(
            data, emission, emission.prior(hyperparameters, max_components), log_group_weights
        ).add_sites(observed)


class MNRM(DependentModel):
    """Mixed: time t multiplies the jump of an atom of region r by `q[r, t]`. See `DependentModel`."""

    is_thinned = False


class TNRM(DependentModel):
    """Thinned: time t keeps an atom of region r with probability `q[r, t]`. See `DependentModel`.

    Args:
        remainders: how the finite model treats the slot that represents a region's later atoms. It is
            "thinned" like an atom, or "scaled" by q, the mean of many atoms. An array `q` always scales it.
    """

    _: KW_ONLY
    remainders: Literal["thinned", "scaled"] = static_field(default="thinned")
    is_thinned = True

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice("remainders", self.remainders, ("thinned", "scaled"))
