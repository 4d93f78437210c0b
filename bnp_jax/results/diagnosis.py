"""Checks of convergence, truncation and agreement between chains, with advice for each failure."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bnp_jax.core.hyperparameters import is_learned
from bnp_jax.infer.running.record import Run
from bnp_jax.infer.sampler import SIZEABLE_FRACTION
from bnp_jax.results.convergence import MIN_DRAWS, compute_ess, compute_r_hat
from bnp_jax.results.durations import describe_duration_conflict
from bnp_jax.results.posterior import MIN_RECURRENCE, Posterior

MAX_R_HAT, MIN_ESS, MAX_TRUNCATED_MASS = 1.05, 100, 0.1
COUNT_NAMES = ("num_sizeable", "num_components")


class Problem(NamedTuple):
    finding: str
    advice: str


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """The content of `print(fit)`, as data.

    Attributes:
        table: by quantity, its kind ("count", "lower bound", "learned", "fixed" or "trace"), its mean, the
            lower and upper bounds of its 90% interval, r_hat and ess. The last two are NaN where undefined.
        problems: by code, most serious first.
    """

    table: pd.DataFrame
    problems: dict[str, Problem]

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return not self.problems

    @property
    def headline(self) -> str:
        """The verdict in one sentence."""
        if self.ok:
            return (
                f"No problems found: the chains agree on the components, no R-hat is over {MAX_R_HAT}, and "
                "there are slots to spare."
            )
        if "approximate" in self.problems:
            return "Approximate."
        if self.problems.keys() <= {"r_hat", "ess"} and "r_hat" in self.problems:
            count_clause = "" if self.table["r_hat"]["num_sizeable"] > MAX_R_HAT else " and on their count"
            return f"Not converged, though the chains agree on the sizeable components{count_clause}."
        if self.problems.keys() & {"not_finite", "stuck", "r_hat", "disagreement"}:
            return "Not converged."
        if self.problems.keys() & {"truncated", "truncated_mass"}:
            return "Limited by the truncation."
        if "duration_conflict" in self.problems:
            return "The data conflicts with the prior on durations."
        return "Convergence is not yet shown."

    @property
    def verdict(self) -> str:
        """The headline, then a line for each problem with its advice."""
        return "\n".join([self.headline, *(f"- {' '.join(problem)}" for problem in self.problems.values())])


def diagnose_run(run: Run, posterior: Posterior) -> Diagnosis:
    """Check the trace, the truncation and the agreement of the chains."""
    traces = _collect_traces(run)
    summary = _build_summary(run, traces)
    checks = _check_convergence(run, traces, summary) if run.snapshots else _report_approximation()
    problems = [*_check_truncation(run), *_check_durations(run, posterior), *checks]
    return Diagnosis(summary, dict([*problems, *_check_agreement(run, posterior)]))


def get_count_trace(run: Run, name: str) -> np.ndarray:
    """Return the trace [chain, draw] of `name` in `COUNT_NAMES`; from the stored draws if untraced."""
    if name in run.trace:
        return run.trace[name]
    sizes = np.array([[draw.sizes for draw in draws] for draws in run.draws])
    return (sizes > SIZEABLE_FRACTION * run.data.num_items).sum(2)


def _flatten_entries(name: str, values: np.ndarray, ndim: int) -> dict[str, np.ndarray]:
    """Return `values` by name, with one entry for each index of the axes after the first `ndim`."""
    if values.ndim == ndim:
        return {name: values}
    return {f"{name}{list(index)}": values[..., *index] for index in np.ndindex(values.shape[ndim:])}


def _collect_traces(run: Run) -> dict[str, np.ndarray]:
    leading_traces = {name: get_count_trace(run, name) for name in COUNT_NAMES} | {
        "mean_log_likelihood": np.empty(0)
    }
    return {
        key: trace
        for name, values in (leading_traces | run.trace).items()
        for key, trace in _flatten_entries(name, np.asarray(values, float), 2).items()
    }


def _build_summary(run: Run, traces: dict[str, np.ndarray]) -> pd.DataFrame:
    priors, rows = run.model.get_priors(run.data), dict[str, Any]()
    for name, values in traces.items():
        kind = "learned" if name.split("[")[0] in priors else "trace"
        if name in COUNT_NAMES:
            kind = "lower bound" if run.is_truncated else "count"
        diagnostics = (compute_r_hat(values), compute_ess(values)) if run.snapshots else (np.nan, np.nan)
        rows[name] = (
            kind,
            values.mean(),
            *np.quantile(values, [0.05, 0.95], method="inverted_cdf"),
            *diagnostics,
        )
    for name, prior in priors.items():
        if not is_learned(prior):
            for key, value in _flatten_entries(name, np.asarray(prior, float), 0).items():
                rows[key] = ("fixed", float(value), *[np.nan] * 4)
    columns = ["kind", "mean", "lower", "upper", "r_hat", "ess"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("quantity")


def _check_truncation(run: Run) -> Iterator[tuple[str, Problem]]:
    max_components, mass = run.max_components, np.mean(run.trace.get("truncated_mass", 0))
    if run.is_truncated:
        finding = f"The {max_components:,} slots are full, so the count is only a lower bound."
        yield "truncated", Problem(finding, f"Fit again with max_components={2 * max_components}.")
    elif mass > MAX_TRUNCATED_MASS and run.settings.kernel == "gibbs":
        finding = (
            f"{mass:.0%} of the weight has no slot of its own, so small components may be lumped together."
        )
        yield (
            "truncated_mass",
            Problem(finding, "Raise max_components, lower num_regions, or use kernel='slice'."),
        )


def _check_durations(run: Run, posterior: Posterior) -> Iterator[tuple[str, Problem]]:
    if finding := describe_duration_conflict(run.model, run.data, posterior.pooled):
        advice = (
            "The likelihood outweighs this prior, so leave it out. For longer visits, lower max_components, "
            "or use AutoRegressive if the values drift within a visit."
        )
        yield "duration_conflict", Problem(finding, advice)


def _report_approximation() -> Iterator[tuple[str, Problem]]:
    finding = "This is a variational fit: its intervals tend to be too narrow, and it has no R-hat."
    yield "approximate", Problem(finding, "Use bnp.sample where the count or the intervals matter.")


def _check_convergence(
    run: Run, traces: dict[str, np.ndarray], summary: pd.DataFrame
) -> Iterator[tuple[str, Problem]]:
    num_chains, num_draws = traces["num_components"].shape
    extend_advice = f"Draw more with fit = fit.extend({max(2 * num_draws, 500)})."
    if non_finite := [name for name, values in traces.items() if not np.isfinite(values).all()]:
        finding = f"The trace of {format_list(non_finite)} is not finite."
        yield "not_finite", Problem(finding, "Check the data for extreme values, and the priors' scales.")
    # A count may legitimately be constant, but a continuous quantity may not.
    continuous = summary.index[(summary["kind"] == "learned") | (summary.index == "mean_log_likelihood")]
    if num_draws < MIN_DRAWS:
        yield "short", Problem(f"{num_draws} draw(s) a chain are too few to check.", extend_advice)
    elif constant := [name for name in continuous if (traces[name] == traces[name][:, :1]).all(1).any()]:
        finding = f"A chain is stuck: its {format_list(constant)} never changed."
        yield "stuck", Problem(finding, "Fit again with another seed or kernel, or with wider priors.")
    if len(high_r_hat := summary["r_hat"][summary["r_hat"] > MAX_R_HAT].sort_values(ascending=False)):
        finding = (
            f"R-hat is over {MAX_R_HAT} for "
            f"{format_list([f'{name} ({r_hat:.3f})' for name, r_hat in high_r_hat.items()])}."
        )
        num_warmup = max(4 * run.settings.num_warmup, 500)
        yield (
            "r_hat",
            Problem(
                finding, f"{extend_advice} If that does not help, fit again with num_warmup={num_warmup}."
            ),
        )
    if len(
        low_ess := summary["ess"][summary["ess"] < MIN_ESS]
        .drop(high_r_hat.index, errors="ignore")
        .sort_values()
    ):
        finding = (
            f"The effective sample size is under {MIN_ESS} for {format_list(low_ess.index)}, "
            "so intervals are rough."
        )
        yield "ess", Problem(finding, extend_advice)
    if num_chains == 1:
        yield "one_chain", Problem("One chain cannot show agreement.", "Fit again with num_chains=4.")
    elif np.ptp(traces["num_sizeable"]) == 0 and len(set(run.settings.init_components)) < 2:
        finding = (
            "The chains started alike and their sizeable count never changed, so it may follow the start."
        )
        yield "same_start", Problem(finding, "Fit again without init_components.")


def _check_agreement(run: Run, posterior: Posterior) -> Iterator[tuple[str, Problem]]:
    if disagreeing_chains := [
        chain for chain in range(len(posterior.draws)) if chain not in posterior.agreeing_chains
    ]:
        shares = [
            np.mean([draw.sizes for draw in draws], 0) / run.data.num_items for draws in posterior.draws
        ]
        is_sizeable = np.max(shares, 0) > SIZEABLE_FRACTION
        mismatched = np.flatnonzero(
            (posterior.chain_recurrence[disagreeing_chains] < MIN_RECURRENCE).any(0) & is_sizeable
        )
        subject = f"component(s) {format_list(mismatched)}" if len(mismatched) else "many items"
        finding = (
            f"Chain(s) {format_list(disagreeing_chains)} disagree with chain {posterior.reported_chain} "
            f"about {subject}, as when clusters are merged or split. "
            "Estimates pool all the chains, so these have wide intervals."
        )
        advice = "Rely on components whose fit.components['recurrence'] is near 1, or run for longer."
        yield "disagreement", Problem(finding, advice)


def format_list(items: Any, max_count: int = 8) -> str:
    """Format `items` as "a, b, c and 5 more", showing at most `max_count`."""
    return ", ".join(map(str, items[:max_count])) + (
        f" and {len(items) - max_count} more" if len(items) > max_count else ""
    )
