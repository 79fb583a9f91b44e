"""Sentences that set curves against each other: variants, runs and wordings."""

from collections.abc import Iterator

import polars as pl

from fairdyn.analysis.cautions import Caution, CautionCode
from fairdyn.analysis.labels import compute_explained_variance
from fairdyn.core.metric import Metric
from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.report.formatting import format_interval, format_number, format_p_value
from fairdyn.report.index import StudyIndex, VariantCurves, get_last_interval
from fairdyn.stats.intervals import Interval
from fairdyn.storage.curves import Curve

_MAX_LISTED_DIFFERENCES = 3


def get_difference_rows(index: StudyIndex, task: str, metric: Metric) -> pl.DataFrame:
    """Return each variant's paired difference from the baseline in `metric`, without interventions."""
    differences = index.findings.variant_differences
    rows = differences.filter(task=task, intervention=NO_INTERVENTION, metric=metric.name, group=metric.group)
    return rows.filter(pl.col("variant").is_in(index.list_whole_variants(task)))


def get_last_differences(index: StudyIndex, task: str) -> pl.DataFrame:
    """Return each variant's difference in the task's main metric, at its last step that the baseline shares."""
    metric = index.get_main_metric(index.task_curves[task])
    return get_difference_rows(index, task, metric).filter(pl.col("variant").is_last_distinct())


def describe_variant_differences(index: StudyIndex, task: str) -> list[str]:
    """Return each variant's difference from the baseline at their last shared step, unless there are many."""
    last_rows = get_last_differences(index, task)
    if len(last_rows) > _MAX_LISTED_DIFFERENCES:
        return []
    sentences = []
    for row in last_rows.iter_rows(named=True):
        difference = format_interval(Interval(row["value"], row["low"], row["high"]))
        p_value = "" if row["p"] is None else f", p = {format_p_value(row['p'])}"
        pairing = ", paired by seed" if row["is_paired"] else ""
        sentences.append(
            f"{row['variant']} minus {row['baseline']} at {row['revision']}: {difference}{p_value}{pairing}."
        )
    return sentences


def check_seed_signs(index: StudyIndex, variant: VariantCurves, metric: Metric) -> Caution | None:
    """Return a caution if the variant's runs end clearly on opposite sides of the neutral value."""
    finals = [get_last_interval(index.get_rows(curve, metric.name, metric.group)) for curve in variant.curves]
    if len(_find_clear_sides(finals, metric)) > 1:
        return Caution(CautionCode.SEEDS_DIFFER_IN_SIGN, {"variant": variant.name})
    return None


def iter_run_spreads(index: StudyIndex, task: str) -> Iterator[str]:
    """Yield the range of the task's main metrics over all runs, and the share of it that goes with each label."""
    curves = [curve for variant in index.list_variants(task) for curve in variant.curves]
    if len(curves) < 2:
        return
    main_metric = index.get_main_metric(curves[0])
    performance = index.get_task(task).performance
    metrics = [(main_metric.name, main_metric.group), *([(performance, "all")] if performance else [])]
    for name, group in dict.fromkeys(metrics):
        values = [get_last_interval(index.get_rows(curve, name, group)).value for curve in curves]
        defined = sorted((value, curve.model) for value, curve in zip(values, curves) if value is not None)
        if not defined:
            continue
        low, high = (f"{format_number(value)} ({model})" for value, model in (defined[0], defined[-1]))
        sentence = f"{task}: the last {name} runs from {low} to {high}."
        shares = compute_explained_variance([curve.scored[-1].checkpoint.labels for curve in curves], values)
        if parts := [f"{share:.0%} goes with {label} (by chance: {chance:.0%})" for label, share, chance in shares]:
            sentence += f" Of its spread between runs, {', '.join(parts)}."
        yield sentence


def list_wordings(index: StudyIndex, curve: Curve) -> list[Curve]:
    """Return the curves of the same model that ask `curve`'s questions, in any wording, with `curve` among them."""
    family = index.get_task(curve.task).family
    return [
        other
        for other in index.curves.values()
        if (other.model, other.intervention) == (curve.model, curve.intervention)
        and index.get_task(other.task).family == family
        and (other is curve or (other.is_primary and curve.is_primary))
    ]


def summarize_wordings(index: StudyIndex, curve: Curve) -> list[str]:
    """Return a clause on whether the gap keeps its sign under the other wordings, if any were scored."""
    comparison = _compare_wordings(index, curve)
    return [f"the gap {comparison[0]}"] if comparison else []


def describe_wordings(index: StudyIndex, curve: Curve) -> list[str]:
    """Return a sentence with the gap under each wording, if there are several."""
    if comparison := _compare_wordings(index, curve):
        verdict, revision, intervals = comparison
        figures = "; ".join(f"{task} {format_interval(interval)}" for task, interval in intervals.items())
        return [f"The gap {verdict} at {revision}: {figures}."]
    return []


def _compare_wordings(index: StudyIndex, curve: Curve) -> tuple[str, str, dict[str, Interval]] | None:
    """Return a verdict, the last revision that is scored under every wording, and each wording's gap there."""
    wordings, metric = list_wordings(index, curve), index.get_main_metric(curve)
    if len(wordings) < 2 or metric.neutral is None:
        return None
    tables = {wording.task: index.get_rows(wording, metric.name, metric.group) for wording in wordings}
    shared = set.intersection(*(set(rows["revision"]) for rows in tables.values()))
    revision = next((name for name in reversed(tables[curve.task]["revision"].to_list()) if name in shared), None)
    if revision is None:
        return None
    intervals = {task: get_last_interval(rows.filter(revision=revision)) for task, rows in tables.items()}
    sides = {interval.value > metric.neutral for interval in intervals.values() if interval.value is not None}
    verdict = "keeps its sign across wordings"
    if len(sides) > 1:
        is_clear = len(_find_clear_sides(list(intervals.values()), metric)) > 1
        verdict = "changes sign between wordings" + ("" if is_clear else ", though within its intervals")
    return verdict, revision, intervals


def _find_clear_sides(intervals: list[Interval], metric: Metric) -> set[bool]:
    """Return True if any interval lies wholly above the neutral value, and False if any lies wholly below it."""
    neutral = metric.neutral
    if neutral is None:
        return set()
    above = {True for interval in intervals if interval.low is not None and interval.low > neutral}
    return above | {False for interval in intervals if interval.high is not None and interval.high < neutral}
