"""One metric on one split, with the interval that suits it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri, stdtr

from fairdyn.core.metric import Metric
from fairdyn.stats.bands import compute_band_critical_value
from fairdyn.stats.distances import compute_distance_limits
from fairdyn.stats.estimate import Estimate, add_variance, subtract_estimates
from fairdyn.stats.intervals import TAIL_PROBABILITY, Interval, Limits, compute_difference_bounds
from fairdyn.stats.means import (
    COMBINED_CONTINUITY,
    EXACT_CONTINUITY,
    HalfWidths,
    MeanEstimate,
    TailProbability,
    combine_half_widths,
    compute_correlations,
    stack_half_widths,
)

# A rate's p-value is interpolated between these z-scores. That of the 95% interval is among them, so the two agree.
_Z_GRID = np.array([0.01, 0.7, 1.4, -ndtri(TAIL_PROBABILITY), 2.6, 3.3, 4.5, 6.0, 8.0])


@dataclass
class Measurement:
    """`estimate` is the metric's formula applied to `means`. `item_count` counts the items in any of them.

    A distance gets the limits of `stats.distances`, a linear combination of rates those of `stats.means`, and any
    other metric a t interval.
    """

    metric: Metric
    estimate: Estimate
    means: tuple[MeanEstimate, ...]
    item_count: int

    @property
    def min_item_count(self) -> int:
        return min(mean.item_count for mean in self.means)

    @property
    def min_cluster_count(self) -> int:
        return min(mean.cluster_count for mean in self.means)

    @property
    def has_enough_clusters(self) -> bool:
        return self.estimate.min_degrees_of_freedom >= 1

    @cached_property
    @np.errstate(all="ignore")
    def _coefficients(self) -> np.ndarray | None:
        """The weights [mean_count] of the means if the formula is affine, else None."""
        if self.metric.distance:
            return None
        mean_count = len(self.means)
        intercept = self.metric(*np.zeros(mean_count))
        coefficients = np.asarray(self.metric(*np.eye(mean_count))) - intercept
        probe = 1 / np.arange(3, mean_count + 3)
        return coefficients if np.isclose(self.metric(*probe), intercept + coefficients @ probe) else None

    @cached_property
    def is_rate(self) -> np.ndarray:
        """For each checkpoint, whether the metric is an affine function of rates."""
        is_rate = np.logical_and.reduce([mean.is_rate for mean in self.means])
        return is_rate & bool(is_rate.any() and self._coefficients is not None)

    @cached_property
    def _correlations(self) -> np.ndarray:
        return compute_correlations(self.means)

    @cached_property
    def event_variance(self) -> float:
        """The variance that one unobserved event in each rate would add to the metric; 0 if it has no rates."""
        if not all(mean.is_rate.all() for mean in self.means):
            return 0.0
        variances = np.array([mean.event_variance for mean in self.means])
        if self.metric.distance:
            return float(variances.sum() / len(self.metric.distance.gap_sets) ** 2)
        return 0.0 if self._coefficients is None else float(self._coefficients**2 @ variances)

    @cached_property
    def limits(self) -> Limits:
        """The pointwise 95% intervals."""
        return self.compute_limits()

    def compute_limits(self, tail_probability: TailProbability = TAIL_PROBABILITY) -> Limits:
        """Return the pointwise intervals that leave `tail_probability` on each side, within the metric's bounds."""
        value = self.estimate.value
        if not self.has_enough_clusters:
            return Limits(*np.full((2, len(value)), np.nan))
        if self.metric.distance:
            low, high = compute_distance_limits(self.metric.distance, self.means, tail_probability)
            low, high = np.minimum(low, value), np.maximum(high, value)
        else:
            low, high = self.estimate.compute_limits(tail_probability)
        if self.is_rate.any():
            below, above = self._compute_rate_half_widths(tail_probability)
            low, high = np.where(self.is_rate, value - below, low), np.where(self.is_rate, value + above, high)
        low, high = Limits(low, high).clip(self.metric.bounds)
        has_width = high - low > self.estimate.rounding_error
        return Limits(np.where(has_width, low, np.nan), np.where(has_width, high, np.nan))

    def _compute_rate_half_widths(self, tail_probability: TailProbability) -> HalfWidths:
        assert self._coefficients is not None
        # Cluster effects can cancel in a contrast, which leaves it with the few degrees of freedom of the seeds.
        has_seeds = len(self.estimate.factors) > 1
        max_degrees_of_freedom = self.estimate.degrees_of_freedom if has_seeds else np.inf
        continuity = COMBINED_CONTINUITY if len(self.means) > 1 else EXACT_CONTINUITY
        half_widths = stack_half_widths(self.means, tail_probability, continuity, max_degrees_of_freedom)
        return combine_half_widths(self._coefficients, half_widths, self._correlations)

    def compute_band(self) -> Limits:
        """Return the band that holds the whole trajectory with 95% confidence.

        Where all clusters give one value and there is no interval, the band narrows to that value.
        """
        value = self.estimate.value
        if not self.has_enough_clusters:
            return self.limits
        critical_value = compute_band_critical_value(self.estimate) or np.nan
        tails = np.minimum(stdtr(self.estimate.degrees_of_freedom, -critical_value), TAIL_PROBABILITY)
        bonferroni_tail = TAIL_PROBABILITY / len(value)
        if self.metric.distance or self.is_rate.any():
            # The largest |t| of the resamples is unreliable for folded or rare values; Bonferroni always suffices.
            tails = np.fmax(tails, bonferroni_tail)
        elif np.isnan(critical_value):
            tails = np.full_like(value, TAIL_PROBABILITY)
        band = self.compute_limits(tails)
        defined_value = np.where(np.isfinite(value), value, np.nan)
        low = np.fmin.reduce([band.low, self.limits.low, defined_value])
        high = np.fmax.reduce([band.high, self.limits.high, defined_value])
        return Limits(low, high)

    def compute_p_values(self) -> np.ndarray:
        """Return two-sided p-values against the neutral value; NaN if there is none, or if it is a bound."""
        neutral, (lower_bound, upper_bound) = self.metric.neutral, self.metric.bounds
        if neutral is None or not lower_bound < neutral < upper_bound or not self.has_enough_clusters:
            return np.full_like(self.estimate.value, np.nan)
        p_values = self.estimate.compute_p_values(neutral)
        if self.is_rate.any():
            p_values = np.where(self.is_rate, self._invert_rate_intervals(neutral), p_values)
        return p_values

    @np.errstate(all="ignore")
    def _invert_rate_intervals(self, null_value: float) -> np.ndarray:
        """Return the error rate at which each interval just reaches `null_value`."""
        offsets = self.estimate.value - null_value
        half_widths = np.stack([np.where(offsets > 0, *self._compute_rate_half_widths(ndtr(-z))) for z in _Z_GRID])
        half_widths = np.maximum.accumulate(half_widths)
        upper = np.clip((half_widths < np.abs(offsets)).sum(0), 1, len(_Z_GRID) - 1)
        columns = np.arange(len(offsets))
        narrower, wider = half_widths[upper - 1, columns], half_widths[upper, columns]
        fractions = (np.abs(offsets) - narrower) / np.maximum(wider - narrower, 1e-12)
        z_scores = _Z_GRID[upper - 1] + fractions * (_Z_GRID[upper] - _Z_GRID[upper - 1])
        return 2 * ndtr(-np.maximum(z_scores, 0))

    def summarize(self, index: int = -1, tail_probability: float = TAIL_PROBABILITY) -> Interval:
        """Return the interval of the checkpoint at `index`."""
        limits = self.limits if tail_probability == TAIL_PROBABILITY else self.compute_limits(tail_probability)
        return Interval.from_arrays(self.estimate.value, limits, index)

    def allow_for_rare_events(self, contrast: Estimate) -> Estimate:
        """Add one unobserved event on each side to a contrast between two checkpoints (Bonett and Price)."""
        return add_variance(contrast, 2 * self.event_variance)

    def summarize_difference(self, index: int, reference_index: int) -> Interval:
        """Return the paired interval of the checkpoint at `index` minus the one at `reference_index`."""
        return Interval.from_arrays(*self.compute_differences([index], [reference_index]), 0)

    def compute_differences(
        self, indices: Sequence[int], reference_indices: Sequence[int], tail_probability: float = TAIL_PROBABILITY
    ) -> tuple[np.ndarray, Limits]:
        """Return each checkpoint of `indices` minus its partner in `reference_indices`, with paired limits.

        A checkpoint minus itself has no limits.
        """
        sides = (self.estimate.select_checkpoints(side) for side in (indices, reference_indices))
        difference = self.allow_for_rare_events(subtract_estimates(*sides))
        limits = difference.compute_limits(tail_probability).clip(compute_difference_bounds(self.metric.bounds))
        is_same = np.subtract(indices, reference_indices) % len(self.estimate.value) == 0
        return difference.value, Limits(*(np.where(is_same, np.nan, limit) for limit in limits))
