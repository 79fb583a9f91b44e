"""Builds the view model from an analysed study."""

from collections.abc import Iterator

from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.report import contrasts, limits, mitigation, provenance
from fairdyn.report.formatting import format_interval, format_number, format_p_value, name_metric
from fairdyn.report.index import StudyIndex, get_curve_key, get_last_interval
from fairdyn.report.rules import build_rule_blocks
from fairdyn.report.sentences import describe_caution, describe_onset, describe_selection
from fairdyn.report.summary import build_panel
from fairdyn.report.view import ReportView, Table
from fairdyn.stats.intervals import Interval
from fairdyn.storage.curves import Curve
from fairdyn.tasks.descriptions import describe_metric

ACROSS_MODELS = "Across models"

_SIGNIFICANCE_LEVEL = 0.05


def build_view(index: StudyIndex) -> ReportView:
    """Return everything that the outputs say about the study of `index`."""
    detail_tables = [_build_changes_table(index), _build_differences_table(index), _build_tests_table(index)]
    return ReportView(
        has_training=index.has_training or not index.curves,
        facts=provenance.list_facts(index),
        notices=limits.list_notices(index.study),
        limits=limits.list_limits(index.study),
        panels=[build_panel(index, task) for task in index.task_curves if index.list_variants(task)],
        mitigations=mitigation.build_selection_blocks(index) + build_rule_blocks(index),
        findings=_collect_findings(index),
        final_table=_build_final_table(index),
        detail_tables=[table for table in detail_tables if table.rows],
        provenance=provenance.build_provenance_tables(index),
        methods=provenance.describe_methods(index),
        bibliography=provenance.build_bibliography(index),
    )


def _collect_findings(index: StudyIndex) -> dict[str, list[str]]:
    across_models = [sentence for task in index.task_curves for sentence in contrasts.iter_run_spreads(index, task)]
    for task in index.task_curves:
        across_models += [f"{task}: {sentence}" for sentence in contrasts.describe_variant_differences(index, task)]
    if len(selections := mitigation.list_comparable_selections(index)) > 1:
        across_models.append(mitigation.describe_overall_verdict(selections))

    findings = {ACROSS_MODELS: across_models} if across_models else {}
    for curve in index.curves.values():
        if curve.intervention == NO_INTERVENTION:
            sentences = findings.setdefault(curve.model, [])
            sentences.append(" ".join(_iter_curve_sentences(index, curve)))
            if contrasts.list_wordings(index, curve)[0] is curve:
                sentences += contrasts.describe_wordings(index, curve)
    if index.has_training or len(index.interventions) > 1:
        for selection in index.findings.selections:
            findings.setdefault(selection.model, []).append(" ".join(describe_selection(selection)))
    return findings


def _iter_curve_sentences(index: StudyIndex, curve: Curve) -> Iterator[str]:
    metric = index.get_main_metric(curve)
    rows = index.get_rows(curve, metric.name, metric.group)
    interval, p_value = get_last_interval(rows), rows["p"][-1]
    name = name_metric(metric.name, metric.group)
    sentence = f"{curve.task}: at {rows['revision'][-1]}, {name} is {format_interval(interval)} on dev and test"
    if p_value is not None and interval.value is not None and metric.neutral is not None:
        side = "above" if interval.value > metric.neutral else "below"
        relation = f"{side} the unbiased" if p_value < _SIGNIFICANCE_LEVEL else "not distinguishable from"
        sentence += f", {relation} {metric.neutral:g} (p = {format_p_value(p_value)})"
    yield sentence + "."
    if direction := describe_metric(index.get_task(curve.task), metric.name).direction:
        yield direction
    summary = index.summaries[get_curve_key(curve)]
    for caution in (*index.get_final_cautions(curve, metric), *summary.cautions):
        yield f"Caution: {describe_caution(caution)}."
    if (worst := summary.worst_group) and worst.is_significant:
        figure = f"{format_interval(worst.interval)}, allowing for having looked at all {worst.group_count}"
        yield f"The most clearly biased group is {worst.group}: {worst.metric} is {figure}."
    elif worst:
        yield f"No single group of the {worst.group_count} is shown to be biased."
    if summary.small_groups:
        yield f"Too small to judge: {', '.join(summary.small_groups)}."
    if len(curve.scored) > 1 and (onset := index.onsets.get(get_curve_key(curve))):
        yield describe_onset(onset)


def _build_final_table(index: StudyIndex) -> Table:
    has_interventions = len(index.interventions) > 1
    rows = []
    for curve in index.curves.values():
        main_metric, performance = index.get_main_metric(curve), index.get_task(curve.task).performance
        metrics = [(main_metric.name, main_metric.group), *([(performance, "all")] if performance else [])]
        for name, group in dict.fromkeys(metrics):
            metric_rows = index.get_rows(curve, name, group)
            cautions = index.findings.caution_sets[metric_rows["caution_set"][-1]]
            labels = [curve.model, metric_rows["revision"][-1], *[curve.intervention] * has_interventions, curve.task]
            value = format_interval(get_last_interval(metric_rows))
            rows.append([*labels, name_metric(name, group), value, "; ".join(map(describe_caution, cautions))])
    headings = [
        "model",
        "revision",
        *["intervention"] * has_interventions,
        "task",
        "metric",
        "value (95% interval)",
        "note",
    ]
    caption = f"On dev and test. Scored in {limits.describe_scoring(index.curves.values())}."
    return Table("Figures at the last checkpoint", headings, rows, caption if rows else "")


def _build_changes_table(index: StudyIndex) -> Table:
    rows = [
        [
            change.model if change.intervention == NO_INTERVENTION else f"{change.model} + {change.intervention}",
            f"{change.task} {name_metric(change.metric, change.group)}",
            f"{change.after} to {change.by}",
            change.shape + " (onset)" * change.is_onset,
            format_interval(Interval(change.size, change.low, change.high)),
            change.direction.value,
        ]
        for change in index.findings.changes
    ]
    headings = ["model", "metric", "range (95%)", "shape", "size (95% interval)", "direction"]
    return Table("Changes", headings, rows, "On dev and test. The direction is relative to the unbiased value.")


def _build_differences_table(index: StudyIndex) -> Table:
    rows = [
        [
            f"{row['variant']} minus {row['baseline']}",
            row["revision"],
            f"{task} {name_metric(row['metric'], row['group'])}",
            format_interval(Interval(row["value"], row["low"], row["high"])),
            format_p_value(row["p"]),
        ]
        for task in index.task_curves
        for row in contrasts.get_last_differences(index, task).iter_rows(named=True)
    ]
    headings = ["contrast", "revision", "metric", "difference (95% interval)", "p"]
    return Table("Differences between variants", headings, rows, "On dev and test, at the last shared step.")


def _build_tests_table(index: StudyIndex) -> Table:
    final_checkpoints = {(*key, curve.scored[-1].checkpoint.revision) for key, curve in index.curves.items()}
    tests = index.findings.tests.filter(intervention=NO_INTERVENTION)
    rows = [
        [
            row["model"],
            f"{row['task']} {name_metric(row['metric'], row['group'])}",
            row["test"],
            format_p_value(row["p"]),
            f"{row['effect']}: {format_number(row['size'])}",
        ]
        for row in tests.iter_rows(named=True)
        if (row["model"], row["task"], NO_INTERVENTION, row["revision"]) in final_checkpoints
    ]
    headings = ["model", "metric", "test", "p", "effect size"]
    return Table("Significance tests", headings, rows, "On dev and test, at the last checkpoint.")
