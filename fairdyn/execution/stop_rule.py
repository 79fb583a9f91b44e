"""The rule by which the Trainer callback ends training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fairdyn.analysis.checkpoint_analysis import CheckpointAnalysis
from fairdyn.analysis.metric_lookup import find_metric
from fairdyn.core.errors import InputError
from fairdyn.core.work import Unit
from fairdyn.tasks.base import Benchmark


@dataclass(frozen=True)
class StopRule:
    """Stops training once a bias is shown, on the dev split, to be further than `beyond` from its unbiased value.

    Args:
        task: The name of one of the callback's tasks.
        beyond: The tolerated distance from the metric's unbiased value, in the metric's units.
        metric: The name of a metric of bias. The default is the task's headline.
        group: The metric's group, where it has several.
        alpha: The probability of ever stopping wrongly. It is divided equally among all evaluations of the run.
    """

    task: str
    beyond: float
    metric: str | None = None
    group: str | None = None
    alpha: float = 0.05


class StopCondition:
    """`rule`, resolved against the callback's `tasks`. Raises `InputError` if it is invalid for them."""

    def __init__(self, rule: StopRule, tasks: Sequence[Benchmark]) -> None:
        if not 0 < rule.alpha < 1:
            raise InputError(f"stop.alpha must be in (0, 1), got {rule.alpha}")
        if not rule.beyond >= 0:
            raise InputError(f"stop.beyond must be at least 0, got {rule.beyond}")
        tasks_by_name = {task.name: task for task in tasks}
        if rule.task not in tasks_by_name:
            raise InputError(f"stop.task is {rule.task!r}, which is not among the tasks: {', '.join(tasks_by_name)}")
        self._rule = rule
        self._metric = find_metric(tasks_by_name[rule.task], rule.metric, rule.group)
        if self._metric.neutral is None:
            raise InputError(f"stop.metric must be a measure of bias, which {self._metric.name} is not")
        self._tolerated_low = self._metric.neutral - rule.beyond
        self._tolerated_high = self._metric.neutral + rule.beyond

    def is_met(self, analyses: Mapping[Unit, CheckpointAnalysis], evaluation_count: int) -> bool:
        """Return whether the unmodified model's interval on dev lies wholly outside the tolerated range.

        The interval has the Bonferroni level for `evaluation_count` evaluations.
        """
        for unit, analysis in analyses.items():
            if unit.task == self._rule.task and unit.spec.intervention is None:
                interval = analysis.compute_interval(self._metric, "dev", 1 - self._rule.alpha / evaluation_count)
                if interval.low is not None and interval.high is not None:
                    return interval.low > self._tolerated_high or interval.high < self._tolerated_low
        return False
