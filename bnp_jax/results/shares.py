"""Tables of each component's share of the items, by period or by any labels of the groups."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from bnp_jax.data import Data
from bnp_jax.data.keys import align_to_groups
from bnp_jax.data.labels import format_value
from bnp_jax.data.stamps import build_timeline
from bnp_jax.data.timeline import Period, validate_period
from bnp_jax.results.selection import compute_interval_quantiles, validate_result_size
from bnp_jax.results.set_shares import SetShares, estimate_set_shares
from bnp_jax.results.view import FitView

# Each interval uses `_MAX_SAMPLES` samples, or fewer in a table of over `_BATCH_CELLS / _MAX_SAMPLES` rows.
_MIN_SAMPLES, _MAX_SAMPLES, _BATCH_CELLS = 256, 4096, 1 << 22
# The number of cells that one row counts for in the limit on the size of a result.
_CELLS_PER_ROW = 64

# From a generator, rows [m] and indices of draws [n]: each draw's shares [S, m, K], and samples [n, m, K].
RowSampler = Callable[[np.random.Generator, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def compute_shares(
    fit: FitView, times: Any = None, *, by: Any = None, period: Period = None, probability: float = 0.9
) -> pd.DataFrame:
    """Return each component's share of the items in each period, or in each set of groups.

    The mean counts the labels of all the chains, corrected for shrinkage towards the prior that the sets
    share. The interval is for the share in the population of which the set's groups are a sample.

    Args:
        times: times in the periods to report; by default all the periods that have items.
        by: a label for each group, instead of the times. A Series or a dict is matched by id. A group
            whose label is missing is excluded.
        period: how the data's times are binned, as in `MNRM`.
        probability: the posterior mass of the central interval.

    Returns:
        Columns time (with `by`, set), component, mean, lower and upper.
    """
    data, levels = fit.data, compute_interval_quantiles(probability)
    if by is not None and (times is not None or period is not None):
        raise ValueError("by replaces the times, so it cannot be given with times or period")
    if by is not None:
        set_index, labels = pd.factorize(_align_labels(by, data), sort=True)
        if not (set_index >= 0).any():
            raise ValueError("every label in by is missing")
    else:
        validate_period(period)
        timeline = build_timeline(data, period)
        set_index, labels = timeline.index, timeline.labels
    sets = np.unique(set_index[(set_index >= 0) & (data.lengths > 0)])
    estimate = estimate_set_shares(fit, set_index, len(labels), data.lengths)
    if times is None:
        labels = labels[sets]
    else:
        validate_num_times(times, fit.run.max_components)
        labels, ordinals = timeline.locate_times(times)
        index = pd.Index(timeline.ordinals[sets]).get_indexer(ordinals)
        if (index < 0).any():
            raise ValueError(
                f"the data has no items at time {format_value(labels[index.argmin()])}: "
                "only the periods of an MNRM or a TNRM can be interpolated"
            )
        sets = sets[index]

    def sample_rows(rng: np.random.Generator, rows: np.ndarray, draws: np.ndarray) -> Any:
        return estimate.shares[:, sets[rows]], estimate.sample_population(rng, sets[rows], draws)

    return build_share_table(labels.rename("time" if by is None else "set"), estimate, sample_rows, levels)


def validate_num_times(times: Any, num_components: int) -> None:
    """Raise `ValueError` if the table for `times` would be too large, before they are parsed."""
    num_times = len(times) if pd.api.types.is_list_like(times) else 1
    description = f"the samples of {num_components:,} components' shares at {num_times:,} times"
    validate_result_size(description, _CELLS_PER_ROW * num_times * num_components, "ask for fewer times")


def build_share_table(
    labels: pd.Index, estimate: SetShares, sample_rows: RowSampler, levels: list[float]
) -> pd.DataFrame:
    """Return a row for each of `labels` and each component, with quantiles at `levels` as its interval."""
    (num_draws, _, max_components), rng = estimate.shares.shape, np.random.default_rng(0)
    num_samples = int(np.clip(_BATCH_CELLS // (len(labels) * max_components), _MIN_SAMPLES, _MAX_SAMPLES))
    draws, batches = np.arange(num_samples) * num_draws // num_samples, []
    batch_size = max(_BATCH_CELLS // (max(num_samples, num_draws) * max_components), 1)
    for start in range(0, len(labels), batch_size):
        draw_shares, samples = sample_rows(rng, np.arange(start, min(start + batch_size, len(labels))), draws)
        # Samples are never exactly 0 or 1, but a component that is absent must have 0 in its interval.
        mean = draw_shares.mean(0)
        bounds = np.concatenate(
            [np.quantile(samples, levels, 0), np.quantile(draw_shares, levels, 0), mean[None]]
        )
        batches.append([mean, bounds.min(0), bounds.max(0)])
    keys = {
        labels.name: labels.repeat(max_components),
        "component": np.tile(np.arange(max_components), len(labels)),
    }
    columns = (np.concatenate(column).ravel() for column in zip(*batches, strict=True))
    return pd.DataFrame(keys | dict(zip(("mean", "lower", "upper"), columns, strict=True)))


def _align_labels(by: Any, data: Data) -> pd.Series:
    """Return the labels `by` in the order of the groups."""
    by = align_to_groups(by, data._keys, "by", data.num_items)
    if not pd.api.types.is_list_like(by, allow_sets=False) or getattr(by, "ndim", 1) != 1:
        raise TypeError(f"by must hold one label for each {data._group_type_name}, got {type(by).__name__}")
    labels = pd.Series(by)
    if len(labels) != len(data):
        raise ValueError(
            f"by has {len(labels):,} labels, but the data has {len(data):,} {data._group_type_name}s"
        )
    return labels
