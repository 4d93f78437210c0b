"""Fits under the default priors are finite on degenerate or missing sensor data."""

from itertools import product

import numpy as np
import pytest

import bnp_jax as bnp
from tests import planted

pytestmark = pytest.mark.defaults
FAMILIES = {
    "full": bnp.families.Normal(),
    "diagonal": bnp.families.Normal(covariance="diagonal"),
    "dynamics": bnp.families.AutoRegressive(),
}
ALL, SEGMENT = slice(None), slice(200, 500)
FAULTS = {
    "constant channel": lambda x: ((ALL, 2), 7.1),
    "duplicated channel": lambda x: ((ALL, 2), x[:, 0]),
    "sum of two channels": lambda x: ((ALL, 2), x[:, 0] + x[:, 1]),
    "constant segment": lambda x: (SEGMENT, x[200]),
    "clipped segment": lambda x: (SEGMENT, np.minimum(x[SEGMENT], np.median(x, 0))),
    "all constant": lambda x: (ALL, 3.0),
    "spike": lambda x: ((300, 0), 1e8),
}
GAPS = {"absent channel": (ALL, 2), "long gap": SEGMENT}


def fit_and_assert_finite(family, values, max_components=8):
    data = bnp.Sequences(values)
    model = bnp.HDPHMM(family, max_components)
    fit = bnp.sample(model, data, num_warmup=100, num_samples=8, num_chains=1, progress_bar=False)
    for output in (
        *fit.components.drop_vars("recurrence").values(),
        fit.transitions,
        fit.state_probabilities()[0],
    ):
        assert np.isfinite(output).all()
    return fit


# The families share the encoding that removes redundant channels, so one family tests those faults.
@pytest.mark.parametrize(
    ("family", "fault"),
    [
        *product(["full"], FAULTS),
        *product(["diagonal", "dynamics"], ["constant segment", "clipped segment"]),
        ("dynamics", "spike"),
    ],
)
def test_degenerate_values(family, fault):
    values, _ = planted.generate_hmm_data(0, num_steps=800, num_states=3, num_channels=3)
    index, replacement = FAULTS[fault](values)
    values[index] = replacement
    fit = fit_and_assert_finite(FAMILIES[family], values)
    assert np.isfinite(fit.score(fit.data))


@pytest.mark.long  # each missingness pattern needs a new compilation
@pytest.mark.parametrize("gap", GAPS)
@pytest.mark.parametrize("family", FAMILIES)
def test_missing_values(family, gap):
    values, _ = planted.generate_hmm_data(0, num_steps=800, num_states=3, num_channels=3)
    values[GAPS[gap]] = np.nan
    fit = fit_and_assert_finite(FAMILIES[family], values)
    if (family, gap) != ("dynamics", "absent channel"):  # AutoRegressive scores only fully observed steps
        assert np.isfinite(fit.score(fit.data))


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_more_parameters_than_steps(family):
    fit_and_assert_finite(
        FAMILIES[family],
        planted.generate_hmm_data(0, num_steps=200, num_states=3, num_channels=10)[0],
        max_components=50,
    )
