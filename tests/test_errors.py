"""Invalid arguments raise an error that names them, before any sweep compiles."""

import numpy as np
import numpyro.distributions as dist
import pytest

import bnp_jax as bnp
from bnp_jax import HDP, HDPHMM, Groups, Sequences, sample
from bnp_jax.families import AutoRegressive, Categorical, Normal, Poisson

CORPUS = bnp.Corpus.from_tokens([["a", "b"], ["b"]])
TOPIC_MODEL = HDP(Categorical(), 4)
NUMERIC_GROUPS = Groups({"g": np.array([[1.0, 2.0], [3.0, 4.5]])}, columns=["x", "y"])
SEQUENCES = Sequences([[1.0, 2.0, 4.0]])


@pytest.fixture(autouse=True)
def _forbid_sampling(monkeypatch):
    monkeypatch.setattr(
        "bnp_jax.infer.running.loop.ChainExecutor", lambda *_: pytest.fail("the input reached the sampler")
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HDP(Normal), "family must be an instance"),
        (lambda: HDP(Normal(), 2.5), "max_components must be an integer"),
        (lambda: HDP(Normal(), True), "max_components must be an integer"),
        (lambda: HDP(Normal(), alpha="1"), "alpha must be a number"),
        (lambda: HDP(Normal(), alpha=[1.0, 2.0]), "alpha must be a number"),
        (lambda: HDP(Normal(), alpha=dist.Gamma), "alpha must be a number"),
        (lambda: sample(Normal(), NUMERIC_GROUPS), "model must be a bnp_jax model"),
        (lambda: sample(TOPIC_MODEL, np.ones((2, 2))), "takes a Corpus or Groups, got ndarray"),
        (lambda: sample(HDP(Normal()), SEQUENCES), "got Sequences"),
        (lambda: sample(HDPHMM(Normal()), NUMERIC_GROUPS), "takes Sequences, got Groups"),
        (lambda: sample(HDP(Normal()), CORPUS), "Normal needs numeric data.*Categorical"),
        (lambda: sample(HDPHMM(Poisson()), Sequences(["abc"])), "Poisson needs numeric data"),
        (lambda: sample(HDP(AutoRegressive()), NUMERIC_GROUPS), "ordered steps"),
        (lambda: sample(TOPIC_MODEL, CORPUS, num_samples=1e3), "num_samples must be an integer"),
    ],
)
def test_invalid_types_raise_type_error(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HDP(Normal(), 0), "max_components must be between"),
        (lambda: HDP(Normal(), alpha=0), "alpha must be positive"),
        (lambda: HDP(Normal(), gamma=np.nan), "gamma must be positive"),
        (lambda: HDP(Normal(), gamma=np.inf), "gamma must be positive"),
        (lambda: HDP(Normal(), alpha=dist.Normal()), "Normal prior on alpha.*only positive"),
        (lambda: HDP(Normal(), alpha=dist.Poisson(3.0)), "prior on alpha must be continuous"),
        (lambda: HDP(Normal(), alpha=dist.Gamma(np.ones(2))), "prior on alpha must be a scalar"),
        (lambda: HDPHMM(Normal(), kappa=-1), "kappa must be 0 or positive"),
        (lambda: HDPHMM(Normal(), kappa=1, expected_duration=5), "not both"),
        (lambda: HDPHMM(Normal(), expected_duration=1), "above 1"),
        (lambda: HDPHMM(Normal(), alpha=dist.HalfCauchy(), expected_duration=5), "finite mean"),
        (lambda: Categorical(-0.1), "concentration must be positive"),
        (lambda: Categorical(word_prior="flat"), "word_prior must be one of"),
        (lambda: Normal("diag"), "covariance must be one of"),
        (lambda: Normal(spread=0), "spread must be positive"),
        (lambda: Poisson(shape=-1), "shape must be positive"),
        (lambda: AutoRegressive(0), "lags must be between"),
        (lambda: sample(HDP(Normal(scale=0.0)), NUMERIC_GROUPS), "scale must be finite and positive"),
        (lambda: sample(HDP(Normal(loc=np.zeros(3))), NUMERIC_GROUPS), "loc must be one number or 2"),
        (
            lambda: sample(HDP(Normal(scale=1e-12)), NUMERIC_GROUPS),
            "scales of loc.*group 'g', row 0, column 'x'",
        ),
        (lambda: sample(HDP(Poisson()), NUMERIC_GROUPS), "integers.*group 'g', row 1, column 'y' is 4.5"),
        (lambda: sample(HDP(Poisson()), Groups([[1, -2]])), "row 1.* is -2"),
        (lambda: sample(TOPIC_MODEL, NUMERIC_GROUPS), "one column of symbols"),
        (lambda: sample(TOPIC_MODEL, Groups([[0, 0.5]])), "row 1.* is 0.5"),
        (lambda: sample(HDPHMM(AutoRegressive(3)), SEQUENCES), "lags=3 needs a longer sequence"),
        (lambda: sample(TOPIC_MODEL, bnp.Corpus.from_tokens([["a"], []]).take(1)), "no data"),
        (lambda: sample(TOPIC_MODEL, CORPUS, kernel="nuts"), "kernel must be one of"),
        (lambda: bnp.infer.Marginal(bnp.HDPHMM(bnp.families.Normal())), "no marginal kernel"),
        (lambda: sample(TOPIC_MODEL, CORPUS, seed=-1), "seed must be between"),
        (lambda: sample(TOPIC_MODEL, CORPUS, num_warmup=-1), "num_warmup must be between"),
        (lambda: sample(TOPIC_MODEL, CORPUS, num_samples=0), "num_samples must be between"),
        (lambda: sample(TOPIC_MODEL, CORPUS, num_chains=0), "num_chains must be between"),
        (lambda: sample(TOPIC_MODEL, CORPUS, init_components=5), "init_components must be between 1 and 4"),
    ],
)
def test_invalid_values_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
