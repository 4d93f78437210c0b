"""The fit classes, which summarise the posterior draws of a run."""

from bnp_jax.infer.running.record import Run
from bnp_jax.models import HDPHMM, DependentModel
from bnp_jax.results.dependent_fit import DependentFit
from bnp_jax.results.fit import Fit
from bnp_jax.results.sequence_fit import SequenceFit

__all__ = ["DependentFit", "Fit", "SequenceFit", "build_fit"]


def build_fit(run: Run) -> Fit:
    """Return `run` wrapped in the `Fit` class for its model."""
    if isinstance(run.model, HDPHMM):
        return SequenceFit(run)
    return DependentFit(run) if isinstance(run.model, DependentModel) else Fit(run)
