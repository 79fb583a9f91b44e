"""The means behind a metric, and the limits of their linear combinations.

A rate gets a Clopper-Pearson interval on its effective sample size (Korn and Graubard), which a bootstrap cannot
replace when events are rare. Limits are combined as Newcombe does for two proportions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtrit

from fairdyn.stats.estimate import Estimate

# An event is 0 or 1, or 1/k if k options tie.
_MAX_TIED_OPTIONS = 16
_PROBE_ITEM_COUNT = 64
EXACT_CONTINUITY = 1.0
# A combination of rates is less discrete than one rate, and exact limits would make it too wide.
COMBINED_CONTINUITY = 0.75
_UNSEEN_CLUSTER_WEIGHT = 0.7

type TailProbability = float | np.ndarray


def is_indicator(values: np.ndarray) -> bool:
    """Return whether every value of a per-item measure is 0, 1, or the share 1/k of a tie."""
    if values.dtype == bool:
        return True
    # The short prefix rejects a continuous measure without a pass over all items.
    return _has_only_event_values(values[:_PROBE_ITEM_COUNT]) and _has_only_event_values(values)


def _has_only_event_values(values: np.ndarray) -> bool:
    fractions = values[(values != 0) & (values != 1)]
    if not ((fractions >= 1 / _MAX_TIED_OPTIONS) & (fractions < 1)).all():
        return False
    tie_sizes = 1 / fractions
    return bool((np.abs(tie_sizes - np.round(tie_sizes)) < 1e-9).all())


class HalfWidths(NamedTuple):
    """The distances from a value down to its lower limit and up to its upper limit."""

    below: np.ndarray
    above: np.ndarray


@dataclass(frozen=True)
class MeanEstimate:
    """One of a metric's means.

    Attributes:
        estimate: Its values and resamples.
        item_count: The number of items behind it.
        cluster_count: The number of clusters that hold those items.
        is_rate: For each checkpoint, whether the measure is an indicator.
    """

    estimate: Estimate
    item_count: int
    cluster_count: int
    is_rate: np.ndarray

    @property
    def event_variance(self) -> float:
        """The variance that one unobserved event would add: 1/n^2 for n independent items."""
        return 1 / max(self.item_count * self.cluster_count, 1)

    def select_checkpoints(self, indices: Sequence[int]) -> MeanEstimate:
        estimate = self.estimate.select_checkpoints(indices)
        return MeanEstimate(estimate, self.item_count, self.cluster_count, self.is_rate[list(indices)])

    def compute_half_widths(
        self, tail: TailProbability, max_degrees_of_freedom: float | np.ndarray, continuity: float
    ) -> HalfWidths:
        """Return the half-widths [checkpoint_count] that leave the probability `tail` on each side.

        For a rate, a `continuity` of 1 gives Clopper-Pearson limits, and 0.5 gives Jeffreys'.
        """
        estimate = self.estimate
        degrees_of_freedom = np.fmin(estimate.degrees_of_freedom, max_degrees_of_freedom)
        degrees_of_freedom = np.nan_to_num(degrees_of_freedom, posinf=max(estimate.min_degrees_of_freedom, 1))
        critical_values = -stdtrit(degrees_of_freedom, tail)
        symmetric = np.nan_to_num(critical_values * estimate.standard_error)
        if not self.is_rate.any():
            return HalfWidths(symmetric, symmetric)
        exact = self._compute_rate_half_widths(tail, critical_values, continuity)
        return HalfWidths(*(np.where(self.is_rate, half_width, symmetric) for half_width in exact))

    @np.errstate(all="ignore")
    def _compute_rate_half_widths(
        self, tail: TailProbability, critical_values: np.ndarray, continuity: float
    ) -> HalfWidths:
        rate = np.clip(self.estimate.value, 0, 1)
        # A few events cannot show how strongly events cluster. Allow for one more that fills part of a cluster.
        clustering_variance = _UNSEEN_CLUSTER_WEIGHT * (self.event_variance - 1 / max(self.item_count, 1) ** 2)
        variance = np.nan_to_num(self.estimate.standard_error) ** 2 + clustering_variance
        sample_size = rate * (1 - rate) / variance
        sample_size *= np.minimum(stdtrit(max(self.item_count - 1, 1), tail) ** 2 / critical_values**2, 1)
        sample_size = np.where(np.isfinite(sample_size) & (sample_size > 0), sample_size, self.cluster_count)

        event_count, other_count = rate * sample_size, (1 - rate) * sample_size
        low = np.where(rate > 0, betaincinv(event_count + 1 - continuity, other_count + continuity, tail), 0)
        high = np.where(rate < 1, 1 - betaincinv(other_count + 1 - continuity, event_count + continuity, tail), 1)
        return HalfWidths(np.maximum(rate - low, 0), np.maximum(high - rate, 0))


def stack_half_widths(
    means: Sequence[MeanEstimate],
    tail: TailProbability,
    continuity: float,
    max_degrees_of_freedom: float | np.ndarray = np.inf,
) -> HalfWidths:
    """Return the half-widths [checkpoint_count, mean_count] of `means`."""
    half_widths = [mean.compute_half_widths(tail, max_degrees_of_freedom, continuity) for mean in means]
    return HalfWidths(*(np.stack(side, -1) for side in zip(*half_widths)))


@np.errstate(all="ignore")
def compute_correlations(means: Sequence[MeanEstimate]) -> np.ndarray:
    """Return the correlations [checkpoint_count, mean_count, mean_count] between the errors of `means`.

    The covariance of two rates is reduced by one event's worth, so that rates that agree on every item still differ
    by an interval of positive width.
    """
    checkpoint_count, mean_count = len(means[0].is_rate), len(means)
    if mean_count == 1:
        return np.ones((checkpoint_count, 1, 1))
    covariances = np.zeros((checkpoint_count, mean_count, mean_count))
    for name in means[0].estimate.factors:
        deviations = np.stack([mean.estimate.compute_deviations(name).T for mean in means], 1)
        covariances += deviations @ deviations.transpose(0, 2, 1) / deviations.shape[-1]
    errors = np.stack([mean.estimate.standard_error for mean in means], -1)
    event_errors = np.stack([mean.is_rate * mean.event_variance**0.5 for mean in means], -1)
    magnitudes = np.maximum(np.abs(covariances) - event_errors[:, :, None] * event_errors[:, None, :], 0)
    correlations = np.nan_to_num(np.sign(covariances) * magnitudes / (errors[:, :, None] * errors[:, None, :]))
    correlations[:, range(mean_count), range(mean_count)] = 1
    return np.clip(correlations, -1, 1)


def compute_combined_half_width(loadings: np.ndarray, correlations: np.ndarray) -> np.ndarray:
    """Return the half-width [checkpoint_count] of a sum of correlated terms.

    `loadings` [checkpoint_count, mean_count] are the terms' half-widths, each with the sign of its coefficient.
    """
    return np.sqrt(np.maximum(np.einsum("ci,cij,cj->c", loadings, correlations, loadings), 0))


def combine_half_widths(coefficients: np.ndarray, half_widths: HalfWidths, correlations: np.ndarray) -> HalfWidths:
    """Return the half-widths [checkpoint_count] of the means' linear combination with `coefficients` [mean_count]."""
    is_positive = coefficients > 0
    lowering = coefficients * np.where(is_positive, half_widths.below, half_widths.above)
    raising = coefficients * np.where(is_positive, half_widths.above, half_widths.below)
    return HalfWidths(*(compute_combined_half_width(loadings, correlations) for loadings in (lowering, raising)))
