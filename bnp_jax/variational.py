"""The variational entry point: `svi`."""

import warnings

import optax

from bnp_jax.core.validation import validate_count
from bnp_jax.data import Data
from bnp_jax.infer.running.record import MAX_SWEEPS, Settings
from bnp_jax.infer.variational import OPTIMIZER, run_svi
from bnp_jax.models import Model
from bnp_jax.models.base import validate_model
from bnp_jax.results import Fit, build_fit


def svi(
    model: Model,
    data: Data,
    *,
    seed: int = 0,
    num_steps: int = 500,
    batch_size: int = 8192,
    optimizer: optax.GradientTransformation = OPTIMIZER,
    num_samples: int = 50,
    progress_bar: bool = True,
) -> Fit:
    """Approximate the posterior of `model` given `data`, by stochastic variational inference.

    Args:
        seed: the same seed gives the same fit on the same machine and library versions.
        num_steps: the number of optimisation steps, each on one batch.
        batch_size: the approximate number of items per batch. Groups with their own weights are not split.
        optimizer: updates the Normal guide. Its updates decay to zero over the last 40% of the steps.
        num_samples: the number of draws from the guide to store in the fit.
    """
    validate_model(model)
    validate_count("num_steps", num_steps, 1, MAX_SWEEPS)
    validate_count("batch_size", batch_size, 1, 2**31 - 1)
    validate_count("num_samples", num_samples, 1, 10_000)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"optimizer must be an optax.GradientTransformation, such as optax.adam(0.05); got {optimizer!r}"
        )
    settings = Settings("svi").replace_run_lengths(seed, num_steps, num_samples)
    run = run_svi(model, data, settings, int(batch_size), optimizer, progress_bar)
    if run.is_truncated:
        warnings.warn(
            f"up to {run.trace['num_components'].max()} of the {run.max_components} slots are in use: "
            "raise num_steps to let more of them merge, or max_components if the data supports that many",
            stacklevel=2,
        )
    return build_fit(run)
