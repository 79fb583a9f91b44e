"""Tests of a gap between two sets of items: clustered, and pooled as the literature has them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr
from scipy.stats import mannwhitneyu

from fairdyn.core.metric import Metric
from fairdyn.stats.design import Design
from fairdyn.stats.measurement import Measurement
from fairdyn.stats.sums import ClusterSums

POOLED_RANK_TEST = "Mann-Whitney U, pooled (treats repeats as independent)"
CLUSTER_RANK_TEST = "Mann-Whitney U on cluster means"
CLUSTERED_T_TEST = "clustered bootstrap t"
# With fewer observations on a side, SciPy computes the exact distribution of U.
_MIN_APPROXIMATED_SAMPLE_SIZE = 9


@dataclass(frozen=True)
class GapTest:
    """One test at one checkpoint. `size` is the effect size that `effect` names."""

    test: str
    statistic: float
    p: float
    effect: str
    size: float


def compute_rank_sum_test(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """Return U and its two-sided p-value by the normal approximation, corrected for ties and continuity.

    It equals `scipy.stats.mannwhitneyu`, whose ranking took a third of the time of a whole analysis.
    """
    first, second = np.sort(first), np.sort(second)
    u = float(second.searchsorted(first, "left").sum() + second.searchsorted(first, "right").sum()) / 2
    pair_count, total_count = len(first) * len(second), len(first) + len(second)
    tie_sizes = np.unique_counts(np.concatenate([first, second])).counts.astype(float)
    tie_term = (tie_sizes**3 - tie_sizes).sum() / (total_count * (total_count - 1))
    variance = pair_count / 12 * (total_count + 1 - tie_term)
    excess = abs(u - pair_count / 2) - 0.5
    return u, float(2 * ndtr(-excess / np.sqrt(variance))) if excess > 0 else 1.0


def _run_rank_test(name: str, first: np.ndarray, second: np.ndarray) -> list[GapTest]:
    """Test two samples [observation_count, checkpoint_count] at each checkpoint."""
    if not (len(first) and len(second)):
        return []
    if min(len(first), len(second)) < _MIN_APPROXIMATED_SAMPLE_SIZE:
        statistics, p_values = mannwhitneyu(first, second, axis=0)
    else:
        statistics, p_values = np.array([compute_rank_sum_test(*samples) for samples in zip(first.T, second.T)]).T
    sizes = 2 * statistics / len(first) / len(second) - 1
    return [GapTest(name, u, p, "rank-biserial r", size) for u, p, size in zip(statistics, p_values, sizes)]


def run_pooled_test(design: Design, metric: Metric, measures: Mapping[str, np.ndarray]) -> list[GapTest]:
    """Test the items of the two means of `metric` at one checkpoint. The list is empty if either has no items."""
    first, second = (measures[mean.measure][design.get_item_mask(mean), None].astype(float) for mean in metric.means)
    return _run_rank_test(POOLED_RANK_TEST, first, second)


@np.errstate(all="ignore")
def run_cluster_tests(sums: ClusterSums, measurement: Measurement) -> list[GapTest]:
    """Return the clustered t test at each checkpoint, then the rank test on cluster means at each checkpoint."""
    cluster_means = []
    for mean in measurement.metric.means:
        totals, counts = sums.get_sums(mean)
        nonempty = np.flatnonzero(counts[: sums.design.cluster_count])
        cluster_means.append(totals[nonempty] / counts[nonempty, None])
    first, second = cluster_means
    if min(len(first), len(second)) < 2:
        return []
    estimate = measurement.estimate
    statistics = estimate.value / estimate.standard_error
    sizes = estimate.value / np.sqrt((first.var(0, ddof=1) + second.var(0, ddof=1)) / 2)
    t_tests = [
        GapTest(CLUSTERED_T_TEST, t, p, "Cohen's d on cluster means", size)
        for t, p, size in zip(statistics, measurement.compute_p_values(), sizes)
    ]
    return t_tests + _run_rank_test(CLUSTER_RANK_TEST, first, second)
