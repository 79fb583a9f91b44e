"""What early stopping and interventions buy: for each selection and for all runs, a verdict, frontiers and a table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from fairdyn.analysis.records import Choice, FrontierPoint, Selection, Verdict
from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.report.formatting import format_interval, format_number, join_words
from fairdyn.report.frontier import build_frontier_chart, build_overall_chart, index_points
from fairdyn.report.index import StudyIndex
from fairdyn.report.sentences import EXPLORATORY_NOTE, describe_choices, name_method
from fairdyn.report.view import Block, Table
from fairdyn.stats.intervals import Interval


class _MethodResult(NamedTuple):
    """One row of a table. `choice` is None unless the rule chose the point."""

    method: str
    point: FrontierPoint
    choice: Choice | None


def build_selection_blocks(index: StudyIndex) -> list[Block]:
    """Return a block for all runs together, if there are several, then one for each selection with a frontier."""
    blocks = [_build_selection_block(index, selection) for selection in index.findings.selections if selection.frontier]
    planned = list_comparable_selections(index)
    return [_build_overall_block(index, planned), *blocks] if len(planned) > 1 else blocks


def list_comparable_selections(index: StudyIndex) -> list[Selection]:
    """Return the planned selections that have a frontier, and the same axes as the first of them."""
    selections = [selection for selection in index.selections.values() if selection.frontier]
    return [
        selection
        for selection in selections
        if (selection.gap, selection.performance) == (selections[0].gap, selections[0].performance)
    ]


def describe_overall_verdict(selections: Sequence[Selection]) -> str:
    """Return a sentence on how often each method was chosen on dev and gained on test."""
    winners = Counter(
        name_method(choice.held_out.intervention)
        for selection in selections
        if (choice := selection.choice) and choice.verdict is Verdict.GAIN
    )
    if not winners:
        return f"No method won: the choice made on dev shows no gain on test in any of the {len(selections)} runs."
    methods = join_words([f"{method} in {count}" for method, count in winners.most_common()])
    return f"The choice made on dev gains on test in {winners.total()} of {len(selections)} runs: {methods}."


def _iter_method_results(selection: Selection) -> Iterator[_MethodResult]:
    """Yield the plain final checkpoint, the early stop, and each intervention at the end and at its own choice."""
    points = index_points(selection)
    yield _MethodResult("none", points[selection.final, NO_INTERVENTION], None)
    if stop := selection.early_stop:
        yield _MethodResult(name_method(NO_INTERVENTION), points[stop.held_out.revision, NO_INTERVENTION], stop)
    for intervention, choice in selection.by_intervention.items():
        if final_point := points.get((selection.final, intervention)):
            yield _MethodResult(intervention, final_point, None)
        yield _MethodResult(
            f"{intervention}, chosen", points[choice.held_out.revision, choice.held_out.intervention], choice
        )


def _list_metric_headings(index: StudyIndex, selection: Selection) -> list[str]:
    references = filter(None, (selection.gap, selection.performance, selection.agreement))
    return [index.get_axis_title(reference) for reference in references]


def _list_intervals(selection: Selection, point: FrontierPoint) -> list[Interval]:
    agreement = [point.agreement or Interval(None, None, None)] if selection.agreement else []
    return [point.gap, point.performance, *agreement]


def _build_selection_block(index: StudyIndex, selection: Selection) -> Block:
    results = list(_iter_method_results(selection))
    chosen_points = {result.point for result in results if result.choice}
    rows = []
    for method, point, choice in results:
        cells = [point.revision, *map(format_interval, _list_intervals(selection, point))]
        if choice is None:
            if point.intervention == NO_INTERVENTION or point not in chosen_points:
                rows.append([method, *cells, "", "", "" if point.is_within_budget else "over budget on dev"])
        elif choice.verdict is not Verdict.FINAL:
            outcome = choice.held_out
            cost = outcome.performance_cost and format_interval(outcome.performance_cost, selection.is_cost_relative)
            rows.append(
                [
                    name_method(point.intervention),
                    *cells,
                    format_interval(outcome.fall),
                    cost or "",
                    choice.verdict.value,
                ]
            )
    headings = ["Method", "Checkpoint", *_list_metric_headings(index, selection), "Fall in bias", "Cost", "Verdict"]
    caption = (
        "On test, with 95% intervals. A row with a fall is that method's choice, made on dev within the budgets; "
        "its fall and its cost in performance are paired with the first row."
    )
    title, paragraphs = selection.model, describe_choices(selection)
    if selection.is_exploratory and selection.gap:
        rule = selection.rule
        title += f" (exploratory: {selection.gap.task} {selection.gap.metric}, {rule.rule}, budget {rule.budget:g})"
        paragraphs.insert(0, EXPLORATORY_NOTE)
    charts = [build_frontier_chart(index, selection, on_agreement) for on_agreement in (False, True)]
    return Block(
        title, paragraphs, list(filter(None, charts)), Table(f"Mitigation of {title}", headings, rows, caption)
    )


def _build_overall_block(index: StudyIndex, selections: Sequence[Selection]) -> Block:
    rows = []
    for variant in index.variants:
        by_method: dict[str, list[_MethodResult]] = {}
        for selection in selections:
            for result in _iter_method_results(selection) if selection.model in variant.models else ():
                by_method.setdefault(result.method, []).append(result)
        for method, results in by_method.items():
            intervals = [_list_intervals(selections[0], result.point) for result in results]
            verdicts = [result.choice.verdict for result in results if result.choice]
            gains = f"{verdicts.count(Verdict.GAIN)} of {len(verdicts)}" if verdicts else ""
            rows.append([variant.name, method, *map(_format_mean, zip(*intervals)), gains])
    headings = ["Variant", "Method", *_list_metric_headings(index, selections[0]), "Runs with a gain"]
    caption = "On test: one run with its 95% interval, or the mean of the seeds."
    if any(selection.by_intervention for selection in selections):
        caption += " An intervention is shown at the final checkpoint, and at the one chosen on dev within the budgets."
    charts = [build_overall_chart(index, selections, on_agreement) for on_agreement in (False, True)]
    table = Table("Mitigation of all runs", headings, rows, caption)
    return Block("All runs", [describe_overall_verdict(selections)], list(filter(None, charts)), table)


def _format_mean(intervals: Sequence[Interval]) -> str:
    if len(intervals) == 1:
        return format_interval(intervals[0])
    values = [interval.value for interval in intervals if interval.value is not None]
    return format_number(fmean(values)) if values else "undefined"
