"""`GibbsWithNUTS` under the options of `MCMC` and `NUTS`, on a plated HMM of a Series with a NaN."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import MCMC, Predictive

import bnp_jax as bnp

pytestmark = pytest.mark.defaults
LEVELS = np.repeat([-4.0, 4.0, -4.0, 4.0], 30)
Y = pd.Series(LEVELS + 0.3 * np.random.default_rng(0).normal(size=120)).mask(np.arange(120) == 50)
EXTRA_FIELDS = ("potential_energy", "num_steps", "accept_prob", "adapt_state.step_size")


def model(y):
    with numpyro.plate("state", 4):
        levels = numpyro.sample("levels", dist.Normal(0.0, 5.0))
    # A while loop has no reverse-mode derivative, so only forward mode can fit this model.
    noise = numpyro.sample("noise", dist.LogNormal())
    scale = jax.lax.while_loop(lambda value: value > 100, lambda value: value / 2, noise)
    log_initial, log_transitions = bnp.blocks.sticky_hdp("chain", 1.0, 1.0, 50.0, 4)
    with numpyro.plate("time", len(y)):
        bnp.blocks.hmm("y", log_initial, log_transitions, lambda k: dist.Normal(levels[k], scale), obs=y)


@pytest.fixture(scope="module")
def runs():
    """The samples and extra fields of runs with the keys 1, 2 and 1, all after one warm-up."""
    kernel = bnp.infer.GibbsWithNUTS(model, forward_mode_differentiation=True)
    mcmc, results = MCMC(kernel, num_warmup=200, num_samples=200, progress_bar=False), []
    mcmc.warmup(jax.random.key(0), Y, extra_fields=EXTRA_FIELDS)
    for seed in 1, 2, 1:
        mcmc.run(jax.random.key(seed), Y, extra_fields=EXTRA_FIELDS)
        results.append(jax.device_get((mcmc.get_samples(), mcmc.get_extra_fields())))
    return results


def test_the_key_of_a_run_determines_the_draws_of_both_blocks(runs):
    first, second, repeated = (samples for samples, _ in runs)
    for name in "noise", "chain.log_transitions":
        assert (first[name] != second[name]).mean() > 0.9
        np.testing.assert_array_equal(first[name], repeated[name])


def test_forward_mode_posterior_counts_each_step_once(runs):
    noise, residual_scale = runs[0][0]["noise"], (Y - LEVELS).std()
    assert noise.mean() == pytest.approx(residual_scale, rel=0.1)
    assert noise.std() == pytest.approx(residual_scale / np.sqrt(2 * 119), rel=0.35)


def test_extra_fields_come_from_nuts(runs):
    samples, fields = runs[0]
    assert fields.keys() == {"diverging", *EXTRA_FIELDS}
    assert 0.6 < fields["accept_prob"].mean() < 1
    # Each step contributes log(noise) + 1/2 + log(2 pi) / 2, and each level about 3.
    expected = 119 * (np.log(samples["noise"]).mean() + 0.5 * np.log(2 * np.pi * np.e)) + 4 * 3
    assert fields["potential_energy"].mean() == pytest.approx(expected, abs=6)


def test_predictive_forecasts_from_the_last_state(runs):
    predicted = Predictive(model, runs[0][0])(jax.random.key(3), Y.reindex(range(122)))["y"]
    assert (np.abs(predicted[:, [50, 120, 121]] - 4) < 1.2).mean() > 0.9
