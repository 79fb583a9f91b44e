"""A trajectory with its resamples, and the t intervals that follow from them."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from fairdyn.stats.intervals import TAIL_PROBABILITY, UNBOUNDED, Bounds, Interval, Limits

_RELATIVE_ROUNDING_ERROR = 3e-7
_MIN_ROUNDING_ERROR = 1e-8


def create_generator(*names: str | int) -> np.random.Generator:
    """Return a generator seeded by `names` alone, so that reports repeat and contrasts between runs are paired."""
    return np.random.default_rng(zlib.crc32(repr(names).encode()))


def compute_replicate_weights(level_count: int) -> np.ndarray:
    """Return one row of weights [level_count, level_count] for each level of a factor with G levels.

    The mean squared deviation of the weighted means is exactly the bootstrap variance times G / (G - 1).
    """
    return 1 + (level_count * np.eye(level_count) - 1) / np.sqrt(level_count - 1)


class Factor(NamedTuple):
    """The trajectory with one source of sampling error redrawn.

    Attributes:
        draws: [draw_count, checkpoint_count].
        degrees_of_freedom: Those of the factor's variance.
        is_replicated: Whether the rows come from `compute_replicate_weights` and not from random resamples.
    """

    draws: np.ndarray
    degrees_of_freedom: int
    is_replicated: bool = False


@dataclass
class Estimate:
    """One quantity at several checkpoints.

    Attributes:
        value: [checkpoint_count].
        factors: The resamples for each independent source of error, by name.
        resample_count: The number of draws of a factor that is resampled at random.
        operand_scale: The magnitude of the numbers that `value` is a difference of, which sets its rounding error.
    """

    value: np.ndarray
    factors: dict[str, Factor]
    resample_count: int
    operand_scale: float | np.ndarray = 0.0

    def select_checkpoints(self, indices: Sequence[int]) -> Estimate:
        if list(indices) == list(range(len(self.value))):
            return self
        selected = combine_estimates(lambda values: values[..., list(indices)], self)
        return replace(selected, operand_scale=self.scale[list(indices)])

    @property
    def scale(self) -> np.ndarray:
        return np.fmax(np.abs(self.value), self.operand_scale)

    @property
    def rounding_error(self) -> np.ndarray:
        """Differences below this are caused by fp32 arithmetic in the scores or in the resamples."""
        return np.maximum(_RELATIVE_ROUNDING_ERROR * self.scale, _MIN_ROUNDING_ERROR)

    def compute_deviations(self, factor_name: str) -> np.ndarray:
        """Return a factor's draws minus the value. A draw in which a ratio is undefined counts as zero."""
        draws = self.factors[factor_name].draws
        deviations = draws - self.value.astype(draws.dtype)
        if np.isfinite(deviations.sum()):
            return deviations
        return np.nan_to_num(deviations, nan=0, posinf=0, neginf=0)

    @cached_property
    def variances(self) -> dict[str, np.ndarray]:
        """The variance [checkpoint_count] that is due to each factor."""
        variances = {}
        for name in self.factors:
            deviations = self.compute_deviations(name)
            variances[name] = np.einsum("ij,ij->j", deviations, deviations).astype(float) / len(deviations)
        return variances

    @cached_property
    def variance(self) -> np.ndarray:
        return sum(self.variances.values(), np.zeros_like(self.value))

    @property
    def min_degrees_of_freedom(self) -> int:
        """Those of the factor with the fewest levels. Below 1 there is no interval."""
        return min(factor.degrees_of_freedom for factor in self.factors.values())

    @cached_property
    def standard_error(self) -> np.ndarray:
        """NaN where there are too few clusters, or where the resamples differ by rounding error only."""
        error = np.sqrt(self.variance)
        is_usable = np.isfinite(error) & (error > self.rounding_error) & (self.min_degrees_of_freedom >= 1)
        return np.where(is_usable, error, np.nan)

    @cached_property
    def degrees_of_freedom(self) -> np.ndarray:
        """Satterthwaite's approximation for the sum of the factors' variances."""
        denominator = np.full_like(self.value, 1e-300)
        for name, variance in self.variances.items():
            denominator += variance**2 / max(self.factors[name].degrees_of_freedom, 1)
        return self.standard_error**4 / denominator

    def compute_limits(self, tail_probability: float | np.ndarray = TAIL_PROBABILITY) -> Limits:
        """Return the t interval that leaves `tail_probability` on each side."""
        half_width = -stdtrit(self.degrees_of_freedom, tail_probability) * self.standard_error
        return Limits(self.value - half_width, self.value + half_width)

    def compute_p_values(self, null_value: float) -> np.ndarray:
        """Return the two-sided p-values of the t test against `null_value`."""
        return 2 * stdtr(self.degrees_of_freedom, -np.abs(self.value - null_value) / self.standard_error)

    def summarize(self, index: int = -1, bounds: Bounds = UNBOUNDED) -> Interval:
        """Return the t interval of the checkpoint at `index`, clipped to `bounds`."""
        return Interval.from_arrays(self.value, self.compute_limits().clip(bounds), index)

    def draw_joint_resamples(self) -> np.ndarray:
        """Return resamples [resample_count, checkpoint_count] with every factor redrawn at once."""
        draws = np.tile(self.value, (self.resample_count, 1))
        for name, factor in self.factors.items():
            deviations = self.compute_deviations(name)
            if factor.is_replicated:
                mixing = create_generator(name).standard_normal((self.resample_count, len(deviations)))
                deviations = mixing @ deviations / np.sqrt(len(deviations))
            draws += deviations
        return draws


@np.errstate(all="ignore")
def combine_estimates(function: Callable[..., np.ndarray], *operands: Estimate) -> Estimate:
    """Apply `function` to the operands' values, and to their draws factor by factor.

    The last axis of its arguments is the checkpoints. An operand that lacks a factor is constant in it.
    """
    factors = {}
    for name in dict.fromkeys(name for operand in operands for name in operand.factors):
        operand_factors = [operand.factors[name] for operand in operands if name in operand.factors]
        arguments = [operand.factors[name].draws if name in operand.factors else operand.value for operand in operands]
        degrees_of_freedom = min(factor.degrees_of_freedom for factor in operand_factors)
        factors[name] = Factor(function(*arguments), degrees_of_freedom, operand_factors[0].is_replicated)
    return Estimate(function(*(operand.value for operand in operands)), factors, operands[0].resample_count)


def subtract_estimates(minuend: Estimate, subtrahend: Estimate) -> Estimate:
    difference = combine_estimates(np.subtract, minuend, subtrahend)
    return replace(difference, operand_scale=np.fmax(minuend.scale, subtrahend.scale))


def add_variance(estimate: Estimate, variance: float) -> Estimate:
    """Return `estimate` with one more factor, whose variance is `variance` at every checkpoint."""
    if not variance:
        return estimate
    draws = estimate.value + np.array([[1], [-1]]) * variance**0.5
    factor = Factor(draws, estimate.min_degrees_of_freedom, is_replicated=True)
    return replace(estimate, factors=estimate.factors | {"unobserved events": factor})


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    return combine_estimates(lambda *values: np.asarray(sum(values)) / len(values), *estimates)


def add_training_factor(mean: Estimate, run_values: np.ndarray, factor_name: str) -> Estimate:
    """Add the variance between training seeds to `mean`, the average of `run_values` [run_count, checkpoint_count]."""
    run_count = len(run_values)
    if run_count < 2:
        return mean
    draws = compute_replicate_weights(run_count) @ run_values / run_count
    factor = Factor(draws, run_count - 1, is_replicated=True)
    return replace(mean, factors=mean.factors | {factor_name: factor})
