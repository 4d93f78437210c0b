"""Plots of the number of components, and of their shares and weights."""

from typing import Any

import numpy as np
import pandas as pd

from bnp_jax.core.validation import validate_count
from bnp_jax.data.timeline import Period
from bnp_jax.infer.sampler import SIZEABLE_FRACTION
from bnp_jax.results import diagnosis
from bnp_jax.results.plots import style
from bnp_jax.results.quantities import compute_intervals
from bnp_jax.results.selection import select_components, select_groups
from bnp_jax.results.view import FitView
from bnp_jax.results.words import compute_top_words

# The characters of a common prefix or suffix of long ids that are kept next to the part that differs.
_CONTEXT_CHARACTERS = 8


def plot_count(fit: FitView, *, sizeable: bool = True, ax: Any = None) -> Any:
    """Plot the posterior of the number of sizeable components, or of occupied ones, stacked by chain."""
    from matplotlib.ticker import MaxNLocator

    counts = diagnosis.get_count_trace(fit.run, "num_sizeable" if sizeable else "num_components").astype(int)
    values = np.arange(counts.min(), counts.max() + 1)
    ax, bottom = style.ensure_axes(ax, 6, 4), np.zeros(len(values))
    for chain, row in enumerate(counts):
        heights = np.bincount(row - values[0], minlength=len(values)) / counts.size
        shade = str(0.25 + 0.6 * chain / len(counts))
        ax.bar(values, heights, bottom=bottom, color=shade, label=f"chain {chain}")
        bottom += heights
    xlabel = "components with over 1% of the items" if sizeable else "occupied components"
    ax.set(xlabel=xlabel, ylabel="posterior probability", xlim=(values[0] - 1.5, values[-1] + 1.5))
    ax.set_ylim(0, 1.05 * bottom.max())
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if 1 < len(counts) <= 16:
        ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1), reverse=True)
    problems = fit.diagnosis.problems
    if "truncated" in problems:
        ax.set_title("A lower bound: the slots are full")
    elif "approximate" in problems:
        ax.set_title("A variational approximation")
    elif problems:
        ax.set_title("Not yet reliable: print the fit to see why")
    return ax


def plot_topics(
    fit: FitView, components: Any = None, *, words: int = 8, relevance: float = 1.0, ax: Any = None
) -> Any:
    """Plot each topic's share of the tokens, with its interval, and its `top_words`."""
    selected = select_components(fit, components, max_count=30)
    table = compute_top_words(fit, words, relevance=relevance, components=selected)
    share = compute_intervals(fit, "share", selected)
    ax, rows = style.ensure_axes(ax, 10, 1 + 0.3 * len(selected)), np.arange(len(selected))
    ax.barh(rows, share["mean"], color=[style.color(k) for k in selected])
    ax.hlines(rows, share["lower"], share["upper"], color=style.DARK_GREY)
    style.set_row_labels(ax, selected)
    transform = ax.get_yaxis_transform()
    for row, topic_words in enumerate(table.to_numpy()):
        ax.text(
            1.02,
            row,
            style.format_label(", ".join(map(str, topic_words)), 80),
            va="center",
            transform=transform,
            **style.PLAIN_TEXT,
        )
    ax.set(xlabel="share of the tokens, with its 90% interval", ylabel="component")
    style.set_percent_format(ax.xaxis)
    return ax


def plot_weights(fit: FitView, components: Any = None, *, groups: Any = None, ax: Any = None) -> Any:
    """Plot a stacked bar of `group_weights` for each of `groups`, a list of ids; by default the first 30."""
    selected = select_components(fit, components, max_count=15)
    rows = select_groups(fit.data, groups, max_count=30)
    ax = style.ensure_axes(ax, 9, style.compute_figure_height(len(rows), len(selected) + 1, 0.25))
    left = np.zeros(len(rows))
    for k, widths in zip(selected, fit.group_weights.values[rows][:, selected].T, strict=True):
        ax.barh(range(len(rows)), widths, left=left, color=style.color(k))
        left += widths
    remainder = ax.barh(range(len(rows)), 1 - left, left=left, color=style.LIGHT_GREY, label="others")
    style.set_row_labels(ax, _abbreviate_ids(fit.data.ids[rows]))
    ax.set(xlabel="weight", ylabel=style.format_group_count(fit.data, len(rows)), xlim=(0, 1))
    style.set_percent_format(ax.xaxis)
    style.add_legend(ax, fit, selected, [remainder])
    return ax


def _count_common_prefix(texts: list[str]) -> int:
    """Return the length of the common prefix of `texts`."""
    return [*(len(set(characters)) > 1 for characters in zip(*texts, strict=False)), True].index(True)


def _abbreviate_ids(ids: pd.Index, width: int = 40) -> list[str]:
    """Return distinct labels of up to `width` characters, removing common prefixes and suffixes first."""
    texts = [str(value) for value in ids]
    long_texts = [text for text in texts if len(text) > width]
    if len(long_texts) > 1:
        prefix = max(_count_common_prefix(long_texts) - _CONTEXT_CHARACTERS, 0)
        suffix = max(_count_common_prefix([text[::-1] for text in long_texts]) - _CONTEXT_CHARACTERS, 0)
        texts = [
            "…" * (prefix > 0) + text[prefix : len(text) - suffix] + "…" * (suffix > 0)
            if len(text) > width
            else text
            for text in texts
        ]
    labels = [style.format_label(text, width) for text in texts]
    if len(set(labels)) == len(labels):
        return labels
    return [style.format_label(f"{row + 1}. {text}", width) for row, text in enumerate(texts)]


def _select_changing_components(table: pd.DataFrame, count: int) -> np.ndarray:
    """Return the `count` components of a `shares` table that change most in proportion to their size.

    In absolute terms the largest components change most, and in a corpus those are the stop words. Only a
    change beyond the interval counts, so that the noise of a small component does not.
    """
    by_component = table.groupby("component")["mean"]
    overall = by_component.transform("mean")

    def compute_change(shares: pd.Series) -> pd.Series:
        relative_change = (shares - overall) / (overall + SIZEABLE_FRACTION)
        return (relative_change**2).groupby(table["component"]).mean()

    # The second term orders the components that have no significant change.
    change = compute_change(overall.clip(table["lower"], table["upper"])) + 1e-3 * compute_change(
        table["mean"]
    )
    # A component may be small overall and yet large in some periods.
    is_notable = by_component.max() > min(SIZEABLE_FRACTION, table["mean"].max() / 2)
    return np.sort(change[is_notable].nlargest(count).index)


def plot_shares(
    fit: FitView,
    components: Any = 6,
    *,
    times: Any = None,
    period: Period = None,
    probability: float = 0.9,
    ax: Any = None,
) -> Any:
    """Plot `shares` over time. `components` is a list, or the number of most-changing components to show."""
    table = fit.shares(times, period=period, probability=probability).sort_values("time", kind="stable")
    if components is not None and np.ndim(components) == 0:
        validate_count("components", components, 1, 2**31)
        components = _select_changing_components(table, components)
    selected, ax = select_components(fit, components), style.ensure_axes(ax, 10, 5)
    if isinstance(table["time"].dtype, pd.PeriodDtype):
        table["time"] = table["time"].dt.start_time
    elif table["time"].dtype.kind not in "iufM":  # periods named by ids
        table["time"], names = pd.factorize(table["time"])
        ticks = np.arange(0, len(names), 1 + len(names) // 30)
        ax.set_xticks(ticks, _abbreviate_ids(names[ticks], 20), rotation=90, **style.PLAIN_TEXT)
    for k in selected:
        series = table[table["component"] == k]
        ax.plot(
            series["time"], series["mean"], color=style.color(k), marker="." if len(series) < 30 else None
        )
        ax.fill_between(
            series["time"], series["lower"], series["upper"], color=style.color(k), alpha=0.2, lw=0
        )
    ax.set(xlabel="time", ylabel=f"share, with its {100 * probability:g}% interval", ylim=(0, None))
    ax.margins(x=0.01)
    style.set_percent_format(ax.yaxis)
    style.add_legend(ax, fit, selected)
    return ax
