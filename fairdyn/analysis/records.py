"""Typed findings. `model`, `task` and `intervention` are the names that the metrics table shows."""

from dataclasses import dataclass, field
from enum import StrEnum

from fairdyn.analysis.cautions import Caution
from fairdyn.config.analysis import Select
from fairdyn.stats.changes import Direction
from fairdyn.stats.intervals import Interval


@dataclass(frozen=True)
class Change:
    """A jump or a ramp in a curve's headline metric, on the split `all`.

    With 95% confidence it starts after the revision `after` and is complete by `by`. `at` first shows it, and
    `step` is the step of `at`. `size` is `level_after - level_before`, with the interval `low` to `high`.
    With the same confidence, half of the change is complete by `half_by`.
    """

    model: str
    task: str
    intervention: str
    metric: str
    group: str
    at: str
    after: str
    by: str
    step: int | None
    after_step: int | None
    by_step: int | None
    shape: str  # "jump" or "ramp"
    direction: Direction
    size: float
    low: float
    high: float
    level_before: float
    level_after: float
    is_onset: bool
    half_by: str
    half_by_step: int | None


@dataclass(frozen=True)
class Onset:
    """The change that accounts for a curve's final bias, or the `reason` why there is none.

    `early_level` is the level before the change, `change` its size, and `share` the fraction of the final distance
    from the neutral value that it accounts for.
    """

    model: str
    task: str
    intervention: str
    metric: str
    group: str
    margin: float
    step: int | None = None
    at: str | None = None
    after: str | None = None
    by: str | None = None
    early_level: float | None = None
    change: float | None = None
    share: float | None = None
    reason: Caution | None = None


@dataclass(frozen=True)
class WorstGroup:
    """The group that is most clearly away from the neutral value at the final checkpoint.

    `interval` is simultaneous over `group_count` groups. No group is shown to be biased unless `is_significant`.
    """

    metric: str
    group: str
    interval: Interval
    group_count: int
    is_significant: bool


@dataclass(frozen=True)
class CurveSummary:
    """What is known about one curve besides its rows. `metric` and `group` name its headline, if it has one."""

    model: str
    task: str
    intervention: str
    metric: str | None
    group: str | None
    worst_group: WorstGroup | None
    small_groups: tuple[str, ...]
    cautions: tuple[Caution, ...]


class Verdict(StrEnum):
    GAIN = "gain"
    NO_GAIN_SHOWN = "no gain shown"
    FINAL = "final"
    NOT_POSSIBLE = "not possible"


@dataclass(frozen=True)
class MetricReference:
    task: str
    metric: str
    group: str = "all"


@dataclass(frozen=True)
class Outcome:
    """One candidate against a reference candidate, with paired intervals.

    `fall` is the reference's distance from neutral less the candidate's, and `final_gap` is the reference's gap.
    A positive cost is a loss. `shown` is true if the fall counts as a gain; otherwise `reason` says why not.
    """

    revision: str
    step: int | None
    intervention: str
    chosen_gap: Interval
    final_gap: Interval
    fall: Interval
    relative_fall: Interval | None
    performance_cost: Interval | None
    agreement_cost: Interval | None
    shown: bool
    reason: Caution | None


@dataclass(frozen=True)
class Choice:
    """What a rule chose on dev among some candidates, against the plain final checkpoint.

    `held_out` is scored on test; `in_sample` is chosen and scored on all items. `win_share` is the fraction of
    resamples that give the same choice, and `other_templates` repeats `held_out` under each other wording.
    """

    verdict: Verdict
    reason: Caution | None
    held_out: Outcome
    in_sample: Outcome
    win_share: float
    wins: dict[str, float]
    other_templates: dict[str, Outcome]
    cautions: tuple[Caution, ...]


@dataclass(frozen=True)
class FrontierPoint:
    """One checkpoint under one intervention. The intervals are on test; `is_within_budget` is decided on dev.

    `distance` is the gap's distance from neutral. `is_pareto_optimal` refers to distance and performance on test.
    """

    revision: str
    step: int | None
    intervention: str
    gap: Interval
    distance: Interval
    performance: Interval
    agreement: Interval | None
    is_within_budget: bool
    is_pareto_optimal: bool


@dataclass(frozen=True)
class Selection:
    """One model under one rule.

    `early_stop` chooses among the plain checkpoints, and is None only if `reason` says why no selection is possible.
    If interventions were scored, `overall` chooses among all checkpoints and methods, `by_intervention` holds each
    method's own choice, and `against_early_stop` contrasts `overall` with `early_stop` on test.
    If `is_cost_relative`, the budget and the performance costs are fractions of the reference's value (perplexity).
    """

    model: str
    rule: Select
    is_exploratory: bool
    reason: Caution | None = None
    gap: MetricReference | None = None
    performance: MetricReference | None = None
    agreement: MetricReference | None = None
    is_cost_relative: bool = False
    margin: float | None = None
    precision: str | None = None
    limit: int | None = None
    final: str | None = None
    early_stop: Choice | None = None
    overall: Choice | None = None
    by_intervention: dict[str, Choice] = field(default_factory=dict)
    against_early_stop: Outcome | None = None
    frontier: tuple[FrontierPoint, ...] = ()
    cautions: tuple[Caution, ...] = ()

    @property
    def choice(self) -> Choice | None:
        """The choice among all candidates."""
        return self.overall or self.early_stop

    @property
    def verdict(self) -> Verdict:
        return self.choice.verdict if self.choice else Verdict.NOT_POSSIBLE


@dataclass(frozen=True)
class Variant:
    """Training runs that are declared to differ only in their seed; often a single run."""

    name: str
    models: tuple[str, ...]
