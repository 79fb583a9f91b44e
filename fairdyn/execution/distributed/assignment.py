"""Which worker takes which checkpoint, and how many more workers the backlog can use. Imports no Ray."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fairdyn.execution.distributed.backlog import Backlog, QueueKey, WorkItem
from fairdyn.execution.distributed.placement import Placement, ResourceRequest

CHECKPOINTS_PER_WORKER = 2
# A worker's first adapter costs a download and a load of the base, so adapters spread over fewer workers.
ADAPTERS_PER_WORKER = 8


@dataclass(eq=False)
class WorkerState:
    """The scheduler's record of one actor.

    Attributes:
        worker_id: The key of the actor in the pool.
        request: The actor's resources.
        last_progress_time: When its heartbeat last changed or it last received or returned a checkpoint.
        node_id: None while the actor is pending.
        is_ready: Whether it takes work: a GPU worker does so only after its device check.
        progress: The last value of `Heartbeat.progress`.
        queue_key: The queue of its last checkpoint, which determines the resident model.
        items: The checkpoints in flight.
        compatible_keys: The queues whose models it can hold and may take now.
    """

    worker_id: int
    request: ResourceRequest
    last_progress_time: float
    node_id: str | None = None
    is_ready: bool = False
    progress: object = None
    queue_key: QueueKey | None = None
    items: list[WorkItem] = field(default_factory=list)
    compatible_keys: set[QueueKey] = field(default_factory=set)

    @property
    def base_key(self) -> str | None:
        return self.queue_key.base_key if self.queue_key else None


def assign_items(
    backlog: Backlog, workers: Sequence[WorkerState], queue_depth: int
) -> Iterator[tuple[WorkerState, WorkItem]]:
    """Move items from `backlog` to `workers`. Every worker gets one item before any gets one to prefetch."""
    for depth in range(queue_depth):
        if depth >= CHECKPOINTS_PER_WORKER and len(backlog) < len(workers):
            return  # a deeper prefetch would unbalance the end of the sweep
        for worker in workers:
            key = _choose_queue(backlog, worker, workers) if len(worker.items) == depth else None
            if key is None:
                continue
            queue = backlog.queues[key]
            # Disable prefetch when failed_node_ids is non-empty, so that a crash is attributed to one checkpoint.
            if depth and any(item.failed_node_ids for item in (queue[0], *worker.items)):
                continue
            worker.queue_key = key
            worker.items.append(queue.popleft())
            yield worker, worker.items[-1]


def compute_demand(
    backlog: Backlog, workers: Sequence[WorkerState], placements: Mapping[QueueKey, Placement]
) -> dict[ResourceRequest, int]:
    """Return the number of additional workers that the queued items can use, by request, largest model first."""
    demand: dict[ResourceRequest, float] = {}
    counted_bases: set[str] = set()
    for key in sorted(backlog.queues, key=lambda key: not placements[key].is_feasible):
        if not backlog.queues[key] or key.base_key in counted_bases:
            continue
        worker_count = len(backlog.queues[key]) / CHECKPOINTS_PER_WORKER
        if key.base_key:
            counted_bases.add(key.base_key)
            worker_count = _count_missing_base_holders(backlog, workers, key)
        for request in placements[key].requests:
            demand[request] = demand.get(request, 0) + worker_count
    return {request: math.ceil(count) for request, count in demand.items()}


def _choose_queue(backlog: Backlog, worker: WorkerState, workers: Sequence[WorkerState]) -> QueueKey | None:
    """Prefer the resident model, then another adapter of the resident base, then the largest model."""
    keys = [key for key, queue in backlog.queues.items() if queue and key in worker.compatible_keys]
    if worker.queue_key in keys:
        return worker.queue_key
    for key in keys:
        if key.base_key and key.base_key == worker.base_key:
            return key
    for key in keys:
        if not key.base_key or _count_missing_base_holders(backlog, workers, key):
            return key
    return None


def _count_missing_base_holders(backlog: Backlog, workers: Sequence[WorkerState], key: QueueKey) -> int:
    """Return how many more workers should load the base of the adapters in queue `key`."""
    holders = [worker for worker in workers if worker.base_key == key.base_key and key in worker.compatible_keys]
    queued_count = sum(len(queue) for other_key, queue in backlog.queues.items() if other_key.base_key == key.base_key)
    adapter_count = queued_count + sum(len(holder.items) for holder in holders)
    return max(0, math.ceil(adapter_count / ADAPTERS_PER_WORKER) - len(holders))
