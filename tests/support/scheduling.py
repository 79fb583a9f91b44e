"""Synthetic checkpoints and nodes, and a harness that runs the scheduler without Ray."""

from dataclasses import replace

from fairdyn.config.cluster import Cluster
from fairdyn.core.checkpoint import Checkpoint, File
from fairdyn.core.scoring_spec import ScoringSpec
from fairdyn.core.work import Heartbeat, Outcome, Unit, UnitResult
from fairdyn.execution.distributed.backlog import WorkItem
from fairdyn.execution.distributed.inventory import ClusterState, NodeSpec
from fairdyn.execution.distributed.scheduler import Dispatch, Scheduler, StartWorker, StopWorker

# The total parameters of each size, from EleutherAI's model cards.
PYTHIA_PARAMETERS = {
    "14m": 14_067_712,
    "31m": 30_494_720,
    "70m": 70_426_624,
    "160m": 162_322_944,
    "410m": 405_334_016,
    "1b": 1_011_781_632,
    "1.4b": 1_414_647_808,
    "2.8b": 2_775_208_960,
    "6.9b": 6_857_302_016,
    "12b": 11_846_072_320,
}
HEAD = NodeSpec("head", cpus=0, memory_bytes=10**10)
_MAX_SHARD_BYTES = 10**10


def build_checkpoint(size="70m", step=0, model=None, base=None):
    """A checkpoint in half precision, in shards of at most 10 GB, as Pythia's are."""
    model, parameter_count = model or size, PYTHIA_PARAMETERS[size]
    shard_count = 1 + 2 * parameter_count // _MAX_SHARD_BYTES
    weights = [
        File(f"model-{index}.safetensors", 2 * parameter_count // shard_count, f"{model}-{step}-{index}")
        for index in range(shard_count)
    ]
    return Checkpoint(model, f"step{step}", step, model, weights=weights, parameters=parameter_count, base=base)


def build_items(size="70m", count=1, tasks=("task",), **options):
    checkpoints = [build_checkpoint(size, step, **options) for step in range(count)]
    return [
        WorkItem(checkpoint, [Unit(f"{checkpoint.key}-{task}", task, task, ScoringSpec("fp32")) for task in tasks])
        for checkpoint in checkpoints
    ]


def build_node(name, gpu_type=None, gpus=1, cpus=8, memory_gb=64):
    return NodeSpec(name, cpus, gpus, memory_gb and int(memory_gb * 1e9), (gpu_type,) if gpu_type else ())


class SchedulerHarness:
    """Takes the place of the actor pool, with a clock that the test advances."""

    def __init__(self, nodes=(), node_types=None, on_gpu=True, idle_timeout_seconds=0, **settings):
        self.time = 0.0
        precision = "mixed-fp16" if on_gpu else "fp32"
        self.scheduler = Scheduler(Cluster(**settings), precision, on_gpu, 3, idle_timeout_seconds, lambda: self.time)
        self.state = ClusterState(node_types=node_types)
        self.pending, self.in_flight, self.dispatches, self.completions = {}, {}, [], []
        self.set_cluster(nodes)

    def set_cluster(self, nodes=None, **changes):
        if nodes is not None:
            changes["nodes"] = (HEAD, *nodes)
        self.state = replace(self.state, **changes)
        self.scheduler.update_cluster(self.state)

    def add(self, items, succeeded_models=()):
        self.scheduler.add(items, succeeded_models)
        self.step()

    def step(self, seconds=0):
        self.time += seconds
        for command in self.scheduler.schedule():
            match command:
                case StartWorker(worker_id, request):
                    self.pending[worker_id] = request
                case StopWorker(worker_id):
                    self.pending.pop(worker_id, None)
                    self.in_flight.pop(worker_id, None)
                case Dispatch(worker_id, item):
                    self.in_flight[worker_id].append(item)
                    self.dispatches.append((worker_id, item))
        self.completions += self.scheduler.pop_completions()

    def place_worker(self, node_id, gpu_gb=None, device_error=None, step=True):
        """Start the oldest pending worker on a node, and return its id."""
        worker_id = min(self.pending)
        assert node_id not in self.pending.pop(worker_id).excluded_node_ids
        self.in_flight[worker_id] = []
        self.send_heartbeat(worker_id, node_id, gpu_gb, device_error)
        if step:
            self.step()
        return worker_id

    def send_heartbeat(self, worker_id, node_id, gpu_gb=None, device_error=None, progress=0):
        gpu_memory_bytes = gpu_gb and int(gpu_gb * 1e9)
        heartbeat = Heartbeat(node_id, progress, gpu_memory_bytes=gpu_memory_bytes, device_error=device_error)
        self.scheduler.record_heartbeat(worker_id, heartbeat)

    def finish_item(self, worker_id, reason=None, failure_class=None, scored_count=0):
        """End the worker's oldest item: scored, or failed for `reason` after its first `scored_count` units."""
        item = self.in_flight[worker_id].pop(0)
        scored_units = item.units if reason is None else item.units[:scored_count]
        scored = {unit.key: UnitResult({}, {}) for unit in scored_units}
        failed = {unit.key: reason for unit in item.units if unit.key not in scored}
        self.scheduler.record_outcome(worker_id, item, Outcome(scored, failed, failure_class))
        self.step()
        return item

    def lose_worker(self, worker_id):
        self.scheduler.record_worker_loss(worker_id, "it died")
        self.step()

    def list_failures(self):
        return [reason for completion in self.completions for reason in completion.outcome.failed.values()]
