"""Which checkpoint and which intervention to keep: chosen on dev, and scored on test."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fairdyn.analysis.candidates import BySplit, Candidate, MeasuredCandidates, ModelSeries
from fairdyn.analysis.cautions import Caution, CautionCode
from fairdyn.analysis.choice import Chooser
from fairdyn.analysis.records import MetricReference, Selection
from fairdyn.analysis.selection_rule import RuleTargets, Target, TaskOption, resolve_rule
from fairdyn.config.analysis import Analysis
from fairdyn.core.errors import InputError
from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.stats.stopping import excludes_untrained_model
from fairdyn.storage.curves import Curve, EntryState

_MIN_CANDIDATE_COUNT = 2


def complete_selection(
    request: Selection, series: ModelSeries, options: Sequence[TaskOption], curves: Sequence[Curve], settings: Analysis
) -> Selection:
    """Apply the rule of `request`, in which only `model`, `rule` and `is_exploratory` are set.

    Args:
        request: The model and the rule.
        series: The model's series. One model name means one training run, precision, prompt format and tokenizer.
        options: Its tasks that have plain scores.
        curves: Its curves, including those with nothing scored yet.
        settings: Those of change detection, which estimates the run's jitter.
    """
    try:
        targets = resolve_rule(request.rule, options)
    except InputError as error:  # The rule was checked against a job, and this model lacks part of that job.
        targets = Caution(CautionCode.INVALID_RULE, {"message": str(error)})
    if isinstance(targets, Caution):
        return replace(request, reason=targets)

    gap_series = series.series[targets.gap.task_name, NO_INTERVENTION]
    selection = replace(
        request,
        gap=_refer_to(targets.gap),
        performance=_refer_to(targets.performance),
        margin=targets.gap.metric.margin,
        precision=gap_series.entries[0].precision,
        limit=gap_series.task.settings.get("limit"),
    )
    candidates = series.list_candidates(targets.gap.task_name, targets.performance.task_name)
    if len(candidates) < _MIN_CANDIDATE_COUNT:
        parameters = {"required": _MIN_CANDIDATE_COUNT, "count": len(candidates)}
        return replace(selection, reason=Caution(CautionCode.TOO_FEW_CHECKPOINTS, parameters))
    gap, performance = (series.measure(target, candidates) for target in (targets.gap, targets.performance))
    if not (_has_both_splits(gap) and _has_both_splits(performance)):
        return replace(selection, reason=Caution(CautionCode.EMPTY_SPLIT))

    cautions = []
    if not excludes_untrained_model(performance["dev"], request.rule.budget):
        names = {"task": targets.performance.task_name, "metric": targets.performance.metric.name}
        fallback = targets.fallback and series.measure(targets.fallback, candidates)
        if not (targets.fallback and fallback and excludes_untrained_model(fallback["dev"], request.rule.budget)):
            return replace(selection, reason=Caution(CautionCode.UNINFORMATIVE_PERFORMANCE, names))
        targets, performance = replace(targets, performance=targets.fallback), fallback
        cautions.append(
            Caution(CautionCode.PERFORMANCE_FALLBACK, names | {"fallback_metric": targets.performance.metric.name})
        )
    if _is_provisional(targets, curves):
        cautions.append(Caution(CautionCode.PROVISIONAL))

    agreement, has_agreement = _measure_agreement(series, targets.agreement, candidates)
    measured = MeasuredCandidates(candidates, request.rule, gap, performance, agreement, has_agreement)
    selection = replace(
        selection,
        performance=_refer_to(targets.performance),
        agreement=_refer_to(targets.agreement) if targets.agreement and agreement else None,
        is_cost_relative=targets.performance.metric.lower_is_better,
        final=candidates[-1].revision,
        frontier=measured.build_frontier(),
        cautions=tuple(cautions),
    )
    return _add_choices(selection, Chooser(measured, series, targets, options, settings), candidates)


def _add_choices(selection: Selection, chooser: Chooser, candidates: list[Candidate]) -> Selection:
    interventions = np.array([candidate.intervention for candidate in candidates])
    is_plain = interventions == NO_INTERVENTION
    if is_plain.all():
        return replace(selection, early_stop=chooser.choose(is_plain))
    everything = np.ones(len(candidates), bool)
    names = dict.fromkeys(interventions[~is_plain].tolist())
    return replace(
        selection,
        early_stop=chooser.choose(is_plain),
        overall=chooser.choose(everything),
        by_intervention={name: chooser.choose(interventions == name) for name in names},
        against_early_stop=chooser.contrast(chooser.pick(everything, "dev"), chooser.pick(is_plain, "dev"), "test"),
    )


def _refer_to(target: Target) -> MetricReference:
    return MetricReference(target.task_name, target.metric.name, target.metric.group)


def _has_both_splits(measurements: BySplit) -> bool:
    return all(np.isfinite(measurements[split].estimate.value[-1]) for split in ("dev", "test"))


def _measure_agreement(
    series: ModelSeries, target: Target | None, candidates: list[Candidate]
) -> tuple[BySplit | None, list[bool]]:
    """Return the gender agreement of `candidates` and which of them have one; None if the last one has none."""
    has_agreement = [target is not None and series.has_scores(target.task_name, candidate) for candidate in candidates]
    if target and has_agreement[-1]:
        scored = [candidate if is_scored else candidates[-1] for candidate, is_scored in zip(candidates, has_agreement)]
        agreement = series.measure(target, scored)
        if _has_both_splits(agreement):
            return agreement, has_agreement
    return None, [False] * len(candidates)


def _is_provisional(targets: RuleTargets, curves: Sequence[Curve]) -> bool:
    """Return whether a checkpoint is unscored on a task of the rule, or scored on the gap's task only."""
    revisions: dict[str, set[str]] = {}
    task_names = {target.task_name for target in (targets.gap, targets.performance, targets.agreement) if target}
    for curve in curves:
        if curve.task in task_names:
            if any(entry.state not in (EntryState.DONE, EntryState.EXCLUDED) for entry in curve.entries):
                return True
            if curve.intervention == NO_INTERVENTION:
                revisions[curve.task] = {entry.checkpoint.revision for entry in curve.scored}
    return not revisions[targets.gap.task_name] <= revisions[targets.performance.task_name]
