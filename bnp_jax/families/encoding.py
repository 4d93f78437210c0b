"""The invertible map from data in its original units to the channels that a Gaussian family models.

Shapes: N items, C data columns, A modelled channels, J gaps on each side of a channel.
"""

from typing import Any

import numpy as np

from bnp_jax.core.record import Record
from bnp_jax.core.subsampling import compute_subsample_indices
from bnp_jax.families.base import compute_channel_means

# Values within this many median absolute deviations of the median set a column's location and scale.
_MAX_INLIER_DEVIATIONS = 20
# The empty interval before an outlier is shortened to this many scales, which keeps the outlier separate.
_MAX_GAP_SCALES = 12
# On each side, up to this fraction and this number of a column's distinct values can be outliers.
_MAX_OUTLIER_FRACTION, _MAX_OUTLIERS = 0.1, 16
# A column is a linear function of others if no residual exceeds this many scales.
_MAX_RESIDUAL, _NUM_SCREENING_ROWS = 1e-5, 4096


class Encoding(Record):
    """Selects channels, removes the middle of their long empty intervals, and standardises them.

    Attributes:
        loc, scale: [A].
        gaps: [2, J, 2, A], the start and end of the removed intervals, outermost first: above the centre
            for `value`, then for `-value`.
        channels: [A], the indices of the modelled columns; None for all.
        basis, offset: [A, C] and [C], the columns as a linear function of the channels; None for all.
    """

    loc: Any
    scale: Any
    gaps: Any = None
    channels: Any = None
    basis: Any = None
    offset: Any = None

    def select_channels(self, values: Any) -> Any:
        """Return the entries [..., A] of `values` [..., C] that belong to the modelled columns."""
        return values if self.channels is None else values[..., self.channels]

    def encode(self, values: Any) -> Any:
        """Return the channels [..., A] of `values` [..., C].

        Removing the gaps preserves lengths wherever the fitted data lie.
        """
        values = self.select_channels(values)
        for gaps in () if self.gaps is None else self.gaps:
            for start, end in gaps:
                values = values.clip(max=start) + (values - end).clip(min=0)
            values = -values
        return (values - self.loc) / self.scale

    def decode(self, values: Any) -> Any:
        """Return the columns [..., C] of the channels `values` [..., A]: the inverse of `encode`."""
        values = values * self.scale + self.loc
        for gaps in () if self.gaps is None else self.gaps:
            for start, end in gaps[::-1]:
                values = values + (values > start) * (end - start)
            values = -values
        return values if self.basis is None else values @ self.basis + self.offset

    def decode_variance(self, variance: np.ndarray) -> np.ndarray:
        """Return the columns' variances [..., C], given the `variance` [..., A] of independent channels."""
        variance = variance * self.scale**2
        return variance if self.basis is None else variance @ self.basis**2

    def decode_covariance(self, covariance: np.ndarray) -> np.ndarray:
        """Return the columns' covariance [..., C, C], given the channels' `covariance` [..., A, A]."""
        covariance = covariance * self.scale * self.scale[:, None]
        return covariance if self.basis is None else self.basis.T @ covariance @ self.basis

    def decode_slopes(self, slopes: np.ndarray) -> np.ndarray:
        """Return the regression slopes [..., C, C] between columns, given the channels' [..., A, A]."""
        slopes = slopes * self.scale[:, None] / self.scale
        if self.basis is None:
            return slopes
        return self.basis.T @ slopes @ np.eye(self.basis.shape[1])[self.channels]


def compute_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation [C] of the observed `values` [N, C].

    The standard deviation of a constant column is replaced by 1.
    """
    # Centring on an observed value makes a constant column's deviations exactly zero.
    origin = np.nan_to_num(np.fmin.reduce(values))
    mean = origin + compute_channel_means(values - origin)
    deviation = np.sqrt(compute_channel_means((values - mean) ** 2))
    return mean, np.where(deviation > 0, deviation, 1.0)


def build_robust_encoding(values: np.ndarray, distinct_values: list[np.ndarray]) -> Encoding:
    """Return an encoding of `values` [N, C] that is robust to outliers, sentinels and redundant columns.

    Args:
        distinct_values: each column's sorted distinct values. Ranking these counts a sentinel once.
    """
    lower, upper = np.array([_compute_inlier_bounds(column) for column in distinct_values]).T
    loc, scale = compute_moments(np.where((values >= lower) & (values <= upper), values, np.nan))
    is_modelled = np.array([len(column) > 1 for column in distinct_values])
    dependencies = _find_dependencies(values, loc, scale, is_modelled)
    is_modelled[list(dependencies)] = False
    is_modelled[0] |= not is_modelled.any()
    channels = np.flatnonzero(is_modelled)
    encoding = Encoding(
        loc[channels], scale[channels], _find_gaps([distinct_values[c] for c in channels], scale[channels])
    )
    if is_modelled.all():
        return encoding
    basis, offset = (channels[:, None] == np.arange(len(loc))).astype(float), loc * ~is_modelled
    for column, (intercept, slopes) in dependencies.items():
        basis[:, column] = slopes[channels] * scale[column] / scale[channels]
        offset[column] += intercept * scale[column] - loc[channels] @ basis[:, column]
    return encoding.replace(channels=channels, basis=basis, offset=offset)


def _compute_inlier_bounds(distinct_values: np.ndarray) -> tuple[float, float]:
    if not len(distinct_values):
        return 0.0, 0.0
    median = np.median(distinct_values)
    radius = _MAX_INLIER_DEVIATIONS * np.median(np.abs(distinct_values - median))
    return median - radius, median + radius


def _find_gaps(distinct_values: list[np.ndarray], scale: np.ndarray) -> np.ndarray | None:
    """Return `Encoding.gaps` for channels with these `distinct_values` and `scale` [A]."""
    gaps, num_gaps = np.zeros((2, _MAX_OUTLIERS, 2, len(scale))), 0
    for channel, column in enumerate(distinct_values):
        max_outliers = min(int(np.ceil(_MAX_OUTLIER_FRACTION * len(column))), _MAX_OUTLIERS)
        if len(column) <= 2 * max_outliers:
            continue
        # A wide cluster beside a narrow one has long intervals between values that are not outliers.
        margin = _MAX_GAP_SCALES / 2 * max(scale[channel], column[max_outliers:-max_outliers].std())
        for side, outermost in enumerate([column[::-1][: max_outliers + 1], -column[: max_outliers + 1]]):
            intervals = np.column_stack([outermost[1:] + margin, outermost[:-1] - margin])
            intervals = intervals[intervals[:, 0] < intervals[:, 1]]
            gaps[side, : len(intervals), :, channel] = intervals
            num_gaps = max(num_gaps, len(intervals))
    return gaps[:, :num_gaps] if num_gaps else None


def _find_dependencies(
    values: np.ndarray, loc: np.ndarray, scale: np.ndarray, is_varying: np.ndarray
) -> dict[int, tuple[float, np.ndarray]]:
    """Find the columns of `values` [N, C] that are linear functions of earlier columns.

    Returns their standardised intercept and slopes [C], by column index. Columns with missing values are
    excluded, because they would not determine the dependent column in every row.
    """
    is_missing = np.isnan(values)
    rows = np.flatnonzero(~is_missing[:, is_varying].all(1))
    columns = np.flatnonzero(is_varying & ~is_missing[rows].any(0))

    def build_design(rows: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(rows)), ((values[rows] - loc) / scale)[:, columns]])

    sample = build_design(rows[compute_subsample_indices(len(rows), _NUM_SCREENING_ROWS)])
    if len(sample) < 2 * sample.shape[1]:
        return {}
    is_dependent = np.abs(np.diagonal(np.linalg.qr(sample, "r"))) < _MAX_RESIDUAL * np.sqrt(len(sample))
    if not is_dependent.any():
        return {}
    solutions = np.linalg.lstsq(sample[:, ~is_dependent], sample[:, is_dependent])[0]
    design = build_design(rows)
    residuals = np.abs(design[:, ~is_dependent] @ solutions - design[:, is_dependent]).max(0)
    slopes = np.zeros((is_dependent.sum(), values.shape[1]))
    slopes[:, columns[~is_dependent[1:]]] = solutions[1:].T
    return {
        int(column): (solutions[0, index], slopes[index])
        for index, column in enumerate(columns[is_dependent[1:]])
        if residuals[index] < _MAX_RESIDUAL
    }
