"""The changes and the onset of a headline metric, in terms of revisions and steps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fairdyn.analysis.cautions import Caution, CautionCode
from fairdyn.analysis.records import Change, Onset
from fairdyn.config.analysis import Analysis
from fairdyn.core.metric import Metric
from fairdyn.stats.changes import (
    MIN_CHECKPOINT_COUNT,
    ChangeAnalysis,
    ChangeSettings,
    IndexedChange,
    NoOnsetReason,
    find_changes,
)
from fairdyn.stats.pooling import RunTrajectory
from fairdyn.storage.curves import Entry


def get_onset_margin(metric: Metric, settings: Analysis) -> float:
    return metric.margin if settings.onset_margin is None else settings.onset_margin


def segment_metric(
    trajectory: RunTrajectory, metric: Metric, entries: Sequence[Entry], settings: Analysis
) -> ChangeAnalysis:
    """Find the changes of `trajectory`, which is the measure of bias `metric` at `entries`."""
    neutral = metric.neutral or 0.0
    margin = get_onset_margin(metric, settings)
    change_settings = ChangeSettings(neutral, margin, settings.onset_lasts, trajectory.event_variance)
    is_biased = trajectory.limits.excludes(neutral) if metric.distance else None
    return find_changes(trajectory.estimate, [entry.checkpoint.step for entry in entries], change_settings, is_biased)


def build_change_records(
    model: str, trajectory: RunTrajectory, metric: Metric, entries: Sequence[Entry], settings: Analysis
) -> tuple[list[Change], Onset]:
    """Return the changes and the onset of `trajectory` under the name `model`."""
    analysis = segment_metric(trajectory, metric, entries, settings)
    margin = get_onset_margin(metric, settings)
    onset = Onset(model, entries[0].task, entries[0].intervention, metric.name, metric.group, margin)
    changes = [_name_change(onset, change, entries, metric, change == analysis.onset) for change in analysis.changes]
    if analysis.reason:
        parameters: dict[str, int] = {}
        if analysis.reason is NoOnsetReason.TOO_FEW_CHECKPOINTS:
            parameters = {"required": MIN_CHECKPOINT_COUNT, "count": int(np.isfinite(trajectory.estimate.value).sum())}
        elif analysis.reason is NoOnsetReason.CHANGE_TOO_RECENT:
            parameters = {"required": settings.onset_lasts}
        return changes, replace(onset, reason=Caution(CautionCode(analysis.reason), parameters))
    change = next(change for change in changes if change.is_onset)
    return changes, replace(
        onset,
        step=change.step,
        at=change.at,
        after=change.after,
        by=change.by,
        early_level=change.level_before,
        change=change.size,
        share=analysis.onset_share,
    )


def _name_change(
    curve: Onset, change: IndexedChange, entries: Sequence[Entry], metric: Metric, is_onset: bool
) -> Change:
    after, at, by = (entries[index].checkpoint for index in (change.after, change.at, change.by))
    lower_bound, upper_bound = metric.bounds
    level_before, level_after = np.clip([change.level_before, change.level_after], lower_bound, upper_bound).tolist()
    max_size = upper_bound - lower_bound
    return Change(
        model=curve.model,
        task=curve.task,
        intervention=curve.intervention,
        metric=curve.metric,
        group=curve.group,
        at=at.revision,
        after=after.revision,
        by=by.revision,
        step=at.step,
        after_step=after.step,
        by_step=by.step,
        shape="jump" if change.is_jump else "ramp",
        direction=change.direction,
        size=level_after - level_before,
        low=max(change.size - change.half_width, -max_size),
        high=min(change.size + change.half_width, max_size),
        level_before=level_before,
        level_after=level_after,
        is_onset=is_onset,
        half_by=entries[change.half_by].checkpoint.revision,
        half_by_step=entries[change.half_by].checkpoint.step,
    )
