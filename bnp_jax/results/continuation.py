"""Saving a fit's run, extending it, and updating it with more data."""

import dataclasses
from typing import Self

from bnp_jax.core.validation import validate_count
from bnp_jax.data import Data
from bnp_jax.infer.running.loop import CHECKPOINT_SECONDS, run_chains
from bnp_jax.infer.running.placement import Devices
from bnp_jax.infer.running.record import MAX_SWEEPS
from bnp_jax.infer.running.update import build_updated_run
from bnp_jax.io import FilePath, open_checkpoint, write_run
from bnp_jax.results.view import FitView


class ContinuableFit(FitView):
    """The methods that read the chain states. A fit is immutable: `extend` and `update` return new ones."""

    def save(self, path: FilePath) -> None:
        """Write the model, the data, the draws and the chains' states to one netCDF file, for `load`."""
        write_run(path, self.run)

    def extend(
        self,
        num_samples: int = 500,
        *,
        devices: Devices = None,
        checkpoint: FilePath | None = None,
        checkpoint_seconds: float = CHECKPOINT_SECONDS,
        progress_bar: bool = True,
    ) -> Self:
        """Return this fit with `num_samples` more draws in each chain, as in an uninterrupted run.

        `checkpoint` must be a new path, or a file that contains this fit.
        """
        self._validate_has_chains("extend")
        validate_count("num_samples", num_samples, 1, MAX_SWEEPS)
        settings = dataclasses.replace(self.run.settings, num_samples=self.run.num_draws + int(num_samples))
        run = dataclasses.replace(self.run, settings=settings)
        with open_checkpoint(checkpoint, checkpoint_seconds, run) as active_checkpoint:
            return type(self)(
                run_chains(run, devices=devices, checkpoint=active_checkpoint, progress_bar=progress_bar)
            )

    def update(
        self,
        more: Data,
        *,
        seed: int = 0,
        num_warmup: int | None = None,
        num_samples: int = 500,
        devices: Devices = None,
        checkpoint: FilePath | None = None,
        checkpoint_seconds: float = CHECKPOINT_SECONDS,
        progress_bar: bool = True,
    ) -> Self:
        """Return a fit to this fit's data and `more`, joined by id. `more` may add new words and periods.

        The chains start from their last states and sample the posterior given all the data. Components keep
        their indices, and new ones take indices that no item had. The arguments are as in `sample`.
        """
        self._validate_has_chains("update")
        settings = self.run.settings.replace_run_lengths(seed, num_warmup, num_samples)
        run, initial_values = build_updated_run(self.run, more, settings, self.posterior.labels)
        with open_checkpoint(checkpoint, checkpoint_seconds, run) as active_checkpoint:
            run = run_chains(
                run,
                initial_values=initial_values,
                devices=devices,
                checkpoint=active_checkpoint,
                progress_bar=progress_bar,
                use_default_warmup=num_warmup is None,
            )
        return type(self)(run)

    def _validate_has_chains(self, method_name: str) -> None:
        if not self.run.snapshots:
            raise ValueError(
                f"{method_name} needs Markov chains, but this fit came from {self.run.settings.kernel}"
            )
