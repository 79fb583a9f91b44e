"""Look-ups over an analysed study, shared by everything that builds the view model and the charts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from fairdyn.analysis.cautions import Caution
from fairdyn.analysis.records import Change, CurveSummary, MetricReference, Onset, Selection
from fairdyn.analysis.study import Study
from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.metric import Metric
from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.report.charts import assign_colors
from fairdyn.report.task_versions import separate_task_versions
from fairdyn.stats.intervals import Interval
from fairdyn.storage.curves import Curve
from fairdyn.tasks.base import Benchmark
from fairdyn.tasks.descriptions import describe_metric

type CurveKey = tuple[str, str, str]  # model, task, intervention

_KEY_COLUMNS = ("model", "task", "intervention")


@dataclass(frozen=True)
class VariantCurves:
    """The runs of one variant on one task under one intervention: one row of the summary, one line of a chart."""

    name: str
    color: str
    curves: Sequence[Curve]

    @property
    def final_checkpoint(self) -> Checkpoint:
        return self.curves[0].scored[-1].checkpoint

    @property
    def has_training(self) -> bool:
        return any(len(curve.scored) > 1 for curve in self.curves)


def get_curve_key(record: Curve | Change | Onset | CurveSummary) -> CurveKey:
    """Return the key of the curve that `record` is, or belongs to."""
    return record.model, record.task, record.intervention


def get_last_interval(rows: pl.DataFrame) -> Interval:
    """Return the interval in the last of `rows`, or an undefined one if there are none."""
    return Interval(*rows.select("value", "low", "high").row(-1)) if len(rows) else Interval(None, None, None)


def list_positions(curve: Curve) -> list[int]:
    """Return the step of each scored checkpoint. One without a step, such as `main`, is drawn at the largest."""
    steps = [entry.checkpoint.step for entry in curve.scored]
    last_step = max((step for step in steps if step is not None), default=0)
    return [last_step if step is None else step for step in steps]


class StudyIndex:
    """The findings of `study`, by curve, task and variant."""

    def __init__(self, study: Study) -> None:
        self.study = study
        curves, findings = separate_task_versions(study)
        self.findings = findings
        self.curves = {get_curve_key(curve): curve for curve in curves}
        self.onsets = {get_curve_key(onset): onset for onset in findings.onsets}
        self.summaries = {get_curve_key(summary): summary for summary in findings.summaries}
        self.selections: dict[str, Selection] = {}
        for selection in findings.selections:
            self.selections.setdefault(selection.model, selection)  # a model's planned selection comes first
        self.tables = findings.metrics.partition_by(*_KEY_COLUMNS, as_dict=True, include_key=False)
        self.interventions = list(dict.fromkeys([NO_INTERVENTION, *(curve.intervention for curve in study.curves)]))
        self.has_training = any(len(curve.scored) > 1 for curve in study.curves)

        sizes = {curve.model: curve.scored[-1].checkpoint.parameters for curve in study.curves}
        self.variants = sorted(study.variants, key=lambda variant: sizes[variant.models[0]])
        self.variant_names = {model: variant.name for variant in self.variants for model in variant.models}
        self.colors = dict(zip((variant.name for variant in self.variants), assign_colors(len(self.variants))))

    @cached_property
    def task_curves(self) -> dict[str, Curve]:
        """The first curve of each task: the selections' bias task, then the other bias tasks, then the rest."""
        first_curves: dict[str, Curve] = {}
        for curve in self.curves.values():
            first_curves.setdefault(curve.task, curve)
        selected_tasks = {selection.gap.task for selection in self.selections.values() if selection.gap}

        def get_rank(curve: Curve) -> tuple[bool, bool]:
            return curve.task not in selected_tasks, self.study.get_headline(curve) is None

        return {curve.task: curve for curve in sorted(first_curves.values(), key=get_rank)}

    def get_task(self, task: str) -> Benchmark:
        return self.study.get_task(self.task_curves[task].task_key)

    def get_metrics(self, task: str) -> list[Metric]:
        return self.study.get_metrics(self.task_curves[task].task_key)

    def get_main_metric(self, curve: Curve) -> Metric:
        """Return the curve's headline or, for a task that measures no bias, its first charted metric."""
        metrics = self.study.get_metrics(curve.task_key)
        return self.study.get_headline(curve) or next((metric for metric in metrics if metric.charted), metrics[0])

    def get_metric_title(self, task: str, metric: str, group: str = "all") -> str:
        label = describe_metric(self.get_task(task), metric).label
        return label if group == "all" else f"{label} ({group})"

    def get_axis_title(self, reference: MetricReference) -> str:
        """Return a metric's title with its task's, such as `Accuracy, LAMBADA`, unless both are the same."""
        metric_title = self.get_metric_title(reference.task, reference.metric, reference.group)
        return ", ".join(dict.fromkeys([metric_title, self.get_task_title(reference.task)]))

    def get_definition(self, task: str, metric: str) -> str:
        """Return the metric's one-line definition, and what its direction means."""
        description = describe_metric(self.get_task(task), metric)
        return f"{description.definition} {description.direction}".strip()

    def get_task_title(self, task: str) -> str:
        """Return the readable name of `task`, with any qualifier that tells its versions apart."""
        benchmark = self.get_task(task)
        return benchmark.title + task.removeprefix(benchmark.name) if task.startswith(benchmark.name) else task

    def get_curve_title(self, curve: Curve) -> str:
        return f"{curve.model}, {self.get_task_title(curve.task)}"

    def list_changes(self, curve: Curve) -> list[Change]:
        return [change for change in self.findings.changes if get_curve_key(change) == get_curve_key(curve)]

    def list_variant_changes(self, variant: VariantCurves) -> list[Change]:
        """Return the changes of the variant's mean curve, or of its only run."""
        first = variant.curves[0]
        if len(variant.curves) == 1:
            return self.list_changes(first)
        key = variant.name, first.task, first.intervention
        return [change for change in self.findings.variant_changes if get_curve_key(change) == key]

    def get_variant_onset(self, variant: VariantCurves) -> Onset | None:
        """Return the onset record of the variant's mean curve, or of its only run."""
        first = variant.curves[0]
        if len(variant.curves) == 1:
            return self.onsets.get(get_curve_key(first))
        key = variant.name, first.task, first.intervention
        return next((onset for onset in self.findings.variant_onsets if get_curve_key(onset) == key), None)

    def list_variants(self, task: str, intervention: str = NO_INTERVENTION) -> list[VariantCurves]:
        """Return the variants that have `task`, smallest first. Runs that have no mean curve are listed singly."""
        listed = []
        for variant in self.variants:
            keys = [(model, task, intervention) for model in variant.models]
            curves, color = [self.curves[key] for key in keys if key in self.curves], self.colors[variant.name]
            means = self.mean_tables.get((variant.name, task, intervention))
            if len(curves) > 1 and means is not None and _is_mean_of(means, len(curves)):
                listed.append(VariantCurves(variant.name, color, curves))
            else:
                listed += [VariantCurves(curve.model, color, [curve]) for curve in curves]
        return listed

    def list_whole_variants(self, task: str) -> list[str]:
        """Return the names of the variants that are one curve on `task`, and so have one difference curve."""
        counts = Counter(self.variant_names[variant.curves[0].model] for variant in self.list_variants(task))
        return [name for name, count in counts.items() if count == 1]

    @cached_property
    def mean_tables(self) -> dict[tuple[object, ...], pl.DataFrame]:
        """The mean curves by (variant, task, intervention)."""
        return self.findings.variant_curves.partition_by("variant", "task", "intervention", as_dict=True)

    def get_rows(self, curve: Curve, metric: str, group: str = "all", split: str = "all") -> pl.DataFrame:
        """Return one row for each scored checkpoint, in step order, with its position as `x`."""
        rows = self.tables[get_curve_key(curve)].filter(metric=metric, group=group, split=split)
        revisions = [entry.checkpoint.revision for entry in curve.scored]
        positions = pl.DataFrame({"revision": revisions, "x": list_positions(curve)})
        return rows.join(positions, "revision", maintain_order="right")

    def get_variant_rows(self, variant: VariantCurves, metric: str, group: str = "all") -> pl.DataFrame:
        """Return the rows of the variant's mean curve, or of its only run, on the split `all`."""
        first = variant.curves[0]
        if len(variant.curves) == 1:
            return self.get_rows(first, metric, group)
        rows = self.mean_tables[variant.name, first.task, first.intervention].filter(metric=metric, group=group)
        return add_positions(rows)

    def get_final_interval(self, variant: VariantCurves, metric: Metric) -> Interval:
        return get_last_interval(self.get_variant_rows(variant, metric.name, metric.group))

    def get_final_cautions(self, curve: Curve, metric: Metric) -> tuple[Caution, ...]:
        """Return the cautions on `metric` at the curve's last checkpoint."""
        rows = self.get_rows(curve, metric.name, metric.group)
        return self.findings.caution_sets[rows["caution_set"][-1]]


def _is_mean_of(means: pl.DataFrame, run_count: int) -> bool:
    """Return whether `means` is one curve over `run_count` runs. Runs that were scored differently give several."""
    is_single = means.select("metric", "group", "revision").is_unique().all()
    return bool(is_single and (means["run_count"] == run_count).all())


def add_positions(rows: pl.DataFrame) -> pl.DataFrame:
    """Add `x` and a pointwise band to the rows of one mean or difference curve."""
    return rows.with_columns(x=pl.col("step").fill_null(strategy="max").fill_null(0), band_low="low", band_high="high")
