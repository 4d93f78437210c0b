"""Fits under JAX's context managers, which are thread-local."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bnp_jax as bnp
from bnp_jax.infer.builder import build_sampler
from bnp_jax.infer.running.executor import ChainExecutor
from bnp_jax.infer.running.threads import map_in_threads
from tests.saved.variants import build_counts, build_words

pytestmark = pytest.mark.filterwarnings(
    "error::FutureWarning", "error:Explicitly requested dtype", "ignore:up to . of the . slots"
)
POISSON_MODEL = bnp.HDP(bnp.families.Poisson(), 6)
OPTIONS = {"num_warmup": 12, "num_samples": 8, "num_chains": 2, "split_merge": False, "progress_bar": False}


def test_threads_inherit_the_callers_options():
    def read_options():
        array = jnp.zeros(1)
        return array.dtype, array.devices(), jax.config.jax_default_matmul_precision

    device = jax.devices("cpu")[-1]
    with jax.enable_x64(True), jax.default_device(device), jax.default_matmul_precision("highest"):
        assert map_in_threads(read_options, [(), ()], 2) == [(np.float64, {device}, "highest")] * 2
    assert map_in_threads(read_options, [()], 1) == [read_options()]


@pytest.mark.parametrize("tuning", ["cpu", "gpu"])
def test_a_topic_sweep_traces_without_warnings_in_float64(tuning, monkeypatch):
    monkeypatch.setenv("BNP_JAX_TUNE_FOR", tuning)
    with jax.enable_x64(True):
        sampler = build_sampler(bnp.HDP(bnp.families.Categorical(), 8), build_words(), "gibbs")
        state = jax.eval_shape(
            lambda sampler: sampler.run_sweep(sampler.init_state(jax.random.key(0), 3)), sampler
        )
    assert state.z["alpha"].dtype == np.float64


@pytest.mark.defaults
def test_sample_uses_the_default_device_and_precision(monkeypatch, compilations):
    device, used_devices, run_chunk = jax.devices("cpu")[1], set(), ChainExecutor.run_chunk

    def record_devices(*arguments):
        states, traces = run_chunk(*arguments)
        used_devices.update(*(state.sweep_count.devices() for state in states))
        return states, traces

    with monkeypatch.context() as patch, jax.default_device(device), jax.enable_x64(True):
        patch.setattr(ChainExecutor, "run_chunk", record_devices)
        fit = bnp.sample(POISSON_MODEL, build_counts(), **OPTIONS)
        sweep_programs = [name for name in compilations if "run_on_group" in name or "run_vectorised" in name]
        weights = fit.predict(fit.data)
    assert used_devices == {device}
    assert len(sweep_programs) == 3  # init_state, _run_chunk and _export_state, once each
    assert fit.trace["alpha"].dtype == np.float64
    np.testing.assert_allclose(fit.predict(fit.data), weights, atol=1e-4)
    assert fit.extend(2, progress_bar=False).run.snapshots[0].hyperparameters["alpha"].dtype == np.float32


@pytest.mark.defaults
def test_svi_uses_the_enabled_precision():
    with jax.enable_x64(True):
        fit = bnp.svi(POISSON_MODEL, build_counts(), num_steps=100, num_samples=8, progress_bar=False)
    assert fit.trace["alpha"].dtype == np.float64
    assert np.median(fit.trace["num_sizeable"]) == 2
