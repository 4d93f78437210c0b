"""Every part of bnp_jax that a user calls, timed in the order that they would call it."""

import io
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC

import bnp_jax as bnp
from benchmarks.harness import Result
from benchmarks.shapes import NUM_PERIODS, Shape, convert_to_raw_input, generate_groups
from benchmarks.systems.ours import run_sampler
from benchmarks.timing import time_call
from bnp_jax.infer.running.loop import KERNELS

warnings.simplefilter("ignore", UserWarning)  # short runs use every slot, and new data has unknown words

COLD_START = """
import time
start_time = time.perf_counter()
import bnp_jax as bnp
print(time.perf_counter() - start_time)

import numpy as np
rng = np.random.default_rng(0)
points = rng.normal(5 * rng.integers(3, size=(300, 1)), size=(300, 2))
print(bnp.sample(bnp.HDP(bnp.families.Normal()), bnp.Groups(points)))
"""


def time_cold_start() -> Result:
    output, seconds = time_call(subprocess.check_output, [sys.executable, "-c", COLD_START])
    return {"import": float(output.split()[0]), "whole": seconds}


def read_data(shape: Shape, raw_input: Any) -> Any:
    if isinstance(raw_input, list):
        return bnp.Corpus.from_tokens(raw_input, times=np.arange(len(raw_input)) % NUM_PERIODS)
    if shape.model == "HDPHMM":
        return bnp.Sequences.from_frame(raw_input.drop(columns="time"), "group")
    return bnp.Groups.from_frame(raw_input, "group", time="time")


def build_model(shape: Shape, slots: int | None = None) -> Any:
    return getattr(bnp, shape.model)(getattr(bnp.families, shape.family)(), slots)


def time_sample(shape: list[Any], kernel: str, sweeps: int) -> Result:
    """Return the seconds to the first sweep, and the milliseconds per sweep, of one chain with 32 slots."""
    shape = Shape(*shape)
    data = read_data(shape, convert_to_raw_input(shape, generate_groups(shape)))
    seconds = run_sampler(build_model(shape, 32), data, sweeps, kernel=kernel).seconds
    return {"start": seconds["first_sweep"], "milliseconds": 1e3 * seconds["sampling"] / sweeps}


def time_mcmc(shape: list[Any], kernel: str, sweeps: int) -> Result:
    """Like `time_sample`, for `MCMC`. "start" is the first run's time minus the second run's."""
    shape = Shape(*shape)
    data = read_data(shape, convert_to_raw_input(shape, generate_groups(shape)))
    mcmc = MCMC(KERNELS[kernel](build_model(shape, 32)), num_warmup=sweeps // 2, num_samples=sweeps // 2)

    def run_mcmc() -> None:
        mcmc.run(jax.random.key(0), data)
        jax.block_until_ready(mcmc.get_samples())

    (_, cold_seconds), (_, warm_seconds) = time_call(run_mcmc), time_call(run_mcmc)
    return {"start": cold_seconds - warm_seconds, "milliseconds": 1e3 * warm_seconds / sweeps}


def time_stages(shape: list[Any], sweeps: int) -> Result:
    """Return the seconds of each stage of a four-chain fit. The new data has a tenth as many groups."""
    shape = Shape(*shape)
    data, read_seconds = time_call(read_data, shape, convert_to_raw_input(shape, generate_groups(shape)))
    new_shape = shape._replace(groups=max(shape.groups // 10, 1))
    new_data = read_data(new_shape, convert_to_raw_input(new_shape, generate_groups(new_shape, seed=1)))
    fit, fit_seconds = time_call(run_sampler, build_model(shape), data, sweeps, chains=4)
    seconds = {"read": read_seconds, "fit": fit_seconds, "start": fit.seconds["first_sweep"]}
    seconds["sweeps"] = fit.seconds["sampling"]
    with tempfile.TemporaryDirectory() as directory:
        seconds |= time_postprocessing(fit, new_data, Path(directory, "fit.nc"))
    return seconds | {"sizeable": int((fit.components["share"] > 0.01).sum())}


def time_postprocessing(fit: Any, new_data: Any, path: Path) -> dict[str, float]:
    """Return the seconds of each stage after sampling, including its own imports and compilation."""
    plots = [fit.plot_count, fit.plot_weights]
    plots += [getattr(fit, name) for name in ("plot_segments", "plot_shares") if hasattr(fit, name)]
    plots += [fit.plot_topics if isinstance(fit.model.family, bnp.families.Categorical) else fit.plot_density]
    stages = {
        "align": lambda: fit.posterior,
        "summary": lambda: (str(fit), fit.components, fit.group_weights, fit.labels()),
        "predict": lambda: fit.predict(new_data),
        "score": lambda: fit.score(new_data),
        "arviz": lambda: (fit.idata, fit.to_arviz()),
        "plots": lambda: [plot().figure.savefig(io.BytesIO()) for plot in plots],
        "save": lambda: fit.save(path),
        "load": lambda: bnp.load(path),
    }
    return {name: time_call(stage)[1] for name, stage in stages.items()}
