"""From a model's memory requirements and the known nodes to the resources that its actors request. Imports no Ray."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fairdyn.config.cluster import Cluster
from fairdyn.core.checkpoint import Checkpoint
from fairdyn.core.precision import estimate_resident_bytes
from fairdyn.execution.distributed.inventory import GPU_TYPE_PREFIX, NodeInventory, NodeSpec
from fairdyn.execution.ingestion import estimate_host_memory_bytes

_USABLE_GPU_FRACTION = 0.92
_GPU_RUNTIME_BYTES = 1.5e9
_MIN_BATCH_FRACTION = 0.25
_GPU_FRACTIONS = (0.25, 0.5)
_ASSUMED_GPU_MEMORY_BYTES = 16e9
_MAX_CPUS_PER_CPU_WORKER = 4
_MAX_CPUS_PER_GPU_WORKER = 8
_GPU_TYPE_AMOUNT = 0.001  # the amount that Ray's own `accelerator_type` option requests


@dataclass(frozen=True)
class ModelRequirements:
    """The peak memory of one worker for one model.

    Attributes:
        gpu_memory_bytes: With batches of the default size. It is 0 on a CPU.
        min_gpu_memory_bytes: With the smaller batches to which a worker falls back when memory runs out.
        host_memory_bytes: What the actor reserves.
    """

    gpu_memory_bytes: int
    min_gpu_memory_bytes: int
    host_memory_bytes: int


@dataclass(frozen=True)
class ResourceRequest:
    """The resources of one actor.

    Attributes:
        cpus: The logical CPUs, which are also the worker's threads.
        gpus: A fraction of one GPU, or a number of whole GPUs.
        memory_bytes: The host memory that the worker may use.
        reserves_memory: Whether `memory_bytes` is requested from Ray.
        gpu_type: The accelerator name that the node must have, in a cluster whose GPUs differ.
        excluded_node_ids: The nodes on which the actor must not be placed.
    """

    cpus: float
    gpus: float
    memory_bytes: int
    reserves_memory: bool = True
    gpu_type: str | None = None
    excluded_node_ids: frozenset[str] = frozenset()

    @property
    def custom_resources(self) -> dict[str, float]:
        return {GPU_TYPE_PREFIX + self.gpu_type: _GPU_TYPE_AMOUNT} if self.gpu_type else {}

    def __str__(self) -> str:
        gpus = f"{self.gpus:g} GPUs, " if self.gpus else ""
        return f"{gpus}{self.cpus:g} CPUs and {self.memory_bytes / 1e9:.1f} GB of memory"


@dataclass(frozen=True)
class Placement:
    """The alternative requests for one model. If no known node fits, the only request is a demand for a new node."""

    requests: tuple[ResourceRequest, ...]
    is_feasible: bool


def estimate_requirements(checkpoints: Sequence[Checkpoint], precision: str, on_gpu: bool) -> ModelRequirements:
    """Return the requirements of the largest of `checkpoints`."""
    host_bytes = max(estimate_host_memory_bytes(checkpoint, precision, on_gpu) for checkpoint in checkpoints)
    if not on_gpu:
        return ModelRequirements(0, 0, host_bytes)
    full_models = [checkpoint.base or checkpoint for checkpoint in checkpoints]
    weight_bytes = max(estimate_resident_bytes(precision, model.parameters, model.size) for model in full_models)
    fixed_bytes = weight_bytes + _GPU_RUNTIME_BYTES
    activation_bytes = 6e4 * math.sqrt(max(map(count_parameters, checkpoints)))  # proportional to the model's width
    min_activation_bytes = activation_bytes * _MIN_BATCH_FRACTION
    return ModelRequirements(int(fixed_bytes + activation_bytes), int(fixed_bytes + min_activation_bytes), host_bytes)


def count_parameters(checkpoint: Checkpoint) -> int:
    """Return the parameters that a worker holds for `checkpoint`: those of the base, for an adapter."""
    return max(checkpoint.parameters, checkpoint.base.parameters if checkpoint.base else 0)


def compute_gpu_count(requirements: ModelRequirements, gpu_memory_bytes: float) -> float:
    """Return 0.25 or 0.5 for a model that can share a GPU of `gpu_memory_bytes`, else a number of whole GPUs."""
    usable_bytes = gpu_memory_bytes * _USABLE_GPU_FRACTION
    for fraction in _GPU_FRACTIONS:
        if requirements.gpu_memory_bytes <= fraction * usable_bytes:
            return fraction
    return math.ceil(requirements.min_gpu_memory_bytes / usable_bytes)  # smaller batches cost less than another GPU


def fit_node(requirements: ModelRequirements, node: NodeSpec, settings: Cluster) -> float | None:
    """Return the GPUs that one worker takes on `node` (0 for a CPU worker), or None if the model does not fit."""
    if node.cpus < (settings.cpus_per_worker or 1):
        return None
    if node.memory_bytes is not None and node.memory_bytes < requirements.host_memory_bytes:
        return None
    if not requirements.gpu_memory_bytes:
        return 0
    if not node.gpus:
        return None
    gpu_count = compute_gpu_count(requirements, node.gpu_memory_bytes or _ASSUMED_GPU_MEMORY_BYTES)
    if node.is_gpu_memory_estimated:
        # An estimate never rejects a node: a worker starts there, and its measurement decides.
        return min(gpu_count, node.gpus if node.gpu_memory_bytes else 1)
    return gpu_count if gpu_count <= node.gpus else None


def plan_placement(requirements: ModelRequirements, inventory: NodeInventory, settings: Cluster) -> Placement:
    """Return one request if all candidate nodes give the model the same GPU count, else one for each GPU type."""
    candidates = [node for node in inventory.list_candidates() if node.gpus or not requirements.gpu_memory_bytes]
    gpu_counts = {node: fit_node(requirements, node, settings) for node in candidates}
    is_uniform = len(set(gpu_counts.values())) == 1 or not requirements.gpu_memory_bytes
    groups: dict[tuple[float, str | None], list[NodeSpec]] = {}
    for node, gpu_count in gpu_counts.items():
        if gpu_count is not None:
            groups.setdefault((gpu_count, None if is_uniform else node.gpu_type), []).append(node)
    if not groups:
        return Placement((_request_new_node(requirements, candidates, inventory, settings),), is_feasible=False)

    requests = []
    for (gpu_count, gpu_type), nodes in sorted(groups.items(), key=lambda group: group[0][0]):
        mismatched_node_ids = {
            node.name
            for node in candidates
            if gpu_counts[node] != gpu_count and (gpu_type is None or gpu_type in node.gpu_types)
        }
        excluded_node_ids = inventory.live_node_ids & (mismatched_node_ids | inventory.excluded_node_ids)
        request = ResourceRequest(
            cpus=min(count_worker_cpus(node, gpu_count, settings) for node in nodes),
            gpus=gpu_count,
            memory_bytes=requirements.host_memory_bytes,
            reserves_memory=inventory.can_reserve_memory,
            gpu_type=gpu_type,
            excluded_node_ids=excluded_node_ids,
        )
        requests.append(request)
    return Placement(tuple(requests), is_feasible=True)


def count_worker_cpus(node: NodeSpec, gpu_count: float, settings: Cluster) -> int:
    """Return the CPUs of a worker. By default, a GPU worker takes the same share of the CPUs as of the GPUs."""
    if settings.cpus_per_worker:
        return settings.cpus_per_worker
    if not gpu_count:
        return min(int(node.cpus), _MAX_CPUS_PER_CPU_WORKER)
    return max(1, min(int(node.cpus * gpu_count / node.gpus), _MAX_CPUS_PER_GPU_WORKER))


def _request_new_node(
    requirements: ModelRequirements, candidates: Sequence[NodeSpec], inventory: NodeInventory, settings: Cluster
) -> ResourceRequest:
    """Return the demand for a node unlike `candidates`. With no known GPU size, it asks for at most one GPU."""
    known_sizes = [node.gpu_memory_bytes for node in candidates if node.gpu_memory_bytes]
    if settings.gpu_memory_gb:
        known_sizes = [settings.gpu_memory_gb * 1e9]
    gpu_count: float = 0
    if requirements.gpu_memory_bytes and known_sizes:
        gpu_count = compute_gpu_count(requirements, max(known_sizes))
    elif requirements.gpu_memory_bytes:
        gpu_count = min(compute_gpu_count(requirements, _ASSUMED_GPU_MEMORY_BYTES), 1)
    return ResourceRequest(
        cpus=settings.cpus_per_worker or 1,
        gpus=gpu_count,
        memory_bytes=requirements.host_memory_bytes,
        reserves_memory=bool(candidates) or inventory.can_reserve_memory,
        excluded_node_ids=inventory.live_node_ids & inventory.excluded_node_ids,
    )


def unify_memory[K](placements: dict[K, Placement]) -> dict[K, Placement]:
    """Give feasible requests that differ only in memory their maximum, so that one worker serves several models."""
    max_bytes: dict[ResourceRequest, int] = {}
    feasible = {key: placement for key, placement in placements.items() if placement.is_feasible}
    for placement in feasible.values():
        for request in placement.requests:
            other_resources = replace(request, memory_bytes=0)
            max_bytes[other_resources] = max(request.memory_bytes, max_bytes.get(other_resources, 0))
    unified = dict(placements)
    for key, placement in feasible.items():
        requests = [
            replace(request, memory_bytes=max_bytes[replace(request, memory_bytes=0)]) for request in placement.requests
        ]
        unified[key] = Placement(tuple(requests), is_feasible=True)
    return unified
