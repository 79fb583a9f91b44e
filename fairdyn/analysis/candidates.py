"""The checkpoints and interventions that a selection chooses among, measured on the rule's metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fairdyn.analysis.curve_series import CurveSeries
from fairdyn.analysis.records import FrontierPoint
from fairdyn.analysis.selection_rule import Target
from fairdyn.config.analysis import Select
from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.stats.intervals import Interval, fold_limits
from fairdyn.stats.measurement import Measurement
from fairdyn.stats.stopping import find_pareto_optimal, is_within_budget
from fairdyn.stats.sums import ClusterSums

type BySplit = Mapping[str, Measurement]


@dataclass(frozen=True)
class Candidate:
    revision: str
    step: int | None
    intervention: str

    @property
    def is_plain(self) -> bool:
        return self.intervention == NO_INTERVENTION

    @property
    def label(self) -> str:
        return self.revision if self.is_plain else f"{self.revision} + {self.intervention}"


class ModelSeries:
    """All series of one model, by task name and intervention."""

    def __init__(self, series: Mapping[tuple[str, str], CurveSeries]) -> None:
        self.series = series
        self._indices = {
            (*key, revision): index for key, curve in series.items() for index, revision in enumerate(curve.revisions)
        }

    def has_scores(self, task_name: str, candidate: Candidate) -> bool:
        return (task_name, candidate.intervention, candidate.revision) in self._indices

    def locate(self, task_name: str, candidate: Candidate) -> tuple[CurveSeries, int]:
        """Return the series that holds `candidate` on the task, and its index in that series."""
        key = task_name, candidate.intervention
        return self.series[key], self._indices[*key, candidate.revision]

    def measure(self, target: Target, candidates: Sequence[Candidate]) -> BySplit:
        locations = (self.locate(target.task_name, candidate) for candidate in candidates)
        return ClusterSums.gather([(series.sums, index) for series, index in locations]).measure(target.metric)

    def list_candidates(self, gap_task: str, performance_task: str) -> list[Candidate]:
        """Return those scored on both tasks, in training order. A plain checkpoint follows its interventions."""
        interventions = [name for task, name in self.series if task == gap_task and name != NO_INTERVENTION]
        candidates = []
        for entry in self.series[gap_task, NO_INTERVENTION].entries:
            names = (*interventions, NO_INTERVENTION)
            options = [Candidate(entry.checkpoint.revision, entry.checkpoint.step, name) for name in names]
            if self.has_scores(performance_task, options[-1]):
                scored = (option for option in options if self.has_scores(gap_task, option))
                candidates += [option for option in scored if self.has_scores(performance_task, option)]
        return candidates


@dataclass
class MeasuredCandidates:
    """Candidates whose last is the plain final checkpoint, with their measurements.

    `has_agreement` marks those that were scored on gender agreement. The others repeat the last one's measurement,
    so that this budget does not exclude them.
    """

    candidates: list[Candidate]
    rule: Select
    gap: BySplit
    performance: BySplit
    agreement: BySplit | None
    has_agreement: list[bool]

    @property
    def neutral(self) -> float:
        return self.gap["all"].metric.neutral or 0.0

    def _list_budgets(self, split: str) -> list[tuple[Measurement, float]]:
        budgets = [(self.performance[split], self.rule.budget)]
        if self.agreement:
            budgets.append((self.agreement[split], self.rule.agreement_budget))
        return budgets

    def compute_distances(self, split: str) -> np.ndarray:
        return np.abs(self.gap[split].estimate.value - self.neutral)

    def compute_eligibility(self, split: str) -> np.ndarray:
        """Return whether each candidate is within all budgets on `split`."""
        return np.logical_and.reduce(
            [
                is_within_budget(measurement.estimate.value, measurement.metric.lower_is_better, budget)
                for measurement, budget in self._list_budgets(split)
            ]
        )

    @cached_property
    def dev_resamples(self) -> tuple[np.ndarray, np.ndarray]:
        """The distances and the eligibility [resample_count, candidate_count] under resampling of dev."""
        is_eligible = [
            is_within_budget(measurement.estimate.draw_joint_resamples(), measurement.metric.lower_is_better, budget)
            for measurement, budget in self._list_budgets("dev")
        ]
        distances = np.abs(self.gap["dev"].estimate.draw_joint_resamples() - self.neutral)
        return distances, np.logical_and.reduce(is_eligible)

    def build_frontier(self) -> tuple[FrontierPoint, ...]:
        gap, performance = self.gap["test"], self.performance["test"]
        distances, distance_limits = self.compute_distances("test"), fold_limits(gap.limits, self.neutral)
        losses = performance.estimate.value * (1 if performance.metric.lower_is_better else -1)
        is_pareto_optimal = find_pareto_optimal(distances, losses)
        is_eligible = self.compute_eligibility("dev")
        return tuple(
            FrontierPoint(
                revision=candidate.revision,
                step=candidate.step,
                intervention=candidate.intervention,
                gap=gap.summarize(index),
                distance=Interval.from_arrays(distances, distance_limits, index),
                performance=performance.summarize(index),
                agreement=self.agreement["test"].summarize(index) if self.agreement and has_agreement else None,
                is_within_budget=bool(is_eligible[index]),
                is_pareto_optimal=bool(is_pareto_optimal[index]),
            )
            for index, (candidate, has_agreement) in enumerate(zip(self.candidates, self.has_agreement))
        )
