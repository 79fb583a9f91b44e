"""The scheduling policy of a sweep. It receives events, returns commands for the actor pool, and imports no Ray.

Workers that cannot be placed yet stay pending. They are the demand that the autoscaler sees, they start as nodes join,
and unlike a call of `request_resources` they end with the driver.
"""

import itertools
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fairdyn.config.cluster import Cluster
from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.work import FailureClass, Heartbeat, Outcome
from fairdyn.execution.distributed.assignment import CHECKPOINTS_PER_WORKER, WorkerState, assign_items, compute_demand
from fairdyn.execution.distributed.backlog import MAX_WORKER_LOSSES, Backlog, Completion, QueueKey, WorkItem
from fairdyn.execution.distributed.inventory import ClusterState, NodeInventory
from fairdyn.execution.distributed.node_health import NodeHealth
from fairdyn.execution.distributed.placement import (
    ModelRequirements,
    Placement,
    ResourceRequest,
    estimate_requirements,
    fit_node,
    plan_placement,
    unify_memory,
)

log = logging.getLogger(__name__)

MAX_PENDING_WORKERS = 16
PRIORITY_SECONDS = 2  # for which a larger model's pending workers are the only ones, so that they get the free nodes


@dataclass(frozen=True)
class StartWorker:
    worker_id: int
    request: ResourceRequest


@dataclass(frozen=True)
class StopWorker:
    worker_id: int


@dataclass(frozen=True)
class Dispatch:
    worker_id: int
    item: WorkItem


type Command = StartWorker | StopWorker | Dispatch


class Scheduler:
    """Decides which workers exist and what they score.

    Args:
        settings: The job's `[cluster]` table.
        precision: The resolved precision, which determines a model's memory.
        on_gpu: Whether workers use GPUs.
        queue_depth: The checkpoints that one worker may have in flight.
        idle_timeout_seconds: How long a worker without work is kept.
        clock: Returns monotonic seconds.
    """

    def __init__(
        self,
        settings: Cluster,
        precision: str,
        on_gpu: bool,
        queue_depth: int,
        idle_timeout_seconds: float = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.settings, self.precision, self.on_gpu = settings, precision, on_gpu
        self.workers: dict[int, WorkerState] = {}
        self.abort_reason: str | None = None
        self._queue_depth, self._idle_timeout_seconds, self._clock = queue_depth, idle_timeout_seconds, clock
        self._backlog = Backlog()
        self._inventory = NodeInventory(settings.gpu_memory_gb)
        self._health = NodeHealth(self._inventory)
        self._requirements: dict[QueueKey, ModelRequirements] = {}
        self._placements: dict[QueueKey, Placement] | None = None  # None after a change of the inputs
        self._commands: list[Command] = []
        self._worker_ids = itertools.count()
        self._infeasible_since: dict[QueueKey, float] = {}
        self._first_requested: dict[ResourceRequest, float] = {}
        self._failed_start_count = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._backlog) or any(worker.items for worker in self.workers.values())

    @property
    def ready_worker_count(self) -> int:
        return sum(worker.is_ready for worker in self.workers.values())

    def list_running_unit_keys(self) -> list[str]:
        return [unit.key for worker in self.workers.values() for item in worker.items for unit in item.units]

    def pop_completions(self) -> list[Completion]:
        return self._backlog.pop_completions()

    def add(self, items: Iterable[WorkItem], succeeded_models: Iterable[str] = ()) -> None:
        """Queue `items`. `succeeded_models` have stored units of the same tasks, so they get more attempts."""
        for key, queue_items in self._backlog.add(items, succeeded_models).items():
            checkpoints: list[Checkpoint] = [item.checkpoint for item in queue_items]
            self._requirements[key] = estimate_requirements(checkpoints, self.precision, self.on_gpu)
        self._placements = None

    def update_cluster(self, state: ClusterState) -> None:
        if state != self._inventory.state:
            self._inventory.update(state)
            self._placements = None

    def record_heartbeat(self, worker_id: int, heartbeat: Heartbeat) -> None:
        worker = self.workers[worker_id]
        if worker.node_id is None or heartbeat.progress != worker.progress:
            worker.progress, worker.last_progress_time = heartbeat.progress, self._clock()
        worker.node_id = heartbeat.node_id
        if heartbeat.device_error:
            self._reject_device(worker, heartbeat.device_error)
        elif not worker.is_ready and (heartbeat.gpu_memory_bytes or not self.on_gpu):
            worker.is_ready, self._failed_start_count, self._placements = True, 0, None
            self._health.record_device_check(heartbeat.node_id, None)
            if heartbeat.gpu_memory_bytes:
                self._inventory.record_gpu_memory(heartbeat.node_id, heartbeat.gpu_memory_bytes)

    def record_outcome(self, worker_id: int, item: WorkItem, outcome: Outcome) -> None:
        worker = self.workers[worker_id]
        node_id = str(worker.node_id)
        reason = next(iter(outcome.failed.values()), "")
        if outcome.failure_class is FailureClass.DEVICE_UNUSABLE:
            self._reject_device(worker, reason)
            return
        worker.items.remove(item)
        worker.last_progress_time = self._clock()
        if outcome.failure_class is FailureClass.REPLACE_WORKER:
            self._stop_worker(worker)  # a CUDA error leaves the process's context unusable
            self._health.record_device_fault(node_id, item.checkpoint.key, reason)
            self._placements = None
            self._backlog.keep_scored_units(item, outcome)
            self._backlog.record_worker_loss(item, node_id, self._list_healthy_node_ids(), reason)
            return
        if outcome.scored:
            self._health.record_success(node_id)
        if outcome.failure_class is FailureClass.ABORT_SWEEP:
            self.abort_reason = self.abort_reason or reason
        self._backlog.record_outcome(item, outcome)

    def record_worker_loss(self, worker_id: int, cause: str) -> None:
        """Handle an actor that died or stalled."""
        worker = self.workers[worker_id]
        lost_items, worker.items = worker.items, []
        self._stop_worker(worker)
        for item in reversed(lost_items):
            self._backlog.record_worker_loss(item, worker.node_id, self._list_healthy_node_ids(), cause)
        self._failed_start_count += not worker.is_ready
        if self._failed_start_count >= MAX_WORKER_LOSSES and not self.ready_worker_count:
            self.abort_reason = self.abort_reason or f"workers cannot start: {cause}"

    def schedule(self) -> list[Command]:
        """Return the commands that the events since the last call require."""
        self._stop_stalled_workers()
        placements = self._update_placements()
        self.abort_reason = self.abort_reason or self._health.get_abort_reason(self.on_gpu)
        for key, placement in placements.items():
            if self.abort_reason:
                self._backlog.fail_queue(key, self.abort_reason)
            self._check_feasibility(key, placement)
        ready_workers = [worker for worker in self.workers.values() if worker.is_ready]
        for worker in ready_workers:
            worker.compatible_keys = self._find_compatible_keys(worker)
        for worker, item in assign_items(self._backlog, ready_workers, self._queue_depth):
            if len(worker.items) == 1:
                worker.last_progress_time = self._clock()
            self._commands.append(Dispatch(worker.worker_id, item))
        self._stop_idle_workers(ready_workers)
        self._scale_workers(compute_demand(self._backlog, ready_workers, placements))
        commands, self._commands = self._commands, []
        return commands

    def _update_placements(self) -> dict[QueueKey, Placement]:
        if self._placements is None:
            self._placements = {
                key: plan_placement(requirements, self._inventory, self.settings)
                for key, requirements in self._requirements.items()
            }
            self._placements = unify_memory(self._placements)
        return self._placements

    def _check_feasibility(self, key: QueueKey, placement: Placement) -> None:
        """Fail a model that fits no node. If more node types may exist, wait, and longer while nodes are launching."""
        if placement.is_feasible or not self._backlog.queues[key]:
            self._infeasible_since.pop(key, None)
            return
        state, now = self._inventory.state, self._clock()
        reason = f"no node of this cluster can hold it: it needs {placement.requests[0]}"
        if state.node_types is not None:
            self._backlog.fail_queue(key, reason)
            return
        if key not in self._infeasible_since and self._inventory.list_candidates():
            log.warning("%s: %s. Waiting up to %g s for one to join", key.model, reason, self.settings.wait_seconds)
        if state.is_launching or key not in self._infeasible_since:
            self._infeasible_since[key] = now
        elif now - self._infeasible_since[key] > self.settings.wait_seconds:
            self._backlog.fail_queue(key, f"{reason}, and none joined within cluster.wait_seconds")

    def _list_healthy_node_ids(self) -> frozenset[str]:
        inventory = self._inventory
        return inventory.live_node_ids - inventory.state.draining_node_ids - inventory.excluded_node_ids

    def _find_compatible_keys(self, worker: WorkerState) -> set[QueueKey]:
        node = self._inventory.get_node(str(worker.node_id))
        if node is None or node.name not in self._list_healthy_node_ids():
            return set()
        keys = set()
        for key, queue in self._backlog.queues.items():
            requirements = self._requirements[key]
            gpu_count = fit_node(requirements, node, self.settings) if queue else None
            if gpu_count is None or requirements.host_memory_bytes > worker.request.memory_bytes:
                continue
            # A worker with more GPUs than the model needs is replaced by several smaller ones, unless little is left.
            is_oversized = gpu_count < worker.request.gpus
            if gpu_count == worker.request.gpus or (is_oversized and len(queue) <= CHECKPOINTS_PER_WORKER):
                keys.add(key)
        return keys

    def _stop_stalled_workers(self) -> None:
        for worker in list(self.workers.values()):
            is_starting = worker.node_id is not None and not worker.is_ready
            if (worker.items or is_starting) and self._get_idle_seconds(worker) > self.settings.stall_seconds:
                self.record_worker_loss(worker.worker_id, f"it made no progress for {self.settings.stall_seconds:g} s")

    def _stop_idle_workers(self, ready_workers: list[WorkerState]) -> None:
        """While items are queued, a worker that could take none releases its resources at once."""
        for worker in ready_workers:
            if not worker.items and (self._backlog or self._get_idle_seconds(worker) >= self._idle_timeout_seconds):
                self._stop_worker(worker)

    def _scale_workers(self, demand: dict[ResourceRequest, int]) -> None:
        """Make the number of workers that are not ready yet equal to `demand`, within the limits."""
        unready: dict[ResourceRequest, list[WorkerState]] = {}
        for worker in sorted(self.workers.values(), key=lambda worker: worker.node_id is None):
            if not worker.is_ready:
                unready.setdefault(worker.request, []).append(worker)
        for request, workers in unready.items():
            for worker in reversed(workers[demand.get(request, 0) :]):
                # A placed worker finishes its device check, whose measurement may change the requests.
                if worker.node_id is None or not self._backlog:
                    self._stop_worker(worker)
        for request, worker_count in demand.items():
            missing_count = min(worker_count, MAX_PENDING_WORKERS) - len(unready.get(request, ()))
            for _ in range(min(missing_count, self.settings.max_workers - len(self.workers))):
                worker = WorkerState(next(self._worker_ids), request, self._clock())
                self.workers[worker.worker_id] = worker
                self._commands.append(StartWorker(worker.worker_id, request))
            if self._clock() - self._first_requested.setdefault(request, self._clock()) < PRIORITY_SECONDS:
                break

    def _get_idle_seconds(self, worker: WorkerState) -> float:
        return self._clock() - worker.last_progress_time

    def _reject_device(self, worker: WorkerState, error: str) -> None:
        self._health.record_device_check(str(worker.node_id), error)
        self._placements = None
        self._stop_worker(worker)

    def _stop_worker(self, worker: WorkerState) -> None:
        """Remove `worker`. Its items are queued again without counting an attempt."""
        del self.workers[worker.worker_id]
        self._commands.append(StopWorker(worker.worker_id))
        for item in reversed(worker.items):
            self._backlog.requeue(item)
