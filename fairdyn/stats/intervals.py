"""A point estimate with its confidence limits."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

CONFIDENCE_LEVEL = 0.95
TAIL_PROBABILITY = (1 - CONFIDENCE_LEVEL) / 2
UNBOUNDED = (-math.inf, math.inf)

type Bounds = tuple[float, float]


class Limits(NamedTuple):
    """Confidence limits [checkpoint_count]; NaN where there is no interval."""

    low: np.ndarray
    high: np.ndarray

    def clip(self, bounds: Bounds) -> Limits:
        return Limits(np.clip(self.low, *bounds), np.clip(self.high, *bounds))

    def excludes(self, value: float) -> np.ndarray:
        """Return whether each interval exists and does not contain `value`."""
        return (self.low > value) | (self.high < value)


@dataclass(frozen=True)
class Interval:
    """One value with its confidence limits. None stands for a value or a limit that is undefined."""

    value: float | None
    low: float | None
    high: float | None

    @classmethod
    def from_numbers(cls, value: float, low: float, high: float) -> Interval:
        """Build an interval in which NaN and infinity are None."""
        return cls(*(float(number) if math.isfinite(number) else None for number in (value, low, high)))

    @classmethod
    def from_arrays(cls, values: np.ndarray, limits: Limits, index: int) -> Interval:
        """Build the interval of the checkpoint at `index`."""
        return cls.from_numbers(values[index], limits.low[index], limits.high[index])


def compute_difference_bounds(bounds: Bounds) -> Bounds:
    """Return the range of the difference between two values that lie within `bounds`."""
    return bounds[0] - bounds[1], bounds[1] - bounds[0]


def fold_limits(limits: Limits, neutral: float) -> Limits:
    """Return the range of |x - neutral| for x within `limits`."""
    low, high = limits.low - neutral, limits.high - neutral
    return Limits(np.maximum(np.maximum(low, -high), 0), np.maximum(-low, high))
