"""Everything that the analysis concludes, computed one model at a time so that memory does not grow with the sweep."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import polars as pl

from fairdyn.analysis.candidates import ModelSeries
from fairdyn.analysis.curve_series import TESTS_SCHEMA, CurveSeries
from fairdyn.analysis.curve_summary import summarize_curve
from fairdyn.analysis.metrics_table import (
    METRICS_SCHEMA,
    Cautions,
    CautionSetIndex,
    DescribeCaution,
    replace_caution_sets,
)
from fairdyn.analysis.records import Change, CurveSummary, Onset, Selection
from fairdyn.analysis.selection import complete_selection
from fairdyn.analysis.trajectory import build_change_records
from fairdyn.analysis.variant_curves import ChartedCurve, VariantCurveBuilder
from fairdyn.core.metric import Metric
from fairdyn.stats.pooling import RunTrajectory
from fairdyn.storage.curves import Curve

if TYPE_CHECKING:
    from fairdyn.analysis.study import Study


@dataclass(frozen=True)
class Findings:
    """The analysis of a results directory.

    Attributes:
        metrics: The rows of metrics.csv, with an index into `caution_sets` in place of `note`.
        caution_sets: The distinct combinations of cautions.
        tests: The rows of tests.csv.
        changes: Those of each curve's headline.
        onsets: One for each curve that has a headline.
        summaries: One for each curve.
        selections: For each model, the planned one and then the exploratory ones.
        devices: Those that the units were scored on.
        variant_curves: The mean over each variant's seeds of each charted metric. Empty if there is one model.
        variant_differences: Each variant's mean less that of the first variant with the same task version.
        variant_changes: Those of the mean headline of each variant with several seeds; `model` is its name.
        variant_onsets: Likewise.
    """

    metrics: pl.DataFrame
    caution_sets: list[Cautions]
    tests: pl.DataFrame
    changes: list[Change]
    onsets: list[Onset]
    summaries: list[CurveSummary]
    selections: list[Selection]
    devices: set[str]
    variant_curves: pl.DataFrame
    variant_differences: pl.DataFrame
    variant_changes: list[Change]
    variant_onsets: list[Onset]

    def build_metrics_table(self, describe_caution: DescribeCaution) -> pl.DataFrame:
        """Return the rows of metrics.csv. `describe_caution` gives the text of each caution in `note`."""
        return replace_caution_sets(self.metrics, self.caution_sets, describe_caution)


@dataclass
class _ModelFindings:
    metrics: list[pl.DataFrame] = field(default_factory=list)
    tests: list[pl.DataFrame] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    onsets: list[Onset] = field(default_factory=list)
    summaries: list[CurveSummary] = field(default_factory=list)
    selections: list[Selection] = field(default_factory=list)
    devices: set[str] = field(default_factory=set)


def compute_findings(study: Study) -> Findings:
    caution_sets = CautionSetIndex()
    variant_builder = VariantCurveBuilder(study.settings)
    by_model = {curve.model: _ModelFindings() for curve in study.curves}
    for variant, runs in study.runs_by_variant.items():
        charted_curves = []
        for run in runs:
            charted_curves += _analyze_model(study, run.model, run.seed or "", by_model[run.model], caution_sets)
        if len(by_model) > 1:
            variant_builder.add_variant(variant, charted_curves)

    metric_tables = [pl.DataFrame(schema=METRICS_SCHEMA)]
    metric_tables += [table for model in by_model.values() for table in model.metrics]
    for curve in study.catalog.curves:
        if curve.abandoned:
            metric_tables.append(build_unbanded_rows(study.build_series(curve.abandoned), caution_sets))
    models = by_model.values()
    return Findings(
        metrics=pl.concat(metric_tables),
        caution_sets=caution_sets.to_list(),
        tests=pl.concat([pl.DataFrame(schema=TESTS_SCHEMA), *(table for model in models for table in model.tests)]),
        changes=[change for model in models for change in model.changes],
        onsets=[onset for model in models for onset in model.onsets],
        summaries=[summary for model in models for summary in model.summaries],
        selections=[selection for model in models for selection in model.selections],
        devices={device for model in models for device in model.devices},
        variant_curves=variant_builder.build_curves(),
        variant_differences=variant_builder.build_differences(),
        variant_changes=variant_builder.changes,
        variant_onsets=variant_builder.onsets,
    )


def _analyze_model(
    study: Study, model: str, seed: str, findings: _ModelFindings, caution_sets: CautionSetIndex
) -> list[ChartedCurve]:
    """Fill `findings`, and return what pooling over seeds needs."""
    series_by_curve, charted_curves = {}, []
    for curve in study.curves_by_model[model]:
        headline = study.get_headline(curve)
        series = study.build_series(curve.scored, _list_tested_metrics(study, curve, headline))
        table, trajectories = _measure_all_metrics(series, caution_sets, with_bands=True)
        findings.metrics.append(table)
        findings.tests.append(series.build_tests_table())
        findings.summaries.append(summarize_curve(series, headline))
        findings.devices |= series.devices
        if headline:
            trajectory = next(trajectory for metric, trajectory in trajectories if metric == headline)
            changes, onset = build_change_records(model, trajectory, headline, series.entries, study.settings)
            findings.changes += changes
            findings.onsets.append(onset)
        series_by_curve[curve.task, curve.intervention] = series
        charted_curves.append(ChartedCurve(seed, series.entries, headline, trajectories))

    model_series, options = ModelSeries(series_by_curve), study.list_task_options(model)
    curves = [curve for curve in study.catalog.curves if curve.model == model]
    planned_rule, *exploratory_rules = study.list_rules(model)
    for rule in (planned_rule, *exploratory_rules):
        request = Selection(model, rule, is_exploratory=rule != planned_rule)
        findings.selections.append(complete_selection(request, model_series, options, curves, study.settings))
    return charted_curves


def _list_tested_metrics(study: Study, curve: Curve, headline: Metric | None) -> list[Metric]:
    """Return the charted differences among the task's headlines."""
    task = study.get_task(curve.task_key)
    names = {headline and headline.name, *task.headline_variants}
    return [metric for metric in task.get_metrics() if metric.name in names and metric.charted and metric.is_difference]


def build_unbanded_rows(series: CurveSeries, caution_sets: CautionSetIndex) -> pl.DataFrame:
    """Return the rows of the metrics table for checkpoints that are not a whole curve, and so have no band."""
    return _measure_all_metrics(series, caution_sets, with_bands=False)[0]


def _measure_all_metrics(
    series: CurveSeries, caution_sets: CautionSetIndex, with_bands: bool
) -> tuple[pl.DataFrame, list[tuple[Metric, RunTrajectory]]]:
    """Return the series' rows of the metrics table, and the trajectory of each charted metric on the split `all`."""
    builder, trajectories = series.create_table_builder(caution_sets), []
    for metric in series.design.metrics:
        measurements = series.measure(metric)
        for split, measurement in measurements.items():
            builder.add(split, measurement, with_band=with_bands and metric.charted and split == "all")
        if metric.charted:
            trajectories.append((metric, RunTrajectory.from_measurement(measurements["all"])))
    return builder.build(), trajectories
