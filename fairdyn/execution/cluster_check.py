"""Checks a job against a cluster file: which node type takes each model, and whether memory and disk suffice."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fairdyn.config.cluster import Cluster
from fairdyn.core.checkpoint import Checkpoint
from fairdyn.execution.cluster_file import ClusterFile, WorkerType
from fairdyn.execution.distributed.inventory import ClusterState, NodeInventory, NodeSpec
from fairdyn.execution.distributed.placement import (
    ModelRequirements,
    count_worker_cpus,
    estimate_requirements,
    fit_node,
)

_CHECKPOINTS_ON_DISK_PER_WORKER = 2  # one that is being loaded, and one that is being downloaded


@dataclass(frozen=True)
class NodeAssignment:
    """The node type that takes a model, with the GPUs of one worker and the scratch space of one node."""

    worker_type: WorkerType
    node: NodeSpec
    gpu_count: float
    host_memory_bytes: int
    scratch_bytes: float
    device_count: int  # the workers of one node that share no GPU and no CPU


@dataclass
class ClusterCheck:
    """`assignments` has an entry for each model that fits a node type."""

    assignments: dict[str, NodeAssignment] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def uses_gpus(settings: Cluster, cluster_file: ClusterFile) -> bool:
    if settings.device == "auto":
        return any(worker_type.spec.gpus for worker_type in cluster_file.worker_types)
    return settings.device == "cuda"


def compute_max_download_bytes(checkpoints: Sequence[Checkpoint]) -> int:
    """Return the size of the largest single download: a checkpoint, or the base of an adapter."""
    bases = [checkpoint.base for checkpoint in checkpoints if checkpoint.base]
    return max((checkpoint.download_bytes for checkpoint in (*checkpoints, *bases)), default=0)


def check_cluster(
    checkpoints_by_model: Mapping[str, Sequence[Checkpoint]], precision: str, settings: Cluster, file: ClusterFile
) -> ClusterCheck:
    """Place each model's checkpoints with the scheduler's own rules, taking estimated GPU sizes as true."""
    check = ClusterCheck(errors=list(file.errors), warnings=list(file.warnings))
    on_gpu = uses_gpus(settings, file)
    inventory = NodeInventory(settings.gpu_memory_gb)
    inventory.update(ClusterState(node_types=tuple(worker_type.spec for worker_type in file.worker_types)))
    nodes = [replace(node, is_gpu_memory_estimated=not node.gpu_memory_bytes) for node in inventory.list_candidates()]
    for node in nodes:
        if on_gpu and node.gpus and not node.gpu_memory_bytes:
            check.warnings.append(f"the GPU memory of {node.name} is unknown and unchecked; set cluster.gpu_memory_gb")
        if node.memory_bytes is None:
            check.warnings.append(f"{node.name} declares no memory under resources, so its host memory is unchecked")
    worker_types = {worker_type.spec.name: worker_type for worker_type in file.worker_types}

    for model, checkpoints in checkpoints_by_model.items():
        requirements = estimate_requirements(checkpoints, precision, on_gpu)
        fits = [(count, node) for node in nodes if (count := fit_node(requirements, node, settings)) is not None]
        if not fits:
            check.errors.append(f"no node type can hold {model}: {_describe_mismatch(requirements, nodes)}")
            continue
        gpu_count, node = min(fits, key=lambda fit: math.ceil(fit[0]))
        workers_per_node = _count_workers(node, gpu_count, settings)
        checkpoint_count = min(workers_per_node * _CHECKPOINTS_ON_DISK_PER_WORKER, len(checkpoints))
        scratch_bytes = min(checkpoint_count * compute_max_download_bytes(checkpoints), settings.disk_gb * 1e9)
        device_count = _count_workers(node, math.ceil(gpu_count), settings)
        check.assignments[model] = NodeAssignment(
            worker_types[node.name], node, gpu_count, requirements.host_memory_bytes, scratch_bytes, device_count
        )
        if any(weight_file.path for checkpoint in checkpoints for weight_file in checkpoint.weights):
            check.warnings.append(f"{model} is read from this machine's disk; every node needs it at the same path")
    _check_disks(check)
    return check


def _count_workers(node: NodeSpec, gpu_count: float, settings: Cluster) -> int:
    if gpu_count:
        return int(node.gpus / gpu_count)
    return int(node.cpus // count_worker_cpus(node, gpu_count, settings))


def _check_disks(check: ClusterCheck) -> None:
    by_size = sorted(check.assignments.items(), key=lambda entry: entry[1].scratch_bytes)
    largest_by_type = {assignment.node.name: (model, assignment) for model, assignment in by_size}
    for name, (model, assignment) in largest_by_type.items():
        available_bytes = assignment.worker_type.scratch_bytes
        requirement = f"{model} needs {assignment.scratch_bytes / 1e9:.3g} GB of scratch space"
        if available_bytes is None and assignment.scratch_bytes:
            check.warnings.append(f"{name} states no disk size, and {requirement}")
        elif available_bytes is not None and available_bytes < assignment.scratch_bytes:
            check.errors.append(f"{name} has {available_bytes / 1e9:.3g} GB of disk to spare, and {requirement}")


def _describe_mismatch(requirements: ModelRequirements, nodes: Sequence[NodeSpec]) -> str:
    gpu_memory = f"{requirements.gpu_memory_bytes / 1e9:.1f} GB of GPU memory and " * bool(
        requirements.gpu_memory_bytes
    )
    descriptions = [f"it needs {gpu_memory}{requirements.host_memory_bytes / 1e9:.1f} GB of host memory"]
    for node in nodes:
        gpu_size = f" of {node.gpu_memory_bytes / 1e9:g} GB" if node.gpus and node.gpu_memory_bytes else ""
        memory = f" and {node.memory_bytes / 1e9:.1f} GB of host memory" if node.memory_bytes else ""
        descriptions.append(f"{node.name} has {node.cpus:g} CPUs, {node.gpus:g} GPUs{gpu_size}{memory}")
    return "; ".join(descriptions)
