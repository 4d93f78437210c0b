"""A fit's summary as text and as HTML."""

import textwrap
from html import escape

import numpy as np
import pandas as pd

from bnp_jax.core.hyperparameters import is_learned
from bnp_jax.distributions.multipliers import Smooth
from bnp_jax.models import DependentModel
from bnp_jax.results.diagnosis import COUNT_NAMES, get_count_trace
from bnp_jax.results.view import FitView

_LINE_WIDTH = 100


def format_text(fit: FitView) -> str:
    def wrap_lines(lines: list[str]) -> str:
        return "\n".join(textwrap.fill(line, _LINE_WIDTH, subsequent_indent="  ") for line in lines)

    verdict = f"Verdict: {fit.diagnosis.verdict}".splitlines()
    return "\n\n".join(
        [wrap_lines(_format_heading(fit)), _format_table(fit).to_string(), wrap_lines(verdict)]
    )


def format_html(fit: FitView) -> str:
    title, *lines = map(escape, _format_heading(fit))
    problems = "".join(f"<li>{escape(' '.join(problem))}</li>" for problem in fit.diagnosis.problems.values())
    # The classes stop notebooks from reading $...$ as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{title}</b><br>{"<br>".join(lines)}</p>'
        f"{_format_table(fit).to_html(border=0, escape=True)}"
        f"<p><b>Verdict:</b> {escape(fit.diagnosis.headline)}</p><ul>{problems}</ul></div>"
    )


def _format_heading(fit: FitView) -> list[str]:
    model, run, table = fit.model, fit.run, fit.diagnosis.table
    num_chains, num_draws = fit.trace["num_components"].shape
    lines = [f"{type(model).__name__} of {type(model.family).__name__} on {fit.data!r}"]
    if isinstance(model, DependentModel):
        num_regions, num_periods = model.build_field_prior(fit.data).shape
        q = "learned" if model.q is None or isinstance(model.q, Smooth) or is_learned(model.q) else "fixed"
        lines.append(f"{num_periods:,} period(s), {num_regions:,} region(s), layer {model.layer!r}, q {q}")
    if run.snapshots:
        method = f"{num_chains} chain(s) of {num_draws:,} draws after {run.num_warmup_completed:,} of warm-up"
        method += f", kernel {run.settings.kernel!r}"
    else:
        method = f"{num_chains * num_draws:,} draws from a variational approximation"
    lines.append(f"{method}, {run.max_components:,} slots")

    def format_count(name: str) -> str:
        lower, upper = table.loc[name, ["lower", "upper"]]
        median = np.quantile(get_count_trace(fit.run, name), 0.5, method="inverted_cdf")
        return f"{median:.0f} (90%: {lower:.0f} to {upper:.0f})"

    sizeable, occupied = map(format_count, COUNT_NAMES)
    if run.is_truncated:
        lines.append(
            f"Components: at least {table.loc['num_components', 'lower']:.0f}, as the slots are full"
        )
    else:
        lines.append(f"Components: {sizeable} with over 1% of the items, {occupied} occupied")
    if num_chains > 1:
        lines.append(
            f"Agreement on the components: {len(fit.posterior.agreeing_chains)} of {num_chains} chains"
        )
    return lines


def _format_table(fit: FitView) -> pd.DataFrame:
    """Return the diagnosis's table with its numbers formatted as strings."""
    table = fit.diagnosis.table.rename_axis(None)
    formats = {"mean": ".4g", "lower": ".4g", "upper": ".4g"}
    formats |= {"r_hat": ".3f", "ess": ".0f"} if fit.run.snapshots else {}
    cells = {
        name: ["" if np.isnan(value) else format(value, spec) for value in table[name]]
        for name, spec in formats.items()
    }
    return table[["kind"]].assign(**cells).rename(columns={"lower": "5%", "upper": "95%"})
