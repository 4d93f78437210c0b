"""The MCMC entry points: `sample`, `load` and `resume`."""

from collections.abc import Sequence

from bnp_jax.core.validation import validate_choice, validate_count
from bnp_jax.data import Data
from bnp_jax.infer.running import capacity
from bnp_jax.infer.running.loop import CHECKPOINT_SECONDS, KERNELS, run_chains
from bnp_jax.infer.running.placement import Devices
from bnp_jax.infer.running.record import MAX_CHAINS, Run, Settings
from bnp_jax.io import FilePath, open_checkpoint, read_run
from bnp_jax.models import Model
from bnp_jax.results import Fit, build_fit


def sample(
    model: Model,
    data: Data,
    *,
    seed: int = 0,
    num_warmup: int | None = None,
    num_samples: int = 500,
    num_chains: int = 4,
    kernel: str = "gibbs",
    init_components: int | Sequence[int] | None = None,
    split_merge: bool = True,
    devices: Devices = None,
    checkpoint: FilePath | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    progress_bar: bool = True,
) -> Fit:
    """Sample the posterior of `model` given `data`, on every CPU core or vmapped on a GPU.

    If the model has no `max_components`, its slots double during warm-up whenever a chain fills them, up to
    512 for a corpus and 256 otherwise. Ctrl-C after warm-up returns the draws that have finished.

    Args:
        seed: the same seed gives the same fit on the same machine, devices and library versions.
        num_warmup: sweeps to discard in each chain. By default 500, or 1,500 for a topic model on a GPU.
        num_samples: sweeps to keep in each chain.
        kernel: "gibbs", "slice" or "marginal", for `infer.BlockedGibbs`, `Slice` or `Marginal`. The last
            always runs on the CPU.
        init_components: the initial number of components, for all chains or for each. By default the
            chains are overdispersed, from 70% down to 17% of the slots.
        split_merge: whether to add exact moves that split and merge whole components, where they apply.
        devices: a list from `jax.devices()`, or a device count. Chains are distributed over them, and where
            there are more devices than chains, or several processes, devices share each chain's data.
        checkpoint: a new file to save to every `checkpoint_seconds`, on Ctrl-C or SIGTERM, and at the end.
            See `resume`.
    """
    validate_count("num_chains", num_chains, 1, MAX_CHAINS)
    validate_choice("kernel", kernel, KERNELS)
    validate_choice("split_merge", split_merge, (True, False))
    KERNELS[kernel](model).model.validate_data(data)
    max_components, max_capacity = model.get_max_components(data), capacity.get_max_capacity(model, data)
    initial_counts = capacity.resolve_init_components(
        init_components, num_chains, max_components, max_capacity or max_components
    )
    settings = Settings(
        kernel, init_components=initial_counts, max_capacity=max_capacity, split_merge=bool(split_merge)
    )
    settings = settings.replace_run_lengths(seed, num_warmup, num_samples)
    run = Run(capacity.ensure_capacity(model, data, max(initial_counts), max_capacity), data, settings)
    with open_checkpoint(checkpoint, checkpoint_seconds, run) as run_checkpoint:
        run = run_chains(
            run,
            devices=devices,
            checkpoint=run_checkpoint,
            progress_bar=progress_bar,
            use_default_warmup=num_warmup is None,
        )
    return build_fit(run)


def load(path: FilePath, *, model: Model | None = None) -> Fit:
    """Load the fit that `Fit.save`, or a checkpoint, wrote to `path`.

    Args:
        model: the model that was fitted, if the file could not store it: one with a custom family or prior.
            A model that differs from the fitted one raises an error.
    """
    run = read_run(path, model)
    if not run.num_draws:
        raise ValueError(
            f"{path} has no draws yet, as it stopped at warm-up sweep {run.num_warmup_completed:,} of "
            f"{run.settings.num_warmup:,}: finish it with bnp_jax.resume"
        )
    return build_fit(run)


def resume(
    path: FilePath,
    *,
    model: Model | None = None,
    devices: Devices = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    progress_bar: bool = True,
) -> Fit:
    """Finish the run whose checkpoint is at `path`, continuing to save there. `model` is as in `load`."""
    run = read_run(path, model)
    if run.snapshots and run.num_draws < run.settings.num_samples:
        with open_checkpoint(path, checkpoint_seconds, run) as run_checkpoint:
            run = run_chains(run, devices=devices, checkpoint=run_checkpoint, progress_bar=progress_bar)
    return build_fit(run)
