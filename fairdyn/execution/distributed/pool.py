"""The actor pool: it executes the scheduler's commands on Ray, and returns Ray's replies to it as events."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import ray
from ray.exceptions import RayError

from fairdyn.checkpoints.hub_access import Access
from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.work import Unit
from fairdyn.execution.distributed.backlog import Completion, WorkItem
from fairdyn.execution.distributed.cluster_monitor import ClusterMonitor
from fairdyn.execution.distributed.local_ray import NICENESS_ENVIRONMENT
from fairdyn.execution.distributed.placement import ResourceRequest
from fairdyn.execution.distributed.scheduler import Dispatch, Scheduler, StartWorker, StopWorker
from fairdyn.execution.distributed.worker import MAX_CONCURRENCY, Worker

_REFRESH_SECONDS = 0.5
_WAIT_SECONDS = 0.25
_MAX_CAUSE_LENGTH = 400
_NODE_ID_LABEL = "ray.io/node-id"

_RemoteWorker = ray.remote(Worker)


@dataclass(frozen=True)
class PayloadSource:
    """The data that workers need besides weights: requests, sidecar files and fit data, each under a content key."""

    list_keys: Callable[[Checkpoint, list[Unit]], Iterable[str]]
    get_payload: Callable[[str], object]


@dataclass
class _Actor:
    handle: ray.actor.ActorHandle
    heartbeat_reference: ray.ObjectRef | None
    items: dict[ray.ObjectRef, WorkItem] = field(default_factory=dict)


def build_actor_options(request: ResourceRequest) -> dict[str, object]:
    """Return the arguments of Ray's `options` for `request`."""
    options: dict[str, object] = {"num_cpus": request.cpus, "num_gpus": request.gpus}
    if request.reserves_memory:
        options["memory"] = request.memory_bytes
    if request.custom_resources:
        options["resources"] = request.custom_resources
    if request.excluded_node_ids:
        options["label_selector"] = {_NODE_ID_LABEL: f"!in({','.join(sorted(request.excluded_node_ids))})"}
    return options


class ActorPool:
    """The `Worker` actors of one sweep.

    Args:
        scheduler: Decides which actors exist and what they score.
        monitor: Gives the state of the cluster.
        access: How workers reach the Hub.
        payloads: Each payload enters Ray's object store once, on first use.
        is_private: Whether the cluster is fairdyn's own, whose processes already have the right environment.
    """

    def __init__(
        self, scheduler: Scheduler, monitor: ClusterMonitor, access: Access, payloads: PayloadSource, is_private: bool
    ) -> None:
        self.scheduler = scheduler
        self._monitor, self._access, self._payloads = monitor, access, payloads
        # A runtime environment needs a new process, so a private cluster's prestarted workers do without.
        self._runtime_env = None if is_private else {"env_vars": NICENESS_ENVIRONMENT}
        self._actors: dict[int, _Actor] = {}
        self._payload_references: dict[str, ray.ObjectRef] = {}
        self._last_refresh_time = -math.inf

    def step(self) -> list[Completion]:
        """Wait briefly for replies, act on them, and return the results to store."""
        if time.monotonic() - self._last_refresh_time > _REFRESH_SECONDS:
            self._refresh_cluster_state()
        self._execute_commands()
        self._receive_replies()
        self._execute_commands()
        return self.scheduler.pop_completions()

    def close(self) -> None:
        # Pending actors first, so that they do not start on the resources that the others release.
        for worker_id in reversed(list(self._actors)):
            self._terminate_actor(worker_id)

    def _refresh_cluster_state(self) -> None:
        self._last_refresh_time = time.monotonic()
        self.scheduler.update_cluster(self._monitor.read_state())
        for actor in self._actors.values():
            if actor.heartbeat_reference is None:
                actor.heartbeat_reference = actor.handle.get_heartbeat.remote()

    def _execute_commands(self) -> None:
        for command in self.scheduler.schedule():
            match command:
                case StartWorker(worker_id, request):
                    self._create_actor(worker_id, request)
                case StopWorker(worker_id):
                    self._terminate_actor(worker_id)
                case Dispatch(worker_id, item):
                    self._submit_item(self._actors[worker_id], item)

    def _create_actor(self, worker_id: int, request: ResourceRequest) -> None:
        actor_class = _RemoteWorker.options(
            **build_actor_options(request), max_concurrency=MAX_CONCURRENCY, runtime_env=self._runtime_env
        )
        handle = actor_class.remote(self._access, self.scheduler.settings, request.cpus, request.gpus)
        self._actors[worker_id] = _Actor(handle, handle.get_heartbeat.remote())

    def _terminate_actor(self, worker_id: int) -> None:
        ray.kill(self._actors.pop(worker_id).handle)

    def _submit_item(self, actor: _Actor, item: WorkItem) -> None:
        references = {}
        for key in self._payloads.list_keys(item.checkpoint, item.units):
            if key not in self._payload_references:
                self._payload_references[key] = ray.put(self._payloads.get_payload(key))
            references[key] = self._payload_references[key]
        actor.items[actor.handle.evaluate.remote(item.checkpoint, item.units, references)] = item

    def _receive_replies(self) -> None:
        worker_ids = {
            reference: worker_id
            for worker_id, actor in self._actors.items()
            for reference in (*actor.items, actor.heartbeat_reference)
            if reference is not None
        }
        references = list(worker_ids)
        if not references:
            time.sleep(_WAIT_SECONDS)
            return
        ray.wait(references, timeout=_WAIT_SECONDS)
        ready_references, _ = ray.wait(references, num_returns=len(references), timeout=0)
        for reference in ready_references:
            if worker_ids[reference] in self.scheduler.workers:  # an earlier reply may have removed the worker
                self._handle_reply(worker_ids[reference], reference)

    def _handle_reply(self, worker_id: int, reference: ray.ObjectRef) -> None:
        actor = self._actors[worker_id]
        try:
            reply = ray.get(reference)
        except RayError as error:
            self.scheduler.record_worker_loss(worker_id, self._describe_loss(error))
            return
        if reference in actor.items:
            self.scheduler.record_outcome(worker_id, actor.items.pop(reference), reply)
            return
        actor.heartbeat_reference = None
        if self.scheduler.workers[worker_id].node_id is None:
            self.scheduler.update_cluster(self._monitor.read_state())  # its node may be newer than the last refresh
        self.scheduler.record_heartbeat(worker_id, reply)

    def _describe_loss(self, error: RayError) -> str:
        """Join the first line of Ray's message, which says what died, and the last, which says why."""
        lines = [self._access.describe_error(error), str(error).strip().rpartition("\n")[2]]
        return " ".join(dict.fromkeys(lines))[:_MAX_CAUSE_LENGTH]
