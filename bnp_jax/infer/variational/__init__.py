"""Stochastic variational inference with a Normal guide, running sufficient statistics and minibatches."""

from bnp_jax.infer.variational.loop import OPTIMIZER, run_svi

__all__ = ["OPTIMIZER", "run_svi"]
