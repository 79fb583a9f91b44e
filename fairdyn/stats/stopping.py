"""Choosing a candidate within performance budgets, and measuring how much nearer to neutral it is."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import stdtrit

from fairdyn.stats.changes import ChangeAnalysis
from fairdyn.stats.estimate import Estimate, combine_estimates, subtract_estimates
from fairdyn.stats.intervals import TAIL_PROBABILITY, Interval, Limits, compute_difference_bounds, fold_limits
from fairdyn.stats.measurement import Measurement

# A cost that equals the budget up to fp32 rounding is within it.
_BUDGET_TOLERANCE = 1e-6
_JITTER_TAIL_PROBABILITY = 0.01

type RuleName = Literal["smallest_gap", "earliest"]


def compute_costs(values: np.ndarray, lower_is_better: bool) -> np.ndarray:
    """Return each candidate's loss against the last along the last axis: a relative rise, or an absolute fall."""
    reference = values[..., -1:]
    return values / reference - 1 if lower_is_better else reference - values


@np.errstate(all="ignore")
def is_within_budget(values: np.ndarray, lower_is_better: bool, budget: float) -> np.ndarray:
    return compute_costs(values, lower_is_better) <= budget + _BUDGET_TOLERANCE


def choose_candidate(distances: np.ndarray, is_eligible: np.ndarray, rule: RuleName) -> np.ndarray:
    """Return the index of the rule's choice along the last axis, whose last entry is the reference.

    `smallest_gap` takes the later candidate on a tie. `earliest` takes the first that is no worse than the reference.
    """
    if rule == "earliest":
        is_acceptable = is_eligible & (distances <= distances[..., -1:])
        is_acceptable[..., -1] = True
        return is_acceptable.argmax(-1)
    eligible_distances = np.where(is_eligible & ~np.isnan(distances), distances, np.inf)
    return distances.shape[-1] - 1 - eligible_distances[..., ::-1].argmin(-1)


def find_pareto_optimal(distances: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """Mark the candidates that no other matches in both `distances` and `losses` while beating them in one."""
    is_optimal = np.zeros(len(distances), bool)
    best = (np.inf, np.inf)
    for index in np.lexsort((losses, distances)):
        point = distances[index], losses[index]
        if np.isfinite(point).all() and (point[1] < best[1] or point == best):
            is_optimal[index], best = True, point
    return is_optimal


def summarize_cost(performance: Measurement, index: int, reference_index: int) -> Interval:
    """Return the paired interval of the performance that the candidate at `index` loses."""
    if not performance.metric.lower_is_better:
        return performance.summarize_difference(reference_index, index)
    pair = performance.estimate.select_checkpoints([index, reference_index])
    return combine_estimates(lambda values: compute_costs(values, True), pair).summarize(0, (-1, np.inf))


def excludes_untrained_model(performance: Measurement, budget: float) -> bool:
    """Return whether the budget on `performance`, whose last candidate is the reference, rules out an untrained model.

    With a declared chance level, the reference must be shown to beat it by more than the budget. Without one, some
    candidate must differ from the reference significantly and by more than the budget.
    """
    metric = performance.metric
    if metric.chance is not None:
        reference = performance.summarize()
        if reference.low is None or reference.high is None:
            return False
        if metric.lower_is_better:
            return reference.high * (1 + budget) < metric.chance
        return reference.low - budget > metric.chance
    costs = combine_estimates(lambda values: compute_costs(values, metric.lower_is_better), performance.estimate)
    costs = performance.allow_for_rare_events(costs)
    # A cost that is equal in all clusters has no interval, and is exact.
    is_significant = ~(costs.compute_p_values(0) > 2 * TAIL_PROBABILITY / len(costs.value))
    return performance.has_enough_clusters and bool((is_significant & (np.abs(costs.value) > budget)).any())


@dataclass(frozen=True)
class Fall:
    """The reference's distance from neutral less the candidate's.

    `relative` is that as a fraction of the reference's distance, and None if the reference may be neutral.
    """

    absolute: Interval
    relative: Interval | None


def compute_fall(gap: Measurement, index: int, reference_index: int) -> Fall:
    """Return how much nearer to neutral the candidate at `index` is than the one at `reference_index`."""
    neutral = gap.metric.neutral or 0.0
    if index == reference_index:
        return Fall(Interval(0.0, None, None), None)
    candidate, reference = (
        combine_estimates(lambda values: values - neutral, gap.estimate.select_checkpoints([side]))
        for side in (index, reference_index)
    )
    # |b| - |a| is the maximum over the sign of b of the minimum over the sign of a. Each of the four terms is linear,
    # so its t interval holds even where a or b is near zero.
    limits = np.empty((2, 2, 2))
    for row, reference_sign in enumerate((1, -1)):
        for column, candidate_sign in enumerate((1, -1)):
            term = subtract_estimates(_scale(reference, reference_sign), _scale(candidate, candidate_sign))
            limits[row, column] = np.ravel(gap.allow_for_rare_events(term).compute_limits())
    max_distance = max(abs(bound - neutral) for bound in gap.metric.bounds)
    low, high = np.clip(limits.min(1).max(0), *compute_difference_bounds((0, max_distance)))
    absolute = Interval.from_numbers(abs(reference.value[0]) - abs(candidate.value[0]), low, high)

    if not gap.limits.excludes(neutral)[reference_index]:
        return Fall(absolute, None)
    relative = _compute_relative_fall(candidate, reference, gap.event_variance)
    if relative and not gap.limits.excludes(neutral)[index]:
        relative = Interval(relative.value, relative.low, 1.0)
    return Fall(absolute, relative)


def _scale(estimate: Estimate, factor: float) -> Estimate:
    return combine_estimates(lambda values: factor * values, estimate)


def _compute_relative_fall(candidate: Estimate, reference: Estimate, event_variance: float) -> Interval | None:
    """Return 1 - |candidate / reference| with Fieller's interval, or None if that is unbounded."""
    numerator, denominator = candidate.value[0], reference.value[0]
    difference_variance = subtract_estimates(candidate, reference).variance[0]
    covariance = (candidate.variance[0] + reference.variance[0] - difference_variance) / 2
    degrees_of_freedom = np.fmin(candidate.degrees_of_freedom[0], reference.degrees_of_freedom[0])
    squared_critical_value = stdtrit(np.nan_to_num(degrees_of_freedom, nan=np.inf), TAIL_PROBABILITY) ** 2
    quadratic = denominator**2 - squared_critical_value * (reference.variance[0] + event_variance)
    linear = numerator * denominator - squared_critical_value * covariance
    constant = numerator**2 - squared_critical_value * (candidate.variance[0] + event_variance)
    if not quadratic > 0:
        return None
    root = np.sqrt(max(linear**2 - quadratic * constant, 0))
    low, high = map(float, fold_limits(Limits((linear - root) / quadratic, (linear + root) / quadratic), 0))
    return Interval.from_numbers(1 - abs(numerator / denominator), 1 - high, 1 - low)


def compute_jitter_threshold(trajectory: ChangeAnalysis, index: int, candidate_count: int, neutral: float) -> float:
    """Return the fall that the best of `candidate_count` checkpoints can show by jitter alone.

    It is 0 if the changes after the checkpoint at `index` lead away from neutral, since the fall then has a cause.
    """
    later_changes = [change for change in trajectory.changes if change.by > index]
    if later_changes and abs(later_changes[-1].level_after - neutral) > abs(later_changes[0].level_before - neutral):
        return 0.0
    tail_probability = _JITTER_TAIL_PROBABILITY / max(candidate_count, 1)
    return float(-stdtrit(trajectory.jitter_degrees_of_freedom, tail_probability) * np.sqrt(2) * trajectory.jitter)
