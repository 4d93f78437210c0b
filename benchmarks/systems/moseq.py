"""jax-moseq's sticky HDP-HMM. Its emissions are always autoregressive, here with one lag."""

import jax
import numpy as np
from jax_moseq.models import arhmm
from jax_moseq.utils import convert_data_precision

from benchmarks.datasets import Ragged, pad_sequences
from benchmarks.harness import Result
from benchmarks.timing import measure_median_milliseconds, time_call


def _prepare_data(train: Ragged, x64: bool) -> dict:
    """Standardise and pad `train`, because jax-moseq's priors have a fixed scale."""
    jax.config.update("jax_enable_x64", x64)
    pooled = np.concatenate(train)
    values, mask = pad_sequences(
        [(sequence - pooled.mean(axis=0)) / pooled.std(axis=0) for sequence in train]
    )
    return jax.device_put(convert_data_precision({"x": values, "mask": mask.astype(float)}))


def _init_model(data: dict, slots: int, kappa: float, seed: int) -> dict:
    """Build a model. On mocap6, `S_0_scale=1` was best of 0.01, 0.1, 0.3, 1 and 3; 0.01 uses all slots."""
    transitions = {"num_states": slots, "alpha": 5.7, "gamma": 1e3, "kappa": kappa}
    emissions = {"latent_dim": data["x"].shape[-1], "nlags": 1, "S_0_scale": 1.0, "K_0_scale": 10.0}
    return arhmm.init_model(data, seed=seed, trans_hypparams=transitions, ar_hypparams=emissions)


def _run_sweeps(data: dict, model: dict, sweeps: int = 1) -> dict:
    for _ in range(sweeps):
        model.update(arhmm.resample_model(data, **model))
    return jax.block_until_ready(model)


def time_hmm_sweep(train: Ragged, family: str, slots: int, repeats: int, x64: bool) -> Result:
    data = _prepare_data(train, x64)
    model = _init_model(data, slots, kappa=100.0, seed=0)
    milliseconds = measure_median_milliseconds(lambda: _run_sweeps(data, model), repeats)
    is_finite = all(np.isfinite(array).all() for array in model["params"].values())
    return {"milliseconds": milliseconds, "finite": is_finite}


def fit_hmms(train: Ragged, slots: int, sweeps: int, seeds: int, kappas: list[float]) -> Result:
    """Fit once for each kappa and seed. Each path omits its sequence's first step."""
    data, fits = _prepare_data(train, x64=True), []
    for kappa in kappas:
        for seed in range(seeds):
            model, seconds = time_call(_run_sweeps, data, _init_model(data, slots, kappa, seed), sweeps)
            padded = np.asarray(arhmm.stateseq_mode(**data, **model["params"]))
            paths = [path[: len(sequence) - 1] for path, sequence in zip(padded, train, strict=True)]
            fits.append({"setting": f"kappa {kappa:g}", "paths": paths, "score": None, "seconds": seconds})
    return {"fits": fits}
