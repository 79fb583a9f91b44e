"""Least-squares fits of jumps and ramps to a sequence of values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter
from scipy.special import ndtri

_MEDIAN_ABSOLUTE_NORMAL = float(ndtri(0.75))
_OUTLIER_NOISE_SCALES = 5.0
_MIN_COUNT_FOR_OUTLIERS = 10
# A lead-in holds at most this share of a ramp's rise, at under this fraction of its steepest rise per checkpoint.
_MAX_LEAD_IN_SHARE = 0.2
_MAX_LEAD_IN_SLOPE_RATIO = 0.5


class Ramp(NamedTuple):
    """A change that is 0 up to index `start`, 1 from index `end`, and linear on the fitter's axis `axis` between."""

    start: int
    end: int
    axis: int = 0

    @property
    def is_jump(self) -> bool:
        return self.end == self.start + 1


class RampFit(NamedTuple):
    ramp: Ramp
    residual_sum: float


class RampFitter:
    """Fits one ramp to a window of `values`.

    A ramp may be linear in the index, in `steps` or in their logarithm, since checkpoints are often unevenly spaced.
    `steps` is ignored if it is None or does not increase strictly. The fit is generalized least squares under AR(1)
    noise with `autocorrelation`, which makes a sudden change stand out from noise that drifts.
    """

    def __init__(self, values: np.ndarray, steps: np.ndarray | None, autocorrelation: float) -> None:
        self._values = values
        self._autocorrelation = autocorrelation
        self._axes = [np.arange(len(values), dtype=float)]
        if steps is not None and (np.diff(steps) > 0).all() and steps[0] >= 0:
            if np.ptp(np.diff(steps)) > 0:
                self._axes.append(steps.astype(float))
            self._axes.append(np.log(steps + np.diff(steps).min()))
        self.whitening_matrix = self.whiten(np.eye(len(values)))
        self._fits: dict[tuple[int, int], RampFit] = {}

    def whiten(self, values: np.ndarray) -> np.ndarray:
        """Return the innovations of `values` along their first axis, which are uncorrelated under the noise model."""
        first = np.sqrt(1 - self._autocorrelation**2) * values[:1]
        return np.concatenate([first, values[1:] - self._autocorrelation * values[:-1]])

    def _whiten_and_center(self, columns: np.ndarray) -> np.ndarray:
        """Whiten `columns` [count, column_count], and remove the part that a constant explains."""
        whitened, constant = self.whiten(columns), self.whiten(np.ones(len(columns)))
        return whitened - np.outer(constant, constant @ whitened / (constant @ constant))

    def evaluate(self, ramp: Ramp) -> np.ndarray:
        """Return the ramp's value, from 0 to 1, at each index."""
        positions = self._axes[ramp.axis]
        return np.clip((positions - positions[ramp.start]) / (positions[ramp.end] - positions[ramp.start]), 0, 1)

    def find_extent(self, ramps: Sequence[Ramp]) -> tuple[int, int]:
        """Return the earliest start of `ramps`, without a slow lead-in, and their latest end."""
        first = len(self._values)
        for ramp in ramps:
            if ramp.start < first:
                first = min(first, ramp.start + self._count_lead_in(ramp))
        return first, max(ramp.end for ramp in ramps)

    def find_midpoint(self, ramp: Ramp) -> int:
        """Return the first index at which `ramp` has made half of its rise."""
        positions = self._axes[ramp.axis]
        return int(positions.searchsorted((positions[ramp.start] + positions[ramp.end]) / 2))

    def _count_lead_in(self, ramp: Ramp) -> int:
        """Return the number of checkpoints over which `ramp` barely rises at its start.

        A ramp that is linear in steps spends Pythia's first eight checkpoints on a negligible part of its rise.
        """
        increments = np.diff(self.evaluate(ramp)[ramp.start : ramp.end + 1])
        is_slow = increments < _MAX_LEAD_IN_SLOPE_RATIO * increments.max()
        return int(np.cumprod(is_slow & (increments.cumsum() <= _MAX_LEAD_IN_SHARE)).sum())

    def compute_residual_sums(self, first: int, last: int) -> np.ndarray:
        """Return the residual sum of squares [axis, start - first, end - first] of each ramp; inf if it is invalid.

        A ramp is the difference of two hinge functions, so the hinges' Gram matrix gives all fits at once.
        """
        values = self._values[first : last + 1]
        centered = self._whiten_and_center(values[:, None])[:, 0]
        lengths = np.arange(len(values)) - np.arange(len(values))[:, None]
        residual_sums = []
        for axis, positions in enumerate(self._axes):
            window = positions[first : last + 1]
            hinges = self._whiten_and_center(np.maximum(window[:, None] - window, 0))
            gram, projections = hinges.T @ hinges, centered @ hinges
            squared_norms = np.diag(gram)
            ramp_norms = squared_norms[:, None] + squared_norms - 2 * gram
            # A jump is the same on every axis. The bound on the norm rejects a result of cancellation.
            is_valid = (lengths > (1 if axis else 0)) & (ramp_norms > 1e-9 * squared_norms[:, None])
            explained = (projections[:, None] - projections) ** 2 / np.where(is_valid, ramp_norms, 1)
            residual_sums.append(np.where(is_valid, centered @ centered - explained, np.inf))
        return np.stack(residual_sums)

    def fit_ramp(self, first: int, last: int) -> RampFit:
        """Return the best ramp for the values from index `first` to index `last`, with free levels on both sides."""
        if (first, last) not in self._fits:
            residual_sums = self.compute_residual_sums(first, last)
            axis, start, end = map(int, np.unravel_index(residual_sums.argmin(), residual_sums.shape))
            ramp = Ramp(first + start, first + end, axis)
            self._fits[first, last] = RampFit(ramp, float(residual_sums[axis, start, end]))
        return self._fits[first, last]


def estimate_noise_scales(values: np.ndarray) -> tuple[float, float]:
    """Return two estimates of the noise's standard deviation that ignore jumps; the second also ignores slopes."""
    from_first_differences = np.median(np.abs(np.diff(values))) / np.sqrt(2)
    from_second_differences = np.median(np.abs(np.diff(values, 2))) / np.sqrt(6)
    return from_first_differences / _MEDIAN_ABSOLUTE_NORMAL, from_second_differences / _MEDIAN_ABSOLUTE_NORMAL


def find_outliers(values: np.ndarray, min_duration: int, min_noise: float) -> np.ndarray:
    """Mark large excursions of fewer than `min_duration` values. A monotone sequence has none."""
    if len(values) < _MIN_COUNT_FOR_OUTLIERS:
        return np.zeros(len(values), bool)
    running_median = median_filter(values, 2 * min_duration - 1, mode="nearest")
    # The overshoot of a jump is smaller than the difference between the levels on its two sides, and is kept.
    padded = np.pad(running_median, min_duration, mode="edge")
    level_differences = np.abs(padded[2 * min_duration :] - padded[: -2 * min_duration])
    noise_threshold = _OUTLIER_NOISE_SCALES * max(*estimate_noise_scales(values), min_noise)
    return np.abs(values - running_median) > np.maximum(noise_threshold, level_differences)


def partition_into_jumps(values: np.ndarray, penalty: float) -> list[Ramp]:
    """Return the jumps that minimize the residual sum of squares plus `penalty` for each jump."""
    cumulative_sums = np.concatenate([[0], np.cumsum(values - values.mean())])
    costs = np.zeros(len(values) + 1)
    segment_starts = np.zeros(len(values) + 1, int)
    for stop in range(1, len(values) + 1):
        explained = (cumulative_sums[stop] - cumulative_sums[:stop]) ** 2 / np.arange(stop, 0, -1)
        candidate_costs = costs[:stop] - explained + penalty
        segment_starts[stop] = candidate_costs.argmin()
        costs[stop] = candidate_costs.min()
    jumps = []
    start = int(segment_starts[-1])
    while start > 0:
        jumps.append(Ramp(start - 1, start))
        start = int(segment_starts[start])
    return jumps[::-1]
