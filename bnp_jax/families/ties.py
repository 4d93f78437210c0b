"""Tied values and duplicate rows, which a density would otherwise fit with components of zero variance."""

import numpy as np
import pandas as pd
from scipy.ndimage import maximum_filter1d
from scipy.spatial import KDTree

from bnp_jax.core.subsampling import compute_subsample_indices

# A point mass is a value this many times as frequent as any of its neighbours within this many ranks.
_POINT_MASS_RATIO, _NUM_NEIGHBOURS, _MAX_POINT_MASSES = 5, 5, 64
# With fewer distinct rows than this, the rows are a few discrete outcomes and never duplicates.
_MIN_DISTINCT_ROWS = 30
# Rows more frequent than this quantile of the distinct rows' counts are point masses.
_COPY_QUANTILE = 0.95
# Equal rows are coincidences if more than this fraction of them have a row one step of resolution away.
_MAX_ADJACENT_FRACTION, _NUM_QUERY_ROWS = 0.1, 256


def find_distinct_values(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct observed values of `column` [N], and the count of each."""
    return np.unique(column[~np.isnan(column)], return_counts=True)


def estimate_resolution(distinct_values: np.ndarray, counts: np.ndarray) -> float:
    """Return the spacing at which a column's sorted `distinct_values` were recorded; 0 if continuous."""
    spacings = np.diff(distinct_values)
    if not len(spacings):
        return 0.0
    median_spacing = np.quantile(spacings, 0.5, method="lower")
    is_regular = len(spacings) > 2 and np.allclose(spacings, median_spacing, 1e-3, 0)
    # A value between two levels, such as an imputed mean, leaves spacings under the resolution.
    return float(spacings[spacings < 1.9 * median_spacing].max()) if counts.max() > 1 or is_regular else 0.0


def compute_rounding_variance(width: np.ndarray) -> np.ndarray:
    """Return the variance assigned to a value that represents an interval of this `width`.

    At the variance of uniform rounding, width ** 2 / 12, a component for each value of a 0/1 column fits as
    well as one for both. At twice that it always fits worse.
    """
    return width**2 / 6


def compute_point_mass_widths(column: np.ndarray) -> np.ndarray:
    """Return interval widths [N] for the items of `column` [N] at a point mass, and 0 for the others.

    A point mass is, for example, a sentinel or a detection limit. Its interval is wide enough to contain as
    many items at the density of the neighbouring values.
    """
    (distinct, counts), widths = find_distinct_values(column), np.zeros(len(column))
    if len(distinct) <= 2 * _NUM_NEIGHBOURS or counts.max() < _POINT_MASS_RATIO:
        return widths
    # The windows before and after each value.
    padded = np.pad(counts, _NUM_NEIGHBOURS + 1)
    maxima = maximum_filter1d(padded, _NUM_NEIGHBOURS, origin=-(_NUM_NEIGHBOURS // 2))
    neighbour_counts = np.maximum(maxima[1 : len(counts) + 1], maxima[_NUM_NEIGHBOURS + 2 :][: len(counts)])
    ratios = counts / neighbour_counts
    for index in np.argsort(-ratios, kind="stable")[
        : min((ratios >= _POINT_MASS_RATIO).sum(), _MAX_POINT_MASSES)
    ]:
        num_spacings = int(min(ratios[index], len(distinct) // 2))
        start = np.clip(index - num_spacings // 2, 0, len(distinct) - num_spacings - 1)
        # The median spacing ignores the intervals between clusters. It is log(2) times the mean.
        spacing = np.median(np.diff(distinct[start : start + num_spacings + 1])) / np.log(2)
        widths[column == distinct[index]] = num_spacings * spacing
    return widths


def find_source_rows(values: np.ndarray) -> np.ndarray | None:
    """Return the index of the row that each row of `values` [N, C] duplicates, or its own index.

    Returns None if there are no duplicates. A join or a resampling repeats rows that would almost never be
    equal by chance.
    """
    source_index = np.arange(len(values), dtype=np.int32)
    observed_indices = np.flatnonzero(~np.isnan(values).all(1))
    codes, _ = pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(values[observed_indices]), index=False))
    counts = np.bincount(codes)
    if len(counts) < _MIN_DISTINCT_ROWS:
        return None
    num_copies = int(np.quantile(counts, _COPY_QUANTILE, method="lower"))
    if num_copies == 1:
        return None
    order, starts = observed_indices[np.argsort(codes, kind="stable")], counts.cumsum() - counts
    if _has_adjacent_rows(values[order[starts]], counts > 1):
        num_copies = int(np.gcd.reduce(counts))  # only the repetition of the whole table is evident
    if num_copies == 1:
        return None
    ranks = np.arange(len(codes))
    source_index[order] = order[ranks - (ranks - starts.repeat(counts)) % num_copies]
    return source_index


def _has_adjacent_rows(rows: np.ndarray, is_repeated: np.ndarray) -> bool:
    """Return whether the distinct `rows` [U, C] are dense enough on their grid for ties by chance."""
    steps = [np.diff(find_distinct_values(column)[0]).min(initial=np.inf) for column in rows.T]
    points = np.nan_to_num((rows - np.fmin.reduce(rows)) / steps, nan=-2.0)
    repeated = points[is_repeated]
    queries = repeated[compute_subsample_indices(len(repeated), _NUM_QUERY_ROWS)]
    distances, _ = KDTree(points).query(queries, [2], p=1, distance_upper_bound=1.5)
    return bool(np.isfinite(distances).mean() > _MAX_ADJACENT_FRACTION)
