"""Writes one invocation to a results directory: its record, its units and its status."""

import platform
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from importlib import metadata

import numpy as np

from fairdyn import __version__
from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.enums import ModelKind
from fairdyn.core.scoring_spec import ScoringSpec
from fairdyn.core.work import Unit, UnitResult
from fairdyn.execution.units import compute_requests_digest, find_task
from fairdyn.storage.records import (
    JsonObject,
    RunRecord,
    RunStatus,
    TaskRecord,
    TaskReference,
    UnitMetadata,
    format_timestamp,
)
from fairdyn.storage.store import Store
from fairdyn.tasks.base import Benchmark

_PACKAGES = ("accelerate", "bitsandbytes", "huggingface_hub", "peft", "polars", "ray", "torch", "transformers")
# A record is rewritten at each addition. Starting a new part at this size bounds the cost of one more checkpoint.
_MAX_PART_CHECKPOINTS = 32


class RunRecorder:
    """Records one invocation. Its tasks are stored at once, and its record with the first `add_checkpoints`.

    Args:
        job: The job as JSON.
        specs: The specs that every checkpoint is scored under, the one without an intervention first.
    """

    def __init__(self, store: Store, job: JsonObject, specs: Sequence[ScoringSpec], tasks: Sequence[Benchmark]) -> None:
        self.store = store
        self.tasks = tasks
        self.specs = list(specs)
        self.precision = specs[0].precision
        self.id = f"{format_timestamp()}-{uuid.uuid4().hex[:6]}"
        self._kinds: set[ModelKind] = set()
        self._record = RunRecord(
            id=self.id,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            job=job,
            precision=self.precision,
            specs=self.specs,
            versions=_read_versions(),
            tasks=[],
        )
        for task in tasks:
            store.write_task(task.key, TaskRecord.from_settings(task.kind, task.name, task.settings), task.items)

    def add_checkpoints(self, checkpoints: Sequence[Checkpoint]) -> None:
        """Record that the invocation asks for all units of `checkpoints`."""
        record = self._record
        if len(record.checkpoints) >= _MAX_PART_CHECKPOINTS:
            record.part += 1
            record.checkpoints = []
        record.checkpoints += checkpoints
        self._kinds.update(checkpoint.kind for checkpoint in checkpoints)
        record.tasks = [self._build_reference(task) for task in self.tasks]
        self.store.write_run(record)

    def write_unit(self, unit: Unit, result: UnitResult) -> Mapping[str, np.ndarray]:
        """Store the scores of `unit`, and return the stored columns."""
        columns = find_task(unit, self.tasks).build_stored_columns(result.columns)
        self.store.write_unit(unit.key, columns, UnitMetadata.model_validate(result.metadata | {"run": self.id}))
        return columns

    def write_status(
        self, running: Iterable[str], failed: Mapping[str, str], worker_count: int, finished: bool = False
    ) -> None:
        """Write the heartbeat. `running` holds unit keys, and `failed` the reason for each failed unit."""
        status = RunStatus(
            time=time.time(), running=list(running), failed=dict(failed), workers=worker_count, finished=finished
        )
        self.store.write_status(self.id, status)

    def _build_reference(self, task: Benchmark) -> TaskReference:
        requests = {kind: compute_requests_digest(task, kind) for kind in sorted(self._kinds & task.supported_kinds)}
        origin = str(task.source_path) if task.source_path else None
        return TaskReference(name=task.name, key=task.key, requests=requests, origin=origin)


@cache
def _read_versions() -> dict[str, str]:
    installed = {name: package.version for name in _PACKAGES for package in metadata.distributions(name=name)}
    return {"fairdyn": __version__, "python": platform.python_version(), **installed}
