"""Charts of bias against performance, or against gender agreement, on test."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import polars as pl

from fairdyn.analysis.records import FrontierPoint, Selection, Verdict
from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.report.charts import Chart, assign_colors
from fairdyn.report.index import StudyIndex
from fairdyn.report.sentences import name_method

# Vega's symbol names, with the character that stands for each in a caption.
_SHAPES = {"square": "■", "triangle-up": "▲", "diamond": "◆", "cross": "✚", "triangle-down": "▼", "triangle-left": "◀"}
_PLAIN_SERIES = "no intervention"
_LABEL_ABOVE, _LABEL_BELOW = -12, 14


@dataclass(frozen=True)
class FrontierRow:
    """One row of the frontier template's `points`. Rows of one `run` are joined in their `order`."""

    series: str
    run: str
    revision: str
    performance: float | None
    value: float | None
    low: float | None
    high: float | None
    order: int = 0
    shape: str = "circle"
    ringed: bool = False
    label: str = ""
    label_offset: int = _LABEL_ABOVE


def build_frontier_frame(rows: Sequence[FrontierRow]) -> pl.DataFrame:
    numbers = dict.fromkeys(("performance", "value", "low", "high"), pl.Float64)
    return pl.DataFrame([vars(row) for row in rows], schema_overrides=numbers)


def index_points(selection: Selection) -> dict[tuple[str | None, str], FrontierPoint]:
    """Return the frontier's points by (revision, intervention)."""
    return {(point.revision, point.intervention): point for point in selection.frontier}


def remove_interventions(selection: Selection) -> Selection:
    """Return `selection` with early stopping alone."""
    frontier = tuple(point for point in selection.frontier if point.intervention == NO_INTERVENTION)
    return replace(selection, frontier=frontier, overall=None, by_intervention={}, against_early_stop=None)


def build_frontier_chart(index: StudyIndex, selection: Selection, on_agreement: bool = False) -> Chart | None:
    """Return every checkpoint of one run under every intervention, or None if the x-axis was not scored."""
    rows = [replace(row, order=order) for order, row in enumerate(_iter_run_rows(selection, on_agreement))]
    methods = list(dict.fromkeys([_PLAIN_SERIES, *(row.series for row in rows)]))
    notes = ["Rings mark the final checkpoint and the choices made on dev, with 95% intervals."]
    if len({row.revision for row in rows}) > 1:
        notes.append("Lines follow training.")
    if len({row.run for row in rows}) > len(methods):
        notes.append("A method's settings are joined at the final checkpoint.")
    colors = dict(zip(methods, assign_colors(len(methods))))
    return _build_chart(index, selection, on_agreement, selection.model, notes, rows, colors)


def build_overall_chart(index: StudyIndex, selections: Sequence[Selection], on_agreement: bool = False) -> Chart | None:
    """Return one frontier of all runs: each final checkpoint, joined to its early stop and to each intervention."""
    interventions = dict.fromkeys(point.intervention for selection in selections for point in selection.frontier)
    shapes = dict(zip(dict.fromkeys([NO_INTERVENTION, *interventions]), cycle(_SHAPES)))
    rows = []
    for selection in selections:
        series, points = index.variant_names[selection.model], index_points(selection)
        final = _build_row(points[selection.final, NO_INTERVENTION], series, selection.model, on_agreement)
        rows.append(replace(final, ringed=True))
        for intervention, shape in shapes.items():
            is_stop = intervention == NO_INTERVENTION
            revision = selection.early_stop.held_out.revision if is_stop and selection.early_stop else selection.final
            point = points.get((revision, intervention))
            if point and not (is_stop and revision == selection.final):
                run = f"{selection.model}, {name_method(intervention)}"
                rows.append(replace(final, run=run))
                rows.append(replace(_build_row(point, series, run, on_agreement), order=1, shape=shape))
    key = [
        f"{_SHAPES[shape]} {name_method(name)}"
        for name, shape in shapes.items()
        if any(row.shape == shape for row in rows)
    ]
    notes = ["Rings are the final checkpoints, with 95% intervals."]
    notes += [f"Lines lead from there to: {', '.join(key)}."] if key else []
    colors = {name: color for name, color in index.colors.items() if any(row.series == name for row in rows)}
    return _build_chart(index, selections[0], on_agreement, "All runs", notes, rows, colors)


def _iter_run_rows(selection: Selection, on_agreement: bool) -> Iterator[FrontierRow]:
    labels = {(selection.final, NO_INTERVENTION): ("final", _LABEL_ABOVE)}
    for choice in (selection.early_stop, selection.overall):
        if choice and choice.verdict is not Verdict.FINAL:
            revision, intervention = choice.held_out.revision, choice.held_out.intervention
            is_stop = intervention == NO_INTERVENTION
            label = (f"stop: {revision}", _LABEL_BELOW) if is_stop else (f"{intervention}: {revision}", _LABEL_ABOVE)
            labels[revision, intervention] = label

    final_rows = defaultdict(list)
    for point in selection.frontier:
        is_plain = point.intervention == NO_INTERVENTION
        method, _, setting = point.intervention.partition(":")
        series = _PLAIN_SERIES if is_plain else method
        row = _build_row(point, series, series if is_plain else point.intervention, on_agreement)
        if point.revision == selection.final:
            final_rows[series].append(replace(row, run=f"{method} by setting", label=setting))
        if (key := (point.revision, point.intervention)) in labels:
            row = replace(row, ringed=True, label=labels[key][0], label_offset=labels[key][1])
        yield row
    for rows in final_rows.values():
        if len(rows) > 1:
            yield from rows


def _build_row(point: FrontierPoint, series: str, run: str, on_agreement: bool) -> FrontierRow:
    x_interval = point.agreement if on_agreement else point.performance
    x = x_interval.value if x_interval else None
    return FrontierRow(series, run, point.revision, x, point.gap.value, point.gap.low, point.gap.high)


def _build_chart(
    index: StudyIndex,
    selection: Selection,
    on_agreement: bool,
    subject: str,
    notes: Sequence[str],
    rows: Sequence[FrontierRow],
    colors: Mapping[str, str],
) -> Chart | None:
    x_metric, gap = selection.agreement if on_agreement else selection.performance, selection.gap
    if not rows or x_metric is None or gap is None:
        return None
    x_name = "gender agreement" if on_agreement else "performance"
    caption = " ".join([f"{subject}: bias on {index.get_task_title(gap.task)} against {x_name}, on test.", *notes])
    y_title = index.get_metric_title(gap.task, gap.metric, gap.group)
    encoding = {"x": {"title": index.get_axis_title(x_metric)}, "y": {"title": y_title}}
    neutral = next(metric.neutral for metric in index.get_metrics(gap.task) if metric.name == gap.metric)
    return Chart("frontier", caption, build_frontier_frame(rows), encoding, colors, neutral)
