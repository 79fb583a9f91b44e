"""A classifier's post-processing rules, from `fairdyn mitigate`, as report blocks."""

from fairdyn.report.charts import Chart, assign_colors
from fairdyn.report.formatting import format_interval
from fairdyn.report.frontier import FrontierRow, build_frontier_frame
from fairdyn.report.index import StudyIndex
from fairdyn.report.view import Block, Table
from fairdyn.storage.postprocessing_trials import Trial, read_trials

_ACCURACY, _GAP = "Balanced accuracy", "Equalized-odds difference"
_GROUP_NOTE = "Equalized-odds post-processing and the Fair Score Transformer need each text's group at prediction time."


def build_rule_blocks(index: StudyIndex) -> list[Block]:
    """Return one block for each model, task and group that was post-processed."""
    blocks = []
    for trial in read_trials(index.study.catalog):
        title = f"{trial.model} at {trial.revision}, {trial.task}: post-processing for {trial.group}"
        sentences = [f"{title}, fitted on dev and scored on test. {_GROUP_NOTE}"]
        blocks.append(Block(title, sentences, [_build_chart(trial)], _build_table(title, trial)))
    return blocks


def _build_chart(trial: Trial) -> Chart:
    rows = []
    for order, point in enumerate(trial.points):
        gap, accuracy = point.equalized_odds_difference, point.balanced_accuracy.value
        names = point.method, point.method, point.setting
        rows.append(FrontierRow(*names, accuracy, gap.value, gap.low, gap.high, order, ringed=point.chosen))
    methods = list(dict.fromkeys(row.series for row in rows))
    caption = (
        f"Group {trial.group}, on test. Rings mark the saved rules, with 95% intervals; lines join a method's settings."
    )
    encoding = {"x": {"title": _ACCURACY}, "y": {"title": _GAP}}
    return Chart(
        "frontier", caption, build_frontier_frame(rows), encoding, dict(zip(methods, assign_colors(len(methods)))), 0.0
    )


def _build_table(title: str, trial: Trial) -> Table:
    rows = []
    for point in (point for point in trial.points if point.chosen):
        gaps = point.equalized_odds_difference, point.equalized_odds_difference_change
        accuracies = point.balanced_accuracy, point.balanced_accuracy_change
        rows.append(
            [point.method, *(format_interval(interval) if interval else "" for interval in (*gaps, *accuracies))]
        )
    caption = "On test, with 95% intervals. Each change is paired with the first row."
    return Table(title, ["Method", _GAP, "Change", _ACCURACY, "Change"], rows, caption)
