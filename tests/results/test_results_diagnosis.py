"""The diagnosis of traces and chains with injected faults."""

import dataclasses

import arviz as az
import numpy as np
import pytest
from scipy.signal import lfilter

from bnp_jax.results import build_fit
from bnp_jax.results.convergence import compute_ess, compute_r_hat
from tests.results.handmade import build_topic_fit

SHAPE = (4, 100)
NOISE = np.random.default_rng(5).normal(size=SHAPE)
CHAIN = np.arange(4)[:, None] + np.zeros(SHAPE, int)


@pytest.fixture(scope="module")
def converged_fit():
    return build_topic_fit(*SHAPE)


def replace_trace(fit, **trace):
    return build_fit(dataclasses.replace(fit.run, trace=fit.trace | trace))


def format_report(fit):
    return " ".join(str(fit).split())


@pytest.mark.parametrize(
    "transform", [lambda x: x, lambda x: x + CHAIN[:, :1], lambda x: x * (1 + CHAIN[:, :1]), np.round]
)
def test_r_hat_and_ess_agree_with_arviz(transform):
    values = transform(lfilter([1], [1, -0.7], np.random.default_rng(0).normal(size=(4, 1000))))
    assert compute_r_hat(values) == pytest.approx(float(az.rhat(values)), rel=1e-6)
    assert compute_ess(values) == pytest.approx(float(az.ess(values)), rel=0.05)


def test_a_constant_count_is_accepted_when_other_traces_vary(converged_fit):
    table = converged_fit.diagnosis.table
    assert converged_fit.diagnosis.ok
    assert table.loc["num_sizeable", ["r_hat", "ess"]].isna().all()
    assert table["kind"][["alpha", "gamma", "concentration"]].tolist() == ["learned", "fixed", "fixed"]
    for expected in ("HDP of Categorical", "2 (90%: 2 to 2) with over 1%", "4 of 4 chains", "No problems"):
        assert expected in format_report(converged_fit)


@pytest.mark.parametrize(
    ("trace", "code", "text"),
    [
        ({"alpha": NOISE + 0.5 * CHAIN}, "r_hat", "R-hat is over 1.05 for alpha (1."),
        ({"alpha": NOISE + np.linspace(0, 3, 100)}, "r_hat", "Not converged"),
        ({"num_sizeable": 2 + (CHAIN == 3)}, "r_hat", "num_sizeable (inf)"),
        ({"alpha": np.ones(SHAPE), "mean_log_likelihood": np.ones(SHAPE)}, "stuck", "Not converged"),
        ({"alpha": np.where(CHAIN == 2, 0, NOISE)}, "stuck", "its alpha never changed"),
        ({"alpha": np.where(NOISE > 2, np.nan, NOISE)}, "not_finite", "alpha is not finite"),
        ({"alpha": np.sin(np.arange(100) * np.pi / 25) + 0 * NOISE}, "ess", "fit.extend("),
        ({"num_components": np.full(SHAPE, 6)}, "truncated", "at least 6"),
        ({"truncated_mass": 0.3 + 0.01 * NOISE}, "truncated_mass", "30% of the weight"),
    ],
)
def test_a_faulty_trace_is_reported(converged_fit, trace, code, text):
    fit = replace_trace(converged_fit, **trace)
    assert code in fit.diagnosis.problems
    assert text in format_report(fit)
    assert "No problems" not in format_report(fit)


def test_agreement_on_the_count_is_reported_only_when_chains_agree(converged_fit):
    assert "their count" in replace_trace(converged_fit, alpha=NOISE + CHAIN).diagnosis.headline
    assert "their count" not in replace_trace(converged_fit, num_sizeable=2 + CHAIN).diagnosis.headline


def test_a_truncated_count_is_reported_as_a_lower_bound():
    fit = build_topic_fit(max_components=2)
    assert set(fit.diagnosis.table["kind"][:2]) == {"lower bound"}
    assert "with over 1%" not in format_report(fit)
    assert "max_components=4" in fit.diagnosis.verdict


def test_single_chains_equal_starts_and_short_runs_are_flagged():
    assert "one_chain" in build_topic_fit(1, 200).diagnosis.problems
    assert list(build_topic_fit(*SHAPE, init_components=(2,) * 4).diagnosis.problems) == ["same_start"]
    assert list(build_topic_fit(4, 1).diagnosis.problems) == ["short"]


def test_a_chain_that_merged_two_topics_is_flagged_despite_a_converged_trace(converged_fit):
    fit = build_topic_fit(
        *SHAPE, relabel=lambda chain, labels: labels * (chain != 2), trace=converged_fit.trace
    )
    assert fit.diagnosis.headline == "Not converged."
    assert list(fit.diagnosis.problems) == ["disagreement"]
    assert "Chain(s) 2 disagree" in fit.diagnosis.verdict
    assert "3 of 4 chains" in format_report(fit)


def test_a_variational_fit_is_approximate_and_has_no_r_hat():
    fit = build_topic_fit(1, 50, kernel="svi")
    del fit.trace["num_sizeable"]
    assert list(fit.diagnosis.problems) == ["approximate"]
    assert fit.diagnosis.table[["r_hat", "ess"]].isna().all(axis=None)
    assert "r_hat" not in str(fit) + fit._repr_html_()
    assert "2 (90%: 2 to 2) with over 1%" in format_report(fit)


def test_a_value_for_each_region_gets_a_row():
    fit = build_topic_fit(
        *SHAPE, max_components=8, dated=True, trace={"mass": np.stack([NOISE, NOISE + CHAIN], 2)}
    )
    assert fit.diagnosis.table["r_hat"]["mass[0]"] < 1.05 < fit.diagnosis.table["r_hat"]["mass[1]"]
    assert "3 period(s), 2 region(s), layer 'dp', q learned" in format_report(fit)


def test_html_is_escaped(converged_fit):
    html = replace_trace(converged_fit, **{"<script>": NOISE + CHAIN})._repr_html_()
    assert "<script>" not in html
    assert html.count("&lt;script&gt;") == 2
