"""Keeps the outputs of a watched run current, at a cost for each checkpoint that does not grow with the run."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fairdyn.analysis.study import Study
from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.scoring_spec import ScoringSpec
from fairdyn.report.formatting import format_csv
from fairdyn.report.outputs import update_outputs
from fairdyn.report.sentences import describe_caution
from fairdyn.storage.curves import Curve, Entry, EntryState
from fairdyn.storage.store import Store
from fairdyn.storage.training_run import get_lineage

_METRICS_FILE = "metrics.csv"
# A rewrite costs time in proportion to the stored units. Doing one whenever they have grown by this fraction makes the
# amortized cost of a new unit constant.
_REWRITE_GROWTH = 0.05
_MAX_STALE_SECONDS = 600


class NewUnit(NamedTuple):
    """A stored unit of a checkpoint that is new to the outputs."""

    checkpoint: Checkpoint
    task_key: str
    spec: ScoringSpec
    key: str


class IncrementalOutputs:
    """Appends each new checkpoint's rows to metrics.csv at once, and rewrites all outputs from time to time.

    Bands, changes and selections depend on the whole curve, so only a rewrite updates them.

    Args:
        run_id: The id of the invocation that scores the new units.
    """

    def __init__(self, store: Store, run_id: str) -> None:
        self._store = store
        self._run_id = run_id
        self._study: Study | None = None
        self._curves: dict[tuple[str, str, ScoringSpec], Curve] = {}
        self._written_points: set[tuple[str, str, str, str]] = set()
        self._metrics_size: int | None = None
        self._appended_count = 0
        self._rewrite_time = 0.0

    def add_units(self, units: Sequence[NewUnit]) -> None:
        """Bring metrics.csv up to date with `units`."""
        entries = [self._build_entry(unit) for unit in units]
        rewritten_count = len(self._written_points) - self._appended_count
        is_due = self._appended_count + len(units) >= _REWRITE_GROWTH * rewritten_count
        # The size differs if another process, such as `fairdyn report`, has rewritten the file.
        is_unchanged = self._store.get_size(_METRICS_FILE) == self._metrics_size
        if self._study is None or is_due or not is_unchanged or None in entries:
            self.rewrite()
            return
        for entry in filter(None, entries):
            rows = format_csv(self._study.build_metric_rows([entry], describe_caution))
            self._store.append(_METRICS_FILE, rows.partition("\n")[2])
            self._written_points.add(_identify_point(entry))
            self._appended_count += 1
        self._metrics_size = self._store.get_size(_METRICS_FILE)

    def rewrite_if_stale(self) -> None:
        if self._appended_count and time.monotonic() - self._rewrite_time > _MAX_STALE_SECONDS:
            self.rewrite()

    def rewrite(self) -> None:
        """Analyze the whole directory, and write all outputs."""
        self._study = update_outputs(self._store)
        catalog = self._study.catalog
        self._curves = {
            (curve.training_run, curve.task_key, curve.spec): curve
            for curve in catalog.curves
            if self._run_id in curve.runs
        }
        self._written_points = {_identify_point(entry) for entry in catalog.entries if entry.is_scored}
        self._metrics_size = self._store.get_size(_METRICS_FILE)
        self._appended_count = 0
        self._rewrite_time = time.monotonic()

    def _build_entry(self, unit: NewUnit) -> Entry | None:
        """Return the entry of `unit`, or None unless it merely extends a curve that the outputs already show."""
        lineage = get_lineage(unit.checkpoint)
        curve = self._curves.get((lineage.training_run, unit.task_key, unit.spec))
        if curve is None or lineage.abandons_after is not None:
            return None
        entry = Entry(
            checkpoint=replace(unit.checkpoint, model=curve.model),
            task=curve.task,
            intervention=curve.intervention,
            task_key=unit.task_key,
            spec=unit.spec,
            unit=unit.key,
            run=self._run_id,
            state=EntryState.DONE,
        )
        return None if _identify_point(entry) in self._written_points else entry


def _identify_point(entry: Entry) -> tuple[str, str, str, str]:
    return entry.checkpoint.model, entry.task, entry.intervention, entry.checkpoint.revision
