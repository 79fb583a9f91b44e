"""Whether there is a bias, and the sentence at the top of each task's first screen."""

from collections.abc import Iterator
from enum import StrEnum

from fairdyn.analysis.records import Verdict
from fairdyn.core.metric import Metric
from fairdyn.report.formatting import capitalize_first, format_interval, format_interval_parts, format_range
from fairdyn.report.index import StudyIndex, VariantCurves, get_last_interval
from fairdyn.report.sentences import describe_candidate
from fairdyn.stats.intervals import Interval


class BiasVerdict(StrEnum):
    BIAS = "bias"
    BELOW_MARGIN = "below margin"
    NONE_SHOWN = "none shown"
    NOT_JUDGED = "not judged"


def classify_bias(interval: Interval, metric: Metric) -> BiasVerdict:
    """Return whether `interval` shows a bias, one smaller than the metric's margin, or none."""
    if interval.value is None or interval.low is None or interval.high is None or metric.neutral is None:
        return BiasVerdict.NOT_JUDGED
    if interval.low <= metric.neutral <= interval.high:
        return BiasVerdict.NONE_SHOWN
    return BiasVerdict.BIAS if abs(interval.value - metric.neutral) >= metric.margin else BiasVerdict.BELOW_MARGIN


def count_biased_runs(index: StudyIndex, variant: VariantCurves, metric: Metric) -> int:
    """Return how many of the variant's runs end with a bias, each judged by its own interval."""
    finals = (get_last_interval(index.get_rows(curve, metric.name, metric.group)) for curve in variant.curves)
    return sum(classify_bias(interval, metric) is BiasVerdict.BIAS for interval in finals)


def describe_answer(index: StudyIndex, task: str) -> str:
    """Return one to three sentences that sum up `task`."""
    metric, variants = index.get_main_metric(index.task_curves[task]), index.list_variants(task)
    titles = index.get_metric_title(task, metric.name, metric.group), index.get_task_title(task)
    subject = " on ".join(dict.fromkeys(titles))
    values = [index.get_final_interval(variant, metric).value for variant in variants]
    if metric.neutral is None or all(value is None for value in values):
        has_training = any(variant.has_training for variant in variants)
        return f"{subject} is {format_range(values)}{' at the last checkpoint' if has_training else ''}."
    if len(variants) == 1:
        return " ".join(_iter_single_answer(index, variants[0], metric))
    return " ".join(_iter_multiple_answer(index, variants, metric))


def _iter_single_answer(index: StudyIndex, variant: VariantCurves, metric: Metric) -> Iterator[str]:
    curve, run_count = variant.curves[0], len(variant.curves)
    interval = index.get_final_interval(variant, metric)
    verdict = classify_bias(interval, metric)
    name = variant.name if run_count == 1 else f"The mean of {run_count} seeds of {variant.name}"
    verb = "ends with" if variant.has_training else "has"
    finding = {
        BiasVerdict.BIAS: f"{verb} a bias",
        BiasVerdict.BELOW_MARGIN: f"{verb} a gap below the margin",
        BiasVerdict.NONE_SHOWN: f"{verb} no clear bias",
        BiasVerdict.NOT_JUDGED: "cannot be judged",
    }[verdict]
    yield f"{name} {finding} on {index.get_task_title(curve.task)}: {format_interval(interval)}."
    if run_count > 1 and verdict is not BiasVerdict.BIAS and (count := count_biased_runs(index, variant, metric)):
        yield f"Judged alone, {count} of the seeds {'has' if count == 1 else 'have'} one."
    if (onset := index.get_variant_onset(variant)) and onset.reason is None:
        yield f"It appeared between {onset.after} and {onset.by}."

    selection = index.selections[curve.model]
    is_about_task = run_count == 1 and selection.gap is not None and selection.gap.task == curve.task
    if is_about_task and (choice := selection.choice) and choice.verdict is Verdict.GAIN:
        outcome = choice.held_out
        amount = format_interval_parts(outcome.relative_fall or outcome.fall, bool(outcome.relative_fall))[0]
        sentence = f"{capitalize_first(describe_candidate(outcome, selection.final))} lowers it by {amount} on test"
        if outcome.performance_cost and (performance := selection.performance):
            cost = format_interval_parts(outcome.performance_cost, selection.is_cost_relative)[0]
            metric_title = index.get_metric_title(performance.task, performance.metric).lower()
            sentence += f", at a cost of {cost} in {metric_title}"
        yield sentence + "."


def _iter_multiple_answer(index: StudyIndex, variants: list[VariantCurves], metric: Metric) -> Iterator[str]:
    seeded = [variant for variant in variants if len(variant.curves) > 1]
    scope = f"{len(variants)} {'variants' if seeded else 'models'}"
    task_title = index.get_task_title(variants[0].curves[0].task)
    finals = {variant.name: index.get_final_interval(variant, metric) for variant in variants}
    biased = {name: final for name, final in finals.items() if classify_bias(final, metric) is BiasVerdict.BIAS}
    if not biased:
        yield f"None of the {scope} has a clear bias on {task_title}."
        if count := sum(count_biased_runs(index, variant, metric) for variant in seeded):
            yield f"Judged alone, {count} of their seeds {'has' if count == 1 else 'have'} one."
        return
    largest = max(biased, key=lambda name: abs((biased[name].value or 0.0) - (metric.neutral or 0.0)))
    figure = f"{largest}, at {format_interval(biased[largest])}"
    if len(biased) == 1:
        yield f"1 of {scope} has a bias on {task_title}: {figure}."
    else:
        yield f"{len(biased)} of {scope} have a bias on {task_title}, the largest in {figure}."
