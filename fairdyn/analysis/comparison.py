"""Paired contrasts between variants, checkpoints and interventions."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

import polars as pl

from fairdyn.analysis.cautions import Caution, CautionCode
from fairdyn.analysis.contenders import (
    ALL_CHECKPOINTS,
    Contender,
    RunCurves,
    build_contenders,
    collect_variants,
    locate_checkpoints,
)
from fairdyn.analysis.metric_lookup import find_metric
from fairdyn.analysis.metrics_table import DescribeCaution
from fairdyn.analysis.study import Study
from fairdyn.core.errors import InputError
from fairdyn.core.metric import Metric
from fairdyn.core.scoring_spec import NO_INTERVENTION
from fairdyn.stats.design import SPLITS
from fairdyn.stats.intervals import compute_difference_bounds
from fairdyn.stats.pooling import RunAverage

logger = logging.getLogger(__name__)

COMPARISON_SCHEMA = pl.Schema(
    dict.fromkeys(("task", "metric", "group", "a", "b"), pl.String)
    | dict.fromkeys(("value_a", "value_b", "difference", "low", "high", "p"), pl.Float64)
    | {"precision": pl.String, "limit": pl.Int64, "note": pl.String}
    | {"contrast": pl.String, "step": pl.Int64, "intervention": pl.String, "is_paired": pl.Boolean}
    | dict.fromkeys(("distance_a", "distance_b", "distance_difference", "distance_low", "distance_high"), pl.Float64)
)


class ContrastKind(StrEnum):
    VARIANTS = "variants"
    CHECKPOINTS = "checkpoints"
    DIFFERENCE_IN_DIFFERENCES = "difference in differences"
    INTERVENTIONS = "interventions"


@dataclass(frozen=True)
class _Side:
    """A contender at `position`, or with `is_change`, its change from the first position to that one."""

    contender: Contender
    position: int
    is_change: bool = False

    @property
    def label(self) -> str:
        label = self.contender.get_label(self.position)
        return f"{label} minus {self.contender.entries[0].checkpoint.revision}" if self.is_change else label

    def select(self, average: RunAverage) -> RunAverage:
        selected = average.select_checkpoints([self.position])
        return selected - average.select_checkpoints([0]) if self.is_change else selected


def compare_studies(
    studies: Sequence[Study],
    task: str | None,
    metric: str | None,
    group: str | None,
    at: Sequence[str],
    split: str,
    describe_caution: DescribeCaution,
) -> pl.DataFrame:
    """Return one row with `COMPARISON_SCHEMA` for each contrast and metric.

    Args:
        studies: The results directories. The first variant of the first is the baseline.
        task: The task to compare on; None for every task.
        metric: The metric; None with `group` None for the charted ones.
        group: The metric's group.
        at: Steps, revisions, `first` or `last`; or `all` alone. Empty for the last checkpoint of each variant, or the
            first and last if there is only one variant.
        split: `all`, `dev` or `test`.
        describe_caution: Gives the text of each caution in `note`.
    """
    if split not in SPLITS:
        raise InputError(f"split must be one of {', '.join(SPLITS)}, got {split!r}")
    for study in studies:
        study.settings = studies[0].settings  # Both sides of a contrast need one set of resamples.
    task_names = list(dict.fromkeys(curve.task for study in studies for curve in study.curves))
    if task is not None and task not in task_names:
        raise InputError(f"no results for the task {task}; there are results for {', '.join(task_names)}")
    rows, errors = [], []
    for task_name in [task] if task else task_names:
        try:
            if variants := collect_variants(studies, task_name):
                rows += list(_compare_on_task(variants, metric, group, at, split, describe_caution))
        except InputError as error:
            errors.append(error)
    if not rows:
        raise errors[0] if errors else InputError("there is nothing to compare: it takes two scored checkpoints")
    if metric is None and group is None:
        for task_error in errors:
            logger.warning("Left out: %s", task_error)
    return pl.DataFrame(rows, COMPARISON_SCHEMA).fill_nan(None)


def _compare_on_task(
    variants: dict[str, list[RunCurves]],
    metric_name: str | None,
    group: str | None,
    at: Sequence[str],
    split: str,
    describe_caution: DescribeCaution,
) -> Iterator[dict[str, object]]:
    first = next(iter(variants.values()))[0]
    task, headline = first.study.get_task(first.plain.task_key), first.study.get_headline(first.plain)
    if metric_name or group:
        metrics = [find_metric(task, metric_name, group, headline)]
    else:
        charted = (metric for metric in task.get_metrics() if metric.charted)
        metrics = [metric for metric in charted if metric.group == "all" or metric.neutral is not None]
    entries = locate_checkpoints(variants, at or (["last"] if len(variants) > 1 else ["first", "last"]))
    contenders = [build_contenders(name, runs, entries[name], metrics, split) for name, runs in variants.items()]
    for kind, side, reference in _list_contrasts(contenders, is_whole_curve=ALL_CHECKPOINTS in at):
        entry = side.contender.entries[side.position]
        labels = {
            "task": entry.task,
            "a": side.label,
            "b": reference.label,
            "precision": entry.precision,
            "limit": task.settings.get("limit"),
            "contrast": kind.value,
            "step": entry.checkpoint.step,
            "intervention": entry.intervention,
        }
        for index, metric in enumerate(metrics):
            numbers = _compute_contrast(side, reference, index, metric)
            notes = _list_notes(side, reference, index, metric, describe_caution)
            if numbers["low"] is None:
                notes.append(describe_caution(Caution(CautionCode.NO_INTERVAL)))
            yield labels | numbers | {"metric": metric.name, "group": metric.group, "note": "; ".join(notes) or None}


def _list_contrasts(
    contenders: list[dict[str, Contender]], is_whole_curve: bool
) -> Iterator[tuple[ContrastKind, _Side, _Side]]:
    """Yield contrasts whose two sides differ in one respect only."""
    baseline, *others = plain = [by_intervention[NO_INTERVENTION] for by_intervention in contenders]
    positions = range(len(baseline.entries))
    for other in others:
        for position in positions:
            yield ContrastKind.VARIANTS, _Side(other, position), _Side(baseline, position)
    if not (is_whole_curve and others):
        for contender in plain:
            for position in positions[1:]:
                yield ContrastKind.CHECKPOINTS, _Side(contender, position), _Side(contender, 0)
        for other in others:
            for position in positions[1:]:
                kind = ContrastKind.DIFFERENCE_IN_DIFFERENCES
                yield kind, _Side(other, position, is_change=True), _Side(baseline, position, is_change=True)
    for by_intervention, reference in zip(contenders, plain):
        for contender in (contender for contender in by_intervention.values() if contender is not reference):
            for position in positions:
                yield ContrastKind.INTERVENTIONS, _Side(contender, position), _Side(reference, position)


def _compute_contrast(side: _Side, reference: _Side, metric_index: int, metric: Metric) -> dict[str, object]:
    pooled, reference_pooled = side.contender.metrics[metric_index], reference.contender.metrics[metric_index]
    bounds = compute_difference_bounds(compute_difference_bounds(metric.bounds) if side.is_change else metric.bounds)
    a, b = side.select(pooled.average), reference.select(reference_pooled.average)
    difference = a - b
    interval = difference.estimate.summarize(bounds=bounds)
    numbers: dict[str, object] = {
        "value_a": a.mean.summarize().value,
        "value_b": b.mean.summarize().value,
        "difference": interval.value,
        "low": interval.low,
        "high": interval.high,
        "p": float(difference.estimate.compute_p_values(0)[0]),
        "is_paired": difference.is_paired,
    }
    if pooled.distance and reference_pooled.distance:
        a, b = side.select(pooled.distance), reference.select(reference_pooled.distance)
        interval = (a - b).estimate.summarize(bounds=bounds)
        numbers |= {
            "distance_a": a.mean.summarize().value,
            "distance_b": b.mean.summarize().value,
            "distance_difference": interval.value,
            "distance_low": interval.low,
            "distance_high": interval.high,
        }
    return numbers


def _list_notes(
    side: _Side, reference: _Side, metric_index: int, metric: Metric, describe_caution: DescribeCaution
) -> list[str]:
    notes = []
    for member in (side, reference) if metric.neutral is not None else ():
        contender, position = member.contender, member.position
        label = contender.get_label(position)
        notes += [f"{label} {describe_caution(caution)}" for caution in contender.bias_cautions[metric_index][position]]
        if contender.metrics[metric_index].has_mixed_signs[position]:
            notes.append(describe_caution(Caution(CautionCode.SEEDS_DIFFER_IN_SIGN, {"variant": contender.variant})))
    is_between_variants = side.contender.variant != reference.contender.variant
    if is_between_variants and min(side.contender.run_count, reference.contender.run_count) == 1:
        notes.append(describe_caution(Caution(CautionCode.ONE_TRAINING_SEED)))
    return list(dict.fromkeys(notes))
