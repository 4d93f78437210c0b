"""Inference: array-level steps, the kernels built from them, and the loop that runs chains."""

from bnp_jax.infer.composition.assignments import Assignments
from bnp_jax.infer.composition.composite import GibbsWithNUTS
from bnp_jax.infer.kernels import BlockedGibbs, Marginal, Slice

__all__ = ["Assignments", "BlockedGibbs", "GibbsWithNUTS", "Marginal", "Slice"]
