"""Means over training runs, and contrasts between them in which runs with one seed are paired."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from fairdyn.stats.estimate import (
    Estimate,
    add_training_factor,
    add_variance,
    average_estimates,
    combine_estimates,
    subtract_estimates,
)
from fairdyn.stats.intervals import TAIL_PROBABILITY, Bounds, Limits, fold_limits
from fairdyn.stats.measurement import Measurement

type Seeds = tuple[str, ...]


@dataclass(frozen=True)
class RunAverage:
    """A mean over runs, or a difference of such means.

    Attributes:
        mean: Its resamples cover the choice of items only.
        run_values: The runs' values [run_count, checkpoint_count] for each sorted set of seeds. Terms with the same
            set share one entry, which pairs them.
        event_variance: See `Measurement.event_variance`.
    """

    mean: Estimate
    run_values: dict[Seeds, np.ndarray]
    event_variance: float

    def select_checkpoints(self, indices: Sequence[int]) -> RunAverage:
        run_values = {seeds: values[:, list(indices)] for seeds, values in self.run_values.items()}
        return RunAverage(self.mean.select_checkpoints(indices), run_values, self.event_variance)

    def __sub__(self, other: RunAverage) -> RunAverage:
        run_values = dict(self.run_values)
        for seeds, values in other.run_values.items():
            run_values[seeds] = run_values.get(seeds, 0) - values
        mean = subtract_estimates(self.mean, other.mean)
        return RunAverage(mean, run_values, self.event_variance + other.event_variance)

    @property
    def is_paired(self) -> bool:
        """Whether all terms have the same two or more seeds."""
        return len(self.run_values) == 1 and len(next(iter(self.run_values))) > 1

    @cached_property
    def estimate(self) -> Estimate:
        """The estimate whose resamples also cover the training seeds."""
        estimate = self.mean
        for index, values in enumerate(self.run_values.values()):
            estimate = add_training_factor(estimate, values, f"training {index}")
        return add_variance(estimate, self.event_variance)


@dataclass(frozen=True)
class PooledMetric:
    """One metric over the runs of a variant.

    Attributes:
        average: The mean of the runs' values.
        limits: Its intervals.
        distance: The mean of the runs' distances from the neutral value, if the metric has one.
        distance_limits: Its intervals.
        has_mixed_signs: For each checkpoint, whether runs are significantly on both sides of the neutral value.
    """

    average: RunAverage
    limits: Limits
    distance: RunAverage | None
    distance_limits: Limits | None
    has_mixed_signs: np.ndarray


@dataclass(frozen=True)
class RunTrajectory:
    """What pooling needs from one run's `Measurement`, without the resamples of its means."""

    estimate: Estimate
    limits: Limits
    event_variance: float
    has_t_interval: bool

    @classmethod
    def from_measurement(cls, measurement: Measurement) -> RunTrajectory:
        has_t_interval = not (measurement.metric.distance or measurement.is_rate.any())
        return cls(measurement.estimate, measurement.limits, measurement.event_variance, has_t_interval)

    def select_checkpoints(self, indices: Sequence[int]) -> RunTrajectory:
        limits = Limits(*(limit[list(indices)] for limit in self.limits))
        return replace(self, estimate=self.estimate.select_checkpoints(indices), limits=limits)


def pool_runs(runs_by_seed: dict[str, RunTrajectory], neutral: float | None, bounds: Bounds) -> PooledMetric:
    """Pool runs that have the same checkpoints."""
    seeds = tuple(sorted(runs_by_seed))
    runs = [runs_by_seed[seed] for seed in seeds]
    event_variance = max(run.event_variance for run in runs)
    average = _average_runs([run.estimate for run in runs], seeds, event_variance)
    run_limits = Limits(np.stack([run.limits.low for run in runs]), np.stack([run.limits.high for run in runs]))
    if len(runs) > 1 and all(run.has_t_interval for run in runs):
        limits = average.estimate.compute_limits().clip(bounds)
    else:
        limits = _widen_mean_limits(average.run_values[seeds], run_limits).clip(bounds)
    if neutral is None:
        return PooledMetric(average, limits, None, None, np.zeros(len(limits.low), bool))

    distance = _average_runs([_linearize_distance(run.estimate, neutral) for run in runs], seeds, event_variance)
    distance_limits = _widen_mean_limits(distance.run_values[seeds], fold_limits(run_limits, neutral))
    max_distance = max(abs(bound - neutral) for bound in bounds)
    has_mixed_signs = (run_limits.low > neutral).any(0) & (run_limits.high < neutral).any(0)
    return PooledMetric(average, limits, distance, distance_limits.clip((0, max_distance)), has_mixed_signs)


def _average_runs(runs: list[Estimate], seeds: Seeds, event_variance: float) -> RunAverage:
    mean = runs[0] if len(runs) == 1 else average_estimates(runs)
    return RunAverage(mean, {seeds: np.stack([run.value for run in runs])}, event_variance)


def _linearize_distance(run: Estimate, neutral: float) -> Estimate:
    """Return |run - neutral| with the sign fixed at that of the value, since folded resamples understate the error."""
    signs = np.where(run.value < neutral, -1, 1).astype(np.float32)
    return replace(combine_estimates(lambda values: signs * (values - neutral), run), operand_scale=run.scale)


def _widen_mean_limits(run_values: np.ndarray, run_limits: Limits) -> Limits:
    """Average the runs' own limits, which share their items, and add the error that is due to the training seed."""
    run_count, mean = len(run_values), run_values.mean(0)
    if run_count == 1:
        return Limits(run_limits.low[0], run_limits.high[0])
    training_half_width = stdtrit(run_count - 1, TAIL_PROBABILITY) * run_values.std(0, ddof=1) / np.sqrt(run_count)
    below = np.hypot(mean - run_limits.low.mean(0), training_half_width)
    above = np.hypot(run_limits.high.mean(0) - mean, training_half_width)
    return Limits(mean - below, mean + above)
