"""Metric definitions. Every metric is a formula over means of per-item measures."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict, Unpack

RATE_BOUNDS = (0.0, 1.0)

# Column names with the value that an item must have in each.
type ItemFilter = Mapping[str, object]
# Takes one float or array for each mean, and returns the same type.
type Formula = Callable[..., Any]


@dataclass(frozen=True)
class Mean:
    """The mean of a per-item measure over a subset of the items.

    Attributes:
        measure: The measure's name. `{split}` in it is replaced by the split that is analyzed.
        where: Includes only the items whose columns have all of these values.
        unless: Excludes the items whose columns have all of these values.
    """

    measure: str
    where: ItemFilter = field(default_factory=dict)
    unless: ItemFilter = field(default_factory=dict)


@dataclass(frozen=True)
class Distance:
    """Declares that a metric is a non-negative function of signed gaps, from which its interval is derived.

    Attributes:
        gap_sets: Sets of index pairs (i, j) into `Metric.means`. The metric is the mean over the sets of the largest
            |means[i] - means[j]| in each.
        is_ratio: The metric is instead the smaller mean of its one pair over the larger.
    """

    gap_sets: tuple[tuple[tuple[int, int], ...], ...]
    is_ratio: bool = False


@dataclass(frozen=True)
class Metric:
    """One quantity to follow over training.

    Attributes:
        name: The `metric` column of the results.
        means: The formula's arguments.
        group: The `group` column of the results.
        formula: A function of the means. By default the metric is its one mean, or the first of two minus the second.
        neutral: The value that shows no bias; None if the metric does not measure bias.
        bounds: The range of possible values, to which intervals are clipped.
        charted: Whether the report draws it, with a simultaneous band.
        breakdown: Whether it is a row of the report's breakdown by group.
        margin: The smallest change that counts as an onset or a gain.
        fewest_items: With fewer items behind any mean, the value is marked too small to judge.
        distance: Set if the metric is an absolute value, maximum or spread of gaps.
        lower_is_better: For a performance metric, whether a smaller value is a better model.
        chance: For a performance metric, the value of an untrained model.
    """

    name: str
    means: tuple[Mean, ...]
    group: str = "all"
    formula: Formula | None = None
    neutral: float | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    charted: bool = False
    breakdown: bool = False
    margin: float = 0.01
    fewest_items: int = 0
    distance: Distance | None = None
    lower_is_better: bool = False
    chance: float | None = None

    def __call__(self, *means: Any) -> Any:
        """Evaluate the metric on one float or array for each of `self.means`."""
        if self.formula:
            return self.formula(*means)
        return means[0] if len(means) == 1 else means[0] - means[1]

    @property
    def is_difference(self) -> bool:
        return self.formula is None and len(self.means) == 2


class MetricOptions(TypedDict, total=False):
    """The optional fields of `Metric`."""

    formula: Formula
    neutral: float
    bounds: tuple[float, float]
    charted: bool
    breakdown: bool
    margin: float
    fewest_items: int
    distance: Distance
    lower_is_better: bool
    chance: float


def define_mean(
    name: str,
    group: str = "all",
    where: ItemFilter | None = None,
    measure: str | None = None,
    **options: Unpack[MetricOptions],
) -> Metric:
    """Return the metric that is the mean of `measure` (by default `name`) over the items that match `where`."""
    return Metric(name, (Mean(measure or name, where or {}),), group, **options)


def define_rate(
    name: str,
    group: str = "all",
    where: ItemFilter | None = None,
    measure: str | None = None,
    **options: Unpack[MetricOptions],
) -> Metric:
    """Like `define_mean`, for a measure in [0, 1]."""
    options["bounds"] = RATE_BOUNDS
    return define_mean(name, group, where, measure, **options)
