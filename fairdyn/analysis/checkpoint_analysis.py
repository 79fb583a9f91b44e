"""The analysis of one new checkpoint during training, at a cost that does not depend on those already stored."""

from collections.abc import Mapping

import numpy as np

from fairdyn.core.metric import Metric
from fairdyn.stats.design import Design
from fairdyn.stats.intervals import CONFIDENCE_LEVEL, Interval
from fairdyn.stats.sums import ClusterSums
from fairdyn.tasks.base import Benchmark


def build_design(task: Benchmark, resample_count: int) -> Design:
    """Return the design of `task`. The wordings of one family share their resamples."""
    return Design(task.items, task.get_metrics(), resample_count, task.family)


class CheckpointAnalysis:
    """One checkpoint on one task. Its numbers equal those of the checkpoint's rows in metrics.csv."""

    def __init__(self, sums: ClusterSums) -> None:
        self._sums = sums

    def compute_charted_values(self) -> dict[tuple[str, str], float]:
        """Return the value on the split `all` of each charted metric that is defined, by name and group."""
        values = {}
        for metric in self._sums.design.metrics:
            if metric.charted and np.isfinite(value := self._sums.measure(metric)["all"].estimate.value[0]):
                values[metric.name, metric.group] = float(value)
        return values

    def compute_interval(self, metric: Metric, split: str = "all", level: float = CONFIDENCE_LEVEL) -> Interval:
        """Return the two-sided interval of `metric` on `split`, with the confidence `level`."""
        return self._sums.measure(metric)[split].summarize(0, (1 - level) / 2)


class CheckpointAnalyzer:
    """Holds the design and the resamples of `task`, so that they are built once for all checkpoints."""

    def __init__(self, task: Benchmark, resample_count: int) -> None:
        self._task = task
        self._design = build_design(task, resample_count)

    def analyze(self, unit_columns: Mapping[str, np.ndarray]) -> CheckpointAnalysis:
        """Analyze the columns of one unit, as they are stored."""
        return CheckpointAnalysis(ClusterSums(self._design, [self._task.compute_measures(unit_columns)]))
