"""One choice among some candidates, and whether it is a gain."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fairdyn.analysis.candidates import Candidate, MeasuredCandidates, ModelSeries
from fairdyn.analysis.cautions import Caution, CautionCode
from fairdyn.analysis.records import Choice, Outcome, Verdict
from fairdyn.analysis.selection_rule import RuleTargets, Target, TaskOption
from fairdyn.analysis.trajectory import segment_metric
from fairdyn.config.analysis import Analysis
from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.stats.intervals import Interval
from fairdyn.stats.measurement import Measurement
from fairdyn.stats.pooling import RunTrajectory
from fairdyn.stats.stopping import choose_candidate, compute_fall, compute_jitter_threshold, summarize_cost


def find_objection(fall: Interval, margin: float, jitter_threshold: float) -> Caution | None:
    """Return why `fall` is no gain, or None if it is one."""
    if fall.value is None or fall.low is None or fall.low <= 0:
        return Caution(CautionCode.FALL_NOT_SIGNIFICANT)
    if fall.value <= margin:
        return Caution(CautionCode.FALL_BELOW_MARGIN, {"margin": margin})
    threshold = float(np.hypot(fall.value - fall.low, jitter_threshold))
    if fall.value <= threshold:
        return Caution(CautionCode.FALL_WITHIN_JITTER, {"threshold": threshold})
    return None


def _build_outcome(
    candidate: Candidate, gap: Measurement, index: int, reference_index: int, jitter_threshold: float
) -> Outcome:
    fall = compute_fall(gap, index, reference_index)
    objection = find_objection(fall.absolute, gap.metric.margin, jitter_threshold)
    return Outcome(
        revision=candidate.revision,
        step=candidate.step,
        intervention=candidate.intervention,
        chosen_gap=gap.summarize(index),
        final_gap=gap.summarize(reference_index),
        fall=fall.absolute,
        relative_fall=fall.relative,
        performance_cost=None,
        agreement_cost=None,
        shown=objection is None,
        reason=Caution(CautionCode.NO_SMALLER_GAP) if index == reference_index else objection,
    )


class Chooser:
    """Applies one rule to subsets of one model's candidates. The plain final checkpoint is in every subset."""

    def __init__(
        self,
        measured: MeasuredCandidates,
        series: ModelSeries,
        targets: RuleTargets,
        options: Sequence[TaskOption],
        settings: Analysis,
    ) -> None:
        self._measured = measured
        self._series = series
        self._targets = targets
        self._candidates = measured.candidates
        self._final_index = len(self._candidates) - 1
        plain = self._plain_series = series.series[targets.gap.task_name, NO_INTERVENTION]
        trajectory = RunTrajectory.from_measurement(plain.measure(targets.gap.metric)["all"])
        self._changes = segment_metric(trajectory, targets.gap.metric, plain.entries, settings)
        # Another version of the same task, such as one with a limit, is not another wording.
        self._other_wordings: dict[str, str] = {}
        for option in options:
            if option.task.family == plain.task.family and option.task.name != plain.task.name:
                self._other_wordings.setdefault(option.task.name, option.name)

    def _include_final(self, is_considered: np.ndarray) -> np.ndarray:
        return is_considered | (np.arange(len(is_considered)) == self._final_index)

    def pick(self, is_considered: np.ndarray, split: str) -> int:
        """Return the index of the rule's choice on `split`."""
        is_eligible = self._measured.compute_eligibility(split) & self._include_final(is_considered)
        return int(choose_candidate(self._measured.compute_distances(split), is_eligible, self._measured.rule.rule))

    def contrast(self, index: int, reference_index: int, split: str) -> Outcome:
        """Score the candidate at `index` against the one at `reference_index`, on `split`."""
        measured = self._measured
        threshold = self._compute_jitter_threshold(index, reference_index, split)
        outcome = _build_outcome(self._candidates[index], measured.gap[split], index, reference_index, threshold)
        agreement_cost = None
        if measured.agreement and measured.has_agreement[index] and measured.has_agreement[reference_index]:
            agreement_cost = summarize_cost(measured.agreement[split], index, reference_index)
        performance_cost = summarize_cost(measured.performance[split], index, reference_index)
        return replace(outcome, performance_cost=performance_cost, agreement_cost=agreement_cost)

    def _compute_jitter_threshold(self, index: int, reference_index: int, split: str) -> float:
        """Return the fall that jitter can explain; 0 if an intervention is a gain over its own checkpoint."""
        candidate = self._candidates[index]
        plain = replace(candidate, intervention=NO_INTERVENTION)
        if candidate.revision == self._candidates[reference_index].revision:
            return 0.0
        if not candidate.is_plain:
            gap = self._measured.gap[split]
            own_fall = compute_fall(gap, index, self._candidates.index(plain)).absolute
            if find_objection(own_fall, gap.metric.margin, 0.0) is None:
                return 0.0
        _, series_index = self._series.locate(self._targets.gap.task_name, plain)
        eligible_count = int(self._measured.compute_eligibility("dev").sum()) - 1
        return compute_jitter_threshold(self._changes, series_index, eligible_count, self._measured.neutral)

    def choose(self, is_considered: np.ndarray) -> Choice:
        """Choose on dev among the candidates that `is_considered` marks, and score the choice on test."""
        is_considered = self._include_final(is_considered)
        index = self.pick(is_considered, "dev")
        held_out = self.contrast(index, self._final_index, "test")
        if index == self._final_index:
            verdict, reason = Verdict.FINAL, self._explain_final(is_considered)
        else:
            verdict, reason = Verdict.GAIN if held_out.shown else Verdict.NO_GAIN_SHOWN, held_out.reason

        distances, is_eligible = self._measured.dev_resamples
        picks = choose_candidate(distances, is_eligible & is_considered, self._measured.rule.rule)
        win_shares = np.bincount(picks, minlength=len(self._candidates)) / len(picks)
        winners = np.argsort(-win_shares, kind="stable")[: np.count_nonzero(win_shares)]
        return Choice(
            verdict=verdict,
            reason=reason,
            held_out=held_out,
            in_sample=self.contrast(self.pick(is_considered, "all"), self._final_index, "all"),
            win_share=float(win_shares[index]),
            wins={self._candidates[winner].label: float(win_shares[winner]) for winner in winners},
            other_templates=self._score_other_wordings(self._candidates[index]),
            cautions=self._list_cautions(index, held_out),
        )

    def _explain_final(self, is_considered: np.ndarray) -> Caution | None:
        if is_considered.sum() == 1:
            return Caution(CautionCode.TOO_FEW_CHECKPOINTS, {"required": 2, "count": 1})
        has_alternative = (self._measured.compute_eligibility("dev") & is_considered)[:-1].any()
        return Caution(CautionCode.NO_SMALLER_GAP if has_alternative else CautionCode.NONE_WITHIN_BUDGET)

    def _score_other_wordings(self, candidate: Candidate) -> dict[str, Outcome]:
        pair = list(dict.fromkeys([candidate, self._candidates[-1]]))
        outcomes = {}
        for name in self._other_wordings.values():
            if all(self._series.has_scores(name, member) for member in pair):
                gap = self._series.measure(Target(name, self._targets.gap.metric), pair)["test"]
                outcomes[name] = _build_outcome(candidate, gap, 0, len(pair) - 1, 0.0)
        return outcomes

    def _list_cautions(self, index: int, held_out: Outcome) -> tuple[Caution, ...]:
        candidate, rule, targets = self._candidates[index], self._measured.rule, self._targets
        series, series_index = self._series.locate(targets.gap.task_name, candidate)
        cautions = list(series.list_bias_cautions(targets.gap.metric)[series_index])
        if candidate.revision == self._candidates[0].revision != self._candidates[-1].revision:
            cautions.append(Caution(CautionCode.FIRST_CHECKPOINT_CHOSEN, {"revision": candidate.revision}))
        if not candidate.is_plain and held_out.agreement_cost is None:
            cautions.append(Caution(CautionCode.AGREEMENT_NOT_SCORED))
        for target, cost, budget in (
            (targets.performance, held_out.performance_cost, rule.budget),
            (targets.agreement, held_out.agreement_cost, rule.agreement_budget),
        ):
            if target and cost and cost.low is not None and cost.low > budget:
                cautions.append(Caution(CautionCode.OVER_BUDGET_ON_TEST, {"task": target.task_name, "budget": budget}))
        return tuple(cautions)
