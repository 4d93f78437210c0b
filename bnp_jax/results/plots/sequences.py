"""Plots of a hidden Markov model's states."""

from typing import Any

import numpy as np

from bnp_jax.data import Data
from bnp_jax.results.plots import style
from bnp_jax.results.selection import select_channels, select_components, select_groups
from bnp_jax.results.view import SequenceView

_MAX_LEGEND_STATES = 13


def plot_segments(
    fit: SequenceView, new: Data | None = None, *, sequences: Any = None, channel: Any = None, ax: Any = None
) -> Any:
    """Plot a strip of `segments` for each of `sequences`, a list of ids; by default the first 12.

    Numeric data are drawn over the strips, from the column `channel` or else the first, all on one scale.
    The legend lists the 13 states with the most steps shown, and counts the others.
    """
    from matplotlib.patches import Patch

    all_data = fit.data if new is None else new
    data = all_data.take(select_groups(all_data, sequences, max_count=12))
    runs = fit.segments(data)
    num_steps = runs.groupby("component")["length"].sum()
    states = np.sort(num_steps.nlargest(_MAX_LEGEND_STATES).index)
    rows, num_others = data.ids.get_indexer(runs["sequence"]), len(num_steps) - len(states)
    ax = style.ensure_axes(ax, 11, style.compute_figure_height(len(data), len(states) + 1, 0.55))
    for (row, k), state_runs in runs.groupby([rows, "component"]):
        spans = np.column_stack([state_runs["start"] - 0.5, state_runs["length"]])
        ax.broken_barh(spans, (row - 0.45, 0.9), color=style.color(k), linewidth=0)
    lines = []
    if data.vocabulary is None:
        column = select_channels(data, channel)[0]
        values, name = data.values[:, column], f"channel {style.format_label(data.columns[column], 20)}"  # type: ignore[attr-defined]
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        for row, scaled in enumerate(data.split((values - (low + high) / 2) / (high - low or 1))):
            lines = ax.plot(row - 0.8 * scaled, color=style.DARK_GREY, linewidth=0.6, label=name)
    style.set_row_labels(ax, data.ids)
    ax.set(
        xlabel="step",
        ylabel=style.format_group_count(all_data, len(data)),
        xlim=(-0.5, data.lengths.max() - 0.5),
    )
    other_handles = [Patch(color="none", label=f"{num_others} more")] if num_others else []
    style.add_legend(ax, fit, states, [*other_handles, *lines])
    return ax


def plot_transitions(fit: SequenceView, components: Any = None, *, ax: Any = None) -> Any:
    """Plot the `transitions` matrix. Shading is on a power scale, so that rare transitions are visible."""
    from matplotlib.colors import PowerNorm

    selected = select_components(fit, components, max_count=30)
    matrix, side = fit.transitions.values[np.ix_(selected, selected)], max(4, 1.5 + 0.35 * len(selected))
    ax = style.ensure_axes(ax, side + 1, side)
    image = ax.imshow(matrix, cmap="Greys", norm=PowerNorm(0.4, 0, 1))
    ax.figure.colorbar(
        image, ax=ax, label="probability", ticks=[0, 0.01, 0.1, 0.5, 1], format="%g", shrink=0.8
    )
    for row, column in np.argwhere(matrix >= 0.0005):
        value = matrix[row, column]
        text_color = "white" if value > 0.25 else style.DARK_GREY
        ax.text(
            column, row, f"{value:.3f}".lstrip("0"), ha="center", va="center", fontsize=8, color=text_color
        )
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_ticks(range(len(selected)), selected)
        for k, label in zip(selected, axis.get_ticklabels(), strict=True):
            label.set_bbox({"facecolor": style.color(k), "edgecolor": "none", "boxstyle": "round"})
    ax.tick_params(length=0, pad=8)
    ax.set(xlabel="to component", ylabel="from component")
    return ax
