"""Component use by group: the groups with the largest weights, and comparisons of two sets of groups."""

from typing import Any

import numpy as np
import pandas as pd

from bnp_jax.core.validation import validate_count
from bnp_jax.data.labels import format_value
from bnp_jax.infer.sampler import SIZEABLE_FRACTION
from bnp_jax.results import conditionals
from bnp_jax.results.quantities import compute_intervals
from bnp_jax.results.selection import compute_interval_quantiles, select_components, select_groups
from bnp_jax.results.set_shares import estimate_set_shares
from bnp_jax.results.view import FitView

_NUM_SAMPLES = 8000
# A group uses a component if, on average, at least this share and this number of its items are in it.
_MIN_USE_SHARE, _MIN_USE_ITEMS, _MIN_USING_GROUPS = 0.05, 0.9, 3


def compute_top_groups(
    fit: FitView, count: int = 5, *, components: Any = None, probability: float = 0.9
) -> pd.DataFrame:
    """Return the `count` non-empty documents, groups or sequences with the most weight on each component.

    Returns:
        Columns component, rank, group (the id), and the weight's mean, lower and upper. Under
        `layer="ngg"` the last two are NaN.
    """
    validate_count("count", count, 1, 2**31)
    compute_interval_quantiles(probability)
    component_indices, non_empty = select_components(fit, components), np.flatnonzero(fit.data.lengths)
    weights = fit.group_weights.values[:, component_indices]
    top_indices = non_empty[np.argsort(-weights[non_empty].T, axis=1, kind="stable")[:, :count]]
    column, rank = np.indices(top_indices.shape).reshape(2, -1)
    rows = top_indices.ravel()
    bounds: dict[str, Any] = {"lower": np.nan, "upper": np.nan}
    if not conditionals.has_ngg_layer(fit.posterior.pooled[0]):
        distinct, inverse = np.unique(rows, return_inverse=True)
        weight_intervals = compute_intervals(
            fit, "group_weights", component_indices, groups=fit.data.ids[distinct], probability=probability
        )
        bounds = {bound: weight_intervals[bound].values[inverse, column] for bound in bounds}
    keys = {"component": component_indices[column], "rank": rank + 1, "group": fit.data.ids[rows]}
    return pd.DataFrame(keys | {"mean": weights[rows, column]} | bounds)


def compare_groups(
    fit: FitView, first: Any, second: Any = None, *, components: Any = None, probability: float = 0.9
) -> pd.DataFrame:
    """Compare each component's use in the groups `first` with that in `second`, by default all the others.

    A group's use is the share of its items, and the groups have equal weight. As in `shares`, the interval is
    for the populations of which the two sets are samples.

    Args:
        first, second: ids, or a mask over the groups. Each needs two groups that are not empty.
        components: by default those with over 1% of either set or of all the items, those with at least
            5% of three of the groups, and those whose interval excludes zero.

    Returns:
        By component: the mean use in first and second, their difference with its lower and upper bounds, and
        prob_greater, the probability that it is positive.
    """
    data = fit.data
    component_indices = select_components(fit, components)
    levels = compute_interval_quantiles(probability)
    first_indices = select_groups(data, first)
    second_indices = (
        np.setdiff1d(np.arange(len(data)), first_indices) if second is None else select_groups(data, second)
    )
    if len(overlap := np.intersect1d(first_indices, second_indices)):
        raise ValueError(f"{data._group_type_name} {format_value(data.ids[overlap[0]])} is in both sets")
    set_index = np.full(len(data), -1)
    for index, (name, groups) in enumerate({"first": first_indices, "second": second_indices}.items()):
        if (num_non_empty := np.count_nonzero(data.lengths[groups])) < 2:
            raise ValueError(
                f"{name} needs two {data._group_type_name}s with items to estimate their variance, "
                f"but has {num_non_empty}"
            )
        set_index[groups] = index
    estimate = estimate_set_shares(fit, set_index, 2, np.ones(len(data)))
    draws = np.arange(_NUM_SAMPLES) % len(estimate.draws)
    samples = estimate.sample_population(np.random.default_rng(0), np.arange(2), draws)
    differences, means = samples[:, 0] - samples[:, 1], estimate.shares.mean(0)
    difference, (lower, upper) = means[0] - means[1], np.quantile(differences, levels, 0)
    columns = {
        "first": means[0],
        "second": means[1],
        "difference": difference,
        "lower": np.minimum(lower, difference),
        "upper": np.maximum(upper, difference),
        "prob_greater": (differences > 0).mean(0),
    }
    frame = pd.DataFrame(columns).rename_axis("component")
    if components is None:
        counts, lengths = fit.posterior.group_counts[set_index >= 0], data.lengths[set_index >= 0, None]
        num_using_groups = (counts >= np.maximum(_MIN_USE_SHARE * lengths, _MIN_USE_ITEMS)).sum(0)
        is_notable = (means.max(0) > SIZEABLE_FRACTION) | (num_using_groups >= _MIN_USING_GROUPS)
        is_notable |= (frame["lower"].to_numpy() > 0) | (frame["upper"].to_numpy() < 0)
        component_indices = np.union1d(component_indices, np.flatnonzero(is_notable))
    return frame.loc[component_indices]
