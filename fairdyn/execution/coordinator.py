"""Scores the missing units of a plan on a Ray cluster, and records the results and the run's status."""

import importlib
import logging
import time
from collections import Counter
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.errors import FairdynError, StoreError
from fairdyn.core.precision import resolve_precision
from fairdyn.core.work import Unit
from fairdyn.execution.distributed.backlog import Completion, WorkItem
from fairdyn.execution.distributed.scheduler import Scheduler
from fairdyn.execution.distributed.session import Session
from fairdyn.execution.planner import Plan
from fairdyn.execution.progress import Progress
from fairdyn.execution.run_recorder import RunRecorder

if TYPE_CHECKING:
    from fairdyn.execution.distributed.cluster_monitor import ClusterMonitor
    from fairdyn.execution.distributed.pool import ActorPool

log = logging.getLogger(__name__)

_STATUS_INTERVAL_SECONDS = 2


class SweepAbortedError(FairdynError):
    """No further checkpoint can be scored, as after HTTP 402 or on a cluster without a usable GPU."""


class Coordinator:
    """One run in a results directory. It connects to Ray only if there is something to score.

    Args:
        plan: The job, its tasks and its store.
        session: The connection to Ray. The coordinator's cleanup runs when the session ends.
        idle_timeout_seconds: How long workers are kept between calls of `score`.
    """

    def __init__(self, plan: Plan, session: Session, idle_timeout_seconds: float = 0) -> None:
        assert plan.store is not None
        self.store = plan.store
        self._plan, self._session, self._idle_timeout_seconds = plan, session, idle_timeout_seconds
        self._pool: ActorPool | None = None
        self._failed_units: dict[str, str] = {}
        self._last_status_time = -float("inf")
        self.store.create()
        self._precision = plan.get_known_precision() or resolve_precision(plan.job.precision, self._on_gpu)
        self.recorder = RunRecorder(self.store, plan.job.to_record(), plan.build_specs(self._precision), plan.tasks)
        session.callback(self._write_final_status)

    def score(self, checkpoints: list[Checkpoint]) -> None:
        """Add `checkpoints` to the run, and return when each of their units is stored or has failed."""
        self.recorder.add_checkpoints(checkpoints)
        missing = self._plan.find_missing_units(checkpoints, self._precision, skipped=self._failed_units)
        log.info("Scoring %d of %d checkpoints in %s", len(missing), len(checkpoints), self._precision)
        if not missing:
            return
        self._pool = pool = self._pool or self._create_pool()
        items = [WorkItem(checkpoint, units) for checkpoint, units in missing]
        pool.scheduler.add(items, find_succeeded_models(checkpoints, missing))
        with Progress([item.checkpoint for item in items]) as progress:
            while pool.scheduler.is_busy:
                for completion in pool.step():
                    self._store_completion(completion)
                    if completion.is_final:
                        progress.advance(completion.checkpoint, has_failed=bool(completion.outcome.failed))
                progress.report_waiting(pool.scheduler.ready_worker_count)
                self._write_status()
                if pool.scheduler.ready_worker_count:
                    # The report's imports take a second, which the driver has to spare while a worker imports torch.
                    importlib.import_module("fairdyn.report.results")
        if pool.scheduler.abort_reason:
            raise SweepAbortedError(pool.scheduler.abort_reason)

    def poll(self) -> None:
        """Keep the status file current and release idle workers, between calls of `score`."""
        if self._pool:
            self._pool.step()
        self._write_status()

    @cached_property
    def _monitor(self) -> ClusterMonitor:
        self._session.connect()
        from fairdyn.execution.distributed.cluster_monitor import ClusterMonitor

        return ClusterMonitor(is_fixed=self._session.is_private)

    @cached_property
    def _on_gpu(self) -> bool:
        settings = self._plan.job.cluster
        if settings.device == "auto":
            return self._monitor.detect_gpus(settings.wait_seconds)
        return settings.device == "cuda"

    def _create_pool(self) -> ActorPool:
        plan, monitor = self._plan, self._monitor
        from fairdyn.execution.distributed.pool import ActorPool, PayloadSource
        from fairdyn.execution.distributed.worker import QUEUE_DEPTH

        scheduler = Scheduler(plan.job.cluster, self._precision, self._on_gpu, QUEUE_DEPTH, self._idle_timeout_seconds)
        payloads = PayloadSource(plan.list_payload_keys, plan.get_payload)
        pool = ActorPool(scheduler, monitor, plan.access, payloads, self._session.is_private)
        self._session.callback(pool.close)
        return pool

    def _store_completion(self, completion: Completion) -> None:
        for unit in completion.units:
            if unit.key in completion.outcome.scored:
                self.recorder.write_unit(unit, completion.outcome.scored[unit.key])
        self._failed_units |= completion.outcome.failed

    def _write_status(self) -> None:
        if time.monotonic() - self._last_status_time < _STATUS_INTERVAL_SECONDS:
            return
        self._last_status_time = time.monotonic()
        running_keys = self._pool.scheduler.list_running_unit_keys() if self._pool else []
        worker_count = self._pool.scheduler.ready_worker_count if self._pool else 0
        self.recorder.write_status(running_keys, self._failed_units, worker_count)

    def _write_final_status(self) -> None:
        with suppress(StoreError):  # on a full disk, the error that ended the run is the one to show
            self.recorder.write_status([], self._failed_units, 0, finished=True)


def find_succeeded_models(checkpoints: list[Checkpoint], missing: list[tuple[Checkpoint, list[Unit]]]) -> set[str]:
    """Return the models for which every missing task and spec is already stored at some other checkpoint."""
    distinct_checkpoints = {(checkpoint.model, checkpoint.key) for checkpoint in checkpoints if not checkpoint.excluded}
    checkpoint_counts = Counter(model for model, _ in distinct_checkpoints)
    missing_counts = Counter(
        (checkpoint.model, unit.task, unit.spec) for checkpoint, units in missing for unit in units
    )
    unproven_models = {model for (model, _, _), count in missing_counts.items() if count >= checkpoint_counts[model]}
    return set(checkpoint_counts) - unproven_models
