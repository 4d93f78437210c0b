"""Bayesian nonparametric models on JAX and NumPyro."""

from bnp_jax import blocks, distributions, families, infer, recipes
from bnp_jax.data import Corpus, Groups, Sequences
from bnp_jax.distributions.multipliers import Smooth
from bnp_jax.models import HDP, HDPHMM, MNRM, TNRM
from bnp_jax.results import DependentFit, Fit, SequenceFit
from bnp_jax.sampling import load, resume, sample
from bnp_jax.variational import svi

__all__ = [
    "HDP",
    "HDPHMM",
    "MNRM",
    "TNRM",
    "Corpus",
    "DependentFit",
    "Fit",
    "Groups",
    "SequenceFit",
    "Sequences",
    "Smooth",
    "blocks",
    "distributions",
    "families",
    "infer",
    "load",
    "recipes",
    "resume",
    "sample",
    "svi",
]
