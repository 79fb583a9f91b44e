"""The data behind the page's explorer (assets/explorer.js): every curve, within a size budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

from fairdyn.analysis.records import Change
from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.report.charts import DASH_PATTERNS, assign_colors
from fairdyn.report.index import StudyIndex, VariantCurves, add_positions, get_curve_key, list_positions
from fairdyn.report.sentences import summarize_cautions
from fairdyn.storage.curves import Curve

# A row takes about 8 bytes in the page, so the explorer's data stays under 5 MB.
MAX_EMBEDDED_ROWS = 500_000

_SIGNIFICANT_DIGITS = 4

# By metric, group and split: the columns value, low and high, then band_low and band_high if there is a band.
type CurveValues = dict[str, dict[str, dict[str, list[list[float | None]]]]]


@dataclass(frozen=True)
class ExplorerMetric:
    name: str
    title: str
    definition: str
    neutral: float | None
    is_distance: bool
    groups: list[str]
    breakdown: list[str]


@dataclass(frozen=True)
class ExplorerTask:
    """A task's metrics. `metric` and `group` are shown first. The tasks of one `family` differ in their wording."""

    title: str
    family: str | None
    metric: str
    group: str
    metrics: list[ExplorerMetric]


@dataclass(frozen=True)
class CurveStyle:
    """`variant` and `intervention` name the checkboxes that show a curve; `series` is its legend entry."""

    variant: str
    intervention: str
    series: str
    color: str
    dash: int


@dataclass(frozen=True)
class ExplorerCurve:
    """One line.

    Attributes:
        changes: The first and last checkpoint index of each change in the headline metric.
        baseline: The variant that a difference is taken from.
        small_groups: Those with too few items to judge.
        cautions: The revisions that each caution concerns, for cautions that the first screen does not show.
    """

    role: Literal["run", "mean", "difference", "abandoned"]
    name: str
    style: CurveStyle
    parameters: int
    revisions: list[str]
    steps: list[int]
    tokens: list[int] | None
    values: CurveValues
    changes: list[tuple[int, int]] = field(default_factory=list)
    baseline: str | None = None
    small_groups: Sequence[str] = ()
    cautions: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Explorer:
    """`curves[i]` holds the curves of `tasks[i]`. `is_reduced` is true if the size budget left rows out."""

    tasks: Sequence[ExplorerTask]
    curves: Sequence[Sequence[ExplorerCurve]]
    variants: Sequence[str]
    interventions: Sequence[str]
    is_reduced: bool


def build_explorer(index: StudyIndex, max_rows: int = MAX_EMBEDDED_ROWS) -> Explorer:
    """Return every curve, with as many metrics and splits as fit in `max_rows` rows of the metrics table."""
    conditions, is_reduced = _choose_row_conditions(index, max_rows)
    tasks, curves = [], []
    for task, condition in conditions.items():
        task_curves = list(_CurveBuilder(index, task, condition).iter_curves())
        tasks.append(_describe_task(index, task, task_curves))
        curves.append(task_curves)
    return Explorer(tasks, curves, [variant.name for variant in index.variants], index.interventions, is_reduced)


def _choose_row_conditions(index: StudyIndex, max_rows: int) -> tuple[dict[str, pl.Expr], bool]:
    """Return each task's filter at the highest level of detail that fits, and whether it leaves rows out."""
    checkpoint_counts = dict.fromkeys(index.task_curves, 0)
    for curve in index.curves.values():
        checkpoint_counts[curve.task] += len(curve.scored)

    # From most to least detail: the splits of charted metrics, of breakdowns, and of the other metrics.
    every, pooled = ("all", "dev", "test"), ("all",)
    levels = [(every, every, every), (every, pooled, pooled), (every, pooled, ()), (pooled, (), ())]
    for level in levels:
        kept: dict[str, list[str]] = {}
        for task, curve in index.task_curves.items():
            main_metric = index.get_main_metric(curve)
            kept[task] = [
                f"{metric.name}\t{metric.group}\t{split}"
                for metric in index.get_metrics(task)
                for split in level[0 if metric.charted or metric == main_metric else 1 if metric.breakdown else 2]
            ]
        if sum(len(keys) * checkpoint_counts[task] for task, keys in kept.items()) <= max_rows:
            break
    row_key = pl.concat_str("metric", "group", "split", separator="\t")
    return {task: row_key.is_in(keys) for task, keys in kept.items()}, level != levels[0]


def _describe_task(index: StudyIndex, task: str, curves: Sequence[ExplorerCurve]) -> ExplorerTask:
    metrics: dict[str, ExplorerMetric] = {}
    embedded = {(name, group) for curve in curves for name, groups in curve.values.items() for group in groups}
    for metric in index.get_metrics(task):
        if (metric.name, metric.group) not in embedded:
            continue
        if metric.name not in metrics:
            title, definition = index.get_metric_title(task, metric.name), index.get_definition(task, metric.name)
            is_distance = metric.neutral in metric.bounds
            metrics[metric.name] = ExplorerMetric(metric.name, title, definition, metric.neutral, is_distance, [], [])
        metrics[metric.name].groups.append(metric.group)
        if metric.breakdown:
            metrics[metric.name].breakdown.append(metric.group)
    main_metric = index.get_main_metric(index.task_curves[task])
    family = index.get_task(task).family if index.task_curves[task].is_primary else None
    return ExplorerTask(index.get_task_title(task), family, main_metric.name, main_metric.group, list(metrics.values()))


def _collect_values(rows: pl.DataFrame) -> CurveValues:
    """Group `rows`, which are in step order, by metric, group and split."""
    has_band = "band_low" in rows.columns
    names = ["value", "low", "high", *(["band_low", "band_high"] if has_band else [])]
    rounded = rows.with_columns(pl.col(names).fill_nan(None).round_sig_figs(_SIGNIFICANT_DIGITS))
    is_banded = pl.col("band_low").is_not_null().any() if has_band else pl.lit(False)
    grouped = rounded.group_by("metric", "group", "split", maintain_order=True).agg(is_banded.alias("banded"), *names)
    values: CurveValues = {}
    for metric, group, split, banded, *columns in grouped.iter_rows():
        values.setdefault(metric, {}).setdefault(group, {})[split] = columns if banded else columns[:3]
    return values


class _CurveBuilder:
    def __init__(self, index: StudyIndex, task: str, condition: pl.Expr) -> None:
        self.index, self.task, self.condition = index, task, condition

    def iter_curves(self) -> Iterator[ExplorerCurve]:
        is_whole = pl.col("variant").is_in(self.index.list_whole_variants(self.task))
        differences = self.index.findings.variant_differences.filter(is_whole, task=self.task)
        by_variant = differences.partition_by("variant", "intervention", as_dict=True)
        for intervention in self.index.interventions:
            for variant in self.index.list_variants(self.task, intervention):
                style = self._build_style(variant, intervention)
                for curve in variant.curves:
                    yield self._build_run(curve, style)
                    if curve.abandoned:
                        yield self._build_abandoned(curve, style)
                if len(variant.curves) > 1:
                    rows = self.index.mean_tables[variant.name, self.task, intervention]
                    yield self._build_pooled("mean", variant, style, rows)
                if (difference_rows := by_variant.pop((style.variant, intervention), None)) is not None:
                    yield self._build_pooled("difference", variant, style, difference_rows)

    def _build_style(self, variant: VariantCurves, intervention: str) -> CurveStyle:
        """Colour follows the variant, and dashes the intervention. With one variant, colour is free for the latter."""
        position = self.index.interventions.index(intervention)
        variant_name = self.index.variant_names[variant.curves[0].model]
        series = variant.name if intervention == NO_INTERVENTION else f"{variant.name} + {intervention}"
        if len(self.index.variants) == 1:
            return CurveStyle(
                variant_name, intervention, series, assign_colors(len(self.index.interventions))[position], 0
            )
        return CurveStyle(variant_name, intervention, series, variant.color, position % len(DASH_PATTERNS))

    def _select_values(self, curve: Curve, revisions: list[str]) -> CurveValues:
        order = pl.DataFrame({"revision": revisions})
        rows = self.index.tables[get_curve_key(curve)].filter(self.condition)
        return _collect_values(order.join(rows, "revision", maintain_order="left_right"))

    def _build_run(self, curve: Curve, style: CurveStyle) -> ExplorerCurve:
        checkpoints = [entry.checkpoint for entry in curve.scored]
        revisions = [checkpoint.revision for checkpoint in checkpoints]
        return ExplorerCurve(
            role="run",
            name=curve.model if curve.intervention == NO_INTERVENTION else f"{curve.model} + {curve.intervention}",
            style=style,
            parameters=checkpoints[-1].parameters,
            revisions=revisions,
            steps=list_positions(curve),
            tokens=_find_tokens(curve, [checkpoint.step for checkpoint in checkpoints]),
            values=self._select_values(curve, revisions),
            changes=_locate_changes(self.index.list_changes(curve), revisions),
            small_groups=self.index.summaries[get_curve_key(curve)].small_groups,
            cautions=self._collect_earlier_cautions(curve),
        )

    def _collect_earlier_cautions(self, curve: Curve) -> dict[str, list[str]]:
        metric = self.index.get_main_metric(curve)
        final_sentences = summarize_cautions(self.index.get_final_cautions(curve, metric))
        revisions_by_sentence: dict[str, list[str]] = {}
        rows = self.index.get_rows(curve, metric.name, metric.group)
        for revision, set_index in rows.select("revision", "caution_set").iter_rows():
            for sentence in summarize_cautions(self.index.findings.caution_sets[set_index]):
                if sentence not in final_sentences:
                    revisions_by_sentence.setdefault(sentence, []).append(revision)
        return revisions_by_sentence

    def _build_abandoned(self, curve: Curve, style: CurveStyle) -> ExplorerCurve:
        checkpoints = [entry.checkpoint for entry in curve.abandoned]
        revisions = [checkpoint.revision for checkpoint in checkpoints]
        steps = [checkpoint.step or 0 for checkpoint in checkpoints]
        values = self._select_values(curve, revisions)
        return ExplorerCurve("abandoned", f"{curve.model} (abandoned)", style, 0, revisions, steps, None, values)

    def _build_pooled(
        self, role: Literal["mean", "difference"], variant: VariantCurves, style: CurveStyle, rows: pl.DataFrame
    ) -> ExplorerCurve:
        checkpoints = add_positions(rows.filter(metric=rows["metric"][0], group=rows["group"][0]))
        revisions = checkpoints["revision"].to_list()
        changes = self.index.list_variant_changes(variant) if role == "mean" else []
        return ExplorerCurve(
            role=role,
            name=style.series,
            style=style,
            parameters=variant.final_checkpoint.parameters,
            revisions=revisions,
            steps=checkpoints["x"].to_list(),
            tokens=_find_tokens(variant.curves[0], checkpoints["step"].to_list()),
            values=_collect_values(rows.with_columns(split=pl.lit("all"))),
            changes=_locate_changes(changes, revisions),
            baseline=rows["baseline"][0] if role == "difference" else None,
        )


def _locate_changes(changes: Sequence[Change], revisions: list[str]) -> list[tuple[int, int]]:
    return [(revisions.index(change.after), revisions.index(change.by)) for change in changes]


def _find_tokens(curve: Curve, steps: Sequence[int | None]) -> list[int] | None:
    """Return the training tokens of `curve` at `steps`, or None unless all are known."""
    counts = {entry.checkpoint.step: entry.checkpoint.tokens for entry in curve.scored}
    tokens = [count for step in steps if (count := counts.get(step) or (0 if step == 0 else None)) is not None]
    return tokens if len(tokens) == len(steps) and any(tokens) else None
