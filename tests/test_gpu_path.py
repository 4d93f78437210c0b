"""How the GPU's path is selected, and what a fit on it guarantees. Without a GPU it runs on the CPU."""

import jax
import numpy as np
import pytest
from numpyro.infer import MCMC

import bnp_jax as bnp
from bnp_jax.assignments.tokens.collapsed import CollapsedTokenSampler
from bnp_jax.assignments.tokens.parallel import ParallelTokenSampler
from bnp_jax.core import targets
from bnp_jax.infer.running.executor import ChainExecutor
from tests import planted
from tests.test_sampling import assert_counts_match_labels

pytestmark = [pytest.mark.gpu_path, pytest.mark.filterwarnings("ignore:up to .* slots are in use")]
CORPUS = planted.generate_dated_topics(0, num_periods=3, documents_per_period=10)[0]
POINTS = planted.generate_hmm_data(0, 600, 3, 2)[0]
TOPIC_MODEL = bnp.HDP(bnp.families.Categorical(), 8)
CASES = {
    "topics": (TOPIC_MODEL, CORPUS),
    "states": (bnp.HDPHMM(bnp.families.AutoRegressive(), 8), bnp.Sequences(POINTS)),
    "mixed": (bnp.MNRM(bnp.families.Normal("diagonal"), 8), bnp.Groups(np.split(POINTS, 3), times=[1, 2, 3])),
}
SHORT_RUN = {"num_warmup": 60, "num_samples": 10, "num_chains": 3, "progress_bar": False}
needs_gpu = pytest.mark.skipif(jax.default_backend() == "cpu", reason="JAX has no GPU")


def test_the_tuning_variable_selects_the_path_and_is_part_of_every_cache_key(monkeypatch):
    kernel = bnp.infer.BlockedGibbs(TOPIC_MODEL)
    get_traced_path = targets.jit_per_target(lambda: targets.is_tuned_for_gpu())
    for tuning, expected in [
        ("gpu", ParallelTokenSampler),
        ("cpu", CollapsedTokenSampler),
        ("GPU", ParallelTokenSampler),
    ]:
        monkeypatch.setenv("BNP_JAX_TUNE_FOR", tuning)
        assert type(kernel.get_sampler(CORPUS).assignment_sampler) is expected
        assert get_traced_path() == (expected is ParallelTokenSampler)


def test_an_unknown_tuning_is_rejected(monkeypatch):
    monkeypatch.setenv("BNP_JAX_TUNE_FOR", "cuda")
    with pytest.raises(ValueError, match="BNP_JAX_TUNE_FOR must be 'cpu' or 'gpu', got 'cuda'"):
        bnp.sample(TOPIC_MODEL, CORPUS)


class ExecutorCreated(Exception):
    """Raised with the `ChainExecutor` of a fit, before anything compiles."""


def capture_executor(monkeypatch, **options):
    def raise_executor(executor, *_):
        raise ExecutorCreated(executor)

    monkeypatch.setattr(ChainExecutor, "init_states", raise_executor)
    with pytest.raises(ExecutorCreated) as error_info:
        bnp.sample(TOPIC_MODEL, CORPUS, progress_bar=False, **options)
    return error_info.value.args[0]


def test_the_path_follows_the_devices_of_the_fit(monkeypatch):
    monkeypatch.delenv("BNP_JAX_TUNE_FOR")
    host = jax.devices("cpu")[-1]
    default_type = CollapsedTokenSampler if jax.default_backend() == "cpu" else ParallelTokenSampler
    assert type(capture_executor(monkeypatch).sampler.assignment_sampler) is default_type
    assert (
        type(capture_executor(monkeypatch, devices=[host]).sampler.assignment_sampler)
        is CollapsedTokenSampler
    )
    with jax.default_device(host):
        executor = capture_executor(monkeypatch)
    assert (executor.device_groups, type(executor.sampler.assignment_sampler)) == (
        [(host,)],
        CollapsedTokenSampler,
    )


@needs_gpu
def test_the_marginal_kernel_runs_on_the_host(monkeypatch):
    monkeypatch.delenv("BNP_JAX_TUNE_FOR")
    mcmc = MCMC(bnp.infer.Marginal(TOPIC_MODEL), num_warmup=2, num_samples=2, progress_bar=False)
    mcmc.run(jax.random.key(0), CORPUS)
    assert mcmc.last_state.assignments.labels.devices() == {targets.get_host_device()}
    assert bnp.sample(TOPIC_MODEL, CORPUS, kernel="marginal", **SHORT_RUN).trace["alpha"].shape == (3, 10)
    assert capture_executor(monkeypatch, kernel="marginal").device_groups == [(targets.get_host_device(),)]


@pytest.mark.exact
def test_counts_equal_a_recount():
    assert assert_counts_match_labels(planted.generate_topics(0, 5, 500, 50, 61)[0], 24, 12) > 0.5


@pytest.mark.exact
@pytest.mark.parametrize("case", CASES)
def test_a_seed_reproduces_the_fit(case):
    first, repeated, other = (bnp.sample(*CASES[case], seed=seed, **SHORT_RUN) for seed in (0, 0, 1))
    jax.tree.map(np.testing.assert_array_equal, first.trace, repeated.trace)
    assert len(np.unique([first.trace["alpha"], other.trace["alpha"]])) > 50
    assert first.score(first.data) == repeated.score(first.data)
    np.testing.assert_array_equal(first.predict(first.data), repeated.predict(first.data))


@pytest.mark.exact
@pytest.mark.parametrize("case", ["topics", "states"])
def test_a_seed_reproduces_the_variational_fit(case):
    first, repeated = (
        bnp.svi(*CASES[case], num_steps=60, batch_size=512, progress_bar=False) for _ in range(2)
    )
    np.testing.assert_array_equal(first.run.history, repeated.run.history)
    assert first.run.history[-10:].mean() > first.run.history[0]


@pytest.mark.exact
def test_only_early_warmup_is_approximate_and_a_saved_fit_continues_on_either_path(monkeypatch, tmp_path):
    flags, run_chunk = [], ChainExecutor.run_chunk

    def record_flags(executor, states, num_sweeps, phase, may_approximate=False):
        flags.extend([may_approximate] * num_sweeps[0])
        return run_chunk(executor, states, num_sweeps, phase, may_approximate)

    monkeypatch.setattr(ChainExecutor, "run_chunk", record_flags)
    fit = bnp.sample(TOPIC_MODEL, CORPUS, num_samples=10, num_chains=3, progress_bar=False)
    assert flags == [True] * 1200 + [False] * 310
    for tuning in "cpu", "gpu":
        fit.save(tmp_path / f"{tuning}.nc")
        monkeypatch.setenv("BNP_JAX_TUNE_FOR", tuning)
        fit = bnp.load(tmp_path / f"{tuning}.nc").extend(10, progress_bar=False)
    assert fit.run.num_draws == 30
    # Random labels would lose over 1 nat per token. At equilibrium, the range of 30 draws is 0.05 to 0.15.
    assert np.abs(np.diff(fit.trace["mean_log_likelihood"])).max() < 0.1
