"""Plots of a mixture's density over its training data."""

from typing import Any

import numpy as np

from bnp_jax.core.subsampling import compute_subsample_indices
from bnp_jax.data import Groups
from bnp_jax.families.base import Components
from bnp_jax.families.categorical import CategoricalEmission
from bnp_jax.families.scaling import StandardisedEmission
from bnp_jax.results.alignment import subsample_evenly
from bnp_jax.results.plots import style
from bnp_jax.results.prediction import compute_log_likelihoods
from bnp_jax.results.selection import select_channels, select_components
from bnp_jax.results.view import FitView

_CURVE_POINTS, _CONTOUR_POINTS, _BAND_DRAWS, _MAX_SCATTER_POINTS = 300, 100, 100, 5000


def plot_density(fit: FitView, channels: Any = None, *, components: Any = None, ax: Any = None) -> Any:
    """Plot the components over the data of all groups, in one column or two; by default the first two.

    One column gives a histogram under the mixture's density, with its 90% band. Two give the items in
    the colours of their `labels`, and for each component the contour at two standard deviations.
    """
    if isinstance(fit.emission, CategoricalEmission) or fit.emission.memory:
        raise TypeError(
            f"plot_density needs a numeric density, which {type(fit.model.family).__name__} lacks"
        )
    data: Any = fit.data
    columns = _select_modelled_columns(fit, channels)
    selected = select_components(fit, components, max_count=15)
    if components is None:
        # A slot with short-lived duplicates of several clusters has a mean between them, and no label.
        selected = selected[np.isin(selected, fit.posterior.labels)]
    if len(columns) > 2:
        raise ValueError(f"plot_density draws one channel or two, not {len(columns)}")
    if not (is_observed := ~np.isnan(data.values[:, columns]).any(1)).any():
        raise ValueError(f"no item has a value in all of {data.columns[columns].tolist()}")
    ax, values = style.ensure_axes(ax), data.values[is_observed][:, columns]
    extra_handles = (_draw_curves if len(columns) == 1 else _draw_contours)(
        ax, fit, columns, selected, values, is_observed
    )
    for label, name in zip((ax.set_xlabel, ax.set_ylabel), data.columns[columns], strict=False):
        label(style.format_label(name if isinstance(name, str) else f"channel {name}"), **style.PLAIN_TEXT)
    style.add_legend(ax, fit, selected, extra_handles)
    return ax


def _select_modelled_columns(fit: FitView, channels: Any) -> np.ndarray:
    """Return the indices of the columns in `channels`; for None, of the first two that have a density."""
    data: Any = fit.data
    modelled = np.arange(len(data.columns))
    if isinstance(fit.emission, StandardisedEmission):
        modelled = fit.emission.encoding.select_channels(modelled)
    columns = modelled[:2] if channels is None else select_channels(data, channels)
    if len(redundant := np.setdiff1d(columns, modelled)):
        raise ValueError(
            f"columns {data.columns[redundant].tolist()} have no density of their own, as they are constant "
            "or follow from earlier columns: pass others as channels"
        )
    return columns


def _draw_curves(
    ax: Any, fit: FitView, columns: Any, selected: Any, values: np.ndarray, is_observed: np.ndarray
) -> list[Any]:
    x, is_counts = values[:, 0], _is_count_data(fit, values)
    grid, num_bins = _build_grid(fit, x, _CURVE_POINTS), int(np.clip(2 * np.sqrt(len(x)), 10, 80))
    width = np.ceil((np.ptp(x) + 1) / num_bins)
    edges = np.arange(x.min() - 0.5, x.max() + width, width) if is_counts else num_bins
    ax.hist(x, edges, density=True, color=style.LIGHT_GREY)

    def compute_densities(components: Components) -> np.ndarray:
        return np.exp(_compute_log_densities(fit, components, columns, grid[:, None]))

    draws = subsample_evenly(fit.posterior.pooled, _BAND_DRAWS)
    mixture_densities = [
        compute_densities(draw.parameters.components) @ draw.sizes / len(is_observed) for draw in draws
    ]
    ax.fill_between(
        grid, *np.quantile(mixture_densities, [0.05, 0.95], 0), color=style.DARK_GREY, alpha=0.15, linewidth=0
    )
    weighted_densities = compute_densities(fit.posterior.estimate.mean.components) * fit.posterior.shares
    for k in selected:
        ax.plot(grid, weighted_densities[:, k], color=style.color(k), linewidth=2)
    ax.set(
        ylabel="probability" if is_counts else "density",
        xlim=grid[[0, -1]] + [-0.5 * is_counts, 0.5 * is_counts],
    )
    return ax.plot(
        grid, np.mean(mixture_densities, 0), "--", color=style.DARK_GREY, linewidth=1, label="all, 90% band"
    )


def _draw_contours(
    ax: Any, fit: FitView, columns: Any, selected: Any, values: np.ndarray, is_observed: np.ndarray
) -> list[Any]:
    x, y = np.meshgrid(*(_build_grid(fit, column, _CONTOUR_POINTS) for column in values.T))
    points = np.column_stack([x.ravel(), y.ravel()])
    log_densities = _compute_log_densities(fit, fit.posterior.estimate.mean.components, columns, points)
    subsample = compute_subsample_indices(len(values), _MAX_SCATTER_POINTS)
    values, labels = values[subsample], fit.posterior.labels[is_observed][subsample]
    is_other = ~np.isin(labels, selected)
    other_points = ax.scatter(*values[is_other].T, s=8, color="0.6", linewidth=0, label="others")
    for k in selected:
        ax.scatter(*values[labels == k].T, s=8, color=style.color(k), alpha=0.6, linewidth=0)
        ax.contour(
            x,
            y,
            (log_densities[:, k] - log_densities[:, k].max() + 2).reshape(x.shape),
            [0],
            colors=[style.color(k)],
        )
    return [other_points] if is_other.any() else []


def _is_count_data(fit: FitView, values: np.ndarray) -> bool:
    return not isinstance(fit.emission, StandardisedEmission) and bool((values % 1 == 0).all())


def _build_grid(fit: FitView, values: np.ndarray, num_points: int) -> np.ndarray:
    """Return up to `num_points` points that span `values`."""
    low, high = values.min(), values.max()
    if _is_count_data(fit, values):
        return np.unique(np.linspace(low, high + (low == high), num_points).round())
    # Other families may have a bounded support.
    margin = 0.08 * (high - low or 1) * isinstance(fit.emission, StandardisedEmission)
    return np.linspace(low - margin, high + margin, num_points)


def _compute_log_densities(
    fit: FitView, components: Components, columns: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """Return the log densities [n, K] of `points` [n, len(columns)], with other channels marginalised."""
    values = np.full((len(points), fit.data.values.shape[1]), np.nan)
    values[:, columns] = points
    rows = fit.emission.rows(Groups(values))
    return np.asarray(compute_log_likelihoods(fit.emission, components, rows, np.arange(len(points))), float)
