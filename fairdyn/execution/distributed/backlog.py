"""The checkpoints that wait for a worker: their order, their retries, and when to give up. Imports no Ray."""

import logging
import re
from collections import deque
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.work import FailureClass, Outcome, Unit
from fairdyn.execution.distributed.placement import count_parameters

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
MAX_WORKER_LOSSES = 25
MAX_IDENTICAL_FAILURES = 3
# After a success, identical failures are more likely those of single checkpoints, as in a run that diverged.
MAX_IDENTICAL_FAILURES_AFTER_SUCCESS = 10


class QueueKey(NamedTuple):
    """A model, and the key of its base if its checkpoints are adapters."""

    model: str
    base_key: str | None


@dataclass(eq=False)
class WorkItem:
    """One checkpoint with the units that it lacks, and its history of attempts."""

    checkpoint: Checkpoint
    units: list[Unit]
    failed_fetch_count: int = 0
    failed_node_ids: list[str | None] = field(default_factory=list)  # where a worker was lost while it held the item

    @property
    def queue_key(self) -> QueueKey:
        base = self.checkpoint.base
        return QueueKey(self.checkpoint.model, base.key if base else None)


class Completion(NamedTuple):
    """Results to store. `is_final` is false if other units of the checkpoint were queued again."""

    checkpoint: Checkpoint
    units: list[Unit]
    outcome: Outcome
    is_final: bool = True


def order_coarse_to_fine[T](steps: Sequence[T]) -> list[T]:
    """Return the last, the first, then ever finer midpoints, so that any prefix of the result spans the run."""
    last_index = len(steps) - 1

    def get_priority(index: int) -> tuple[bool, bool, int]:
        lowest_set_bit = index & -index
        return index != last_index, index != 0, -lowest_set_bit

    return [steps[index] for index in sorted(range(len(steps)), key=get_priority)]


class Backlog:
    """One queue for each `QueueKey`, the largest model first."""

    def __init__(self) -> None:
        self.queues: dict[QueueKey, deque[WorkItem]] = {}
        self._parameter_counts: dict[QueueKey, int] = {}
        self._completions: list[Completion] = []
        self._succeeded_models: set[str] = set()
        self._identical_failures: dict[str, tuple[str, int]] = {}  # by model: the last signature and its repetitions

    def __len__(self) -> int:
        return sum(map(len, self.queues.values()))

    def add(self, items: Iterable[WorkItem], succeeded_models: Iterable[str] = ()) -> dict[QueueKey, list[WorkItem]]:
        """Queue `items` and return them by queue. `succeeded_models` have stored units from an earlier run."""
        self._succeeded_models.update(succeeded_models)
        items_by_key: dict[QueueKey, list[WorkItem]] = {}
        for item in sorted(items, key=lambda item: item.checkpoint.order):
            items_by_key.setdefault(item.queue_key, []).append(item)
        for key, queue_items in items_by_key.items():
            self.queues.setdefault(key, deque()).extend(order_coarse_to_fine(queue_items))
            self._parameter_counts[key] = max(count_parameters(item.checkpoint) for item in queue_items)
        self.queues = dict(sorted(self.queues.items(), key=lambda entry: -self._parameter_counts[entry[0]]))
        return items_by_key

    def pop_completions(self) -> list[Completion]:
        completions, self._completions = self._completions, []
        return completions

    def record_outcome(self, item: WorkItem, outcome: Outcome) -> None:
        """Complete `item`, or queue it last after a failed download that has attempts left."""
        if outcome.failure_class is FailureClass.RETRYABLE:
            item.failed_fetch_count += 1
            if item.failed_fetch_count < MAX_ATTEMPTS:
                self.queues[item.queue_key].append(item)
                return
        self._completions.append(Completion(item.checkpoint, item.units, outcome))
        model = item.checkpoint.model
        if outcome.scored:
            self._succeeded_models.add(model)
            self._identical_failures.pop(model, None)
        elif outcome.failed:
            self._count_failure(model, next(iter(outcome.failed.values())))

    def keep_scored_units(self, item: WorkItem, outcome: Outcome) -> None:
        """Complete the units that `outcome` scored, and leave the others in `item` for another attempt."""
        if outcome.scored:
            self._completions.append(Completion(item.checkpoint, item.units, Outcome(outcome.scored), is_final=False))
            item.units = [unit for unit in item.units if unit.key not in outcome.scored]

    def requeue(self, item: WorkItem) -> None:
        """Queue `item` first, without counting an attempt."""
        self.queues[item.queue_key].appendleft(item)

    def record_worker_loss(
        self, item: WorkItem, node_id: str | None, live_node_ids: Container[str], cause: str
    ) -> None:
        """Queue `item` again, or fail it on its third crash. A loss on a node that has died since is no crash."""
        crash_count = 1 + sum(
            failed_node_id in live_node_ids for failed_node_id in item.failed_node_ids if failed_node_id
        )
        item.failed_node_ids.append(node_id)
        loss_count = len(item.failed_node_ids)
        if crash_count >= MAX_ATTEMPTS or loss_count >= MAX_WORKER_LOSSES:
            reason = f"{loss_count} workers were lost on it; the last because {cause}"
            self.record_outcome(item, _build_failure(item, reason))
            return
        log.warning("Lost a worker; %s %s goes back in the queue", item.checkpoint.model, item.checkpoint.revision)
        self.requeue(item)

    def fail_queue(self, key: QueueKey, reason: str) -> None:
        queue = self.queues[key]
        while queue:
            item = queue.popleft()
            self._completions.append(Completion(item.checkpoint, item.units, _build_failure(item, reason)))

    def _count_failure(self, model: str, reason: str) -> None:
        """Give up on the queued checkpoints of `model` after consecutive failures that differ only in numbers."""
        signature = re.sub(r"[0-9a-f]{8,}|\d+", "#", reason)
        last_signature, last_count = self._identical_failures.get(model, (signature, 0))
        failure_count = last_count + 1 if signature == last_signature else 1
        self._identical_failures[model] = signature, failure_count
        limit = MAX_IDENTICAL_FAILURES_AFTER_SUCCESS if model in self._succeeded_models else MAX_IDENTICAL_FAILURES
        queue_keys = [key for key, queue in self.queues.items() if key.model == model and queue]
        if failure_count >= limit and queue_keys:
            log.warning("Giving up on %s after %d identical failures: %s", model, failure_count, reason)
            for key in queue_keys:
                self.fail_queue(key, f"not attempted, because {failure_count} checkpoints in a row failed: {reason}")


def _build_failure(item: WorkItem, reason: str) -> Outcome:
    return Outcome(failed={unit.key: reason for unit in item.units})
