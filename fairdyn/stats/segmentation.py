"""A trajectory as plateaus that are joined by ramps. A jump is a ramp between two adjacent checkpoints.

Optimal partitioning proposes many jumps. They are then merged into ramps or dropped, the weakest first, until each
is significant against both the sampling error and the run's own jitter.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import toeplitz
from scipy.special import stdtrit

from fairdyn.stats.estimate import Estimate
from fairdyn.stats.intervals import TAIL_PROBABILITY
from fairdyn.stats.ramps import Ramp, RampFitter, estimate_noise_scales, partition_into_jumps

# The lag-1 autocorrelation of the jitter is shrunk toward that of Pythia's published trajectories.
_PRIOR_AUTOCORRELATION = 0.2
_PRIOR_CHECKPOINT_COUNT = 10
_MAX_AUTOCORRELATION = 0.8
# Ramps whose residual sum of squares is within this many noise variances of the best form the confidence set.
_PROFILE_THRESHOLD = 9.5
_MIN_SHORTFALL_SHARE = 0.04


class Jitter(NamedTuple):
    variance: float
    autocorrelation: float


@dataclass(frozen=True)
class Contrast:
    """A weighted sum of the trajectory's values. Its error includes sampling error and jitter."""

    value: float
    standard_error: float
    degrees_of_freedom: float

    def compute_half_width(self, tail_probability: float = TAIL_PROBABILITY) -> float:
        return float(-stdtrit(self.degrees_of_freedom, tail_probability) * self.standard_error)


class NoisyTrajectory:
    """The values to segment, with their sampling covariance.

    Args:
        estimate: Finite values, and their resamples.
        steps: The training step of each value, or None to use their order only.
        min_noise: A lower bound on the noise scale, so that negligible curvature is not fitted.
        event_variance: Added to the variance of every contrast, for events too rare to be resampled.
    """

    def __init__(self, estimate: Estimate, steps: np.ndarray | None, min_noise: float, event_variance: float) -> None:
        self.values = estimate.value
        self.min_variance = max(min_noise, float(np.max(estimate.rounding_error))) ** 2
        self.event_variance = event_variance
        self.covariances = []
        for name, factor in estimate.factors.items():
            deviations = estimate.compute_deviations(name).astype(float)
            self.covariances.append((deviations.T @ deviations / len(deviations), max(factor.degrees_of_freedom, 1)))
        self.covariance = np.sum([covariance for covariance, _ in self.covariances], 0)
        # Half the mean sampling variance of the difference between two adjacent checkpoints.
        variances = np.diag(self.covariance)
        self.sampling_semivariance = float(np.mean((variances[1:] + variances[:-1]) / 2 - np.diag(self.covariance, 1)))
        self._steps = steps

    def doubles_step(self, ramp: Ramp) -> bool:
        """Return whether the training step at the end of `ramp` is at least twice that at its start."""
        return self._steps is not None and self._steps[ramp.end] >= 2 * self._steps[ramp.start]

    def create_fitter(self, jitter: Jitter) -> RampFitter:
        """Return a fitter for the lag-1 autocorrelation of the sampling error and `jitter` together.

        That sets the efficiency of the fit only. The significance of a size is judged with the full covariance.
        """
        sampling_variance = float(np.diag(self.covariance).mean() - self.covariance.mean())
        variance = sampling_variance + jitter.variance + self.min_variance
        semivariance = self.sampling_semivariance + jitter.variance * (1 - jitter.autocorrelation) + self.min_variance
        return RampFitter(
            self.values, self._steps, float(np.clip(1 - semivariance / variance, 0, _MAX_AUTOCORRELATION))
        )


class Segmentation:
    """The least-squares fit of `ramps`, which are ordered and do not overlap, to `trajectory`."""

    def __init__(self, trajectory: NoisyTrajectory, fitter: RampFitter, ramps: Sequence[Ramp]) -> None:
        self.fitter = fitter
        self.trajectory = trajectory
        self.ramps = list(ramps)
        count = len(trajectory.values)
        self._basis = np.stack([np.ones(count), *map(fitter.evaluate, ramps)], 1)
        whitened_basis = fitter.whiten(self._basis)
        # Row 0 gives the first level, and row k the size of ramp k - 1.
        self._coefficient_weights = np.linalg.solve(
            whitened_basis.T @ whitened_basis, whitened_basis.T @ fitter.whitening_matrix
        )
        self.fitted = self._basis @ (self._coefficient_weights @ trajectory.values)
        self.residuals = trajectory.values - self.fitted
        # A jump has a size. A longer ramp also has a length.
        self.degrees_of_freedom = count - 1 - sum(1 if ramp.is_jump else 2 for ramp in ramps)

    def _compute_mean_square(self, residuals: np.ndarray) -> float:
        return float(residuals @ residuals) / max(self.degrees_of_freedom, 1)

    @cached_property
    def _sampling_variance(self) -> float:
        """The part of the residual variance that sampling error is expected to cause."""
        basis, weights, covariance = self._basis, self._coefficient_weights, self.trajectory.covariance
        cross_term = np.sum((weights @ covariance) * basis.T)
        fitted_term = np.sum((weights @ covariance @ weights.T) * (basis.T @ basis))
        return float(np.trace(covariance) - 2 * cross_term + fitted_term) / max(len(basis) - len(weights), 1)

    @cached_property
    def jitter(self) -> Jitter:
        """The noise between checkpoints that more items would not remove."""
        residual_semivariance = self._compute_mean_square(np.diff(self.residuals)) / 2
        semivariance = max(residual_semivariance - self.trajectory.sampling_semivariance, 0)
        variance = max(self._compute_mean_square(self.residuals) - self._sampling_variance, 0)
        autocorrelation = self._shrink_autocorrelation(1 - semivariance / max(variance, semivariance, 1e-300))
        return Jitter(max(variance, semivariance / (1 - autocorrelation)), autocorrelation)

    def _shrink_autocorrelation(self, observed: float) -> float:
        count = len(self.residuals)
        total = count * observed + _PRIOR_CHECKPOINT_COUNT * _PRIOR_AUTOCORRELATION
        return float(np.clip(total / (count + _PRIOR_CHECKPOINT_COUNT), 0, _MAX_AUTOCORRELATION))

    @cached_property
    def _jitter_correlations(self) -> np.ndarray:
        return toeplitz(self.jitter.autocorrelation ** np.arange(len(self.residuals)))

    @cached_property
    def _innovations(self) -> np.ndarray:
        return self.fitter.whiten(self.residuals)

    @cached_property
    def noise_variance(self) -> float:
        """The variance of the whitened noise, which is the scale of the fitter's residual sums."""
        trajectory = self.trajectory
        return max(
            self._compute_mean_square(self._innovations), trajectory.sampling_semivariance, trajectory.min_variance
        )

    def get_window(self, first_index: int, last_index: int) -> tuple[int, int]:
        """Return the first and last checkpoint of the plateaus around the ramps `first_index` to `last_index`."""
        first = self.ramps[first_index - 1].end if first_index else 0
        has_next = last_index + 1 < len(self.ramps)
        return first, self.ramps[last_index + 1].start if has_next else len(self.fitted) - 1

    def estimate_size(self, first_index: int, last_index: int) -> Contrast:
        """Estimate the total size of the ramps `first_index` to `last_index`."""
        weights = self._coefficient_weights[first_index + 1 : last_index + 2].sum(0)
        return self._estimate_contrast(weights, self.get_window(first_index, last_index))

    def estimate_level(self, plateau_index: int) -> Contrast:
        """Estimate the level after the first `plateau_index` ramps."""
        weights = self._coefficient_weights[: plateau_index + 1].sum(0)
        return self._estimate_contrast(weights, self.get_window(plateau_index, plateau_index - 1))

    def estimate_recent_level(self, count: int) -> Contrast:
        """Estimate the mean of the last `count` values, or of the final plateau if that is shorter."""
        first, last = self.get_window(len(self.ramps), len(self.ramps) - 1)
        is_recent = np.arange(last + 1) >= max(first, last + 1 - count)
        return self._estimate_contrast(is_recent / is_recent.sum(), (first, last))

    def has_shortfall(self, index: int, size: float) -> bool:
        """Return whether a change of `size` is less complete at `index` than at the next two checkpoints."""
        later = self.trajectory.values[index + 1 : index + 3]
        shortfall = np.sign(size) * (later.mean() - self.trajectory.values[index]) if len(later) else 0
        return bool(shortfall > _MIN_SHORTFALL_SHARE * abs(size))

    def _estimate_contrast(self, weights: np.ndarray, window: tuple[int, int]) -> Contrast:
        # Jitter differs between the phases of a run, so use that of the window where it is the larger.
        local_residuals = self.residuals[window[0] : window[1] + 1]
        local_excess = float(np.mean(local_residuals**2)) - self._sampling_variance
        jitter_variance = max(self.jitter.variance, local_excess) * (weights @ self._jitter_correlations @ weights)
        components = [(weights @ covariance @ weights, count) for covariance, count in self.trajectory.covariances]
        components.append((jitter_variance, max(self.degrees_of_freedom, 1)))
        variance = sum(component for component, _ in components) + 2 * self.trajectory.event_variance
        denominator = sum(component**2 / count for component, count in components)
        degrees_of_freedom = max(variance**2 / denominator, 1) if denominator > 0 else np.inf
        return Contrast(float(weights @ self.trajectory.values), max(variance, 0) ** 0.5, degrees_of_freedom)

    def compute_variance_inflation(self, lengths: np.ndarray) -> np.ndarray:
        """Return about how much the autocorrelation that whitening leaves inflates a sum of `lengths` innovations."""
        innovations = self._innovations
        autocorrelation = self._shrink_autocorrelation(
            innovations[1:] @ innovations[:-1] / max(innovations @ innovations, 1e-300)
        )
        long_run_excess = 2 * autocorrelation / (1 - autocorrelation)
        return 1 + long_run_excess * (lengths - 1) / (lengths + long_run_excess)

    def list_plausible_ramps(self, index: int) -> list[Ramp]:
        """Return the 95% confidence set for the ramp at `index`, best fit first."""
        first, last = self.get_window(index, index)
        residual_sums = self.fitter.compute_residual_sums(first, last)
        offsets = np.arange(last - first + 1)
        inflation = self.compute_variance_inflation(np.maximum(offsets - offsets[:, None], 1))
        small_sample_factor = 1 + 3 / max(self.degrees_of_freedom, 1)
        threshold = _PROFILE_THRESHOLD * small_sample_factor * inflation * self.noise_variance
        axes, starts, ends = np.nonzero(residual_sums - residual_sums.min() <= threshold)
        order = np.argsort(residual_sums[axes, starts, ends], kind="stable")
        return [Ramp(first + int(starts[i]), first + int(ends[i]), int(axes[i])) for i in order]


def segment_trajectory(trajectory: NoisyTrajectory, tail_probability: float) -> Segmentation:
    """Return the segmentation in which each ramp's size is significant at the one-sided `tail_probability`."""
    noise_variance = max(min(estimate_noise_scales(trajectory.values)) ** 2, trajectory.min_variance)
    jumps = partition_into_jumps(trajectory.values, 1.5 * np.log(len(trajectory.values)) * noise_variance)
    # The jitter is first estimated from the steps between checkpoints, and then from the residuals of that fit.
    excess_variance = max(max(estimate_noise_scales(trajectory.values)) ** 2 - trajectory.sampling_semivariance, 0)
    initial_fitter = trajectory.create_fitter(Jitter(excess_variance, _PRIOR_AUTOCORRELATION))
    initial = prune_ramps(trajectory, initial_fitter, jumps, tail_probability)
    return prune_ramps(trajectory, trajectory.create_fitter(initial.jitter), initial.ramps, tail_probability)


def prune_ramps(
    trajectory: NoisyTrajectory, fitter: RampFitter, ramps: list[Ramp], tail_probability: float
) -> Segmentation:
    """Refit `ramps`, and merge or drop them until each is significant at the one-sided `tail_probability`."""
    while True:
        segmentation = Segmentation(trajectory, fitter, _refit_ramps(fitter, ramps, len(trajectory.values)))
        if not ramps:
            return segmentation
        ramps = _merge_closest_pair(segmentation, tail_probability) or _drop_weakest(segmentation, tail_probability)
        if len(ramps) == len(segmentation.ramps):
            return segmentation


def _refit_ramps(fitter: RampFitter, ramps: list[Ramp], value_count: int) -> list[Ramp]:
    """Move each ramp to its best position between its neighbors."""
    ramps = list(ramps)
    for index in range(len(ramps)):
        first = ramps[index - 1].end if index else 0
        last = ramps[index + 1].start if index + 1 < len(ramps) else value_count - 1
        ramps[index] = fitter.fit_ramp(first, last).ramp
    return ramps


def _merge_closest_pair(segmentation: Segmentation, tail_probability: float) -> list[Ramp] | None:
    """Replace the two adjacent ramps that one ramp fits best; None if every pair is significantly better as two."""
    ramps, fitter = segmentation.ramps, segmentation.fitter
    merges = []
    for index in range(len(ramps) - 1):
        first, last = segmentation.get_window(index, index + 1)
        merged = fitter.fit_ramp(first, last)
        residuals = fitter.whiten(segmentation.residuals[first : last + 1])
        inflation = segmentation.compute_variance_inflation(np.array(merged.ramp.end - merged.ramp.start))
        merges.append((float((merged.residual_sum - residuals @ residuals) / inflation), index, merged.ramp))
    if not merges:
        return None
    loss, index, ramp = min(merges)
    if segmentation.degrees_of_freedom >= 1:
        critical_value = stdtrit(segmentation.degrees_of_freedom, tail_probability)
        if loss > critical_value**2 * segmentation.noise_variance:
            return None
    return [*ramps[:index], ramp, *ramps[index + 2 :]]


def _drop_weakest(segmentation: Segmentation, tail_probability: float) -> list[Ramp]:
    """Return the ramps without the least significant one, or all of them if that one is significant."""
    ramps = segmentation.ramps
    sizes = [segmentation.estimate_size(index, index) for index in range(len(ramps))]
    strengths = [abs(size.value) / max(size.compute_half_width(tail_probability), 1e-300) for size in sizes]
    index = int(np.argmin(strengths))
    return ramps if strengths[index] > 1 else [*ramps[:index], *ramps[index + 1 :]]
