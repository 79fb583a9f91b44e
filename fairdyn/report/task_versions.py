"""Task names that are unique across models.

The catalog names a task's versions for each model, so `winobias` may be the full task for one model and a limited
sample for another. The report groups by task name, and must not put those in one table or one chart.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from fairdyn.analysis.findings import Findings
from fairdyn.analysis.records import Change, CurveSummary, MetricReference, Onset, Selection
from fairdyn.analysis.study import Study
from fairdyn.storage.curves import Curve

type _Renames = Mapping[tuple[str, str], str]  # the new task name, by (model or variant, task name)


def separate_task_versions(study: Study) -> tuple[list[Curve], Findings]:
    """Return the study's curves and findings, in which one task name stands for one task version."""
    findings, renames = study.findings, _choose_names(study)
    if not renames:
        return study.curves, findings
    variant_renames = {
        (variant.name, task): name
        for variant in study.variants
        for (model, task), name in renames.items()
        if model in variant.models and all(renames.get((other, task)) == name for other in variant.models)
    }
    return [_rename_record(curve, renames) for curve in study.curves], replace(
        findings,
        metrics=_rename_rows(findings.metrics, "model", renames),
        tests=_rename_rows(findings.tests, "model", renames),
        changes=[_rename_record(change, renames) for change in findings.changes],
        onsets=[_rename_record(onset, renames) for onset in findings.onsets],
        summaries=[_rename_record(summary, renames) for summary in findings.summaries],
        selections=[_rename_selection(selection, renames) for selection in findings.selections],
        variant_curves=_rename_rows(findings.variant_curves, "variant", variant_renames),
        variant_differences=_rename_rows(findings.variant_differences, "variant", variant_renames),
        variant_changes=[_rename_record(change, variant_renames) for change in findings.variant_changes],
        variant_onsets=[_rename_record(onset, variant_renames) for onset in findings.variant_onsets],
    )


def _choose_names(study: Study) -> _Renames:
    """Leave each name to the version with the most scored checkpoints, and qualify it for the others."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for curve in study.curves:
        counts[curve.task][curve.task_key] += len(curve.scored)
    renames = {}
    for curve in study.curves:
        task_keys = [task_key for task_key, _ in counts[curve.task].most_common()]
        if position := task_keys.index(curve.task_key):
            renames[curve.model, curve.task] = f"{curve.task} (version {position + 1})"
    return renames


def _rename_record[Record: (Curve, Change, Onset, CurveSummary)](record: Record, renames: _Renames) -> Record:
    return replace(record, task=renames.get((record.model, record.task), record.task))


def _rename_selection(selection: Selection, renames: _Renames) -> Selection:
    def rename_reference(reference: MetricReference | None) -> MetricReference | None:
        return reference and replace(reference, task=renames.get((selection.model, reference.task), reference.task))

    gap, performance, agreement = map(rename_reference, (selection.gap, selection.performance, selection.agreement))
    return replace(selection, gap=gap, performance=performance, agreement=agreement)


def _rename_rows(rows: pl.DataFrame, owner_column: str, renames: _Renames) -> pl.DataFrame:
    schema = dict.fromkeys((owner_column, "task", "renamed"), pl.String)
    names = pl.DataFrame([(*key, name) for key, name in renames.items()], schema, orient="row")
    joined = rows.join(names, [owner_column, "task"], how="left", maintain_order="left")
    return joined.with_columns(task=pl.coalesce("renamed", "task")).drop("renamed")
