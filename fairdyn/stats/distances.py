"""Intervals for maxima and absolute values of noisy gaps, whose estimates are biased upward.

The lower limit is 0 whenever the simultaneous intervals of all signed gaps hold 0. Otherwise it is taken around a
debiased estimate, because the simultaneous limits alone are up to sqrt(group_count) times too wide for a mean over
groups. The upper limit needs no adjustment: the estimate is at least the estimate of the gap that is truly largest.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, softmax

from fairdyn.core.metric import Distance
from fairdyn.stats.intervals import Limits
from fairdyn.stats.means import (
    COMBINED_CONTINUITY,
    EXACT_CONTINUITY,
    HalfWidths,
    MeanEstimate,
    TailProbability,
    compute_combined_half_width,
    compute_correlations,
    stack_half_widths,
)

# The softmax temperature for the lower limit, in standard errors. A lower one has less bias and more variance.
_TEMPERATURE = 0.3
# That for the upper limit, in half-widths.
_SMOOTHING_TEMPERATURE = 0.25
# The upper limit takes the widest side of any gap, so its rates need less continuity correction than a signed gap's.
_UPPER_LIMIT_CONTINUITY = 0.65
# Checkpoints are processed in chunks whose correlation matrices have at most this many elements.
_MAX_CHUNK_ELEMENTS = 4_000_000


@dataclass(frozen=True)
class _SignedGaps:
    """One set's gaps, each in both directions: gap g is mean `minuends[g]` less mean `subtrahends[g]`.

    `values` and `correlations` are [checkpoint_count, gap_count]. A gap with an undefined mean is -inf.
    """

    minuends: np.ndarray
    subtrahends: np.ndarray
    values: np.ndarray
    correlations: np.ndarray

    @classmethod
    def build(cls, pairs: Sequence[tuple[int, int]], mean_values: np.ndarray, correlations: np.ndarray) -> _SignedGaps:
        first, second = np.array(pairs).T
        minuends, subtrahends = np.concatenate([first, second]), np.concatenate([second, first])
        values = np.nan_to_num(mean_values[:, minuends] - mean_values[:, subtrahends], nan=-np.inf, neginf=-np.inf)
        return cls(minuends, subtrahends, values, correlations[:, minuends, subtrahends])

    def compute_half_widths(self, minuend_widths: np.ndarray, subtrahend_widths: np.ndarray) -> np.ndarray:
        first, second = minuend_widths[:, self.minuends], subtrahend_widths[:, self.subtrahends]
        return np.sqrt(np.maximum(first**2 + second**2 - 2 * self.correlations * first * second, 0))

    def sum_loadings(
        self, weights: np.ndarray, minuend_widths: np.ndarray, subtrahend_widths: np.ndarray
    ) -> np.ndarray:
        """Return the loadings [checkpoint_count, mean_count] of the gaps' sum under `weights`."""
        minuend_weights, subtrahend_weights = np.zeros((2, *minuend_widths.shape))
        np.add.at(minuend_weights.T, self.minuends, weights.T)
        np.add.at(subtrahend_weights.T, self.subtrahends, weights.T)
        return minuend_weights * minuend_widths - subtrahend_weights * subtrahend_widths


def compute_distance_limits(distance: Distance, means: Sequence[MeanEstimate], tail: TailProbability) -> Limits:
    """Return the limits [checkpoint_count] of `distance` that leave at most `tail` on each side."""
    checkpoint_count = len(means[0].is_rate)
    tails = np.broadcast_to(tail, checkpoint_count)
    compute_limits = _compute_ratio_limits if distance.is_ratio else _compute_gap_limits
    chunk_size = max(_MAX_CHUNK_ELEMENTS // len(means) ** 2, 1)
    if chunk_size >= checkpoint_count:
        return compute_limits(distance, means, tails)
    chunk_limits = []
    for start in range(0, checkpoint_count, chunk_size):
        indices = list(range(start, min(start + chunk_size, checkpoint_count)))
        chunk_limits.append(
            compute_limits(distance, [mean.select_checkpoints(indices) for mean in means], tails[indices])
        )
    return Limits(*np.concatenate(chunk_limits, -1))


@np.errstate(all="ignore")
def _compute_gap_limits(distance: Distance, means: Sequence[MeanEstimate], tails: np.ndarray) -> Limits:
    mean_values = np.stack([mean.estimate.value for mean in means], -1)
    correlations = compute_correlations(means)
    gap_sets = [_SignedGaps.build(pairs, mean_values, correlations) for pairs in distance.gap_sets]
    pointwise = stack_half_widths(means, tails, COMBINED_CONTINUITY)

    gap_count = sum(map(len, distance.gap_sets))
    simultaneous = stack_half_widths(means, tails / gap_count, EXACT_CONTINUITY) if gap_count > 1 else pointwise
    set_lows = [(gaps.values - gaps.compute_half_widths(*simultaneous)).max(1) for gaps in gap_sets]
    simultaneous_low = np.maximum(set_lows, 0).mean(0)
    debiased_low = _compute_debiased_low(gap_sets, pointwise, correlations, -ndtri(tails))
    low = np.where(simultaneous_low > 0, np.fmax(simultaneous_low, debiased_low), 0)
    upper_half_widths = stack_half_widths(means, tails, _UPPER_LIMIT_CONTINUITY)
    return Limits(low, _compute_high(gap_sets, upper_half_widths, correlations))


def _compute_high(gap_sets: list[_SignedGaps], half_widths: HalfWidths, correlations: np.ndarray) -> np.ndarray:
    maxima, loadings, smooth_loadings = [], [], []
    for gaps in gap_sets:
        gap_widths = gaps.compute_half_widths(half_widths.above, half_widths.below)
        maximum, highs = gaps.values.max(1), gaps.values + gap_widths
        scale = np.nan_to_num((highs.max(1) - maximum)[:, None] / gap_widths, posinf=0)
        maxima.append(maximum)
        loadings.append(gaps.sum_loadings(_select_maximum(highs) * scale, half_widths.above, half_widths.below))
        weights = softmax(gaps.values / (_SMOOTHING_TEMPERATURE * gap_widths.max(1, keepdims=True) + 1e-300), axis=1)
        smooth_loadings.append(gaps.sum_loadings(weights, half_widths.above, half_widths.below))
    # A set whose gaps are near a tie varies less than its largest gap does, and is biased upward. That helps on
    # average only, so the width of a single set is that of its largest gap.
    full, smooth = (compute_combined_half_width(np.mean(sets, 0), correlations) for sets in (loadings, smooth_loadings))
    return np.mean(maxima, 0) + np.sqrt(smooth**2 + (full**2 - smooth**2) / len(gap_sets))


def _compute_debiased_low(
    gap_sets: list[_SignedGaps], half_widths: HalfWidths, correlations: np.ndarray, critical_values: np.ndarray
) -> np.ndarray:
    """Return a lower limit around an estimate whose expectation is at most the true distance.

    Replace each maximum by a softmax-weighted mean of the gaps. By Stein's lemma, the weights' dependence on the
    noise inflates it by trace(covariance x Jacobian of the weights) on average, which is subtracted.
    """
    errors = HalfWidths(*(half_width / critical_values[:, None] for half_width in half_widths))
    estimates, loadings = [], []
    for gaps in gap_sets:
        gap_errors = gaps.compute_half_widths(*errors)
        is_largest = _select_maximum(gaps.values)
        temperature = _TEMPERATURE * (is_largest * gap_errors).sum(1)
        weights = softmax(gaps.values / temperature[:, None], axis=1)
        mixture_error = compute_combined_half_width(gaps.sum_loadings(weights, *errors), correlations)
        inflation = np.maximum((weights * gap_errors**2).sum(1) - mixture_error**2, 0) / temperature
        estimates.append((weights * np.nan_to_num(gaps.values, neginf=0)).sum(1) - inflation)
        loadings.append(gaps.sum_loadings(is_largest, *half_widths))
    return np.mean(estimates, 0) - compute_combined_half_width(np.mean(loadings, 0), correlations)


def _select_maximum(values: np.ndarray) -> np.ndarray:
    """Return one-hot rows that mark the first maximum of each row of `values`."""
    return (np.arange(values.shape[1]) == values.argmax(1)[:, None]).astype(float)


@np.errstate(all="ignore")
def _compute_ratio_limits(distance: Distance, means: Sequence[MeanEstimate], tails: np.ndarray) -> Limits:
    """Return the limits of min(a, b) / max(a, b), from those of a / b and of b / a."""
    pair = [means[index] for index in distance.gap_sets[0][0]]
    values = np.stack([mean.estimate.value for mean in pair], -1)
    correlation = compute_correlations(pair)[:, :1, 1]
    below, above = stack_half_widths(pair, tails, COMBINED_CONTINUITY)
    # Column 0 is a / b and column 1 is b / a. The lower limit is the ratio r at which that of a - r b is 0.
    numerators, denominators, denominator_above = values, values[:, ::-1], above[:, ::-1]
    quadratic = denominators**2 - denominator_above**2
    linear = numerators * denominators - correlation * below * denominator_above
    constant = np.maximum(numerators**2 - below**2, 0)
    lows = np.nan_to_num(constant / (linear + np.sqrt(np.maximum(linear**2 - quadratic * constant, 0))))
    return Limits(lows.min(1), np.minimum(1 / lows.max(1), 1))
