"""Merge time stamps into periods: a single time stamp has too little data to estimate its own weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bnp_jax.data.base import Data
from bnp_jax.data.timeline import MAX_TIMES, Period, Timeline

# Times form batches if a third of the gaps are under this fraction of the gap at the median instant.
# Times that are few, or that several groups share, use the strict ratio, so that the years 2015 to 2020 after
# 1950 do not form a batch.
_BATCH_GAP_RATIO, _STRICT_BATCH_GAP_RATIO = 1 / 20, 1 / 500
# In units of the latter gap: the minimum distance between two batches, and the maximum width of one.
_BATCH_WIDTH = 1 / 10
# Times are sparse if there are over this many, and the median one has too few groups and too few items.
_MAX_SPARSE_TIMES, _MIN_GROUPS, _MIN_ITEMS = 32, 3, 200
# The fraction of the groups at either end that is ignored, so that a mistyped date does not set the scale.
_TRIMMED_FRACTION = 0.05


@dataclass(frozen=True, eq=False, kw_only=True)
class StampTimeline(Timeline):
    """Periods that are runs of consecutive times. A period's label is its first time; its ordinal, the mean.

    Attributes:
        starts, stops: [T], the ordinals of each period's first and last time.
    """

    starts: np.ndarray
    stops: np.ndarray

    def locate_times(self, times: Any) -> tuple[pd.Index, np.ndarray]:
        labels, ordinals = super().locate_times(times)
        index = np.maximum(np.searchsorted(self.starts, ordinals, side="right") - 1, 0)
        is_inside = (self.starts[index] <= ordinals) & (ordinals <= self.stops[index])
        return labels, np.where(is_inside, self.ordinals[index], ordinals)


def build_timeline(data: Data, period: Period) -> Timeline:
    """Build the timeline of `data`. If `period` is None, its time stamps are merged."""
    if period is None:
        timeline = _merge_time_stamps(Timeline.from_data(data, None, max(len(data), MAX_TIMES)), data)
        if len(timeline) <= MAX_TIMES:
            return timeline
    return Timeline.from_data(data, period)


def _merge_time_stamps(timeline: Timeline, data: Data) -> Timeline:
    """Return `timeline` with each batch of times merged into one period, and sparse times merged into runs.

    A run has about 2 sqrt(G) of the G groups. Pandas periods are never merged.
    """
    if isinstance(timeline.labels, pd.PeriodIndex) or len(timeline) < 3:
        return timeline
    ordinals, num_groups = timeline.ordinals, np.bincount(timeline.index)
    is_fine_grained = len(timeline) > _MAX_SPARSE_TIMES and np.median(num_groups) < _MIN_GROUPS
    is_sparse = is_fine_grained and np.median(np.bincount(timeline.index, data.lengths)) < _MIN_ITEMS
    gap_ratio = _BATCH_GAP_RATIO if is_fine_grained else _STRICT_BATCH_GAP_RATIO
    max_width, is_first = _find_batch_width(ordinals, num_groups, gap_ratio), np.zeros(len(timeline), bool)
    split_indices = np.flatnonzero(np.diff(ordinals) > max_width) + 1 if max_width else np.zeros(0, int)
    for time_indices in np.split(np.arange(len(timeline)), split_indices):
        if ordinals[time_indices[-1]] - ordinals[time_indices[0]] <= max_width:
            is_first[time_indices[0]] = True
        elif is_sparse:
            group_count = num_groups[time_indices].sum()
            preceding_counts = num_groups[time_indices].cumsum() - num_groups[time_indices]
            num_runs = max(round(group_count / (2 * np.sqrt(len(data)))), 1)
            is_first[time_indices] = np.diff(preceding_counts * num_runs // group_count, prepend=-1) > 0
        else:
            is_first[time_indices] = True
    if is_first.all():
        return timeline
    period_index = (is_first.cumsum() - 1).astype(np.int32)
    starts, stops = ordinals[is_first], ordinals[np.roll(is_first, -1)]
    offsets = np.bincount(period_index, num_groups * (ordinals - starts[period_index]))
    centres = starts + offsets / np.bincount(period_index, num_groups)
    merged_fields = {
        "labels": timeline.labels[is_first],
        "ordinals": centres,
        "index": period_index[timeline.index],
    }
    return StampTimeline(**vars(timeline) | merged_fields, starts=starts, stops=stops)


def _find_batch_width(ordinals: np.ndarray, num_groups: np.ndarray, gap_ratio: float) -> float:
    """Return the maximum width of a batch of `ordinals` [T], or 0 if they form none. `num_groups` is [T]."""
    cumulative_fractions = num_groups.cumsum()[:-1] / num_groups.sum()
    gaps = np.sort(
        np.diff(ordinals)[np.minimum(cumulative_fractions, 1 - cumulative_fractions) >= _TRIMMED_FRACTION]
    )
    if len(gaps) == 0:
        return 0.0
    typical_gap = gaps[np.searchsorted(gaps.cumsum(), gaps.sum() / 2)]
    has_batches = gaps[len(gaps) // 3] < gap_ratio * typical_gap
    return float(_BATCH_WIDTH * typical_gap) if has_batches else 0.0
