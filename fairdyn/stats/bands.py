"""The critical value of a band that holds a whole trajectory."""

from functools import lru_cache

import numpy as np

from fairdyn.stats.estimate import Estimate, create_generator
from fairdyn.stats.intervals import CONFIDENCE_LEVEL

# A factor with fewer degrees of freedom has a noisy variance, so its draws are simulated.
_MIN_RESAMPLED_DEGREES_OF_FREEDOM = 30


def compute_band_critical_value(estimate: Estimate) -> float | None:
    """Return the 95% quantile of each resample's largest |t|; None if under two checkpoints have a standard error."""
    is_usable = np.isfinite(estimate.standard_error)
    if is_usable.sum() < 2:
        return None
    shift, variance = np.zeros((2, estimate.resample_count, is_usable.sum()), np.float32)
    for name, factor in estimate.factors.items():
        deviations = estimate.compute_deviations(name)[:, is_usable]
        factor_variance = estimate.variances[name][is_usable].astype(np.float32)
        if factor.degrees_of_freedom >= _MIN_RESAMPLED_DEGREES_OF_FREEDOM:
            shift += deviations
            variance += factor_variance
        else:
            means, variance_ratios = _simulate_factor(deviations, factor.degrees_of_freedom, len(shift), name)
            shift += means * np.sqrt(factor_variance)
            variance += variance_ratios * factor_variance
    max_t = (np.abs(shift) / np.sqrt(variance)).max(1)
    return float(np.quantile(max_t, CONFIDENCE_LEVEL))


def _simulate_factor(
    deviations: np.ndarray, degrees_of_freedom: int, resample_count: int, factor_name: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return standardized means and variances [resample_count, checkpoint_count] of a factor with few levels.

    Few levels cannot estimate a correlation for each pair of checkpoints, so all pairs get the observed mean.
    """
    checkpoint_count = deviations.shape[1]
    normalized = deviations / np.maximum(np.linalg.norm(deviations, axis=0), 1e-30)
    off_diagonal_sum = (normalized.sum(1) ** 2).sum() - (normalized**2).sum()
    correlation = float(np.clip(off_diagonal_sum / (checkpoint_count * (checkpoint_count - 1)), 0, 1))
    noise = _draw_noise(factor_name, degrees_of_freedom + 1, resample_count, checkpoint_count)
    means, *levels = (
        correlation**0.5 * common + (1 - correlation) ** 0.5 * independent for common, independent in noise
    )
    return means, np.asarray(sum(level**2 for level in levels)) / np.float32(degrees_of_freedom)


@lru_cache(maxsize=1)
def _draw_noise(
    factor_name: str, draw_count: int, resample_count: int, checkpoint_count: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return pairs of standard normal draws: one column that all checkpoints share, and one column for each."""
    generator = create_generator("band", factor_name)
    return [
        (
            generator.standard_normal((resample_count, 1), np.float32),
            generator.standard_normal((resample_count, checkpoint_count), np.float32),
        )
        for _ in range(draw_count)
    ]
