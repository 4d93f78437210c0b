"""Building blocks for custom NumPyro models: priors on log weights, and likelihoods that use them."""

from bnp_jax.blocks.dependent import mnrm, ngg, tnrm
from bnp_jax.blocks.dirichlet import group_weights, hdp, stick_breaking, sticky_hdp, transitions
from bnp_jax.blocks.likelihoods import hmm, mixture

__all__ = [
    "group_weights",
    "hdp",
    "hmm",
    "mixture",
    "mnrm",
    "ngg",
    "stick_breaking",
    "sticky_hdp",
    "tnrm",
    "transitions",
]
