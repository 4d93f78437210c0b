"""The record of a run: the data that a fit reports from, a file stores, and sampling resumes from."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bnp_jax.core.validation import validate_count
from bnp_jax.data import Data
from bnp_jax.families.base import Emission
from bnp_jax.infer.running.draw_storage import Draw
from bnp_jax.infer.sampler import Snapshot
from bnp_jax.models import Model

MAX_SWEEPS, MAX_CHAINS = 100_000_000, 1024


@dataclass(frozen=True)
class Settings:
    """The requested settings of a run. All values must be JSON-serialisable.

    Attributes:
        kernel: "gibbs", "slice" or "marginal"; or the name of another inference method.
        init_components: each chain's initial component count.
        max_capacity: the limit to which warm-up may increase `max_components`; None if the user set it.
        pinned_defaults: for a fit from an older file, the encoded values that default arguments of the model
            had then, by class name and file key.
    """

    kernel: str
    seed: int = 0
    num_warmup: int = 0
    num_samples: int = 0
    init_components: tuple[int, ...] = ()
    max_capacity: int | None = None
    split_merge: bool = True
    pinned_defaults: dict[str, dict[str, Any]] = field(default_factory=dict, hash=False)

    def replace_run_lengths(self, seed: int, num_warmup: int | None, num_samples: int) -> "Settings":
        """Return a copy with the validated `seed`, `num_warmup` and `num_samples`.

        A `num_warmup` of None is stored as 0 until `run_chains` sets the default.
        """
        num_warmup = 0 if num_warmup is None else num_warmup
        validate_count("seed", seed, 0, 2**32 - 1)
        validate_count("num_warmup", num_warmup, 0, MAX_SWEEPS)
        validate_count("num_samples", num_samples, 1, MAX_SWEEPS)
        return replace(self, seed=int(seed), num_warmup=int(num_warmup), num_samples=int(num_samples))


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """Chains of draws, each chain with its own component indices.

    Attributes:
        model: as given, or with the `max_components` that warm-up increased it to.
        trace: each label-invariant quantity by name, [chain, draw, ...]. It has at least "num_components",
            "mean_log_likelihood" and the learned hyperparameters, or is empty during warm-up.
        draws: each chain's stored draws. The first has all its labels.
        snapshots: each chain's current state; empty if the draws did not come from a Markov chain.
        num_warmup_completed: the number of warm-up sweeps completed.
        seconds: wall time of "compile", from the call to the "first_sweep", and of all "sampling".
        reference_labels: after an update, the earlier fit's labels of the first items, whose component
            indices are preserved.
        history: after `svi`, the mean log likelihood of each step's batch.
    """

    model: Model
    data: Data
    settings: Settings
    trace: dict[str, np.ndarray] = field(default_factory=dict)
    draws: list[list[Draw]] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    num_warmup_completed: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    reference_labels: np.ndarray | None = None
    history: np.ndarray | None = None

    @cached_property
    def emission(self) -> Emission:
        return self.model.family.bind(self.data)

    @property
    def max_components(self) -> int:
        """The number of slots, K."""
        return self.model.get_max_components(self.data)

    @property
    def num_draws(self) -> int:
        """The number of draws per chain: fewer than `settings.num_samples` if the run was interrupted."""
        return self.trace["num_components"].shape[1] if self.trace else 0

    @property
    def is_truncated(self) -> bool:
        """Whether `max_components` limits the component count, so that the count is only a lower bound."""
        return bool((self.trace["num_components"] >= 0.95 * self.max_components).mean() > 0.1)
