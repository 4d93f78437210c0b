"""The built-in models, each of which is callable as a NumPyro model."""

from bnp_jax.models.base import Model
from bnp_jax.models.dependent import MNRM, TNRM, DependentModel
from bnp_jax.models.hdp import HDP
from bnp_jax.models.hdphmm import HDPHMM

__all__ = ["HDP", "HDPHMM", "MNRM", "TNRM", "DependentModel", "Model"]
