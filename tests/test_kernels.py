"""The kernels under NumPyro's MCMC, and the chain executor."""

import jax
import numpy as np
import pytest
from numpyro.infer import MCMC

import bnp_jax as bnp
from bnp_jax.infer.running.executor import ChainExecutor
from tests import planted

CORPUS = bnp.Corpus.from_tokens([[0, 0, 1], [1, 2]])
TOPIC_MODEL = bnp.HDP(bnp.families.Categorical(0.5), 4, alpha=1.5)
SEQUENCES = bnp.Sequences(planted.generate_hmm_data(0, num_steps=300, num_states=2, num_channels=1)[0])
HMM_MODEL = bnp.HDPHMM(bnp.families.Normal("diagonal"), 4)
KEY = jax.random.key(0)


def build_kernel():
    return bnp.infer.BlockedGibbs(TOPIC_MODEL, split_merge=False)


def run_mcmc(key=KEY, kernel=None, data=CORPUS, **options):
    options = {"num_warmup": 10, "num_samples": 10, "num_chains": 2, "progress_bar": False} | options
    mcmc = MCMC(kernel or build_kernel(), **options)
    mcmc.run(key, data)
    return mcmc


def get_gamma_draws(mcmc):
    return np.asarray(mcmc.get_samples(group_by_chain=True)["gamma"])


@pytest.fixture(scope="module")
def reference_draws():
    """Twenty post-warm-up draws per chain from `ChainExecutor`, with the keys that NumPyro derives."""
    executor = ChainExecutor(build_kernel().get_sampler(CORPUS))
    _, traces = executor.run_chunk(
        executor.init_states(list(jax.random.split(KEY)), [3, 3]), [30, 30], "test"
    )
    draws = np.array([trace["gamma"][10:] for trace in traces])
    assert len(np.unique(draws)) == 40
    return draws


@pytest.mark.parametrize(
    "options",
    [
        {"chain_method": "parallel"},
        pytest.param({"chain_method": "sequential"}, marks=pytest.mark.long),
        pytest.param({"chain_method": "vectorized", "progress_bar": True}, marks=pytest.mark.long),
        pytest.param({"chain_method": "parallel", "jit_model_args": True}, marks=pytest.mark.long),
        pytest.param({"chain_method": jax.vmap}, marks=pytest.mark.long),
    ],
    ids=["parallel", "sequential", "vectorized", "parallel with jit_model_args", "vmap"],
)
def test_every_chain_method_gives_the_same_draws(reference_draws, options):
    np.testing.assert_allclose(get_gamma_draws(run_mcmc(**options)), reference_draws[:, :10], rtol=1e-3)


@pytest.mark.long
def test_a_resumed_run_continues_the_chain(reference_draws):
    key = jax.random.key_data(jax.random.split(KEY)[0])
    mcmc = run_mcmc(key, num_chains=1, jit_model_args=True, progress_bar=True)
    first_draws, mcmc.post_warmup_state = get_gamma_draws(mcmc), mcmc.last_state
    mcmc.run(mcmc.last_state.rng_key, CORPUS)
    np.testing.assert_allclose(np.append(first_draws, get_gamma_draws(mcmc)), reference_draws[0], rtol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("kernel", [bnp.infer.BlockedGibbs, bnp.infer.Slice])
def test_sequence_kernels_run_under_numpyro_and_export_to_arviz(kernel):
    import arviz as az

    mcmc = run_mcmc(kernel=kernel(HMM_MODEL), data=SEQUENCES, chain_method="vectorized")
    assert len(np.unique(get_gamma_draws(mcmc))) == 20
    np.testing.assert_array_equal(
        az.from_numpyro(mcmc, log_likelihood=True).posterior["gamma"], get_gamma_draws(mcmc)
    )


@pytest.fixture(scope="module")
def mcmc():
    return run_mcmc(jax.random.PRNGKey(0), chain_method="vectorized")


def test_a_legacy_key_gives_the_same_draws(reference_draws, mcmc):
    np.testing.assert_allclose(get_gamma_draws(mcmc), reference_draws[:, :10], rtol=1e-3)


def test_arviz_gets_the_log_likelihood_that_the_sweep_recorded(mcmc):
    import arviz as az

    np.testing.assert_array_equal(az.from_numpyro(mcmc).posterior["gamma"], get_gamma_draws(mcmc))
    idata = az.from_numpyro(mcmc, log_likelihood=True)
    expected = 5 * mcmc.get_samples(group_by_chain=True)["mean_log_likelihood"]
    np.testing.assert_allclose(np.squeeze(idata.log_likelihood["obs"].values), expected, 1e-6)
    np.testing.assert_array_equal(idata.observed_data["obs"], CORPUS.values)


def test_a_non_finite_value_raises_with_the_chain_and_sweep():
    executor = ChainExecutor(build_kernel().get_sampler(CORPUS))
    (finite_state, nan_state), _ = executor.run_chunk(
        executor.init_states(list(jax.random.split(KEY)), [3, 3]), [12, 12], "warm-up"
    )
    nan_state = nan_state._replace(
        hyperparameters=nan_state.hyperparameters | {"gamma": nan_state.hyperparameters["gamma"] * np.nan}
    )
    with pytest.raises(FloatingPointError, match=r"gamma.* non-finite in chain 1 at sweep 13 \(sampling\)"):
        executor.run_chunk([finite_state, nan_state], [50, 50], "sampling")


def test_a_five_token_corpus_fits():
    fit = bnp.sample(
        TOPIC_MODEL,
        CORPUS,
        num_warmup=20,
        num_samples=1000,
        num_chains=1,
        split_merge=False,
        progress_bar=False,
    )
    assert [len(labels) for labels in fit.labels()] == [3, 2]
    assert set(fit.trace["num_components"].ravel()) == {1, 2, 3, 4}
    np.testing.assert_allclose(fit.group_weights.sum("component"), 1)
