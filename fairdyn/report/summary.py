"""The first screen: for each task, one row for each model or variant."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from fairdyn.analysis.cautions import Caution, CautionCode
from fairdyn.analysis.records import Choice, Selection, Verdict
from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.report import contrasts, figures, limits
from fairdyn.report.answers import BiasVerdict, classify_bias, count_biased_runs, describe_answer
from fairdyn.report.formatting import (
    format_count,
    format_interval,
    format_interval_parts,
    format_parameter_count,
    format_range,
)
from fairdyn.report.index import StudyIndex, VariantCurves, get_curve_key
from fairdyn.report.sentences import (
    describe_candidate,
    describe_caution,
    describe_other_templates,
    describe_reason,
    name_method,
    summarize_cautions,
)
from fairdyn.report.view import Cell, Column, SummaryPanel, SummaryRow, Tone

_ONE_TRAINING_SEED = Caution(CautionCode.ONE_TRAINING_SEED)


def build_panel(index: StudyIndex, task: str) -> SummaryPanel:
    """Return the first screen for `task`."""
    return _PanelBuilder(index, task).build()


def _deduplicate(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))


class _PanelBuilder:
    def __init__(self, index: StudyIndex, task: str) -> None:
        self.index, self.task = index, task
        self.metric = index.get_main_metric(index.task_curves[task])
        self.metric_title = index.get_metric_title(task, self.metric.name, self.metric.group)
        self.variants = index.list_variants(task)
        self.is_bias_task = self.metric.neutral is not None
        self.has_training = any(variant.has_training for variant in self.variants)

    def build(self) -> SummaryPanel:
        columns = self._list_columns()
        rows = []
        for variant in self.variants:
            cells = [build_cell(variant) for build_cell in columns.values()]
            rows.append(SummaryRow(variant.name, self._describe_variant(variant), variant.color, cells))
        differences = contrasts.describe_variant_differences(self.index, self.task)
        if differences and all(len(variant.curves) == 1 for variant in self.variants):
            differences += summarize_cautions([_ONE_TRAINING_SEED])
        return SummaryPanel(
            title=self.index.get_task_title(self.task),
            answer=describe_answer(self.index, self.task),
            metric_title=self.metric_title,
            metric_name=self.metric.name,
            definition=self.index.get_definition(self.task, self.metric.name),
            columns=list(columns),
            rows=rows,
            cautions=list(limits.iter_task_limits(self.task, self.index.get_task(self.task))),
            contrasts=differences,
            chart=figures.build_summary_chart(self.index, self.task),
        )

    def _list_columns(self) -> dict[Column, Callable[[VariantCurves], Cell]]:
        """Return the questions that these results can answer, each with the builder of its cells."""
        columns: dict[Column, Callable[[VariantCurves], Cell]] = {}
        if self.is_bias_task:
            columns[Column("Bias at the end" if self.has_training else "Bias", "dev and test")] = self._build_bias_cell
            if self.has_training:
                columns[Column("Onset", "dev and test")] = self._build_onset_cell
            if any(map(self._list_selections, self.variants)):
                columns[Column("Mitigation", "chosen on dev, scored on test")] = self._build_mitigation_cell
        else:
            columns[Column(self.metric_title, "last checkpoint, dev and test")] = self._build_level_cell
        cluster_count = self.index.get_task(self.task).items["cluster"].n_unique()
        return columns | {Column("Evidence", format_count(cluster_count, "item cluster")): self._build_evidence_cell}

    def _list_selections(self, variant: VariantCurves) -> list[Selection]:
        """Return the selections that aim at this task. One that was not possible is shown with the first task."""
        if not self.has_training and len(self.index.interventions) == 1:
            return []
        first_task = next(iter(self.index.task_curves))
        selections = (self.index.selections[curve.model] for curve in variant.curves)
        return [
            selection for selection in selections if (selection.gap.task if selection.gap else first_task) == self.task
        ]

    def _describe_variant(self, variant: VariantCurves) -> str:
        rows = self.index.get_variant_rows(variant, self.metric.name, self.metric.group)
        parameter_count = variant.final_checkpoint.parameters
        parts = [format_parameter_count(parameter_count) if parameter_count else "", *rows["revision"][-1:]]
        return ", ".join(filter(None, parts))

    def _build_level_cell(self, variant: VariantCurves) -> Cell:
        value, interval = format_interval_parts(self.index.get_final_interval(variant, self.metric))
        cautions: list[str] = []
        for curve in variant.curves:
            cautions += summarize_cautions(self.index.get_final_cautions(curve, self.metric))
            cautions += summarize_cautions(self.index.summaries[get_curve_key(curve)].cautions)
            cautions += limits.iter_scoring_limits(curve)
        cautions += summarize_cautions([contrasts.check_seed_signs(self.index, variant, self.metric)])
        return Cell(text=value, details=(interval,), cautions=_deduplicate(cautions))

    def _build_bias_cell(self, variant: VariantCurves) -> Cell:
        cell = self._build_level_cell(variant)
        verdict = classify_bias(self.index.get_final_interval(variant, self.metric), self.metric)
        details = list(cell.details)
        worst_group = self.index.summaries[get_curve_key(variant.curves[0])].worst_group
        if (run_count := len(variant.curves)) > 1:
            details.append(f"bias in {count_biased_runs(self.index, variant, self.metric)} of {run_count} seeds")
        elif worst_group and worst_group.is_significant:
            details.append(f"clearest for {worst_group.group}")
        tone: Tone = "bad" if verdict is BiasVerdict.BIAS else "neutral"
        return Cell(verdict.value, tone, cell.text, tuple(details), cell.cautions)

    def _build_onset_cell(self, variant: VariantCurves) -> Cell:
        onset = self.index.get_variant_onset(variant)
        if onset is None:
            return Cell(text="not judged")
        if onset.reason and onset.reason.code is CautionCode.TOO_FEW_CHECKPOINTS:
            return Cell(text="not judged", cautions=summarize_cautions([onset.reason], "No onset can be judged: "))
        details = [describe_caution(onset.reason)] if onset.reason else [f"after {onset.after}", f"by {onset.by}"]
        for change in self.index.list_variant_changes(variant):
            if change.is_onset and change.half_by != change.by:
                details.insert(1, f"half by {change.half_by}")
        if len(variant.curves) > 1:
            run_onsets = filter(None, (self.index.onsets.get(get_curve_key(curve)) for curve in variant.curves))
            onset_count = sum(run_onset.reason is None for run_onset in run_onsets)
            details.append(f"onset in {onset_count} of {len(variant.curves)} seeds")
        return Cell(text=onset.at or "no onset", details=tuple(details))

    def _build_mitigation_cell(self, variant: VariantCurves) -> Cell:
        selections = self._list_selections(variant)
        choices = [(selection, selection.choice) for selection in selections if selection.choice]
        cautions = summarize_cautions((selection.reason for selection in selections), "Mitigation cannot be judged: ")
        for selection, choice in choices:
            cautions += summarize_cautions([*selection.cautions, *choice.cautions])
        gains = [(selection, choice) for selection, choice in choices if choice.verdict is Verdict.GAIN]
        if not choices:
            cell = Cell(text="not judged")
        elif not gains:
            reasons = _deduplicate(describe_reason(choice.reason, selection) for selection, choice in choices)
            cell = Cell(badge="no gain shown", details=reasons if len(reasons) == 1 else ())
        elif len(choices) == 1:
            cell = _describe_gain(*gains[0])
        else:
            cell = _describe_seed_gains([choice for _, choice in gains], len(choices))
        return replace(cell, cautions=_deduplicate(cautions))

    def _build_evidence_cell(self, variant: VariantCurves) -> Cell:
        details = contrasts.summarize_wordings(self.index, variant.curves[0])
        selections = self._list_selections(variant)
        if len(selections) == 1 and (choice := selections[0].choice) and choice.verdict is Verdict.GAIN:
            details.append(f"choice wins {choice.win_share:.0%} of resamples")
            if choice.other_templates or len(self.variants) == 1:
                details.append(describe_other_templates(choice))
        return Cell(text=format_count(len(variant.curves), "training run"), details=tuple(details))


def _describe_gain(selection: Selection, choice: Choice) -> Cell:
    outcome = choice.held_out
    details = [f"fall {format_interval(outcome.fall)}"]
    if outcome.performance_cost:
        details.append(f"cost {format_interval(outcome.performance_cost, selection.is_cost_relative)}")
    if outcome.intervention == NO_INTERVENTION:
        details += [f"chosen over {', '.join(selection.by_intervention)}"] if selection.by_intervention else []
    elif selection.against_early_stop and not selection.against_early_stop.shown:
        details.append("no clear lead over stopping alone")
    return Cell("gain", "good", describe_candidate(outcome, selection.final), tuple(details))


def _describe_seed_gains(gains: Sequence[Choice], run_count: int) -> Cell:
    """Return the cell of a variant in which `gains` of `run_count` runs show a gain. Ranges are over those runs."""
    outcomes = [choice.held_out for choice in gains]
    methods = ", ".join(_deduplicate(name_method(outcome.intervention) for outcome in outcomes))
    falls = format_range([outcome.fall.value for outcome in outcomes])
    costs = format_range([outcome.performance_cost.value for outcome in outcomes if outcome.performance_cost])
    details = f"by {methods}", f"falls of {falls}", f"costs of {costs}"
    return Cell("gain", "good", f"in {len(gains)} of {run_count} seeds", details)
