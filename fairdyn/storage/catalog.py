"""What a results directory holds: its curves, and the state of each of their entries."""

import time
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from fairdyn.storage.curve_grouping import CurveGroup, Point, group_curves
from fairdyn.storage.curve_names import CurveName, name_curves
from fairdyn.storage.curves import Curve, Entry, EntryState
from fairdyn.storage.history import replay_runs
from fairdyn.storage.store import Store
from fairdyn.storage.training_run import TrainingRun

# A live driver writes its status every few seconds.
_HEARTBEAT_TIMEOUT_SECONDS = 120
_DAMAGED_REASON = "its unit file is truncated; run the job again to replace it"
_ABANDONED_NOTE = "abandoned: training resumed from an earlier step"


class Notice(NamedTuple):
    """Why a model is shown apart from another."""

    model: str
    text: str


class Catalog:
    """A snapshot of a results directory.

    Attributes:
        runs: The invocations, oldest first.
        live_statuses: The status of each invocation that is under way, by id.
        curves: Everything that was ever scored, and what the latest invocations still ask for.
        entries: The entries of all curves, abandoned ones included.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.runs = store.read_runs()
        statuses = store.read_statuses()
        self.live_statuses = {
            run_id: status
            for run_id, status in statuses.items()
            if not status.finished and time.time() - status.time < _HEARTBEAT_TIMEOUT_SECONDS
        }
        self._running = {unit for status in self.live_statuses.values() for unit in status.running}
        self._failed = {unit: reason for status in statuses.values() for unit, reason in status.failed.items()}
        self._unit_files = store.list_units()
        self._intact = store.filter_intact_units(self._unit_files)

        groups = group_curves(replay_runs(self.runs, self._unit_files))
        latest_runs: dict[tuple[object, ...], str] = {}
        for group in groups:
            request = _identify_request(group)
            latest_runs[request] = max(latest_runs.get(request, ""), *group.runs)
        points = {group: self._select_points(group, latest_runs[_identify_request(group)]) for group in groups}
        point_counts = {group: len(selected) for group, selected in points.items() if selected}
        names = name_curves(point_counts, lambda key: store.read_task_record(key).settings)
        self.curves = [self._build_curve(group, name, points[group]) for group, name in names.items()]
        self.entries = [entry for curve in self.curves for entry in (*curve.entries, *curve.abandoned)]
        self.notices = _list_notices(list(dict.fromkeys(group.setup.training_run for group in names)))

    def list_missing(self, since: str = "") -> list[tuple[str, str, str]]:
        """Return the model, revision and reason of each checkpoint that lacks a unit, from the run id `since` on.

        Checkpoints that a job with `expect_exclusions` excluded are not missing.
        """
        expecting_runs = {run.id for run in self.runs if run.job.get("expect_exclusions")}
        missing: dict[tuple[str, str, str], None] = {}
        for entry in self.entries:
            is_expected = entry.state is EntryState.EXCLUDED and entry.run in expecting_runs
            if not (entry.is_scored or is_expected or entry.run < since):
                reason = entry.reason or ("being scored" if entry.state is EntryState.RUNNING else "not scored yet")
                missing[entry.checkpoint.model, entry.checkpoint.revision, reason] = None
        return list(missing)

    def _select_points(self, group: CurveGroup, latest_run: str) -> list[Point]:
        """Return the stored points, and the unscored ones that `latest_run` or a live invocation asks for."""
        scored_revisions = {
            point.checkpoint.revision
            for point in group.points.values()
            if point.unit in self._intact and not _is_abandoned(point) and not point.checkpoint.excluded
        }
        selected = []
        for point in group.points.values():
            is_requested = point.run == latest_run or point.run in self.live_statuses
            if _is_abandoned(point):
                is_selected = point.unit in self._intact
            elif point.checkpoint.excluded:
                is_selected = is_requested and point.checkpoint.revision not in scored_revisions
            else:
                is_selected = is_requested or point.unit in self._unit_files
            if is_selected:
                selected.append(point)
        return sorted(selected, key=lambda point: point.checkpoint.order)

    def _build_curve(self, group: CurveGroup, name: CurveName, points: list[Point]) -> Curve:
        entries, abandoned = [], []
        abandoned_counts: Counter[str] = Counter()
        for point in points:
            checkpoint = replace(point.checkpoint, model=name.model)
            entry = Entry(checkpoint, name.task, name.intervention, group.task.key, group.spec, point.unit, point.run)
            if _is_abandoned(point):
                abandoned_counts[checkpoint.revision] += 1
                count = abandoned_counts[checkpoint.revision]
                checkpoint.revision += " (abandoned)" if count == 1 else f" (abandoned {count})"
                checkpoint.note = _ABANDONED_NOTE
                entry.state = EntryState.ABANDONED
                abandoned.append(entry)
            else:
                entry.state, entry.reason = self._get_state(point)
                entries.append(entry)
        return Curve(
            model=name.model,
            task=name.task,
            intervention=name.intervention,
            training_run=group.setup.training_run.id,
            task_key=group.task.key,
            spec=group.spec,
            is_primary=name.is_primary,
            runs=sorted(group.runs),
            entries=entries,
            abandoned=abandoned,
        )

    def _get_state(self, point: Point) -> tuple[EntryState, str | None]:
        if point.checkpoint.excluded:
            return EntryState.EXCLUDED, point.checkpoint.excluded
        if point.unit in self._intact:
            return EntryState.DONE, None
        if point.unit in self._running:
            return EntryState.RUNNING, None
        if point.unit in self._unit_files:
            return EntryState.FAILED, _DAMAGED_REASON
        if point.unit in self._failed:
            return EntryState.FAILED, self._failed[point.unit]
        return EntryState.WAITING, None


def _is_abandoned(point: Point) -> bool:
    return point.member is not None and point.member.is_abandoned


def _identify_request(group: CurveGroup) -> tuple[object, ...]:
    """Return what a user sees as one request. What an earlier invocation of it left unscored is not missing."""
    training_run = group.setup.training_run
    return training_run.origin, training_run.stage, training_run.requested_name, group.task.name, group.task.origin


def _list_notices(training_runs: list[TrainingRun]) -> list[Notice]:
    first_runs: dict[tuple[object, ...], TrainingRun] = {}
    notices = []
    for run in training_runs:
        first = first_runs.setdefault((run.requested_name or run.origin, run.stage), run)
        if first is not run:
            text = f"{run.name} is kept apart from {first.name}: its checkpoints were not shown to continue that run."
            notices.append(Notice(run.name, text))
    return notices
