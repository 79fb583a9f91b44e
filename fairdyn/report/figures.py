"""Charts of a metric over training, by model and by group."""

from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from fairdyn.analysis.records import MetricReference, Verdict
from fairdyn.core.metric import Metric
from fairdyn.report.charts import MAX_BANDS, Chart, assign_colors, build_x_scale
from fairdyn.report.contrasts import get_difference_rows
from fairdyn.report.index import StudyIndex, VariantCurves, add_positions, get_curve_key
from fairdyn.storage.curves import Curve

_POINT_COLUMNS = ("revision", "x", "value", "low", "high", "band_low", "band_high")
_MAX_DOTTED_CHECKPOINTS = 30
_INTERVAL_NOTE = "on dev and test, with 95% intervals"

type Row = dict[str, object]


def build_summary_chart(index: StudyIndex, task: str, log_steps: bool = False) -> Chart:
    """Return the task's main metric over training, or by model if each has one checkpoint."""
    metric = index.get_main_metric(index.task_curves[task])
    if any(variant.has_training for variant in index.list_variants(task)):
        return build_training_chart(index, task, metric, log_steps)
    return build_final_chart(index, task, metric)


def build_training_chart(index: StudyIndex, task: str, metric: Metric, log_steps: bool = False) -> Chart:
    """Return each variant's mean curve, with its seeds faint behind it and its changes marked."""
    variants = index.list_variants(task)
    frames = []
    changes: list[Row] = []
    markers: list[Row] = []
    for variant in variants:
        rows = index.get_variant_rows(variant, metric.name, metric.group)
        frames.append(_label_points(rows, variant.name, variant.name, with_band=len(variants) <= MAX_BANDS))
        for curve in variant.curves if len(variant.curves) > 1 else ():
            run_rows = index.get_rows(curve, metric.name, metric.group)
            frames.append(_label_points(run_rows, variant.name, curve.model, with_band=False, faint=True))
        if metric == index.study.get_headline(variant.curves[0]):
            changes += _iter_change_points(index, variant, rows) if len(variants) <= MAX_BANDS else ()
            markers += _iter_markers(index, variant, rows, is_labeled=len(variants) == 1)

    title = index.get_metric_title(task, metric.name, metric.group)
    notes = [f"{index.get_task_title(task)}: {title} over training, on dev and test."]
    has_seeds = any(len(variant.curves) > 1 for variant in variants)
    if has_seeds:
        notes.append("Lines are means, and faint lines the training seeds.")
    if len(variants) <= MAX_BANDS:
        notes.append("Bands are 95% intervals." if has_seeds else "A band holds its whole curve with 95% confidence.")
    notes += ["Thick segments are changes."] * bool(changes)
    notes += ["Triangles mark onsets."] * any(not marker["label"] for marker in markers)
    colors = {variant.name: variant.color for variant in variants}
    overlays = {"changes": changes, "markers": markers}
    if metric.neutral is None:
        title = index.get_axis_title(MetricReference(task, metric.name, metric.group))
    return _build_trajectory(" ".join(notes), frames, title, colors, metric.neutral, log_steps, overlays)


def build_difference_chart(index: StudyIndex, task: str, metric: Metric, log_steps: bool = False) -> Chart | None:
    """Return each variant's paired difference from the baseline over training, or None if there is none."""
    by_variant = get_difference_rows(index, task, metric).partition_by("variant")
    if not any(len(rows) > 1 for rows in by_variant):
        return None
    names = [rows["variant"][0] for rows in by_variant]
    with_band = len(names) <= MAX_BANDS
    frames = [_label_points(add_positions(rows), name, name, with_band) for name, rows in zip(names, by_variant)]
    title = index.get_metric_title(task, metric.name, metric.group)
    contrast = f"{', '.join(names)} minus {by_variant[0]['baseline'][0]}"
    caption = f"{index.get_task_title(task)}: {title}, {contrast}, on dev and test."
    caption += " Bands are 95% intervals." * with_band
    colors = {name: index.colors[name] for name in names}
    return _build_trajectory(caption, frames, f"Difference in {title}", colors, 0.0, log_steps)


def build_group_curves_chart(
    index: StudyIndex, curve: Curve, metric_name: str, log_steps: bool = False
) -> Chart | None:
    """Return one line for each charted group of a metric, or None if the curve has no such metric or no training."""
    metrics = [metric for metric in index.get_metrics(curve.task) if metric.name == metric_name and metric.charted]
    if not metrics or len(curve.scored) < 2:
        return None
    groups = [metric.group for metric in metrics]
    frames = [_label_points(index.get_rows(curve, metric_name, group), group, group, True) for group in groups]
    title = index.get_metric_title(curve.task, metric_name)
    caption = f"{index.get_curve_title(curve)}: {title} by answer, on dev and test, with simultaneous 95% bands."
    return _build_trajectory(caption, frames, title, dict(zip(groups, assign_colors(len(groups)))), None, log_steps)


def build_final_chart(index: StudyIndex, task: str, metric: Metric) -> Chart:
    """Return each variant's interval at its last checkpoint."""
    variants = index.list_variants(task)
    title = index.get_metric_title(task, metric.name, metric.group)
    caption = f"{index.get_task_title(task)}: {title} at each last checkpoint, {_INTERVAL_NOTE}."
    points = _collect_final_points(index, variants, metric).with_columns(label="series")
    colors = {variant.name: variant.color for variant in variants}
    return Chart("intervals", caption, points, {"x": {"title": title}}, colors, metric.neutral)


def build_size_chart(index: StudyIndex, task: str, metric: Metric) -> Chart | None:
    """Return `metric` at the last checkpoint against the parameter count, or None if all sizes are equal."""
    variants = [variant for variant in index.list_variants(task) if variant.final_checkpoint.parameters > 0]
    if len({variant.final_checkpoint.parameters for variant in variants}) < 2:
        return None
    title = index.get_metric_title(task, metric.name, metric.group)
    caption = f"{index.get_task_title(task)}: {title} at each last checkpoint by model size, {_INTERVAL_NOTE}."
    points = _collect_final_points(index, variants, metric)
    colors = {variant.name: variant.color for variant in variants}
    return Chart("sizes", caption, points, {"y": {"title": title}}, colors, metric.neutral)


def build_breakdown_chart(index: StudyIndex, curve: Curve) -> Chart | None:
    """Return each group's interval at the curve's last checkpoint, or None if the task has no breakdown."""
    small_groups = index.summaries[get_curve_key(curve)].small_groups
    metrics = [metric for metric in index.get_metrics(curve.task) if metric.breakdown]
    groups = [metric.group for metric in metrics if metric.name == metrics[0].name and metric.group not in small_groups]
    if not groups:
        return None
    revision = curve.scored[-1].checkpoint.revision
    table = index.tables[get_curve_key(curve)]
    rows = table.filter(pl.col("group").is_in(groups), metric=metrics[0].name, split="all", revision=revision)
    points = rows.drop_nulls("value").sort("value", descending=True)
    points = points.select("revision", "value", "low", "high", series=pl.lit(curve.model), run="group", label="group")
    title = index.get_metric_title(curve.task, metrics[0].name)
    caption = f"{index.get_curve_title(curve)}: {title} by group at {revision}, {_INTERVAL_NOTE}."
    colors = {curve.model: assign_colors(1)[0]}
    return Chart("intervals", caption, points, {"x": {"title": title}}, colors, metrics[0].neutral)


def _build_trajectory(
    caption: str,
    frames: Sequence[pl.DataFrame],
    y_title: str,
    colors: Mapping[str, str],
    neutral: float | None,
    log_steps: bool,
    overlays: Mapping[str, Sequence[Row]] | None = None,
) -> Chart:
    encoding = {"x": {"title": "Training step", **build_x_scale(log_steps)}, "y": {"title": y_title}}
    return Chart("trajectory", caption, pl.concat(frames), encoding, colors, neutral, overlays or {})


def _label_points(rows: pl.DataFrame, series: str, run: str, with_band: bool, faint: bool = False) -> pl.DataFrame:
    """Return `rows` as the `points` dataset of the trajectory template."""
    points = rows.select(pl.lit(series).alias("series"), pl.lit(run).alias("run"), *_POINT_COLUMNS)
    if not with_band:
        points = points.with_columns(band_low=pl.lit(None, pl.Float64), band_high=pl.lit(None, pl.Float64))
    return points.with_columns(dash=0, faint=faint, dot=not faint and len(rows) <= _MAX_DOTTED_CHECKPOINTS)


def _collect_final_points(index: StudyIndex, variants: Sequence[VariantCurves], metric: Metric) -> pl.DataFrame:
    frames = []
    for variant in variants:
        last_row = index.get_variant_rows(variant, metric.name, metric.group).tail(1)
        name, parameter_count = pl.lit(variant.name), pl.lit(variant.final_checkpoint.parameters, pl.Int64)
        frames.append(
            last_row.select("revision", "value", "low", "high", series=name, run=name, parameters=parameter_count)
        )
    return pl.concat(frames)


def _iter_change_points(index: StudyIndex, variant: VariantCurves, rows: pl.DataFrame) -> Iterator[Row]:
    revisions = rows["revision"].to_list()
    for change in index.list_variant_changes(variant):
        span = rows[revisions.index(change.after) : revisions.index(change.by) + 1]
        for x, value in span.select("x", "value").iter_rows():
            yield {"series": variant.name, "run": f"{variant.name} {change.at}", "x": x, "value": value}


def _iter_markers(index: StudyIndex, variant: VariantCurves, rows: pl.DataFrame, is_labeled: bool) -> Iterator[Row]:
    """Yield the onset and, for a chart of one run, the early stop."""
    marked = []
    if (onset := index.get_variant_onset(variant)) and onset.at:
        marked.append((onset.at, "triangle", "onset"))
    if is_labeled and len(variant.curves) == 1:
        selection = index.selections[variant.curves[0].model]
        stop = selection.early_stop
        if stop and stop.verdict is Verdict.GAIN and selection.gap and selection.gap.task == variant.curves[0].task:
            marked.append((stop.held_out.revision, "circle", "stop"))
    for revision, shape, label in marked:
        x, value = rows.filter(revision=revision).select("x", "value").row(0)
        yield {"x": x, "value": value, "shape": shape, "label": label if is_labeled else ""}
